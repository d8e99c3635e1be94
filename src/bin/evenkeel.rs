//! The server.

use std::io::IsTerminal;

use anyhow::Result;
use clap::Parser;
use evenkeel::{
    controller::uninstall::release_pods,
    server::{options::Options, serve},
};
use tracing_subscriber::EnvFilter;

/// Keeps a Kubernetes cluster evenly loaded, and pipelines running through node loss.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// Runs the scheduler extender, the job controller and the rebalancer.
    Serve(Box<Options>),
    /// Prints the FaultTolerantJob CRD.
    Crd,
    /// Takes Evenkeel's finalizer off every task pod. Run it only after removing Evenkeel, as `helm uninstall` does.
    ReleasePods,
}

#[tokio::main]
async fn main() -> Result<()> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| "warn,kube=off,evenkeel=info".into());
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(std::io::stdout().is_terminal()).init();
    match Command::parse() {
        Command::Serve(options) => serve(*options).await,
        Command::ReleasePods => {
            println!("released {} pods", release_pods(&kube::Client::try_default().await?).await?);
            Ok(())
        }
        Command::Crd => {
            print!("{}", serde_saphyr::to_string(&evenkeel::api::crd())?);
            Ok(())
        }
    }
}
