//! Fencing under load, and under partitions that cut only one direction.

use std::fs;

use evenkeel::api::{JobStatus, Role, TaskStatus};
use evenkeel_e2e::{
    get_race_round_count,
    kind::{Fault, Kind},
    objects::*,
    pass,
    process::output,
    root,
    ticks::{Ticks, overlap},
};
use serde_json::json;

use crate::{armed_task, finish_without_overlap};

const THROTTLED: &str = "resources: {requests: {cpu: 10m}, limits: {cpu: 100m}}";

fn is_armed(task: &TaskStatus) -> bool {
    task.attempt(Role::Primary).is_some_and(|primary| primary.armed_by.is_some())
}

async fn wait_until_armed(kind: &Kind) -> JobStatus {
    kind.until_status("job", "every primary is armed", |status| status.tasks.iter().all(is_armed)).await
}

#[tokio::test]
async fn throttled_and_forking_primaries_stop_before_their_standbys_start() {
    let mut kind = Kind::enter("load").await;
    let fork_chain =
        "read now _ </proc/uptime; echo $now >>/ticks/$EVENKEEL_TASK.$EVENKEEL_ATTEMPT; sh /ticks/chain.sh &";
    fs::write(root().join("target/ticks").join(&kind.namespace).join("chain.sh"), fork_chain).unwrap();
    for round in 0..get_race_round_count() {
        let node = kind.bystander().await;
        let throttled = json!({"name": format!("throttled{round}"), "command": Ticks::busy_command(600, 64)});
        let forking =
            json!({"name": format!("forking{round}"), "command": ["sh", "-c", "sh /ticks/chain.sh; sleep 600"]});
        let forking = forking.with("resources: {requests: {cpu: 10m}, limits: {cpu: 400m}}");
        kind.run_job(Some(node), &[throttled.with(THROTTLED), forking]);
        let tasks = wait_until_armed(&kind).await.tasks;
        assert!(tasks.iter().all(|task| task.live[0].node.as_deref() == Some(node)), "{tasks:?}");

        kind.inflict(Fault::Partition, node);
        for task in &tasks {
            kind.ticks.until_tick(&task.name, task.live[0].number, 0.0).await;
        }
        pass(2).await;
        for task in &tasks {
            assert_eq!(overlap(&kind.ticks.read(&task.name)), 0.0, "{}", task.name);
        }
        kind.heal();
        kind.kubectl("delete ftj job");
        kind.kubectl("delete pods --all --now");
        kind.until_whole().await;
    }
}

#[tokio::test]
async fn throttled_or_starved_tasks_keep_their_primaries_and_standbys() {
    let kind = Kind::enter("slow").await;
    let node = kind.bystander().await;
    let throttled = json!({"name": "throttled", "command": Ticks::busy_command(600, 64)}).with(THROTTLED);
    let busy = json!({"name": "busy", "command": Ticks::busy_command(600, 4)});
    let idempotent = busy.clone().with("{name: idempotent, idempotent: true}");
    let cold = idempotent.clone().with("{name: cold, backup: Cold}");
    kind.run_job(Some(node), &[throttled, busy, idempotent, cold]);
    let are_running = |status: &JobStatus| {
        status.tasks[..2].iter().all(is_armed) && status.tasks.iter().flat_map(|task| &task.live).all(|live| live.heard)
    };
    kind.until_status("job", "every shim reports", are_running).await;

    let mut competitor = ballast("competitor", node, "1500m", "0");
    let script = "for process in $(seq 32); do while :; do :; done & done; sleep 45";
    competitor["spec"]["containers"][0]["command"] = json!(["sh", "-c", script]);
    kind.create([competitor.with("spec: {restartPolicy: Never}")]).await;
    kind.kubectl("wait pod competitor --for jsonpath={.status.phase}=Succeeded --timeout 3m");
    for task in kind.status("job").await.unwrap().tasks {
        assert!(task.history.is_empty() && task.losses == 0, "{task:?}");
    }
}

#[tokio::test]
async fn inbound_packet_loss_fails_over_before_kubernetes_marks_the_node() {
    let mut kind = Kind::enter("inbound").await;
    let node = kind.bystander().await;
    let (primary, standby) = armed_task(&kind, node).await;
    let cut_at = kind.inflict(Fault::InboundPartition, node);
    let (_, resumed_at) = kind.ticks.until_tick("work", primary.number, 0.0).await;
    println!("the standby started {:.1} s after the fault", resumed_at - cut_at);
    assert!(!kind.kubectl(&format!("get node {node} --no-headers")).contains("NotReady"));
    finish_without_overlap(&kind, standby.number).await;
}

#[tokio::test]
async fn partition_fault_cuts_both_ip_families() {
    let mut kind = Kind::enter("families").await;
    let node = kind.bystander().await;
    let addresses = output(&mut Kind::on_node("evenkeel-control-plane", "hostname -I"), "").unwrap();
    let can_connect = |address: &str| {
        let script = format!("timeout 2 bash -c 'echo >/dev/tcp/{address}/6443'");
        output(&mut Kind::on_node(node, &script), "").is_ok()
    };
    let reachable: Vec<_> = addresses.split_whitespace().filter(|address| can_connect(address)).collect();
    assert!(!reachable.is_empty(), "{addresses}");
    kind.inflict(Fault::Partition, node);
    for address in reachable {
        assert!(!can_connect(address), "{address} is still reachable");
    }
}
