//! The fit check against the real kube-scheduler, whose verdicts an extender records.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use axum::{Json, Router, routing::post};
use evenkeel::model::{FitCheck, Misfit};
use evenkeel_e2e::{api::Kube, bare::ControlPlane, objects::*, until};
use parking_lot::Mutex;
use rand::{SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use serde_json::{Value, json};

use crate::dice::Dice;

type Offers = Arc<Mutex<HashMap<String, BTreeSet<String>>>>;

/// A kube-scheduler configuration whose extender notes the feasible nodes, and accepts none.
async fn recording(offers: Offers) -> Value {
    let record = async move |Json(request): Json<Value>| {
        let nodes = serde_json::from_value(request["NodeNames"].clone()).unwrap();
        offers.lock().insert(request["Pod"]["metadata"]["name"].as_str().unwrap().into(), nodes);
        Json(json!({"NodeNames": []}))
    };
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let extender = json!({"urlPrefix": format!("http://{}", listener.local_addr().unwrap()), "filterVerb": "filter", "nodeCacheCapable": true});
    tokio::spawn(async { axum::serve(listener, Router::new().route("/filter", post(record))).await });
    scheduler_config().with(&json!({"extenders": [extender], "clientConnection": {"qps": 1000}}).to_string())
}

#[tokio::test(flavor = "multi_thread")]
async fn the_fit_check_allows_exactly_what_kube_scheduler_does_wherever_it_can_judge() {
    let plane = ControlPlane::start().await;
    plane.kubectl("create namespace other");
    let other = Kube { namespace: "other".into(), ..Kube::clone(&plane) };
    let (mut dice, offers, mut misfits) = (Dice(SmallRng::seed_from_u64(1)), Offers::default(), BTreeSet::new());
    for round in 0..4 {
        let names: Vec<_> = (0..6 + 4 * round).map(|index| format!("n{round}-{index}")).collect();
        plane.create(names.iter().map(|name| dice.node(name)).collect::<Vec<_>>()).await;
        for kube in [&*plane, &other] {
            let mut load = |index| {
                let node = names.choose(&mut dice.0).unwrap();
                dice.pod(&format!("load{round}-{index}"), Some(node))
            };
            kube.create((0..names.len()).map(&mut load).collect::<Vec<_>>()).await;
        }
        plane.create((0..120).map(|index| dice.pod(&format!("probe{round}-{index}"), None)).collect::<Vec<_>>()).await;

        let _scheduler = plane.scheduler(recording(offers.clone()).await);
        let (cluster, pods) = until("kube-scheduler has tried every pod", async || {
            let (cluster, pods) = plane.snapshot().await;
            pods.iter().all(|pod| pod.node.is_some() || pod.unschedulable.is_some()).then_some((cluster, pods))
        })
        .await;

        for pod in pods.iter().filter(|pod| pod.name.starts_with(&format!("probe{round}"))) {
            let (fit, feasible) =
                (FitCheck::new(&cluster, pod), offers.lock().get(&*pod.name).cloned().unwrap_or_default());
            for id in cluster.ids() {
                let (ours, node) = (fit.on(id), &*cluster[id].name);
                let is_unknown = ours.as_ref().is_err_and(Misfit::is_unknown);
                assert!(is_unknown || ours.is_ok() == feasible.contains(node), "{ours:?} on {node} for {pod:#?}");
                misfits.insert(format!("{ours:?}"));
            }
        }
    }
    for verdict in [
        "Ok",
        "Cordoned",
        "NotSelected",
        "Taint",
        "Cpu",
        "Memory",
        "Pods",
        "gpu",
        "storage",
        "HostPort",
        "Anti",
        "Spread",
        "Unknown",
    ] {
        assert!(misfits.iter().any(|seen| seen.contains(verdict)), "no case of {verdict}");
    }
}
