//! Whether a stream of short Jobs and pipelines moves a service, and whether a returned node is still filled.

use std::time::Duration;

use evenkeel_e2e::{
    api::Kube,
    churn::{self, REPLICAS, Return},
    kind::Kind,
    objects::{With, job, pod},
    pass,
};
use serde_json::json;

use crate::{row, table::heading};

const SUBMISSION_INTERVAL: Duration = Duration::from_secs(20);

pub async fn run(minutes: u64) {
    let mut kind = Kind::enter("stability").await;
    churn::make_busy(&kind).await;
    let stream = tokio::spawn(submit_batch_work((*kind).clone()));
    heading("Rebalancing beside batch work, on kind", &["Event", "Time", "Evictions", "Fewest possible"]);

    pass(60 * minutes).await;
    row!("Only batch work comes and goes", format!("{minutes} min"), kind.events("Rebalanced").await.len(), 0);

    let node = kind.bystander().await;
    churn::lose(&mut kind, &[node], REPLICAS).await;
    let Return { took, evictions, fewest } = churn::heal(&mut kind).await;
    row!("A dead node returns, until loads are within one pod", format!("{took:.0?}"), evictions, fewest);
    assert!(!stream.is_finished(), "the batch work has stopped");
    stream.abort();
}

/// Submits a Job of three 15 s pods, on the two schedulers by turns, and a pipeline of two 8 s tasks per interval.
async fn submit_batch_work(kube: Kube) {
    for (index, scheduler) in ["default-scheduler", "evenkeel"].into_iter().cycle().enumerate() {
        let mut template =
            pod("", "400m", "0").with(&format!("spec: {{restartPolicy: Never, schedulerName: {scheduler}}}"));
        template["spec"]["containers"][0]["command"] = json!(["sleep", "15"]);
        let spec = json!({"completions": 3, "parallelism": 3, "ttlSecondsAfterFinished": 0, "template": {"spec": template["spec"]}});
        let name = format!("batch-{index}");
        let task = "command: [sleep, '8'], resources: {requests: {cpu: 200m}}";
        let tasks = format!("[{{name: a, {task}}}, {{name: b, dependsOn: [a], {task}}}]");
        kube.create([
            json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}),
            job(&name, &format!("{{ttlSecondsAfterFinished: 0, tasks: {tasks}}}")),
        ])
        .await;
        tokio::time::sleep(SUBMISSION_INTERVAL).await;
    }
}
