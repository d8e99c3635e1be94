use evenkeel::api::JobPhase;
use evenkeel_e2e::{
    bare::{ControlPlane, kubelet::*},
    objects::*,
};
use serde_json::json;

use crate::plane_with_nodes;

#[tokio::test(flavor = "multi_thread")]
async fn what_the_schema_can_tell_is_refused_at_apply() {
    let plane = ControlPlane::start().await;
    let cases = [
        ("tasks: [{name: a}, {name: a}]", "task a is defined twice"),
        ("tasks: [{name: a}, {name: b, dependsOn: [b]}]", "task b depends on itself"),
        ("tasks: [{name: a}, {name: b, dependsOn: [a, c]}]", "task b depends on a task that does not exist"),
        ("tasks: [{name: a, command: null}]", "spec.tasks[0].command: Required"),
        ("tasks: [{name: a, command: []}]", "spec.tasks[0].command"),
        ("tasks: [{name: A_1}]", "spec.tasks[0].name"),
        ("tasks: [{name: a, dependson: [a]}]", "unknown field \"spec.tasks[0].dependson\""),
        ("tasks: [{name: a, timeout: 5 minutes}]", "spec.tasks[0].timeout"),
        ("tasks: []", "spec.tasks"),
        ("{tasks: [{name: a}], podTemplate: {nodeSelector: {}}}", "unknown field \"spec.podTemplate.nodeSelector\""),
        ("{tasks: [{name: a}], parallelism: 100000}", "spec.parallelism"),
        ("{tasks: [{name: a}], reruns: 99999999999}", "spec.reruns"),
    ];
    for (spec, cause) in cases {
        let refusal = plane.try_apply(&job("bad", spec)).expect_err(spec);
        assert!(refusal.contains(cause), "{spec}: {refusal}");
    }
    assert!(plane.try_apply(&job(&"x".repeat(64), "tasks: [{name: a}]")).unwrap_err().contains("at most 63"));

    let good = job("good", "tasks: [{name: a, resources: {requests: {cpu: 0.5}}}]");
    plane.apply(&good);
    plane.apply(&good.with("spec: {suspend: true}"));
    let changed = job("good", "tasks: [{name: a, resources: {requests: {cpu: 1}}}]");
    assert!(plane.try_apply(&changed).unwrap_err().contains("spec.tasks cannot be changed"));
    assert!(plane.kubectl("explain ftj.spec.tasks.idempotent").contains("Two copies"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_rest_fails_before_any_pod_starts_and_stalls_no_other_job() {
    let plane = plane_with_nodes(2).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |_| Script::succeed());
    let second = |fields: &str| job("", &format!("tasks: [{{name: a}}, {{name: b, dependsOn: [a], {fields}}}]"));
    let many = |last: serde_json::Value| {
        job_of(
            "",
            json!({"tasks": (0..30).map(|n| json!({"name": format!("t{n}")})).chain([last]).collect::<Vec<_>>()}),
        )
    };
    let wide = |name: &str| json!({"name": name, "items": vec![1; 4000]});
    let cases = [
        (job("", "tasks: [{name: a, dependsOn: [b]}, {name: b, dependsOn: [a]}, {name: c}]"), "cycle: a, b"),
        (many(json!({"name": "t1"})), "task t1 is defined twice"),
        (many(json!({"name": "z", "dependsOn": ["y"]})), "task z depends on \"y\", which does not exist"),
        (job_of("", json!({"tasks": [wide("a"), wide("b")]})), "8000 tasks after fan-out, and the limit is 7500"),
        (
            second("podTemplate: {spec: {nodeSelectr: {a: b}}}"),
            "task b has an invalid pod: unknown field \"spec.nodeSelectr\"",
        ),
        (second("podTemplate: {spec: {containers: [{name: main, workdir: /}]}}"), "spec.containers[0].workdir"),
        (second("podTemplate: {spec: {affinity: x, initContainers: z}}"), "task b has an invalid pod"),
        (second("podTemplate: {spec: {nodeName: n0}}"), "task b has a podTemplate that sets nodeName"),
        (second("resources: {requests: {memory: 1GB}}"), "task b has an invalid pod: quantities must match"),
        (second("inputs: [{name: X, task: a}]"), "task b must give input \"X\" either an output"),
        (second("podTemplate: {spec: {containers: [{nmae: main}]}}"), "containers are not a list of entries that each"),
        (
            second("env: [{name: X, value: v}], inputs: [{name: X, task: a, output: o}]"),
            "sets the variable \"X\" twice",
        ),
        (second("image: null"), "task b has no image"),
    ];
    let named = |(index, (job, _)): (usize, &(serde_json::Value, _))| {
        job.clone().with(&format!("metadata: {{name: bad{index}}}"))
    };
    plane.create(cases.iter().enumerate().map(named)).await;
    plane
        .create([
            job("mangled", "{suspend: true, tasks: [{name: a}]}"),
            job("swapped", "{suspend: true, tasks: [{name: a}]}"),
        ])
        .await;
    for name in ["mangled", "swapped"] {
        plane.until_status(name, "it is taken up", |_| true).await;
    }
    plane.kubectl(r#"patch ftj mangled --subresource status --type merge --patch {"status":{"tasks":[{"name":"a","phase":"Waiting","history":["?"]}]}}"#);
    plane.kubectl(r#"patch ftj swapped --subresource status --type merge --patch {"status":{"tasks":[{"name":"x","phase":"Waiting"},{"name":"y","phase":"Running","live":[{"number":1,"role":"backup","pod":"p","created":"2027-01-01T00:00:00Z"}]}]}}"#);

    for (index, (_, cause)) in cases.iter().enumerate() {
        let message = plane.until_ended(&format!("bad{index}"), JobPhase::Failed).await.message.unwrap();
        assert!(message.contains(cause), "{message}");
    }
    assert!(plane.until_event("Unreadable").await.contains("not a line of a task's history"));
    assert!(plane.until_ended("swapped", JobPhase::Failed).await.message.unwrap().contains("status does not match"));
    assert!(plane.pods("").await.is_empty());
    plane.apply(&job("good", "tasks: [{name: a}]"));
    plane.kubectl("wait ftj good --for condition=Complete --timeout 1m");
}
