//! Both ends of fencing. A standby counts a permit from when the request arrived and a primary from when it was
//! sent, so the standby's count always ends last, whatever the network did.

use std::time::Duration;

use crate::protocol::{AttemptNumber, HEARTBEAT, LONGEST_PERMIT, MARGIN, Permit, SILENCE, Uptime, Witness};

/// How soon an unanswered request is sent again.
const RESEND: Duration = Duration::from_millis(250);
/// A primary gives up on its standby with this much permit left: time for the operator to disarm it before it pauses.
const DISARM_TIME: Duration = Duration::from_millis(3500);
/// After this many unanswered requests a primary sends only probes until one is answered. If only the answers are
/// lost, full requests would keep extending a lease that the primary never gets, and no successor could start.
const MAX_UNANSWERED_REQUESTS: u32 = 5;
/// The unanswered requests that make a standby lost. A primary that was too starved to ask must not blame it.
const MIN_UNANSWERED_FOR_LOSS: u32 = 3;

/// A primary's side: the permits that it holds from one standby.
#[derive(Clone, Debug)]
pub struct Holder {
    pub standby: AttemptNumber,
    /// The granted lease that ends last. Unset until the first grant.
    lease: Option<Permit>,
    next_request: Uptime,
    unanswered_request_count: u32,
    /// How long before the end of the lease the task is stopped.
    pub delay_allowance: Duration,
}

impl Holder {
    pub fn new(standby: AttemptNumber) -> Self {
        Self {
            standby,
            lease: None,
            next_request: Uptime::default(),
            unanswered_request_count: 0,
            delay_allowance: Duration::ZERO,
        }
    }

    /// Returns the request to send now, if one is due.
    ///
    /// `length` is extended by the delay allowance, so that a late stop overlaps nothing, and by half as much again, so
    /// that a late renewal pauses nothing.
    pub fn request(&mut self, now: Uptime, length: Duration, finished: bool) -> Option<Permit> {
        if now < self.next_request {
            return None;
        }
        let is_probe = self.lease.is_some() && self.unanswered_request_count >= MAX_UNANSWERED_REQUESTS;
        self.next_request = now + RESEND;
        self.unanswered_request_count = self.unanswered_request_count.saturating_add(1);
        let length = if is_probe { Duration::ZERO } else { length + self.delay_allowance * 3 / 2 };
        Some(Permit { standby: self.standby, sent: now, length, finished })
    }

    pub fn hurry(&mut self) {
        self.next_request = Uptime::default();
    }

    pub fn accept(&mut self, permit: &Permit) {
        if permit.standby != self.standby {
            return;
        }
        self.unanswered_request_count = 0;
        if permit.length.is_zero() {
            return self.hurry();
        }
        if Some(permit.sent + permit.length) > self.get_lease_end() {
            self.lease = Some(*permit);
        }
        self.next_request = self.next_request.max(permit.sent + HEARTBEAT);
    }

    pub fn get_lease_end(&self) -> Option<Uptime> {
        self.lease.map(|lease| lease.sent + lease.length)
    }

    /// When the task must start to stop. A lease from before the allowance grew still keeps half its length.
    pub fn get_stop_time(&self) -> Option<Uptime> {
        self.lease.map(|lease| lease.sent + (lease.length - self.delay_allowance.min(lease.length / 2)))
    }

    pub fn has_lapsed(&self, now: Uptime) -> bool {
        self.get_stop_time().is_some_and(|stop_time| now >= stop_time)
    }

    pub fn is_in_trouble(&self, now: Uptime) -> bool {
        self.unanswered_request_count >= MIN_UNANSWERED_FOR_LOSS && self.has_lapsed(now + DISARM_TIME)
    }
}

/// A standby's side: what it has granted to its one primary.
#[derive(Clone, Debug, Default)]
pub struct Grantor {
    last_request: Option<Uptime>,
    expires: Option<Uptime>,
    primary_finished: bool,
}

impl Grantor {
    pub fn grant(&mut self, now: Uptime, request: Permit) -> Permit {
        let length = request.length.min(LONGEST_PERMIT);
        self.last_request = Some(now);
        if !length.is_zero() {
            self.expires = self.expires.max(Some(now + length));
        }
        self.primary_finished |= request.finished;
        Permit { length, ..request }
    }

    /// From when no permit granted here can still be in use.
    pub fn clear_at(&self) -> Uptime {
        self.expires.map_or_else(Uptime::default, |expires| expires + MARGIN)
    }

    pub fn misses_primary(&self, now: Uptime) -> bool {
        self.last_request.is_some_and(|last| now.since(last) >= 2 * HEARTBEAT)
    }

    pub fn witness(&self, now: Uptime) -> Witness {
        match self.last_request {
            None => Witness::Unheard,
            Some(_) if self.primary_finished => Witness::Finished,
            Some(_) if self.expires <= Some(now) => Witness::Lapsed,
            Some(last) if now.since(last) >= SILENCE => Witness::Silent,
            Some(_) => Witness::Heard,
        }
    }
}
