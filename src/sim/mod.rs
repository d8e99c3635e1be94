//! A seeded discrete-event simulation of jobs and pods on a cluster whose nodes fail.
//!
//! Placement, backup levels, room for standbys, safety and rebalancing come from [`crate::policy`], as in the server.
//! What Kubernetes and the network would do is reduced to the delays in [`Timing`].

mod engine;
mod outages;
mod replicas;
mod strategy;
mod tasks;

use serde::Serialize;

pub use self::{
    engine::simulate,
    outages::{Outage, Outages},
    strategy::{Choice, Strategy, Timing},
};
use crate::{
    api::{FaultTolerantJob, Outcome},
    model::{Cluster, Pod},
    policy::{
        job::{self, Invalid, Pipeline},
        placement::Placer,
        rebalance::Settings,
        safety::SafetyRecord,
    },
};

/// Since the start of the simulation.
pub type Seconds = f64;

/// How long a task without an `expectedDuration` takes.
pub const ASSUMED_DURATION: Seconds = 60.0;

#[derive(Clone, Debug, Default)]
pub struct Scenario {
    pub cluster: Cluster,
    /// Pods that have no node yet.
    pub pending: Vec<Pod>,
    /// All start at once.
    pub jobs: Vec<SimJob>,
    pub outages: Outages,
    pub placer: Placer,
    pub rebalancing: Settings,
    pub safety: SafetyRecord,
}

#[derive(Clone, Debug)]
pub struct SimJob {
    pub job: FaultTolerantJob,
    pub pipeline: Pipeline,
    /// A pod for each task of the spec.
    pods: Vec<Pod>,
}

impl SimJob {
    pub fn new(job: FaultTolerantJob) -> Result<Self, Invalid> {
        let pipeline = Pipeline::compile(&job)?;
        let pods = pipeline.tasks.iter().map(|plan| job::model_pod(&job, plan)).collect::<Result<_, _>>()?;
        Ok(Self { job, pipeline, pods })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// When the last task succeeded. Missing if one never did.
    pub finish_seconds: Option<Seconds>,
    /// The time for which backups ran ahead.
    pub backup_seconds: Seconds,
    /// The time for which standbys held room.
    pub standby_seconds: Seconds,
    pub failovers: u32,
    /// Over time, among the nodes that were up.
    pub mean_balance: f64,
    pub final_balance: f64,
    /// The rebalancer's evictions.
    pub moves: usize,
    /// Pods and tasks that had no node at the end, with the reason.
    pub stranded: Vec<String>,
    pub attempts: Vec<AttemptSpan>,
}

/// One pod's life, as a timeline shows it.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AttemptSpan {
    pub task: String,
    pub number: u32,
    pub node: String,
    /// Missing while it is live.
    pub outcome: Option<Outcome>,
    pub standby: bool,
    pub created: Seconds,
    pub started: Option<Seconds>,
    pub promoted: Option<Seconds>,
    pub ended: Seconds,
}

#[cfg(test)]
mod tests;
