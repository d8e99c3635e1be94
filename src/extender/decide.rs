//! The extender's answers, as functions of the view.

use std::{sync::Arc, time::Instant};

use crate::{
    cluster::{Hold, View},
    model::{Cluster, FitCheck, Name, NodeId, Pod, Uid},
    policy::{
        placement::{Placer, Rule},
        preference::needs_kube_scheduler,
    },
};

pub const TRY_AGAIN: &str = "the nodes on offer were just taken by other pods, or are not known yet";

#[derive(Debug, PartialEq, Eq)]
pub enum Filtered {
    One(Name),
    /// The pod has preferences that only kube-scheduler can weigh.
    AllBut(Vec<Name>),
    /// The pod already has a node, which is not on offer.
    None,
    /// The ledger knows something that kube-scheduler does not, or the other way round.
    TryAgain,
}

pub fn filter(view: &mut View, pod: Arc<Pod>, offered: &[&str], now: Instant) -> Filtered {
    if let Some(node) = decided_node(view, &pod.uid) {
        return if offered.contains(&&**node) { Filtered::One(node.clone()) } else { Filtered::None };
    }
    // kube-scheduler asks again when a bind or a volume has failed. A steered pod keeps its target.
    let earlier = view.ledger.release(&pod.uid).filter(|earlier| earlier.hold == Hold::Chosen { steered: true });
    let target = earlier.map(|earlier| earlier.node).or_else(|| view.ledger.take_claim(&pod));

    let ids = known(view, offered);
    let target = target.and_then(|node| view.cluster().id(&node)).filter(|id| ids.contains(id));
    let steered = target.and_then(|id| choose(&view.placer, view.cluster(), &pod, &[id]));
    if steered.is_none() && offered.len() > 1 && needs_kube_scheduler(view.cluster(), &pod) {
        // A preference must not lead to a node that looks dead, and that Kubernetes has not tainted yet.
        let sick = ids.iter().map(|&id| &view.cluster()[id]).filter(|slot| !slot.is_healthy());
        let sick: Vec<_> = sick.map(|slot| slot.name.clone()).collect();
        return Filtered::AllBut(if sick.len() < ids.len() { sick } else { Vec::new() });
    }
    let View { ledger, placer, .. } = &mut *view;
    let select_node = |cluster: &Cluster| choose(placer, cluster, &pod, &ids);
    let chosen =
        steered.or_else(|| select_node(&ledger.cluster)).or_else(|| ledger.release_conflicts(&pod, select_node));
    let Some(node) = chosen.map(|id| view.cluster()[id].name.clone()) else {
        return Filtered::TryAgain;
    };
    view.placer.placed(&pod, &node);
    view.ledger.reserve(node.clone(), pod, Hold::Chosen { steered: steered.is_some() }, now);
    Filtered::One(node)
}

/// The offered nodes, best first.
pub fn prioritize(view: &mut View, pod: Arc<Pod>, offered: &[&str], now: Instant) -> Vec<Name> {
    if let Some(node) = decided_node(view, &pod.uid) {
        return vec![node.clone()];
    }
    view.ledger.release(&pod.uid);
    let scores = view.placer.rank(view.cluster(), &pod, known(view, offered).into_iter());
    let ranked: Vec<_> = scores.iter().map(|score| view.cluster()[score.id].name.clone()).collect();
    if let Some(best) = ranked.first() {
        view.placer.placed(&pod, best);
        view.ledger.reserve(best.clone(), pod, Hold::Provisional, now);
    }
    ranked
}

/// No victim dies for a pod that has a node, or for a standby.
pub fn may_preempt(view: &View, pod: &Pod) -> bool {
    decided_node(view, &pod.uid).is_none() && !pod.is_standby()
}

/// Whether preempting `victims` would lose no work and disrupt no service.
pub fn are_all_standbys<'a>(view: &View, mut victims: impl Iterator<Item = &'a Uid>) -> bool {
    victims.all(|uid| view.pod(uid).is_some_and(|pod| pod.is_standby()))
}

pub enum Bind {
    /// With the reason for the choice.
    Send(Arc<Pod>, String),
    /// An earlier request for this very bind has no outcome yet.
    UnderWay,
    Done,
}

/// Checks the node against the ledger, and holds its room.
pub fn begin_bind(view: &mut View, uid: &Uid, node: &Name, now: Instant) -> Result<Bind, String> {
    match decided_node(view, uid) {
        Some(decided) if decided == node && view.ledger.get(uid).is_some() => return Ok(Bind::UnderWay),
        Some(decided) if decided == node => return Ok(Bind::Done),
        Some(decided) => return Err(format!("the pod has gone to {decided}")),
        None => {}
    }
    let reserved = view.ledger.release(uid);
    let pod = reserved.as_ref().map(|reserved| &reserved.pod).or(view.pod(uid)).ok_or("the pod is not known")?.clone();
    let id = view.cluster().id(node).ok_or("the node is not known")?;
    let check = |cluster: &Cluster| FitCheck::new(cluster, &pod).beside_other_pods(id);
    if let Err(misfit) = check(view.cluster()) {
        let selected = view.ledger.release_conflicts(&pod, |cluster| check(cluster).is_ok().then_some(id));
        selected.ok_or_else(|| format!("another pod got to {node} first: {misfit}"))?;
    }

    let steered = match reserved.filter(|reserved| reserved.node == *node).map(|reserved| reserved.hold) {
        Some(Hold::Chosen { steered }) => Some(steered),
        _ => None,
    };
    let why = explain(view, &pod, id, steered);
    view.ledger.reserve(node.clone(), pod.clone(), Hold::Binding, now);
    Ok(Bind::Send(pod, why))
}

/// The reason for a placement, with how the node stood before it. `steered` is unset if kube-scheduler chose.
pub fn explain(view: &View, pod: &Pod, id: NodeId, steered: Option<bool>) -> String {
    let cause = match steered {
        // A standby is steered to the node that its own rule picked.
        Some(true) if pod.task.is_none() => "the rebalancer's target".into(),
        Some(_) => Rule::describe(view.cluster(), pod),
        None => format!("soft preferences, then {}", Rule::of(pod)),
    };
    let slot = &view.cluster()[id];
    let load = view.placer.weights.utilisation(&slot.load, &slot.allocatable) * 100.0;
    format!("{cause}; the node had {load:.0}% load and safety {:.2}", slot.safety)
}

fn decided_node<'a>(view: &'a View, uid: &Uid) -> Option<&'a Name> {
    let binding = view.ledger.get(uid).filter(|reservation| reservation.hold == Hold::Binding);
    binding.map(|reservation| &reservation.node).or_else(|| view.pod(uid)?.node.as_ref())
}

fn known(view: &View, names: &[&str]) -> Vec<NodeId> {
    names.iter().filter_map(|name| view.cluster().id(name)).collect()
}

fn choose(placer: &Placer, cluster: &Cluster, pod: &Pod, candidates: &[NodeId]) -> Option<NodeId> {
    let fit = FitCheck::new(cluster, pod);
    placer.choose(cluster, pod, candidates.iter().copied(), |id| fit.beside_other_pods(id).is_ok())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::{
        cluster::Claim,
        testing::{node, pod},
    };

    #[test]
    fn pod_that_fits_nowhere_releases_only_the_claims_in_its_way() {
        let mut view = View::default();
        let start = Instant::now();
        for name in ["a", "b"] {
            view.put_node(node(name, "zone", 100, 100), Default::default());
        }
        for (index, node) in (0..).zip(["a", "a", "b", "b"]) {
            let claim = Hold::Claim(Claim { owner: "web".into(), name: None, lifetime: Duration::MAX });
            let since = start + Duration::from_secs(index);
            view.ledger.reserve(node.into(), pod(&index.to_string(), 40, 1).into(), claim, since);
        }
        let list_claims = |view: &View| ["0", "1", "2", "3"].map(|uid| view.ledger.get(&uid.into()).is_some());

        assert_eq!(filter(&mut view, pod("huge", 200, 1).into(), &["a", "b"], start), Filtered::TryAgain);
        assert_eq!(list_claims(&view), [true; 4]);
        assert_eq!(filter(&mut view, pod("new", 50, 1).into(), &["a", "b"], start), Filtered::One("a".into()));
        assert_eq!(list_claims(&view), [true, false, true, true]);
    }
}
