//! The JSON of `k8s.io/kube-scheduler/extender/v1`, for an extender with `nodeCacheCapable: true`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::model::{Name, Uid, wire::PodObject};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct NodesRequest<'a> {
    pub pod: PodObject,
    /// A node's name has no character that JSON escapes, so it can be borrowed.
    #[serde(borrow)]
    pub node_names: Vec<&'a str>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct FilterResponse<'a> {
    pub node_names: Vec<&'a str>,
    pub error: &'a str,
}

/// kube-scheduler adds ten times the score to its plugins' total, without clamping it.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct HostScore<'a> {
    pub host: &'a str,
    pub score: u32,
}

#[derive(Deserialize)]
pub struct PreemptRequest {
    #[serde(rename = "Pod")]
    pub pod: PodObject,
    #[serde(rename = "NodeNameToMetaVictims")]
    pub victims: BTreeMap<String, Victims>,
}

#[derive(Serialize)]
pub struct PreemptResponse {
    #[serde(rename = "NodeNameToMetaVictims")]
    pub victims: BTreeMap<String, Victims>,
}

/// The pods that preemption would remove from one node.
#[derive(Serialize, Deserialize)]
pub struct Victims {
    #[serde(rename = "Pods")]
    pods: Option<Vec<Victim>>,
    #[serde(rename = "NumPDBViolations")]
    budget_violation_count: i64,
}

#[derive(Serialize, Deserialize)]
struct Victim {
    #[serde(rename = "UID")]
    uid: Uid,
}

impl Victims {
    pub fn list_uids(&self) -> impl Iterator<Item = &Uid> {
        self.pods.iter().flatten().map(|victim| &victim.uid)
    }
}

#[derive(Deserialize)]
pub struct BindRequest {
    #[serde(rename = "PodUID")]
    pub pod_uid: Uid,
    #[serde(rename = "Node")]
    pub node: Name,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct BindResponse {
    pub error: String,
}
