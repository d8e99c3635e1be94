//! One run: a job of two tasks on four nodes, a period of faults, and then a period in which the job must end.

use std::{
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use evenkeel::{
    api::{FaultTolerantJob, JobSpec},
    model::{Health, Name, Pod, TaskPod, Uid},
    policy::job::Pipeline,
};
use evenkeel_shim::protocol::{Door, Permit, Reply, Report};
use jiff::Timestamp;
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IteratorRandom};
use serde_json::json;

use crate::{
    checker::{Checker, Id, Violation},
    leader::Leader,
    node::{Container, Node, id_of},
};

pub type Pods = foldhash::HashMap<Name, Arc<Pod>>;

pub const GRACE: Duration = Duration::from_secs(3);
/// Kubernetes' 50 s and 300 s, shortened so that more runs reach them.
const UNREACHABLE_AFTER: Duration = Duration::from_secs(15);
const DELETED_AFTER: Duration = Duration::from_secs(30);
/// How long after the last fault the job may take to end, and then how long its pods may take to go.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(900);
/// In some runs the faults of this many nodes last until the job has ended.
const PERMANENTLY_FAULTY_NODE_COUNT: usize = 2;
pub const RETRIES: u32 = 2;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);
/// Each of the two tasks idempotent or not. In the last two jobs, an attempt can time out.
static JOBS: LazyLock<[(FaultTolerantJob, Pipeline); 6]> = LazyLock::new(|| {
    let variants = [
        ([false, false], None),
        ([false, true], None),
        ([true, false], None),
        ([true, true], None),
        ([false, false], Some("20s")),
        ([true, true], Some("20s")),
    ];
    variants.map(|(idempotent, timeout)| {
        let task = |index: usize| {
            json!({"name": index.to_string(), "image": "i", "command": ["c"], "dependsOn": vec!["0"; index], "retries": RETRIES,
                   "retryBackoff": "1s", "expectedDuration": "8s", "idempotent": idempotent[index], "timeout": timeout})
        };
        let template = json!({"spec": {"terminationGracePeriodSeconds": GRACE.as_secs()}});
        let spec: JobSpec = serde_json::from_value(json!({"podTemplate": template, "tasks": [task(0), task(1)]})).unwrap();
        let job = FaultTolerantJob::new("job", spec);
        let pipeline = Pipeline::compile(&job).unwrap();
        (job, pipeline)
    })
});

/// A fault built in on purpose, to show that the checker would see it.
#[derive(Clone, Copy, PartialEq)]
pub enum Plant {
    Nothing,
    NoFencing,
}

#[derive(Clone)]
pub enum Message {
    Report(Uid, Report, bool),
    Reply(Uid, Reply),
    Request(Id, Permit),
    Grant(Id, Permit),
}

pub struct World {
    pub rng: SmallRng,
    pub plant: Plant,
    verbose: bool,
    pub checker: Checker,
    pub now: Duration,
    storm_ends: Duration,
    pub work: [Duration; 2],
    message_loss: f64,

    pub job: FaultTolerantJob,
    pub pipeline: &'static Pipeline,
    pub version: u64,
    pub pods: Arc<Pods>,
    pub api_up: bool,
    pub api_back: Duration,
    /// How long after an outage the kubelets write again.
    pub kubelet_backoff: Duration,

    pub nodes: Vec<Node>,
    pub nodes_changed: bool,
    pub containers: Vec<Container>,
    /// The newest last. An old one does not know that it was deposed.
    pub leaders: Vec<Leader>,
    pub operator_up: bool,
    /// Admission denies every new pod.
    pub refuses_pods: bool,
    /// Whether a standby fits anywhere.
    pub has_capacity: bool,
    /// When each arrives, and the side that it was sent on.
    in_flight: Vec<(Duration, u8, Message)>,
}

impl World {
    pub fn new(seed: u64, plant: Plant, verbose: bool) -> Self {
        let mut rng = SmallRng::seed_from_u64(seed);
        let (job, pipeline) = &JOBS[rng.random_range(0..JOBS.len())];
        let mut checker = Checker::default();
        checker.outages_only = rng.random_bool(0.15);
        // A long task is still running when Kubernetes gives up on its node.
        let first_task_seconds = if rng.random_bool(0.1) { rng.random_range(50..70) } else { rng.random_range(5..30) };
        Self {
            plant,
            verbose,
            now: Duration::ZERO,
            storm_ends: Duration::from_secs(rng.random_range(10..70)),
            work: [first_task_seconds, rng.random_range(0..6)].map(Duration::from_secs),
            message_loss: if checker.outages_only { 0.0 } else { [0.0, 0.05, 0.4][rng.random_range(0..3)] },
            job: job.clone(),
            pipeline,
            version: 0,
            pods: Arc::default(),
            api_up: true,
            api_back: Duration::ZERO,
            kubelet_backoff: Duration::ZERO,
            nodes: (0..4).map(Node::new).collect(),
            nodes_changed: false,
            containers: Vec::new(),
            leaders: Vec::new(),
            operator_up: true,
            refuses_pods: false,
            has_capacity: true,
            in_flight: Vec::new(),
            checker,
            rng,
        }
    }

    /// Returns the rare situations that the run reached.
    pub fn run(mut self) -> Result<Vec<&'static str>, Violation> {
        while self.is_stormy() && !self.is_finished() {
            if self.rng.random_bool(0.07) {
                self.inject_random_fault();
            }
            self.step()?;
        }
        self.heal_control_plane();
        let has_permanent_faults = self.rng.random_bool(0.3);
        self.heal_nodes(if has_permanent_faults { PERMANENTLY_FAULTY_NODE_COUNT } else { 0 });
        self.run_until(Self::has_job_ended, "the job did not end")?;
        self.heal_nodes(0);
        self.run_until(Self::is_finished, "the job's pods did not end")?;
        Ok(self.checker.sights.into_iter().collect())
    }

    fn run_until(&mut self, is_done: impl Fn(&Self) -> bool, violation: &str) -> Result<(), Violation> {
        let deadline = self.now + RECOVERY_TIMEOUT;
        while !is_done(self) {
            self.step()?;
            if self.now > deadline {
                return Err(format!("{violation}: {}", json!(self.job.status)));
            }
        }
        Ok(())
    }

    pub fn is_stormy(&self) -> bool {
        self.now < self.storm_ends
    }

    pub fn instant(&self) -> Instant {
        *START + self.now
    }

    pub fn timestamp(&self) -> Timestamp {
        Timestamp::UNIX_EPOCH + self.now
    }

    pub fn tell(&self, story: impl Fn() -> String) {
        if self.verbose {
            println!("{:6.1?} {}", self.now, story());
        }
    }

    pub fn edit(&mut self, pod: &Pod, change: impl FnOnce(&mut Pod, &mut TaskPod)) {
        let Some(mut pod) = self.pods.get(&pod.name).filter(|stored| stored.uid == pod.uid).map(|pod| (**pod).clone())
        else {
            return;
        };
        let mut task = pod.task.take().unwrap();
        change(&mut pod, &mut task);
        let pods = Arc::make_mut(&mut self.pods);
        if pod.deleted.is_some() && !task.has_finalizer && (pod.finished || pod.node.is_none()) {
            pods.remove(&pod.name);
        } else {
            pods.insert(pod.name.clone(), Arc::new(Pod { task: Some(task), ..pod }));
        }
    }

    /// Messages can be lost, late, reordered and repeated.
    pub fn post(&mut self, node: usize, message: Message) {
        let sender = &self.nodes[node];
        // A report goes over TCP, which needs both directions.
        let is_report_blocked =
            (sender.reports_blocked || sender.drops_inbound) && matches!(message, Message::Report(..));
        if is_report_blocked || sender.drops_outbound {
            return;
        }
        let loss = if self.is_stormy() { self.message_loss } else { 0.0 };
        if self.rng.random_bool(loss / 4.0) {
            let late = self.now + Duration::from_millis(self.rng.random_range(0..12_000));
            self.in_flight.push((late, self.nodes[node].side, message.clone()));
        }
        if !self.rng.random_bool(loss) {
            self.in_flight.push((self.now, self.nodes[node].side, message));
        }
    }

    fn has_job_ended(&self) -> bool {
        self.job.status.as_ref().is_some_and(|status| status.phase.has_ended())
    }

    fn is_finished(&self) -> bool {
        self.has_job_ended()
            && self.containers.iter().all(|container| container.exited.is_some())
            && self.pods.values().all(|pod| pod.finished && pod.task.as_ref().is_some_and(|task| !task.has_finalizer))
    }

    fn step(&mut self) -> Result<(), Violation> {
        let elapsed = Duration::from_millis(self.rng.random_range(200..800));
        self.now += elapsed;
        if self.api_up {
            self.play_kubernetes();
        }
        let mut containers = std::mem::take(&mut self.containers);
        containers.iter_mut().try_for_each(|container| container.step(self, elapsed))?;
        containers.retain(|c| {
            c.exited.is_none() || self.pods.get(&c.pod.name).is_some_and(|p| p.uid == c.pod.uid && !p.finished)
        });
        self.containers = containers;
        for task in (0..2).filter(|&task| !self.job.spec.tasks[task].idempotent) {
            let running = self.containers.iter().filter(|container| container.is_running && container.id.0 == task);
            self.checker.running_together(task, &running.map(|container| container.id.1).collect::<Vec<_>>())?;
        }
        // Twice, so that an answer can come within the step.
        self.deliver();
        self.deliver();
        self.lead()
    }

    fn lead(&mut self) -> Result<(), Violation> {
        if !(self.api_up && self.operator_up) {
            self.leaders.clear();
        } else if self.leaders.is_empty() {
            self.leaders.push(Leader::new(self));
        }
        for mut leader in std::mem::take(&mut self.leaders) {
            if leader.step(self)? {
                self.leaders.push(leader);
            }
        }
        self.nodes_changed = false;
        Ok(())
    }

    fn deliver(&mut self) {
        let now = self.now;
        for (_, side, message) in self.in_flight.extract_if(.., |(due, ..)| *due <= now).collect::<Vec<_>>() {
            if let Message::Report(uid, report, to_old) = message {
                let instant = self.instant();
                let leader = if to_old { self.leaders.first_mut() } else { self.leaders.last_mut() };
                let Some(leader) = leader.filter(|_| side == 0) else { continue };
                let door = Some(Door { address: ([127, 0, 0, 1], 1).into(), secret: String::new() });
                if let Ok((reply, news)) = leader.desk.hear(&uid, Report { door, ..report }, instant) {
                    leader.wake_at = news.map(|_| now).or(leader.wake_at);
                    self.in_flight.push((now, 0, Message::Reply(uid, reply)));
                }
                continue;
            }
            let is_recipient = |container: &&mut Container| match &message {
                Message::Reply(uid, _) | Message::Report(uid, ..) => container.pod.uid == *uid,
                Message::Request((task, _), permit) => container.id == (*task, permit.standby),
                Message::Grant(id, _) => container.id == *id,
            };
            let can_receive = |node: &Node| node.side == side && !node.drops_inbound;
            let mut reachable =
                self.containers.iter_mut().filter(|c| c.exited.is_none() && can_receive(&self.nodes[c.node]));
            let Some(container) = reachable.find(is_recipient) else { continue };
            let (uptime, node) = (container.uptime(now), container.node);
            match message {
                Message::Reply(_, Reply { orders, door }) => {
                    container.machine.obey(uptime, orders);
                    container.knows_door = door.and(orders.standby).or(container.knows_door);
                }
                Message::Request(from, permit) => {
                    container
                        .machine
                        .grant_permit(uptime, permit)
                        .into_iter()
                        .for_each(|p| self.post(node, Message::Grant(from, p)));
                }
                Message::Grant(_, permit) => container.machine.accept_permit(&permit),
                Message::Report(..) => {}
            }
        }
    }

    /// The node controller, the scheduler, and the kubelets' part before a container exists.
    fn play_kubernetes(&mut self) {
        for node in &mut self.nodes {
            node.last_seen = if node.is_in_touch() { self.now } else { node.last_seen.max(self.api_back) };
            let health =
                if self.now > node.last_seen + UNREACHABLE_AFTER { Health::Unreachable } else { Health::Ready };
            self.nodes_changed |= std::mem::replace(&mut node.state.health, health) != health;
        }
        let mut pods: Vec<_> = self.pods.values().filter(|pod| !pod.finished).cloned().collect();
        pods.sort_by_key(|pod| id_of(pod));
        for pod in pods {
            let Some(node) = pod.node.as_ref().map(|node| node.parse::<usize>().unwrap()) else {
                let sibling =
                    |other: &&Arc<Pod>| id_of(other).0 == id_of(&pod).0 && other.deleted.is_none() && !other.finished;
                let taken: Vec<_> = self.pods.values().filter(sibling).filter_map(|other| other.node.clone()).collect();
                let open = self
                    .nodes
                    .iter()
                    .filter(|n| n.state.health == Health::Ready && !n.state.cordoned && !taken.contains(&n.name));
                let node = open.choose(&mut self.rng).map(|node| node.name.clone());
                self.edit(&pod, |pod, _| pod.node = node);
                continue;
            };
            let is_past_toleration = self.now > self.nodes[node].last_seen + DELETED_AFTER;
            if is_past_toleration && !self.checker.deleted_by_others.contains(&id_of(&pod)) {
                self.delete(&pod, false);
            } else if self.nodes[node].is_in_touch() && self.containers.iter().all(|c| c.pod.uid != pod.uid) {
                if pod.deleted.is_some() {
                    self.edit(&pod, |pod, _| pod.finished = true);
                } else if !pod.task.as_ref().is_some_and(|task| task.acknowledged) {
                    self.edit(&pod, |_, task| task.acknowledged = true);
                } else if self.rng.random_bool(0.7) {
                    let container = Container::start(pod, node, self);
                    self.containers.push(container);
                }
            }
        }
    }

    pub fn delete(&mut self, pod: &Pod, without_trace: bool) {
        self.tell(|| format!("{:?} is deleted, without trace: {without_trace}", id_of(pod)));
        self.checker.deleted_by_others.insert(id_of(pod));
        let now = self.timestamp();
        self.edit(pod, |pod, _| pod.deleted = pod.deleted.or(Some(now)));
        if without_trace {
            Arc::make_mut(&mut self.pods).remove(&pod.name);
        }
    }
}
