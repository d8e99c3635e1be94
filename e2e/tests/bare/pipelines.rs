use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use evenkeel::api::{FaultTolerantJob, JobPhase, Outcome, Role, TaskPhase, TaskStatus};
use evenkeel_e2e::{bare::kubelet::*, objects::*, until, until_within};
use evenkeel_shim::protocol::Verdict;
use serde_json::json;

use crate::{attempt_of, plane_with_nodes};

#[tokio::test(flavor = "multi_thread")]
async fn a_failed_task_is_retried_keeps_its_pods_skips_its_children_and_can_be_rerun() {
    let plane = plane_with_nodes(2).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let mended = Arc::new(AtomicBool::new(false));
    let is_mended = mended.clone();
    let _kubelets = Kubelets::start(&plane.client, move |pod| match attempt_of(pod).0 {
        "flaky" if !is_mended.load(Ordering::Relaxed) => Script::End(Verdict::Failed("exit code 3".into())),
        _ => Script::succeed(),
    });
    plane.apply(&job(
        "job",
        "tasks:
           - {name: first}
           - {name: flaky, dependsOn: [first], retries: 2, retryBackoff: 100ms}
           - {name: child, dependsOn: [flaky]}
           - {name: tidy, dependsOn: [child], runAlways: true}",
    ));
    let failed = plane.until_ended("job", JobPhase::Failed).await;
    assert_eq!(failed.message.as_deref(), Some("task flaky failed: exit code 3"));
    let phases: Vec<_> = failed.tasks.iter().map(|task| task.phase).collect();
    assert_eq!(phases, [TaskPhase::Succeeded, TaskPhase::Failed, TaskPhase::Skipped, TaskPhase::Succeeded]);
    until("only three failures and two winners are left", async || (plane.pods("").await.len() == 5).then_some(()))
        .await;
    plane.until_no_finalizers().await;
    assert_eq!(plane.pods("evenkeel.dev/task=flaky,evenkeel.dev/role=primary").await.len(), 3);

    mended.store(true, Ordering::Relaxed);
    plane.kubectl(r#"patch ftj job --type merge --patch {"spec":{"reruns":1}}"#);
    let rerun = plane.until_status("job", "it completes", |status| status.phase == JobPhase::Complete).await;
    assert_eq!(rerun.tasks[0], failed.tasks[0]);
    let get_winner = |task: &TaskStatus| task.history.iter().find(|past| Some(past.number) == task.winner).cloned();
    let cleanup = get_winner(&rerun.tasks[3]).unwrap();
    assert!(cleanup.created >= get_winner(&rerun.tasks[2]).unwrap().ended, "the clean-up did not run again");

    plane.kubectl(r#"patch ftj job --type merge --patch {"spec":{"ttlSecondsAfterFinished":1}}"#);
    plane.kubectl("wait ftj job --for delete --timeout 1m");
}

#[tokio::test(flavor = "multi_thread")]
async fn suspension_and_timeouts_stop_tasks_and_waiting_ones_say_why() {
    let plane = plane_with_nodes(2).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets =
        Kubelets::start(&plane.client, |pod| if attempt_of(pod).0 == "tidy" { Script::succeed() } else { Script::Run });
    // The time limit of "huge" must not be spent on kube-scheduler's start.
    plane.create([pod("probe", "100", "0")]).await;
    plane.kubectl("wait pod probe --for condition=PodScheduled=False --timeout 2m");
    plane.apply(&job("slow", "tasks: [{name: a, timeout: 1s, retries: 1, retryBackoff: 1ms}]"));
    plane.apply(&job("huge", "tasks: [{name: a, pendingTimeout: 10s, resources: {requests: {cpu: 100}}}]"));
    plane.apply(&job(
        "job",
        "{parallelism: 1, tasks: [{name: a, items: [1, 2]}, {name: tidy, dependsOn: [a], runAlways: true}]}",
    ));

    plane.until_protected("job").await;
    let waiting: Vec<_> =
        plane.status("job").await.unwrap().tasks.into_iter().filter_map(|task| task.message).collect();
    assert_eq!(waiting, ["waiting for a free slot", "waiting for task a"]);

    plane.kubectl(r#"patch ftj job --type merge --patch {"spec":{"suspend":true}}"#);
    plane.kubectl("wait ftj job --for condition=Suspended --timeout 1m");
    until("its pods are gone", async || plane.pods("evenkeel.dev/job=job").await.is_empty().then_some(())).await;
    plane.kubectl(r#"patch ftj job --type merge --patch {"spec":{"suspend":false}}"#);
    plane.until_protected("job").await;

    plane.kubectl(r#"patch ftj job --type merge --patch {"spec":{"timeout":"1s"}}"#);
    let status = plane.until_ended("job", JobPhase::Failed).await;
    let outcomes: Vec<_> = status.tasks.iter().map(|task| (task.phase, task.failures + task.losses)).collect();
    assert_eq!(outcomes, [(TaskPhase::Failed, 0), (TaskPhase::Skipped, 0), (TaskPhase::Succeeded, 0)]);

    let slow = plane.until_ended("slow", JobPhase::Failed).await;
    assert_eq!((slow.tasks[0].failures, slow.message.unwrap().as_str()), (2, "task a failed: timed out after 1s"));
    assert!(plane.until_ended("huge", JobPhase::Failed).await.message.unwrap().contains("Insufficient cpu"));
}

#[tokio::test(flavor = "multi_thread")]
async fn j2_a_pod_that_stays_terminating_holds_up_neither_the_job_nor_its_deletion() {
    let plane = plane_with_nodes(3).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets =
        Kubelets::start(&plane.client, |pod| if attempt_of(pod).1 == 1 { Script::Vanish } else { Script::succeed() });
    plane.apply(&job("job", "tasks: [{name: a}]"));
    let (primary, _) = plane.until_protected("job").await;

    let unreachable = r#"{"status":{"conditions":[{"type":"Ready","status":"Unknown"}]}}"#;
    plane.kubectl(&format!("patch node {} --subresource status --patch {unreachable}", primary.node.as_ref().unwrap()));
    let waiting = plane.until_task("job", "it notices", |task| task.message.is_some()).await;
    assert_eq!(waiting.attempt(Role::Primary).unwrap().number, 1, "it may be running, so it is not replaced");

    // This is what Kubernetes does after 300 s.
    plane.kubectl(&format!("delete pod {} --wait=false", primary.pod));
    let status = plane.until_ended("job", JobPhase::Complete).await;
    assert_eq!(status.tasks[0].winner, Some(3));
    plane.until_no_finalizers().await;
    plane.kubectl("delete ftj job --timeout 1m");
    assert!(plane.kubectl(&format!("get pod {} --no-headers", primary.pod)).contains("Terminating"));
}

#[tokio::test(flavor = "multi_thread")]
async fn j14_two_thousand_tasks_that_each_fail_over_fit_in_one_object() {
    let plane = plane_with_nodes(0).await;
    let long_name = |index| format!("gke-production-europe-west4-batch-pool-1a2b3c4d-node{index}");
    plane.create((0..8).map(|index| node(&long_name(index), ["a", "b"][index % 2], "64", "256Gi"))).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |pod| match attempt_of(pod).1 {
        1 => Script::End(Verdict::Terminated),
        _ => Script::End(Verdict::Succeeded([("rows".into(), "1234567".into())].into())),
    });
    let task = |index| json!({"name": format!("align-sample-to-the-reference-genome-{index}"), "backup": "Cold"});
    plane.create([job_of("job", json!({"parallelism": 400, "tasks": (0..2000).map(task).collect::<Vec<_>>()}))]).await;

    let ended = async || {
        evenkeel_e2e::pass(2).await;
        plane
            .api::<FaultTolerantJob>()
            .get("job")
            .await
            .ok()
            .filter(|job| job.status.as_ref().is_some_and(|s| s.phase.has_ended()))
    };
    let job = until_within(std::time::Duration::from_secs(1200), "the job ends", ended).await;
    assert!(json!(job).to_string().len() < 1_200_000);
    let status = job.status.unwrap();
    assert_eq!((status.phase, status.failovers), (JobPhase::Complete, 2000));
    assert!(status.tasks.iter().all(|task| task.winner == Some(2) && task.outputs["rows"] == "1234567"));
    assert_eq!(status.tasks[0].history[0].outcome, Outcome::Lost);
}

#[tokio::test(flavor = "multi_thread")]
async fn cold_task_on_a_deleted_node_is_replaced_no_sooner_than_a_jobs_pod() {
    let plane = plane_with_nodes(1).await;
    let _components = (plane.evenkeel(&[]).await, plane.controllers("job,podgc", &[]));
    let is_cut_off = |pod: &evenkeel::model::Pod| pod.node.as_deref() == Some("n0");
    let _kubelets =
        Kubelets::start(&plane.client, move |pod| if is_cut_off(pod) { Script::Vanish } else { Script::Run });
    let template = json!({"spec": pod("", "0", "0").with("spec: {restartPolicy: Never, terminationGracePeriodSeconds: 30}")["spec"]});
    plane.apply(
        &json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": {"template": template}}),
    );
    plane.apply(&job("task", "tasks: [{name: a, backup: Cold}]"));
    plane.until_task("task", "it runs", |task| task.phase == TaskPhase::Running).await;
    until("both pods run", async || (plane.ready("").await == 2).then_some(())).await;

    plane.create([node("n1", "a", "4", "4Gi")]).await;
    plane.kubectl("delete node n0");
    let get_replacement_time = async |selector: &str| {
        let is_replacement =
            |pod: &k8s_openapi::api::core::v1::Pod| pod.spec.as_ref().unwrap().node_name.as_deref() == Some("n1");
        let find_replacement = async || plane.pods(selector).await.into_iter().find(is_replacement);
        until("the pod is replaced", find_replacement).await.metadata.creation_timestamp.unwrap().0
    };
    let job_replaced_at = get_replacement_time("job-name=job").await;
    let task_replaced_at = get_replacement_time("evenkeel.dev/job=task").await;
    assert!(task_replaced_at >= job_replaced_at, "{task_replaced_at} is before {job_replaced_at}");
}
