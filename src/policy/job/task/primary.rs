//! When a primary is over, and who succeeds it.
//!
//! | The primary | Its successor starts |
//! |---|---|
//! | is known to have ended | at once |
//! | is idempotent, and is terminating, or nobody has heard it for 3 s | at once |
//! | is armed, and its permit has run out | after the margin |
//! | is idempotent, and its reports never got through | when Kubernetes declares its node unreachable |
//! | is silent, while its kubelet and its pod's address answer | by the rows above, after at most a minute |
//! | is anything else, and silent | when a Job would replace its pod |

use std::time::Duration;

use evenkeel_shim::protocol::{Wait, Witness};

use super::{TaskStep, evidence::End};
use crate::{
    api::{Attempt, Outcome, Role, Span, Stop, TaskPhase},
    policy::{
        backoff::Backoff,
        job::{Event, Loss, RefusalKind, effects::after},
    },
};

/// Losses spend no retries, so they have a limit of their own.
pub const MOST_LOSSES: u32 = 25;
/// This many lost primaries are replaced at once. `LOSS_BACKOFF` applies to the rest.
const LOSSES_WITHOUT_BACKOFF: u32 = 2;
const LOSS_BACKOFF: Backoff = Backoff { initial: Duration::from_secs(2), max: Duration::from_secs(60) };
const DEFAULT_RETRY_BACKOFF: Duration = Duration::from_secs(5);
/// The longest delay before a retry, as a multiple of `retryBackoff`.
const MAX_RETRY_BACKOFF_FACTOR: u32 = 64;
/// How long a pod may take to start once it has a node, unless the task sets `pendingTimeout`.
const START_LIMIT: Duration = Duration::from_secs(15 * 60);
/// How long a standby that has not started is waited for once its primary is lost. A new pod is then the better bet.
const PROMOTED_STARTUP_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a pod may be refused for an unknown reason before the job is reported as stalled.
const REFUSAL_REPORT_DELAY: Duration = Duration::from_secs(60);
/// A Job replaces a deleted pod after a backoff of 10 s, counted in whole seconds.
const JOB_REPLACEMENT_DELAY: Duration = Duration::from_secs(12);
/// How long a pod that has yet to come up is left on a node that looks dead.
const STRANDED_LIMIT: Duration = Duration::from_secs(3);
/// How long a kubelet may say nothing about a new pod.
pub const IGNORED_LIMIT: Duration = Duration::from_secs(5);
/// How long after its grace period a kubelet that is alive has surely killed a pod, and said so.
const KUBELET_SLACK: Duration = Duration::from_secs(30);
/// How long Kubernetes takes by default to delete a pod from a dead node.
const JOB_PATIENCE: Duration = Duration::from_secs(350);

/// A primary's end, and what its successor has to know about it.
enum Fate {
    Ended(End),
    /// Idempotent, and possibly still running. It may yet win.
    Superseded(Loss),
    /// Armed, so it stops when its standby grants no more.
    Fenced(Loss),
    /// Possibly still running, but a Job would replace it now.
    GivenUp(Loss),
}

impl TaskStep<'_, '_> {
    pub(super) fn judge_primary(&mut self, halt: Option<Stop>) {
        let Some(primary) = self.primary().cloned() else { return };
        match (self.fate(&primary), primary.stopping) {
            (Some(Fate::Ended(End::Failed(cause))), _) => self.count_failure(&primary, &cause),
            (Some(_), Some(stop)) => self.stopped(&primary, stop),
            (Some(fate), None) => self.fail_over(&primary, &fate),
            (None, _) => {}
        }
        // Before any orders, or a pod that has only just come up would start its command.
        let unstarted = self.primary().filter(|primary| !primary.may_have_run() && primary.promoted.is_none());
        if let Some((primary, stop)) = unstarted.cloned().zip(halt) {
            return self.stopped(&primary, stop);
        }
        // A backup that was promoted just now must not be taken for one that can be dropped unseen.
        self.issue_orders();
        if let Some(primary) = self.primary().filter(|primary| primary.stopping.is_none()).cloned() {
            self.enforce_limits(&primary, halt);
        }
    }

    fn fate(&mut self, primary: &Attempt) -> Option<Fate> {
        let evidence = self.evidence(primary);
        if let Some(end) = evidence.end() {
            return Some(Fate::Ended(end));
        }
        if let Some(deadline) = evidence.get_kubelet_status_deadline() {
            self.context.effects.reached(self.now(), deadline);
            return None;
        }
        if !primary.may_have_run() {
            return self.stranding(primary).map(|loss| Fate::Ended(End::Lost(loss)));
        }
        let standby = self.status.attempt(Role::Backup).map(|standby| (standby.number, self.evidence(standby)));
        let witness = standby.map_or(Witness::Unheard, |(_, standby)| standby.witness());
        let can_fence = standby.is_some_and(|(number, standby)| primary.armed_by == Some(number) && standby.is_heard());
        let unheard = !evidence.is_heard() && !evidence.is_slow();
        let node_down = evidence.is_unreachable() && witness != Witness::Heard;

        if self.plan.spec.idempotent {
            let silent = match witness {
                Witness::Silent | Witness::Lapsed => unheard,
                Witness::Unheard => evidence.is_silent(),
                // One that told its standby of a result is silent because it is done. Its kubelet will say how.
                Witness::Heard | Witness::Finished => false,
            };
            let evicted = evidence.is_evicted() && primary.stopping.is_none();
            let losses = [(evicted, Loss::Evicted), (silent, Loss::Silent), (node_down, Loss::NodeDown)];
            if let Some((_, loss)) = losses.into_iter().find(|(holds, _)| *holds) {
                return Some(Fate::Superseded(loss));
            }
        } else if can_fence && unheard && (witness == Witness::Lapsed || node_down) {
            return Some(Fate::Fenced(if evidence.is_evicted() { Loss::Evicted } else { Loss::Silent }));
        }
        let loss = if evidence.is_unreachable() { Loss::NodeDown } else { Loss::Evicted };
        let is_replaced_by_job = evidence.is_abandoned()
            && (can_fence || primary.ending.is_some_and(|deleted| self.elapsed(deleted, JOB_REPLACEMENT_DELAY)));
        let given_up = is_replaced_by_job || (unheard && self.is_past_waiting_for(primary));
        given_up.then_some(if can_fence { Fate::Fenced(loss) } else { Fate::GivenUp(loss) })
    }

    /// For a pod that has not come up because its node seems dead. An idle node dies unnoticed and then looks
    /// inviting, so one that ignores a pod counts too, if the task's other pod shows that kubelets are not just slow.
    pub(super) fn stranding(&mut self, attempt: &Attempt) -> Option<Loss> {
        let (evidence, scheduled) = (self.evidence(attempt), attempt.scheduled?);
        if evidence.is_stranded() {
            return self.elapsed(scheduled, STRANDED_LIMIT).then_some(Loss::NodeDown);
        }
        let has_witness = self.status.live.iter().any(|other| self.evidence(other).is_up());
        (evidence.is_ignored() && has_witness && self.elapsed(scheduled, IGNORED_LIMIT)).then_some(Loss::Silent)
    }

    pub(super) fn is_overdue(&mut self, attempt: &Attempt) -> bool {
        attempt.ending.is_some_and(|at| self.elapsed(at, self.plan.traits.grace.saturating_add(KUBELET_SLACK)))
    }

    /// A stop that the controller ordered itself says nothing about when a Job would have moved on.
    fn is_past_waiting_for(&mut self, primary: &Attempt) -> bool {
        self.is_overdue(primary)
            && (primary.stopping.is_none() || primary.ending.is_some_and(|at| self.elapsed(at, JOB_PATIENCE)))
    }

    fn fail_over(&mut self, primary: &Attempt, fate: &Fate) {
        let (loss, wait) = match *fate {
            Fate::Ended(End::Lost(loss)) | Fate::Superseded(loss) | Fate::GivenUp(loss) => (loss, Wait::Nothing),
            Fate::Fenced(loss) => (loss, Wait::OwnPermit),
            Fate::Ended(_) => return,
        };
        let now = self.now();
        if let (Fate::Superseded(_), Some(replaced)) = (fate, self.live_mut(Role::Primary)) {
            (replaced.role, replaced.replaced) = (Role::Replaced, Some(now));
            self.tally(primary, Some(loss));
        } else {
            self.retire(primary.number, Outcome::Lost, Some(loss));
        }
        self.status.losses += 1;
        if self.status.losses > MOST_LOSSES {
            return self.fail(&format!("lost more than {MOST_LOSSES} attempts, the last as {loss}"));
        }

        // Do not promote the standby if the primary is `GivenUp`: it is not fenced, so both could run. Do not promote
        // one that is unscheduled or stuck in its start-up: a new pod is no slower, and may use the old primary's node.
        let is_no_head_start = |standby: &Attempt| {
            let is_overdue = |scheduled| now >= after(scheduled, PROMOTED_STARTUP_TIMEOUT);
            standby.node.is_none() || (!self.evidence(standby).is_up() && standby.scheduled.is_some_and(is_overdue))
        };
        if matches!(fate, Fate::GivenUp(_)) || self.status.attempt(Role::Backup).is_some_and(is_no_head_start) {
            self.dismiss(Role::Backup);
        }
        let wait = self.wait_for_successor(wait);
        let successor = if let Some(standby) = self.live_mut(Role::Backup) {
            (standby.role, standby.promoted, standby.wait) = (Role::Primary, Some(now), wait);
            format!("its backup on {} takes over", standby.node.as_deref().unwrap_or_default())
        } else {
            let backoff_count = self.status.losses.saturating_sub(LOSSES_WITHOUT_BACKOFF);
            self.status.not_before = (backoff_count > 0).then(|| after(now, LOSS_BACKOFF.get_delay(backoff_count)));
            self.status.message = Some(format!("backing off after {} lost attempts", self.status.losses));
            "a new pod takes over".into()
        };
        (self.status.level, self.status.standby_not_before) = (None, None);
        self.context.failovers += 1;
        self.context.effects.events.push(Event::Failover {
            task: self.title(),
            attempt: primary.number,
            loss,
            successor,
        });
    }

    pub(super) fn wait_for_successor(&self, otherwise: Wait) -> Wait {
        if self.status.permit_outstanding { Wait::LongestPermit } else { otherwise }
    }

    fn count_failure(&mut self, primary: &Attempt, cause: &str) {
        self.retire(primary.number, Outcome::Failed, None);
        self.status.failures += 1;
        if self.status.failures > self.plan.spec.retries.unwrap_or(0) {
            return self.fail(cause);
        }
        let cause = crate::api::limits::clip(cause);
        let initial = self.plan.spec.retry_backoff.map_or(DEFAULT_RETRY_BACKOFF, Span::get);
        let backoff = Backoff { initial, max: initial.saturating_mul(MAX_RETRY_BACKOFF_FACTOR) };
        let delay = backoff.get_delay(self.status.failures);
        self.status.not_before = Some(after(self.now(), delay));
        self.status.level = None;
        self.status.message = Some(format!("backing off for {delay:?} after: {cause}"));
        self.context.effects.events.push(Event::Retrying { task: self.title(), cause });
    }

    fn enforce_limits(&mut self, primary: &Attempt, halt: Option<Stop>) {
        let spec = &self.plan.spec;
        let evidence = self.evidence(primary);
        if !primary.may_have_run() && !evidence.is_up() {
            let too_late = match (primary.promoted, spec.pending_timeout) {
                (Some(promoted), _) => self.elapsed(promoted, PROMOTED_STARTUP_TIMEOUT),
                (None, Some(limit)) => self.elapsed(primary.created, limit.get()),
                (None, None) => primary.scheduled.is_some_and(|scheduled| self.elapsed(scheduled, START_LIMIT)),
            };
            let hindrance = evidence.hindrance().unwrap_or_default();
            let refusal_kind = evidence.refusal.map(|refusal| refusal.kind);
            self.report_lasting_refusal(primary, refusal_kind, &hindrance);
            if refusal_kind == Some(RefusalKind::Invalid) {
                return self.fail(&hindrance);
            } else if too_late && primary.promoted.is_some() {
                // A standby that never came up was no backup, and the task is owed a pod of its own.
                return self.fail_over(primary, &Fate::Ended(End::Lost(Loss::Killed)));
            } else if too_late {
                return self.fail(&format!("its pod did not start in time: {hindrance}"));
            }
        }
        let running_since = primary.started.map(|started| started.max(primary.promoted.unwrap_or(started)));
        let timed_out = running_since.zip(spec.timeout).is_some_and(|(since, limit)| self.elapsed(since, limit.get()));
        let Some(stop) = halt.or(timed_out.then_some(Stop::TimedOut)) else { return };
        let now = self.now();
        if !primary.may_have_run() {
            self.stopped(primary, stop);
        } else if let Some(primary) = self.live_mut(Role::Primary) {
            primary.stopping = Some(stop);
            primary.ending.get_or_insert(now);
        }
    }

    fn report_lasting_refusal(&mut self, primary: &Attempt, kind: Option<RefusalKind>, cause: &str) {
        let problem = match kind {
            Some(RefusalKind::Unsatisfiable) => "cannot start as written",
            Some(RefusalKind::Other) if self.elapsed(primary.created, REFUSAL_REPORT_DELAY) => "keeps being refused",
            _ => return,
        };
        let task = &self.status;
        self.context.stall.get_or_insert_with(|| format!("task {} {problem}: {cause}", task.title()));
    }

    fn stopped(&mut self, primary: &Attempt, stop: Stop) {
        match stop {
            Stop::TimedOut => {
                let limit = self.plan.spec.timeout.map_or_default(Span::get);
                self.count_failure(primary, &format!("timed out after {limit:?}"));
            }
            Stop::JobTimedOut => {
                self.retire(
                    primary.number,
                    if primary.may_have_run() { Outcome::Failed } else { Outcome::Removed },
                    None,
                );
                self.end(TaskPhase::Failed, Some("the job timed out".into()));
            }
            Stop::Suspended => drop(self.retire(primary.number, Outcome::Removed, None)),
        }
    }
}
