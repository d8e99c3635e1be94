//! One task's state machine.
//!
//! [`evidence`] says what is known about an attempt. [`primary`] decides when a primary is over and who succeeds it,
//! [`standby`] keeps a backup beside it, and [`standby_health`] removes one that cannot take over. This file holds the
//! order of those steps and the moves that they share.

mod evidence;
mod primary;
mod standby;
mod standby_health;
#[cfg(test)]
mod tests;

use evenkeel_shim::protocol::{AttemptNumber, Mode, Orders, Outputs, Wait};
use jiff::Timestamp;

use self::evidence::{End, Evidence};
pub use self::{
    primary::{IGNORED_LIMIT, MOST_LOSSES},
    standby::{FindRoom, active_share},
};
use super::{Effects, Event, Loss, Observed, Pipeline, TaskPlan, manifest::pod_name};
use crate::api::{
    Attempt, FaultTolerantJob, Offset, Outcome, PastAttempt, Protection, Role, Stop, TaskPhase, TaskStatus, limits,
};

/// What all tasks of a job share during one step.
pub(super) struct Context<'a> {
    pub job: &'a FaultTolerantJob,
    pub pipeline: &'a Pipeline,
    pub seen: &'a Observed,
    pub start_time: Timestamp,
    pub effects: Effects,
    pub failovers: u32,
    /// What the outputs of all winners take so far.
    pub output_bytes: usize,
    /// Why the first task whose pod is refused for good cannot start.
    pub stall: Option<String>,
}

pub(super) struct TaskStep<'a, 'job> {
    pub context: &'a mut Context<'job>,
    pub plan: &'job TaskPlan,
    pub status: &'a mut TaskStatus,
}

impl<'job> TaskStep<'_, 'job> {
    /// Moves a task that has live attempts on. `halt` is why the job wants it stopped.
    pub fn supervise(&mut self, halt: Option<Stop>, find_room: &mut dyn FindRoom) {
        self.record_facts();
        if self.take_winner() {
            return;
        }
        self.retire_replaced();
        self.drop_broken_standby();
        self.judge_primary(halt);
        if halt.is_some() || self.primary().is_none_or(|primary| primary.stopping.is_some()) {
            self.dismiss(Role::Backup);
        } else {
            self.keep_standby(find_room);
        }
        if halt.is_some() {
            self.dismiss(Role::Replaced);
        }
        self.issue_orders();
        self.describe();
    }

    pub fn launch(&mut self) {
        self.status.not_before = None;
        let wait = self.wait_for_successor(Wait::Nothing);
        self.add_attempt(Role::Primary).wait = wait;
        self.describe();
    }

    /// Ends the task without a result.
    pub fn fail(&mut self, cause: &str) {
        let cause = limits::clip(cause);
        self.context.effects.events.push(Event::TaskFailed { task: self.title(), cause: cause.clone() });
        self.end(TaskPhase::Failed, Some(cause));
    }

    pub fn end(&mut self, phase: TaskPhase, message: Option<String>) {
        // A standby that is still starting says nothing about how the task was protected.
        if self.status.protection == Some(Protection::Unprotected) && self.status.attempt(Role::Backup).is_some() {
            self.status.protection = None;
            self.status.protection_reason = None;
        }
        self.status.standby_failures = 0;
        while let Some(attempt) = self.status.live.first() {
            self.retire(attempt.number, Outcome::Removed, None);
        }
        let status = &mut *self.status;
        (status.phase, status.message, status.not_before, status.standby_not_before) = (phase, message, None, None);
        if matches!(status.protection, Some(Protection::Working | Protection::Waiting)) {
            status.protection_reason = None;
        }
    }

    fn record_facts(&mut self) {
        for attempt in &mut self.status.live {
            evidence::record(attempt, self.context.seen);
        }
        if self.primary().is_some_and(|primary| primary.started.is_some()) {
            self.status.permit_outstanding = false;
        }
    }

    /// Of several successes, the primary's is preferred.
    fn take_winner(&mut self) -> bool {
        let success = |attempt: &Attempt| match self.evidence(attempt).end()? {
            End::Succeeded(outputs) => Some((attempt.role != Role::Primary, attempt.number, outputs)),
            _ => None,
        };
        let Some((_, number, outputs)) = self.status.live.iter().filter_map(success).min() else { return false };
        self.crown(number, outputs);
        true
    }

    fn crown(&mut self, number: AttemptNumber, outputs: Outputs) {
        let size = if outputs.is_empty() { 0 } else { evenkeel_shim::files::encoded_size(&outputs) };
        if self.context.output_bytes + size > limits::OUTPUT_BYTES {
            self.retire(number, Outcome::Failed, None);
            return self
                .fail(&format!("the job's outputs are over their limit of {} KiB", limits::OUTPUT_BYTES / 1024));
        }
        self.context.output_bytes += size;
        let node = self.retire(number, Outcome::Succeeded, None).node;
        let running_time = self.now().duration_since(self.context.start_time).unsigned_abs();
        self.context.effects.finishes.extend(node.map(|node| (node, running_time)));
        (self.status.winner, self.status.outputs) = (Some(number), outputs);
        self.end(TaskPhase::Succeeded, None);
    }

    /// A replaced primary was counted as lost when it was replaced. It stays live for as long as it could still win.
    fn retire_replaced(&mut self) {
        let is_over = |attempt: &&Attempt| {
            let evidence = self.evidence(attempt);
            attempt.role == Role::Replaced && (evidence.end().is_some() || evidence.is_abandoned())
        };
        let over: Vec<_> = self.status.live.iter().filter(is_over).map(|attempt| attempt.number).collect();
        for number in over {
            self.retire(number, Outcome::Lost, None);
        }
    }

    /// Derives each attempt's orders from the status alone, and numbers those that changed.
    fn issue_orders(&mut self) {
        for index in 0..self.status.live.len() {
            let attempt = self.status.live[index].clone();
            let wanted = self.orders_for(&attempt);
            let orders = &mut self.status.live[index].orders;
            if wanted.mode == Mode::Die {
                *orders = Orders::DIE;
            } else if (wanted.mode, wanted.standby) != (orders.mode, orders.standby) {
                *orders = Orders { sequence: orders.sequence + 1, ..wanted };
            }
        }
    }

    fn orders_for(&mut self, attempt: &Attempt) -> Orders {
        let evidence = self.evidence(attempt);
        // The kubelet should have killed it by now. That the shim still reports means that the kubelet is down.
        if attempt.orders.mode == Mode::Die || (evidence.is_heard() && self.is_overdue(attempt)) {
            return Orders::DIE;
        }
        // Orders wait for the shim to be up, so a pod on a dead node is certain not to run and can be replaced at once.
        if !attempt.may_have_run() && (!evidence.is_up() || attempt.ending.is_some()) {
            return Orders::default();
        }
        match attempt.role {
            Role::Backup => Orders { mode: self.standby_mode(attempt), ..Orders::default() },
            Role::Replaced => Orders { mode: Mode::Run(attempt.wait), ..Orders::default() },
            Role::Primary => {
                // Without reports from both, the arming could be neither committed nor undone in time.
                let standby = self.status.attempt(Role::Backup).filter(|standby| standby.heard && attempt.heard);
                Orders { mode: Mode::Run(attempt.wait), standby: standby.map(|standby| standby.number), sequence: 0 }
            }
        }
    }

    fn describe(&mut self) {
        let Some(primary) = self.primary() else {
            if !self.status.phase.has_ended() {
                self.status.phase = TaskPhase::Waiting;
            }
            return;
        };
        let phase = if primary.started.is_some() { TaskPhase::Running } else { TaskPhase::Pending };
        (self.status.phase, self.status.message) = (phase, self.evidence(primary).hindrance());
    }

    fn add_attempt(&mut self, role: Role) -> &mut Attempt {
        let pod = self.next_pod_name();
        self.status.attempts += 1;
        self.status.live.push_mut(Attempt {
            number: self.status.attempts,
            role,
            pod,
            created: self.now(),
            ..Attempt::default()
        })
    }

    fn next_pod_name(&self) -> String {
        pod_name(self.context.job, &self.status.name, self.status.item, self.status.attempts + 1)
    }

    fn dismiss(&mut self, role: Role) {
        while let Some(attempt) = self.status.attempt(role) {
            self.retire(attempt.number, Outcome::Removed, None);
        }
    }

    /// Takes an attempt off the live list, after which its pod is ordered to die. `loss` is how it was lost, if it was.
    fn retire(&mut self, number: AttemptNumber, outcome: Outcome, loss: Option<Loss>) -> Attempt {
        let index = self.status.live.iter().position(|attempt| attempt.number == number);
        let attempt = self.status.live.remove(index.expect("only live attempts are retired"));
        // This is the disarming. The primary hears of it only through orders, which follow the commit.
        for other in &mut self.status.live {
            other.armed_by.take_if(|standby| *standby == number);
        }
        if attempt.wait != Wait::Nothing && attempt.started.is_none() {
            self.status.permit_outstanding = true;
        }
        if attempt.role != Role::Replaced {
            self.tally(&attempt, loss);
        }
        let outcome =
            if (attempt.role, outcome) == (Role::Replaced, Outcome::Removed) { Outcome::Lost } else { outcome };
        if attempt.node.is_some() {
            self.remember(&attempt, outcome);
        }
        attempt
    }

    fn tally(&mut self, attempt: &Attempt, loss: Option<Loss>) {
        let Some(node) = attempt.node.clone() else { return };
        if loss == Some(Loss::Silent) {
            self.context.effects.suspects.push(node.clone());
        }
        if attempt.heard || attempt.may_have_run() {
            self.context.effects.tallies.push((node, loss.is_some_and(Loss::is_unplanned)));
        }
    }

    fn remember(&mut self, attempt: &Attempt, outcome: Outcome) {
        let offset = |time| Offset::between(self.context.start_time, time);
        let past = PastAttempt {
            number: attempt.number,
            outcome,
            node: attempt.node.clone(),
            standby: attempt.role == Role::Backup || attempt.promoted.is_some(),
            created: offset(attempt.created),
            started: attempt.started.map(offset),
            promoted: attempt.promoted.map(offset),
            // Nothing shows that a replaced primary that stayed silent ran any longer.
            ended: offset(attempt.replaced.filter(|_| self.evidence(attempt).is_silent()).unwrap_or(self.now())),
        };
        let history = &mut self.status.history;
        history.push(past);
        if history.len() > limits::HISTORY {
            history.remove(history.iter().position(|past| past.outcome == Outcome::Removed).unwrap_or(0));
        }
    }

    fn evidence<'attempt>(&self, attempt: &'attempt Attempt) -> Evidence<'attempt>
    where
        'job: 'attempt,
    {
        Evidence::new(attempt, self.context.seen)
    }

    fn primary(&self) -> Option<&Attempt> {
        self.status.attempt(Role::Primary)
    }

    fn live_mut(&mut self, role: Role) -> Option<&mut Attempt> {
        self.status.live.iter_mut().find(|attempt| attempt.role == role)
    }

    fn title(&self) -> String {
        self.status.title().to_string()
    }

    fn now(&self) -> Timestamp {
        self.context.seen.now
    }

    fn elapsed(&mut self, since: Timestamp, period: std::time::Duration) -> bool {
        self.context.effects.elapsed(self.context.seen.now, since, period)
    }
}
