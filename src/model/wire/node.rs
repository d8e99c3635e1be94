use std::net::SocketAddr;

use k8s_openapi::{
    api::core::v1::{NodeAddress, NodeDaemonEndpoints, Taint},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use serde::Deserialize;

use super::{Condition, condition, slim_metadata};
use crate::{
    api::names::{BANDWIDTH_LABEL, SPEED_LABEL},
    model::{Health, Node, Resources, resources::ResourceList},
};

#[derive(Clone, Debug, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::Node)]
pub struct NodeObject {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    #[serde(default)]
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Spec {
    unschedulable: bool,
    taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase", default)]
struct Status {
    addresses: Vec<NodeAddress>,
    daemon_endpoints: NodeDaemonEndpoints,
    capacity: ResourceList,
    allocatable: Option<ResourceList>,
    conditions: Vec<Condition>,
}

impl Status {
    fn get_kubelet_address(&self) -> Option<SocketAddr> {
        let internal = self.addresses.iter().find(|address| address.type_ == "InternalIP")?;
        let port = self.daemon_endpoints.kubelet_endpoint.as_ref()?.port;
        Some(SocketAddr::new(internal.address.parse().ok()?, port.try_into().ok()?))
    }
}

impl From<NodeObject> for Node {
    fn from(NodeObject { metadata, spec, status }: NodeObject) -> Self {
        let labels = metadata.labels.unwrap_or_default();
        let number = |label| labels.get(label)?.parse().ok().filter(|number: &f64| number.is_normal() && *number > 0.0);
        Self {
            name: metadata.name.unwrap_or_default().into(),
            kubelet_address: status.get_kubelet_address(),
            allocatable: status.allocatable.unwrap_or(status.capacity).over(Resources::default()),
            cordoned: spec.unschedulable,
            taints: spec.taints,
            health: match condition(&status.conditions, "Ready").map(|ready| ready.status.as_str()) {
                Some("False") => Health::NotReady,
                Some("Unknown") => Health::Unreachable,
                _ => Health::Ready,
            },
            speed: number(SPEED_LABEL).unwrap_or(1.0),
            bandwidth: number(BANDWIDTH_LABEL),
            labels,
        }
    }
}
