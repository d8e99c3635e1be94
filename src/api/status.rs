//! What the controller records. The status is the only durable state of a job: every order to a shim is derived
//! from it, after it was written.

use std::fmt;

use evenkeel_shim::protocol::{AttemptNumber, Mode, Orders, Outputs, Wait};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::PastAttempt;

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What has happened so far.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase", default)]
pub struct JobStatus {
    /// The metadata.generation that this status describes. -1 until the controller has seen the job.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Running, Suspended, Complete or Failed.
    pub phase: JobPhase,
    /// Why the job failed, or what holds it up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Tasks that have succeeded, of all tasks, such as "2/3".
    pub succeeded: String,
    /// How often a task lost its primary.
    pub failovers: u32,
    /// When the controller first took up the job.
    pub start_time: Timestamp,
    /// When the job started, or was last resumed or rerun. Its timeout counts from here.
    pub active_since: Timestamp,
    /// When the job completed or failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub completion_time: Option<Timestamp>,
    /// The last value of spec.reruns that was acted on.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reruns: u32,
    /// Complete, Failed and Suspended as on a Job, Reconciling and Stalled for GitOps tools, and Protected.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(extend("x-kubernetes-list-type" = "map", "x-kubernetes-list-map-keys" = ["type"]))]
    pub conditions: Vec<Condition>,
    /// One entry for each task, and for each item of a fan-out, in the order of the spec.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<TaskStatus>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum JobPhase {
    #[default]
    Running,
    Suspended,
    Complete,
    Failed,
}

impl JobPhase {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Complete | Self::Failed)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TaskStatus {
    /// The task's name in the spec.
    pub name: String,
    /// The index of the item, from 0, in a fan-out.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub item: Option<u32>,
    /// Waiting (no pod), Pending (a pod that has not started), Running, Succeeded, Failed or Skipped.
    pub phase: TaskPhase,
    /// Why the task waits, failed or was skipped.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The DRFT backup level: the share of the work that the backup of an idempotent task does ahead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub level: Option<f64>,
    /// Working or Waiting for a running standby pod that does or does not work ahead; Cold or Unprotected for none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protection: Option<Protection>,
    /// Why the task is not protected better.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub protection_reason: Option<String>,
    /// The attempt whose result counts. It never changes, except that a rerun clears that of a runAlways task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub winner: Option<AttemptNumber>,
    /// What the winner wrote to $EVENKEEL_OUTPUT.
    #[serde(default, skip_serializing_if = "Outputs::is_empty")]
    pub outputs: Outputs,
    /// The highest attempt number given out. Every pod, primary or backup, is an attempt.
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempts: AttemptNumber,
    /// Primaries that failed by the task's own fault. Only these use up retries.
    #[serde(default, skip_serializing_if = "is_default")]
    pub failures: u32,
    /// Primaries lost to dead nodes, eviction and preemption.
    #[serde(default, skip_serializing_if = "is_default")]
    pub losses: u32,
    /// The attempts that are not over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub live: Vec<Attempt>,
    /// The latest finished attempts: number, outcome, node, and when each was created, started its command, was
    /// promoted and ended, in seconds after the job's startTime.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(with = "Vec<String>")]
    pub history: Vec<PastAttempt>,
    /// The end of a back-off: no primary is created earlier.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub not_before: Option<Timestamp>,
    /// No standby is created earlier.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub standby_not_before: Option<Timestamp>,
    /// Standbys in a row that were removed before they could take over. Each doubles the delay before the next.
    #[serde(default, skip_serializing_if = "is_default")]
    pub standby_failures: u32,
    /// A lost primary may still hold a permit, which the next one must wait out.
    #[serde(default, skip_serializing_if = "is_default")]
    pub permit_outstanding: bool,
}

impl TaskStatus {
    /// The one live attempt with this role. There is at most one primary and one backup.
    pub fn attempt(&self, role: Role) -> Option<&Attempt> {
        self.live.iter().find(|attempt| attempt.role == role)
    }

    pub fn title(&self) -> Title<'_> {
        Title(&self.name, self.item)
    }
}

/// A task as messages name it: `load`, or `load[3]` for an item.
pub struct Title<'a>(pub &'a str, pub Option<u32>);

impl fmt::Display for Title<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.1 {
            Some(item) => write!(f, "{}[{item}]", self.0),
            None => f.write_str(self.0),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum TaskPhase {
    #[default]
    Waiting,
    Pending,
    Running,
    Succeeded,
    Failed,
    Skipped,
}

impl TaskPhase {
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Skipped)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum Protection {
    Working,
    Waiting,
    Cold,
    Unprotected,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Attempt {
    /// The pod's $EVENKEEL_ATTEMPT.
    pub number: AttemptNumber,
    /// primary, backup, or replaced: an idempotent primary that has a successor and may still win.
    pub role: Role,
    /// The pod's name.
    pub pod: String,
    /// The pod's UID. Only this pod gets orders.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// The pod's node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
    /// When the attempt was decided on.
    pub created: Timestamp,
    /// When its pod got a node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scheduled: Option<Timestamp>,
    /// When its command started.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub started: Option<Timestamp>,
    /// When it went from backup to primary.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub promoted: Option<Timestamp>,
    /// When it went from primary to replaced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replaced: Option<Timestamp>,
    /// When it was told to stop, or its pod was first found deleted or missing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ending: Option<Timestamp>,
    /// When its command was reported to have exited, while the kubelet has yet to report why.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exited: Option<Timestamp>,
    /// Whether its processes are stopped, after a backup's share or for want of a permit.
    #[serde(default, skip_serializing_if = "is_default")]
    pub paused: bool,
    /// The last fraction that it wrote to $EVENKEEL_PROGRESS, in steps of a tenth while it runs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub progress: Option<f64>,
    /// Whether a report of its shim has reached the operator.
    #[serde(default, skip_serializing_if = "is_default")]
    pub heard: bool,
    /// The standby without whose permit it does not run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub armed_by: Option<AttemptNumber>,
    /// Why the controller is ending it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stopping: Option<Stop>,
    /// What it sits out before running as the primary.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(with = "String", skip_serializing_if = "is_default")]
    pub wait: Wait,
    /// What its shim has been told.
    #[serde(default, skip_serializing_if = "is_default")]
    #[schemars(schema_with = "super::schema::any_object")]
    pub orders: Orders,
}

impl Attempt {
    /// Until its first orders a shim holds, so the attempt is certain not to have run.
    pub fn may_have_run(&self) -> bool {
        self.orders.mode != Mode::Hold
    }
}

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    JsonSchema,
    strum::Display,
    strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    #[default]
    Primary,
    Backup,
    Replaced,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Stop {
    TimedOut,
    Suspended,
    JobTimedOut,
}
