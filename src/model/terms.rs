//! Finds the pods whose affinity terms can concern a given pod.

use std::{collections::hash_map::Entry, sync::Arc};

use foldhash::HashMap;

use super::{
    Name, NodeId, Pod, Uid,
    rules::{Namespaces, PodTerm},
};

/// Pods with terms, and their nodes. Most terms stay within their pod's namespace, and cost the others nothing.
#[derive(Clone, Debug, Default)]
pub struct TermHolders {
    local: HashMap<Name, Holders>,
    /// Those with a term that reaches into another namespace.
    wide: Holders,
}

type Holders = HashMap<Uid, (NodeId, Arc<Pod>)>;

impl TermHolders {
    /// A pod without `terms` is left out.
    pub fn add<'a>(&mut self, id: NodeId, pod: &Arc<Pod>, terms: impl Iterator<Item = &'a PodTerm>) {
        let is_local = |term: &PodTerm| match &term.namespaces {
            Namespaces::Listed(names) => names.iter().all(|name| **name == *pod.namespace),
            Namespaces::All | Namespaces::Unknown => false,
        };
        let holders = match terms.map(is_local).reduce(|all, one| all && one) {
            Some(true) => self.local.entry(pod.namespace.clone()).or_default(),
            Some(false) => &mut self.wide,
            None => return,
        };
        holders.insert(pod.uid.clone(), (id, pod.clone()));
    }

    pub fn remove(&mut self, pod: &Pod) {
        self.wide.remove(&pod.uid);
        if let Entry::Occupied(mut local) = self.local.entry(pod.namespace.clone()) {
            local.get_mut().remove(&pod.uid);
            if local.get().is_empty() {
                local.remove();
            }
        }
    }

    /// The other pods with a term that covers the pod's namespace, among some without one.
    pub fn around<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = (NodeId, &'a Pod)> {
        let holders = self.tables(pod).flat_map(HashMap::values);
        holders.filter(|(_, other)| other.uid != pod.uid).map(|(id, other)| (*id, &**other))
    }

    /// How many pods [`Self::around`] looks at.
    pub fn count_around(&self, pod: &Pod) -> usize {
        self.tables(pod).map(HashMap::len).sum()
    }

    fn tables(&self, pod: &Pod) -> impl Iterator<Item = &Holders> + use<'_> {
        self.local.get(&pod.namespace).into_iter().chain([&self.wide])
    }
}

#[cfg(test)]
mod tests {
    use crate::{
        model::{Cluster, Pod},
        testing::{pod, pod_from_yaml},
    };

    fn repelling(name: &str, scopes: &[&str]) -> Pod {
        let terms =
            Vec::from_iter(scopes.iter().map(|scope| format!("{{topologyKey: k, labelSelector: {{}}, {scope}}}")));
        let affinity =
            format!("{{podAntiAffinity: {{requiredDuringSchedulingIgnoredDuringExecution: [{}]}}}}", terms.join(","));
        pod_from_yaml(&format!("{{metadata: {{name: {name}, namespace: home}}, spec: {{affinity: {affinity}}}}}"))
    }

    fn seen_from(cluster: &Cluster, namespace: &str) -> String {
        let pod = Pod { namespace: namespace.into(), ..pod("new", 1, 1) };
        let mut names = Vec::from_iter(cluster.repelling().around(&pod).map(|(_, other)| &*other.name));
        names.sort_unstable();
        names.join(" ")
    }

    #[test]
    fn only_terms_that_leave_their_namespace_are_seen_from_another() {
        let pods = [
            repelling("all", &["namespaceSelector: {}"]),
            repelling("labelled", &["namespaceSelector: {matchLabels: {team: a}}"]),
            repelling("listed", &["namespaces: [home, away]"]),
            repelling("local", &["", "namespaces: [home]"]),
            repelling("mixed", &["", "namespaces: [away]"]),
            repelling("none", &[]),
        ];
        let mut cluster = Cluster::default();
        pods.into_iter().for_each(|pod| cluster.add_pod(&"n".into(), pod.into()));
        assert_eq!(seen_from(&cluster, "home"), "all labelled listed local mixed");
        assert_eq!(seen_from(&cluster, "away"), "all labelled listed mixed");
        cluster.remove_pods(|_| true);
        assert!(cluster.repelling().local.is_empty() && cluster.repelling().wide.is_empty());
    }
}
