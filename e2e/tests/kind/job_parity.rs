//! Runs the same containers as a Job and as a task, and compares what happens.
//!
//! These run concurrently, so none may inject a node fault.

use std::process::Command;

use evenkeel_e2e::{kind::Kind, objects::*, process::output, until};
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

/// Applies `script` as a Job and as a job with one task, both called `name`.
///
/// `container_fields` and `pod_fields` are YAML objects for the container and for the pod's spec.
fn apply_both(kind: &Kind, name: &str, script: &str, container_fields: &str, pod_fields: &str) {
    let command = json!(["sh", "-c", script]);
    let build_template = |runner: &str, container: Value| {
        let spec = json!({"terminationGracePeriodSeconds": 6, "containers": [container]}).with(pod_fields);
        json!({"metadata": {"labels": {"case": name, "runner": runner}}, "spec": spec})
    };
    let container = json!({"name": "main", "image": IMAGE}).with(container_fields);
    let task = json!({"name": "work", "command": command, "backup": "Cold"});
    kind.apply(&job_of(name, json!({"podTemplate": build_template("shim", container.clone()), "tasks": [task]})));

    let container = container.with(&json!({"command": command}).to_string());
    let template = build_template("job", container).with("spec: {restartPolicy: Never}");
    let spec = json!({"backoffLimit": 0, "template": template});
    kind.apply(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec}));
}

/// Returns the names of the Job's pod and of the task's pod.
async fn get_pod_names(kind: &Kind, name: &str) -> Vec<String> {
    let mut names = Vec::new();
    for runner in ["job", "shim"] {
        let selector = format!("case={name},runner={runner}");
        names.push(until("the pod exists", async || kind.pods(&selector).await.pop()?.metadata.name).await);
    }
    names
}

async fn wait_for_log(kind: &Kind, pod: &str, expected: &str) -> String {
    let read_log = async || kind.try_kubectl(&format!("logs {pod}"), "").ok().filter(|log| log.contains(expected));
    until(&format!("{pod} logs {expected:?}"), read_log).await
}

/// Waits until both containers have exited, and checks that each has the `expected` log and exit code.
async fn assert_both_end_with(kind: &Kind, pods: &[String], expected: (&str, i32)) {
    for pod in pods {
        let get_exit_code = async || {
            let status = kind.api::<Pod>().get(pod).await.ok()?.status?;
            Some(status.container_statuses?.pop()?.state?.terminated?.exit_code)
        };
        let exit_code = until(&format!("{pod} exits"), get_exit_code).await;
        let log = kind.kubectl(&format!("logs {pod} --container main")).replace('\r', "");
        assert_eq!((log.as_str(), exit_code), expected, "{pod}");
    }
}

#[tokio::test]
async fn process_state_and_exit_codes_match_a_job() {
    let kind = Kind::enter("parity-state").await;
    // The last 7 digits of each mask are the standard signals. glibc reserves two others for itself.
    let state = "grep -E '^Sig(Blk|Ign)' /proc/self/status | cut -c 1-7,18-; umask; pwd; echo $(ls /proc/self/fd); \
                 test -t 0 || echo no terminal; read line || echo end of input; exit 7";
    apply_both(&kind, "state", state, "workingDir: /tmp", "{}");
    apply_both(&kind, "orphan", "sleep 600 & echo started", "{}", "{}");
    apply_both(&kind, "group", "trap 'echo handled' TERM; kill 0; sleep .3", "{}", "{}");

    let pods = get_pod_names(&kind, "state").await;
    let job_log = wait_for_log(&kind, &pods[0], "end of input").await;
    assert_both_end_with(&kind, &pods, (&job_log, 7)).await;
    assert_both_end_with(&kind, &get_pod_names(&kind, "orphan").await, ("started\n", 0)).await;
    assert_both_end_with(&kind, &get_pod_names(&kind, "group").await, ("handled\n", 0)).await;
}

#[tokio::test]
async fn terminal_and_standard_input_match_a_job() {
    let kind = Kind::enter("parity-input").await;
    let reads_input = "echo ready; read line; echo got $line";
    apply_both(&kind, "stdin", reads_input, "stdin: true", "{}");
    let uses_terminal = "stty -echo; echo ready; read line </dev/tty; echo got $line";
    apply_both(&kind, "tty", uses_terminal, "{stdin: true, tty: true}", "{}");
    for name in ["stdin", "tty"] {
        let pods = get_pod_names(&kind, name).await;
        for pod in &pods {
            wait_for_log(&kind, pod, "ready").await;
            // kubectl attaches to a terminal only from a terminal, which `script` provides.
            let kubectl = kind.tool("kubectl");
            let arguments = format!("--namespace {} attach {pod} --container main --stdin --tty", kind.namespace);
            let attach = format!("'{}' {arguments}", kubectl.get_program().display());
            let mut script = Command::new("script");
            script.env("KUBECONFIG", &kind.kubeconfig).args(["--quiet", "--command", &attach, "/dev/null"]);
            output(&mut script, "hello\n").unwrap();
        }
        assert_both_end_with(&kind, &pods, ("ready\ngot hello\n", 0)).await;
    }
}

#[tokio::test]
async fn signals_and_grace_period_match_a_job() {
    let kind = Kind::enter("parity-signals").await;
    let script = "for signal in HUP USR1 ALRM; do trap \"echo $signal\" $signal; done
                  trap 'echo TERM; sleep 2; echo saved; exit 3' TERM
                  echo ready; while :; do sleep .1; done";
    apply_both(&kind, "signals", script, "{}", "{}");
    let pods = get_pod_names(&kind, "signals").await;
    for pod in &pods {
        wait_for_log(&kind, pod, "ready").await;
        for signal in ["HUP", "USR1", "ALRM"] {
            kind.kubectl(&format!("exec {pod} --container main -- kill -{signal} 1"));
            wait_for_log(&kind, pod, signal).await;
        }
    }
    // The deadline makes the kubelet stop each container gracefully, and keep its pod.
    kind.kubectl(&format!(r#"patch pod {} --patch {{"spec":{{"activeDeadlineSeconds":1}}}}"#, pods[0]));
    kind.kubectl(r#"patch ftj signals --type merge --patch {"spec":{"timeout":"1s"}}"#);
    assert_both_end_with(&kind, &pods, ("ready\nHUP\nUSR1\nALRM\nTERM\nsaved\n", 3)).await;
}

#[tokio::test]
async fn missing_secret_is_named_as_for_a_job() {
    let kind = Kind::enter("parity-secret").await;
    let mount = "volumeMounts: [{name: settings, mountPath: /settings}]";
    apply_both(&kind, "volume", "true", mount, "volumes: [{name: settings, secret: {secretName: absent}}]");
    let variable = "env: [{name: REGION, valueFrom: {secretKeyRef: {name: absent, key: region}}}]";
    apply_both(&kind, "variable", "true", variable, "{}");
    for name in ["volume", "variable"] {
        let expected = r#"secret "absent" not found"#;
        let describe = format!("describe pod {}", get_pod_names(&kind, name).await[0]);
        until("the Job's pod names the Secret", async || kind.kubectl(&describe).contains(expected).then_some(()))
            .await;
        kind.wait_for_message(name, expected).await;
    }
}
