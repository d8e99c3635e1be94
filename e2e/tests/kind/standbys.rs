//! How the rest of Kubernetes sees a standby.

use evenkeel::api::{JobStatus, Role, TaskPhase};
use evenkeel_e2e::{
    kind::{Kind, WORKERS},
    objects::*,
    until,
};
use serde_json::json;

use crate::endless;

#[tokio::test]
async fn standby_counts_for_no_budget_or_service_until_it_is_promoted() {
    let kind = Kind::enter("budget").await;
    kind.kubectl("create poddisruptionbudget work --selector app=work --min-available 1");
    kind.kubectl("create service clusterip work --tcp 80");
    kind.run_job(None, &[endless("podTemplate: {metadata: {labels: {app: work}}}")]);
    let (primary, standby) = kind.until_protected("job").await;
    let wait_until_only_endpoint = async |pod: &str| {
        let ready_endpoints =
            "get endpointslices --output jsonpath={.items[*].endpoints[?(@.conditions.ready==true)].targetRef.name}";
        until(&format!("only {pod} is an endpoint"), async || (kind.kubectl(ready_endpoints) == pod).then_some(()))
            .await;
    };
    kind.kubectl("wait pods --all --for condition=ContainersReady --timeout 2m");
    wait_until_only_endpoint(&primary.pod).await;
    kind.kubectl("wait poddisruptionbudget work --for jsonpath={.status.currentHealthy}=1 --timeout 1m");
    assert!(kind.evict_pod(&primary.pod).unwrap_err().contains("disruption budget"));

    kind.kubectl(&format!("delete pod {} --wait=false", primary.pod));
    wait_until_only_endpoint(&standby.pod).await;
}

#[tokio::test]
async fn default_scheduler_preempts_a_standby_before_a_younger_primary() {
    let kind = Kind::enter("preemption").await;
    let cores = kind.kubectl(&format!("get node {} --output jsonpath={{.status.allocatable.cpu}}", WORKERS[0]));
    let cpu = format!("{}m", cores.parse::<evenkeel::model::Quantity>().unwrap().thousandths() * 55 / 100);
    let large = |fields: &str| endless(fields).with(&format!("resources: {{requests: {{cpu: {cpu}}}}}"));
    let tasks =
        [large("{name: early, items: [a, b]}"), endless("{name: delay, backup: Cold}"), large("dependsOn: [delay]")];
    kind.run_job(None, &tasks);
    let are_armed = |status: &JobStatus| {
        status.tasks[..2].iter().all(|task| task.attempt(Role::Primary).is_some_and(|live| live.armed_by.is_some()))
    };
    kind.until_status("job", "the four workers are full", are_armed).await;
    kind.ticks.finish("delay");
    kind.until_status("job", "the last task runs", |status| status.tasks[3].phase == TaskPhase::Running).await;

    let class = json!({"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "value": 1000});
    kind.apply(&class.with("metadata: {name: test-preemptor}"));
    let preemptor = "spec: {schedulerName: default-scheduler, priorityClassName: test-preemptor}";
    kind.create([pod("preemptor", &cpu, "0").with(preemptor)]).await;
    kind.node_of("preemptor").await;
    let has_no_standby = |status: &JobStatus| status.tasks.iter().all(|task| task.attempt(Role::Backup).is_none());
    let status = kind.until_status("job", "the standby is gone", has_no_standby).await;
    assert_eq!(status.failovers, 0, "{status:?}");
}
