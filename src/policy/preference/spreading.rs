//! Marks for soft topology spread: a pod's own constraints, or else the implicit spreading of replicas.

use std::sync::LazyLock;

use foldhash::{HashMap, HashSet};

use super::FULL_MARKS;
use crate::{
    api::names::{HOST_LABEL, ZONE_LABEL},
    model::{Cluster, Labels, NodeId, Pod, rules::Spread},
};

/// kube-scheduler's default constraints. They count a pod's [`Siblings`].
static IMPLICIT: LazyLock<[Spread; 2]> = LazyLock::new(|| {
    let spread = |key: &str, max_skew| Spread {
        topology_key: key.into(),
        max_skew,
        honours_affinity: true,
        ..Spread::default()
    };
    [spread(HOST_LABEL, 3), spread(ZONE_LABEL, 5)]
});

/// How many of the pods that count are on each node that has any.
type Hosts = Vec<(NodeId, usize)>;

/// The pods that a replica is kept apart from.
pub struct Siblings<'a> {
    pod: &'a Pod,
    /// The joint selector of the Services that select it.
    services: Labels,
}

impl<'a> Siblings<'a> {
    /// The implicit spreading gives way to any constraint of the pod's own.
    pub fn of(cluster: &Cluster, pod: &'a Pod) -> Option<Self> {
        let services = pod.rules.spreads.is_empty().then(|| cluster.services().selector_of(pod))?;
        (pod.is_replica() || !services.is_empty()).then_some(Self { pod, services })
    }

    fn include(&self, other: &Pod) -> bool {
        (!self.pod.is_replica() || other.workload() == self.pod.workload())
            && other.namespace == self.pod.namespace
            && other.deleted.is_none()
            && other.has_labels(&self.services)
    }

    fn hosts(&self, cluster: &Cluster) -> Hosts {
        let include = |other: &Pod| self.include(other);
        match (self.pod.is_replica(), self.services.is_empty()) {
            (true, true) => cluster.hosts_of(self.pod).collect(),
            (true, false) => hosts(cluster, cluster.hosts_of(self.pod).map(|(id, _)| id), include),
            (false, _) => hosts(cluster, cluster.ids(), include),
        }
    }
}

fn hosts(cluster: &Cluster, nodes: impl Iterator<Item = NodeId>, counts: impl Fn(&Pod) -> bool) -> Hosts {
    let count = |id: NodeId| (id, cluster[id].pods.iter().filter(|other| counts(other)).count());
    nodes.map(count).filter(|&(_, count)| count > 0).collect()
}

pub fn marks(cluster: &Cluster, pod: &Pod, nodes: &[NodeId]) -> Vec<i64> {
    let own = pod.rules.spreads.iter().filter(|rule| !rule.hard);
    let tallies: Vec<(&Spread, Hosts)> = match Siblings::of(cluster, pod).map(|siblings| siblings.hosts(cluster)) {
        Some(hosts) => IMPLICIT.iter().map(|rule| (rule, hosts.clone())).collect(),
        None => {
            own.clone().map(|rule| (rule, hosts(cluster, cluster.ids(), |other| rule.counts(pod, other)))).collect()
        }
    };
    if tallies.is_empty() {
        return Vec::new();
    }
    // A node without the label of one of the pod's own constraints gets no marks, and its pods do not count.
    let takes_part = |id: NodeId| own.clone().all(|rule| cluster[id].label(&rule.topology_key).is_some());
    let rivals = Vec::from_iter(nodes.iter().copied().filter(|&id| takes_part(id)));
    let mut sums = vec![0.0; cluster.id_limit()];
    for (rule, mut hosts) in tallies {
        hosts.retain(|&(id, _)| {
            takes_part(id) && cluster[id].node.as_deref().is_some_and(|node| rule.covers(&pod.rules, node))
        });
        rivals.iter().zip(crowding(cluster, rule, &hosts, &rivals)).for_each(|(id, more)| sums[id.index()] += more);
    }
    let crowding = |id: NodeId| sums[id.index()].round() as i64;
    let (least, most) = rivals.iter().fold((i64::MAX, 0), |(a, b), &id| (a.min(crowding(id)), b.max(crowding(id))));
    let mark = |id| (FULL_MARKS * (most + least - crowding(id))).checked_div(most).unwrap_or(FULL_MARKS);
    nodes.iter().map(|&id| if takes_part(id) { mark(id) } else { 0 }).collect()
}

/// By one constraint, for each of the nodes in turn.
fn crowding(cluster: &Cluster, rule: &Spread, hosts: &Hosts, nodes: &[NodeId]) -> impl Iterator<Item = f64> {
    let domain = |id: NodeId| cluster[id].label(&rule.topology_key);
    let mut counts = HashMap::<_, usize>::default();
    hosts.iter().for_each(|&(id, count)| *counts.entry(domain(id)).or_default() += count);
    let domains = Vec::from_iter(nodes.iter().copied().map(domain));
    let places = if rule.topology_key == HOST_LABEL { nodes.len() } else { HashSet::from_iter(&domains).len() };
    // A pod weighs more where there are more places that it could have gone.
    let (weight, allowance) = ((places as f64 + 2.0).ln(), rule.max_skew.saturating_sub(1) as f64);
    let crowding = move |domain| counts.get(&domain).map_or(0.0, |&count| count as f64 * weight) + allowance;
    domains.into_iter().map(move |domain| if domain.is_some() { crowding(domain) } else { 0.0 })
}
