//! Tests on the kind cluster of `make up`. Most kill or drain its nodes, so they must run one at a time.

mod chaos;
mod churn;
mod drains;
mod faults;
mod fencing;
mod job_parity;
mod life_cycle;
mod outages;
mod results;
mod scheduling;
mod standbys;
mod tasks;

use evenkeel::api::{Attempt, JobPhase, JobStatus, Outcome};
use evenkeel_e2e::{
    kind::Kind,
    objects::With,
    ticks::{Ticks, overlap},
};
use serde_json::{Value, json};

/// A task named "work" that ticks until the test lets it finish.
fn endless(fields: &str) -> Value {
    json!({"name": "work", "command": Ticks::command(600)}).with(fields)
}

/// Runs one default task on `node`, and returns its primary and standby once the primary is armed.
async fn armed_task(kind: &Kind, node: &str) -> (Attempt, Attempt) {
    kind.run_job(Some(node), &[endless("{}")]);
    let (primary, standby) = kind.until_protected("job").await;
    assert_eq!((primary.node.as_deref(), primary.armed_by), (Some(node), Some(standby.number)));
    (primary, standby)
}

/// Lets the task finish, and checks from its own log that no two attempts overlapped, and that `winner` alone won.
async fn finish_without_overlap(kind: &Kind, winner: u32) -> JobStatus {
    kind.ticks.finish("work");
    let status = kind.until_ended("job", JobPhase::Complete).await;
    let (task, log) = (&status.tasks[0], kind.ticks.read("work"));
    assert_eq!(overlap(&log), 0.0, "{log:?}");
    assert_eq!((task.winner, &task.outputs["by"], task.failures), (Some(winner), &winner.to_string(), 0));
    assert_eq!(task.history.iter().filter(|past| past.outcome == Outcome::Succeeded).count(), 1);
    status
}
