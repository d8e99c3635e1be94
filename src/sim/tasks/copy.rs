//! One simulated pod of a task, and how far its work has come.

use std::sync::Arc;

use crate::{
    api::Outcome,
    model::{NodeId, Pod},
    policy::{
        ant_colony::DEFAULT_BANDWIDTH,
        job::{IGNORED_LIMIT, TaskPlan},
    },
    sim::{ASSUMED_DURATION, AttemptSpan, Seconds, engine::World},
};

pub(super) struct Copy {
    pub number: u32,
    pub pod: Arc<Pod>,
    pub node: NodeId,
    /// How long the whole task takes on this node.
    duration: Seconds,
    /// The share that it does ahead, if it began as a standby.
    share: Option<f64>,
    created: Seconds,
    /// When its shim is up.
    pub up: Seconds,
    promoted: Option<Seconds>,
    /// When its node died, and when that is acted on.
    pub loss: Option<(Seconds, Seconds)>,
}

impl Copy {
    pub fn start(
        world: &mut World<'_>,
        plan: &TaskPlan,
        (number, pod): (u32, Pod),
        node: NodeId,
        share: Option<f64>,
    ) -> Self {
        let slot = &world.cluster[node];
        let (speed, bandwidth) = slot.node.as_ref().map_or((1.0, None), |node| (node.speed, node.bandwidth));
        let work = plan.expected_duration().map_or(ASSUMED_DURATION, |duration| duration.as_secs_f64());
        let duration = work / speed + plan.spec.data_megabytes.unwrap_or(0.0) / bandwidth.unwrap_or(DEFAULT_BANDWIDTH);
        let name = slot.name.clone();
        let pod = Arc::new(Pod { node: Some(name.clone()), ..pod });
        world.placer.placed(&pod, &name);
        world.cluster.add_pod(&name, pod.clone());
        // On a node that has died unnoticed it waits for Kubernetes, unless the task has a second pod to compare with.
        let has_witness = world.timing.shims && world.strategy.share(plan, 0.0).is_some();
        let ignored = if has_witness { world.now + IGNORED_LIMIT.as_secs_f64() } else { f64::INFINITY };
        let loss =
            world.down_since(node).map(|died| (world.now, ignored.min(died + world.timing.unreachable).max(world.now)));
        let up = world.now + world.timing.pod_start;
        Self { number, pod, node, duration, share, created: world.now, up, promoted: None, loss }
    }

    pub fn promote(&mut self, world: &mut World<'_>) {
        self.promoted = Some(world.now);
        let (name, mut pod) = (world.cluster[self.node].name.clone(), (*self.pod).clone());
        pod.task.iter_mut().for_each(|task| task.role = crate::api::Role::Primary);
        self.pod = Arc::new(pod);
        world.cluster.remove_pod(&name, &self.pod.uid);
        world.cluster.add_pod(&name, self.pod.clone());
    }

    /// Infinite if it will not finish as things stand.
    pub fn finishes_at(&self) -> Seconds {
        match (self.share, self.promoted) {
            _ if self.loss.is_some() => f64::INFINITY,
            (Some(_), Some(promoted)) => promoted.max(self.up) + self.duration - self.worked_ahead(promoted),
            (Some(share), None) if share < 1.0 => f64::INFINITY,
            _ => self.up + self.duration,
        }
    }

    /// Takes it off its node, and into the report.
    pub fn end(self, world: &mut World<'_>, task: String, outcome: Outcome) {
        let name = world.cluster[self.node].name.clone();
        world.cluster.remove_pod(&name, &self.pod.uid);
        world.tally(self.node, outcome == Outcome::Lost);
        let ended = self.loss.map_or(world.now, |(died, _)| died);
        let as_backup_until = self.promoted.unwrap_or(ended);
        if self.share.is_some() {
            world.report.backup_seconds += self.worked_ahead(as_backup_until);
            world.report.standby_seconds += as_backup_until - self.created;
        }
        let began = if self.share == Some(0.0) { self.promoted.map(|at| at.max(self.up)) } else { Some(self.up) };
        world.report.attempts.push(AttemptSpan {
            task,
            number: self.number,
            node: name.to_string(),
            outcome: Some(outcome),
            standby: self.share.is_some(),
            created: self.created,
            started: began.filter(|&began| began <= ended),
            promoted: self.promoted,
            ended,
        });
    }

    fn worked_ahead(&self, until: Seconds) -> Seconds {
        (until - self.up).clamp(0.0, self.share.unwrap_or(0.0) * self.duration)
    }
}
