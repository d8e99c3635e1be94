//! Objects for tests to create.

use evenkeel::{
    api::names::{ARCHITECTURE_LABEL, HOST_LABEL, OS_LABEL, ZONE_LABEL},
    policy::job::ARCHITECTURE,
};
use serde_json::{Value, json};

pub const IMAGE: &str = "busybox:1.35";

pub fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).unwrap_or_else(|error| panic!("{error}"))
}

pub trait With {
    /// Merges in fields given as YAML.
    fn with(self, fields: &str) -> Self;
}

impl With for Value {
    fn with(mut self, fields: &str) -> Self {
        json_patch::merge(&mut self, &yaml(fields));
        self
    }
}

pub fn node(name: &str, zone: &str, cpu: &str, memory: &str) -> Value {
    let room = json!({"cpu": cpu, "memory": memory, "pods": "500"});
    let labels = json!({HOST_LABEL: name, ZONE_LABEL: zone, OS_LABEL: "linux", ARCHITECTURE_LABEL: ARCHITECTURE});
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": labels},
        "status": {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

/// A pod for Evenkeel to schedule.
pub fn pod(name: &str, cpu: &str, memory: &str) -> Value {
    let resources = json!({"requests": {"cpu": cpu, "memory": memory}});
    let container = json!({"name": "main", "image": IMAGE, "command": ["sleep", "3600"], "resources": resources});
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": {"schedulerName": "evenkeel", "terminationGracePeriodSeconds": 0, "containers": [container]},
    })
}

/// Load that is already on a node, and that Evenkeel did not put there.
pub fn ballast(name: &str, node: &str, cpu: &str, memory: &str) -> Value {
    pod(name, cpu, memory).with(&format!("spec: {{schedulerName: other, nodeName: {node}}}"))
}

pub fn deployment(name: &str, replicas: usize, pod: &Value) -> Value {
    let labels = json!({"app": name});
    let template =
        json!({"metadata": {"labels": labels, "annotations": pod["metadata"]["annotations"]}, "spec": pod["spec"]});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
    })
}

/// A job from its spec as YAML. Tasks get an image and a command unless they have their own.
pub fn job(name: &str, spec: &str) -> Value {
    job_of(name, yaml(spec))
}

pub fn job_of(name: &str, mut spec: Value) -> Value {
    for task in spec["tasks"].as_array_mut().into_iter().flatten() {
        let mut whole = json!({"image": IMAGE, "command": ["true"]});
        json_patch::merge(&mut whole, task);
        *task = whole;
    }
    json!({"apiVersion": "evenkeel.dev/v1alpha1", "kind": "FaultTolerantJob", "metadata": {"name": name}, "spec": spec})
}

/// The stock kube-scheduler, answering to Evenkeel's name.
pub fn scheduler_config() -> Value {
    json!({
        "apiVersion": "kubescheduler.config.k8s.io/v1",
        "kind": "KubeSchedulerConfiguration",
        "profiles": [{"schedulerName": "evenkeel"}],
    })
}

/// The same with its request cap lifted.
pub fn uncapped_scheduler_config() -> Value {
    scheduler_config().with("clientConnection: {qps: 5000, burst: 5000}")
}
