//! Frees node capacity and quota for pods that cannot start, at the expense of standbys and finished pods.

use std::{cmp::Reverse, sync::Arc, time::Duration};

use foldhash::HashMap;
use jiff::Timestamp;
use kube::Resource;
use rand::seq::IteratorRandom;
use tracing::warn;

use super::{Jobs, pods};
use crate::{
    api::FaultTolerantJob,
    cluster::{JobKey, Note, Urgency, describe},
    model::{Cluster, Name, Pod},
    policy::{
        job::{PodWrite, Refusal},
        quota::{list_finished_pods_for_quota, parse_quota_refusal, select_standby_for_quota},
        standby_room::StandbyPreemptor,
    },
};

const PREEMPTION_INTERVAL: Duration = Duration::from_secs(1);
/// How many unschedulable pods one round considers. They are picked at random, or as many pods that fit nowhere would
/// hide the rest.
const MAX_PREEMPTORS_PER_ROUND: usize = 100;

/// Runs for ever.
pub async fn preempt_standbys(controller: &Jobs) {
    let mut preemptor = StandbyPreemptor::default();
    loop {
        tokio::time::sleep(PREEMPTION_INTERVAL).await;
        let Some((cluster, mut unschedulable)) = take_snapshot(controller, &mut preemptor) else { continue };
        unschedulable.sort_by_key(|pod| (Reverse(pod.priority), pod.created));
        let batch =
            unschedulable.chunks(MAX_PREEMPTORS_PER_ROUND).choose(&mut rand::rng()).unwrap_or_default().to_vec();
        let selection = tokio::task::spawn_blocking(move || {
            let victims = preemptor.select_victims(cluster, batch, Timestamp::now());
            (preemptor, victims)
        });
        let victims;
        (preemptor, victims) = selection.await.expect("selecting victims does not panic");
        for standby in victims {
            mark_for_preemption(controller, &standby);
        }
    }
}

/// Forgets the pods that are gone. Returns the cluster and its unschedulable pods, if it has those and standbys.
fn take_snapshot(controller: &Jobs, preemptor: &mut StandbyPreemptor) -> Option<(Cluster, Vec<Arc<Pod>>)> {
    let view = controller.live.view.lock();
    controller.yielding.lock().retain(|uid| view.pod(uid).is_some_and(|pod| pod.is_standby()));
    preemptor.retain_pending(|uid| view.pod(uid).is_some_and(|pod| pod.is_waiting_for_a_node()));
    let is_preemptor = |pod: &&Arc<Pod>| pod.unschedulable.is_some() && !pod.is_standby();
    let unschedulable: Vec<_> = view.pending_pods().filter(is_preemptor).cloned().collect();
    (view.has_standbys() && !unschedulable.is_empty()).then(|| (view.cluster().clone(), unschedulable))
}

/// If `refusal` is that of a full quota, makes one standby in `namespace` give up its share. Returns whether one does.
pub fn preempt_standby_for_quota(controller: &Jobs, namespace: &str, refusal: &str) -> bool {
    // Every `FailedCreate` event of the cluster arrives here, and only a quota refusal is worth the lock.
    if parse_quota_refusal(refusal).is_none() {
        return false;
    }
    let view = controller.live.view.lock();
    let pods = view.jobs().iter().filter(|(job, _)| *job.namespace == *namespace).flat_map(|(_, pods)| pods.values());
    let standbys = pods.filter(|pod| pod.is_standby() && pod.deleted.is_none() && !pod.finished);
    let standbys: Vec<_> =
        standbys.map(|pod| &**pod).filter(|pod| !controller.yielding.lock().contains(&pod.uid)).collect();
    let Some(standby) = select_standby_for_quota(&standbys, refusal) else { return false };
    mark_for_preemption(controller, standby);
    true
}

/// For each of the `refusals` of the job's primaries, gives up a standby, or else one of the job's finished `pods`.
pub async fn free_quota_for_primaries(
    controller: &Jobs,
    job: &FaultTolerantJob,
    pods: &HashMap<Name, Arc<Pod>>,
    refusals: &[Refusal],
) {
    let namespace = job.metadata.namespace.as_deref().unwrap_or_default();
    let unresolved =
        refusals.iter().filter(|refusal| !preempt_standby_for_quota(controller, namespace, &refusal.message));
    let unresolved: Vec<_> = unresolved.collect();
    let Some(refusal) = unresolved.first() else { return };
    for pod in list_finished_pods_for_quota(pods.values(), &refusal.message).into_iter().take(unresolved.len()) {
        match pods::amend(&controller.live.clients.requests, &PodWrite::Delete(pod), "").await {
            Ok(()) => {
                let text =
                    format!("deleted the finished pod {} and its logs, as the count/pods quota is full", pod.name);
                let about = job.object_ref(&());
                controller.live.events.publish_if_quiet(Note { about, warning: false, reason: "PodDeleted", text });
            }
            Err(error) => warn!(namespace, pod = &*pod.name, error = describe(&error), "cannot delete a finished pod"),
        }
    }
}

fn mark_for_preemption(controller: &Jobs, standby: &Pod) {
    controller.yielding.lock().insert(standby.uid.clone());
    controller.live.wake(JobKey::of(standby), Urgency::Routine);
}
