//! Which pod is bound directly next, and where.

use std::{sync::Arc, time::Instant};

use crate::{
    cluster::{Hold, View},
    extender::decide::explain,
    model::{FitCheck, Name, NodeId, Pod},
    policy::preference::needs_kube_scheduler,
};

pub struct Pick {
    pub pod: Arc<Pod>,
    pub node: Name,
    pub why: String,
}

/// Bounds one hold of the view's lock. A pod that fits nowhere costs a scan of every node.
const MAX_PODS_PER_CALL: usize = 16;

pub enum PickResult {
    Picked(Pick),
    /// [`MAX_PODS_PER_CALL`] pods were left to kube-scheduler, and more may be queued.
    LimitReached,
    QueueEmpty,
}

/// Reserves the node for the next plain pod that came by `cutoff`, and leaves the pods before it to kube-scheduler.
pub fn next(view: &mut View, cutoff: Instant, now: Instant) -> PickResult {
    for _ in 0..MAX_PODS_PER_CALL {
        let View { queue, ledger, .. } = &mut *view;
        let is_decided = |pod: &Pod| ledger.get(&pod.uid).is_some_and(|held| held.hold != Hold::Nominated);
        let Some(pod) = queue.pop(cutoff, is_decided) else { return PickResult::QueueEmpty };
        if is_decided(&pod) {
            continue;
        }
        let Some((id, steered)) = plain_choice(view, &pod) else {
            view.queue.pass(pod);
            continue;
        };
        let (node, why) = (view.cluster()[id].name.clone(), explain(view, &pod, id, Some(steered)));
        view.placer.placed(&pod, &node);
        view.ledger.reserve(node.clone(), pod.clone(), Hold::Binding, now);
        return PickResult::Picked(Pick { pod, node, why });
    }
    PickResult::LimitReached
}

/// A pod is plain if the fit check can judge it on every node, the server can weigh its preferences, and it fits
/// somewhere without preempting.
fn plain_choice(view: &mut View, pod: &Pod) -> Option<(NodeId, bool)> {
    if pod.nominated.is_some() || pod.rules.unjudged.is_some() {
        return None;
    }
    let target = view.ledger.take_claim(pod).and_then(|node| view.cluster().id(&node));
    let fit = FitCheck::new(view.cluster(), pod);
    let fits = |id| fit.on(id).is_ok();
    match target.filter(|&id| fits(id)) {
        Some(id) => Some((id, true)),
        None if fit.has_doubts() || needs_kube_scheduler(view.cluster(), pod) => None,
        None => view.placer.choose(view.cluster(), pod, view.cluster().ids(), fits).map(|id| (id, false)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{node, pod, pod_from_yaml};

    fn bound_in_turn(pods: impl IntoIterator<Item = Pod>) -> Vec<String> {
        let (mut view, now) = (View::default(), Instant::now());
        view.put_node(node("n", "a", 100, 100), Default::default());
        pods.into_iter().for_each(|pod| drop(view.put_pod(pod, now)));
        let mut names = Vec::new();
        while let PickResult::Picked(pick) = next(&mut view, now, now) {
            names.push(pick.pod.name.to_string());
        }
        names
    }

    fn with_spec(name: &str, fields: &str) -> Pod {
        pod_from_yaml(&format!("{{metadata: {{name: {name}}}, spec: {{schedulerName: evenkeel, {fields}}}}}"))
    }

    #[test]
    fn pods_go_by_priority_until_the_room_is_used() {
        let urgent = Pod { priority: 1, ..pod("z", 60, 1) };
        assert_eq!(bound_in_turn([pod("a", 60, 1), pod("b", 30, 1), urgent]), ["z", "b"]);
    }

    #[test]
    fn a_field_that_is_not_known_sends_the_pod_to_kube_scheduler() {
        let unknown = [
            with_spec("pod-field", "workloadRef: {name: gang}"),
            with_spec("container-field", "containers: [{name: c, accelerators: 1}]"),
            with_spec("host-users", "hostNetwork: true, hostUsers: false"),
            with_spec("mount-options", "containers: [{name: c, volumeMounts: [{bindMountOptions: [noexec]}]}]"),
            with_spec("volume", "volumes: [{name: v, csi: {driver: d}}]"),
        ];
        assert_eq!(bound_in_turn(unknown.into_iter().chain([with_spec("plain", "dnsPolicy: None")])), ["plain"]);
    }

    #[test]
    fn backlog_that_fits_nowhere_is_examined_in_bounded_batches() {
        let (mut view, now) = (View::default(), Instant::now());
        view.put_node(node("n", "a", 100, 100), Default::default());
        for index in 0..10_000 {
            view.put_pod(pod(&index.to_string(), 200, 1), now);
        }
        next(&mut view, now, now);
        assert!(view.queue.fresh_count() >= 9_900, "one hold of the lock examined the whole backlog");
    }

    #[test]
    fn it_yields_to_a_higher_priority_that_is_pending_or_preempting_but_not_to_one_that_is_stuck() {
        let urgent = Pod { priority: 1, ..pod("urgent", 200, 1) };
        let stuck = Pod { unschedulable: Some("no room".into()), ..urgent.clone() };
        let preempting = Pod { nominated: Some("other".into()), ..stuck.clone() };
        let gated = with_spec("gated", "priority: 1, schedulingGates: [{name: g}]");
        let counts = [urgent, preempting, stuck, gated].map(|other| bound_in_turn([other, pod("plain", 1, 1)]).len());
        assert_eq!(counts, [0, 0, 1, 1]);
    }
}
