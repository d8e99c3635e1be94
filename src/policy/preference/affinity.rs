//! Marks for taints, and for affinity to nodes and to pods.

use foldhash::HashMap;

use super::FULL_MARKS;
use crate::model::{Cluster, Node, NodeId, Pod, rules::Sway};

pub fn to_untainted(cluster: &Cluster, pod: &Pod, nodes: &[NodeId]) -> Vec<i64> {
    if cluster.discouraging_nodes().next().is_none() {
        return Vec::new();
    }
    let shares = shares_of_most(cluster, nodes, |node| pod.rules.discouragement(node));
    shares.into_iter().map(|share| FULL_MARKS - share).collect()
}

pub fn to_nodes(cluster: &Cluster, pod: &Pod, nodes: &[NodeId]) -> Vec<i64> {
    if pod.rules.preferred_nodes.is_empty() {
        return Vec::new();
    }
    shares_of_most(cluster, nodes, |node| pod.rules.liking(node))
}

fn shares_of_most(cluster: &Cluster, nodes: &[NodeId], amount: impl Fn(&Node) -> i64) -> Vec<i64> {
    let amounts = Vec::from_iter(nodes.iter().map(|&id| cluster[id].node.as_deref().map_or(0, &amount)));
    let most = amounts.iter().copied().fold(1, i64::max);
    amounts.into_iter().map(|amount| FULL_MARKS * amount / most).collect()
}

/// It works both ways: other pods' terms that match this one count as its own do.
pub fn to_pods(cluster: &Cluster, pod: &Pod, nodes: &[NodeId]) -> Vec<i64> {
    let own = pod.rules.sways.iter().filter(|sway| !sway.required).flat_map(|sway| {
        let matches = |other: &Pod| sway.term.may_match(other) && other.uid != pod.uid;
        cluster.pods().filter(move |(_, other)| matches(other)).map(move |(id, _)| (id, sway))
    });
    let mut pulls = HashMap::<&str, HashMap<&str, i64>>::default();
    for (id, Sway { term, weight, .. }) in own.chain(sways_on(cluster, pod)) {
        if let Some(value) = cluster[id].label(&term.topology_key) {
            *pulls.entry(&term.topology_key).or_default().entry(value).or_default() += weight;
        }
    }
    if pulls.is_empty() {
        return Vec::new();
    }
    let pull = |&id: &NodeId| pulls.iter().filter_map(|(key, values)| values.get(cluster[id].label(key)?)).sum();
    let pulls: Vec<i64> = nodes.iter().map(pull).collect();
    let least = pulls.iter().copied().min().unwrap_or(0);
    let range = pulls.iter().fold(1, |range, pull| range.max(pull - least));
    // In floating point as in kube-scheduler, which rounds some marks down by one.
    pulls.into_iter().map(|pull| (FULL_MARKS as f64 * ((pull - least) as f64 / range as f64)) as i64).collect()
}

/// The other pods' terms that may match the pod, with those pods' nodes.
pub fn sways_on<'a>(cluster: &'a Cluster, pod: &'a Pod) -> impl Iterator<Item = (NodeId, &'a Sway)> {
    cluster.swaying().around(pod).flat_map(move |(id, other)| {
        let sways = other.rules.sways.iter().filter(move |sway| sway.term.may_match(pod));
        sways.map(move |sway| (id, sway))
    })
}
