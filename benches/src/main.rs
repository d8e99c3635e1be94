//! Evenkeel's benchmarks. Each prints Markdown tables; docs/benchmarks.md has the methods and the current figures.

mod binding;
mod churn;
mod data;
mod latency;
mod papers;
mod plot;
mod recovery;
mod scale;
mod speed;
mod stability;
mod table;

use std::path::PathBuf;

use clap::Parser;

#[derive(clap::Args)]
struct Data {
    /// The folder that holds openb/ and workflows/.
    #[arg(long, env = "DATA")]
    data: PathBuf,
}

#[derive(Parser)]
enum Benchmark {
    /// On kind: kills a node under Jobs and tasks.
    Recovery {
        #[arg(long, default_value_t = 5)]
        rounds: usize,
    },
    /// On kind: failover after a drain and with the leader dead, the gap between steps, and the shim's size.
    Latency {
        /// With 0, the failovers are left out.
        #[arg(long, default_value_t = 5)]
        rounds: usize,
    },
    /// On kind: a node leaves a busy cluster and returns.
    Churn,
    /// On kind: the same, under a stream of short Jobs and pipelines.
    Stability {
        #[arg(long, default_value_t = 10)]
        minutes: u64,
    },
    /// The planner and the plugin on large inputs.
    Speed,
    /// The source papers' claims, in simulation.
    Papers {
        #[command(flatten)]
        data: Data,
        #[arg(long, default_value = "docs/images")]
        plots: PathBuf,
        #[arg(long, default_value_t = 30)]
        seeds: u64,
    },
    /// On the bare control plane: the balance that the openb trace ends in.
    Trace(Data),
    /// On the bare control plane: pods bound per second.
    Binding {
        #[command(flatten)]
        data: Data,
        #[command(flatten)]
        arguments: binding::Arguments,
    },
    /// On the bare control plane: memory, a large job, many jobs and many shims.
    Scale(scale::Arguments),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match Benchmark::parse() {
        Benchmark::Recovery { rounds } => recovery::run(rounds).await,
        Benchmark::Latency { rounds } => latency::run(rounds).await,
        Benchmark::Churn => churn::run().await,
        Benchmark::Stability { minutes } => stability::run(minutes).await,
        Benchmark::Speed => speed::run().await?,
        Benchmark::Papers { data, plots, seeds } => papers::run(&data.data, &plots, seeds)?,
        Benchmark::Trace(data) => binding::trace(&data.data).await?,
        Benchmark::Binding { data, arguments } => binding::run(arguments, &data.data).await?,
        Benchmark::Scale(arguments) => scale::run(arguments).await,
    }
    Ok(())
}
