//! `kubectl evenkeel`. One module for each verb; each builds a plain answer, which [`output`] prints in any format.

mod connection;
mod control;
mod draw;
mod explain;
mod files;
mod lint;
mod logs;
mod output;
mod plan;
mod simulate;
mod snapshot;
mod status;
mod timeline;
mod top;

use std::{io, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser};

use self::{
    connection::Connection,
    output::{Format, Verdict, plain},
};

/// Shows what Evenkeel does and why, and what it would do if nodes failed.
///
/// Exit codes: 0 for success, 1 for an error, 2 for wrong usage, and 3 when the answer is bad: a job has failed, a
/// file has problems, or something no longer fits.
#[derive(Parser)]
#[command(name = "kubectl-evenkeel", bin_name = "kubectl evenkeel", version)]
struct Arguments {
    #[command(subcommand)]
    verb: Verb,
    #[command(flatten)]
    connection: Connection,
    /// Prints data in place of text.
    #[arg(short, long, global = true, value_enum)]
    output: Option<Format>,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Shows regions, zones and nodes with their load, safety and balance.
    Top(top::Arguments),
    /// Shows a job's tasks, where each copy runs, and why anything waits.
    Status(status::Arguments),
    /// Draws a job's attempts and failovers over time.
    Timeline(timeline::Arguments),
    /// Prints the log of the attempt that counts, and follows it across failovers.
    Logs(logs::Arguments),
    /// Says why a pod went to its node, and how the nodes compare for it now.
    Explain(explain::Arguments),
    /// Shows what the rebalancer would move, and why not the rest.
    Plan(plan::Arguments),
    /// Checks jobs without a cluster.
    Lint(lint::Arguments),
    /// Runs a failed job's failed and skipped tasks again, and keeps what succeeded.
    Retry(control::Arguments),
    /// Stops a job's running tasks, and starts no more.
    Suspend(control::Arguments),
    /// Lets a suspended job go on.
    Resume(control::Arguments),
    /// Predicts how jobs and pods fare when nodes fail.
    Simulate(simulate::Arguments),
    /// Prints a script that completes the command `kubectl-evenkeel`.
    Completion { shell: clap_complete::Shell },
}

pub async fn main() -> ExitCode {
    match run(Arguments::parse()).await {
        Ok(Verdict::Good) => ExitCode::SUCCESS,
        Ok(Verdict::Bad) => ExitCode::from(3),
        Err(error) if error.downcast_ref::<io::Error>().is_some_and(|e| e.kind() == io::ErrorKind::BrokenPipe) => {
            ExitCode::SUCCESS
        }
        Err(error) => {
            // kube's errors repeat their sources in their own text.
            let own = error.chain().take_while(|cause| !cause.is::<kube::Error>()).map(ToString::to_string);
            let api = error.chain().find_map(|cause| cause.downcast_ref()).map(crate::cluster::describe);
            eprintln!("error: {}", plain(&own.chain(api).collect::<Vec<_>>().join(": ")));
            ExitCode::FAILURE
        }
    }
}

async fn run(Arguments { verb, connection, output }: Arguments) -> Result<Verdict> {
    match verb {
        Verb::Top(arguments) => top::run(arguments, &connection, output).await,
        Verb::Status(arguments) => status::run(arguments, &connection, output).await,
        Verb::Timeline(arguments) => timeline::run(arguments, &connection, output).await,
        Verb::Logs(arguments) => logs::run(arguments, &connection).await,
        Verb::Explain(arguments) => explain::run(arguments, &connection, output).await,
        Verb::Plan(arguments) => plan::run(arguments, &connection, output).await,
        Verb::Lint(arguments) => lint::run(&arguments, output),
        Verb::Retry(arguments) => control::retry(arguments, &connection, output).await,
        Verb::Suspend(arguments) => control::suspend(arguments, true, &connection, output).await,
        Verb::Resume(arguments) => control::suspend(arguments, false, &connection, output).await,
        Verb::Simulate(arguments) => simulate::run(arguments, &connection, output).await,
        Verb::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "kubectl-evenkeel", &mut script);
            io::Write::write_all(&mut io::stdout(), &script)?;
            Ok(Verdict::Good)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_verbs_flags_clash_with_the_common_ones() {
        Arguments::command().debug_assert();
    }
}
