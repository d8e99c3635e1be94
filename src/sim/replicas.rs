//! The pods that are not tasks: placed when pending, recreated when deleted, and moved by the rebalancer.

use std::sync::Arc;

use foldhash::HashSet;
use jiff::Timestamp;

use super::{
    Scenario,
    engine::{Event, World},
};
use crate::{
    model::{Cluster, FitCheck, GroupPath, NodeId, OwnerKind, Pod},
    policy::rebalance::{self, Settings, Situation},
};

pub(super) struct Replicas<'a> {
    settings: &'a Settings,
    /// Whether there is any pod that the rebalancer might move.
    has_movable: bool,
    episodes: HashSet<GroupPath>,
    pending: Vec<Pod>,
    /// Whether room may have appeared since they were last tried.
    pub worth_trying: bool,
    gone: Vec<String>,
}

impl<'a> Replicas<'a> {
    pub fn new(scenario: &'a Scenario, world: &mut World<'_>) -> Self {
        // The simulation's clock starts at 1970, and the pods that it starts with are old and ready.
        let settled = |pod: &Pod| Pod { created: Timestamp::MIN, ready: true, ..pod.clone() };
        let mut has_movable = scenario.pending.iter().any(|pod| pod.ours && pod.owner.is_some());
        for slot in scenario.cluster.ids().map(|id| &scenario.cluster[id]) {
            for pod in slot.pods.iter().filter(|pod| pod.ours && pod.owner.is_some()) {
                has_movable = true;
                world.cluster.remove_pod(&slot.name, &pod.uid);
                world.cluster.add_pod(&slot.name, Arc::new(settled(pod)));
            }
        }
        world.schedule(0.0, Event::Rebalance);
        let (pending, settings) = (scenario.pending.iter().map(settled).collect(), &scenario.rebalancing);
        Self { settings, has_movable, episodes: HashSet::default(), pending, worth_trying: true, gone: Vec::new() }
    }

    /// Other schedulers' pods are placed as Evenkeel would place them.
    pub fn place(&mut self, world: &mut World<'_>) {
        if !std::mem::take(&mut self.worth_trying) {
            return;
        }
        self.pending.sort_by_key(|pod| std::cmp::Reverse(pod.priority));
        self.pending.retain(|pod| {
            let (cluster, fit) = (&world.cluster, FitCheck::new(&world.cluster, pod));
            let found =
                world.placer.choose(cluster, pod, cluster.ids(), |id| cluster[id].is_healthy() && fit.may_fit(id));
            let Some(node) = found.map(|id| cluster[id].name.clone()) else { return true };
            world.cluster.add_pod(&node, Arc::new(Pod { node: Some(node.clone()), ..pod.clone() }));
            false
        });
    }

    pub fn rebalance(&mut self, world: &mut World<'_>) {
        if !self.has_movable {
            return;
        }
        let (now, episodes) = (world.timestamp(), std::mem::take(&mut self.episodes));
        let situation = Situation { now, episodes, ..Situation::default() };
        let plan = rebalance::plan(world.cluster.clone(), &world.placer, self.settings, &situation);
        for planned in &plan.moves {
            world.cluster.remove_pod(&planned.from, &planned.pod.uid);
            let replacement = Pod { node: Some(planned.to.clone()), created: now, ..(*planned.pod).clone() };
            world.cluster.add_pod(&planned.to, Arc::new(replacement));
        }
        if !plan.moves.is_empty() {
            self.worth_trying = true;
            world.schedule(world.now + world.timing.pod_start, Event::Rebalance);
            world.schedule(world.now + self.settings.least_age.as_secs_f64(), Event::Rebalance);
        }
        world.report.moves += plan.moves.len();
        self.episodes = plan.episodes;
    }

    pub fn evict_from(&mut self, world: &mut World<'_>, id: NodeId) {
        let slot = world.cluster[id].clone();
        for pod in slot.pods.iter().filter(|pod| pod.task.is_none()) {
            match pod.owner.as_ref().map(|owner| owner.kind) {
                Some(OwnerKind::DaemonSet | OwnerKind::Node) => continue,
                _ if waits_for_its_node(pod) => continue,
                Some(_) => self.pending.push(Pod { node: None, created: world.timestamp(), ..(**pod).clone() }),
                None => self
                    .gone
                    .push(format!("pod {}/{}: lost with {}, and has no owner", pod.namespace, pod.name, slot.name)),
            }
            world.cluster.remove_pod(&slot.name, &pod.uid);
        }
        self.worth_trying = true;
    }

    pub fn node_returned(&mut self, world: &mut World<'_>) {
        self.worth_trying = true;
        world.schedule(world.now + world.timing.pod_start, Event::Rebalance);
    }

    pub fn stranded(&self, world: &World<'_>) -> impl Iterator<Item = String> {
        let describe = |pod: &Pod| format!("pod {}/{}: {}", pod.namespace, pod.name, why_not(&world.cluster, pod));
        let down = world.cluster.ids().filter(|&id| world.down_since(id).is_some()).map(|id| &world.cluster[id]);
        let waiting = down.flat_map(|slot| {
            let pods = slot.pods.iter().filter(|pod| waits_for_its_node(pod));
            pods.map(|pod| format!("pod {}/{}: is not replaced while {} is down", pod.namespace, pod.name, slot.name))
        });
        self.pending.iter().map(describe).chain(self.gone.iter().cloned()).chain(waiting)
    }
}

/// Whether Kubernetes makes no replacement for it on a node that is unreachable.
fn waits_for_its_node(pod: &Pod) -> bool {
    match pod.owner.as_ref().map(|owner| owner.kind) {
        Some(OwnerKind::DaemonSet | OwnerKind::Node | OwnerKind::FaultTolerantJob) => false,
        Some(OwnerKind::StatefulSet) => true,
        _ => pod.rules.unreachable_tolerations().any(|seconds| seconds.is_none()),
    }
}

/// The commonest reason why a pod does not fit.
pub(super) fn why_not(cluster: &Cluster, pod: &Pod) -> String {
    let (fit, mut reasons) = (FitCheck::new(cluster, pod), std::collections::BTreeMap::<_, usize>::new());
    for id in cluster.ids().filter(|&id| cluster[id].is_healthy()) {
        fit.on(id).err().into_iter().for_each(|misfit| *reasons.entry(misfit).or_default() += 1);
    }
    reasons.into_iter().max_by_key(|(_, count)| *count).map_or("no node is up".into(), |(misfit, _)| misfit.to_string())
}
