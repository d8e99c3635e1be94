//! Keeps the safety record in a ConfigMap, so that it survives a restart.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tracing::warn;

use super::{Live, describe};
use crate::{api::names::SCHEDULER, policy::safety::SafetyRecord};

const NAME: &str = "evenkeel-node-safety";
/// A new format gets a new key.
const KEY: &str = "nodes.v1.json";
const SAVE_EVERY: Duration = Duration::from_secs(5);

/// A record that cannot be read is started afresh, since it only weighs on scores.
pub async fn load(client: &Client, namespace: &str) -> kube::Result<SafetyRecord> {
    let stored = Api::<ConfigMap>::namespaced(client.clone(), namespace).get_opt(NAME).await?;
    let Some(json) = stored.and_then(|map| map.data?.remove(KEY)) else { return Ok(SafetyRecord::default()) };
    Ok(serde_json::from_str(&json).unwrap_or_else(|error| {
        warn!(%error, "the ConfigMap {NAME} is damaged: every node starts as safe");
        SafetyRecord::default()
    }))
}

/// Runs for ever.
pub async fn keep_saved(live: Arc<Live>, namespace: String) {
    let api = Api::<ConfigMap>::namespaced(live.clients.requests.clone(), &namespace);
    let mut saved = live.view.lock().safety.clone();
    loop {
        tokio::time::sleep(SAVE_EVERY).await;
        let record = {
            let safety = &mut live.view.lock().safety;
            if *safety == saved {
                continue;
            }
            safety.forget_old(Timestamp::now());
            safety.clone()
        };
        // Not through a `Value`, whose tree takes ten times the memory of the text.
        let data = json!({KEY: serde_json::to_string(&record).expect("names and numbers are valid JSON")});
        let map = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": NAME}, "data": data});
        match api.patch_metadata(NAME, &PatchParams::apply(SCHEDULER).force(), &Patch::Apply(map)).await {
            Ok(_) => saved = record,
            Err(error) => warn!(error = describe(&error), "cannot save the nodes' safety record"),
        }
    }
}
