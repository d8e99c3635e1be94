//! What follows from a step besides the new status. The controller acts on it only once that status is committed.

use std::time::Duration;

use evenkeel_shim::protocol::AttemptNumber;
use jiff::Timestamp;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Effects {
    pub events: Vec<Event>,
    /// For the safety record: the node of each attempt that ended, and whether the node lost it without warning.
    pub tallies: Vec<(String, bool)>,
    /// Nodes on which a shim went silent, and that new pods should avoid.
    pub suspects: Vec<String>,
    /// For the ant colony: the node of each winner, and the job's running time until then.
    pub finishes: Vec<(String, Duration)>,
    /// The next moment at which time alone changes something.
    pub wake_at: Option<Timestamp>,
    /// The job's time to live is over.
    pub expired: bool,
}

impl Effects {
    /// Whether `moment` has come. If it has not, the job is looked at again then.
    pub(super) fn reached(&mut self, now: Timestamp, moment: Timestamp) -> bool {
        if now < moment {
            self.wake_at = Some(self.wake_at.map_or(moment, |earlier| earlier.min(moment)));
        }
        now >= moment
    }

    /// The same for the end of a period.
    pub(super) fn elapsed(&mut self, now: Timestamp, since: Timestamp, period: Duration) -> bool {
        self.reached(now, after(since, period))
    }
}

pub(super) fn after(moment: Timestamp, period: Duration) -> Timestamp {
    moment.checked_add(period).unwrap_or(Timestamp::MAX)
}

/// Displays as the note of a Kubernetes event.
#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum Event {
    #[strum(to_string = "{0} tasks to run")]
    Started(usize),
    #[strum(to_string = "task {task} lost attempt {attempt}, as {loss}; {successor}")]
    Failover { task: String, attempt: AttemptNumber, loss: Loss, successor: String },
    #[strum(to_string = "task {task} will run again after: {cause}")]
    Retrying { task: String, cause: String },
    #[strum(to_string = "task {task} failed: {cause}")]
    TaskFailed { task: String, cause: String },
    #[strum(to_string = "{0}")]
    Unprotected(String),
    #[strum(to_string = "{0}")]
    Stalled(String),
    #[strum(to_string = "running tasks are being stopped")]
    Suspended,
    #[strum(to_string = "tasks may start again")]
    Resumed,
    #[strum(to_string = "every task succeeded")]
    Completed,
    #[strum(to_string = "{0}")]
    Failed(String),
}

impl Event {
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Started(_) => "Started",
            Self::Failover { .. } => "Failover",
            Self::Retrying { .. } => "Retrying",
            Self::TaskFailed { .. } => "TaskFailed",
            Self::Unprotected(_) => "Unprotected",
            Self::Stalled(_) => "Stalled",
            Self::Suspended => "Suspended",
            Self::Resumed => "Resumed",
            Self::Completed => "Completed",
            Self::Failed(_) => "Failed",
        }
    }

    pub fn is_warning(&self) -> bool {
        !matches!(self, Self::Started(_) | Self::Suspended | Self::Resumed | Self::Completed)
    }
}

/// How an attempt was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display)]
pub enum Loss {
    #[strum(to_string = "its pod was evicted or deleted")]
    Evicted,
    #[strum(to_string = "it was ended from outside")]
    Killed,
    #[strum(to_string = "it went silent")]
    Silent,
    #[strum(to_string = "its node is down")]
    NodeDown,
}

impl Loss {
    /// Whether it counts against the node's safety.
    pub fn is_unplanned(self) -> bool {
        matches!(self, Self::Silent | Self::NodeDown)
    }
}
