use std::time::Duration;

use evenkeel::model::{FitCheck, Pod};
use evenkeel_e2e::{
    bare::{Server, proxy::Proxy},
    objects::*,
    until,
};
use serde_json::Value;

use crate::plane_with_nodes;

/// Every fourth pod has a volume that only kube-scheduler can judge. Rules that depend on other pods are on both kinds.
fn contender(index: usize) -> Value {
    let mut pod = pod(&format!("p{index:03}"), ["100m", "250m", "400m"][index % 3], "10Mi");
    if index.is_multiple_of(4) {
        pod = pod.with("spec: {volumes: [{name: v, csi: {driver: example.com}}]}");
    }
    match index % 25 {
        0 => pod.with(
            "{metadata: {labels: {app: shy}}, spec: {affinity: {podAntiAffinity: {requiredDuringSchedulingIgnoredDuringExecution:
             [{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: shy}}}]}}}}",
        ),
        1 => pod.with(
            "{metadata: {labels: {app: even}}, spec: {topologySpreadConstraints: [{maxSkew: 1, whenUnsatisfiable: DoNotSchedule,
             topologyKey: topology.kubernetes.io/zone, labelSelector: {matchLabels: {app: even}}}]}}",
        ),
        2 => {
            pod["spec"]["containers"][0]["ports"] = yaml("[{containerPort: 80, hostPort: 80}]");
            pod
        }
        _ => pod,
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn both_paths_on_a_nearly_full_cluster_through_a_leader_change_break_no_rule_and_leave_no_pod_behind() {
    let plane = plane_with_nodes(30).await;
    // These could be preempted by any contender, to no avail: they free nothing.
    plane.kubectl("create priorityclass low --value=-1");
    let bait =
        |index| ballast(&format!("bait{index}"), &format!("n{index}"), "0", "0").with("spec: {priorityClassName: low}");
    plane.create((0..30).map(bait)).await;
    plane.create((0..300).map(contender)).await;

    // The first leader dies with binds in flight, some of which still land.
    let proxy = Proxy::start(&plane).await;
    proxy.interference().writes_left = Some(150);
    let first = Server::start(&plane, &proxy.kubeconfig, &[]).await;
    let scheduler = plane.scheduler_for(&first);
    until("the first leader is cut off", async || (proxy.interference().writes_left == Some(0)).then_some(())).await;
    drop((first, scheduler));
    let (second, _scheduler) = plane.evenkeel(&[]).await;
    for batch in (300..520).collect::<Vec<_>>().chunks(20) {
        plane.create(batch.iter().copied().map(contender)).await;
        tokio::time::sleep(Duration::from_millis(100)).await;
    }

    let (cluster, pods) = until("no pod that fits is left waiting", async || {
        let (cluster, pods) = plane.snapshot().await;
        let is_stuck = |pod: &Pod| !cluster.ids().any(|id| FitCheck::new(&cluster, pod).may_fit(id));
        pods.iter().all(|pod| pod.node.is_some() || is_stuck(pod)).then_some((cluster, pods))
    })
    .await;

    assert!(pods.len() == 550 && pods.iter().all(|pod| pod.deleted.is_none()), "a victim was preempted");
    assert!(pods.iter().any(|pod| pod.node.is_none()), "the cluster must be full");
    let mut even = [0i32; 2];
    for slot in cluster.ids().map(|id| &cluster[id]) {
        let count =
            |app: &str| slot.pods.iter().filter(|pod| pod.labels.get("app").is_some_and(|label| label == app)).count();
        assert!(slot.requested.cpu <= 4000, "{} is overfilled", slot.name);
        assert!(count("shy") <= 1 && slot.pods.iter().filter(|pod| !pod.rules.host_ports.is_empty()).count() <= 1);
        even[usize::from(slot.label("topology.kubernetes.io/zone") == Some("a"))] += count("even") as i32;
    }
    assert!(even[0].abs_diff(even[1]) <= 1, "{even:?}");
    let binds = |labels: &str| second.metric(&format!("evenkeel_binds_total{{{labels}"));
    assert!(binds("path=\"direct\",result=\"bound\"") > 0.0 && binds("path=\"extender\",result=\"bound\"") > 0.0);
    until("the ledger is empty", async || (second.metric("evenkeel_reservations") == 0.0).then_some(())).await;
    assert_eq!(
        binds("path=\"direct\",result=\"refused\"") + binds("path=\"extender\",result=\"refused\""),
        0.0,
        "a pod was bound twice"
    );
}
