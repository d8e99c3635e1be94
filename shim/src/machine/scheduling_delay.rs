//! How late the shim has recently been scheduled, which bounds how late it could stop the task.

use std::time::Duration;

use crate::protocol::Uptime;

/// Delays up to this are covered by the fixed fencing margin.
const TOLERATED_DELAY: Duration = Duration::from_millis(250);
const MAX_ALLOWANCE: Duration = Duration::from_secs(10);
const HALF_LIFE: Duration = Duration::from_secs(60);

/// The peak delay, which decays exponentially.
#[derive(Clone, Debug, Default)]
pub struct SchedulingDelay {
    peak: Duration,
    peak_time: Uptime,
}

impl SchedulingDelay {
    pub fn record(&mut self, now: Uptime, delay: Duration) {
        // A machine that was frozen for hours must not keep the allowance at its maximum for long.
        let delay = delay.min(MAX_ALLOWANCE);
        if delay > self.get_decayed_peak(now) {
            self.peak = delay;
            self.peak_time = now;
        }
    }

    /// The time to allow for stopping the task, which takes several wake-ups: four times the part of the peak that the
    /// fixed margin does not cover.
    pub fn get_allowance(&self, now: Uptime) -> Duration {
        (4 * self.get_decayed_peak(now).saturating_sub(TOLERATED_DELAY)).min(MAX_ALLOWANCE)
    }

    fn get_decayed_peak(&self, now: Uptime) -> Duration {
        self.peak.mul_f64(0.5_f64.powf(now.since(self.peak_time).div_duration_f64(HALF_LIFE)))
    }
}
