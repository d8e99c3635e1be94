//! Exponential backoff.

use std::time::Duration;

#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The delay after the first failure.
    pub initial: Duration,
    pub max: Duration,
}

impl Backoff {
    /// Returns the delay after `failure_count` consecutive failures, counted from 1.
    pub fn get_delay(self, failure_count: u32) -> Duration {
        self.initial.saturating_mul(2_u32.saturating_pow(failure_count.saturating_sub(1))).min(self.max)
    }
}
