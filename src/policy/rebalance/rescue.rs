//! Gets replicas off unreachable nodes. Their work stays in its zone while that is within the band, then in its
//! region, and otherwise goes wherever the load is least.

use super::{Draft, Stay, draft::is_unreachable};
use crate::model::{FitCheck, GroupId, Misfit, NodeId, Pod, Resources, Topology};

/// The executor makes these at once, and then plans again.
const MOST_RESCUES: usize = 200;

/// `open` holds the nodes that can take pods. Returns whether any pod is to be rescued.
pub fn plan(draft: &mut Draft<'_>, mut open: Topology) -> bool {
    let lost: Vec<_> = draft.cluster.ids().filter(|&id| is_unreachable(&draft.cluster[id])).collect();
    let in_doubt = 2 * lost.len() > draft.cluster.ids().count();
    let stranded = lost.iter().flat_map(|&id| draft.movable[id.index()].iter().map(move |pod| (id, pod.clone())));
    let mut stranded: Vec<_> = stranded.collect();
    stranded.sort_by(|(_, a), (_, b)| (b.priority, b.load.cpu, &a.name).cmp(&(a.priority, a.load.cpu, &b.name)));

    let mut load = open[Topology::ROOT].load.clone();
    stranded.iter().for_each(|(_, pod)| load += &pod.load);
    let ceiling = (1.0 + draft.settings.band) * draft.placer.weights.utilisation(&load, &open[Topology::ROOT].capacity);

    let mut tries = 0;
    for (from, pod) in stranded {
        let target = match draft.obstacle(&pod, from).cloned() {
            Some(stay) => Err(stay),
            None if in_doubt => Err(Stay::ClusterInDoubt),
            None if draft.move_count() >= MOST_RESCUES || tries >= 10 * MOST_RESCUES || !draft.afford_check(&pod) => {
                Err(Stay::Deferred)
            }
            None => {
                tries += 1;
                spill(draft, &open, &pod, from, ceiling)
            }
        };
        match target {
            Ok(to) => {
                open.add_load(&draft.cluster[to], &pod.load);
                draft.make(&open, pod, from, to);
            }
            Err(stay) => draft.note(&pod, from, stay),
        }
    }
    draft.move_count() > 0
}

fn spill(draft: &Draft<'_>, open: &Topology, pod: &Pod, from: NodeId, ceiling: f64) -> Result<NodeId, Stay> {
    let search = Search { draft, open, pod, fit: FitCheck::new(&draft.cluster, pod) };
    let mut nearest_first = open.ancestors(&draft.cluster[from]).into_iter().rev();
    let within_band = |group| group == Topology::ROOT || search.utilisation(group, &pod.load) <= ceiling;
    nearest_first.find_map(|group| within_band(group).then(|| search.least_loaded(group))?).ok_or_else(|| {
        let misfit = open[Topology::ROOT].nodes.first().and_then(|&id| search.fit.on(id).err());
        Stay::NoFit(misfit.unwrap_or(Misfit::Gone))
    })
}

struct Search<'a> {
    draft: &'a Draft<'a>,
    open: &'a Topology,
    pod: &'a Pod,
    fit: FitCheck<'a>,
}

impl Search<'_> {
    /// The best node in the least loaded of the group's lowest groups that has one.
    fn least_loaded(&self, group: GroupId) -> Option<NodeId> {
        let mut children = self.open[group].children.clone();
        if children.is_empty() {
            let nodes = self.open[group].nodes.iter().copied();
            return self.draft.placer.choose(&self.draft.cluster, self.pod, nodes, |id| self.fit.on(id).is_ok());
        }
        children.sort_by(|&a, &b| self.utilisation(a, &self.pod.load).total_cmp(&self.utilisation(b, &self.pod.load)));
        children.into_iter().find_map(|child| self.least_loaded(child))
    }

    fn utilisation(&self, group: GroupId, with: &Resources) -> f64 {
        let (group, weights) = (&self.open[group], &self.draft.placer.weights);
        weights.utilisation(&group.load, &group.capacity) + weights.utilisation(with, &group.capacity)
    }
}
