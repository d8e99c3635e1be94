//! What belongs to no single job: noticing silence, expiring cache entries, and cleaning up after deleted jobs.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{Api, Resource};
use kube_runtime::reflector::Store;
use tracing::warn;

use super::{Jobs, StoredJob, object_ref, pods};
use crate::{
    api::FaultTolerantJob,
    cluster::{JobKey, Urgency, describe},
    model::Pod,
    policy::job::list_writes_after_job_deletion,
};

const SILENCE_TICK: Duration = Duration::from_millis(100);
const SWEEP: Duration = Duration::from_secs(1);

/// Runs for ever.
pub async fn run(jobs: &Jobs, store: &Store<StoredJob>) {
    let silence = every(SILENCE_TICK, async || jobs.live.wake(jobs.desk.lock().tick(Instant::now()), Urgency::Alarm));
    let expiry = every(SWEEP, async || {
        jobs.live.wake(jobs.live.view.lock().age((Instant::now(), Timestamp::now())), Urgency::Alarm);
        jobs.tokens.forget_idle(Instant::now());
    });
    let deleted = async {
        if store.wait_until_ready().await.is_ok() {
            every(SWEEP, async || clean_up(jobs, store).await).await;
        }
    };
    tokio::join!(silence, expiry, deleted);
}

async fn every<F: Future<Output = ()>>(pause: Duration, chore: impl Fn() -> F) {
    loop {
        chore().await;
        tokio::time::sleep(pause).await;
    }
}

/// Forgets jobs that are gone, and takes our finalizer off their pods.
async fn clean_up(jobs: &Jobs, store: &Store<StoredJob>) {
    let is_gone = |job: &JobKey| store.get(&object_ref(job)).is_none_or(|stored| !is_alive(job, &*stored));
    jobs.turns.forget(is_gone);
    let forgotten: Vec<_> = jobs.memories.lock().extract_if(|job, _| is_gone(job)).map(|(job, _)| job).collect();
    forgotten.iter().for_each(|job| jobs.desk.lock().close(job, Instant::now()));

    let is_held = |pod: &&Arc<Pod>| pod.task.as_ref().is_some_and(|task| task.has_finalizer);
    let held: Vec<(JobKey, Vec<Arc<Pod>>)> = (jobs.live.view.lock().jobs().iter())
        .filter(|(job, _)| is_gone(job))
        .map(|(job, pods)| (job.clone(), pods.values().filter(is_held).cloned().collect()))
        .collect();
    let releases = held.iter().filter(|(_, pods)| !pods.is_empty()).map(|(job, pods)| release(jobs, job, pods));
    let mut results = stream::iter(releases.collect::<Vec<_>>()).buffer_unordered(8);
    while let Some(result) = results.next().await {
        result.unwrap_or_else(|error| warn!(error = describe(&error), "cannot release the pods of a deleted job"));
    }
}

async fn release(jobs: &Jobs, job: &JobKey, pods: &[Arc<Pod>]) -> kube::Result<()> {
    let client = &jobs.live.clients.requests;
    // The watch of jobs can lag behind the watch of pods, so the API server has the last word.
    if !job.name.is_empty() {
        let stored =
            Api::<FaultTolerantJob>::namespaced(client.clone(), &job.namespace).get_metadata_opt(&job.name).await?;
        if stored.is_some_and(|stored| is_alive(job, &stored)) {
            return Ok(());
        }
    }
    // Primaries are disarmed before their standbys are removed.
    let (standbys, others): (Vec<_>, Vec<_>) = pods.iter().partition(|pod| pod.is_standby());
    for write in others.into_iter().chain(standbys).flat_map(list_writes_after_job_deletion) {
        pods::amend(client, &write, &jobs.shim.operator).await?;
    }
    Ok(())
}

fn is_alive(job: &JobKey, stored: &impl Resource) -> bool {
    stored.meta().uid.as_deref() == Some(job.uid.as_str()) && stored.meta().deletion_timestamp.is_none()
}
