//! Judges a run by what its processes did and what was committed.

use std::collections::{BTreeMap, BTreeSet};

use evenkeel::api::{JobPhase, JobStatus, Role, Stop};
use evenkeel_shim::protocol::Wait;

use crate::world::RETRIES;

/// A task's index and an attempt's number.
pub type Id = (usize, u32);
pub type Violation = String;

/// Situations that the runs must reach between them.
pub const SIGHTS: [&str; 12] = [
    "a fenced promotion",
    "a wait for the longest permit",
    "a replaced primary that won",
    "a primary that paused and resumed",
    "a primary given up as a Job's would be",
    "a retry",
    "a stale write refused",
    "a primary stopped by a suspension",
    "an attempt that timed out",
    "a job that timed out",
    "a refused primary",
    "a preempted standby",
];

#[derive(Default)]
pub struct Checker {
    pub sights: BTreeSet<&'static str>,
    /// Only the operator and the API server fail in this run.
    pub outages_only: bool,
    /// The primary that each standby was made for.
    standby_of: BTreeMap<Id, u32>,
    /// Attempts whose pods Kubernetes or a user deleted, which is when a Job replaces a pod.
    pub deleted_by_others: BTreeSet<Id>,
    pub succeeded: BTreeSet<Id>,
    pub own_failures: [u32; 2],
    timed_out: BTreeSet<Id>,
    pub has_job_timeout: bool,
    winners: [Option<u32>; 2],
}

impl Checker {
    pub fn committed(&mut self, old: Option<&JobStatus>, new: &JobStatus) -> Result<(), Violation> {
        for (index, task) in new.tasks.iter().enumerate() {
            if self.winners[index].is_some_and(|winner| task.winner != Some(winner)) {
                return Err(format!("the winner of task {index} changed"));
            }
            if let Some(winner) = task.winner.filter(|_| self.winners[index].is_none()) {
                if !self.succeeded.contains(&(index, winner)) || task.outputs["by"] != winner.to_string() {
                    return Err(format!("attempt {winner} won without a result of its own"));
                }
                let mut was =
                    old.iter().flat_map(|old| &old.tasks[index].live).filter(|attempt| attempt.number == winner);
                self.see("a replaced primary that won", was.any(|attempt| attempt.role == Role::Replaced));
                self.winners[index] = Some(winner);
            }
            let stop = task.attempt(Role::Primary).and_then(|primary| Some((primary.number, primary.stopping?)));
            if let Some((number, Stop::TimedOut)) = stop {
                self.timed_out.insert((index, number));
            }
            let timeout_count = self.timed_out.iter().filter(|(task_index, _)| *task_index == index).count() as u32;
            if task.failures > self.own_failures[index] + timeout_count {
                return Err(format!("task {index} spent a retry on a loss"));
            }
            if self.outages_only && task.losses > 0 {
                return Err(format!("task {index} was failed over in an outage"));
            }
            if let Some((primary, standby)) = task.attempt(Role::Primary).zip(task.attempt(Role::Backup)) {
                self.standby_of.entry((index, standby.number)).or_insert(primary.number);
            }
            let wait = task.attempt(Role::Primary).map(|primary| primary.wait);
            self.see("a fenced promotion", wait == Some(Wait::OwnPermit));
            self.see("a wait for the longest permit", wait == Some(Wait::LongestPermit));
            self.see("a retry", task.failures > 0);
            self.see("a primary stopped by a suspension", matches!(stop, Some((_, Stop::Suspended))));
            self.see("an attempt that timed out", timeout_count > 0);
            self.see("a job that timed out", matches!(stop, Some((_, Stop::JobTimedOut))));
            self.see("a refused primary", task.message.as_ref().is_some_and(|message| message.contains("denied")));
            self.see(
                "a preempted standby",
                task.protection_reason.as_ref().is_some_and(|reason| reason.contains("gave way")),
            );
        }
        if new.tasks[1].attempts > 0 && new.tasks[0].winner.is_none() {
            return Err("a child was started before its parent had a winner".into());
        }
        let may_fail = self.has_job_timeout || new.tasks.iter().any(|task| task.failures > RETRIES);
        if new.phase == JobPhase::Failed && !may_fail {
            Err(format!("the job failed: {:?}", new.message))
        } else {
            Ok(())
        }
    }

    /// `running` are the attempts of a task that is not idempotent whose processes run at this moment.
    pub fn running_together(&mut self, task: usize, running: &[u32]) -> Result<(), Violation> {
        for (&earlier, &later) in
            running.iter().flat_map(|a| running.iter().map(move |b| (a, b))).filter(|(a, b)| a < b)
        {
            let a_job_would_too = (earlier..later).any(|number| self.deleted_by_others.contains(&(task, number)));
            if self.standby_of.get(&(task, later)) == Some(&earlier) || !a_job_would_too {
                return Err(format!("attempt {later} of task {task} ran beside attempt {earlier}"));
            }
            self.see("a primary given up as a Job's would be", true);
        }
        Ok(())
    }

    pub fn primary_paused(&self, id: Id) -> Result<(), Violation> {
        if self.outages_only { Err(format!("{id:?} was paused in an outage")) } else { Ok(()) }
    }

    pub fn see(&mut self, sight: &'static str, seen: bool) {
        self.sights.extend(seen.then_some(sight));
    }
}
