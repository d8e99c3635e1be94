//! One pass over one job: observe, decide, commit, and only then act.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashSet;
use jiff::Timestamp;
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, PostParams, Preconditions},
    core::{PartialObjectMeta, Request},
};
use kube_runtime::controller::Action;
use serde_json::json;
use tracing::info;

use super::{Jobs, StoredJob, memory::Memory, pod_writer::PodWriter, pods, turns::Turn};
use crate::{
    api::{FaultTolerantJob, JobPhase, JobStatus, names::*},
    cluster::{Claim, Hold, JobKey, Note, Urgency, has_code, status_of},
    model::Pod,
    policy::{
        job::{self, Effects, Observed, Pipeline},
        standby_room,
    },
};

/// How long room stays set aside for a standby that has not reached the scheduler.
const CLAIM_LIFETIME: Duration = Duration::from_secs(20);
/// Asks for a response without spec and status, which for a large job are most of the cost of a write.
const METADATA_ONLY: &str = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1";

#[derive(Debug, thiserror::Error)]
#[error("{error}")]
pub struct ReconcileError {
    pub error: kube::Error,
    /// How many reconciles of the job have failed in a row.
    pub failure_count: u32,
}

pub async fn reconcile(stored: Arc<StoredJob>, jobs: Arc<Jobs>) -> Result<Action, ReconcileError> {
    let job = match &stored.0 {
        Ok(job) => job,
        Err(unreadable) => {
            let text = format!("this job cannot be read, and is left alone: {unreadable}");
            jobs.live.events.publish(Note { about: stored.object_ref(&()), warning: true, reason: "Unreadable", text });
            return Ok(Action::await_change());
        }
    };
    if job.metadata.deletion_timestamp.is_some() {
        return Ok(Action::await_change());
    }
    let key = JobKey {
        namespace: job.namespace().unwrap_or_default().into(),
        name: job.name_any().into(),
        uid: job.metadata.uid.as_deref().unwrap_or_default().into(),
    };
    let turn = jobs.turns.wait(&key).await;
    // The runtime never reconciles one job twice at once, so the memory can leave the map meanwhile.
    let remembered = jobs.memories.lock().remove(&key);
    let mut memory = remembered.unwrap_or_else(|| Memory::new(job));
    memory.learn(job);
    let result = Pass { jobs: &jobs, key: &key, memory: &mut memory }.run(&turn).await;
    let failure_count = if result.is_ok() { 0 } else { memory.failure_count.saturating_add(1) };
    jobs.memories.lock().insert(key, Memory { failure_count, ..memory });
    result.map_err(|error| ReconcileError { error, failure_count })
}

struct Pass<'a> {
    jobs: &'a Jobs,
    key: &'a JobKey,
    memory: &'a mut Memory,
}

impl Pass<'_> {
    async fn run(&mut self, turn: &Turn<'_>) -> kube::Result<Action> {
        if let Some(effects) = self.memory.unconfirmed_commits.confirm(self.memory.job.status.as_ref()) {
            self.apply(&effects);
        }
        let compiled = self.memory.pipeline.clone();
        let checked = match &*compiled {
            Ok(pipeline) if self.is_about_to_start() => {
                pods::dry_run(self.jobs, &self.memory.job, pipeline).await.map(|()| pipeline)
            }
            Ok(pipeline) => pipeline.check_status(self.memory.job.status.as_ref()),
            Err(invalid) => Err(invalid.clone()),
        };
        if let Ok(pipeline) = checked {
            self.look_up_claims(pipeline).await;
        }
        // The desk must know of the attempts before it can say which are silent.
        self.publish_orders();
        let seen = self.observe();
        let (status, effects) = match &checked {
            Ok(pipeline) => job::advance(&self.memory.job, pipeline, &seen, &mut |sketch| self.claim_room(sketch)),
            Err(invalid) => job::reject(&self.memory.job, &invalid.to_string(), seen.now),
        };
        if self.memory.job.status.as_ref() != Some(&status) {
            if !self.commit(status, &effects).await? {
                return Ok(Action::requeue(Duration::ZERO));
            }
            self.publish_orders();
            self.apply(&effects);
        }
        if effects.expired {
            self.delete_job().await?;
        }

        let Memory { job, writes, claims, .. } = &mut *self.memory;
        let status = job.status.as_ref().expect("a status was just committed or found unchanged");
        let writer =
            PodWriter { controller: self.jobs, key: self.key, job, status, pipeline: checked.ok(), pods: &seen.pods };
        let retry_at = writer.write_all(turn, writes).await.into_iter().chain(claims.retry_at).min();
        let wake_in = effects.wake_at.map(|at| at.duration_since(Timestamp::now()).try_into().unwrap_or_default());
        let retry_in = retry_at.map(|at| at.saturating_duration_since(Instant::now()));
        // The runtime's timer cannot wait for years.
        let pause = wake_in.into_iter().chain(retry_in).min().map(|pause| pause.min(Duration::from_secs(3600)));
        Ok(pause.map_or_else(Action::await_change, Action::requeue))
    }

    fn is_about_to_start(&self) -> bool {
        let job = &self.memory.job;
        let is_open = |status: &JobStatus| status.phase != JobPhase::Failed || job.awaits_rerun();
        job.status.as_ref().is_none_or(|status| status.tasks.is_empty() && is_open(status))
    }

    /// A claim is sure to exist once a pod that mounts it has a node, and nothing needs it earlier.
    async fn look_up_claims(&mut self, pipeline: &Pipeline) {
        let mut names = HashSet::default();
        for (entry, task) in self.memory.job.status.iter().flat_map(|status| status.tasks.iter().enumerate()) {
            if task.live.iter().any(|attempt| attempt.node.is_some()) {
                names.extend(&pipeline.task_of(entry).traits.claims);
            }
        }
        let api = Api::namespaced(self.jobs.live.clients.requests.clone(), &self.key.namespace);
        self.memory.claims.look_up(&api, names).await;
    }

    fn observe(&self) -> Observed {
        // Reports are read before pods, so that a shim's end is never seen without the eviction that caused it.
        let contacts = self.jobs.desk.lock().contacts(self.key, Instant::now());
        let view = self.jobs.live.view.lock();
        let pods = view.jobs().get(self.key).cloned().unwrap_or_default();
        let attempts = self.memory.job.status.iter().flat_map(|status| &status.tasks).flat_map(|task| &task.live);
        let nodes = attempts.filter_map(|attempt| attempt.node.as_deref().or(pods.get(&*attempt.pod)?.node.as_deref()));
        let nodes = nodes.filter_map(|node| Some((node.into(), view.node_state(node)?))).collect();
        drop(view);
        let all_warnings = self.jobs.pod_warnings.lock();
        let get_warning = |pod: &Arc<Pod>| Some((pod.uid.clone(), all_warnings.get(&pod.uid)?.clone()));
        let pod_warnings = pods.values().filter_map(get_warning).collect();
        drop(all_warnings);
        Observed {
            now: Timestamp::from_millisecond(Timestamp::now().as_millisecond()).unwrap_or_default(),
            pods,
            contacts,
            nodes,
            refusals: self.memory.writes.refusals.clone(),
            yielding: self.jobs.yielding.lock().clone(),
            claims: self.memory.claims.access_by_name.clone(),
            pod_warnings,
            standby_scale_up: self.jobs.shim.standby_scale_up,
        }
    }

    fn claim_room(&self, sketch: Pod) -> bool {
        let mut view = self.jobs.live.view.lock();
        view.ledger.release(&sketch.uid);
        let target = view.ledger.take_claim(&sketch).and_then(|node| view.cluster().id(&node));
        let Some(id) = standby_room::find_room(view.cluster(), &view.placer, &sketch, target) else { return false };
        let claim = Claim { owner: self.key.uid.clone(), name: Some(sketch.name.clone()), lifetime: CLAIM_LIFETIME };
        let node = view.cluster()[id].name.clone();
        view.ledger.reserve(node, Arc::new(sketch), Hold::Claim(claim), Instant::now());
        true
    }

    /// Writes the status on condition that the job is as we saw it. If it is not, learns how it is.
    async fn commit(&mut self, status: JobStatus, effects: &Effects) -> kube::Result<bool> {
        let (client, job) = (&self.jobs.live.clients.requests, &mut self.memory.job);
        let metadata = json!({"name": job.name_any(), "uid": job.uid(), "resourceVersion": job.resource_version()});
        let body = serde_json::to_vec(&StatusUpdate {
            api_version: JOB_API_VERSION,
            kind: JOB_KIND,
            metadata,
            status: &status,
        });
        let mut request = Request::new(FaultTolerantJob::url_path(&(), Some(&self.key.namespace)))
            .replace_subresource(
                "status",
                &self.key.name,
                &PostParams::default(),
                body.map_err(kube::Error::SerdeError)?,
            )
            .map_err(kube::Error::BuildRequest)?;
        request.headers_mut().insert("accept", axum::http::HeaderValue::from_static(METADATA_ONLY));
        match client.request::<PartialObjectMeta<FaultTolerantJob>>(request).await {
            Ok(written) => {
                (job.metadata.resource_version, job.status) = (written.metadata.resource_version, Some(status));
                self.memory.unconfirmed_commits.clear();
                Ok(true)
            }
            Err(error) if has_code(&error, &[409]) => {
                let current = self.api().get(&self.key.name).await?;
                self.memory.learn(&current);
                if current.uid() == self.memory.job.uid() { Ok(false) } else { Err(error) }
            }
            Err(error) => {
                if status_of(&error).is_none_or(|response| response.code >= 500) {
                    self.memory.unconfirmed_commits.add(&status, effects.clone());
                }
                Err(error)
            }
        }
    }

    fn publish_orders(&self) {
        if let Some(status) = &self.memory.job.status {
            self.jobs.desk.lock().publish(self.key, status, Instant::now());
        }
    }

    fn apply(&self, effects: &Effects) {
        let (live, now) = (&self.jobs.live, Timestamp::now());
        let mut view = live.view.lock();
        effects.tallies.iter().for_each(|(node, lost)| view.tally(node, *lost, now));
        effects.suspects.iter().for_each(|node| live.wake(view.suspect(node, (Instant::now(), now)), Urgency::Alarm));
        effects.finishes.iter().for_each(|(node, makespan)| view.placer.trails.finish(node, *makespan));
        drop(view);
        for event in &effects.events {
            info!(namespace = &*self.key.namespace, job = &*self.key.name, reason = event.reason(), "{event}");
            live.metrics.count_job_event(event.reason());
            let about = self.memory.job.object_ref(&());
            live.events.publish(Note {
                about,
                warning: event.is_warning(),
                reason: event.reason(),
                text: event.to_string(),
            });
        }
    }

    /// On condition that the job is unchanged: it may just have been rerun, or given a longer life.
    async fn delete_job(&self) -> kube::Result<()> {
        let preconditions =
            Preconditions { uid: self.memory.job.uid(), resource_version: self.memory.job.resource_version() };
        match self.api().delete(&self.key.name, &DeleteParams::background().preconditions(preconditions)).await {
            Err(error) if !has_code(&error, &[404, 409]) => Err(error),
            _ => Ok(()),
        }
    }

    fn api(&self) -> Api<FaultTolerantJob> {
        Api::namespaced(self.jobs.live.clients.requests.clone(), &self.key.namespace)
    }
}

/// The API server takes the rest from the stored object.
#[derive(serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct StatusUpdate<'a> {
    api_version: &'a str,
    kind: &'a str,
    metadata: serde_json::Value,
    status: &'a JobStatus,
}
