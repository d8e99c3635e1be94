use std::collections::BTreeMap;

use evenkeel_e2e::{
    bare::{ControlPlane, Server, kubelet::*},
    objects::*,
    pass,
    process::Daemon,
    until,
};
use serde_json::Value;

use crate::plane_with_nodes;

const ZONE: &str = "topology.kubernetes.io/zone";

/// Evenkeel, the controllers of Deployments and budgets, and kubelets. Pods may move at any age.
struct Running {
    server: Server,
    _rest: (Daemon, Daemon, Kubelets),
}

impl Running {
    async fn start(plane: &ControlPlane, flags: &[&str]) -> Self {
        let (server, scheduler) = plane.evenkeel(&[&["--least-age=0"], flags].concat()).await;
        let controllers = plane.controllers("deployment,replicaset,statefulset,disruption", &["--kube-api-qps=200"]);
        Self { server, _rest: (scheduler, controllers, Kubelets::start(&plane.client, |_| Script::Run)) }
    }

    fn moves(&self, result: &str) -> usize {
        self.server.metric(&format!("evenkeel_moves_total{{result=\"{result}\"}}")) as usize
    }

    /// Lets several rounds pass, and checks that they evict nothing.
    async fn assert_settled_after(&self, evictions: usize) {
        pass(4).await;
        assert_eq!(self.moves("evicted"), evictions);
    }
}

async fn deploy(plane: &ControlPlane, name: &str, replicas: usize, pod: &Value) {
    plane.apply(&deployment(name, replicas, pod));
    until("the replicas are ready", async || (plane.ready(&format!("app={name}")).await == replicas).then_some(()))
        .await;
}

fn replica() -> Value {
    pod("", "250m", "256Mi")
}

/// As the node controller would. `nodes` are split at spaces, and none is open while another is lost.
fn set_reachable(plane: &ControlPlane, nodes: &str, reachable: bool) {
    let (status, undo) = if reachable { ("True", "-") } else { ("Unknown", "") };
    let patch = format!(r#"{{"status":{{"conditions":[{{"type":"Ready","status":"{status}"}}]}}}}"#);
    let mut steps = [
        format!("taint node {nodes} node.kubernetes.io/unreachable:NoSchedule{undo}"),
        format!("patch node {nodes} --subresource status --patch {patch}"),
    ];
    steps.rotate_left(reachable.into());
    steps.iter().for_each(|step| drop(plane.kubectl(step)));
}

#[tokio::test(flavor = "multi_thread")]
async fn p1_a_node_that_fails_and_returns_gets_its_share_back_within_the_budget() {
    let plane = ControlPlane::start().await;
    plane.create((0..3).map(|index| node(&format!("n{index}"), "a", "4", "4Gi"))).await;
    let running = Running::start(&plane, &[]).await;
    deploy(&plane, "web", 24, &replica()).await;
    plane.until_even("", 24, 3).await;
    let before = running.moves("evicted");

    set_reachable(&plane, "n0", false);
    plane.until_even("", 24, 2).await;
    assert_eq!(running.moves("evicted") - before, 8);

    plane.kubectl("create poddisruptionbudget web --selector app=web --min-available 23");
    plane.kubectl("wait poddisruptionbudget web --for jsonpath={.status.disruptionsAllowed}=1 --timeout 1m");
    set_reachable(&plane, "n0", true);
    let never_below_budget = async {
        loop {
            assert!(plane.ready("").await >= 23);
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    };
    tokio::select! { () = plane.until_even("", 24, 3) => {}, () = never_below_budget => {} }
    running.assert_settled_after(before + 16).await;
    assert!(plane.until_event("Rebalanced").await.starts_with("moving from"));
    assert!(running.server.metric("evenkeel_balance") > 0.999 && running.server.metric("evenkeel_reservations") == 0.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_budget_of_zero_blocks_its_own_workload_and_no_other() {
    let plane = plane_with_nodes(1).await;
    let running = Running::start(&plane, &[]).await;
    deploy(&plane, "a-guarded", 6, &replica()).await;
    deploy(&plane, "free", 6, &replica()).await;
    plane.kubectl("create poddisruptionbudget none --selector app=a-guarded --max-unavailable 0");
    plane.create([node("new", "a", "4", "4Gi")]).await;

    plane.until_even("", 12, 2).await;
    assert_eq!(plane.counts("app=a-guarded").await, [("n0".into(), 6)].into());
    assert!(running.moves("blocked") > 0 && plane.until_event("RebalanceBlocked").await.contains("disruption budget"));
}

#[tokio::test(flavor = "multi_thread")]
async fn replica_that_prefers_the_pods_on_its_node_is_not_moved() {
    let plane = plane_with_nodes(1).await;
    plane.create([ballast("friend", "n0", "0", "0").with("metadata: {labels: {app: friend}}")]).await;
    let running = Running::start(&plane, &[]).await;
    let near_friend = "spec: {affinity: {podAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 100,
        podAffinityTerm: {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: friend}}}}]}}}";
    deploy(&plane, "web", 10, &replica().with(near_friend)).await;
    plane.create([node("new", "a", "4", "4Gi")]).await;
    running.assert_settled_after(0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn p2_a_replacement_that_lands_elsewhere_makes_the_rebalancer_back_off() {
    let plane = plane_with_nodes(1).await;
    let running = Running::start(&plane, &[]).await;
    deploy(&plane, "web", 10, &replica()).await;
    // From now on its pods are made with a rule that the running ones lack.
    let set = plane.kubectl("get replicaset --output name");
    plane.kubectl("delete deployment web --cascade=orphan --wait=false");
    let pinned = r#"{"spec":{"template":{"spec":{"nodeSelector":{"kubernetes.io/hostname":"n0"}}}}}"#;
    plane.kubectl(&format!("patch {} --patch {pinned}", set.trim()));
    plane.create([node("new", "a", "4", "4Gi")]).await;

    assert!(plane.until_event("RebalanceAstray").await.contains("meant for new"));
    running.assert_settled_after(1).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn p3_p5_nothing_moves_to_a_node_that_will_not_have_it_and_a_single_replica_stays() {
    let plane = plane_with_nodes(1).await;
    let running = Running::start(&plane, &[]).await;
    let in_a = replica().with(&format!("spec: {{nodeSelector: {{{ZONE}: a}}}}"));
    deploy(&plane, "web", 8, &in_a).await;
    deploy(&plane, "single", 1, &replica()).await;
    plane
        .create([
            node("tainted", "a", "4", "4Gi").with("spec: {taints: [{key: k, effect: NoSchedule}]}"),
            node("cordoned", "a", "4", "4Gi").with("spec: {unschedulable: true}"),
            // The single replica alone could go here.
            node("excluded", "b", "4", "4Gi"),
        ])
        .await;
    running.assert_settled_after(0).await;
    plane.kubectl("uncordon cordoned");
    plane.until_even("", 9, 2).await;
    assert_eq!(plane.counts("app=single").await, [("n0".into(), 1)].into());
}

#[tokio::test(flavor = "multi_thread")]
async fn p4_with_a_zone_down_a_hard_spread_loses_nothing_from_the_surviving_zone() {
    let plane = plane_with_nodes(2).await;
    let running = Running::start(&plane, &[]).await;
    let spread = format!(
        "spec: {{topologySpreadConstraints: [{{maxSkew: 1, topologyKey: {ZONE}, whenUnsatisfiable: DoNotSchedule,
         labelSelector: {{matchLabels: {{app: web}}}}}}]}}"
    );
    deploy(&plane, "web", 3, &pod("", "1", "1Gi").with(&spread)).await;
    let before = plane.counts("").await;
    assert_eq!(before["n0"], 2);

    set_reachable(&plane, "n1", false);
    running.assert_settled_after(0).await;
    assert_eq!(plane.counts("").await, before);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_regions_replicas_go_to_the_least_loaded_zones_elsewhere_and_return_with_it() {
    let plane = ControlPlane::start().await;
    let names = ["east-a", "east-b", "west-a", "west-b", "north-a", "north-b"];
    let in_region = |name: &str| {
        let region = name.split('-').next().unwrap();
        node(name, name, "4", "4Gi").with(&format!("metadata: {{labels: {{topology.kubernetes.io/region: {region}}}}}"))
    };
    plane.create(names.map(in_region)).await;
    let running = Running::start(&plane, &[]).await;
    deploy(&plane, "web", 36, &replica()).await;
    plane.until_even("", 36, 6).await;
    let before = running.moves("evicted");

    set_reachable(&plane, "east-a east-b", false);
    plane.until_even("", 36, 4).await;
    assert!(plane.events("Rebalanced").await.iter().any(|text| text.contains("nearest room is on another region")));
    running.assert_settled_after(before + 12).await;

    set_reachable(&plane, "east-a east-b", true);
    plane.until_even("", 36, 6).await;
    running.assert_settled_after(before + 24).await;
    assert!(running.server.metric("evenkeel_imbalance{level=\"region\"}") < 1e-9);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dry_run_only_says_what_it_would_move() {
    let plane = plane_with_nodes(1).await;
    let running = Running::start(&plane, &["--rebalance=dry-run"]).await;
    deploy(&plane, "web", 10, &replica()).await;
    plane.create([node("new", "a", "4", "4Gi")]).await;
    assert!(plane.until_event("RebalanceDryRun").await.starts_with("would move from n0 to new"));
    running.assert_settled_after(0).await;
    assert_eq!((running.moves("dry_run"), plane.counts("").await), (5, BTreeMap::from([("n0".into(), 10)])));
    assert!(running.server.metric("evenkeel_imbalance{level=\"node\"}") > 0.6);
}

#[tokio::test(flavor = "multi_thread")]
async fn waiting_standbys_move_and_primaries_never_do() {
    let plane = plane_with_nodes(2).await;
    let running = Running::start(&plane, &["--batch-age=0"]).await;
    plane.apply(&job(
        "job",
        "tasks: [{name: a, items: [1, 2, 3, 4], resources: {requests: {cpu: 750m, memory: 768Mi}}}]",
    ));
    until("all copies run", async || (plane.ready("").await == 8).then_some(())).await;
    plane.create([node("a2", "a", "4", "4Gi"), node("b2", "b", "4", "4Gi")]).await;

    plane.until_even("", 8, 4).await;
    running.assert_settled_after(4).await;
    let status = plane.status("job").await.unwrap();
    assert!(status.failovers == 0 && status.tasks.iter().all(|task| task.live[0].number == 1 && task.live.len() == 2));
}

#[tokio::test(flavor = "multi_thread")]
async fn short_lived_pods_of_any_kind_move_no_service() {
    let plane = plane_with_nodes(0).await;
    plane.create((0..3).map(|index| node(&format!("n{index}"), "a", "4", "4Gi"))).await;
    let running = Running::start(&plane, &[]).await;
    deploy(&plane, "web", 24, &replica()).await;
    let owner =
        "metadata: {ownerReferences: [{apiVersion: batch/v1, kind: Job, name: batch, uid: batch, controller: true}]}";
    for fields in [owner, "{}"] {
        plane.create([ballast("visitor", "n0", "1500m", "1536Mi").with(fields)]).await;
        running.assert_settled_after(0).await;
        plane.kubectl("delete pod visitor");
    }
    running.assert_settled_after(0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn balance_moves_wait_until_a_drain_has_finished() {
    let plane = plane_with_nodes(2).await;
    let running = Running::start(&plane, &[]).await;
    deploy(&plane, "web", 20, &replica()).await;
    plane.kubectl("cordon n1");
    plane.create([node("new", "a", "4", "4Gi")]).await;
    running.assert_settled_after(0).await;

    plane.kubectl("drain n1 --timeout 2m");
    plane.create([node("newer", "a", "4", "4Gi")]).await;
    plane.until_even("app=web", 20, 3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn budget_does_not_keep_an_unready_replica_on_a_dead_node() {
    let plane = plane_with_nodes(3).await;
    let _components = (plane.evenkeel(&[]).await, plane.controllers("deployment,replicaset,disruption", &[]));
    let kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    deploy(&plane, "web", 1, &replica()).await;
    plane.kubectl("create poddisruptionbudget web --selector app=web --min-available 1");
    plane.kubectl("wait poddisruptionbudget web --for jsonpath={.status.currentHealthy}=1 --timeout 1m");
    drop(kubelets);

    // The node controller marks the pods of an unreachable node as not ready.
    let pod = plane.pods("app=web").await.remove(0);
    let not_ready = r#"{"status":{"conditions":[{"type":"Ready","status":"False"}]}}"#;
    plane.kubectl(&format!("patch pod {} --subresource status --patch {not_ready}", pod.metadata.name.unwrap()));
    let dead_node = pod.spec.unwrap().node_name.unwrap();
    set_reachable(&plane, &dead_node, false);
    let is_elsewhere = async || plane.counts("app=web").await.into_keys().find(|node| *node != dead_node);
    until("the replica is on another node", is_elsewhere).await;
}
