//! What needs no cluster: the checks on a spec, the order of tasks, and the pods that they get.

use std::sync::Arc;

use evenkeel_shim::protocol::Orders;
use serde_json::{Value, json};

use super::*;
use crate::{
    api::{FaultTolerantJob, JobStatus, Role, TaskPhase, names::Ticket},
    model::{Health, Main, Pod, TaskPod},
};

pub(super) const READY: NodeState = NodeState {
    health: Health::Ready,
    suspect: false,
    mute: false,
    cordoned: false,
    out_of_service: false,
    safety: 1.0,
};

pub(super) fn job(spec: &str) -> FaultTolerantJob {
    let mut spec: Value = serde_saphyr::from_str(spec).unwrap();
    for task in spec["tasks"].as_array_mut().unwrap() {
        let given = std::mem::replace(task, json!({"image": "i", "command": ["c"]}));
        template::merge(task, given);
    }
    FaultTolerantJob::new("job", serde_json::from_value(spec).unwrap())
}

fn first_step(job: &FaultTolerantJob) -> JobStatus {
    advance(job, &Pipeline::compile(job).unwrap(), &Observed::default(), &mut |_| true).0
}

fn first_pod(spec: &str) -> Value {
    let job = job(spec);
    let status = first_step(&job);
    manifest(&job, &Pipeline::compile(&job).unwrap(), &status, (0, &status.tasks[0].live[0]), &ShimConfig::default())
}

#[test]
fn ready_tasks_start_by_falling_step_and_then_by_falling_priority() {
    let job = job("tasks:
      - {name: exit, expectedDuration: 1h}
      - {name: short, expectedDuration: 1s}
      - {name: long, expectedDuration: 9s}
      - {name: after-short, dependsOn: [short], expectedDuration: 5s}
      - {name: after-both, dependsOn: [short, long], expectedDuration: 1s}
      - {name: deep}
      - {name: deeper, inputs: [{name: X, task: deep, attempt: true}]}
      - {name: deepest, dependsOn: [deeper]}");
    let pipeline = Pipeline::compile(&job).unwrap();
    let order: Vec<_> = pipeline.by_urgency.iter().map(|&index| pipeline.tasks[index].spec.name.as_str()).collect();
    assert_eq!(order, ["deep", "long", "short", "deeper", "exit", "after-both", "after-short", "deepest"]);

    let mut capped = job;
    capped.spec.parallelism = Some(2);
    let started: Vec<_> = first_step(&capped).tasks.into_iter().filter(|t| t.attempts > 0).map(|t| t.name).collect();
    assert_eq!(started, ["long", "deep"]);
}

#[test]
fn a_standby_that_would_do_harm_is_left_out() {
    let cold = |fields: &str| {
        Pipeline::compile(&job(&format!("tasks: [{{name: a, {fields}}}]"))).unwrap().tasks.remove(0).traits.cold
    };
    let sidecar = "podTemplate: {spec: {containers: [{name: helper}]}}";
    assert_eq!(cold(""), None);
    assert_eq!(cold("backup: Cold"), Some(Cold::Asked));
    assert_eq!(cold("podTemplate: {spec: {hostNetwork: true}}"), Some(Cold::HostNetwork));
    assert_eq!(cold("podTemplate: {spec: {containers: [{name: main, startupProbe: {}}]}}"), Some(Cold::Probe));
    assert_eq!(cold("podTemplate: {spec: {containers: [{name: main, lifecycle: {}}]}}"), Some(Cold::SideEffects));
    assert_eq!(cold("podTemplate: {spec: {resourceClaims: [{name: gpu}]}}"), Some(Cold::ResourceClaim));
    assert_eq!(cold(sidecar), Some(Cold::SideEffects));
    assert_eq!(cold(&format!("idempotent: true, {sidecar}")), None);
}

#[test]
fn a_task_overrides_its_template_which_overrides_the_jobs_and_unknown_fields_pass() {
    let pod = first_pod(
        "podTemplate:
           metadata: {labels: {team: data}}
           spec:
             newerThanThisBuild: true
             nodeSelector: {disk: ssd, pool: all}
             containers: [{name: main, workingDir: /w, env: [{name: A, value: job}, {name: B, value: job}]}]\n\
         tasks:
           - name: a
             env: [{name: B, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}]
             resources: {limits: {cpu: 0.5, nvidia.com/gpu: 1}}
             podTemplate: {spec: {nodeSelector: {pool: batch}}}",
    );
    let (spec, main) = (&pod["spec"], &pod["spec"]["containers"][0]);
    assert_eq!((&spec["newerThanThisBuild"], &pod["metadata"]["labels"]["team"]), (&json!(true), &json!("data")));
    assert_eq!((&spec["nodeSelector"], &main["workingDir"]), (&json!({"disk": "ssd", "pool": "batch"}), &json!("/w")));
    let own = json!([{"name": "A", "value": "job"}, {"name": "B", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]);
    assert!(main["env"].as_array().unwrap().ends_with(own.as_array().unwrap()));
    assert_eq!(spec["initContainers"][0]["resources"]["limits"], json!({"cpu": 0.5}));
}

#[test]
fn pod_names_are_host_names_and_stay_apart_when_cut() {
    let mut job = job("tasks: [{name: a}]");
    job.metadata.name = Some(format!("{}.z", "j".repeat(45)));
    let mut names = std::collections::BTreeSet::new();
    for uid in 0..20 {
        job.metadata.uid = Some(format!("uid-{uid}"));
        names.extend((0..2500).map(|task| pod_name(&job, &format!("{}{task}", "x".repeat(50)), None, 1)));
    }
    names.extend([0, 1].map(|item| pod_name(&job, "a", Some(item), 1)));
    assert_eq!(names.len(), 50_002);
    assert!(names.iter().all(|name| name.len() <= 63 && !name.contains(".-")));
}

#[test]
fn a_missing_input_fails_the_task_that_needs_it_unless_it_has_a_default() {
    let mut job = job("tasks:
      - {name: a}
      - {name: strict, inputs: [{name: X, task: a, output: rows}]}
      - {name: lenient, inputs: [{name: X, task: a, output: rows, default: '0'}]}");
    let mut status = first_step(&job);
    (status.tasks[0].phase, status.tasks[0].winner, status.tasks[0].live) = (TaskPhase::Succeeded, Some(1), Vec::new());
    job.status = Some(status);
    let tasks = first_step(&job).tasks;
    assert_eq!(tasks[1].message.as_deref(), Some("input X has no default, and task a has no output \"rows\""));
    assert_eq!((tasks[1].phase, tasks[2].phase), (TaskPhase::Failed, TaskPhase::Pending));
}

#[test]
fn a_step_with_no_news_changes_nothing_even_for_the_largest_job() {
    let mut job =
        job(&format!("{{parallelism: 400, tasks: [{{name: {}, items: {:?}}}]}}", "x".repeat(25), vec![1; 7500]));
    let status = first_step(&job);
    job.status = Some(serde_json::from_value(json!(status)).unwrap());
    assert!(json!(job).to_string().len() < 1_200_000);
    assert!(first_step(&job) == status);
}

#[test]
fn a_pod_that_failed_with_no_end_seen_is_replaced_only_once_a_kubelet_would_have_killed_it() {
    let mut job = job("tasks: [{name: a, backup: Cold}]");
    let (pipeline, mut seen) = (Pipeline::compile(&job).unwrap(), Observed::default());
    job.status = Some(first_step(&job));
    let name = job.status.as_ref().unwrap().tasks[0].live[0].pod.clone();
    let mut losses_at = |second: i64, main: Main, finished: bool| {
        let task = Some(Box::new(TaskPod { main, ..TaskPod::default() }));
        let pod = Pod { node: Some("n".into()), finished, task, ..crate::testing::pod(&name, 1, 1) };
        seen.pods.insert(pod.name.clone(), pod.into());
        seen.nodes.insert("n".into(), READY);
        seen.now = jiff::Timestamp::from_second(second).unwrap();
        let (status, _) = advance(&job, &pipeline, &seen, &mut |_| true);
        job.status.insert(status).failovers
    };
    assert_eq!(losses_at(0, Main::Running, false), 0);
    assert_eq!([1, 60, 61].map(|second| losses_at(second, Main::Waiting(None), true)), [0, 0, 1]);
}

#[test]
fn a_winner_that_was_quicker_than_the_watch_keeps_its_pod() {
    let mut status = first_step(&job("tasks: [{name: a}]"));
    let name = status.tasks[0].live.remove(0).pod;
    (status.tasks[0].phase, status.tasks[0].winner) = (TaskPhase::Succeeded, Some(1));
    for orders in [Orders::default(), Orders::DIE] {
        let ticket = Ticket { number: 1, ..Ticket::default() };
        let facts = TaskPod { task: "a".into(), ticket, orders, has_finalizer: true, ..TaskPod::default() };
        let pod = Arc::new(Pod { task: Some(Box::new(facts)), ..crate::testing::pod(&name, 1, 1) });
        let pods = [(pod.name.clone(), pod.clone())].into_iter().collect();
        let expected = if orders == Orders::DIE {
            PodWrite::Release(&pod)
        } else {
            PodWrite::Order(&pod, Orders::DIE, Role::Primary)
        };
        assert_eq!(pod_writes(&status, &pods, ""), [expected]);
    }
}

#[test]
fn an_item_can_be_any_whole_number() {
    let pod = first_pod("tasks: [{name: a, items: [20240101120000]}]");
    let item = json!({"name": "EVENKEEL_ITEM", "value": "20240101120000"});
    assert!(pod["spec"]["containers"][0]["env"].as_array().unwrap().contains(&item));
}

#[test]
fn a_job_past_a_limit_of_size_is_refused_with_that_limit() {
    let refusal = |spec: String| Pipeline::compile(&job(&spec)).err().map(|invalid| invalid.to_string());
    let tasks = |count: usize| Vec::from_iter((0..count).map(|index| json!({"name": format!("t{index}")})));
    assert_eq!(refusal(json!({"tasks": tasks(2500)}).to_string()), None);
    assert!(refusal(json!({"tasks": tasks(2501)}).to_string()).unwrap().contains("2500"));
    let heavy = json!({"tasks": [{"name": "a", "args": ["x".repeat(851 * 1024)]}]});
    assert!(refusal(heavy.to_string()).unwrap().contains("850"));
}

#[test]
fn a_pod_keeps_to_the_shims_platform_unless_its_template_names_one() {
    let selector = |spec: &str| {
        let job = job(&format!("tasks: [{{name: a, podTemplate: {{spec: {{{spec}}}}}}}]"));
        let shim = ShimConfig { architecture: Some("amd64"), ..ShimConfig::default() };
        sample_manifests(&job, &Pipeline::compile(&job).unwrap(), &shim)[0].1["spec"]["nodeSelector"].clone()
    };
    let on = |arch: &str| json!({"kubernetes.io/os": "linux", "kubernetes.io/arch": arch, "pool": "a"});
    assert_eq!(selector("nodeSelector: {pool: a}"), on("amd64"));
    assert_eq!(selector("nodeSelector: {pool: a, kubernetes.io/arch: arm64}"), on("arm64"));
    let term = "{matchExpressions: [{key: kubernetes.io/arch, operator: Exists}]}";
    let any = format!("{{requiredDuringSchedulingIgnoredDuringExecution: {{nodeSelectorTerms: [{term}]}}}}");
    assert_eq!(selector(&format!("affinity: {{nodeAffinity: {any}}}")), json!({"kubernetes.io/os": "linux"}));
}

#[test]
fn restart_policy_rules_are_refused_only_in_a_new_job() {
    let mut job = job("tasks: [{name: a}]");
    let status = first_step(&job);
    job.spec.pod_template =
        serde_saphyr::from_str("spec: {containers: [{name: main, restartPolicyRules: []}]}").unwrap();
    assert!(Pipeline::compile(&job).unwrap_err().to_string().contains("restartPolicyRules"));
    job.status = Some(status);
    assert!(Pipeline::compile(&job).is_ok());
}
