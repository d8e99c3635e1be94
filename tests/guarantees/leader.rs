//! A controller process: the real policy and desk, on stale reads, and liable to die between any two writes.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use evenkeel::{
    api::{FaultTolerantJob, Role, names::Ticket},
    cluster::JobKey,
    controller::desk::Desk,
    model::{Pod, TaskPod, Uid},
    policy::job::{Observed, PodWrite, Refusal, advance, pod_writes},
};
use evenkeel_shim::protocol::Orders;
use foldhash::{HashMap, HashSet};
use rand::RngExt;

use crate::{
    checker::Violation,
    world::{Pods, World},
};

pub struct Leader {
    pub desk: Desk,
    job: FaultTolerantJob,
    version: u64,
    pods: Arc<Pods>,
    /// What its watch has yet to deliver, and when.
    undelivered: VecDeque<(Duration, Arc<Pods>)>,
    pub lag: Duration,
    /// The runtime reconciles only when something has happened, so a missed wake-up shows as a job that never ends.
    pub wake_at: Option<Duration>,
    pub preempted_standbys: HashSet<Uid>,
    refusals: HashMap<String, Refusal>,
}

impl Leader {
    pub fn new(world: &World) -> Self {
        Self {
            desk: Desk::new(world.instant()),
            job: world.job.clone(),
            version: world.version,
            pods: world.pods.clone(),
            undelivered: VecDeque::new(),
            lag: Duration::ZERO,
            wake_at: Some(world.now),
            preempted_standbys: HashSet::default(),
            refusals: HashMap::default(),
        }
    }

    /// Returns whether the process survived.
    pub fn step(&mut self, world: &mut World) -> Result<bool, Violation> {
        let newest = self.undelivered.back().map_or(&self.pods, |(_, pods)| pods);
        if !Arc::ptr_eq(newest, &world.pods) {
            self.undelivered.push_back((world.now + self.lag, world.pods.clone()));
        }
        let mut woken = !self.desk.tick(world.instant()).is_empty() || world.nodes_changed;
        while let Some((_, pods)) = self.undelivered.pop_front_if(|(due, _)| *due <= world.now) {
            (self.pods, woken) = (pods, true);
        }
        if self.version != world.version && (self.lag.is_zero() || world.rng.random_bool(0.1)) {
            (self.job, self.version, woken) = (world.job.clone(), world.version, true);
        }
        if woken || self.wake_at.is_some_and(|at| at <= world.now) { self.reconcile(world) } else { Ok(true) }
    }

    fn reconcile(&mut self, world: &mut World) -> Result<bool, Violation> {
        let key = JobKey::default();
        self.job.status.iter().for_each(|status| self.desk.publish(&key, status, world.instant()));
        let seen = Observed {
            now: world.timestamp(),
            pods: (*self.pods).clone(),
            contacts: self.desk.contacts(&key, world.instant()),
            nodes: world.nodes.iter().map(|node| (node.name.clone(), node.state)).collect(),
            refusals: std::mem::take(&mut self.refusals),
            yielding: self.preempted_standbys.clone(),
            ..Observed::default()
        };
        let (status, effects) = advance(&self.job, world.pipeline, &seen, &mut |_| world.has_capacity);
        self.wake_at = effects.wake_at.map(|at| at.as_duration().unsigned_abs());
        if self.job.status.as_ref() != Some(&status) {
            self.wake_at = Some(world.now);
            if self.version != world.version {
                world.checker.see("a stale write refused", true);
                (self.job, self.version) = (world.job.clone(), world.version);
                return Ok(true);
            }
            world.tell(|| serde_json::json!(status.tasks).to_string());
            world.checker.committed(world.job.status.as_ref(), &status)?;
            (world.job.status, self.job.status) = (Some(status.clone()), Some(status.clone()));
            world.version += 1;
            self.version = world.version;
            self.desk.publish(&key, &status, world.instant());
        }
        for write in pod_writes(&status, &seen.pods, "") {
            if world.is_stormy() && world.rng.random_bool(0.01) {
                return Ok(false);
            }
            if let PodWrite::Discard(pod) = write {
                self.desk.retire(&key, pod.uid.clone(), world.instant());
            }
            match write {
                PodWrite::Create(_, attempt) if world.refuses_pods => {
                    self.refusals.insert(attempt.pod.clone(), Refusal::classify(400, "denied the request".into()));
                    self.wake_at = Some(world.now);
                }
                _ => send(world, &write),
            }
        }
        Ok(true)
    }
}

fn send(world: &mut World, write: &PodWrite<'_>) {
    let now = world.timestamp();
    match *write {
        PodWrite::Create(entry, attempt) if !world.pods.contains_key(attempt.pod.as_str()) => {
            let ticket = Ticket { number: attempt.number, ..Ticket::default() };
            let task = TaskPod {
                task: entry.to_string(),
                ticket,
                role: attempt.role,
                has_finalizer: true,
                awaits_promotion: attempt.role == Role::Backup,
                ..TaskPod::default()
            };
            let uid = world.rng.random::<u64>().to_string();
            let pod = Pod {
                uid: uid.as_str().into(),
                name: attempt.pod.as_str().into(),
                task: Some(task.into()),
                ..Pod::default()
            };
            Arc::make_mut(&mut world.pods).insert(pod.name.clone(), Arc::new(pod));
        }
        PodWrite::Create(..) => {}
        PodWrite::Order(pod, orders, role) => world.edit(pod, |_, task| (task.orders, task.role) = (orders, role)),
        PodWrite::Promote(_, pod) => world.edit(pod, |_, task| task.awaits_promotion = false),
        PodWrite::Expire(pod) => {
            world.edit(pod, |_, task| task.active_deadline_seconds = Some(TaskPod::EXPIRED_DEADLINE_SECONDS))
        }
        PodWrite::Delete(pod) => world.edit(pod, |pod, _| pod.deleted = pod.deleted.or(Some(now))),
        PodWrite::Release(pod) => world.edit(pod, |_, task| task.has_finalizer = false),
        PodWrite::Discard(pod) => world.edit(pod, |pod, task| {
            (task.orders, task.role, task.has_finalizer) = (Orders::DIE, Role::Replaced, false);
            pod.deleted = pod.deleted.or(Some(now));
        }),
    }
}
