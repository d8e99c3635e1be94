//! Messages between the operator and shims, and between shims.
//!
//! Running shims outlive operator upgrades, so readers ignore unknown fields and a new field needs a default.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

/// Where the operator takes reports.
pub const REPORT_PATH: &str = "/v1/report";
/// The longest pause between two reports, and between two requests for a permit.
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// A shim that was not heard for this long is silent.
pub const SILENCE: Duration = Duration::from_secs(3);
/// The permit of a primary that has just started.
pub const SHORTEST_PERMIT: Duration = Duration::from_secs(6);
/// The cap on permits, which grow to a tenth of the primary's running time.
pub const LONGEST_PERMIT: Duration = Duration::from_secs(60);
/// Added to a permit by whoever waits it out. It covers clock drift and the time that stopping processes takes.
pub const MARGIN: Duration = Duration::from_secs(1);

/// The permit that a primary asks for. A blip in the network should not cost hours of work.
pub fn permit_length(running_time: Duration) -> Duration {
    (running_time / 10).clamp(SHORTEST_PERMIT, LONGEST_PERMIT)
}

/// Counts a task's pods from 1. A number is never reused, which makes it a fencing token.
pub type AttemptNumber = u32;

/// What a task passes to its children.
pub type Outputs = BTreeMap<String, String>;

/// What the operator wants of one attempt. Orders only ever state what is already committed to the job's status.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Orders {
    /// Grows with every change, so that late or repeated orders are ignored.
    pub sequence: u32,
    pub mode: Mode,
    /// The attempt to ask for permits. Once dropped from the orders, a standby is never named again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standby: Option<AttemptNumber>,
}

impl Orders {
    /// Outranks every other order.
    pub const DIE: Self = Self { sequence: u32::MAX, mode: Mode::Die, standby: None };
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Mode {
    /// Run nothing. Every pod starts like this, so a pod that the status does not know of is harmless.
    #[default]
    Hold,
    /// Do this fraction of the work, then stop.
    Ahead(f64),
    /// Run to the end, and grant no more permits.
    Run(Wait),
    /// Kill the task without resuming it.
    Die,
}

/// What a new primary sits out before it runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wait {
    #[default]
    Nothing,
    /// The last permit that it granted as a standby.
    OwnPermit,
    /// A permit that some other standby may have granted, whose length nobody knows.
    LongestPermit,
}

/// A shim's account of itself. Each one is complete, so a lost report does no harm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Report {
    /// Grows with every report, so that a replayed one is refused.
    pub beat: u64,
    pub activity: Activity,
    /// The share of the work that the task says it has done.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<f64>,
    /// The standby without whose permit this primary will not run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub armed_by: Option<AttemptNumber>,
    /// The standby that used to grant permits and has stopped answering.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub standby_lost: Option<AttemptNumber>,
    /// What a standby last heard from its primary.
    pub primary: Witness,
    /// A standby's primary is overdue. This is said before that primary can give up on the standby.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub misses_primary: bool,
    /// Where a standby takes requests for permits.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub door: Option<Door>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Activity {
    #[default]
    Unstarted,
    Running,
    Paused,
    /// Every process of the task is gone.
    Ended(Verdict),
}

/// How an attempt ended. It is also the container's termination message.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Verdict {
    Succeeded(Outputs),
    /// The task's own fault, with the cause.
    Failed(String),
    /// It was told to end, so its exit code says nothing about the work.
    Terminated,
    /// Like `Terminated`, and the kubelet ran the preStop hook first, which an OS shutdown does not.
    StoppedByKubelet,
}

impl Verdict {
    /// Whether the attempt was ended before it had a result of its own.
    pub fn is_interrupted(&self) -> bool {
        matches!(self, Self::Terminated | Self::StoppedByKubelet)
    }
}

/// A standby's evidence about its primary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Witness {
    /// No request ever came.
    #[default]
    Unheard,
    Heard,
    /// Quiet for [`SILENCE`], but still within its permit.
    Silent,
    /// Its last permit has run out.
    Lapsed,
    /// It said that it has a result, which the kubelet will deliver if the operator missed it.
    Finished,
}

/// A standby's address, and the secret that its primary must present there.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Door {
    pub address: SocketAddr,
    pub secret: String,
}

impl std::fmt::Debug for Door {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Door").field("address", &self.address).finish_non_exhaustive()
    }
}

/// The operator's answer to a report.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Reply {
    pub orders: Orders,
    /// The door of the standby that the orders name. It travels only here, so its secret is never stored.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub door: Option<Door>,
}

/// A request for a permit. The standby grants it by sending it back.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Permit {
    pub standby: AttemptNumber,
    /// On the primary's clock. The permit counts from here, so a slow answer only shortens it.
    pub sent: Uptime,
    /// Zero in a probe, which tests the path without extending the fencing lease.
    pub length: Duration,
    /// The primary has a result and asks for nothing more.
    pub finished: bool,
}

/// A reading of one machine's `CLOCK_BOOTTIME`, which keeps counting while the machine is suspended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Uptime(pub Duration);

impl Uptime {
    pub fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl std::ops::Add<Duration> for Uptime {
    type Output = Self;

    fn add(self, later: Duration) -> Self {
        Self(self.0.saturating_add(later))
    }
}
