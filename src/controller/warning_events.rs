//! Follows the cluster's warning events, which are the only trace of two things: a pod that a quota refused, and the
//! reason why a kubelet cannot mount a volume or create a sandbox.

use std::{pin::pin, time::Instant};

use futures::TryStreamExt;
use k8s_openapi::api::core::v1::Event;
use kube::{
    Api,
    api::{ListParams, WatchEvent, WatchParams},
};
use tracing::warn;

use super::{Jobs, preemption::preempt_standby_for_quota};
use crate::{
    api::limits::clip,
    cluster::{
        JobKey, Urgency, describe,
        watch::{WATCH_TIMEOUT_SECONDS, WatchBackoff},
    },
    model::{Main, Pod, Uid},
};

/// Exists in every cluster, and has next to no events.
const QUIET_NAMESPACE: &str = "kube-node-lease";

/// Runs for ever.
pub async fn follow_warning_events(controller: &Jobs) {
    let mut backoff = WatchBackoff::default();
    loop {
        if let Err(error) = watch_until_timeout(controller).await {
            warn!(error = describe(&error), "watch of warning events failed");
            tokio::time::sleep(backoff.record_failure(Instant::now())).await;
        }
        let view = controller.live.view.lock();
        controller.pod_warnings.lock().retain(|uid, _| view.pod(uid).is_some_and(|pod| is_starting_task(pod)));
    }
}

/// Events have no watch cache, so a list with a selector would scan them all in etcd. The watch therefore starts at
/// the current resource version. An event that falls between two watches is missed, but its source repeats it.
async fn watch_until_timeout(controller: &Jobs) -> kube::Result<()> {
    let client = &controller.live.clients.watches;
    let latest = Api::<Event>::namespaced(client.clone(), QUIET_NAMESPACE)
        .list_metadata(&ListParams::default().limit(1))
        .await?;
    let version = latest.metadata.resource_version.unwrap_or_default();
    let parameters = WatchParams::default().fields("type=Warning").timeout(WATCH_TIMEOUT_SECONDS);
    let mut changes = pin!(Api::<Event>::all(client.clone()).watch(&parameters, &version).await?);
    while let Some(change) = changes.try_next().await? {
        match change {
            WatchEvent::Added(event) | WatchEvent::Modified(event) => handle_event(controller, &event),
            WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            WatchEvent::Deleted(_) | WatchEvent::Bookmark(_) => {}
        }
    }
    Ok(())
}

fn handle_event(controller: &Jobs, event: &Event) {
    let Some((reason, message)) = event.reason.as_deref().zip(event.message.as_deref()) else { return };
    let namespace = event.metadata.namespace.as_deref().unwrap_or_default();
    match reason {
        "FailedCreate" => _ = preempt_standby_for_quota(controller, namespace, message),
        // The pod's condition says the same, and is cleared once the pod has a node.
        "FailedScheduling" => {}
        _ => {
            let uid = Uid::from(event.involved_object.uid.as_deref().unwrap_or_default());
            let pod = controller.live.view.lock().pod(&uid).cloned();
            if let Some(pod) = pod.filter(|pod| *pod.namespace == *namespace && is_starting_task(pod)) {
                controller.pod_warnings.lock().insert(uid, clip(&format!("{reason}: {message}")));
                controller.live.wake(JobKey::of(&pod), Urgency::Routine);
            }
        }
    }
}

fn is_starting_task(pod: &Pod) -> bool {
    pod.task.as_ref().is_some_and(|task| matches!(task.main, Main::Waiting(_)))
}
