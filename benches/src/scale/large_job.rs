//! One job of many instances that take no time, as a `FaultTolerantJob` and as an Indexed Job.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use evenkeel::api::{DEFAULT_PARALLELISM, JobPhase};
use evenkeel_e2e::{
    bare::{
        ControlPlane,
        kubelet::{Kubelets, Script},
    },
    objects::{self, With},
    until, until_within,
};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::plane_with_nodes;
use crate::{row, table::heading};

/// The stock Job controller is held to 20 requests a second, so it is stopped early.
const STOCK_INSTANCES: usize = 300;

#[derive(Clone, Copy, PartialEq, strum::Display)]
enum Contender {
    #[strum(serialize = "Indexed Job")]
    Stock,
    #[strum(serialize = "Indexed Job, request caps lifted")]
    Tuned,
    #[strum(serialize = "Evenkeel, cold backups")]
    Cold,
    #[strum(serialize = "Evenkeel")]
    Standbys,
}

pub async fn run(sizes: Vec<usize>) {
    heading("One large job", &["Instances", "Contender", "Instances/s", "Server's CPU", "Peak MiB"]);
    for size in sizes {
        for contender in [Contender::Stock, Contender::Tuned, Contender::Cold, Contender::Standbys] {
            let plane = plane_with_nodes(100).await;
            let (rate, cost) = match contender {
                Contender::Stock | Contender::Tuned => (indexed(&plane, size, contender).await, "|".into()),
                Contender::Cold | Contender::Standbys => fault_tolerant(&plane, size, contender).await,
            };
            row!(size, contender, format!("{rate:.0}"), cost);
        }
    }
}

/// Applies the job, and waits until this many of its pods have succeeded. Returns when it applied it.
async fn work_off(plane: &ControlPlane, job: Value, instances: usize) -> (Instant, Kubelets) {
    let succeeded = Arc::new(Mutex::new(HashSet::new()));
    let seen = succeeded.clone();
    let kubelets = Kubelets::start(&plane.client, move |pod| {
        seen.lock().extend((pod.finished && pod.deleted.is_none()).then(|| pod.uid.clone()));
        Script::succeed()
    });
    // Both controllers are running by the time that a first pod has been through them.
    plane.create([objects::pod("first", "1", "1Gi")]).await;
    until("a first pod has run", async || (succeeded.lock().len() == 1).then_some(())).await;
    let began = Instant::now();
    plane.create([job]).await;
    let is_done = async || (succeeded.lock().len() > instances).then_some(());
    until_within(Duration::from_secs(1200), "the instances have run", is_done).await;
    (began, kubelets)
}

async fn indexed(plane: &ControlPlane, size: usize, contender: Contender) -> f64 {
    let _daemons = if contender == Contender::Tuned {
        let uncapped = ["--kube-api-qps=5000", "--kube-api-burst=5000"];
        (plane.controllers("job", &uncapped), plane.scheduler(objects::uncapped_scheduler_config()))
    } else {
        (plane.controllers("job", &[]), plane.scheduler(objects::scheduler_config()))
    };
    let template = json!({"spec": objects::pod("", "1", "1Gi").with("spec: {restartPolicy: Never}")["spec"]});
    let spec = json!({"completionMode": "Indexed", "completions": size, "parallelism": DEFAULT_PARALLELISM, "template": template});
    let job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": spec});
    let instances = if contender == Contender::Tuned { size } else { size.min(STOCK_INSTANCES) };
    let (began, _kubelets) = work_off(plane, job, instances).await;
    if instances == size {
        plane.kubectl("wait job/job --for condition=Complete");
    }
    instances as f64 / began.elapsed().as_secs_f64()
}

async fn fault_tolerant(plane: &ControlPlane, size: usize, contender: Contender) -> (f64, String) {
    let (server, _scheduler) = plane.evenkeel(&[]).await;
    let backup = if contender == Contender::Cold { "Cold" } else { "Standby" };
    let resources = json!({"requests": {"cpu": "1", "memory": "1Gi"}});
    let task = json!({"name": "work", "items": Vec::from_iter(0..size), "backup": backup, "resources": resources});
    let (began, _kubelets) = work_off(plane, objects::job_of("job", json!({"tasks": [task]})), size).await;
    plane.until_ended("job", JobPhase::Complete).await;
    let rate = size as f64 / began.elapsed().as_secs_f64();
    (rate, format!("{:.1?} | {:.0}", server.process().cpu_time(), server.process().peak_mebibytes()))
}
