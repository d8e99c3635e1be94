//! The shorter waits, each read from the tasks' own clocks.

use evenkeel::api::JobPhase;
use evenkeel_e2e::{
    kind::{Fault, Kind},
    objects::{With, job_of},
    pass,
    process::mebibytes,
    root,
    ticks::Ticks,
    until,
};
use serde_json::json;

use crate::{
    row,
    table::{heading, median_and_worst},
};

const CHAIN: usize = 16;
/// Ticks at its start and its end.
const STEP: &str = "tick() { read now _ </proc/uptime; echo $now >>/ticks/$EVENKEEL_TASK.1; }; tick; sleep 1; tick";

pub async fn run(rounds: usize) {
    heading("Other waits", &["Wait", "Runs", "Median", "Worst"]);
    chains().await;
    if rounds == 0 {
        return shim().await;
    }
    let (mut drains, mut with_leader) = (Vec::new(), [Vec::new(), Vec::new()]);
    for _ in 0..rounds {
        drains.push(drain().await);
    }
    row!("Drain: from the primary's end to its successor's start", rounds, median_and_worst(&drains));
    for _ in 0..rounds {
        with_leader.iter_mut().zip(kill_with_leader().await).for_each(|(all, seconds)| all.push(seconds));
    }
    row!("The leader's node dies under a default task", rounds, median_and_worst(&with_leader[0]));
    row!("The leader's node dies under a cold idempotent task", rounds, median_and_worst(&with_leader[1]));
    shim().await;
}

async fn chains() {
    let kind = Kind::enter("chain").await;
    let gaps = |prefix: &str| {
        let ticks = |step| kind.ticks.read(&format!("{prefix}{step}")).remove(&1).unwrap();
        median_and_worst(&(1..CHAIN).map(|step| ticks(step)[0] - ticks(step - 1)[1]).collect::<Vec<_>>())
    };
    let task = |step: usize| {
        let parents = Vec::from_iter(step.checked_sub(1).map(|parent| format!("task{parent}")));
        json!({"name": format!("task{step}"), "dependsOn": parents, "command": ["sh", "-c", STEP]})
    };
    kind.run_job(None, &(0..CHAIN).map(task).collect::<Vec<_>>());
    kind.until_ended("job", JobPhase::Complete).await;
    row!("From a parent's exit to its child's start", CHAIN - 1, gaps("task"));

    for name in (0..CHAIN).map(|step| format!("pod{step}")) {
        let mut spec = kind.ticks.pod_spec(None).with("restartPolicy: Never");
        spec["containers"][0]["command"] = json!(["sh", "-c", format!("EVENKEEL_TASK={name}; {STEP}")]);
        kind.create([json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})]).await;
        kind.kubectl(&format!("wait pod {name} --for jsonpath={{.status.phase}}=Succeeded --timeout 1m"));
    }
    row!("The same for bare pods, each created when the last has succeeded", CHAIN - 1, gaps("pod"));
}

async fn drain() -> f64 {
    let mut kind = Kind::enter("drain").await;
    let node = kind.bystander().await;
    kind.run_job(Some(node), &[json!({"name": "work", "command": Ticks::command(600)})]);
    kind.until_protected("job").await;
    pass(3).await;
    kind.drain(node);
    let (_, resumed) = kind.ticks.until_tick("work", 1, 0.0).await;
    resumed - kind.ticks.read("work")[&1].last().unwrap()
}

async fn kill_with_leader() -> [f64; 2] {
    let mut kind = Kind::enter("leader").await;
    let node = kind.leader_node().await;
    let task = |name: &str| json!({"name": name, "command": Ticks::command(600)});
    kind.run_job(Some(&node), &[task("work"), task("cold").with("{idempotent: true, backup: Cold}")]);
    kind.until_protected("job").await;
    pass(3).await;
    let killed = kind.inflict(Fault::Kill, &node);
    [
        kind.ticks.until_tick("work", 1, killed).await.1 - killed,
        kind.ticks.until_tick("cold", 1, killed).await.1 - killed,
    ]
}

async fn shim() {
    let kind = Kind::enter("shim").await;
    kind.apply(&job_of("job", json!({"tasks": [{"name": "a", "command": ["sleep", "600"]}]})));
    let (primary, _) = kind.until_protected("job").await;
    pass(10).await;
    let read = format!("exec {} --container main -- cat /proc/1/status", primary.pod);
    let status = until("the shim can be seen", async || kind.try_kubectl(&read, "").ok()).await;
    let bytes = std::fs::metadata(root().join("target/dist/evenkeel-shim")).unwrap().len();
    heading("The shim", &["On disk", "Resident, at its peak"]);
    row!(format!("{:.2} MiB", bytes as f64 / 1048576.0), format!("{:.2} MiB", mebibytes(&status, "VmHWM:")));
}
