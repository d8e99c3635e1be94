//! The choices that a simulation can vary. Every default is what the server does.

use std::time::Duration;

use evenkeel_shim::protocol::{HEARTBEAT, MARGIN, SILENCE, permit_length};

use super::Seconds;
use crate::{
    api::Placement,
    model::{Cluster, NodeId, Pod},
    policy::{
        job::{Pipeline, TaskPlan},
        placement::Placer,
    },
};

pub trait Strategy {
    /// In place of the job's own.
    fn placement(&self) -> Option<Placement> {
        None
    }

    /// Indexes of the job's tasks, in the order in which ready ones start.
    fn order(&self, pipeline: &Pipeline, placement: Placement) -> Vec<usize> {
        pipeline.order_for(placement)
    }

    fn place(
        &mut self,
        cluster: &Cluster,
        placer: &Placer,
        pod: &Pod,
        fits: &dyn Fn(NodeId) -> bool,
    ) -> Option<NodeId> {
        placer.choose(cluster, pod, cluster.ids(), fits)
    }

    /// The share that a standby works ahead, given the task's backup level. `None` for no standby.
    fn share(&self, plan: &TaskPlan, level: f64) -> Option<f64> {
        plan.traits.cold.is_none().then_some(if plan.spec.idempotent { level } else { 0.0 })
    }

    fn timing(&self) -> Timing {
        Timing::EVENKEEL
    }
}

/// What `kubectl evenkeel simulate` compares.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, strum::Display)]
#[strum(serialize_all = "kebab-case")]
pub enum Choice {
    /// Each job's own placement.
    AsWritten,
    Drft,
    Entropy,
    AntColony,
    /// As written, but with no standbys.
    Cold,
}

impl Strategy for Choice {
    fn placement(&self) -> Option<Placement> {
        match self {
            Self::AsWritten | Self::Cold => None,
            Self::Drft => Some(Placement::Drft),
            Self::Entropy => Some(Placement::Entropy),
            Self::AntColony => Some(Placement::AntColony),
        }
    }

    fn share(&self, plan: &TaskPlan, level: f64) -> Option<f64> {
        Server.share(plan, level).filter(|_| *self != Self::Cold)
    }
}

struct Server;

impl Strategy for Server {}

#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// From creating a pod to its command running.
    pub pod_start: Seconds,
    /// From a node's death until Kubernetes marks it unreachable.
    pub unreachable: Seconds,
    /// From a node's death until Kubernetes deletes its pods.
    pub deletion: Seconds,
    /// Whether shims' reports and permits reveal a death sooner.
    pub shims: bool,
}

impl Timing {
    /// Kubernetes' defaults, and a pod's start as measured on kind.
    pub const EVENKEEL: Self = Self { pod_start: 1.2, unreachable: 50.0, deletion: 350.0, shims: true };

    /// From a node's death until the loss of a primary on it is acted on.
    pub(super) fn detection(&self, idempotent: bool, has_standby: bool, running_time: Seconds) -> Seconds {
        let silence = match (self.shims, idempotent, has_standby) {
            (true, true, _) => SILENCE,
            (true, false, true) => {
                permit_length(Duration::try_from_secs_f64(running_time).unwrap_or_default()) + MARGIN
            }
            _ => return self.deletion,
        };
        // On average the last heartbeat came half a beat before the death.
        (silence - HEARTBEAT / 2).as_secs_f64().min(self.deletion)
    }
}
