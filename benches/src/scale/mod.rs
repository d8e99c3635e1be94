//! Memory and the job controller at size, on the bare control plane. Most parts run at a tenth of their size too.

mod crowd;
mod endurance;
mod large_job;
mod memory;

use evenkeel_e2e::{bare::ControlPlane, objects};

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// 5,000 nodes and 150,000 pods.
    Memory,
    /// 5,000 instances of a task.
    LargeJob,
    /// 1,000 jobs at once.
    Jobs,
    /// 10,000 shims that report.
    Shims,
    /// 7,500 jobs under one leader, over half an hour.
    Endurance,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, value_enum, value_delimiter = ',', default_value = "memory,large-job,jobs,shims,endurance")]
    parts: Vec<Part>,
    #[arg(long, value_delimiter = ',', default_value = "10,100")]
    percent: Vec<usize>,
}

pub async fn run(Arguments { parts, percent }: Arguments) {
    let sizes = |whole: usize| Vec::from_iter(percent.iter().map(|percent| whole * percent / 100));
    for part in parts {
        match part {
            Part::Memory => memory::run(sizes(5000)).await,
            Part::LargeJob => large_job::run(sizes(5000)).await,
            Part::Jobs => crowd::jobs(sizes(1000)).await,
            Part::Shims => crowd::shims(sizes(10_000)).await,
            Part::Endurance => endurance::run(sizes(150).into_iter().max().unwrap_or_default()).await,
        }
    }
}

/// In three zones, and each with room for 500 pods of the benchmarks' sizes.
pub async fn plane_with_nodes(count: usize) -> ControlPlane {
    let plane = ControlPlane::start().await;
    let node = |index: usize| objects::node(&format!("n{index}"), &(index % 3).to_string(), "1024", "4Ti");
    plane.create((0..count).map(node)).await;
    plane
}
