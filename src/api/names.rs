//! Names that users, pods and nodes share with Evenkeel.

use evenkeel_shim::protocol::AttemptNumber;
use serde::{Deserialize, Serialize};

use super::Placement;

/// The value of `spec.schedulerName` that hands a pod to Evenkeel.
pub const SCHEDULER: &str = "evenkeel";
/// Starts every label and annotation below.
pub const PREFIX: &str = "evenkeel.dev/";
pub const JOB_API_VERSION: &str = "evenkeel.dev/v1alpha1";
pub const JOB_KIND: &str = "FaultTolerantJob";
/// The audience of shims' tokens. The API server does not accept it, so a leaked token can only send reports.
pub const AUDIENCE: &str = "evenkeel.dev";
/// Keeps a task pod until its outcome is in the job's status.
pub const FINALIZER: &str = "evenkeel.dev/outcome";
/// The container that runs the task.
pub const MAIN_CONTAINER: &str = "main";

pub const JOB_LABEL: &str = "evenkeel.dev/job";
pub const TASK_LABEL: &str = "evenkeel.dev/task";
pub const ROLE_LABEL: &str = "evenkeel.dev/role";
/// With standby scale-up, on a task pod: a value that only the pods of its task and item have.
pub const INSTANCE_LABEL: &str = "evenkeel.dev/instance";
/// The readiness gate of a pod that is created as a standby. The condition is set when the pod is promoted.
pub const PROMOTED_CONDITION: &str = "evenkeel.dev/promoted";
/// Where a task container finds the shim.
pub const SHIM_PATH: &str = "/.evenkeel/work/shim";

/// On a task pod: its [`Ticket`], as JSON.
pub const TICKET_ANNOTATION: &str = "evenkeel.dev/attempt";
/// On a task pod: its shim's orders, as JSON.
pub const ORDERS_ANNOTATION: &str = "evenkeel.dev/orders";
/// On a task pod: where its shim sends reports.
pub const OPERATOR_ANNOTATION: &str = "evenkeel.dev/operator";
/// On a pod that Evenkeel bound: why it chose that node.
pub const PLACED_ANNOTATION: &str = "evenkeel.dev/placed";
/// On any pod: `"false"` keeps the rebalancer away.
pub const REBALANCE_ANNOTATION: &str = "evenkeel.dev/rebalance";
/// On any pod: `"true"` keeps Karpenter from disrupting its node.
pub const DO_NOT_DISRUPT_ANNOTATION: &str = "karpenter.sh/do-not-disrupt";
/// On any pod: whether the cluster autoscaler may remove its node.
pub const SAFE_TO_EVICT_ANNOTATION: &str = "cluster-autoscaler.kubernetes.io/safe-to-evict";

/// On a node: how fast it is, relative to other nodes. 1 if missing.
pub const SPEED_LABEL: &str = "evenkeel.dev/speed";
/// On a node: how many megabytes it fetches per second.
pub const BANDWIDTH_LABEL: &str = "evenkeel.dev/bandwidth";
pub const REGION_LABEL: &str = "topology.kubernetes.io/region";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
pub const HOST_LABEL: &str = "kubernetes.io/hostname";
pub const OS_LABEL: &str = "kubernetes.io/os";
pub const ARCHITECTURE_LABEL: &str = "kubernetes.io/arch";

/// Which attempt a pod claims to be, and what the scheduler needs to know to place it. The claim counts only if the
/// job's status names that pod.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Ticket {
    pub number: AttemptNumber,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub item: Option<u32>,
    pub placement: Placement,
    /// The task's expected duration, in seconds.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub work: Option<f64>,
    /// What the task fetches before it works, in megabytes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub data: Option<f64>,
    /// Whether the task never has a standby.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cold: bool,
    /// For a pod that starts as a backup.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standby: Option<StandbyTicket>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StandbyTicket {
    pub primary_node: String,
    /// The share of its requests that is real load. The rest only holds room.
    pub active_share: f64,
}

pub fn is_dns_label(name: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&name.len()) && name.chars().all(is_allowed) && name.trim_matches('-') == name
}
