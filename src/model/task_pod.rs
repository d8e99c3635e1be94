//! What the job controller needs to know about one of its pods.

use std::net::IpAddr;

use evenkeel_shim::protocol::{Orders, Verdict};
use jiff::Timestamp;

use crate::api::{Role, names::Ticket};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TaskPod {
    /// The task that its label names.
    pub task: String,
    pub ticket: Ticket,
    /// As labelled. The status is the authority.
    pub role: Role,
    /// As annotated.
    pub orders: Orders,
    /// As annotated.
    pub operator: String,
    pub has_finalizer: bool,
    /// Its node's kubelet has written a status for it, which a live one does at once.
    pub acknowledged: bool,
    pub main: Main,
    /// Why the kubelet or an init container ended the pod, if it was the task's own fault.
    pub own_fault: Option<String>,
    /// Kubernetes marked it as evicted, preempted or shut down.
    pub disrupted: bool,
    /// It has a preStop hook that can end the task without the shim's knowledge.
    pub has_unwrapped_hook: bool,
    /// Set if the kubelet stops the container when a probe or postStart hook fails.
    pub probe_stop: Option<ProbeStop>,
    /// The kubelet has reported all that it will about why the container ended.
    pub is_status_final: bool,
    /// Its readiness gate keeps it from being ready.
    pub awaits_promotion: bool,
    /// Why a scheduler failed on it, other than for lack of a node.
    pub scheduling_error: Option<String>,
    pub ip: Option<IpAddr>,
    /// It has other containers, which could run on after the task.
    pub has_companions: bool,
    pub active_deadline_seconds: Option<u64>,
}

impl TaskPod {
    /// The `activeDeadlineSeconds` with which the controller tells the kubelet to end a pod.
    pub const EXPIRED_DEADLINE_SECONDS: u64 = 1;

    pub fn is_expired(&self) -> bool {
        self.active_deadline_seconds == Some(Self::EXPIRED_DEADLINE_SECONDS)
    }
}

/// How a stop for a failed probe or postStart hook shows in the shim's verdict.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProbeStop {
    /// As `StoppedByKubelet`, since the shim is the preStop hook.
    Marked,
    /// As `Terminated`, like an OS shutdown.
    Unmarked,
}

impl ProbeStop {
    pub fn matches(self, verdict: &Verdict) -> bool {
        *verdict == Verdict::StoppedByKubelet || (self == Self::Unmarked && verdict.is_interrupted())
    }
}

/// The task's container, as the kubelet reports it.
#[derive(Clone, Debug, PartialEq)]
pub enum Main {
    /// With the kubelet's reason, if it is more than the usual start-up.
    Waiting(Option<String>),
    Running,
    /// The kubelet saw it end. This is proof, which a pod's phase is not.
    Ended(Ending),
}

impl Default for Main {
    fn default() -> Self {
        Self::Waiting(None)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ending {
    /// Missing if the shim was killed with the task.
    pub verdict: Option<Verdict>,
    pub at: Option<Timestamp>,
}
