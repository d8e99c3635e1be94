//! What the server and kube-scheduler hold in memory for the same cluster.

use std::time::Instant;

use evenkeel_e2e::{
    bare::Server,
    objects::{self, With},
    pass,
};
use serde_json::{Value, json};

use super::plane_with_nodes;
use crate::{row, table::heading};

const PODS_PER_NODE: usize = 30;
const REPLICAS: usize = 10;

/// A small pod of a Deployment.
fn replica(template: &Value, index: usize, nodes: usize) -> Value {
    let (mut pod, app) = (template.clone(), format!("service-{}", index / REPLICAS));
    let (owner, uid) = (format!("{app}-7d4b9c8f65"), format!("00000000-0000-0000-0000-{:012}", index / REPLICAS));
    pod["metadata"] = json!({
        "name": format!("{owner}-{:05}", index % REPLICAS),
        "labels": {"app.kubernetes.io/name": app, "app.kubernetes.io/version": "1.4.2", "pod-template-hash": "7d4b9c8f65"},
        "ownerReferences": [{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": owner, "uid": uid, "controller": true}],
    });
    pod["spec"]["nodeName"] = format!("n{}", index % nodes).into();
    pod
}

pub async fn run(sizes: Vec<usize>) {
    let columns = ["Nodes", "Pods", "Server", "Ready after", "kube-scheduler", "Ready after", "Share", "Whole pod"];
    heading("Peak memory", &columns);
    for nodes in sizes {
        let plane = plane_with_nodes(nodes).await;
        let template = objects::pod("", "1", "4Gi");
        plane.create((0..nodes * PODS_PER_NODE).map(|index| replica(&template, index, nodes))).await;

        plane.create([template.clone().with("metadata: {name: first}")]).await;
        let began = Instant::now();
        let stock = plane.scheduler(objects::scheduler_config());
        plane.node_of("first").await;
        let stock_ready = began.elapsed();

        let began = Instant::now();
        let server = Server::start(&plane, &plane.service_account(), &[]).await;
        server.until_leading().await;
        let ready = began.elapsed();
        // Long enough for the rebalancer to have planned.
        pass(15).await;
        let (own, theirs) = (server.process().peak_mebibytes(), stock.peak_mebibytes());

        drop(stock);
        plane
            .create([template.with("{metadata: {name: second}, spec: {volumes: [{name: v, csi: {driver: d}}]}}")])
            .await;
        let beside = plane.scheduler_for(&server);
        plane.node_of("second").await;
        row!(
            nodes,
            nodes * PODS_PER_NODE,
            format!("{own:.0} MiB"),
            format!("{ready:.1?}"),
            format!("{theirs:.0} MiB"),
            format!("{stock_ready:.1?}"),
            format!("{:.2}", own / theirs),
            format!("{:.0} MiB", server.process().peak_mebibytes() + beside.peak_mebibytes())
        );
    }
}
