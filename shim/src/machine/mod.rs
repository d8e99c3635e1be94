//! The shim's state machine: orders, permits and time in; actions on the task's processes and reports out.

mod permits;
mod scheduling_delay;
#[cfg(test)]
mod tests;

use std::time::Duration;

use self::{
    permits::{Grantor, Holder},
    scheduling_delay::SchedulingDelay,
};
use crate::protocol::{
    Activity, LONGEST_PERMIT, MARGIN, Mode, Orders, Permit, Report, Uptime, Verdict, Wait, permit_length,
};

/// The part of the fencing margin that an ordered stop may use.
const ORDERED_STOP_MARGIN: Duration = Duration::from_millis(300);
/// For a standby that has done its share, where running on breaks no guarantee.
const UNFENCED_ORDERED_STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// What to do to the task's processes. The caller does it before it feeds the machine anything else.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Start,
    Stop,
    Resume,
    /// Kill without resuming. [`Machine::exited`] follows.
    Kill,
}

/// What the container's stop signal does to the task.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopSignal {
    Delivered,
    /// Every process of the task ignores it.
    Ignored,
}

/// A preStop hook that the kubelet has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PreStopHook {
    /// It only sleeps, so the task does not know of it.
    Passive,
    /// It may tell the task to exit.
    Notifying,
}

#[derive(Clone, Debug, Default)]
pub struct Machine {
    idempotent: bool,
    expected_duration: Option<Duration>,
    orders: Orders,
    activity: Activity,
    /// Set by an order to run: the task starts no earlier.
    not_before: Uptime,
    holder: Option<Holder>,
    grantor: Grantor,
    terminating: bool,
    /// Whether a signal or a hook has told the task to exit, so that exit code 0 does not prove that it finished.
    was_told_to_exit: bool,
    has_pre_stop_hook_run: bool,
    scheduling_delay: SchedulingDelay,
    progress: Option<f64>,
    /// Time spent running, up to `last_tick`.
    running_time: Duration,
    last_tick: Uptime,
}

impl Machine {
    pub fn new(idempotent: bool, expected_duration: Option<Duration>) -> Self {
        Self { idempotent, expected_duration, ..Self::default() }
    }

    pub fn orders(&self) -> Orders {
        self.orders
    }

    pub fn activity(&self) -> &Activity {
        &self.activity
    }

    pub fn obey(&mut self, now: Uptime, orders: Orders) {
        if orders.sequence <= self.orders.sequence {
            return;
        }
        if orders.mode != self.orders.mode {
            self.not_before = match orders.mode {
                Mode::Run(Wait::OwnPermit) => self.grantor.clear_at(),
                Mode::Run(Wait::LongestPermit) => now + LONGEST_PERMIT + MARGIN,
                _ => now,
            };
        }
        if orders.standby != self.orders.standby {
            self.holder = orders.standby.map(Holder::new);
        }
        self.orders = orders;
    }

    /// The container has received its stop signal. The caller forwards it to a task that is running.
    pub fn terminate(&mut self, signal: StopSignal) {
        self.terminating = true;
        self.was_told_to_exit |= signal == StopSignal::Delivered;
    }

    pub fn record_pre_stop_hook(&mut self, hook: PreStopHook) {
        self.has_pre_stop_hook_run = true;
        self.was_told_to_exit |= hook == PreStopHook::Notifying;
    }

    /// The shim ran `delay` later than it was due, as under a CPU limit.
    pub fn record_scheduling_delay(&mut self, now: Uptime, delay: Duration) {
        self.scheduling_delay.record(now, delay);
        if let Some(holder) = &mut self.holder {
            holder.delay_allowance = self.scheduling_delay.get_allowance(now);
        }
    }

    /// The verdict if the task does not finish.
    pub fn get_interrupted_verdict(&self) -> Verdict {
        if self.has_pre_stop_hook_run { Verdict::StoppedByKubelet } else { Verdict::Terminated }
    }

    pub fn progressed(&mut self, fraction: f64) {
        self.progress = Some(fraction);
    }

    /// Every process of the task is gone, and `verdict` is what its exit status and outputs say.
    pub fn exited(&mut self, verdict: Verdict) {
        let is_own_result = match verdict {
            _ if self.orders.mode == Mode::Die => false,
            Verdict::Succeeded(_) => !self.was_told_to_exit || self.progress == Some(1.0),
            _ => !self.was_told_to_exit && !self.terminating,
        };
        self.activity = Activity::Ended(if is_own_result { verdict } else { self.get_interrupted_verdict() });
        if let Some(holder) = &mut self.holder {
            holder.hurry();
        }
    }

    /// Call after every input, and again by [`Self::deadline`].
    pub fn tick(&mut self, now: Uptime) -> Option<Action> {
        if self.activity == Activity::Running {
            self.running_time += now.since(self.last_tick);
        }
        self.last_tick = now;

        let may_run = self.may_run(now);
        let (activity, action) = match self.activity {
            Activity::Ended(_) => return None,
            _ if self.orders.mode == Mode::Die => return Some(Action::Kill),
            // Stopped processes cannot handle SIGTERM, and resuming them for it could overlap with a successor.
            Activity::Unstarted | Activity::Paused if self.terminating => return Some(Action::Kill),
            Activity::Running if self.terminating && !may_run => return Some(Action::Kill),
            Activity::Running if !may_run => (Activity::Paused, Action::Stop),
            Activity::Unstarted if may_run => (Activity::Running, Action::Start),
            Activity::Paused if may_run => (Activity::Running, Action::Resume),
            _ => return None,
        };
        self.activity = activity;
        Some(action)
    }

    /// The moment at which the task must be stopped unless a fresh permit comes.
    pub fn deadline(&self) -> Option<Uptime> {
        self.fence().filter(|_| self.activity == Activity::Running)?.get_stop_time()
    }

    /// How long a pause that starts now may take to stop the task's processes in order, before it must stop the rest
    /// at once.
    pub fn get_ordered_stop_timeout(&self, now: Uptime) -> Duration {
        let Some((holder, lease_end)) = self.fence().and_then(|holder| Some((holder, holder.get_lease_end()?))) else {
            return UNFENCED_ORDERED_STOP_TIMEOUT;
        };
        (lease_end + ORDERED_STOP_MARGIN).since(now).saturating_sub(holder.delay_allowance / 2)
    }

    /// The request to send to the standby now, if any. Idempotent primaries ask too, though they need no permit: it
    /// makes their standby a second witness of their silence.
    pub fn request_permit(&mut self, now: Uptime) -> Option<Permit> {
        let finished = match &self.activity {
            Activity::Ended(verdict) if verdict.is_interrupted() => return None,
            Activity::Ended(_) => true,
            _ => false,
        };
        // A longer permit buys an idempotent task nothing, and would slow the discovery of a lost standby.
        let running_time = if self.idempotent { Duration::ZERO } else { self.running_time };
        self.holder.as_mut()?.request(now, permit_length(running_time), finished)
    }

    pub fn accept_permit(&mut self, permit: &Permit) {
        if let Some(holder) = &mut self.holder {
            holder.accept(permit);
        }
    }

    /// Answers a primary's request, unless this standby has been promoted or is ending.
    pub fn grant_permit(&mut self, now: Uptime, request: Permit) -> Option<Permit> {
        let standing_by = matches!(self.orders.mode, Mode::Hold | Mode::Ahead(_)) && !self.terminating;
        standing_by.then(|| self.grantor.grant(now, request))
    }

    /// The caller adds the beat and the door.
    pub fn report(&self, now: Uptime) -> Report {
        Report {
            activity: self.activity.clone(),
            progress: self.progress,
            armed_by: self.fence().map(|holder| holder.standby),
            standby_lost: self.holder.as_ref().filter(|holder| holder.is_in_trouble(now)).map(|holder| holder.standby),
            primary: self.grantor.witness(now),
            misses_primary: self.grantor.misses_primary(now),
            ..Report::default()
        }
    }

    fn fence(&self) -> Option<&Holder> {
        self.holder.as_ref().filter(|holder| !self.idempotent && holder.get_lease_end().is_some())
    }

    fn may_run(&self, now: Uptime) -> bool {
        match self.orders.mode {
            Mode::Hold | Mode::Die => false,
            Mode::Ahead(share) => self.idempotent && (share >= 1.0 || self.work_done() < share),
            Mode::Run(_) => now >= self.not_before && !self.fence().is_some_and(|holder| holder.has_lapsed(now)),
        }
    }

    /// With neither progress nor an expected duration this stays 0 until progress comes. The operator orders a
    /// share for such a task only after its primary has reported progress.
    fn work_done(&self) -> f64 {
        let by_clock = self.expected_duration.map(|expected| self.running_time.div_duration_f64(expected));
        self.progress.or(by_clock).unwrap_or(0.0)
    }
}
