//! When a group is uneven enough to be worth disturbing pods.

use foldhash::HashSet;

use super::Draft;
use crate::{
    model::{GroupId, GroupPath, NodeId, Topology},
    policy::entropy::balance,
};

/// The groups that are triggered or have an episode under way, without those inside another such group.
pub fn widest_episodes(draft: &Draft<'_>, topology: &Topology, under_way: &HashSet<GroupPath>) -> Vec<GroupId> {
    let mut found: Vec<GroupId> = Vec::new();
    for group in topology.ids() {
        let path = &topology[group].path;
        let is_covered = found.iter().any(|&wider| path.starts_with(&topology[wider].path));
        if !is_covered && (under_way.contains(path) || is_triggered(draft, topology, group)) {
            found.push(group);
        }
    }
    found
}

pub fn is_triggered(draft: &Draft<'_>, topology: &Topology, id: GroupId) -> bool {
    let (group, settings, weights) = (&topology[id], draft.settings, &draft.placer.weights);
    let of_group = |id: GroupId| weights.utilisation(&topology[id].load, &topology[id].capacity);
    let mean = of_group(id);
    let is_off = |utilisation: f64| (utilisation - mean).abs() > settings.band * mean;
    let has_outlier = match group.children.as_slice() {
        [] => group.nodes.iter().any(|&node| is_off(draft.utilisation(node))),
        children => children.iter().any(|&child| is_off(of_group(child))),
    };
    let is_unbalanced =
        || id == Topology::ROOT && balance(weights.imbalance(&draft.cluster, &group.nodes)) < settings.least_balance;
    let is_busy =
        |&node: &NodeId| weights.peak(&draft.cluster[node].load, &draft.cluster[node].allocatable) >= settings.busy;
    group.nodes.iter().any(is_busy) && (has_outlier || is_unbalanced())
}
