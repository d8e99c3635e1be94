use evenkeel::api::{JobPhase, Role};
use evenkeel_e2e::{
    kind::{Fault, Kind, WORKERS},
    objects::{IMAGE, With, job_of},
    pass,
    ticks::{Ticks, uptime},
    until,
};
use serde_json::{Value, json};

use crate::{armed_task, endless, finish_without_overlap};

/// A pause for want of a permit lasts until someone acts, which is far longer than a busy machine's hiccup.
#[track_caller]
fn assert_never_paused(kind: &Kind) {
    let ticks = kind.ticks.read("work").remove(&1).unwrap();
    let longest = ticks.iter().zip(ticks[1..].iter().chain([&uptime()])).map(|(a, b)| b - a).fold(0.0, f64::max);
    assert!(longest < 2.0, "it stood still for {longest} s");
}

const LARGE_OUTPUT_BYTES: usize = 1900;

/// Applies the job "wide". Its task ends with the task "brief", and outputs more than the kubelet keeps of the
/// termination message in a pod of seven containers.
fn apply_job_with_many_containers(kind: &Kind) {
    let script = format!(
        "until [ -e /ticks/brief-finish ]; do sleep .5; done; printf 'value=%0{LARGE_OUTPUT_BYTES}d' 0 >$EVENKEEL_OUTPUT"
    );
    let containers: Vec<Value> =
        (0..5).map(|index| json!({"name": format!("c{index}"), "image": IMAGE, "command": ["true"]})).collect();
    let task =
        json!({"name": "wide", "command": ["sh", "-c", script], "podTemplate": {"spec": {"containers": containers}}});
    kind.apply(&job_of("wide", json!({"podTemplate": {"spec": kind.ticks.pod_spec(None)}, "tasks": [task]})));
}

/// One task runs through the outage, and one finishes during it.
async fn ride_out(mut kind: Kind, begin: impl Fn(&mut Kind), end: impl Fn(&mut Kind)) {
    kind.run_job(
        None,
        &[endless("{}"), endless("name: brief"), endless("{name: cold, idempotent: true, backup: Cold}")],
    );
    let is_ready = |task: &evenkeel::api::TaskStatus| {
        task.live.iter().any(|a| a.armed_by.is_some() || (task.name == "cold" && a.started.is_some()))
    };
    kind.until_status("job", "all tasks run", |status| status.tasks.iter().all(is_ready)).await;

    apply_job_with_many_containers(&kind);
    kind.until_task("wide", "it runs", |task| task.live.iter().any(|live| live.heard && live.started.is_some())).await;

    begin(&mut kind);
    pass(20).await;
    ["brief", "cold"].into_iter().for_each(|task| kind.ticks.finish(task));
    pass(40).await;
    end(&mut kind);
    kind.until_status("job", "the results are in", |status| status.succeeded == "2/3").await;
    assert_never_paused(&kind);
    let status = finish_without_overlap(&kind, 1).await;
    assert!(status.failovers == 0 && status.tasks.iter().all(|task| task.winner == Some(1)));
    let wide = kind.until_ended("wide", JobPhase::Complete).await.tasks.remove(0);
    assert_eq!((wide.attempts, wide.outputs["value"].len()), (1, LARGE_OUTPUT_BYTES));
}

#[tokio::test]
async fn a_minute_without_the_operator_pauses_and_repeats_nothing() {
    ride_out(Kind::enter("no-operator").await, Kind::stop_operator, Kind::heal).await;
}

#[tokio::test]
async fn a_minute_without_the_api_server_pauses_and_repeats_nothing() {
    ride_out(Kind::enter("no-api").await, Kind::stop_api_server, Kind::heal).await;
}

#[tokio::test]
async fn losing_only_the_standbys_node_pauses_nothing() {
    let mut kind = Kind::enter("standby").await;
    let (_, standby) = armed_task(&kind, &kind.leader_node().await).await;
    kind.inflict(Fault::Kill, standby.node.as_ref().unwrap());
    let rearmed =
        |task: &evenkeel::api::TaskStatus| task.attempt(Role::Primary).unwrap().armed_by > Some(standby.number);
    kind.until_task("job", "a new standby has armed the primary", rearmed).await;
    pass(4).await;
    assert_never_paused(&kind);
    let paused = format!("get ftj job --output jsonpath={}", "{..paused}");
    assert_eq!(kind.kubectl(&paused), "");
    assert_eq!(finish_without_overlap(&kind, 1).await.failovers, 0);
}

#[tokio::test]
async fn with_reports_blocked_jobs_finish_and_fail_over_as_kubernetes_finds_out() {
    let mut kind = Kind::enter("blocked").await;
    WORKERS.iter().for_each(|node| _ = kind.inflict(Fault::BlockReports, node));
    let node = kind.bystander().await;
    let quick = json!({"name": "quick", "command": Ticks::command(1)});
    let child = json!({"name": "child", "inputs": [{"name": "BY", "task": "quick", "output": "by"}]});
    kind.run_job(Some(node), &[endless("{}"), endless("name: safe").with("idempotent: true"), quick, child]);
    let status = kind.until_status("job", "the short tasks have finished", |status| status.succeeded == "2/4").await;
    assert!(status.tasks.iter().flat_map(|task| &task.live).all(|attempt| !attempt.heard));

    kind.ticks.finish("brief");
    apply_job_with_many_containers(&kind);
    let wide = kind.until_ended("wide", JobPhase::Failed).await.tasks.remove(0);
    assert!(wide.attempts == 1 && wide.message.as_ref().unwrap().contains("truncated its outputs"), "{wide:?}");

    let killed = kind.inflict(Fault::Kill, node);
    kind.ticks.until_tick("safe", 1, killed).await;
    assert!(kind.kubectl(&format!("get node {node} --no-headers")).contains("NotReady"));
    pass(3).await;
    assert_eq!(kind.ticks.read("work").len(), 1, "nothing shows that the default task has stopped");

    // The node returns, and its kubelet says that the container has ended.
    kind.heal();
    let (successor, _) = kind.ticks.until_tick("work", 1, killed).await;
    kind.ticks.finish("safe");
    until("the task has one primary", async || kind.status("job").await.filter(|status| status.succeeded == "3/4"))
        .await;
    assert_eq!(finish_without_overlap(&kind, successor).await.phase, JobPhase::Complete);
}
