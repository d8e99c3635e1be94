//! Nodes, pods and what fits where, as plain data.
//!
//! API objects arrive through [`wire`], which reads only the fields that decisions need, and become a [`Node`] or a
//! [`Pod`]. A [`Cluster`] holds them with their load summed, and [`FitCheck`] answers where a pod may go.

mod cluster;
mod fit;
mod node;
mod pod;
mod quantity;
mod resources;
pub mod rules;
mod services;
mod task_pod;
mod terms;
mod topology;
pub mod wire;

use std::{collections::BTreeMap, sync::Arc};

pub use self::{
    cluster::{Cluster, NodeId, Slot},
    fit::{FitCheck, Misfit},
    node::{Health, Node},
    pod::{Owner, OwnerKind, Pod, Tie},
    quantity::Quantity,
    resources::{Resource, Resources},
    services::{ServiceKey, Services},
    task_pod::{Ending, Main, ProbeStop, TaskPod},
    terms::TermHolders,
    topology::{Group, GroupId, GroupPath, Topology},
};

/// The name of an object, cheap to clone.
pub type Name = Arc<str>;
pub type Labels = BTreeMap<String, String>;

/// The UID of an object. Unlike a name, it is never reused.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Uid(Arc<str>);

impl Uid {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for Uid {
    fn from(uid: &str) -> Self {
        Self(uid.into())
    }
}
