//! Decides which of a job's pod writes to send now, sends them, and records their results for the next reconcile.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use futures::{StreamExt, stream};
use parking_lot::Mutex;
use tracing::warn;

use super::{
    Jobs,
    create_backoff::{CreateBackoff, PodGroup},
    pods::{self, CONCURRENCY},
    preemption,
    turns::Turn,
};
use crate::{
    api::{FaultTolerantJob, JobStatus, Role},
    cluster::{JobKey, Urgency, describe},
    model::{Name, Pod},
    policy::{
        backoff::Backoff,
        job::{self, Pipeline, PodWrite, Refusal, RefusalKind},
    },
};

/// How long a write that succeeded may take to show in the watch before it is sent again.
const EXPECTATION_TIMEOUT: Duration = Duration::from_secs(10);
const WRITE_BACKOFF: Backoff = Backoff { initial: Duration::from_millis(500), max: Duration::from_secs(30) };

/// What one job's earlier writes mean for its next ones.
#[derive(Default)]
pub struct WriteHistory {
    /// Why each missing pod was not created, by its name.
    pub refusals: HashMap<String, Refusal>,
    /// By [`get_write_id`].
    sent: HashMap<String, SentWrite>,
    create_backoff: CreateBackoff,
}

struct SentWrite {
    resend_at: Instant,
    failure_count: u32,
}

struct PlannedWrite<'a> {
    id: String,
    write: PodWrite<'a>,
    /// Set for a creation.
    group: Option<PodGroup>,
}

pub struct PodWriter<'a> {
    pub controller: &'a Jobs,
    pub key: &'a JobKey,
    pub job: &'a FaultTolerantJob,
    /// The committed status of `job`.
    pub status: &'a JobStatus,
    /// Unset for an invalid job, whose pods are only removed.
    pub pipeline: Option<&'a Pipeline>,
    pub pods: &'a HashMap<Name, Arc<Pod>>,
}

impl<'a> PodWriter<'a> {
    /// Returns when to reconcile again, if any write has failed or has yet to show in the watch.
    pub async fn write_all(&self, turn: &Turn<'_>, history: &mut WriteHistory) -> Option<Instant> {
        let now = Instant::now();
        let mut desired = self.list_desired_writes();
        let desired_ids: HashSet<_> = desired.iter().map(|planned| &planned.id).collect();
        history.sent.retain(|id, _| desired_ids.contains(id));
        desired.retain(|planned| history.sent.get(&planned.id).is_none_or(|sent| now >= sent.resend_at));
        let active_pod_count = self.pods.values().filter(|pod| !pod.finished).count();
        history.create_backoff.observe_active_pods(active_pod_count, now);
        let due = select_due_writes(&desired, &mut history.create_backoff, now);

        let failed_groups = Mutex::default();
        let sends: Vec<_> = due.iter().map(|planned| turn.write(self.send_write(planned, &failed_groups))).collect();
        let results: Vec<_> = stream::iter(sends).buffered(CONCURRENCY).collect().await;
        let completed = due.into_iter().zip(results).filter_map(|(planned, result)| Some((planned, result?)));
        self.record_results(&desired, completed.collect(), history).await;

        let resend_times = history.sent.values().map(|sent| sent.resend_at).filter(|resend_at| *resend_at > now);
        resend_times.chain(history.create_backoff.get_next_retry()).min()
    }

    /// An order can be a promotion, so those come first. Cleaning up comes last.
    fn list_desired_writes(&self) -> Vec<PlannedWrite<'a>> {
        let mut writes = job::pod_writes(self.status, self.pods, &self.controller.shim.operator);
        writes.sort_by_key(|write| match write {
            PodWrite::Order(..) | PodWrite::Promote(..) => (0, None),
            PodWrite::Create(entry, attempt) => {
                let urgency = self.pipeline.map(|pipeline| pipeline.task_of(*entry).urgency);
                (if attempt.role == Role::Primary { 1 } else { 2 }, urgency)
            }
            _ => (3, None),
        });
        let plan_write = |write: PodWrite<'a>| {
            let group = match write {
                PodWrite::Create(entry, attempt) => {
                    Some(PodGroup { task: self.status.tasks[entry].name.clone(), role: attempt.role })
                }
                _ => None,
            };
            PlannedWrite { id: get_write_id(&write), write, group }
        };
        writes.into_iter().map(plan_write).collect()
    }

    /// Returns `None` without sending if the write creates a pod of one of the `failed_groups`.
    async fn send_write(
        &self,
        PlannedWrite { write, group, .. }: &PlannedWrite<'_>,
        failed_groups: &Mutex<HashSet<PodGroup>>,
    ) -> Option<kube::Result<()>> {
        if group.as_ref().is_some_and(|group| failed_groups.lock().contains(group)) {
            return None;
        }
        let client = &self.controller.live.clients.requests;
        let shim = &self.controller.shim;
        if let PodWrite::Discard(pod) = write {
            self.controller.desk.lock().retire(self.key, pod.uid.clone(), Instant::now());
        }
        let result = match (write, self.pipeline) {
            (&PodWrite::Create(entry, attempt), Some(pipeline)) => {
                pods::create(client, &job::manifest(self.job, pipeline, self.status, (entry, attempt), shim), false)
                    .await
            }
            (&PodWrite::Promote(entry, pod), Some(pipeline)) => {
                pods::promote(client, pod, job::build_promotion_annotations(self.job, pipeline.task_of(entry))).await
            }
            _ => pods::amend(client, write, &shim.operator).await,
        };
        if result.is_err() {
            failed_groups.lock().extend(group.clone());
        }
        Some(result)
    }

    async fn record_results(
        &self,
        desired: &[PlannedWrite<'_>],
        results: Vec<(&PlannedWrite<'_>, kube::Result<()>)>,
        history: &mut WriteHistory,
    ) {
        let now = Instant::now();
        let mut refusals = HashMap::default();
        let mut created = HashSet::default();
        let mut group_failures = HashMap::default();
        let mut primary_refusals = Vec::new();
        for (PlannedWrite { id, group, .. }, result) in results {
            let Err(error) = result else {
                history.sent.insert(id.clone(), SentWrite { resend_at: now + EXPECTATION_TIMEOUT, failure_count: 0 });
                if let Some(group) = group {
                    history.create_backoff.record_success(group);
                    created.insert(id);
                }
                continue;
            };
            let refusal = pods::classify_refusal(&error).filter(|_| group.is_some());
            if refusal.is_none() {
                warn!(namespace = &*self.key.namespace, write = id, error = describe(&error), "pod write failed");
            }
            let Some(group) = group else {
                let failure_count = history.sent.get(id).map_or(1, |sent| sent.failure_count.saturating_add(1));
                let resend_at = now + WRITE_BACKOFF.get_delay(failure_count);
                history.sent.insert(id.clone(), SentWrite { resend_at, failure_count });
                continue;
            };
            match refusal {
                // The cause may be this instance's item, so it says nothing about the others.
                Some(refusal) if refusal.kind == RefusalKind::Invalid => _ = refusals.insert(id.clone(), refusal),
                refusal => {
                    primary_refusals.extend(refusal.clone().filter(|_| group.role == Role::Primary));
                    group_failures.insert(group.clone(), refusal);
                }
            }
        }
        for (group, refusal) in group_failures {
            history.create_backoff.record_failure(group, refusal, now);
        }
        for PlannedWrite { id, group, .. } in desired.iter().filter(|planned| !created.contains(&planned.id)) {
            if let Some(refusal) = group.as_ref().and_then(|group| history.create_backoff.get_refusal(group)) {
                refusals.entry(id.clone()).or_insert_with(|| refusal.clone());
            }
        }
        if history.refusals != refusals {
            history.refusals = refusals;
            self.controller.live.wake([self.key.clone()], Urgency::Routine);
        }
        preemption::free_quota_for_primaries(self.controller, self.job, self.pods, &primary_refusals).await;
    }
}

/// Leaves out the creations that are backing off, and forgets the backoff of groups with no missing pod.
fn select_due_writes<'a, 'write>(
    desired: &'a [PlannedWrite<'write>],
    backoff: &mut CreateBackoff,
    now: Instant,
) -> Vec<&'a PlannedWrite<'write>> {
    let mut missing_counts = HashMap::<&PodGroup, usize>::default();
    let mut indexes = Vec::new();
    for planned in desired {
        indexes.push(planned.group.as_ref().map(|group| {
            let count = missing_counts.entry(group).or_default();
            *count += 1;
            (group, *count - 1)
        }));
    }
    backoff.retain_groups(|group| missing_counts.contains_key(group));
    let is_due = |(group, index): (&PodGroup, usize)| backoff.is_due(group, index, missing_counts[group], now);
    desired.iter().zip(indexes).filter(|(_, index)| index.is_none_or(is_due)).map(|(planned, _)| planned).collect()
}

/// Equal for two writes only if the second would add nothing. For a creation it is the pod's name.
fn get_write_id(write: &PodWrite<'_>) -> String {
    match write {
        PodWrite::Create(_, attempt) => attempt.pod.clone(),
        PodWrite::Order(pod, orders, role) => format!("order {} {} {role}", pod.uid.as_str(), orders.sequence),
        PodWrite::Promote(_, pod) => format!("promote {}", pod.uid.as_str()),
        PodWrite::Expire(pod) => format!("expire {}", pod.uid.as_str()),
        PodWrite::Delete(pod) => format!("delete {}", pod.uid.as_str()),
        PodWrite::Release(pod) => format!("release {}", pod.uid.as_str()),
        PodWrite::Discard(pod) => format!("discard {}", pod.uid.as_str()),
    }
}
