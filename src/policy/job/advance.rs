//! Moves a whole job one step on: which tasks are stopped, skipped or started, and in what order.

use evenkeel_shim::files::encoded_size;
use jiff::Timestamp;

use super::{
    Effects, Event, FindRoom, Observed, Pipeline, TaskPlan, compact, inputs, summary,
    task::{Context, TaskStep},
};
use crate::api::{DEFAULT_PARALLELISM, FaultTolerantJob, JobPhase, JobStatus, Role, Stop, TaskPhase, TaskStatus};

/// The job's next status, from its current one and what has been observed.
pub fn advance(
    job: &FaultTolerantJob,
    pipeline: &Pipeline,
    seen: &Observed,
    find_room: &mut dyn FindRoom,
) -> (JobStatus, Effects) {
    let mut effects = Effects::default();
    let mut status = job.status.clone().unwrap_or_else(|| blank(seen.now));
    open(job, pipeline, &mut status, seen.now, &mut effects);
    let mut stall = None;
    if !status.phase.has_ended() {
        let suspended = job.spec.suspend;
        let timed_out = !suspended
            && job.spec.timeout.is_some_and(|limit| effects.elapsed(seen.now, status.active_since, limit.get()));
        let outputs = status.tasks.iter().map(|task| &task.outputs).filter(|outputs| !outputs.is_empty());
        let output_bytes = outputs.map(encoded_size).sum();
        let context = Context {
            job,
            pipeline,
            seen,
            start_time: status.start_time,
            effects,
            failovers: 0,
            output_bytes,
            stall: None,
        };
        let mut step = JobStep { context, entries: &mut status.tasks, suspended, timed_out };
        step.supervise(find_room);
        step.skip_doomed();
        step.launch_ready();
        status.failovers += step.context.failovers;
        effects = step.context.effects;
        stall = step.context.stall;
        summary::summarise(job, &mut status, timed_out, seen.now, &mut effects);
        compact::shed(&mut status, job.status.as_ref(), pipeline.own_bytes);
    }
    summary::set_health(job, &mut status, stall, seen.now, &mut effects);
    check_expiry(job, &status, seen.now, &mut effects);
    (status, effects)
}

/// The status of a job that cannot run.
pub fn reject(job: &FaultTolerantJob, cause: &str, now: Timestamp) -> (JobStatus, Effects) {
    let mut effects = Effects::default();
    let mut status = job.status.clone().unwrap_or_else(|| blank(now));
    status.reruns = job.spec.reruns;
    status.tasks.iter_mut().for_each(|task| task.live.clear());
    if !status.phase.has_ended() {
        summary::fail(job, &mut status, "Invalid", cause, now, &mut effects);
    }
    summary::set_health(job, &mut status, None, now, &mut effects);
    check_expiry(job, &status, now, &mut effects);
    (status, effects)
}

fn blank(now: Timestamp) -> JobStatus {
    JobStatus { start_time: now, active_since: now, succeeded: "0/0".into(), ..JobStatus::default() }
}

fn check_expiry(job: &FaultTolerantJob, status: &JobStatus, now: Timestamp, effects: &mut Effects) {
    if let Some((ended, seconds)) = status.completion_time.zip(job.spec.ttl_seconds_after_finished) {
        effects.expired = effects.elapsed(now, ended, std::time::Duration::from_secs(seconds.into()));
    }
}

/// Starts, resumes or reruns the job, as its spec asks.
fn open(job: &FaultTolerantJob, pipeline: &Pipeline, status: &mut JobStatus, now: Timestamp, effects: &mut Effects) {
    let rerun = job.awaits_rerun();
    status.reruns = job.spec.reruns;
    if rerun {
        reset_for_rerun(pipeline, &mut status.tasks);
        status.completion_time = None;
        status.conditions.retain(|condition| condition.type_ != "Failed");
    }
    if rerun || (status.phase == JobPhase::Suspended && !job.spec.suspend) {
        (status.phase, status.active_since) = (JobPhase::Running, now);
        effects.events.push(Event::Resumed);
    }
    if status.tasks.is_empty() && !status.phase.has_ended() {
        for plan in &pipeline.tasks {
            status.tasks.extend((0..plan.entries.len() as u32).map(|item| TaskStatus {
                name: plan.spec.name.clone(),
                item: plan.spec.items.as_ref().map(|_| item),
                ..TaskStatus::default()
            }));
        }
        effects.events.push(Event::Started(status.tasks.len()));
    }
}

/// Resets the instances that did not succeed, and every `runAlways` task that depends on one that is reset.
fn reset_for_rerun(pipeline: &Pipeline, instances: &mut [TaskStatus]) {
    let mut is_reset = vec![false; pipeline.tasks.len()];
    for &index in &pipeline.by_dependency {
        let plan = &pipeline.tasks[index];
        let follows_reset_task = plan.spec.run_always && plan.parents.iter().any(|&parent| is_reset[parent]);
        // A job that was invalid has no instances.
        for instance in instances.get_mut(plan.entries.clone()).into_iter().flatten() {
            if instance.phase != TaskPhase::Succeeded || follows_reset_task {
                instance.phase = TaskPhase::Waiting;
                instance.failures = 0;
                instance.losses = 0;
                instance.level = None;
                instance.winner = None;
                instance.outputs.clear();
                is_reset[index] = true;
            }
        }
    }
}

struct JobStep<'a, 'job> {
    context: Context<'job>,
    entries: &'a mut [TaskStatus],
    suspended: bool,
    timed_out: bool,
}

/// How a task of the spec stands, over all its items.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Open,
    Succeeded,
    Unsuccessful,
}

impl<'job> JobStep<'_, 'job> {
    fn supervise(&mut self, find_room: &mut dyn FindRoom) {
        for plan in self.by_urgency() {
            let timed_out = (self.timed_out && !plan.spec.run_always).then_some(Stop::JobTimedOut);
            let halt = self.suspended.then_some(Stop::Suspended).or(timed_out);
            for entry in plan.entries.clone() {
                if !self.entries[entry].live.is_empty() {
                    self.task(plan, entry).supervise(halt, find_room);
                }
            }
        }
    }

    /// Parents come first, so that a failure reaches all descendants in one step.
    fn skip_doomed(&mut self) {
        let pipeline = self.context.pipeline;
        let mut standings = vec![Standing::Open; pipeline.tasks.len()];
        for &index in &pipeline.by_dependency {
            let plan = &pipeline.tasks[index];
            let failed_parent = plan.parents.iter().find(|&&parent| standings[parent] == Standing::Unsuccessful);
            let cause = match failed_parent {
                _ if plan.spec.run_always => None,
                _ if self.timed_out => Some("the job timed out".to_owned()),
                parent => parent.map(|&parent| format!("task {} did not succeed", pipeline.tasks[parent].spec.name)),
            };
            for entry in plan.entries.clone() {
                if cause.is_some() && self.entries[entry].phase == TaskPhase::Waiting {
                    self.task(plan, entry).end(TaskPhase::Skipped, cause.clone());
                }
            }
            standings[index] = self.standing(plan);
        }
    }

    fn launch_ready(&mut self) {
        let pipeline = self.context.pipeline;
        let standings: Vec<_> = pipeline.tasks.iter().map(|plan| self.standing(plan)).collect();
        let running = self.entries.iter().filter(|task| task.attempt(Role::Primary).is_some()).count();
        let parallelism = self.context.job.spec.parallelism.unwrap_or(DEFAULT_PARALLELISM);
        let mut free = (parallelism as usize).saturating_sub(running);
        // A task that was interrupted goes before any that has yet to start.
        for interrupted in [true, false] {
            for plan in self.by_urgency() {
                let open_parent = plan.parents.iter().find(|&&parent| standings[parent] == Standing::Open);
                let obstacle = match open_parent {
                    _ if self.suspended => Some("the job is suspended".to_owned()),
                    parent => parent.map(|&parent| format!("waiting for task {}", pipeline.tasks[parent].spec.name)),
                };
                for entry in plan.entries.clone() {
                    let task = &self.entries[entry];
                    if task.phase == TaskPhase::Waiting && (task.attempts > 0) == interrupted {
                        self.try_launch(plan, entry, obstacle.as_deref(), &mut free);
                    }
                }
            }
        }
    }

    fn try_launch(&mut self, plan: &'job TaskPlan, entry: usize, obstacle: Option<&str>, free: &mut usize) {
        let now = self.context.seen.now;
        if self.entries[entry].not_before.is_some_and(|at| !self.context.effects.reached(now, at)) {
            return;
        }
        if let Some(obstacle) = obstacle.or((*free == 0).then_some("waiting for a free slot")) {
            self.entries[entry].message = Some(obstacle.into());
        } else if let Err(cause) = inputs::resolve(plan, &self.context.pipeline.tasks, self.entries) {
            self.task(plan, entry).fail(&cause);
        } else {
            *free -= 1;
            self.task(plan, entry).launch();
        }
    }

    fn standing(&self, plan: &TaskPlan) -> Standing {
        let entries = &self.entries[plan.entries.clone()];
        if entries.iter().any(|task| !task.phase.has_ended()) {
            Standing::Open
        } else if entries.iter().all(|task| task.phase == TaskPhase::Succeeded) {
            Standing::Succeeded
        } else {
            Standing::Unsuccessful
        }
    }

    fn by_urgency(&self) -> impl Iterator<Item = &'job TaskPlan> + use<'job> {
        let pipeline = self.context.pipeline;
        pipeline.by_urgency.iter().map(|&index| &pipeline.tasks[index])
    }

    fn task(&mut self, plan: &'job TaskPlan, entry: usize) -> TaskStep<'_, 'job> {
        TaskStep { context: &mut self.context, plan, status: &mut self.entries[entry] }
    }
}
