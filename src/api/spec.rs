//! What users write. Doc comments here become the text of `kubectl explain`.

#![expect(clippy::duplicated_attributes, reason = "two printer columns can have the same type")]

use std::{collections::BTreeMap, str::FromStr, time::Duration};

use k8s_openapi::{api::core::v1::EnvVar, apimachinery::pkg::util::intstr::IntOrString};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::{Map, Value};

use super::{JobStatus, limits, schema};

/// The tasks of a pipeline, and the settings that they share.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "evenkeel.dev",
    version = "v1alpha1",
    kind = "FaultTolerantJob",
    root = "JobDefinition",
    shortname = "ftj",
    namespaced,
    status = "JobStatus",
    doc = "A pipeline of tasks. Each runs in a primary pod, with a backup pod that takes over if its node is lost.",
    printcolumn(name = "Status", type_ = "string", json_path = ".status.phase"),
    printcolumn(name = "Tasks", type_ = "string", json_path = ".status.succeeded"),
    printcolumn(name = "Failovers", type_ = "integer", json_path = ".status.failovers"),
    printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"),
    printcolumn(name = "Message", type_ = "string", json_path = ".status.message")
)]
#[serde(rename_all = "camelCase", default)]
#[schemars(extend("required" = ["tasks"]))]
pub struct JobSpec {
    /// The steps of the pipeline. They cannot be changed later.
    #[schemars(length(min = 1, max = limits::TASKS))]
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tasks: Vec<TaskSpec>,
    /// How primaries choose a node: DRFT weighs load, safety and speed, Entropy keeps the cluster most even, and
    /// AntColony favours fast nodes.
    pub placement: Placement,
    /// Pod fields for every task. The task is the container named "main".
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<PodTemplate>,
    /// The most tasks that run at once, each item of a fan-out counted. Backups are not counted.
    #[schemars(range(min = 1, max = limits::PARALLELISM))]
    #[schemars(extend("default" = DEFAULT_PARALLELISM))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parallelism: Option<u32>,
    /// DRFT's λ. A higher value makes the backups of idempotent tasks do more of the work ahead.
    #[schemars(range(min = 0))]
    #[schemars(extend("default" = DEFAULT_LAMBDA))]
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lambda: Option<f64>,
    /// Fails the job this long after it started or was last resumed, such as "2h". Tasks with runAlways still run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// While true, running tasks are stopped and none starts. Results are kept, and no retry is spent.
    pub suspend: bool,
    /// Raise this number to run the failed and skipped tasks of a failed job again, and the runAlways tasks after them.
    pub reruns: u32,
    /// Deletes the job and its pods this many seconds after it ends.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ttl_seconds_after_finished: Option<u32>,
}

pub const DEFAULT_PARALLELISM: u32 = 200;
pub const DEFAULT_LAMBDA: f64 = 1.5;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display)]
pub enum Placement {
    #[default]
    #[serde(rename = "DRFT")]
    #[strum(serialize = "DRFT")]
    Drft,
    Entropy,
    AntColony,
}

/// One step of the pipeline.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TaskSpec {
    /// Unique within the job: lower-case letters, digits and '-'.
    #[schemars(length(max = 63), pattern(r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$"))]
    pub name: String,
    /// The container image. It may come from the container "main" of a podTemplate instead.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The program and its arguments, run without a shell. The image's entrypoint is not used.
    #[schemars(length(min = 1))]
    pub command: Vec<String>,
    /// More arguments, after those of command.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    /// Environment variables, as in a container.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<EnvVar>,
    /// Requests and limits, as in a container. A standby requests the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resources: Option<TaskResources>,
    /// Pod fields for this task, merged over the job's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod_template: Option<PodTemplate>,

    /// Tasks that must succeed first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = limits::TASKS), inner(length(max = 63)))]
    pub depends_on: Vec<String>,
    /// Results of other tasks, as environment variables. An input makes this task depend on the other.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<Input>,
    /// Runs the task once for each item, which it reads from $EVENKEEL_ITEM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = limits::INSTANCES), with = "Option<Vec<IntOrString>>")]
    pub items: Option<Vec<Item>>,
    /// Runs the task once its dependencies have ended, even if they failed or the job timed out. For clean-up.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub run_always: bool,

    /// Two copies of the task may run at once. Its backup can then work ahead, and takes over sooner.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub idempotent: bool,
    /// How long the task usually takes, such as "90s". It orders ready tasks, and times a backup's share if the task
    /// writes nothing to $EVENKEEL_PROGRESS.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expected_duration: Option<Span>,
    /// How many megabytes the task fetches before it works. AntColony weighs this against nodes' bandwidth.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0))]
    pub data_megabytes: Option<f64>,
    /// Standby, the default, keeps a second pod ready where that is safe. Cold starts one only after a loss.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub backup: Option<Backup>,
    /// The share of the work, from 0 to 1, that an idempotent task's backup does ahead, in place of DRFT's level.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = 1))]
    pub backup_level: Option<f64>,

    /// How often the task runs again after failing by its own fault; 0 by default. Lost nodes and evictions are free.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(max = limits::RETRIES))]
    pub retries: Option<u32>,
    /// The pause before the first retry; "5s" by default. It doubles with each one, up to 64 times itself.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub retry_backoff: Option<Span>,
    /// Stops an attempt that has run as the primary for this long, which counts as a failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<Span>,
    /// Fails the task if its pod has not started after this long. By default a pod waits for a node or for quota
    /// without limit, and then has 15 minutes to start.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pending_timeout: Option<Span>,
}

/// Unlike `IntOrString`, it holds every integer that the API server accepts.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, strum::Display)]
#[serde(untagged, expecting = "an item must be a string or a whole number")]
pub enum Item {
    #[strum(to_string = "{0}")]
    Number(i64),
    #[strum(to_string = "{0}")]
    Text(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Backup {
    Standby,
    Cold,
}

/// A result of another task. From a fan-out it is a JSON array of strings, in the order of the items.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Input {
    /// The environment variable to set.
    pub name: String,
    /// The task whose result it is.
    pub task: String,
    /// The name of a value that the task wrote to $EVENKEEL_OUTPUT.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// In place of an output, the number of the winning attempt: its $EVENKEEL_ATTEMPT.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub attempt: bool,
    /// The value if the task has no such result. Without a default, a missing result fails this task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub default: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TaskResources {
    /// What the task needs, such as {cpu: 500m, memory: 1Gi}.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "schema::any_object")]
    pub requests: Map<String, Value>,
    /// What the task may not exceed.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "schema::any_object")]
    pub limits: Map<String, Value>,
}

// The pod's spec stays raw JSON: a typed copy would drop fields newer than this build, and its schema would make
// the CRD too large for client-side apply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PodTemplate {
    /// Labels and annotations for the pods.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metadata: Option<TemplateMetadata>,
    /// Any field of a pod's spec. The API server checks it before the job starts.
    #[serde(default, skip_serializing_if = "Map::is_empty")]
    #[schemars(schema_with = "schema::any_object")]
    pub spec: Map<String, Value>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TemplateMetadata {
    /// Labels for the pods.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Annotations for the pods.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
}

/// A length of time as Kubernetes writes it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline, extend("pattern" = r"^([0-9]{1,6}(\.[0-9]{1,9})?(ms|s|m|h)){1,4}$"))]
pub struct Span(#[serde(deserialize_with = "not_negative")] kube::core::Duration);

fn not_negative<'de, D: Deserializer<'de>>(deserializer: D) -> Result<kube::core::Duration, D::Error> {
    String::deserialize(deserializer)?.parse().map(|Span(duration)| duration).map_err(de::Error::custom)
}

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let duration = text.parse().ok().filter(|_| text.starts_with(|c: char| c.is_ascii_digit()));
        duration.map(Self).ok_or_else(|| format!("{text:?} is not a time such as 90s or 1h30m"))
    }
}

impl Span {
    pub fn get(self) -> Duration {
        self.0.into()
    }
}

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self(duration.into())
    }
}
