//! Keeps a standby beside each primary, where one is safe and fits.

use std::time::Duration;

use evenkeel_shim::protocol::Mode;

use super::TaskStep;
use crate::{
    api::{Attempt, Outcome, Protection, Role, TaskStatus, limits::clip, names::StandbyTicket},
    model::Pod,
    policy::{
        backoff::Backoff,
        job::{ClaimAccess, Cold, TaskPlan, effects::after},
        standby_room,
    },
};

/// The delay before a new standby when the last could not be created, placed or started, or gave way.
const STANDBY_BACKOFF: Backoff = Backoff { initial: Duration::from_secs(15), max: Duration::from_secs(240) };
/// How often a task without room for a standby looks again.
const ROOM_POLL: Duration = Duration::from_secs(5);

/// Sets room aside for a standby, given a sketch of its pod, and says whether there was any.
pub trait FindRoom: FnMut(Pod) -> bool {}

impl<F: FnMut(Pod) -> bool> FindRoom for F {}

/// The share of the work that the task's backup does ahead. It needs a way to tell when that share is done.
pub fn active_share(plan: &TaskPlan, status: &TaskStatus) -> f64 {
    let measurable = plan.expected_duration().is_some() || status.live.iter().any(|attempt| attempt.progress.is_some());
    status.level.filter(|&level| plan.spec.idempotent && (measurable || level >= 1.0)).unwrap_or(0.0)
}

impl TaskStep<'_, '_> {
    /// For a task with a primary that is not being stopped.
    pub(super) fn keep_standby(&mut self, find_room: &mut dyn FindRoom) {
        let Some(primary) = self.primary().cloned() else { return };
        let evidence = self.evidence(&primary);
        let Some(node) = primary.node.clone() else { return };
        if self.status.level.is_none() {
            let safety = evidence.node.map_or(1.0, |node| node.safety);
            self.status.level = Some(self.context.pipeline.backup_level(&self.context.job.spec, self.plan, safety));
        }
        if let Some(cold) = &self.plan.traits.cold {
            return self.protected(Protection::Cold, Some(cold.to_string()));
        }
        // An armed primary that we cannot hear would not learn of its disarming.
        if primary.armed_by.is_none() || (evidence.is_heard() && primary.ending.is_none()) {
            self.move_standby_if_asked();
        }
        if self.status.attempt(Role::Backup).is_none() {
            if !self.check_claims_are_shared() {
                return;
            }
            // A node that was found dead in this very step is avoided only once that is committed.
            if !self.context.effects.suspects.is_empty() {
                self.context.effects.wake_at = Some(self.now());
                return;
            }
            let paused = self.status.standby_not_before.is_some_and(|at| !self.elapsed(at, Duration::ZERO));
            let Some(pod) = evidence.pod.filter(|_| !paused && primary.ending.is_none()) else {
                self.status.protection = Some(Protection::Unprotected);
                self.status.protection_reason.get_or_insert_with(|| "it has lost its standby".into());
                return;
            };
            self.status.standby_not_before = None;
            let ticket = StandbyTicket { primary_node: node, active_share: active_share(self.plan, self.status) };
            let has_room = find_room(standby_room::sketch(pod, &self.next_pod_name(), ticket));
            if !has_room && !self.context.seen.standby_scale_up {
                self.elapsed(self.now(), ROOM_POLL);
                return self.protected(Protection::Unprotected, Some("no other node has room for a standby".into()));
            }
            self.add_attempt(Role::Backup);
        }
        let starting = self.status.attempt(Role::Backup).map(|standby| self.evidence(standby));
        if let Some(starting) = starting.filter(|standby| !standby.is_up()) {
            let reason = format!("its standby has not started: {}", starting.describe_startup());
            return self.protected(Protection::Unprotected, Some(reason));
        }
        let works = active_share(self.plan, self.status) > 0.0;
        let unarmed = !self.plan.spec.idempotent && primary.armed_by.is_none();
        self.protected(
            if works { Protection::Working } else { Protection::Waiting },
            unarmed.then(|| "not armed: no permit has passed between the two pods yet".into()),
        );
    }

    /// While the primary's node is cordoned, an idempotent task's backup runs in full: a drain is probably coming.
    /// A level of 0 in the spec forbids that, as it is how a user says that the task cannot be paused.
    pub(super) fn standby_mode(&self, standby: &Attempt) -> Mode {
        let cordoned = self.primary().and_then(|primary| self.evidence(primary).node).is_some_and(|node| node.cordoned);
        let may_work = self.plan.spec.idempotent && self.plan.spec.backup_level != Some(0.0);
        let share = if may_work && cordoned { 1.0 } else { active_share(self.plan, self.status) };
        // Once it may have run it is never told to hold again, since that mode says that it has not.
        if share > 0.0 || standby.may_have_run() { Mode::Ahead(share) } else { Mode::Hold }
    }

    fn move_standby_if_asked(&mut self) {
        let Some(standby) = self.status.attempt(Role::Backup).cloned() else { return };
        let evidence = self.evidence(&standby);
        if evidence.pod.is_some_and(|pod| self.context.seen.yielding.contains(&pod.uid)) {
            self.set_back(&standby, Outcome::Removed, "its standby gave way to a pod that could not start");
        } else if evidence.node.is_some_and(|node| node.cordoned)
            && standby.started.is_none()
            && !tolerates_drain(evidence.pod)
        {
            self.retire(standby.number, Outcome::Removed, None);
        }
    }

    /// Returns whether a standby could mount each of the task's claims. If not, records why in the status.
    fn check_claims_are_shared(&mut self) -> bool {
        for name in &self.plan.traits.claims {
            match self.context.seen.claims.get(name) {
                Some(ClaimAccess::Shared) => continue,
                Some(ClaimAccess::Exclusive) => {
                    self.protected(Protection::Cold, Some(Cold::ExclusiveVolume(name.clone()).to_string()));
                }
                Some(ClaimAccess::Unknown(error)) => {
                    let reason = clip(&format!("cannot read the PersistentVolumeClaim {name}: {error}"));
                    self.protected(Protection::Unprotected, Some(reason));
                }
                // The primary's node is recorded by this reconcile, so the next one looks the claim up.
                None => self.context.effects.wake_at = Some(self.now()),
            }
            return false;
        }
        true
    }

    pub(super) fn set_back(&mut self, standby: &Attempt, outcome: Outcome, why: &str) {
        self.retire(standby.number, outcome, None);
        self.pause_standbys(why);
    }

    pub(super) fn pause_standbys(&mut self, why: &str) {
        self.status.standby_failures = self.status.standby_failures.saturating_add(1);
        let delay = STANDBY_BACKOFF.get_delay(self.status.standby_failures);
        self.status.standby_not_before = Some(after(self.now(), delay));
        self.protected(Protection::Unprotected, Some(clip(why)));
    }

    fn protected(&mut self, protection: Protection, reason: Option<String>) {
        (self.status.protection, self.status.protection_reason) = (Some(protection), reason);
    }
}

/// Such a standby's replacement could land on the same node, and be moved for ever.
fn tolerates_drain(pod: Option<&Pod>) -> bool {
    pod.is_some_and(|pod| pod.rules.tolerates_drain())
}
