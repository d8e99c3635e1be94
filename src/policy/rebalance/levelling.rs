//! Evens out one group with as few moves as will do, each as near as it can be.

use std::{cmp::Ordering, collections::BTreeSet, sync::Arc};

use super::{
    Draft, Stay,
    draft::{LEAST_GAIN, gain},
};
use crate::{
    model::{FitCheck, GroupId, NodeId, Pod, Topology},
    policy::preference::InterPodScores,
};

/// The executor makes a few moves and then plans again, so a longer plan would be wasted.
const MOST_MOVES: usize = 3000;

pub fn level(draft: &mut Draft<'_>, topology: &Topology, group: GroupId) {
    let start = draft.move_count();
    match topology[group].children.as_slice() {
        [] => {
            Pass::new(draft, topology, group, None).run(MOST_MOVES);
            return;
        }
        [only] => return level(draft, topology, *only),
        children => children.iter().for_each(|&child| level(draft, topology, child)),
    }
    // What the children can mend on their own causes no move between them.
    let mended = draft.move_count();
    if !Pass::new_trial(draft, topology, group).run(mended + 1) {
        return;
    }

    // Mending each child first would fill nodes that must then give again. So a trial finds where every node ends up,
    // and donors and recipients are then paired nearest first, each only as far as that.
    draft.undo_to(start);
    Pass::new_trial(draft, topology, group).run(MOST_MOVES);
    let mut finals = vec![0.0; draft.cluster.id_limit()];
    topology[group].nodes.iter().for_each(|&id| finals[id.index()] = draft.utilisation(id));
    draft.undo_to(start);

    let mut nearest_first: Vec<_> =
        topology.ids().filter(|&id| topology[id].path.starts_with(&topology[group].path)).collect();
    nearest_first.retain(|&id| topology[id].children.len() != 1);
    nearest_first.sort_by_key(|&id| std::cmp::Reverse(topology[id].path.len()));
    let mut sweep = |finals: Option<&[f64]>| {
        let passes = nearest_first.iter().map(|&id| Pass::new(draft, topology, id, finals).run(MOST_MOVES));
        passes.filter(|&moved| moved).count() > 0
    };
    sweep(Some(&finals));
    // Unequal pods seldom add up to the same loads by another route.
    while sweep(None) {}
}

/// A node, ordered by utilisation.
#[derive(Clone, Copy, PartialEq)]
struct Rung(f64, NodeId);

impl Eq for Rung {}

impl Ord for Rung {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.total_cmp(&other.0).then(self.1.cmp(&other.1))
    }
}

impl PartialOrd for Rung {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Moves pods from the fullest donor to the emptiest recipient within one group, until no move gains.
struct Pass<'a, 'draft> {
    draft: &'a mut Draft<'draft>,
    topology: &'a Topology,
    group: GroupId,
    /// By node: the utilisation beyond which it neither gives nor takes.
    finals: Option<&'a [f64]>,
    /// Its moves will be undone.
    is_trial: bool,
    mean: f64,
    recipients: BTreeSet<Rung>,
}

impl<'a, 'draft> Pass<'a, 'draft> {
    fn new(draft: &'a mut Draft<'draft>, topology: &'a Topology, group: GroupId, finals: Option<&'a [f64]>) -> Self {
        let mean = draft.placer.weights.utilisation(&topology[group].load, &topology[group].capacity);
        Self { draft, topology, group, finals, is_trial: false, mean, recipients: BTreeSet::new() }
    }

    /// A trial only finds the nodes' final loads. It may reach them through a node whose imbalance has not lasted,
    /// where the real plan moves a pod to a new node directly.
    fn new_trial(draft: &'a mut Draft<'draft>, topology: &'a Topology, group: GroupId) -> Self {
        Self { is_trial: true, ..Self::new(draft, topology, group, None) }
    }

    /// Stops when the plan has `limit` moves. Returns whether it made any.
    fn run(mut self, limit: usize) -> bool {
        let start = self.draft.move_count();
        // A move can open the way for a donor that had none, so the last round must find nothing at all.
        while self.draft.move_count() < limit && self.round(limit) {}
        self.draft.move_count() > start
    }

    fn round(&mut self, limit: usize) -> bool {
        let start = self.draft.move_count();
        let mut donors: BTreeSet<_> = self.topology[self.group].nodes.iter().map(|&id| self.rung(id)).collect();
        self.recipients = donors.iter().copied().filter(|rung| self.may_take(*rung, 0.0)).collect();
        while let Some(donor) = donors.pop_last().filter(|_| self.draft.move_count() < limit) {
            let Some((pod, recipient)) = self.pick(donor) else { continue };
            self.draft.make(self.topology, pod, donor.1, recipient.1);
            for old in [donor, recipient] {
                let new = self.rung(old.1);
                donors.remove(&old);
                donors.insert(new);
                self.recipients.remove(&old);
                self.recipients.extend(self.may_take(new, 0.0).then_some(new));
            }
        }
        self.draft.move_count() > start
    }

    /// A waiting standby is the cheapest to move. Then comes the largest pod that fits the emptiest recipient's room
    /// under the mean, and then the smallest that does not.
    fn pick(&mut self, donor: Rung) -> Option<(Arc<Pod>, Rung)> {
        let emptiest = *self.recipients.first().filter(|emptiest| emptiest.0 < donor.0)?;
        let room = self.finals.map_or(self.mean, |finals| finals[emptiest.1.index()]) - emptiest.0;
        let key = |pod: &Arc<Pod>| {
            let size = self.draft.share(&pod.load, emptiest.1);
            (size > room + 1e-9, !pod.is_standby(), if size > room + 1e-9 { size } else { -size })
        };
        let movable = self.draft.movable[donor.1.index()].iter().filter(|pod| self.may_give(donor, pod, emptiest));
        let mut pods: Vec<_> = movable.map(|pod| (key(pod), pod.clone())).collect();
        pods.sort_by(|a, b| a.0.partial_cmp(&b.0).unwrap_or(Ordering::Equal).then_with(|| a.1.name.cmp(&b.1.name)));
        // Replicas on one node are alike, so one speaks for all.
        pods.dedup_by(|a, b| a.0 == b.0 && a.1.workload() == b.1.workload() && !a.1.is_standby());

        pods.into_iter().find_map(|(_, pod)| {
            let found =
                if self.draft.afford_check(&pod) { self.recipient_for(&pod, donor) } else { Err(Stay::Deferred) };
            found.map_err(|stay| self.draft.note(&pod, donor.1, stay)).ok().map(|recipient| (pod, recipient))
        })
    }

    fn recipient_for(&self, pod: &Pod, donor: Rung) -> Result<Rung, Stay> {
        let (draft, cluster) = (&*self.draft, &self.draft.cluster);
        let (fit, mut obstacle) = (FitCheck::new(cluster, pod), None);
        let scores = InterPodScores::new(cluster, pod);
        for &recipient in self.recipients.iter().take_while(|&&recipient| self.may_give(donor, pod, recipient)) {
            let (from, to) = (donor.1, recipient.1);
            if !self.may_take(recipient, draft.share(&pod.load, to)) {
                continue;
            }
            let misfit = || fit.on(to).err().map(Stay::NoFit);
            let check_history = || if self.is_trial { None } else { draft.check_imbalance_lasts(pod, from, to) };
            match draft.objection(pod, &scores, from, to).or_else(check_history).or_else(misfit) {
                Some(stay) => obstacle = obstacle.or(Some(stay)),
                None if gain(cluster, &draft.placer.weights, pod, &cluster[from], &cluster[to]) >= LEAST_GAIN => {
                    return Ok(recipient);
                }
                None => {}
            }
        }
        Err(obstacle.unwrap_or(Stay::NoGain))
    }

    /// Halfway through the move, the donor must still be clearly the fuller of the two, and above its final load. The
    /// recipient's own growth is left to the gain, since a fuller one further on may be larger.
    fn may_give(&self, Rung(utilisation, id): Rung, pod: &Pod, recipient: Rung) -> bool {
        let halfway = utilisation - self.draft.share(&pod.load, id) / 2.0;
        halfway > recipient.0 * (1.0 + LEAST_GAIN) && self.finals.is_none_or(|finals| halfway > finals[id.index()])
    }

    fn may_take(&self, Rung(utilisation, id): Rung, size: f64) -> bool {
        self.finals.is_none_or(|finals| utilisation + size / 2.0 < finals[id.index()])
    }

    fn rung(&self, id: NodeId) -> Rung {
        Rung(self.draft.utilisation(id), id)
    }
}
