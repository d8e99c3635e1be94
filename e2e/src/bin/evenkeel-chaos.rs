//! `make chaos`.

use std::process::ExitCode;

use clap::Parser;
use evenkeel_e2e::chaos::{self, Findings, Plan, Violation};

#[tokio::main]
async fn main() -> ExitCode {
    let Findings { violations, faults, tasks, failovers, thaw_overlap, memory } = chaos::run(Plan::parse()).await;
    println!("{faults} faults, {tasks} tasks, {failovers} failovers, {} violations", violations.len());
    println!("The longest overlap after a thaw: {thaw_overlap:.1} s");
    let peaks = memory.chunks(memory.len().div_ceil(4).max(1)).map(|part| part.iter().copied().fold(0.0, f64::max));
    println!("The leader's most resident MiB in each quarter of the run: {:.1?}", peaks.collect::<Vec<_>>());
    for Violation { rule, subject, detail } in &violations {
        println!("violated, {rule}: {subject}: {detail}");
    }
    if violations.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
