//! Decides when a standby can no longer take over.

use std::time::Duration;

use evenkeel_shim::protocol::Witness;

use super::{TaskStep, evidence::End};
use crate::{
    api::{Attempt, Outcome, PastAttempt, Role},
    model::Health,
    policy::{backoff::Backoff, job::Loss},
};

/// How long a standby may take to start, beyond twice its primary's time. It doubles with each standby that does not.
const STARTUP_TIMEOUT: Backoff = Backoff { initial: Duration::from_secs(60), max: Duration::from_secs(900) };
/// How long a primary may be silent on a ready node while its fencing lease is not known to be renewed. Kubernetes
/// marks a dead node within 50 s.
const UNCONFIRMED_LEASE_TIMEOUT: Duration = Duration::from_secs(70);

impl TaskStep<'_, '_> {
    /// Retires a standby that could not take over.
    pub(super) fn drop_broken_standby(&mut self) {
        let Some(standby) = self.status.attempt(Role::Backup).cloned() else { return };
        let evidence = self.evidence(&standby);
        let unscheduled = evidence.pod.filter(|pod| pod.node.is_none() && !self.context.seen.standby_scale_up);
        let unplaceable = unscheduled.and_then(|pod| pod.unschedulable.as_ref());
        // Until the primary is up, the fault may be the task's, and would only repeat on another node.
        let stuck =
            evidence.obstacle().filter(|_| self.primary().is_some_and(Attempt::may_have_run) && !evidence.is_up());
        if let Some(why) = evidence.refusal.map(|refusal| &refusal.message).or(unplaceable).or(stuck) {
            self.set_back(&standby, Outcome::Removed, &format!("its standby cannot start: {why}"));
        } else if let Some(End::Failed(cause)) = evidence.end() {
            // The primary will show whether the fault is real. Until then, working ahead would only repeat it.
            self.status.level = Some(0.0);
            // A failed pod stays for its logs, and nothing limits how often standbys fail.
            let is_like =
                |past: &PastAttempt| past.outcome == Outcome::Failed && past.standby && past.promoted.is_none();
            let outcome = if self.status.history.iter().any(is_like) { Outcome::Removed } else { Outcome::Failed };
            self.set_back(&standby, outcome, &format!("its standby failed: {cause}"));
        } else if let Some(loss) = self.standby_loss(&standby) {
            self.retire(standby.number, Outcome::Lost, Some(loss));
            if loss == Loss::Killed && !evidence.is_up() {
                self.pause_standbys("its standby's node refused it");
            }
        } else if evidence.is_up() {
            self.status.standby_failures = 0;
        } else if self.is_startup_overdue(&standby) {
            self.context.effects.suspects.extend(standby.node.clone());
            let reason = format!("its standby did not start in time: {}", evidence.describe_startup());
            self.set_back(&standby, Outcome::Removed, &reason);
        }
    }

    /// The timeout counts from the primary's start, since a fault before that may be the task's own.
    fn is_startup_overdue(&mut self, standby: &Attempt) -> bool {
        let Some((scheduled, started)) =
            self.primary().and_then(|primary| primary.promoted.or(primary.scheduled).zip(primary.started))
        else {
            return false;
        };
        if standby.node.is_none() && self.context.seen.standby_scale_up {
            return false;
        }
        let primary_startup_time = Duration::try_from(started.duration_since(scheduled)).unwrap_or_default();
        let timeout = STARTUP_TIMEOUT.get_delay(self.status.standby_failures.saturating_add(1));
        let since = standby.scheduled.unwrap_or(standby.created).max(started);
        self.elapsed(since, timeout.saturating_add(primary_startup_time.saturating_mul(2)))
    }

    /// Whether the primary may be paused with no way to fail over or to report it: its node is ready, its reports do
    /// not arrive, and the standby does not confirm its fencing lease. Removing the standby disarms it through its
    /// kubelet.
    fn is_lease_unconfirmed(&mut self, standby: &Attempt) -> bool {
        let Some(primary) = self.primary().filter(|primary| primary.orders.standby == Some(standby.number)) else {
            return false;
        };
        let evidence = self.evidence(primary);
        let is_node_ready = evidence.node.is_some_and(|node| node.health == Health::Ready);
        let is_renewed = matches!(self.evidence(standby).witness(), Witness::Heard | Witness::Finished);
        let may_be_paused = !self.plan.spec.idempotent && is_node_ready && !is_renewed;
        // A primary learns a standby's address from a reply, so one created during the silence cannot have armed it.
        let silence_start = evidence.get_silence_start().filter(|start| may_be_paused && *start >= standby.created);
        silence_start.is_some_and(|start| self.elapsed(start, UNCONFIRMED_LEASE_TIMEOUT))
    }

    fn standby_loss(&mut self, standby: &Attempt) -> Option<Loss> {
        let evidence = self.evidence(standby);
        if let Some(End::Lost(loss)) = evidence.end() {
            return Some(loss);
        }
        if evidence.is_evicted() {
            return Some(Loss::Evicted);
        }
        if let Some(loss) = self.stranding(standby) {
            return Some(loss);
        }
        if self.is_lease_unconfirmed(standby) {
            return Some(Loss::Killed);
        }
        // An idempotent primary never pauses, so it can wait for a slow standby, which keeps its work.
        if self.plan.spec.idempotent && evidence.is_slow() {
            return None;
        }
        let primary = self.primary()?;
        let report = self.evidence(primary).fresh_report();
        if report.is_some_and(|report| report.standby_lost == Some(standby.number)) {
            // If the standby lived to miss its primary, the fault is on the path between them, not on its node.
            let is_cut_off = evidence.fresh_report().is_some_and(|report| report.misses_primary);
            return Some(if is_cut_off { Loss::Killed } else { Loss::Silent });
        }
        // An armed primary is the judge of its own standby. If it is silent too, the standby may yet return and
        // fence it, which beats waiting for Kubernetes.
        let is_needed = primary.armed_by.is_some() && self.evidence(primary).end().is_none();
        let loss =
            if evidence.is_silent() { Some(Loss::Silent) } else { evidence.is_unreachable().then_some(Loss::NodeDown) };
        loss.filter(|_| !is_needed)
    }
}
