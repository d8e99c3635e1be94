//! Many jobs at once, and many shims.

use std::time::{Duration, Instant};

use evenkeel::{api::Attempt, model::Pod};
use evenkeel_e2e::{
    bare::{
        ControlPlane, Server,
        kubelet::{Kubelets, Script},
        shims::Shims,
    },
    objects::{job, job_of},
    pass, until_within,
};
use futures::future::join_all;
use serde_json::json;

use super::plane_with_nodes;
use crate::{
    row,
    table::{heading, median_and_worst},
};

const PATIENCE: Duration = Duration::from_secs(900);
/// Failovers measured while idle, and as many under load.
const PROBES: usize = 5;
const TASKS_PER_JOB: usize = 50;

pub async fn jobs(sizes: Vec<usize>) {
    let columns = [
        "Jobs",
        "All finish in",
        "Server's CPU",
        "Peak MiB",
        "Idle failover, median",
        "worst",
        "Busy, median",
        "worst",
    ];
    heading("Many jobs", &columns);
    for size in sizes {
        let plane = plane_with_nodes(100).await;
        let (server, _scheduler) = plane.evenkeel(&[]).await;
        let script = |pod: &Pod| if pod.name.starts_with("probe") { Script::Run } else { Script::succeed() };
        let _kubelets = Kubelets::start(&plane.client, script);
        let shims = Shims::start(&plane, &server, "evenkeel.dev/task=probe");
        let mut probes = Vec::new();
        for name in (0..2 * PROBES).map(|index| format!("probe{index}")) {
            plane.create([job(&name, "tasks: [{name: probe, idempotent: true}]")]).await;
            probes.push(plane.until_protected(&name).await);
        }
        pass(3).await;
        let idle = failovers(&shims, &probes[..PROBES], Duration::from_millis(1200)).await;

        let (began, cpu_before) = (Instant::now(), server.process().cpu_time());
        let flood = async {
            let small = |index| job(&format!("job{index}"), "tasks: [{name: a}, {name: b, dependsOn: [a]}]");
            plane.create((0..size).map(small)).await;
            until_count(&server, "evenkeel_job_events_total{reason=\"Completed\"", size).await;
            began.elapsed()
        };
        let (took, busy) =
            tokio::join!(flood, failovers(&shims, &probes[PROBES..], Duration::from_millis(4) * size as u32));
        row!(
            size,
            format!("{took:.1?}"),
            format!("{:.1?}", server.process().cpu_time() - cpu_before),
            format!("{:.0}", server.process().peak_mebibytes()),
            median_and_worst(&idle),
            median_and_worst(&busy)
        );
    }
}

/// Silences one primary after another, and returns the seconds until each one's standby is told to run.
async fn failovers(shims: &Shims, probes: &[(Attempt, Attempt)], pause: Duration) -> Vec<f64> {
    let fail_over = async |(turn, (primary, standby)): (u32, &(Attempt, Attempt))| {
        tokio::time::sleep(pause * turn).await;
        let began = Instant::now();
        shims.silence(&primary.pod);
        assert!(shims.until_running(&standby.pod).await, "{} was removed", standby.pod);
        began.elapsed().as_secs_f64()
    };
    join_all((1..).zip(probes).map(fail_over)).await
}

pub async fn shims(sizes: Vec<usize>) {
    heading("Reporting shims", &["Shims", "Reports/s", "Server's cores", "Peak MiB", "Failovers"]);
    for size in sizes {
        let plane = plane_with_nodes(100).await;
        let (server, _scheduler) = plane.evenkeel(&[]).await;
        let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
        start_tasks(&plane, &server, size / 2).await;
        let _shims = Shims::start(&plane, &server, "");

        let sample = async || {
            let read = || {
                (
                    Instant::now(),
                    server.process().cpu_time(),
                    server.metric("evenkeel_reports_total{result=\"accepted\""),
                )
            };
            let before = read();
            pass(10).await;
            let after = read();
            let seconds = (after.0 - before.0).as_secs_f64();
            ((after.2 - before.2) / seconds, (after.1 - before.1).as_secs_f64() / seconds)
        };
        until_within(PATIENCE, "every shim reports", async || (sample().await.0 > 0.97 * size as f64).then_some(()))
            .await;
        pass(10).await;
        let (rate, cores) = sample().await;
        row!(
            size,
            format!("{rate:.0}"),
            format!("{cores:.2}"),
            format!("{:.0}", server.process().peak_mebibytes()),
            server.metric("evenkeel_job_events_total{reason=\"Failover\"") as usize
        );
    }
}

/// Each with a primary and a standby.
async fn start_tasks(plane: &ControlPlane, server: &Server, count: usize) {
    let spec = json!({"tasks": [{"name": "work", "items": Vec::from_iter(0..TASKS_PER_JOB)}]});
    plane.create((0..count / TASKS_PER_JOB).map(|index| job_of(&format!("job{index}"), spec.clone()))).await;
    until_count(server, "evenkeel_binds_total", 2 * count).await;
}

async fn until_count(server: &Server, metric: &str, count: usize) {
    let what = format!("{metric} is {count}");
    until_within(PATIENCE, &what, async || (server.metric(metric) >= count as f64).then_some(())).await;
}
