use evenkeel::api::{JobPhase, Protection, Role, TaskPhase, TaskStatus};
use evenkeel_e2e::{bare::kubelet::*, objects::*, pass, until};

use crate::{attempt_of, plane_with_nodes};

fn reason(task: &TaskStatus) -> &str {
    task.protection_reason.as_deref().unwrap_or_default()
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_comes_where_there_is_room_moves_off_a_cordon_and_gives_way() {
    let plane = plane_with_nodes(1).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    plane.apply(&job("job", "tasks: [{name: a, resources: {requests: {cpu: 3}}}]"));
    let alone =
        plane.until_task("job", "it is unprotected", |task| task.protection == Some(Protection::Unprotected)).await;
    assert_eq!((reason(&alone), alone.attempts), ("no other node has room for a standby", 1));

    plane.create([node("far", "b", "4", "4Gi")]).await;
    plane.create([node("near", "a", "4", "4Gi")]).await;
    assert_eq!(plane.until_protected("job").await.1.node.unwrap(), "far");

    plane.kubectl("cordon far");
    let on_near = |task: &TaskStatus| task.attempt(Role::Backup).is_some_and(|s| s.node.as_deref() == Some("near"));
    plane.until_task("job", "the standby has moved", on_near).await;

    plane.create([pod("work", "3", "1Gi")]).await;
    let task = plane.until_task("job", "it says why", |task| reason(task).contains("its standby gave way")).await;
    assert_eq!((plane.node_of("work").await.as_str(), task.losses), ("near", 0));

    plane.kubectl("delete ftj job");
    plane.until_no_finalizers().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn j11_under_a_quota_of_one_pod_primaries_take_turns_and_spend_no_retry() {
    let plane = plane_with_nodes(2).await;
    let (_evenkeel, _quotas) = (plane.evenkeel(&[]).await, plane.controllers("resourcequota", &[]));
    plane.kubectl("create quota one --hard pods=1");
    plane.kubectl("wait quota one --for jsonpath={.status.used.pods}=0 --timeout 1m");
    let running = Kubelets::start(&plane.client, |_| Script::Run);
    plane.apply(&job("job", "tasks: [{name: a}, {name: b}]"));
    let explained = |status: &evenkeel::api::JobStatus| {
        status.tasks.iter().any(|task| reason(task).contains("exceeded quota"))
            && status.tasks.iter().any(|task| task.message.as_ref().is_some_and(|why| why.contains("exceeded quota")))
    };
    plane.until_status("job", "the standby and the second task say why they wait", explained).await;

    drop(running);
    let _finishing = Kubelets::start(&plane.client, |_| Script::succeed());
    let status = plane.until_ended("job", JobPhase::Complete).await;
    assert!(status.tasks.iter().all(|task| (task.winner, task.failures, task.losses) == (Some(1), 0, 0)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_gives_its_quota_to_another_workload() {
    let plane = plane_with_nodes(2).await;
    let _running = (plane.evenkeel(&[]).await, plane.controllers("resourcequota,deployment,replicaset", &[]));
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    plane.kubectl("create quota two --hard pods=2");
    plane.kubectl("wait quota two --for jsonpath={.status.used.pods}=0 --timeout 1m");
    plane.apply(&job("job", "tasks: [{name: a}]"));
    plane.until_protected("job").await;
    plane.apply(&deployment("web", 1, &pod("", "10m", "10Mi")));
    plane.until_bound("app=web", 1).await;
    assert_eq!(plane.status("job").await.unwrap().tasks[0].attempt(Role::Primary).unwrap().number, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn j13_a_task_with_a_read_write_once_claim_has_a_cold_backup_and_says_why() {
    let plane = plane_with_nodes(2).await;
    let _running = (plane.evenkeel(&[]).await, plane.controllers("persistentvolume-binder", &[]));
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    for (name, mode) in [("once", "ReadWriteOnce"), ("many", "ReadWriteMany")] {
        let object = |kind, spec| {
            format!(
                "{{apiVersion: v1, kind: {kind}, metadata: {{name: {name}}}, spec: {{accessModes: [{mode}], {spec}}}}}"
            )
        };
        plane.apply(&yaml(&object("PersistentVolume", "capacity: {storage: 1Gi}, hostPath: {path: /data}".into())));
        plane.apply(&yaml(&object(
            "PersistentVolumeClaim",
            format!("volumeName: {name}, resources: {{requests: {{storage: 1Gi}}}}"),
        )));
        let volume = format!("{{name: data, persistentVolumeClaim: {{claimName: {name}}}}}");
        plane.apply(&job(name, &format!("{{podTemplate: {{spec: {{volumes: [{volume}]}}}}, tasks: [{{name: a}}]}}")));
    }
    plane.until_protected("many").await;
    let cold = plane.until_task("once", "it is protected", |task| task.protection.is_some()).await;
    assert_eq!((cold.protection, cold.attempts), (Some(Protection::Cold), 1));
    assert_eq!(reason(&cold), "only one node at a time can mount the volume once");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_node_is_less_safe_also_after_a_restart_and_raises_the_backup_level() {
    let plane = plane_with_nodes(1).await;
    let (mut server, _scheduler) = plane.evenkeel(&[]).await;
    let _kubelets =
        Kubelets::start(&plane.client, |pod| if attempt_of(pod) == ("a", 1) { Script::Vanish } else { Script::Run });
    plane.apply(&job("job", "tasks: [{name: a}, {name: b, dependsOn: [a]}]"));
    let before =
        plane.until_task("job", "it runs", |task| task.live.iter().any(|attempt| attempt.started.is_some())).await;
    assert_eq!(before.level, Some(0.5));

    plane.kubectl("taint node n0 node.kubernetes.io/out-of-service:NoExecute");
    plane.until_task("job", "the taint proves that it ended", |task| task.losses == 1).await;
    let saved = "--namespace evenkeel-system get configmap evenkeel-node-safety";
    until("the record is saved", async || plane.try_kubectl(saved, "").ok()).await;
    server.kill();
    plane.kubectl("taint node n0 node.kubernetes.io/out-of-service-");
    server.restart().await;
    // One loss beside the one kept attempt that every node is credited with: safety 0.5, so 1.5 − 0.5.
    let after = plane.until_task("job", "it has a level again", |task| task.level.is_some()).await;
    assert!(after.level.unwrap() > 0.99, "{:?}", after.level);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_that_its_kubelet_ignores_gives_way_to_its_standby_and_the_node_is_avoided() {
    let plane = plane_with_nodes(2).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let script =
        |pod: &evenkeel::model::Pod| if pod.node.as_deref() == Some("n0") { Script::Ignore } else { Script::succeed() };
    let _kubelets = Kubelets::start(&plane.client, script);
    plane.apply(&job("job", "tasks: [{name: a}, {name: b, dependsOn: [a]}]"));
    let status = plane.until_ended("job", JobPhase::Complete).await;
    assert_eq!(
        status.tasks.iter().map(|task| (task.winner, task.losses)).collect::<Vec<_>>(),
        [(Some(2), 1), (Some(1), 0)]
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn pod_that_waits_for_a_missing_claim_preempts_no_standby() {
    let plane = plane_with_nodes(2).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    plane.apply(&job("job", "tasks: [{name: a, resources: {requests: {cpu: 2}}}]"));
    let (_, standby) = plane.until_protected("job").await;
    let claim = "spec: {volumes: [{name: data, persistentVolumeClaim: {claimName: missing}}]}";
    plane.create([pod("waiting", "3", "0").with(claim)]).await;
    plane.kubectl("wait pod waiting --for condition=PodScheduled=False --timeout 2m");
    pass(4).await;
    assert_eq!(
        plane.status("job").await.unwrap().tasks[0].attempt(Role::Backup).map(|live| live.number),
        Some(standby.number)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn standby_that_does_not_start_is_no_protection_and_does_not_hold_up_a_failover() {
    let plane = plane_with_nodes(3).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |pod| match attempt_of(pod).1 {
        1 => Script::Run,
        2 => Script::Stall,
        _ => Script::succeed(),
    });
    plane.apply(&job("job", "tasks: [{name: a}]"));
    let (primary, _) = plane.until_protected("job").await;
    let status = plane.status("job").await.unwrap();
    assert_eq!(status.tasks[0].protection, Some(Protection::Unprotected));
    assert!(status.conditions.iter().any(|condition| condition.type_ == "Protected" && condition.status == "False"));

    plane.kubectl(&format!("delete pod {} --wait=false", primary.pod));
    assert_eq!(plane.until_ended("job", JobPhase::Complete).await.tasks[0].winner, Some(3));
}

#[tokio::test(flavor = "multi_thread")]
async fn pod_of_higher_priority_preempts_the_standby_and_no_primary() {
    let plane = plane_with_nodes(2).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    let spec = "tasks: [{name: a, resources: {requests: {cpu: 3}}}]";
    plane.apply(&job("older", spec));
    plane.until_protected("older").await;
    plane.create([node("n2", "a", "4", "4Gi")]).await;
    plane.apply(&job("younger", spec));
    let younger = plane.until_task("younger", "it runs", |task| task.phase == TaskPhase::Running).await;
    // kube-scheduler breaks ties between victims by start time.
    let start_time = r#"{"status":{"startTime":"2100-01-01T00:00:00Z"}}"#;
    plane.kubectl(&format!("patch pod {} --subresource status --patch {start_time}", younger.live[0].pod));

    plane.kubectl("create priorityclass high --value 1000");
    plane.create([pod("preemptor", "3", "0").with("spec: {priorityClassName: high}")]).await;
    plane.node_of("preemptor").await;
    for name in ["older", "younger"] {
        assert_eq!(plane.status(name).await.unwrap().failovers, 0);
    }
}
