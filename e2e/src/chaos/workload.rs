//! What runs during a soak.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use evenkeel::api::{FaultTolerantJob, JobPhase};
use rand::{RngExt, rngs::StdRng};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{
    kind::Kind,
    objects::{With, deployment, job_of, pod},
    pass,
    ticks::Ticks,
    until,
};

pub const REPLICAS: usize = 6;
pub const LEAST_READY: usize = REPLICAS - 1;
/// The name of the job, and of its task, that the checker is told is fenced although it is not.
pub const PLANTED: &str = "planted";
const OPEN_JOBS: usize = 3;
/// The share of tasks that run many busy processes under a CPU limit.
const THROTTLED_SHARE: f64 = 0.2;

pub async fn deploy(kind: &Kind) {
    kind.apply(&deployment("web", REPLICAS, &pod("", "250m", "0")));
    kind.kubectl(&format!("create poddisruptionbudget web --selector app=web --min-available {LEAST_READY}"));
    until("the replicas are ready", async || (kind.ready("app=web").await == REPLICAS).then_some(())).await;
}

/// Starts a task with its fencing off, and returns its node.
pub async fn plant(kind: &Kind) -> String {
    kind.apply(&job(
        PLANTED,
        &kind.ticks,
        &[task(PLANTED, &Ticks::command(600)).with("{idempotent: true, backupLevel: 0}")],
    ));
    kind.until_protected(PLANTED).await.0.node.expect("it runs")
}

/// Lets the planted task run on until its backup has run beside it for a second, and has won.
pub async fn spring_plant(kind: &Kind) {
    kind.ticks.until_tick(PLANTED, 1, 0.0).await;
    pass(1).await;
    kind.ticks.finish(PLANTED);
    kind.until_ended(PLANTED, JobPhase::Complete).await;
}

/// Besides the ticks of its `work` it logs the input that it saw, and when its work was done. It exits with 0 on SIGTERM,
/// which must not count as a success.
fn task(name: &str, work: &Value) -> Value {
    let script = format!(
        r#"trap 'exit 0' TERM
        echo "$FROM" >"/ticks/$EVENKEEL_TASK-saw.$EVENKEEL_ATTEMPT"
        {}
        read now _ </proc/uptime; echo $now >"$log-done.$EVENKEEL_ATTEMPT""#,
        work[2].as_str().expect("it is a script")
    );
    json!({"name": name, "command": ["sh", "-c", script], "retries": 0})
}

fn job(name: &str, ticks: &Ticks, tasks: &[Value]) -> Value {
    let template = json!({"spec": ticks.pod_spec(None)});
    job_of(name, json!({"podTemplate": template, "tasks": tasks}))
}

/// Two chains of two tasks. A task is fenced, idempotent with a backup that works ahead, or without a standby.
fn pipeline(name: &str, random: &mut StdRng) -> Vec<Value> {
    let kinds = ["{}", "{}", "{}", "idempotent: true", "{idempotent: true, backupLevel: 0.5}", "backup: Cold"];
    let step = |index: usize| {
        let name_with_index = format!("{name}-{index}");
        let seconds = random.random_range(3..=8);
        let task = if random.random_bool(THROTTLED_SHARE) {
            let limits = "resources: {requests: {cpu: 10m}, limits: {cpu: 100m}}";
            // Its busy loops slow its own work several times over.
            task(&name_with_index, &Ticks::busy_command(1, 16)).with(limits)
        } else {
            task(&name_with_index, &Ticks::command(seconds))
        };
        let task = task.with(kinds[random.random_range(..kinds.len())]);
        match index.checked_sub(2) {
            Some(parent) => task.with(&format!("inputs: [{{name: FROM, task: {name}-{parent}, output: by}}]")),
            None => task,
        }
    };
    (0..4).map(step).collect()
}

/// Submits a job whenever too few are open, until it is dropped.
pub struct Feeder {
    submitted: Arc<AtomicUsize>,
    _task: JoinSet<()>,
}

impl Feeder {
    pub fn start(kind: &Kind, mut random: StdRng) -> Self {
        let (jobs, ticks) = (kind.api::<FaultTolerantJob>(), kind.ticks.clone());
        let (submitted, mut task) = (Arc::new(AtomicUsize::new(0)), JoinSet::new());
        let count = submitted.clone();
        task.spawn(async move {
            for name in (0..).map(|index| format!("job{index}")) {
                let is_open = |job: &&FaultTolerantJob| job.status.as_ref().is_none_or(|s| !s.phase.has_ended());
                while !jobs
                    .list(&Default::default())
                    .await
                    .is_ok_and(|all| all.iter().filter(is_open).count() < OPEN_JOBS)
                {
                    pass(1).await;
                }
                let tasks = pipeline(&name, &mut random);
                let job = serde_json::from_value(job(&name, &ticks, &tasks)).expect("it is a job");
                if jobs.create(&Default::default(), &job).await.is_ok() {
                    count.fetch_add(tasks.len(), Ordering::Relaxed);
                }
            }
        });
        Self { submitted, _task: task }
    }

    pub fn submitted(&self) -> usize {
        self.submitted.load(Ordering::Relaxed)
    }
}
