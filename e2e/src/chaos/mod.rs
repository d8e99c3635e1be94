//! A seeded, bounded soak on kind.
//!
//! [`workload`] keeps pipelines and a Deployment running while [`faults`] are done to the cluster. [`history`] records
//! what the API server and the tasks themselves say, and [`checker`] holds that against the guarantees. The last two
//! read plain JSON and text, and use none of Evenkeel's code.

mod checker;
mod faults;
mod history;
mod workload;

use std::time::{Duration, Instant};

use rand::{SeedableRng, rngs::StdRng};

pub use self::{checker::Violation, workload::PLANTED};
use self::{
    faults::{Saboteur, Trouble},
    history::Recorder,
    workload::Feeder,
};
use crate::{kind::Kind, pass};

/// How long the cluster gets to finish its jobs and clean up after the last fault.
const AFTERMATH: Duration = Duration::from_secs(240);

/// Runs pipelines and a Deployment on the cluster of `make up` under faults, and checks the guarantees.
#[derive(Clone, Copy, clap::Parser)]
pub struct Plan {
    /// Decides the faults and the jobs. Timing still varies from run to run.
    #[arg(long, default_value_t = 1)]
    pub seed: u64,
    /// The run goes on until this many faults have been done,
    #[arg(long, default_value_t = 100)]
    pub faults: usize,
    /// and this many tasks have been submitted.
    #[arg(long, default_value_t = 500)]
    pub tasks: usize,
    /// First cuts off a task that runs without fencing, which the checker must catch.
    #[arg(long)]
    pub plant: bool,
}

pub struct Findings {
    pub violations: Vec<Violation>,
    pub faults: usize,
    pub tasks: usize,
    pub failovers: u64,
    /// The longest that a thawed attempt ran on beside its successor, in seconds.
    pub thaw_overlap: f64,
    /// The leader's resident MiB after each fault.
    pub memory: Vec<f64>,
}

pub async fn run(plan: Plan) -> Findings {
    let mut kind = Kind::enter("chaos").await;
    let recorder = Recorder::start(&kind);
    let mut saboteur = Saboteur::new(StdRng::seed_from_u64(plan.seed));
    workload::deploy(&kind).await;
    if plan.plant {
        let node = workload::plant(&kind).await;
        saboteur.strike(&mut kind, Trouble::Partition, &node, workload::spring_plant).await;
    }

    let feeder = Feeder::start(&kind, StdRng::seed_from_u64(!plan.seed));
    let mut memory = Vec::new();
    pass(5).await;
    while memory.len() < plan.faults || feeder.submitted() < plan.tasks {
        saboteur.strike_next(&mut kind).await;
        memory.push(kind.leader_mebibytes().await);
    }
    drop(feeder);

    kind.until_whole().await;
    let began = Instant::now();
    while !history::leftovers(&kind).await.is_empty() && began.elapsed() < AFTERMATH {
        pass(1).await;
    }
    let record = recorder.finish(&kind.ticks, saboteur.blows, history::leftovers(&kind).await);
    Findings {
        violations: checker::check(&record),
        faults: record.blows.len(),
        tasks: record.tasks.len(),
        failovers: record.tasks.values().filter_map(|task| task.last()["losses"].as_u64()).sum(),
        thaw_overlap: checker::thaw_overlap(&record),
        memory,
    }
}
