use std::sync::Arc;

use jiff::Timestamp;

use super::{Labels, Main, Name, Resources, TaskPod, Uid, rules::Rules};
use crate::api::Role;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub uid: Uid,
    pub namespace: Name,
    pub name: Name,
    pub labels: Arc<Labels>,
    pub owner: Option<Owner>,
    /// Whether it names Evenkeel as its scheduler. Other pods are only load.
    pub ours: bool,
    pub priority: i32,
    /// Whether it runs to completion, unlike the pod of a service.
    pub is_batch: bool,
    /// What it takes of a node's room.
    pub requests: Resources,
    /// What it weighs in balance: its requests, with kube-scheduler's defaults for missing CPU and memory.
    pub load: Resources,
    pub rules: Arc<Rules>,
    /// Why it cannot simply be recreated on another node.
    pub tie: Option<Tie>,

    pub node: Option<Name>,
    /// The node on which it preempted other pods, and is waiting for their room.
    pub nominated: Option<Name>,
    pub created: Timestamp,
    /// When it was asked to end.
    pub deleted: Option<Timestamp>,
    /// Its phase is Succeeded or Failed, so it takes no room.
    pub finished: bool,
    pub ready: bool,
    /// A scheduling gate keeps every scheduler away.
    pub gated: bool,
    /// Why a scheduler could not place it.
    pub unschedulable: Option<String>,
    /// For a pod that the job controller made.
    pub task: Option<Box<TaskPod>>,
}

impl Pod {
    /// Drops its own copy of what it has in common with another pod, which between replicas is most of its size.
    pub fn share_with(&mut self, other: &Self) {
        fn share<T: PartialEq + Clone>(own: &mut T, other: &T) {
            if own == other {
                own.clone_from(other);
            }
        }
        share(&mut self.namespace, &other.namespace);
        share(&mut self.labels, &other.labels);
        share(&mut self.owner, &other.owner);
        share(&mut self.rules, &other.rules);
    }

    pub fn is_replica(&self) -> bool {
        self.owner.as_ref().is_some_and(|owner| matches!(owner.kind, OwnerKind::ReplicaSet | OwnerKind::StatefulSet))
    }

    pub fn has_labels(&self, wanted: &Labels) -> bool {
        wanted.iter().all(|(key, value)| self.labels.get(key) == Some(value))
    }

    pub fn is_standby(&self) -> bool {
        self.task.as_ref().is_some_and(|task| task.role == Role::Backup)
    }

    /// Whether it is ready, or is a running standby, which its readiness gate keeps from being ready.
    pub fn is_available(&self) -> bool {
        self.ready || (self.is_standby() && self.task.as_ref().is_some_and(|task| task.main == Main::Running))
    }

    /// The part of its load that only holds room: a standby's passive share.
    pub fn passive_load(&self) -> Resources {
        let standby = self.task.as_ref().filter(|_| self.is_standby()).and_then(|task| task.ticket.standby.as_ref());
        standby.map_or_default(|standby| self.load.scaled(1.0 - standby.active_share.clamp(0.0, 1.0)))
    }

    /// Its owner, or itself if it has none.
    pub fn workload(&self) -> &Uid {
        self.owner.as_ref().map_or(&self.uid, |owner| &owner.uid)
    }

    pub fn is_waiting_for_a_node(&self) -> bool {
        self.node.is_none() && self.deleted.is_none() && !self.finished
    }
}

/// A pod's controller.
#[derive(Clone, Debug, PartialEq)]
pub struct Owner {
    pub kind: OwnerKind,
    pub name: Name,
    pub uid: Uid,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OwnerKind {
    /// A ReplicaSet or a ReplicationController.
    ReplicaSet,
    StatefulSet,
    DaemonSet,
    Job,
    FaultTolerantJob,
    /// A static pod's mirror.
    Node,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tie {
    /// By Evenkeel's, the cluster autoscaler's or Karpenter's annotation.
    OptedOut,
    /// An `emptyDir` or `hostPath` volume.
    LocalData,
}
