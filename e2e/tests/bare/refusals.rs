//! Pods that admission refuses: a temporary refusal is retried with backoff, and a lasting one is reported.

use evenkeel::api::{JobPhase, JobStatus, TaskPhase};
use evenkeel_e2e::{
    bare::{ControlPlane, Server, kubelet::*, proxy::Proxy},
    objects::*,
    pass, until,
};
use serde_json::json;

use crate::{attempt_of, plane_with_nodes};

/// Denies every creation of `resource` until the binding called "freeze" is deleted.
pub fn deny_creation(plane: &ControlPlane, resource: &str) {
    let header = "apiVersion: admissionregistration.k8s.io/v1, metadata: {name: freeze}";
    plane.apply(&yaml(&format!(
        "{{{header}, kind: ValidatingAdmissionPolicy, spec: {{
          matchConstraints: {{resourceRules: [{{apiGroups: [''], apiVersions: [v1], operations: [CREATE], resources: [{resource}]}}]}},
          validations: [{{expression: 'false', message: change freeze}}]}}}}"
    )));
    plane.apply(&yaml(&format!(
        "{{{header}, kind: ValidatingAdmissionPolicyBinding, spec: {{policyName: freeze, validationActions: [Deny]}}}}"
    )));
}

fn create_quota(plane: &ControlPlane, limits: &str) {
    plane.kubectl(&format!("create quota limit --hard {limits}"));
    plane.kubectl("wait quota limit --for jsonpath={.status.used} --timeout 1m");
}

#[tokio::test(flavor = "multi_thread")]
async fn admission_denial_delays_a_running_or_new_job_without_failing_it() {
    let plane = plane_with_nodes(2).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let running = Kubelets::start(&plane.client, |_| Script::Run);
    plane.apply(&job("running", "tasks: [{name: child, dependsOn: [parent]}, {name: parent, backup: Cold}]"));
    plane.until_status("running", "the parent runs", |status| status.tasks[1].phase == TaskPhase::Running).await;
    deny_creation(&plane, "pods");
    let is_denied = async || plane.try_kubectl("run probe --image none --dry-run=server", "").err();
    until("the policy is enforced", is_denied).await;

    drop(running);
    let _finishing = Kubelets::start(&plane.client, |_| Script::succeed());
    plane.apply(&job("new", "tasks: [{name: a}]"));
    assert_eq!(plane.wait_for_message("running", "change freeze").await.phase, TaskPhase::Pending);
    plane.wait_for_message("new", "change freeze").await;
    plane.kubectl("delete validatingadmissionpolicybinding freeze");
    for name in ["running", "new"] {
        assert_eq!(plane.until_ended(name, JobPhase::Complete).await.tasks[0].failures, 0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn refused_fan_out_backs_off_as_one_task_and_resumes() {
    let plane = plane_with_nodes(2).await;
    let proxy = Proxy::start(&plane).await;
    let server = Server::start(&plane, &proxy.kubeconfig, &[]).await;
    let _components = (plane.scheduler_for(&server), plane.controllers("resourcequota", &[]));
    let _kubelets = Kubelets::start(&plane.client, |_| Script::succeed());
    create_quota(&plane, "pods=0");
    let claim = json!({"spec": {"volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": "misspelt"}}]}});
    let items = Vec::from_iter(0..200);
    plane.apply(&job_of("job", json!({"tasks": [{"name": "a", "backup": "Cold", "items": items}]})));
    plane.apply(&job_of("claim", json!({"podTemplate": claim, "tasks": [{"name": "a", "items": items}]})));

    let are_explained = |status: &JobStatus| {
        status.tasks.iter().all(|task| task.message.as_ref().is_some_and(|message| message.contains("exceeded quota")))
    };
    plane.until_status("job", "every item names the quota", are_explained).await;
    pass(8).await;
    // For each job: one dry run, one batch of 16, and one request per doubling of the delay.
    let request_count = proxy.count_requests("POST /api/v1/namespaces/default/pods");
    assert!(request_count < 60, "{request_count} requests");
    assert_eq!(proxy.count_requests("persistentvolumeclaims"), 0);

    plane.kubectl("delete ftj claim");
    plane.kubectl("delete quota limit");
    plane.until_ended("job", JobPhase::Complete).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn unsatisfiable_request_sets_the_stalled_condition_and_a_warning_event() {
    let plane = plane_with_nodes(2).await;
    let _components = (plane.evenkeel(&[]).await, plane.controllers("resourcequota", &[]));
    let _kubelets = Kubelets::start(&plane.client, |_| Script::succeed());
    create_quota(&plane, "requests.cpu=500m");
    plane.apply(&yaml(
        "{apiVersion: v1, kind: LimitRange, metadata: {name: memory}, spec: {limits: [{type: Container, max: {memory: 128Mi}}]}}",
    ));
    let cases = [
        ("above-quota", "{requests: {cpu: 1}}", "exceeded quota"),
        ("above-limit-range", "{requests: {cpu: 50m}, limits: {memory: 256Mi}}", "maximum memory usage"),
        ("missing-request", "{}", "must specify requests.cpu"),
    ];
    for (name, resources, cause) in cases {
        plane.apply(&job(name, &format!("tasks: [{{name: a, resources: {resources}}}]")));
        plane.kubectl(&format!("wait ftj {name} --for condition=Stalled --timeout 50s"));
        let conditions = plane.status(name).await.unwrap().conditions;
        let stalled = conditions.iter().find(|condition| condition.type_ == "Stalled").unwrap();
        assert!(stalled.message.contains("cannot start as written") && stalled.message.contains(cause), "{stalled:?}");
        let find_event = async || plane.events("Stalled").await.into_iter().find(|message| message.contains(cause));
        until("an event names the cause", find_event).await;
    }

    plane.kubectl("delete quota limit");
    let status = plane.until_ended("above-quota", JobPhase::Complete).await;
    assert!(status.conditions.iter().all(|condition| condition.type_ != "Stalled"), "{status:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn object_count_quota_is_freed_by_deleting_succeeded_pods_before_failed_ones() {
    let plane = plane_with_nodes(2).await;
    let _components = (plane.evenkeel(&[]).await, plane.controllers("resourcequota", &[]));
    let _kubelets = Kubelets::start(&plane.client, |pod| match attempt_of(pod) {
        ("flaky", 1) => Script::End(evenkeel_shim::protocol::Verdict::Failed("exit code 1".into())),
        _ => Script::succeed(),
    });
    create_quota(&plane, "count/pods=4");
    plane.apply(&job(
        "job",
        "{parallelism: 1, tasks: [{name: flaky, retries: 1, retryBackoff: 1ms}, {name: a, dependsOn: [flaky], items: [1, 2, 3, 4, 5, 6]}]}",
    ));
    plane.until_ended("job", JobPhase::Complete).await;
    assert_eq!(
        plane
            .kubectl("get pods --field-selector status.phase=Failed --selector evenkeel.dev/role=primary --output name")
            .lines()
            .count(),
        1
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn denied_binding_is_named_in_the_task_message() {
    let plane = plane_with_nodes(1).await;
    deny_creation(&plane, "pods/binding");
    let _evenkeel = plane.evenkeel(&[]).await;
    pass(2).await;
    plane.apply(&job("job", "tasks: [{name: a}]"));
    plane.wait_for_message("job", "change freeze").await;
}
