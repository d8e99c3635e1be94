//! Tests against a real API server and kube-scheduler, each on a control plane of its own.

mod api_errors;
mod autoscalers;
mod bad_input;
mod chart;
mod churn;
mod dice;
mod fit;
mod gitops;
mod outages;
mod pipelines;
mod placement;
mod plugin;
mod preferences;
mod racing;
mod refusals;
mod reports;
mod standbys;

use evenkeel::model::Pod;
use evenkeel_e2e::{bare::ControlPlane, objects::node};

/// Nodes n0, n1 and so on, in zones a and b by turns, each with 4 cores and 4 GiB.
async fn plane_with_nodes(count: usize) -> ControlPlane {
    let plane = ControlPlane::start().await;
    plane.create((0..count).map(|index| node(&format!("n{index}"), ["a", "b"][index % 2], "4", "4Gi"))).await;
    plane
}

/// The task and attempt number of a task pod.
fn attempt_of(pod: &Pod) -> (&str, u32) {
    pod.task.as_ref().map_or(("", 0), |task| (&task.task, task.ticket.number))
}
