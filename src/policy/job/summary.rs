//! The job's phase, message and conditions, from its tasks.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use super::{Effects, Event};
use crate::api::{FaultTolerantJob, JobPhase, JobStatus, Protection, Role, TaskPhase, TaskStatus, limits::clip};

pub fn summarise(
    job: &FaultTolerantJob,
    status: &mut JobStatus,
    timed_out: bool,
    now: Timestamp,
    effects: &mut Effects,
) {
    let succeeded = status.tasks.iter().filter(|task| task.phase == TaskPhase::Succeeded).count();
    status.succeeded = format!("{succeeded}/{}", status.tasks.len());
    let first = |phase| status.tasks.iter().find(|task| task.phase == phase && task.message.is_some()).map(describe);
    let (failure, pending) = (first(TaskPhase::Failed), first(TaskPhase::Pending));
    let hindrance = pending.or_else(|| first(TaskPhase::Running));
    let is_open = status.tasks.iter().any(|task| !task.phase.has_ended());
    let describe_unprotected = |has_standby: bool| {
        let is_match = |task: &&TaskStatus| {
            task.protection == Some(Protection::Unprotected)
                && !task.phase.has_ended()
                && task.attempt(Role::Backup).is_some() == has_standby
        };
        let task = status.tasks.iter().find(is_match)?;
        Some(format!(
            "task {} is unprotected: {}",
            task.title(),
            task.protection_reason.as_deref().unwrap_or("no standby")
        ))
    };
    let unprotected = describe_unprotected(false);
    let starting = describe_unprotected(true);

    let mut conditions = Conditions { job, status, now };
    if let Some(message) = &unprotected {
        if conditions.set("Protected", false, "Unprotected", message) {
            effects.events.push(Event::Unprotected(message.clone()));
        }
    } else if let Some(message) = &starting {
        // Every task passes through this state, so it is no cause for a warning event.
        conditions.set("Protected", false, "StandbyStarting", message);
    } else if is_open {
        conditions.set("Protected", true, "Protected", "no task is without a backup");
    }
    if job.spec.suspend {
        if conditions.set("Suspended", true, "JobSuspended", "spec.suspend is true") {
            effects.events.push(Event::Suspended);
        }
    } else if conditions.status.conditions.iter().any(|condition| condition.type_ == "Suspended") {
        conditions.set("Suspended", false, "JobResumed", "spec.suspend is false");
    }

    if succeeded == conditions.status.tasks.len() {
        conditions.set("Complete", true, "TasksSucceeded", "every task succeeded");
        (status.phase, status.completion_time, status.message) = (JobPhase::Complete, Some(now), None);
        effects.events.push(Event::Completed);
    } else if is_open {
        status.phase = if job.spec.suspend { JobPhase::Suspended } else { JobPhase::Running };
        status.message = failure.or(hindrance).or(unprotected);
    } else if timed_out {
        fail(job, status, "DeadlineExceeded", "the job timed out", now, effects);
    } else {
        fail(job, status, "TaskFailed", failure.as_deref().unwrap_or("a task did not succeed"), now, effects);
    }
}

/// Sets what kstatus reads, and so Flux and Helm: `observedGeneration`, and the conditions `Reconciling` and `Stalled`.
///
/// `stall` says why a task of a running job cannot start, if waiting is unlikely to help.
pub fn set_health(
    job: &FaultTolerantJob,
    status: &mut JobStatus,
    stall: Option<String>,
    now: Timestamp,
    effects: &mut Effects,
) {
    let phase = status.phase;
    let failure = status.conditions.iter().find(|condition| condition.type_ == "Failed").cloned();
    let mut conditions = Conditions { job, status, now };
    let active_condition = match (phase, failure, stall) {
        (JobPhase::Failed, Some(failure), _) => {
            conditions.set("Stalled", true, &failure.reason, &failure.message);
            Some("Stalled")
        }
        (JobPhase::Running, _, Some(message)) => {
            if conditions.set("Stalled", true, "PodRefused", &message) {
                effects.events.push(Event::Stalled(message));
            }
            Some("Stalled")
        }
        (JobPhase::Running, _, None) => {
            conditions.set("Reconciling", true, "Running", "some tasks have not ended");
            Some("Reconciling")
        }
        _ => None,
    };
    let is_obsolete = |kind: &str| ["Reconciling", "Stalled"].contains(&kind) && Some(kind) != active_condition;
    status.conditions.retain(|condition| !is_obsolete(&condition.type_));
    status.observed_generation = job.metadata.generation;
    for condition in &mut status.conditions {
        condition.observed_generation = job.metadata.generation;
    }
}

pub fn fail(
    job: &FaultTolerantJob,
    status: &mut JobStatus,
    reason: &str,
    cause: &str,
    now: Timestamp,
    effects: &mut Effects,
) {
    let cause = clip(cause);
    Conditions { job, status, now }.set("Failed", true, reason, &cause);
    (status.phase, status.completion_time, status.message) = (JobPhase::Failed, Some(now), Some(cause.clone()));
    effects.events.push(Event::Failed(cause));
}

fn describe(task: &TaskStatus) -> String {
    let verb = if task.phase == TaskPhase::Failed { " failed" } else { "" };
    format!("task {}{verb}: {}", task.title(), task.message.as_deref().unwrap_or_default())
}

struct Conditions<'a> {
    job: &'a FaultTolerantJob,
    status: &'a mut JobStatus,
    now: Timestamp,
}

impl Conditions<'_> {
    /// Returns whether the condition is new, or has another status or reason.
    fn set(&mut self, kind: &str, holds: bool, reason: &str, message: &str) -> bool {
        let mut condition = Condition {
            type_: kind.into(),
            status: if holds { "True" } else { "False" }.into(),
            reason: reason.into(),
            message: message.into(),
            // Stored to the second, and what was stored must compare equal to what is computed.
            last_transition_time: Time(Timestamp::from_second(self.now.as_second()).unwrap_or(self.now)),
            observed_generation: self.job.metadata.generation,
        };
        let Some(old) = self.status.conditions.iter_mut().find(|old| old.type_ == kind) else {
            self.status.conditions.push(condition);
            return true;
        };
        if old.status == condition.status {
            condition.last_transition_time = old.last_transition_time.clone();
        }
        let has_changed = old.status != condition.status || old.reason != condition.reason;
        *old = condition;
        has_changed
    }
}
