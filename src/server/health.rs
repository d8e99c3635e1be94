//! The liveness check. Its kube-scheduler shares the probe, so a failure also gives up the Lease.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How long a replica may hold the Lease without a complete view. Listing 150,000 pods fits well within it.
const TERM_STARTUP_TIMEOUT: Duration = Duration::from_secs(180);

/// Tracks a replica that holds the Lease and does not lead yet.
#[derive(Default)]
pub struct StartupMonitor {
    started_at: Mutex<Option<Instant>>,
}

impl StartupMonitor {
    /// Repeated attempts to start a term count from the first.
    pub fn start(&self, now: Instant) {
        self.started_at.lock().get_or_insert(now);
    }

    /// For when the view is complete, or the Lease is lost.
    pub fn stop(&self) {
        *self.started_at.lock() = None;
    }

    pub fn check(&self, now: Instant) -> Result<(), String> {
        if self.started_at.lock().is_some_and(|started_at| now >= started_at + TERM_STARTUP_TIMEOUT) {
            return Err(format!(
                "this replica has held the Lease for {TERM_STARTUP_TIMEOUT:?} without listing the cluster"
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn check_fails_only_while_a_term_has_been_starting_for_too_long() {
        let monitor = StartupMonitor::default();
        let start = Instant::now();
        monitor.start(start);
        monitor.start(start + TERM_STARTUP_TIMEOUT / 2);
        assert!(monitor.check(start + TERM_STARTUP_TIMEOUT / 2).is_ok());
        assert!(monitor.check(start + TERM_STARTUP_TIMEOUT).is_err());
        monitor.stop();
        assert!(monitor.check(start + TERM_STARTUP_TIMEOUT).is_ok());
    }
}
