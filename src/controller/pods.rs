//! The API requests that create and change task pods.

use evenkeel_shim::protocol::Orders;
use futures::{StreamExt, stream};
use kube::{
    Api, Client, Resource,
    api::{Patch, PatchParams, PostParams},
    core::Request,
};
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::Jobs;
use crate::{
    api::{FaultTolerantJob, Role, names::*},
    cluster::{delete_pod, has_code, status_of},
    model::{Pod, TaskPod, wire::PodObject},
    policy::job::{self, Invalid, Pipeline, PodWrite, Refusal, RefusalKind},
};

/// Requests in flight for one job.
pub const CONCURRENCY: usize = 16;

/// Has the API server validate every kind of pod that the job will make. Any other refusal, such as a full quota or a
/// policy's denial, may pass with time, and is left to the real request.
pub async fn dry_run(jobs: &Jobs, job: &FaultTolerantJob, pipeline: &Pipeline) -> Result<(), Invalid> {
    let check = async |(task, pod): (&str, Value)| {
        let error = create(&jobs.live.clients.requests, &pod, true).await.err()?;
        let refusal = classify_refusal(&error).filter(|refusal| refusal.kind == RefusalKind::Invalid)?;
        let problem = format!("has an invalid pod: {}", refusal.get_validation_cause());
        Some(Invalid::Task { task: task.into(), problem })
    };
    let checks: Vec<_> = job::sample_manifests(job, pipeline, &jobs.shim).into_iter().map(check).collect();
    let mut verdicts = stream::iter(checks).buffered(CONCURRENCY);
    while let Some(verdict) = verdicts.next().await {
        verdict.map_or(Ok(()), Err)?;
    }
    Ok(())
}

/// Returns `None` for an error that says nothing about the pod: no answer, or a request to slow down.
pub fn classify_refusal(error: &kube::Error) -> Option<Refusal> {
    let status = status_of(error).filter(|status| status.code != 429)?;
    Some(Refusal::classify(status.code, status.message.clone()))
}

/// Strictly, so that a misspelt field is an error rather than dropped.
pub async fn create(client: &Client, pod: &Value, dry_run: bool) -> kube::Result<()> {
    let pods = Request::new(PodObject::url_path(&(), pod["metadata"]["namespace"].as_str()));
    let params = PostParams { dry_run, field_manager: Some(SCHEDULER.into()) };
    let mut request = pods.create(&params, pod.to_string().into()).map_err(kube::Error::BuildRequest)?;
    *request.uri_mut() = format!("{}&fieldValidation=Strict", request.uri()).parse().expect("it is still a URI");
    match client.request::<IgnoredAny>(request).await {
        Err(error) if !status_of(&error).is_some_and(|status| status.is_already_exists()) => Err(error),
        _ => Ok(()),
    }
}

/// Patches the `annotations` of a promoted standby, and then opens its readiness gate, which marks the write as done.
pub async fn promote(client: &Client, pod: &Pod, annotations: Map<String, Value>) -> kube::Result<()> {
    let api = Api::<PodObject>::namespaced(client.clone(), &pod.namespace);
    let uid = pod.uid.as_str();
    let metadata_patch = json!({"metadata": {"uid": uid, "annotations": annotations}});
    let condition = json!({"type": PROMOTED_CONDITION, "status": "True", "lastTransitionTime": jiff::Timestamp::now()});
    let status_patch = json!({"metadata": {"uid": uid}, "status": {"conditions": [condition]}});
    let result = async {
        api.patch_metadata(&pod.name, &PatchParams::default(), &Patch::Merge(metadata_patch)).await?;
        api.patch_status(&pod.name, &PatchParams::default(), &Patch::Strategic(status_patch)).await.map(drop)
    };
    ignore_not_found(result.await)
}

fn ignore_not_found(result: kube::Result<()>) -> kube::Result<()> {
    result.or_else(|error| if has_code(&error, &[404]) { Ok(()) } else { Err(error) })
}

/// Carries out any other write to a pod that exists. Each names the pod's UID, and a pod that is gone needs nothing more.
pub async fn amend(client: &Client, write: &PodWrite<'_>, operator: &str) -> kube::Result<()> {
    let release = json!([FINALIZER]);
    let (pod, patch, delete) = match *write {
        PodWrite::Create(..) | PodWrite::Promote(..) => return Ok(()),
        PodWrite::Order(pod, orders, role) => {
            let annotations = json!({ORDERS_ANNOTATION: json!(orders).to_string(), OPERATOR_ANNOTATION: operator});
            (pod, Some(json!({"metadata": {"annotations": annotations, "labels": {ROLE_LABEL: role}}})), false)
        }
        PodWrite::Expire(pod) => {
            (pod, Some(json!({"spec": {"activeDeadlineSeconds": TaskPod::EXPIRED_DEADLINE_SECONDS}})), false)
        }
        PodWrite::Delete(pod) => (pod, None, true),
        PodWrite::Release(pod) => {
            (pod, Some(json!({"metadata": {"$deleteFromPrimitiveList/finalizers": release}})), false)
        }
        PodWrite::Discard(pod) => {
            let metadata = json!({
                "annotations": {ORDERS_ANNOTATION: json!(Orders::DIE).to_string()},
                // Whoever selects by role should not find a pod that lingers on a dead node.
                "labels": {ROLE_LABEL: Role::Replaced},
                "$deleteFromPrimitiveList/finalizers": release,
            });
            let is_done = pod.task.as_ref().is_some_and(|task| task.orders == Orders::DIE && !task.has_finalizer);
            (pod, (!is_done).then(|| json!({"metadata": metadata})), pod.deleted.is_none())
        }
    };
    let api = Api::<PodObject>::namespaced(client.clone(), &pod.namespace);
    let result = async {
        if let Some(mut patch) = patch {
            patch["metadata"]["uid"] = pod.uid.as_str().into();
            // This turns off the tracking of field managers, which nobody needs for a task pod, and which takes much of
            // the API server's time on every later write to it.
            patch["metadata"]["managedFields"] = json!([{}]);
            api.patch_metadata(&pod.name, &PatchParams::default(), &Patch::Strategic(patch)).await?;
        }
        if delete {
            delete_pod(client, pod).await?;
        }
        Ok(())
    };
    ignore_not_found(result.await)
}
