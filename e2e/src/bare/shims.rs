//! Plays shims that report: each with its pod's own token and connection, and a task that never ends.

use std::{collections::HashMap, sync::Arc};

use axum::{body::Body, http::Request};
use evenkeel::{
    api::names::AUDIENCE,
    model::{Main, Name, Pod, wire::PodObject},
};
use evenkeel_shim::protocol::{Activity, HEARTBEAT, Mode, Reply, Report};
use futures::StreamExt;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use k8s_openapi::api::{authentication::v1::TokenRequest, core::v1::ServiceAccount};
use kube::Api;
use kube_runtime::{WatchStreamExt, watcher};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    sync::watch,
    task::{AbortHandle, JoinSet},
};

use super::Server;
use crate::api::Kube;

struct Shim {
    task: AbortHandle,
    /// What it was last told.
    mode: watch::Receiver<Mode>,
}

pub struct Shims {
    by_pod: Arc<Mutex<HashMap<Name, Shim>>>,
    _starter: JoinSet<()>,
}

impl Shims {
    /// Starts one for each selected pod, once its kubelet shows it running.
    pub fn start(kube: &Kube, server: &Server, selector: &str) -> Self {
        let by_pod = Arc::new(Mutex::new(HashMap::new()));
        let (known, accounts, url) = (by_pod.clone(), kube.api(), server.report_url());
        let pods = watcher(kube.api::<PodObject>(), watcher::Config::default().labels(selector));
        let (mut starter, mut tasks) = (JoinSet::new(), JoinSet::new());
        starter.spawn(pods.default_backoff().applied_objects().for_each(move |object| {
            let is_up = |pod: &Pod| pod.task.as_ref().is_some_and(|task| task.main == Main::Running);
            if let Some(pod) = object.ok().map(Pod::from).filter(is_up) {
                known.lock().entry(pod.name.clone()).or_insert_with(|| {
                    let (told, mode) = watch::channel(Mode::Hold);
                    Shim { task: tasks.spawn(report(accounts.clone(), url.clone(), pod.name, told)), mode }
                });
            }
            async {}
        }));
        Self { by_pod, _starter: starter }
    }

    pub fn silence(&self, pod: &str) {
        self.by_pod.lock()[pod].task.abort();
    }

    /// Returns false if it is told to die instead.
    pub async fn until_running(&self, pod: &str) -> bool {
        let mut mode = self.by_pod.lock()[pod].mode.clone();
        mode.wait_for(|mode| matches!(mode, Mode::Run(_))).await.is_ok()
    }
}

async fn report(accounts: Api<ServiceAccount>, url: String, pod: Name, told: watch::Sender<Mode>) {
    let spec = json!({"audiences": [AUDIENCE], "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod}});
    let request = json!({"spec": spec});
    let token = loop {
        match accounts.create_subresource::<_, TokenRequest>("token", "default", &Default::default(), &request).await {
            Ok(TokenRequest { status: Some(status), .. }) => break status.token,
            _ => tokio::time::sleep(HEARTBEAT).await,
        }
    };
    let client = Client::builder(TokioExecutor::new()).build_http();
    let (mut report, mut clock) = (Report::default(), tokio::time::interval(HEARTBEAT));
    clock.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
    while *told.borrow() != Mode::Die {
        clock.tick().await;
        report.beat += 1;
        let request = Request::post(&url).header("authorization", format!("Bearer {token}"));
        let Ok(response) = client.request(request.body(json!(report).to_string()).unwrap()).await else { continue };
        let body = axum::body::to_bytes(Body::new(response.into_body()), usize::MAX).await.unwrap_or_default();
        if let Ok(Reply { orders, .. }) = serde_json::from_slice(&body) {
            report.activity = if matches!(orders.mode, Mode::Run(_)) { Activity::Running } else { Activity::Unstarted };
            told.send_replace(orders.mode);
        }
    }
}
