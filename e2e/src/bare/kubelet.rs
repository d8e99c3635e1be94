//! Plays the kubelets, and shims whose reports are blocked, by writing the statuses that they would.

use std::sync::Arc;

use evenkeel::model::{Main, Pod, wire::PodObject};
use evenkeel_shim::protocol::{Mode, Outputs, Verdict};
use futures::StreamExt;
use kube::{
    Api, Client,
    api::{DeleteParams, Patch, PatchParams, Preconditions},
};
use kube_runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

/// What a pod's command does once it runs.
pub enum Script {
    /// Runs until the pod is deleted.
    Run,
    End(Verdict),
    /// Its node is dead, so its status never changes again.
    Vanish,
    /// Its node was dead before it came.
    Ignore,
    /// Its kubelet acknowledges it and never starts a container, as when a volume cannot be mounted.
    Stall,
}

impl Script {
    pub fn succeed() -> Self {
        Self::End(Verdict::Succeeded(Outputs::new()))
    }
}

pub struct Kubelets(JoinHandle<()>);

impl Kubelets {
    pub fn start(client: &Client, script: impl Fn(&Pod) -> Script + Send + Sync + 'static) -> Self {
        let (client, script) = (client.clone(), Arc::new(script));
        let config = watcher::Config::default().fields("spec.nodeName!=");
        let pods = watcher(Api::<PodObject>::all(client.clone()), config).default_backoff().applied_objects();
        Self(tokio::spawn(pods.for_each_concurrent(32, move |object| {
            let (client, script) = (client.clone(), script.clone());
            async move {
                if let Ok(object) = object {
                    let _ = play(client, object, &*script).await;
                }
            }
        })))
    }
}

impl Drop for Kubelets {
    fn drop(&mut self) {
        self.0.abort();
    }
}

/// Writes name the version that was seen, so one that is out of date fails, and the newer event is played instead.
async fn play(client: Client, object: PodObject, script: &(impl Fn(&Pod) -> Script + Sync)) -> kube::Result<()> {
    let version = object.metadata.resource_version.clone();
    let pod = Pod::from(object);
    let api = Api::<PodObject>::namespaced(client, &pod.namespace);
    let may_run = pod.task.as_ref().is_none_or(|task| matches!(task.orders.mode, Mode::Run(_)));
    let told_to_end = pod.deleted.is_some() || pod.task.as_ref().is_some_and(|task| task.is_expired());
    let is_up = pod.task.as_ref().map_or(pod.ready, |task| task.main == Main::Running);
    let status = match script(&pod) {
        Script::Ignore => return Ok(()),
        Script::Vanish if is_up => return Ok(()),
        _ if pod.finished && pod.deleted.is_some() => {
            let only_this = Preconditions { uid: Some(pod.uid.as_str().into()), resource_version: None };
            return api
                .delete(&pod.name, &DeleteParams::default().grace_period(0).preconditions(only_this))
                .await
                .map(drop);
        }
        _ if pod.finished => return Ok(()),
        _ if told_to_end => ended(&Verdict::Terminated),
        Script::Stall if pod.task.as_ref().is_some_and(|task| task.acknowledged) => return Ok(()),
        Script::Stall => status("Pending", &json!({"waiting": {"reason": "PodInitializing"}})),
        _ if !is_up => status("Running", &json!({"running": {}})),
        Script::End(verdict) if may_run => ended(&verdict),
        _ => return Ok(()),
    };
    let patch = json!({"metadata": {"resourceVersion": version}, "status": status});
    api.patch_status(&pod.name, &PatchParams::default(), &Patch::Strategic(patch)).await.map(drop)
}

pub fn ended(verdict: &Verdict) -> Value {
    let (phase, code) = if matches!(verdict, Verdict::Succeeded(_)) { ("Succeeded", 0) } else { ("Failed", 1) };
    status(phase, &json!({"terminated": {"exitCode": code, "message": json!(verdict).to_string()}}))
}

fn status(phase: &str, state: &Value) -> Value {
    let ready = phase == "Running";
    json!({
        "phase": phase,
        "conditions": [{"type": "Ready", "status": if ready { "True" } else { "False" }, "lastTransitionTime": jiff::Timestamp::now()}],
        "containerStatuses": [{"name": "main", "image": "", "imageID": "", "ready": ready, "restartCount": 0, "state": state}],
    })
}
