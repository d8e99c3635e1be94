use std::net::SocketAddr;

use k8s_openapi::api::core::v1::Taint;

use super::{Labels, Name, Resources};

/// Set by an administrator or a cloud controller to say that the machine is off.
const OUT_OF_SERVICE_TAINT: &str = "node.kubernetes.io/out-of-service";
/// Karpenter and the cluster autoscaler set these in place of a cordon before they drain a node.
pub const SCALE_DOWN_TAINTS: [&str; 2] = ["karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"];

#[derive(Clone, Debug, PartialEq)]
pub struct Node {
    pub name: Name,
    pub labels: Labels,
    pub allocatable: Resources,
    pub cordoned: bool,
    pub taints: Vec<Taint>,
    pub health: Health,
    /// Relative to other nodes, and above 0.
    pub speed: f64,
    /// In megabytes per second, and above 0.
    pub bandwidth: Option<f64>,
    pub kubelet_address: Option<SocketAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    Ready,
    /// The kubelet reports a fault.
    NotReady,
    /// The kubelet has stopped reporting. The node's pods may still be running.
    Unreachable,
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    /// Whether it is cordoned, or tainted for removal by an autoscaler.
    pub fn is_marked_for_drain(&self) -> bool {
        self.cordoned || self.taints.iter().any(|taint| SCALE_DOWN_TAINTS.contains(&taint.key.as_str()))
    }

    pub fn is_out_of_service(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == OUT_OF_SERVICE_TAINT)
    }
}
