use std::collections::BTreeMap;

use jiff::SignedDuration;
use k8s_openapi::{
    api::core::v1::{Affinity, ContainerState, ExecAction, PodReadinessGate, Toleration, TopologySpreadConstraint},
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use serde::{Deserialize, de::IgnoredAny};

use super::{Condition, condition, requests, rules, slim_metadata, task};
use crate::{
    api::names::{
        DO_NOT_DISRUPT_ANNOTATION, JOB_API_VERSION, JOB_KIND, REBALANCE_ANNOTATION, SAFE_TO_EVICT_ANNOTATION, SCHEDULER,
    },
    model::{Labels, Name, Owner, OwnerKind, Pod, Tie, resources::ResourceList},
};

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::Pod)]
pub struct PodObject {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub(super) spec: Box<Spec>,
    #[serde(default)]
    pub(super) status: Status,
}

/// The names of the fields that no other member took.
pub(super) type Rest = BTreeMap<String, IgnoredAny>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Spec {
    pub scheduler_name: String,
    pub node_name: Option<Name>,
    pub priority: i32,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub resources: Requirements,
    pub overhead: ResourceList,
    pub node_selector: Labels,
    pub affinity: Option<Box<Affinity>>,
    pub tolerations: Vec<Toleration>,
    pub topology_spread_constraints: Vec<TopologySpreadConstraint>,
    pub volumes: Vec<Volume>,
    pub active_deadline_seconds: Option<u64>,
    pub termination_grace_period_seconds: Option<i64>,
    pub restart_policy: String,
    pub readiness_gates: Vec<PodReadinessGate>,
    pub host_network: bool,
    pub host_users: Option<bool>,
    #[serde(flatten)]
    pub rest: Rest,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Container {
    pub name: String,
    pub resources: Requirements,
    pub ports: Vec<Port>,
    pub restart_policy: Option<String>,
    pub lifecycle: Lifecycle,
    pub volume_mounts: Vec<VolumeMount>,
    // Named so that they are skipped unread: what falls to `rest` is buffered first.
    env: IgnoredAny,
    command: IgnoredAny,
    args: IgnoredAny,
    #[serde(flatten)]
    pub rest: Rest,
}

impl Container {
    /// For an init container: whether it keeps running beside the others.
    pub fn is_sidecar(&self) -> bool {
        self.restart_policy.as_deref() == Some("Always")
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Lifecycle {
    pub post_start: Option<IgnoredAny>,
    pub pre_stop: Option<Hook>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Hook {
    pub exec: Option<ExecAction>,
    pub sleep: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct VolumeMount {
    pub bind_mount_options: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Requirements {
    pub requests: ResourceList,
    pub limits: ResourceList,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Port {
    pub host_port: u16,
    pub protocol: Option<String>,
    #[serde(rename = "hostIP")]
    pub host_ip: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Volume {
    name: IgnoredAny,
    projected: IgnoredAny,
    #[serde(flatten)]
    pub source: Rest,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct Status {
    pub phase: String,
    pub reason: String,
    pub message: String,
    pub nominated_node_name: Option<Name>,
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    pub conditions: Vec<Condition>,
    pub container_statuses: Vec<ContainerStatus>,
    pub init_container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(super) struct ContainerStatus {
    pub name: String,
    pub state: ContainerState,
    pub resources: Option<Requirements>,
    pub allocated_resources: ResourceList,
}

impl From<PodObject> for Pod {
    fn from(object: PodObject) -> Self {
        let owner = object.metadata.owner_references.iter().flatten().find_map(controller);
        let task = task::read(&object, owner.as_ref()).map(Box::new);
        let tie = tie(&object, task.is_some());
        let (requests, load) = requests::effective(&object);
        let PodObject { metadata, spec, status } = object;
        let name: Name = metadata.name.unwrap_or_default().into();
        let namespace: Name = metadata.namespace.as_deref().unwrap_or("default").into();
        let labels = metadata.labels.unwrap_or_default();
        // The API server moves the timestamp when it shortens the grace period, so their difference is constant.
        let grace = SignedDuration::from_secs(metadata.deletion_grace_period_seconds.unwrap_or(0));
        Self {
            // Only a pod from a file has no UID.
            uid: metadata.uid.unwrap_or_else(|| format!("{namespace}/{name}")).as_str().into(),
            ours: spec.scheduler_name == SCHEDULER,
            priority: spec.priority,
            is_batch: matches!(spec.restart_policy.as_str(), "Never" | "OnFailure"),
            gated: spec.rest.contains_key("schedulingGates"),
            node: spec.node_name.clone().filter(|node| !node.is_empty()),
            nominated: status.nominated_node_name.filter(|node| !node.is_empty()),
            created: metadata.creation_timestamp.map_or_default(|time| time.0),
            deleted: metadata.deletion_timestamp.map(|time| time.0.checked_sub(grace).unwrap_or(time.0)),
            finished: matches!(status.phase.as_str(), "Succeeded" | "Failed"),
            ready: condition(&status.conditions, "Ready").is_some_and(|ready| ready.status == "True"),
            unschedulable: condition(&status.conditions, "PodScheduled")
                .filter(|scheduled| scheduled.status == "False" && scheduled.reason == "Unschedulable")
                .map(|scheduled| scheduled.message.clone()),
            rules: rules::read(*spec, &namespace, &labels).into(),
            namespace,
            name,
            labels: labels.into(),
            owner,
            requests,
            load,
            tie,
            task,
        }
    }
}

fn controller(reference: &OwnerReference) -> Option<Owner> {
    let kind = match (reference.api_version.as_str(), reference.kind.as_str()) {
        ("apps/v1", "ReplicaSet") | ("v1", "ReplicationController") => OwnerKind::ReplicaSet,
        ("apps/v1", "StatefulSet") => OwnerKind::StatefulSet,
        ("apps/v1", "DaemonSet") => OwnerKind::DaemonSet,
        ("batch/v1", "Job") => OwnerKind::Job,
        ("v1", "Node") => OwnerKind::Node,
        (JOB_API_VERSION, JOB_KIND) => OwnerKind::FaultTolerantJob,
        _ => OwnerKind::Other,
    };
    let owner = Owner { kind, name: reference.name.as_str().into(), uid: reference.uid.as_str().into() };
    (reference.controller == Some(true)).then_some(owner)
}

fn tie(object: &PodObject, is_task: bool) -> Option<Tie> {
    const OPT_OUTS: [(&str, &str); 3] =
        [(REBALANCE_ANNOTATION, "false"), (SAFE_TO_EVICT_ANNOTATION, "false"), (DO_NOT_DISRUPT_ANNOTATION, "true")];
    let annotation = |key| object.metadata.annotations.as_ref()?.get(key);
    let is_local = |volume: &Volume| volume.source.contains_key("emptyDir") || volume.source.contains_key("hostPath");
    if OPT_OUTS.iter().any(|(key, wanted)| annotation(*key).is_some_and(|value| value.eq_ignore_ascii_case(wanted))) {
        Some(Tie::OptedOut)
    } else {
        // Only a task pod that has not run is ever moved, so its volumes hold nothing yet.
        (!is_task && object.spec.volumes.iter().any(is_local)).then_some(Tie::LocalData)
    }
}
