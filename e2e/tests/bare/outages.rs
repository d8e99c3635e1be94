use std::time::Duration;

use evenkeel::api::{JobPhase, Outcome};
use evenkeel_e2e::{
    bare::{Server, kubelet::*, proxy::Proxy},
    objects::*,
    pass, until, until_within,
};
use evenkeel_shim::protocol::Verdict;
use serde_json::json;

use crate::{attempt_of, plane_with_nodes};

fn pods_created(proxy: &Proxy) -> usize {
    proxy.interference().writes.iter().filter(|write| *write == "POST /api/v1/namespaces/default/pods").count()
}

#[tokio::test(flavor = "multi_thread")]
async fn each_attempt_is_created_once_while_watches_lag() {
    let plane = plane_with_nodes(1).await;
    let proxy = Proxy::start(&plane).await;
    let server = Server::start(&plane, &proxy.kubeconfig, &[]).await;
    let _running = (plane.scheduler_for(&server), Kubelets::start(&plane.client, |_| Script::succeed()));
    plane.apply(&job("job", "{suspend: true, tasks: [{name: a}]}"));
    plane.until_status("job", "it is taken up", |_| true).await;
    // Longer than the controller waits for a write to show, and shorter than it waits for a silent watch.
    proxy.interference().watch_lag = Duration::from_secs(15);
    plane.kubectl(r#"patch ftj job --type merge --patch {"spec":{"suspend":false}}"#);

    // The controller has yet to see its pod, and will still see it for 15 s after it is gone.
    let succeeded = "get pods --field-selector status.phase=Succeeded --output name";
    until("the pod succeeds", async || plane.try_kubectl(succeeded, "").ok().filter(|pods| !pods.is_empty())).await;
    plane.kubectl("delete pods --all --wait=false");
    let status = plane.until_ended("job", JobPhase::Complete).await;
    until("the pod is gone", async || plane.pods("").await.is_empty().then_some(())).await;
    pass(12).await;
    assert_eq!((status.tasks[0].attempts, pods_created(&proxy)), (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn j8_a_success_whose_pod_is_deleted_while_the_operator_is_down_is_recorded() {
    let plane = plane_with_nodes(2).await;
    let (mut server, _scheduler) = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    plane.apply(&job("job", "tasks: [{name: a}]"));
    let (primary, _) = plane.until_protected("job").await;
    plane.wait_for_run_orders(&primary.pod).await;

    server.kill();
    let status = json!({"status": ended(&Verdict::Succeeded([("rows".into(), "42".into())].into()))});
    plane.kubectl(&format!("patch pod {} --subresource status --type merge --patch {status}", primary.pod));
    plane.kubectl(&format!("delete pod {} --wait=false", primary.pod));
    server.restart().await;

    let task = plane.until_ended("job", JobPhase::Complete).await.tasks.remove(0);
    assert_eq!((task.winner, task.attempts, task.outputs["rows"].as_str()), (Some(1), 2, "42"));
    until("both pods are gone", async || plane.pods("").await.is_empty().then_some(())).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn j9_an_operator_killed_after_every_single_write_reaches_the_same_result() {
    let plane = plane_with_nodes(3).await;
    let proxy = Proxy::start(&plane).await;
    let mut server = Server::start(&plane, &proxy.kubeconfig, &["--direct-binding=false"]).await;
    // Binds go through a second kube-scheduler, so that its back-off does not set the pace.
    let _scheduler = plane.scheduler(scheduler_config());
    let _kubelets = Kubelets::start(&plane.client, |pod| match attempt_of(pod) {
        ("a", 1) => Script::End(Verdict::Terminated),
        (_, number) => Script::End(Verdict::Succeeded([("by".into(), number.to_string())].into())),
    });
    proxy.interference().writes_left = Some(1);
    plane.apply(&job("job", "tasks: [{name: a}, {name: b, inputs: [{name: BY, task: a, output: by}]}]"));

    let mut kills = 0;
    let finished = async || {
        if proxy.interference().writes_left == Some(0) {
            server.kill();
            proxy.interference().writes_left = Some(1);
            server.restart().await;
            kills += 1;
        }
        let pods = plane.pods("").await;
        let is_tidy = pods.len() == 2 && pods.iter().all(|pod| pod.metadata.finalizers.is_none());
        plane.status("job").await.filter(|status| status.phase == JobPhase::Complete && is_tidy)
    };
    let status = until_within(Duration::from_secs(300), "the job is complete and tidy", finished).await;
    assert!(kills > 15, "only {kills} kills");
    let (a, b) = (&status.tasks[0], &status.tasks[1]);
    assert_eq!((a.losses, a.history[0].outcome, b.winner, b.losses), (1, Outcome::Lost, Some(1), 0));
    assert!(pods_created(&proxy) as u32 <= a.attempts + b.attempts);
    let input = "get pods --selector evenkeel.dev/task=b --output jsonpath={..env[?(@.name==\"BY\")].value}";
    assert_eq!(plane.kubectl(input), a.winner.unwrap().to_string());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_api_outage_that_expires_the_watches_is_survived() {
    let mut plane = plane_with_nodes(2).await;
    plane.create([ballast("gone", "n0", "3", "3Gi"), ballast("stays", "n1", "1", "1Gi")]).await;
    let proxy = Proxy::start(&plane).await;
    let server = Server::start(&plane, &proxy.kubeconfig, &[]).await;
    server.until_leading().await;

    // The deletion never reaches the watch, and the restarted API server has no history to resume it from.
    proxy.interference().watch_lag = Duration::from_secs(3600);
    plane.kubectl("delete pod gone");
    plane.stop_api_server();
    proxy.cut_watches();
    pass(5).await;
    plane.start_api_server().await;

    let _running = (plane.scheduler_for(&server), Kubelets::start(&plane.client, |_| Script::succeed()));
    plane.apply(&job("job", "tasks: [{name: a, backup: Cold}]"));
    let status = plane.until_ended("job", JobPhase::Complete).await;
    plane.kubectl("delete pod stays");
    plane.create([pod("big", "3", "3Gi").with("spec: {nodeSelector: {kubernetes.io/hostname: n0}}")]).await;
    assert_eq!((plane.node_of("big").await.as_str(), status.failovers), ("n0", 0));
}
