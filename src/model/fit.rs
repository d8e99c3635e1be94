//! The one check of whether a pod may go to a node. It follows kube-scheduler's filters, and says so where it cannot.

use foldhash::{HashMap, HashSet};
use kube::core::SelectorExt;

use super::{
    Cluster, Node, NodeId, Pod, Resource, Slot,
    rules::{Namespaces, PodTerm, Spread},
};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Misfit {
    #[error("the node is gone")]
    Gone,
    #[error("the node is cordoned")]
    Cordoned,
    #[error("the pod does not select the node")]
    NotSelected,
    #[error("the pod does not tolerate the taint {0}")]
    Taint(String),
    #[error("not enough {0}")]
    Lacks(Resource),
    #[error("host port {0} is taken")]
    HostPort(u16),
    #[error("pod anti-affinity forbids it")]
    AntiAffinity,
    #[error("it would break the pod's topology spread")]
    Spread,
    /// Every rule that Evenkeel understands holds, but there is one that it does not.
    #[error("only kube-scheduler can judge {0}")]
    Unknown(String),
}

impl Misfit {
    pub fn is_unknown(&self) -> bool {
        matches!(self, Self::Unknown(_))
    }
}

/// Does the cluster-wide counting for one pod once, so that each node then costs little.
///
/// If the pod itself is in the cluster, anti-affinity and spread leave it out: the question is where it could move.
pub struct FitCheck<'a> {
    cluster: &'a Cluster,
    pod: &'a Pod,
    needs: Vec<(Resource, i64)>,
    /// Values of topology keys that anti-affinity closes to the pod.
    closed: Domains<'a>,
    /// The same where it depends on a namespace's labels.
    maybe_closed: Domains<'a>,
    spreads: Vec<SpreadCount<'a>>,
}

type Domains<'a> = HashMap<&'a str, HashSet<&'a str>>;

impl<'a> FitCheck<'a> {
    pub fn new(cluster: &'a Cluster, pod: &'a Pod) -> Self {
        let mut check = Self {
            cluster,
            pod,
            needs: pod.requests.iter().collect(),
            closed: Domains::default(),
            maybe_closed: Domains::default(),
            spreads: pod.rules.spreads.iter().filter(|rule| rule.hard).map(|rule| count(cluster, pod, rule)).collect(),
        };
        for (id, other) in cluster.repelling().around(pod) {
            for term in other.rules.anti_affinity.iter().filter(|term| term.may_match(pod)) {
                check.close(term, &cluster[id]);
            }
        }
        for term in &pod.rules.anti_affinity {
            for slot in cluster.ids().map(|id| &cluster[id]) {
                if slot.pods.iter().any(|other| term.may_match(other) && other.uid != pod.uid) {
                    check.close(term, slot);
                }
            }
        }
        check
    }

    /// How many pods [`Self::new`] looks at, in a cluster of `pod_count`.
    pub fn visits(cluster: &Cluster, pod: &Pod, pod_count: usize) -> usize {
        let scans = pod.rules.anti_affinity.len() + pod.rules.spreads.iter().filter(|rule| rule.hard).count();
        cluster.repelling().count_around(pod) + scans * pod_count
    }

    /// Whether the verdict on some node may be [`Misfit::Unknown`].
    pub fn has_doubts(&self) -> bool {
        self.pod.rules.unjudged.is_some() || !self.maybe_closed.is_empty()
    }

    pub fn on(&self, id: NodeId) -> Result<(), Misfit> {
        self.apart_from_room(id)?;
        self.room(id)?;
        self.doubts(id)
    }

    /// Whether nothing that Evenkeel can judge speaks against the node.
    pub fn may_fit(&self, id: NodeId) -> bool {
        self.room(id).is_ok() && self.apart_from_room(id).is_ok()
    }

    /// The rules that depend on other pods, and so can be broken by a bind that kube-scheduler has not seen.
    pub fn beside_other_pods(&self, id: NodeId) -> Result<(), Misfit> {
        let slot = &self.cluster[id];
        // A resource that the node does not list is one that kube-scheduler was told to ignore, or gets elsewhere.
        let short = self.needs.iter().find(|need| lacks(slot, need) && slot.allocatable.get(&need.0) > 0);
        short.map_or(Ok(()), |(resource, _)| Err(Misfit::Lacks(resource.clone())))?;
        self.neighbours(slot)
    }

    pub fn room(&self, id: NodeId) -> Result<(), Misfit> {
        let short = self.needs.iter().find(|need| lacks(&self.cluster[id], need));
        short.map_or(Ok(()), |(resource, _)| Err(Misfit::Lacks(resource.clone())))
    }

    /// Every rule that Evenkeel can judge, except for room.
    pub fn apart_from_room(&self, id: NodeId) -> Result<(), Misfit> {
        let (slot, rules) = (&self.cluster[id], &self.pod.rules);
        let node = slot.node.as_deref().ok_or(Misfit::Gone)?;
        if node.cordoned && !rules.tolerates_cordon() {
            return Err(Misfit::Cordoned);
        }
        if !rules.selects(node) {
            return Err(Misfit::NotSelected);
        }
        if let Some(taint) = rules.barred_by(node) {
            return Err(Misfit::Taint(taint.key.clone()));
        }
        self.neighbours(slot)
    }

    fn neighbours(&self, slot: &Slot) -> Result<(), Misfit> {
        for port in &self.pod.rules.host_ports {
            if slot.pods.iter().flat_map(|other| &other.rules.host_ports).any(|taken| taken.clashes_with(port)) {
                return Err(Misfit::HostPort(port.port));
            }
        }
        if is_within(&self.closed, slot) {
            return Err(Misfit::AntiAffinity);
        }
        if self.spreads.iter().all(|spread| spread.allows(slot)) { Ok(()) } else { Err(Misfit::Spread) }
    }

    fn doubts(&self, id: NodeId) -> Result<(), Misfit> {
        match &self.pod.rules.unjudged {
            Some(field) => Err(Misfit::Unknown(field.clone())),
            None if is_within(&self.maybe_closed, &self.cluster[id]) => {
                Err(Misfit::Unknown("another pod's namespaceSelector".into()))
            }
            None => Ok(()),
        }
    }

    fn close(&mut self, term: &'a PodTerm, slot: &'a Slot) {
        let domains = if term.namespaces == Namespaces::Unknown { &mut self.maybe_closed } else { &mut self.closed };
        if let Some(value) = slot.label(&term.topology_key) {
            domains.entry(&term.topology_key).or_default().insert(value);
        }
    }
}

fn lacks(slot: &Slot, (resource, amount): &(Resource, i64)) -> bool {
    *amount > slot.allocatable.get(resource).saturating_sub(slot.requested.get(resource))
}

fn is_within(domains: &Domains<'_>, slot: &Slot) -> bool {
    domains.iter().any(|(key, values)| slot.label(key).is_some_and(|value| values.contains(value)))
}

struct SpreadCount<'a> {
    key: &'a str,
    counts: HashMap<&'a str, usize>,
    /// The most matching pods that a domain may hold once the pod has joined it.
    ceiling: usize,
    /// 1 if the pod matches its own constraint.
    own: usize,
}

impl SpreadCount<'_> {
    fn allows(&self, slot: &Slot) -> bool {
        slot.label(self.key).is_some_and(|value| self.counts.get(value).unwrap_or(&0) + self.own <= self.ceiling)
    }
}

fn count<'a>(cluster: &'a Cluster, pod: &Pod, rule: &'a Spread) -> SpreadCount<'a> {
    let is_eligible = |node: &Node| {
        pod.rules.spreads.iter().all(|spread| !spread.hard || node.label(&spread.topology_key).is_some())
            && rule.covers(&pod.rules, node)
    };
    let mut counts = HashMap::default();
    for slot in cluster.ids().map(|id| &cluster[id]) {
        if let Some(value) = slot.label(&rule.topology_key).filter(|_| slot.node.as_deref().is_some_and(is_eligible)) {
            *counts.entry(value).or_default() += slot.pods.iter().filter(|other| rule.counts(pod, other)).count();
        }
    }
    let fewest = if counts.len() < rule.min_domains { 0 } else { counts.values().copied().min().unwrap_or(0) };
    let own = rule.selector.as_ref().is_some_and(|selector| selector.matches(&pod.labels)).into();
    SpreadCount { key: &rule.topology_key, counts, ceiling: fewest + rule.max_skew, own }
}
