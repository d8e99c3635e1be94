//! Binds a pod whose room the ledger holds, and keeps that room until the outcome is known.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use kube::{
    Api, Resource,
    api::{Patch, PatchParams, PostParams},
    core::Request,
};
use serde::de::IgnoredAny;
use serde_json::json;
use tracing::warn;

use super::{Live, describe, has_code, status_of};
use crate::{
    api::names::PLACED_ANNOTATION,
    model::{Name, Pod, wire::PodObject},
    policy::backoff::Backoff,
};

const BIND_BACKOFF: Backoff = Backoff { initial: Duration::from_secs(1), max: Duration::from_secs(8) };
/// The API server's default `--request-timeout`. A request that has not committed by then never will.
const API_REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// Who asked for the bind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Path {
    Extender,
    Direct,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct BindError(String);

/// `why` goes into an annotation, which the API server copies from the binding to the pod.
pub async fn bind(live: Arc<Live>, pod: Arc<Pod>, node: Name, why: String, path: Path) -> Result<(), BindError> {
    let binding = json!({
        "apiVersion": "v1",
        "kind": "Binding",
        "metadata": {"name": pod.name, "uid": pod.uid.as_str(), "annotations": {PLACED_ANNOTATION: why}},
        "target": {"kind": "Node", "name": node},
    });
    let pods = Request::new(PodObject::url_path(&(), Some(&pod.namespace)));
    backdate_primary(&live, &pod).await;
    // After a timeout or a 5xx, that request may still commit until this time.
    let mut outcome_unknown_until = None;
    let mut failure_count = 0;
    loop {
        let request = pods.create_subresource("binding", &pod.name, &PostParams::default(), binding.to_string().into());
        let request = request.map_err(|error| BindError(error.to_string()))?;
        let error = match live.clients.requests.request::<IgnoredAny>(request).await {
            Ok(_) => break,
            Err(error) => error,
        };
        if has_code(&error, &[409]) && describe(&error).ends_with(&format!("already assigned to node {node:?}")) {
            break;
        }
        let message = describe(&error);
        // Admission runs before the write, so a webhook that is down refuses the bind although the code is 500.
        let is_refusal = status_of(&error).is_some_and(|status| status.code < 500 && status.code != 429)
            || message.contains("failed calling webhook");
        let is_outcome_unknown = outcome_unknown_until.is_some_and(|until| Instant::now() < until);
        let is_settled = has_code(&error, &[404, 409]) || (is_refusal && !is_outcome_unknown);
        if !has_code(&error, &[404, 409, 429]) {
            warn!(namespace = &*pod.namespace, pod = &*pod.name, node = &*node, error = message, "bind failed");
        }
        if is_settled || live.is_over() {
            live.view.lock().ledger.release(&pod.uid);
            live.metrics.count_bind(path, false);
            return Err(BindError(message));
        }
        if !is_refusal && !has_code(&error, &[429]) {
            outcome_unknown_until = Some(Instant::now() + API_REQUEST_TIMEOUT);
        }
        failure_count += 1;
        let retry_after = status_of(&error)
            .and_then(|status| status.details.as_ref())
            .map_or(0, |details| details.retry_after_seconds);
        tokio::time::sleep(BIND_BACKOFF.get_delay(failure_count).max(Duration::from_secs(retry_after.into()))).await;
    }
    live.metrics.count_bind(path, true);
    Ok(())
}

/// Gives a primary a `status.startTime` before that of every standby of its priority. The kubelet keeps that value.
///
/// Among victims of equal priority, any kube-scheduler preempts the one that started last. A lower priority for
/// standbys would do the same, but priority is immutable, so any ordinary pod could then preempt a promoted standby.
async fn backdate_primary(live: &Live, pod: &Pod) {
    let Some(start_time) = live.view.lock().get_backdated_start_time(pod) else { return };
    let patch = json!({"metadata": {"uid": pod.uid.as_str()}, "status": {"startTime": start_time}});
    let api = Api::<PodObject>::namespaced(live.clients.requests.clone(), &pod.namespace);
    if let Err(error) = api.patch_status(&pod.name, &PatchParams::default(), &Patch::Merge(patch)).await {
        warn!(namespace = &*pod.namespace, pod = &*pod.name, error = describe(&error), "cannot set status.startTime");
    }
}
