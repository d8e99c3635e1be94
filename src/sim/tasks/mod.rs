//! The jobs' tasks: started in order, backed up, lost and finished.

mod copy;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use self::copy::Copy;
use super::{
    Scenario, Seconds, SimJob,
    engine::{Event, World},
    replicas::why_not,
};
use crate::{
    api::{DEFAULT_PARALLELISM, Outcome, Title, names::StandbyTicket},
    model::{FitCheck, NodeId, Pod},
    policy::{
        job::{MOST_LOSSES, TaskPlan},
        standby_room,
    },
};

/// A task, or one item of a fan-out.
struct Task<'a> {
    job: usize,
    /// Its index in the job's spec.
    index: usize,
    plan: &'a TaskPlan,
    title: String,
    /// Where it stands in the order of starting.
    rank: usize,
    attempts: u32,
    losses: u32,
    primary: Option<Copy>,
    standby: Option<Copy>,
}

struct Job<'a> {
    spec: &'a SimJob,
    /// Where its tasks start in the list of all.
    offset: usize,
    /// By task of the spec: its children, its items that have yet to succeed, and its parents that have.
    children: Vec<Vec<usize>>,
    items_left: Vec<usize>,
    parents_left: Vec<usize>,
    free_slots: u32,
}

pub(super) struct Tasks<'a> {
    jobs: Vec<Job<'a>>,
    tasks: Vec<Task<'a>>,
    /// Ranks and indexes of the tasks that could start.
    ready: BTreeSet<(usize, usize)>,
    running: BTreeSet<(usize, usize)>,
    succeeded: usize,
    failed: Vec<String>,
    last_success: Seconds,
}

impl<'a> Tasks<'a> {
    pub fn new(scenario: &'a Scenario, world: &World<'_>) -> Self {
        let (jobs, tasks, ready, running, failed) = Default::default();
        let mut all = Self { jobs, tasks, ready, running, failed, succeeded: 0, last_success: 0.0 };
        for spec in &scenario.jobs {
            let (plans, job, offset) = (&spec.pipeline.tasks, all.jobs.len(), all.tasks.len());
            let order =
                world.strategy.order(&spec.pipeline, world.strategy.placement().unwrap_or(spec.job.spec.placement));
            let (mut ranks, mut children) = (vec![0; plans.len()], vec![Vec::new(); plans.len()]);
            order.iter().enumerate().for_each(|(rank, &index)| ranks[index] = rank);
            let prefix =
                spec.job.metadata.name.as_ref().filter(|_| scenario.jobs.len() > 1).map(|name| format!("{name}/"));
            for (index, plan) in plans.iter().enumerate() {
                plan.parents.iter().for_each(|&parent| children[parent].push(index));
                all.tasks.extend((0..plan.entries.len() as u32).map(|item| {
                    let title = Title(&plan.spec.name, plan.spec.items.as_ref().map(|_| item));
                    let title = format!("{}{title}", prefix.as_deref().unwrap_or_default());
                    Task {
                        job,
                        index,
                        plan,
                        title,
                        rank: ranks[index],
                        attempts: 0,
                        losses: 0,
                        primary: None,
                        standby: None,
                    }
                }));
            }
            let (items_left, parents_left) = plans.iter().map(|plan| (plan.entries.len(), plan.parents.len())).unzip();
            let free_slots = spec.job.spec.parallelism.unwrap_or(DEFAULT_PARALLELISM);
            all.jobs.push(Job { spec, offset, children, items_left, parents_left, free_slots });
            (0..plans.len())
                .filter(|&index| plans[index].parents.is_empty())
                .for_each(|index| all.make_ready(job, index));
        }
        all
    }

    pub fn count(&self) -> usize {
        self.tasks.len()
    }

    pub fn ended(&self) -> usize {
        self.succeeded + self.failed.len()
    }

    pub fn any_running(&self) -> bool {
        !self.running.is_empty()
    }

    pub fn finish_time(&self) -> Option<Seconds> {
        (self.succeeded == self.count() && self.succeeded > 0).then_some(self.last_success)
    }

    pub fn stranded(&self, world: &World<'_>) -> impl Iterator<Item = String> {
        let describe = |&(_, task): &(usize, usize)| {
            format!("task {}: {}", self.tasks[task].title, why_not(&world.cluster, self.model(task)))
        };
        self.ready.iter().map(describe).chain(self.failed.iter().cloned())
    }

    /// Starts what fits, and then gives standbys the room that is left.
    pub fn launch(&mut self, world: &mut World<'_>) {
        let mut misfits: Vec<&Pod> = Vec::new();
        let is_alike = |a: &Pod, b: &Pod| a.requests == b.requests && a.rules == b.rules;
        for (rank, task) in self.ready.clone() {
            let model = self.model(task);
            if self.jobs[self.tasks[task].job].free_slots == 0 || misfits.iter().any(|misfit| is_alike(misfit, model)) {
                continue;
            }
            if self.start_primary(world, task) {
                self.ready.remove(&(rank, task));
                self.running.insert((rank, task));
                self.jobs[self.tasks[task].job].free_slots -= 1;
            } else {
                misfits.push(model);
            }
        }
        for (_, task) in self.running.clone() {
            let model = self.model(task);
            if self.tasks[task].standby.is_none() && !misfits.iter().any(|misfit| is_alike(misfit, model)) {
                self.start_standby(world, task);
            }
        }
    }

    pub fn node_died(&mut self, world: &mut World<'_>, node: NodeId) {
        // A pod that is still starting is given up once any shim on its node has gone silent.
        let mut copies = self
            .running
            .iter()
            .flat_map(|&(_, index)| self.tasks[index].primary.iter().chain(&self.tasks[index].standby));
        let is_watched = world.timing.shims && copies.any(|copy| copy.node == node && copy.up <= world.now);
        let until_suspect =
            if is_watched { world.timing.detection(true, false, 0.0) } else { world.timing.unreachable };
        for &(_, index) in &self.running {
            let Task { plan, primary, standby, .. } = &mut self.tasks[index];
            let (now, timing) = (world.now, world.timing);
            let is_armed = standby.as_ref().is_some_and(|standby| standby.loss.is_none() && standby.up <= now);
            for (copy, idempotent) in [(primary, plan.spec.idempotent), (standby, true)] {
                if let Some(copy) = copy.as_mut().filter(|copy| copy.node == node && copy.loss.is_none()) {
                    let delay = if copy.up > now {
                        until_suspect
                    } else {
                        timing.detection(idempotent, is_armed, now - copy.up)
                    };
                    copy.loss = Some((now, now + delay));
                    world.schedule(now + delay, Event::Task(index));
                }
            }
        }
    }

    /// Its kubelet reports the pods that died with it.
    pub fn node_returned(&mut self, world: &mut World<'_>, node: NodeId) {
        for &(_, index) in &self.running {
            let Task { primary, standby, .. } = &mut self.tasks[index];
            for copy in [primary, standby].into_iter().flatten().filter(|copy| copy.node == node) {
                copy.loss.iter_mut().for_each(|(_, noticed)| *noticed = world.now);
                world.schedule(world.now, Event::Task(index));
            }
        }
    }

    pub fn review(&mut self, world: &mut World<'_>, index: usize) {
        let (now, task) = (world.now, &mut self.tasks[index]);
        let is_done = |copy: &mut Copy| copy.finishes_at() <= now;
        if let Some(winner) = task.primary.take_if(is_done).or_else(|| task.standby.take_if(is_done)) {
            let makespan = Duration::try_from_secs_f64(now).unwrap_or(Duration::MAX);
            world.placer.trails.finish(&world.cluster[winner.node].name, makespan);
            winner.end(world, task.title.clone(), Outcome::Succeeded);
            self.stop(world, index);
            return self.succeed(index, now);
        }
        let is_noticed = |copy: &mut Copy| copy.loss.is_some_and(|(_, noticed)| noticed <= now);
        task.standby
            .take_if(is_noticed)
            .into_iter()
            .for_each(|lost| lost.end(world, task.title.clone(), Outcome::Lost));
        let Some(mut lost) = task.primary.take_if(is_noticed) else { return };
        task.standby
            .take_if(|standby| standby.loss.is_some())
            .into_iter()
            .for_each(|s| s.end(world, task.title.clone(), Outcome::Lost));

        // With no standby to fence it, only Kubernetes can say that a task that is not idempotent has stopped.
        let deleted = world.down_since(lost.node).map_or(now, |died| died + world.timing.deletion);
        if let Some((died, _)) = lost.loss.filter(|(died, _)| lost.up <= *died)
            && (!task.plan.spec.idempotent && task.standby.is_none() && deleted > now)
        {
            lost.loss = Some((died, deleted));
            task.primary = Some(lost);
            return world.schedule(deleted, Event::Task(index));
        }
        lost.end(world, task.title.clone(), Outcome::Lost);
        world.report.failovers += 1;
        task.losses += 1;
        if task.losses > MOST_LOSSES {
            self.failed.push(format!("task {}: lost more than {MOST_LOSSES} times", task.title));
            self.stop(world, index);
        } else if let Some(mut promoted) = task.standby.take() {
            promoted.promote(world);
            world.schedule(promoted.finishes_at(), Event::Task(index));
            task.primary = Some(promoted);
        } else {
            self.ready.insert((task.rank, index));
            self.stop(world, index);
        }
    }

    fn start_primary(&mut self, world: &mut World<'_>, index: usize) -> bool {
        let mut pod = Pod { uid: self.next_name(index).as_str().into(), ..self.model(index).clone() };
        if let Some((task, placement)) = pod.task.as_mut().zip(world.strategy.placement()) {
            task.ticket.placement = placement;
        }
        let place = |world: &mut World<'_>| {
            let (cluster, fit) = (&world.cluster, FitCheck::new(&world.cluster, &pod));
            world.strategy.place(cluster, &world.placer, &pod, &|id| cluster[id].is_healthy() && fit.may_fit(id))
        };
        let Some(node) = place(world).or_else(|| self.make_room(world, &pod).then(|| place(world))?) else {
            return false;
        };
        let task = &mut self.tasks[index];
        task.attempts += 1;
        let copy = Copy::start(world, task.plan, (task.attempts, pod), node, None);
        world.schedule(copy.loss.map_or(copy.finishes_at(), |(_, noticed)| noticed), Event::Task(index));
        task.primary = Some(copy);
        true
    }

    fn make_room(&mut self, world: &mut World<'_>, pod: &Pod) -> bool {
        if self.running.iter().all(|&(_, index)| self.tasks[index].standby.is_none()) {
            return false;
        }
        let victims = standby_room::StandbyPreemptor::default().select_victims(
            world.cluster.clone(),
            vec![Arc::new(pod.clone())],
            world.timestamp(),
        );
        for &(_, index) in &self.running {
            let task = &mut self.tasks[index];
            let yielding = task.standby.take_if(|standby| victims.iter().any(|victim| victim.uid == standby.pod.uid));
            yielding.into_iter().for_each(|standby| standby.end(world, task.title.clone(), Outcome::Removed));
        }
        !victims.is_empty()
    }

    fn start_standby(&mut self, world: &mut World<'_>, index: usize) {
        let (name, task) = (self.next_name(index), &mut self.tasks[index]);
        let Some(primary) = task.primary.as_ref().filter(|primary| primary.loss.is_none()) else { return };
        let SimJob { job, pipeline, .. } = self.jobs[task.job].spec;
        let level = pipeline.backup_level(&job.spec, task.plan, world.cluster[primary.node].safety);
        let Some(active_share) = world.strategy.share(task.plan, level) else { return };
        let ticket = StandbyTicket { primary_node: world.cluster[primary.node].name.to_string(), active_share };
        let pod = standby_room::sketch(&primary.pod, &name, ticket);
        let Some(node) = standby_room::find_room(&world.cluster, &world.placer, &pod, None) else { return };
        task.attempts += 1;
        let copy = Copy::start(world, task.plan, (task.attempts, pod), node, Some(active_share));
        world.schedule(copy.loss.map_or(copy.finishes_at(), |(_, noticed)| noticed), Event::Task(index));
        task.standby = Some(copy);
    }

    fn stop(&mut self, world: &mut World<'_>, index: usize) {
        let task = &mut self.tasks[index];
        for copy in [task.primary.take(), task.standby.take()].into_iter().flatten() {
            let outcome = if copy.loss.is_some() { Outcome::Lost } else { Outcome::Removed };
            copy.end(world, task.title.clone(), outcome);
        }
        self.running.remove(&(task.rank, index));
        self.jobs[task.job].free_slots += 1;
    }

    fn succeed(&mut self, task: usize, now: Seconds) {
        let Task { job: job_index, index, .. } = self.tasks[task];
        (self.succeeded, self.last_success) = (self.succeeded + 1, now);
        self.jobs[job_index].items_left[index] -= 1;
        if self.jobs[job_index].items_left[index] == 0 {
            for child in std::mem::take(&mut self.jobs[job_index].children[index]) {
                self.jobs[job_index].parents_left[child] -= 1;
                if self.jobs[job_index].parents_left[child] == 0 {
                    self.make_ready(job_index, child);
                }
            }
        }
    }

    fn make_ready(&mut self, job: usize, index: usize) {
        let Job { spec, offset, .. } = self.jobs[job];
        let tasks = spec.pipeline.tasks[index].entries.clone().map(|entry| offset + entry);
        self.ready.extend(tasks.map(|task| (self.tasks[task].rank, task)));
    }

    fn model(&self, task: usize) -> &'a Pod {
        &self.jobs[self.tasks[task].job].spec.pods[self.tasks[task].index]
    }

    fn next_name(&self, task: usize) -> String {
        format!("task-{task}-{}", self.tasks[task].attempts + 1)
    }
}
