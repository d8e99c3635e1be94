//! Signals, hooks, probes and grace periods each give the right one of succeeded, failed and lost.
//!
//! These run concurrently, so none may inject a node fault.

use std::fs;

use evenkeel::api::{JobPhase, JobStatus, Outcome, Role, TaskPhase};
use evenkeel_e2e::{
    get_race_round_count,
    kind::{Kind, WORKERS},
    objects::*,
    root, until,
};
use serde_json::{Value, json};

const FAILING_PROBE: &str =
    "livenessProbe: {exec: {command: ['false']}, initialDelaySeconds: 3, periodSeconds: 1, failureThreshold: 1}";
const WAIT_FOR_STOP_FILE: &str = "until [ -e /tmp/stop ]; do sleep .1; done";

/// Builds a task that runs `script`, with `container_fields` as YAML on its container.
fn build_task(name: &str, script: &str, container_fields: &str) -> Value {
    let template = format!("podTemplate: {{spec: {{containers: [{{name: main, {container_fields}}}]}}}}");
    json!({"name": name, "command": ["sh", "-c", script]}).with(&template)
}

/// Waits until every task has logged a tick, which the scripts do once their signal handlers are set.
async fn wait_until_ticking(kind: &Kind, tasks: &[Value]) {
    for task in tasks {
        kind.ticks.until_tick(task["name"].as_str().unwrap(), 0, 0.0).await;
    }
}

const TICK: &str = "echo 1 >/ticks/$EVENKEEL_TASK.$EVENKEEL_ATTEMPT";

#[tokio::test]
async fn os_shutdown_loses_the_attempt_whatever_its_exit_code() {
    let kind = Kind::enter("shutdown").await;
    for round in 0..get_race_round_count() {
        let exits_with_zero = format!("trap 'exit 0' TERM; {TICK}; sleep 600 & wait");
        let passing_probe = "livenessProbe: {exec: {command: ['true']}, periodSeconds: 600}";
        let tasks = [
            build_task(&format!("plain{round}"), &format!("{TICK}; exec sleep 600"), ""),
            build_task(&format!("trap{round}"), &exits_with_zero, ""),
            build_task(&format!("wrapper{round}"), &format!("{TICK}; sleep 600; exit 0"), ""),
            build_task(&format!("probe{round}"), &exits_with_zero, passing_probe),
        ]
        .map(|task| task.with("backup: Cold"));
        kind.run_job(Some(WORKERS[0]), &tasks);
        wait_until_ticking(&kind, &tasks).await;
        let are_running = async || (kind.ready("").await == tasks.len()).then_some(());
        until("the kubelet reports every container", are_running).await;

        kind.send_shutdown_signal(WORKERS[0]).await;
        let have_ended = |status: &JobStatus| status.tasks.iter().all(|task| !task.history.is_empty());
        for task in kind.until_status("job", "every first attempt has ended", have_ended).await.tasks {
            assert_eq!(task.history[0].outcome, Outcome::Lost, "round {round}: {task:?}");
        }
        kind.kubectl("delete ftj job --cascade=foreground");
    }
}

#[tokio::test]
async fn failed_probe_or_post_start_hook_fails_the_task_once() {
    let kind = Kind::enter("probes").await;
    let exec_hook = "lifecycle: {preStop: {exec: {command: [sh, -c, 'touch /tmp/stop; sleep 2']}}}";
    let http_hook =
        "ports: [{name: web, containerPort: 8000}], lifecycle: {preStop: {httpGet: {port: web, path: /cgi-bin/stop}}}";
    let server = format!(
        "mkdir /tmp/cgi-bin; printf '#!/bin/sh\\ntouch /tmp/stop; sleep 2; echo' >/tmp/cgi-bin/stop
         chmod +x /tmp/cgi-bin/stop; httpd -p 8000 -h /tmp; {WAIT_FOR_STOP_FILE}"
    );
    let tasks = [
        build_task("liveness", "sleep 600", FAILING_PROBE),
        build_task("startup", "sleep 600", &FAILING_PROBE.replace("liveness", "startup")),
        build_task("post-start", "sleep 600", "lifecycle: {postStart: {exec: {command: ['false']}}}"),
        build_task("ignores-sigterm", "trap '' TERM; sleep 600", FAILING_PROBE),
        build_task("exec-hook", WAIT_FOR_STOP_FILE, &format!("{FAILING_PROBE}, {exec_hook}")),
        build_task("http-hook", &server, &format!("{FAILING_PROBE}, {http_hook}")),
    ];
    let template = json!({"spec": {"terminationGracePeriodSeconds": 4}});
    kind.apply(&job_of("job", json!({"podTemplate": template, "tasks": tasks})));
    let have_ended = |status: &JobStatus| status.tasks.iter().all(|task| !task.history.is_empty());
    for task in kind.until_status("job", "every first attempt has ended", have_ended).await.tasks {
        assert_eq!((task.phase, task.failures, task.losses), (TaskPhase::Failed, 1, 0), "{task:?}");
        assert!(task.message.as_ref().unwrap().contains("the kubelet stopped it"), "{task:?}");
    }
}

#[tokio::test]
async fn deleted_primary_succeeds_only_if_it_ignored_sigterm_or_completed_its_progress() {
    let kind = Kind::enter("grace").await;
    let wait_for_deletion = format!("{TICK}; until [ -e /ticks/all-finish ]; do sleep .1; done");
    let on_sigterm = |action: &str| format!("trap '{action}; exit 0' TERM; {TICK}; while :; do sleep .1; done");
    let hook = "lifecycle: {preStop: {exec: {command: [sh, -c, 'touch /tmp/stop; sleep 2']}}}";
    let tasks = [
        build_task("ignores", &format!("trap '' TERM; {wait_for_deletion}; sleep 2"), ""),
        build_task("completes", &on_sigterm("echo 100% >$EVENKEEL_PROGRESS"), ""),
        build_task("interrupted", &on_sigterm("echo 99% >$EVENKEEL_PROGRESS"), ""),
        build_task("hook", &format!("trap '' TERM; {TICK}; {WAIT_FOR_STOP_FILE}"), hook),
    ]
    .map(|task| task.with("backup: Cold"));
    kind.run_job(None, &tasks);
    wait_until_ticking(&kind, &tasks).await;
    kind.kubectl("delete pods --all --wait=false");
    kind.ticks.finish("all");

    let have_ended = |status: &JobStatus| status.tasks.iter().all(|task| !task.history.is_empty());
    let status = kind.until_status("job", "every first attempt has ended", have_ended).await;
    let outcomes: Vec<_> = status.tasks.iter().map(|task| task.history[0].outcome).collect();
    assert_eq!(outcomes, [Outcome::Succeeded, Outcome::Succeeded, Outcome::Lost, Outcome::Lost]);
}

#[tokio::test]
async fn suspension_gives_a_worker_under_a_wrapper_shell_sigterm_and_its_grace_period() {
    let kind = Kind::enter("wrapper").await;
    let worker = format!("trap 'sleep 3; echo 1 >/ticks/saved.1; exit 143' TERM; {TICK}; while :; do sleep .1; done");
    fs::write(root().join("target/ticks").join(&kind.namespace).join("worker.sh"), worker).unwrap();
    let tasks = [build_task("work", "sh /ticks/worker.sh; echo worker exited", "")];
    kind.run_job(None, &tasks);
    wait_until_ticking(&kind, &tasks).await;
    kind.kubectl(r#"patch ftj job --type merge --patch {"spec":{"suspend":true}}"#);
    kind.until_task("job", "the primary has ended", |task| task.attempt(Role::Primary).is_none()).await;
    assert_eq!(kind.ticks.read("saved").len(), 1);
}

#[tokio::test]
async fn multi_line_output_arrives_whole_and_a_wrapped_value_is_refused() {
    let kind = Kind::enter("outputs").await;
    let encode = "$(head -c 61 /dev/zero | tr '\\0' x | base64)";
    let decode = r#"echo "byte_count=$(echo "$PAYLOAD" | base64 -d | wc -c)" >"$EVENKEEL_OUTPUT""#;
    let tasks = [
        build_task("wrapped", &format!(r#"echo "payload={encode}" >"$EVENKEEL_OUTPUT""#), ""),
        build_task("encode", &format!(r#"printf 'payload<<END\n%s\nEND\n' "{encode}" >"$EVENKEEL_OUTPUT""#), ""),
        build_task("decode", decode, "").with("inputs: [{name: PAYLOAD, task: encode, output: payload}]"),
    ];
    kind.run_job(None, &tasks);
    let status = kind.until_ended("job", JobPhase::Failed).await;
    assert!(status.tasks[0].message.as_ref().is_some_and(|message| message.contains("wrapped base64")), "{status:?}");
    assert_eq!(status.tasks[2].outputs["byte_count"], "61");
}

#[tokio::test]
async fn identity_variables_differ_between_two_jobs_of_one_name() {
    let kind = Kind::enter("identity").await;
    let script = r#"printf 'job=%s\nuid=%s\nid=%s\n' "$EVENKEEL_JOB" "$EVENKEEL_JOB_UID" "$EVENKEEL_ATTEMPT_ID" >"$EVENKEEL_OUTPUT""#;
    let mut attempt_ids = std::collections::BTreeSet::new();
    for _ in 0..2 {
        kind.run_job(None, &[build_task("work", script, "").with("{items: [a, b], backup: Cold}")]);
        let status = kind.until_ended("job", JobPhase::Complete).await;
        let uid = kind.kubectl("get ftj job --output jsonpath={.metadata.uid}");
        for task in status.tasks {
            assert_eq!((task.outputs["job"].as_str(), &task.outputs["uid"]), ("job", &uid));
            attempt_ids.insert(task.outputs["id"].clone());
        }
        kind.kubectl("delete ftj job");
    }
    assert_eq!(attempt_ids.len(), 4);
}
