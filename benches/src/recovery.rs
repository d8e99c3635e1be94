//! One node dies under every contender at once, two thirds of the way through the same task.

use std::time::Duration;

use evenkeel::{
    policy::job::TaskPlan,
    sim::{Choice, Outage, Scenario, SimJob, Strategy, Timing, simulate},
};
use evenkeel_e2e::{
    kind::{Fault, Kind},
    objects::{With, job_of},
    ticks::{Log, TICKS_PER_SECOND, Ticks, first_tick},
    until, until_within,
};
use serde_json::{Value, json};

use crate::{
    data,
    papers::drft::TUNED_JOB,
    row,
    table::{heading, median_and_worst, quantile},
};

pub const WORK_SECONDS: usize = 30;
pub const KILLED_AFTER_SECONDS: usize = 20;

/// A name, and the fields of the task or of the Job's pod.
pub const TASKS: [(&str, &str); 4] = [
    ("default", "{}"),
    ("idempotent-cold", "{idempotent: true, backup: Cold}"),
    ("idempotent-waiting", "{idempotent: true, backupLevel: 0}"),
    ("idempotent-working", "{idempotent: true, backupLevel: 0.5}"),
];
const JOBS: [(&str, &str); 2] = [
    ("job", "{}"),
    (
        "job-tuned",
        "tolerations: [{key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 0}]",
    ),
];

#[derive(Default)]
struct Results {
    resumed: Vec<f64>,
    finished: Vec<f64>,
    compute: Vec<f64>,
}

/// The Jobs take minutes and hardly vary, so they run in the first round only.
pub async fn run(rounds: usize) {
    let mut results: Vec<_> = JOBS.iter().chain(&TASKS).map(|(name, _)| (*name, Results::default())).collect();
    for round in 0..rounds {
        let mut kind = Kind::enter("recovery").await;
        let node = kind.bystander().await;
        let skipped = if round == 0 { 0 } else { JOBS.len() };
        JOBS[skipped..].iter().for_each(|(name, fields)| kind.apply(&plain_job(&kind, node, name, fields)));
        for (name, fields) in TASKS {
            let task = json!({"name": name, "command": Ticks::command(WORK_SECONDS)}).with(fields);
            kind.apply(&job_of(
                name,
                json!({"podTemplate": {"spec": kind.ticks.pod_spec(Some(node))}, "tasks": [task]}),
            ));
        }
        let ticks = |name| kind.ticks.read(name).first_key_value().map_or(0, |(_, ticks)| ticks.len());
        until("it is time", async || (ticks(TASKS[3].0) >= KILLED_AFTER_SECONDS * TICKS_PER_SECOND).then_some(()))
            .await;
        let killed = kind.inflict(Fault::Kill, node);

        for (name, results) in &mut results[skipped..] {
            let is_done = |log: &Log| log.values().any(|ticks| ticks.len() == WORK_SECONDS * TICKS_PER_SECOND);
            let log = until_within(Duration::from_secs(600), "it is done", async || {
                Some(kind.ticks.read(name)).filter(is_done)
            })
            .await;
            let (first, ticks) = log.first_key_value().unwrap();
            let last = log.values().flatten().copied().fold(0.0, f64::max);
            results.resumed.push(first_tick(&log, *first, killed).unwrap().1 - killed);
            results.finished.push(last - ticks[0]);
            results.compute.push(log.values().map(Vec::len).sum::<usize>() as f64 / TICKS_PER_SECOND as f64);
        }
    }
    heading(
        "Recovery from a dead node",
        &["Contender", "Runs", "Resumes, median", "worst", "Finishes", "Simulated", "Compute"],
    );
    for (name, Results { resumed, finished, compute }) in results {
        let seconds = |values| format!("{:.1} s", quantile(values, 0.5));
        row!(
            name,
            resumed.len(),
            median_and_worst(&resumed),
            seconds(&finished),
            format!("{:.1} s", predict(name)),
            seconds(&compute)
        );
    }
}

/// A Job, for the simulator: no standby, and only Kubernetes to notice the death.
struct Restart(Timing);

impl Strategy for Restart {
    fn share(&self, _: &TaskPlan, _: f64) -> Option<f64> {
        None
    }

    fn timing(&self) -> Timing {
        self.0
    }
}

/// What the simulator says of a contender, from its first tick to its last.
fn predict(name: &str) -> f64 {
    let fields = TASKS.iter().find(|task| task.0 == name).map_or("{}", |task| task.1);
    let task = json!({"name": "a", "expectedDuration": format!("{WORK_SECONDS}s")}).with(fields);
    let job = serde_json::from_value(job_of("job", json!({"tasks": [task]}))).unwrap();
    let mut scenario = Scenario { jobs: vec![SimJob::new(job).unwrap()], ..Scenario::default() };
    let nodes: Vec<_> = (0..4).map(|index| scenario.cluster.put_node(data::node(index, 2, 1.0))).collect();
    let strategy: &mut dyn Strategy = match name {
        "job" => &mut Restart(Timing { deletion: Timing::EVENKEEL.deletion, ..TUNED_JOB }),
        "job-tuned" => &mut Restart(TUNED_JOB),
        _ => &mut Choice::AsWritten,
    };
    let start = strategy.timing().pod_start;
    scenario.outages.planned.push(Outage {
        node: nodes[0],
        at: start + KILLED_AFTER_SECONDS as f64,
        length: f64::INFINITY,
    });
    simulate(&scenario, strategy, &mut |_, _| {}).finish_seconds.unwrap() - start
}

/// Runs the same script as the tasks, which tells its pods apart by the second in which they start.
fn plain_job(kind: &Kind, node: &str, name: &str, fields: &str) -> Value {
    let mut spec = kind.ticks.pod_spec(Some(node)).with("restartPolicy: Never").with(fields);
    let variables =
        format!("EVENKEEL_TASK={name} EVENKEEL_ATTEMPT=`date +%s` EVENKEEL_PROGRESS=/tmp/p EVENKEEL_OUTPUT=/tmp/o");
    spec["containers"][0]["command"] =
        json!(["sh", "-c", format!("{variables}; {}", Ticks::command(WORK_SECONDS)[2].as_str().unwrap())]);
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": {"template": {"spec": spec}}})
}
