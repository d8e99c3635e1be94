//! What deployment tools rely on: rendered charts, health, and deletion.

use std::fs;

use evenkeel::api::JobPhase;
use evenkeel_e2e::{
    bare::kubelet::*,
    objects::*,
    pass,
    process::{output, program, run},
    root, until,
};
use evenkeel_shim::protocol::Verdict;

use crate::{attempt_of, plane_with_nodes};

#[test]
fn kube_scheduler_tag_exists_upstream_for_every_form_of_cluster_version() {
    let cases = [
        ("1.34", "v1.34.0"),
        ("v1.34.3", "v1.34.3"),
        ("v1.33.5-eks-113cf36", "v1.33.5"),
        ("v1.32.100-akslts", "v1.32.0"),
    ];
    for (version, expected) in cases {
        let mut helm = program("helm");
        let rendered = run(helm.args(["template", "--kube-version", version]).arg(root().join("charts/evenkeel")));
        assert!(rendered.contains(&format!("/kube-scheduler:{expected}\"")), "{version}");
    }
}

/// Helm 4 judges health with kstatus, as Flux does.
#[tokio::test(flavor = "multi_thread")]
async fn helm_wait_succeeds_only_once_the_job_is_complete() {
    let plane = plane_with_nodes(2).await;
    let install = |task: &str, timeout: &str| {
        let chart = plane.path(task);
        fs::create_dir_all(chart.join("templates")).unwrap();
        fs::write(chart.join("Chart.yaml"), "{apiVersion: v2, name: test, version: 1.0.0}").unwrap();
        fs::write(chart.join("templates/job.yaml"), job(task, &format!("tasks: [{{name: {task}}}]")).to_string())
            .unwrap();
        output(plane.tool("helm").args(["install", task, "--wait", "--timeout", timeout]).arg(chart), "")
    };
    assert!(install("unobserved", "3s").is_err());

    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |pod| match attempt_of(pod).0 {
        "running" => Script::Run,
        "failing" => Script::End(Verdict::Failed("exit code 1".into())),
        _ => Script::succeed(),
    });
    install("succeeding", "2m").unwrap();
    assert_eq!(plane.status("succeeding").await.unwrap().phase, JobPhase::Complete);
    assert!(install("running", "5s").is_err());
    assert!(install("failing", "5s").is_err());
    plane.kubectl("wait ftj failing --for condition=Stalled --timeout 1m");
}

#[tokio::test(flavor = "multi_thread")]
async fn foreground_deletion_waits_for_the_primary() {
    let plane = plane_with_nodes(2).await;
    let _components = (plane.evenkeel(&[]).await, plane.controllers("garbagecollector", &[]));
    let unresponsive = Kubelets::start(&plane.client, |_| Script::Vanish);
    plane.apply(&job("job", "tasks: [{name: a}]"));
    let (primary, _) = plane.until_protected("job").await;

    plane.kubectl("delete ftj job --cascade=foreground --wait=false");
    plane.kubectl(&format!("wait pod {} --for jsonpath={{.metadata.deletionTimestamp}} --timeout 2m", primary.pod));
    pass(3).await;
    assert!(plane.status("job").await.is_some(), "the job is gone while its primary runs");
    drop(unresponsive);
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    plane.kubectl("wait ftj job --for delete --timeout 2m");
    assert!(plane.pods("").await.is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn orphan_deletion_removes_the_standby_and_keeps_the_primary() {
    let plane = plane_with_nodes(2).await;
    let _components = (plane.evenkeel(&[]).await, plane.controllers("garbagecollector", &[]));
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    plane.apply(&job("job", "tasks: [{name: a}]"));
    let (primary, _) = plane.until_protected("job").await;
    plane.wait_for_run_orders(&primary.pod).await;

    plane.kubectl("delete ftj job --cascade=orphan --timeout 2m");
    plane.until_no_finalizers().await;
    let expected = format!("pod/{}\n", primary.pod);
    until("only the primary is left", async || (plane.kubectl("get pods --output name") == expected).then_some(()))
        .await;
}
