//! A node, and a container on it: the real shim machine around a pretend process.

use std::{sync::Arc, time::Duration};

use evenkeel::{
    model::{Ending, Health, Main, Name, Pod},
    policy::job::NodeState,
};
use evenkeel_shim::{
    machine::{Action, Machine, StopSignal},
    protocol::{Activity, HEARTBEAT, Mode, Report, Uptime, Verdict},
};
use rand::RngExt;

use crate::{
    checker::{Id, Violation},
    world::{GRACE, Message, Plant, RETRIES, World},
};

const LINGER: Duration = Duration::from_secs(2);

pub struct Node {
    pub name: Name,
    /// As Kubernetes has it.
    pub state: NodeState,
    pub powered: bool,
    pub kubelet: bool,
    /// Nodes talk only within a side. The API server and the operator are on side 0.
    pub side: u8,
    pub reports_blocked: bool,
    /// Packets to its pods are lost.
    pub drops_inbound: bool,
    /// Packets from its pods are lost.
    pub drops_outbound: bool,
    pub last_seen: Duration,
}

impl Node {
    pub fn new(index: usize) -> Self {
        let state = NodeState {
            health: Health::Ready,
            suspect: false,
            mute: true,
            cordoned: false,
            out_of_service: false,
            safety: 1.0,
        };
        let name = index.to_string().into();
        Self {
            name,
            state,
            powered: true,
            kubelet: true,
            side: 0,
            reports_blocked: false,
            drops_inbound: false,
            drops_outbound: false,
            last_seen: Duration::ZERO,
        }
    }

    pub fn is_in_touch(&self) -> bool {
        self.powered && self.kubelet && self.side == 0
    }
}

pub struct Container {
    pub pod: Arc<Pod>,
    pub id: Id,
    pub node: usize,
    pub machine: Machine,
    /// No two machines agree on the time.
    booted: Duration,
    work_left: Duration,
    pub is_running: bool,
    pub knows_door: Option<u32>,
    /// Which of two would-be leaders its connection leads to.
    pub prefers_old_leader: bool,
    report: Report,
    next_report: Duration,
    terminated: Option<Duration>,
    ended: Option<Duration>,
    /// With the termination message.
    pub exited: Option<Option<Verdict>>,
}

impl Container {
    pub fn start(pod: Arc<Pod>, node: usize, world: &mut World) -> Self {
        let id = id_of(&pod);
        let spec = &world.job.spec.tasks[id.0];
        Self {
            machine: Machine::new(spec.idempotent, spec.expected_duration.map(|span| span.get())),
            booted: Duration::from_secs(world.rng.random_range(0..1000)),
            work_left: world.work[id.0],
            is_running: false,
            knows_door: None,
            prefers_old_leader: false,
            report: Report::default(),
            next_report: Duration::ZERO,
            terminated: None,
            ended: None,
            exited: None,
            pod,
            id,
            node,
        }
    }

    pub fn uptime(&self, now: Duration) -> Uptime {
        Uptime(now + self.booted)
    }

    /// The kernel kills it with no word to anyone.
    pub fn crash(&mut self) {
        self.is_running = false;
        if self.exited.is_none() {
            self.exited =
                Some(if let Activity::Ended(verdict) = self.machine.activity() { Some(verdict.clone()) } else { None });
        }
    }

    pub fn send_stop_signal(&mut self, now: Duration) {
        self.terminated.get_or_insert(now);
        self.machine.terminate(StopSignal::Delivered);
    }

    pub fn step(&mut self, world: &mut World, elapsed: Duration) -> Result<(), Violation> {
        if world.api_up && world.nodes[self.node].is_in_touch() && world.rng.random_bool(0.8) {
            self.kubelet(world);
        }
        if self.terminated.is_some_and(|at| world.now > at + GRACE) && world.nodes[self.node].kubelet {
            self.crash();
        }
        if self.exited.is_some() {
            return Ok(());
        }
        if self.is_running {
            self.work(world, elapsed);
        }
        let is_primary = matches!(self.machine.orders().mode, Mode::Run(_));
        match self.machine.tick(self.uptime(world.now)) {
            Some(Action::Start) => self.is_running = true,
            Some(Action::Resume) => {
                world.checker.see(
                    "a primary that paused and resumed",
                    self.machine.report(Uptime::default()).armed_by.is_some(),
                );
                self.is_running = true;
            }
            Some(Action::Stop) if is_primary => {
                world.checker.primary_paused(self.id)?;
                self.is_running = world.plant == Plant::NoFencing;
            }
            Some(Action::Stop) => self.is_running = false,
            Some(Action::Kill) => self.end(world, Verdict::Terminated),
            None => {}
        }
        self.speak(world);
        if self.ended.is_some_and(|at| world.now >= at + LINGER) {
            self.crash();
        }
        Ok(())
    }

    fn work(&mut self, world: &mut World, elapsed: Duration) {
        self.work_left = self.work_left.saturating_sub(elapsed);
        let claims_success = Verdict::Succeeded([("by".into(), self.id.1.to_string())].into());
        if self.terminated.is_some() && world.rng.random_bool(0.3) {
            // It traps SIGTERM and exits with 0, unfinished.
            self.end(world, claims_success);
        } else if self.work_left.is_zero()
            && world.checker.own_failures[self.id.0] < RETRIES
            && world.rng.random_bool(0.05)
        {
            world.checker.own_failures[self.id.0] += 1;
            self.end(world, Verdict::Failed("exit code 1".into()));
        } else if self.work_left.is_zero() {
            world.checker.succeeded.insert(self.id);
            self.end(world, claims_success);
        }
    }

    fn end(&mut self, world: &World, verdict: Verdict) {
        world.tell(|| format!("{:?} ends with {verdict:?}", self.id));
        self.machine.exited(verdict);
        (self.is_running, self.ended) = (false, Some(world.now));
    }

    fn speak(&mut self, world: &mut World) {
        let now = self.uptime(world.now);
        if self.knows_door.is_some()
            && self.knows_door == self.machine.orders().standby
            && let Some(permit) = self.machine.request_permit(now)
        {
            world.post(self.node, Message::Request(self.id, permit));
        }
        let report = Report { beat: self.report.beat, ..self.machine.report(now) };
        if report != self.report || world.now >= self.next_report {
            self.next_report = world.now + if report == self.report { HEARTBEAT.mul_f32(0.8) } else { Duration::ZERO };
            self.report = Report { beat: report.beat + 1, ..report };
            world.post(self.node, Message::Report(self.pod.uid.clone(), self.report.clone(), self.prefers_old_leader));
        }
    }

    fn kubelet(&mut self, world: &mut World) {
        let pod = world.pods.get(&self.pod.name).filter(|pod| pod.uid == self.pod.uid).cloned();
        let task = pod.as_ref().and_then(|pod| pod.task.as_deref());
        task.iter().for_each(|task| self.machine.obey(self.uptime(world.now), task.orders));
        if pod.as_ref().zip(task).is_none_or(|(pod, task)| pod.deleted.is_some() || task.is_expired()) {
            self.send_stop_signal(world.now);
        }
        let main = self.exited.clone().map_or(Main::Running, |verdict| Main::Ended(Ending { verdict, at: None }));
        if task.is_some_and(|task| task.main != main) && world.now >= world.api_back + world.kubelet_backoff {
            world.edit(&self.pod, |pod, task| {
                (pod.finished, task.acknowledged, task.main) = (self.exited.is_some(), true, main)
            });
        }
    }
}

pub fn id_of(pod: &Pod) -> Id {
    let task = pod.task.as_ref().unwrap();
    (task.task.parse().unwrap(), task.ticket.number)
}
