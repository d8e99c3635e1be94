//! Stalled connections, lost responses and flow control between the server and the API server.

use evenkeel::api::{JobPhase, Role};
use evenkeel_e2e::{
    bare::{ControlPlane, Server, kubelet::*, proxy::Proxy},
    objects::*,
    pass,
    process::{output, program},
    until,
};
use evenkeel_shim::protocol::{Report, Verdict};
use serde_json::json;

use crate::{attempt_of, plane_with_nodes, refusals::deny_creation};

#[tokio::test(flavor = "multi_thread")]
async fn unanswered_list_and_silent_watches_are_reopened() {
    let plane = plane_with_nodes(2).await;
    let proxy = Proxy::start(&plane).await;
    proxy.interference().stalls_next_pod_list = true;
    let server = Server::start(&plane, &proxy.kubeconfig, &[]).await;
    server.until_leading().await;

    let _components = (plane.scheduler_for(&server), Kubelets::start(&plane.client, |_| Script::succeed()));
    proxy.stall_watches();
    plane.apply(&job("job", "tasks: [{name: a}]"));
    plane.until_ended("job", JobPhase::Complete).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn status_write_that_commits_and_times_out_still_emits_its_event() {
    let plane = plane_with_nodes(2).await;
    let proxy = Proxy::start(&plane).await;
    proxy.interference().time_out_after_forwarding = Some(r#""failovers":1"#.into());
    let server = Server::start(&plane, &proxy.kubeconfig, &[]).await;
    let _scheduler = plane.scheduler_for(&server);
    let _kubelets = Kubelets::start(&plane.client, |pod| match attempt_of(pod).1 {
        1 => Script::End(Verdict::Terminated),
        _ => Script::succeed(),
    });
    plane.apply(&job("job", "tasks: [{name: a, backup: Cold}]"));
    plane.until_ended("job", JobPhase::Complete).await;
    assert_eq!(proxy.interference().time_out_after_forwarding, None);
    assert_eq!(server.metric(r#"evenkeel_job_events_total{reason="Failover"}"#), 1.0);
}

#[tokio::test(flavor = "multi_thread")]
async fn bind_refused_after_one_server_error_releases_its_node() {
    let plane = plane_with_nodes(1).await;
    deny_creation(&plane, "pods/binding");
    let proxy = Proxy::start(&plane).await;
    proxy.interference().fail_before_forwarding = Some("/binding".into());
    let server = Server::start(&plane, &proxy.kubeconfig, &[]).await;
    server.until_leading().await;
    pass(2).await;
    plane.create([pod("work", "1", "1Gi")]).await;

    let is_refused =
        async || (server.metric(r#"evenkeel_binds_total{path="direct",result="refused"}"#) == 1.0).then_some(());
    until("the bind is settled as refused", is_refused).await;
    assert!(proxy.count_requests("/binding") < 20 && server.process().log().contains("change freeze"));
}

#[tokio::test(flavor = "multi_thread")]
async fn follower_forwards_reports_to_the_leader() {
    let plane = plane_with_nodes(2).await;
    let start_replica = async |name: &str| {
        Server::start(&plane, &plane.service_account(), &["--lease=evenkeel", &format!("--hostname={name}")]).await
    };
    let leader = start_replica("leader").await;
    let follower = start_replica("follower").await;
    let mut leader_pod = ballast("leader", "elsewhere", "0", "0").with("metadata: {namespace: evenkeel-system}");
    leader_pod["spec"]["containers"][0]["ports"] =
        json!([{"name": "reports", "containerPort": leader.get_report_port()}]);
    leader_pod["spec"]["containers"][0]["securityContext"] = yaml(
        "{runAsNonRoot: true, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}",
    );
    let lease = yaml(
        "{apiVersion: coordination.k8s.io/v1, kind: Lease, metadata: {name: evenkeel, namespace: evenkeel-system},
          spec: {holderIdentity: leader_1, leaseDurationSeconds: 3600, renewTime: '2027-01-01T00:00:00.000000Z'}}",
    );
    plane.create([leader_pod, lease]).await;
    let address = json!({"status": {"podIP": "127.0.0.1"}});
    plane.kubectl(&format!("--namespace evenkeel-system patch pod leader --subresource status --patch {address}"));

    let _components = (plane.scheduler_for(&leader), Kubelets::start(&plane.client, |_| Script::Run));
    plane.apply(&job("job", "tasks: [{name: a}]"));
    let (primary, _) = plane.until_protected("job").await;
    let binding = format!("--audience evenkeel.dev --bound-object-kind Pod --bound-object-name {}", primary.pod);
    let token = plane.kubectl(&format!("create token default {binding}"));
    let report = json!(Report { beat: 1, ..Report::default() }).to_string();
    let post = |token: &str| Server::post(&follower.report_url(), token, &report);
    let reply =
        until("the follower knows the leader", async || Some(post(token.trim())).filter(|reply| reply.0 != 503));
    assert_eq!(reply.await.0, 200);
    assert_eq!(post("forged").0, 401);
    plane.until_task("job", "the leader has the report", |task| task.attempt(Role::Primary).unwrap().heard).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn lease_requests_use_the_leader_election_priority_level() {
    let plane = ControlPlane::start().await;
    let level = plane.kubectl("get prioritylevelconfiguration leader-election --output jsonpath={.metadata.uid}");
    let kubeconfig = plane.service_account();
    // At this verbosity kubectl prints the response headers, which name the priority level. The Lease does not exist.
    let is_classified = async || {
        let mut kubectl = program("kubectl");
        let path = "/apis/coordination.k8s.io/v1/namespaces/evenkeel-system/leases/evenkeel";
        let log = output(kubectl.env("KUBECONFIG", &kubeconfig).args(["get", "--raw", path, "-v=8"]), "").err()?;
        log.contains(&level).then_some(())
    };
    until("the request is classified as leader election", is_classified).await;
}
