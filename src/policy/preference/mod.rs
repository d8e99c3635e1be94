//! Soft preferences, with the result of kube-scheduler's score plugins. They outrank entropy.
//!
//! The server weighs them itself, so that such pods can be bound directly and the simulator places them alike.

mod affinity;
mod spreading;
#[cfg(test)]
mod tests;

use self::spreading::Siblings;
use crate::model::{Cluster, NodeId, Pod, rules::Namespaces};

/// What a scorer gives the best node.
const FULL_MARKS: i64 = 100;

/// Marks for each of the nodes in turn, or none where all are alike.
type Scorer = fn(&Cluster, &Pod, &[NodeId]) -> Vec<i64>;

/// With kube-scheduler's weights.
const SCORERS: [(i64, Scorer); 4] =
    [(3, affinity::to_untainted), (2, affinity::to_nodes), (2, affinity::to_pods), (2, spreading::marks)];

/// What makes a pod like some nodes better than others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Preference {
    /// Its own, another pod's affinity to it, or a node's taint.
    #[strum(serialize = "soft preferences")]
    Stated,
    #[strum(serialize = "the spreading of replicas")]
    Implicit,
}

impl Preference {
    /// A standby has none: being apart from its primary comes first.
    pub fn of(cluster: &Cluster, pod: &Pod) -> Option<Self> {
        if pod.is_standby() {
            return None;
        }
        let rules = &pod.rules;
        let is_stated = !rules.preferred_nodes.is_empty()
            || !rules.sways.is_empty()
            || rules.spreads.iter().any(|spread| !spread.hard)
            || cluster.discouraging_nodes().any(|node| rules.discouragement(node) > 0)
            || affinity::sways_on(cluster, pod).next().is_some();
        if is_stated { Some(Self::Stated) } else { Siblings::of(cluster, pod).map(|_| Self::Implicit) }
    }
}

/// Those of the feasible nodes that the pod likes best. Health comes first.
pub fn favourites(cluster: &Cluster, pod: &Pod, feasible: impl Iterator<Item = NodeId>) -> Vec<NodeId> {
    let (healthy, sick): (Vec<_>, _) = feasible.partition(|&id| cluster[id].is_healthy());
    let nodes = if healthy.is_empty() { sick } else { healthy };
    if nodes.len() < 2 {
        return nodes;
    }
    let mut totals = vec![0; nodes.len()];
    for (weight, scorer) in SCORERS {
        totals.iter_mut().zip(scorer(cluster, pod, &nodes)).for_each(|(total, marks)| *total += weight * marks);
    }
    let best = totals.iter().max();
    nodes.into_iter().zip(&totals).filter(|(_, total)| Some(*total) == best).map(|(id, _)| id).collect()
}

/// How well each node meets the stated preferences between one running pod and the other pods.
pub struct InterPodScores {
    /// For each scorer that tells nodes apart, by [`NodeId::index`].
    scores: Vec<Vec<i64>>,
}

impl InterPodScores {
    pub fn new(cluster: &Cluster, pod: &Pod) -> Self {
        let has_affinity = !pod.rules.sways.is_empty() || affinity::sways_on(cluster, pod).next().is_some();
        let has_soft_spread = pod.rules.spreads.iter().any(|spread| !spread.hard);
        let scorers: [(bool, Scorer); 2] = [(has_affinity, affinity::to_pods), (has_soft_spread, spreading::marks)];
        let mut scores = Vec::new();
        for (_, scorer) in scorers.into_iter().filter(|(applies, _)| *applies && !pod.is_standby()) {
            let nodes: Vec<_> = cluster.ids().collect();
            let mut by_index = vec![0; cluster.id_limit()];
            for (id, score) in nodes.iter().zip(scorer(cluster, pod, &nodes)) {
                by_index[id.index()] = score;
            }
            scores.push(by_index);
        }
        Self { scores }
    }

    /// How many pods [`Self::new`] looks at, in a cluster of `pod_count`.
    pub fn count_visits(cluster: &Cluster, pod: &Pod, pod_count: usize) -> usize {
        let scan_count = pod.rules.sways.len() + pod.rules.spreads.iter().filter(|spread| !spread.hard).count();
        cluster.swaying().count_around(pod) + scan_count * pod_count
    }

    /// Whether moving the pod from `source` to `target` lowers any of its scores.
    pub fn is_worse(&self, source: NodeId, target: NodeId) -> bool {
        self.scores.iter().any(|scores| scores[target.index()] < scores[source.index()])
    }
}

/// Whether a preference depends on a namespace's labels, which only kube-scheduler knows.
pub fn needs_kube_scheduler(cluster: &Cluster, pod: &Pod) -> bool {
    let others = affinity::sways_on(cluster, pod).map(|(_, sway)| sway);
    pod.rules.sways.iter().chain(others).any(|sway| sway.term.namespaces == Namespaces::Unknown)
}
