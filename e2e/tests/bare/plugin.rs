//! The built plugin. Its `logs` verb needs a kubelet, and is tested on kind.

use std::process::Command;

use evenkeel_e2e::{bare::kubelet::*, objects::*, process::program, root, until};
use evenkeel_shim::protocol::Verdict;
use serde_json::{Value, json};

use crate::{attempt_of, plane_with_nodes};

/// The exit code, and standard output followed by standard error.
fn call(mut plugin: Command, arguments: &str) -> (i32, String) {
    let output = plugin.current_dir(root()).args(arguments.split(' ')).output().unwrap();
    (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn offline(arguments: &str) -> (i32, String) {
    call(program("kubectl-evenkeel"), arguments)
}

fn on_file(verb: &str, content: impl AsRef<[u8]>) -> (i32, String) {
    let folder = tempfile::TempDir::new().unwrap();
    let path = folder.path().join("input.yaml");
    std::fs::write(&path, content).unwrap();
    let (code, text) = offline(&format!("{verb} -f {}", path.display()));
    (code, text.replace(folder.path().to_str().unwrap(), ""))
}

#[track_caller]
fn assert_says((code, text): (i32, String), expected: i32, parts: &[&str]) {
    assert!(
        code == expected && parts.iter().all(|part| text.contains(part)) && !text.contains('\x1b'),
        "exit code {code}: {text}"
    );
}

#[test]
fn simulate_compares_policies_from_the_files_in_the_repository() {
    let example =
        "simulate -f manifests/simulation -f manifests/examples/pipeline.yaml --fail b@8s --policy as-written,cold";
    assert_says(offline(example), 0, &["FINISH", "as-written", "extract", "Lost"]);
    let runs: Value = serde_json::from_str(&offline(&format!("{example} -o json")).1).unwrap();
    assert!(runs[0]["finishSeconds"].as_f64() < runs[1]["finishSeconds"].as_f64() && runs[1]["backupSeconds"] == 0.0);

    let replicas = "simulate -f manifests/simulation -f manifests/examples/deployment.yaml";
    assert_says(offline(&format!("{replicas} --fail a@1m --fail b1@2m --fail b2@3m")), 3, &["no node is up"]);
    assert_says(
        offline(&format!("{replicas} --fail nowhere@1m")),
        1,
        &["no node, zone or region is named \"nowhere\""],
    );
    assert_eq!(offline(&format!("{replicas} -f manifests/examples/deployment.yaml")), offline(replicas));
    assert_says(offline(&format!("{replicas} --fail a@soon")), 2, &["\"soon\" is not a time"]);
    assert_eq!(offline(&format!("{replicas} --mtbf 2h -o yaml")), offline(&format!("{replicas} --mtbf 2h -o yaml")));
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let objects = [
        node("n1", "a", "2", "2Gi"),
        node("n2", "b", "2", "2Gi"),
        job("job", "tasks: [{name: a, expectedDuration: 9s}]"),
    ];
    let documents =
        objects.iter().map(|object| serde_saphyr::to_string(object).unwrap()).collect::<Vec<_>>().join("---\n");
    let expected = on_file("simulate", &documents);
    assert_says(expected.clone(), 0, &["10.2s"]);
    let utf16: Vec<u8> = format!("\u{feff}{documents}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        format!("\u{feff}{}", documents.replace('\n', "\r\n")).into_bytes(),
        format!("---\n# nothing\n---\n{documents}---\n{{kind: Service, metadata: {{name: s, labels: }}}}\n---\n")
            .into_bytes(),
        json!({"kind": "List", "items": objects}).to_string().into_bytes(),
        objects.iter().map(|object| format!("{object:#}\n")).collect::<String>().into_bytes(),
        utf16,
    ];
    for variant in variants {
        assert_eq!(on_file("simulate", &variant), expected, "{}", String::from_utf8_lossy(&variant));
    }

    assert_says(on_file("simulate", "kind: Node\nmetadata:\n\tname: [\n"), 1, &["/input.yaml", "line 3"]);
    assert_says(
        on_file("simulate", documents.replace("TolerantJob", "TolerentJob")),
        1,
        &["should be FaultTolerantJob"],
    );
    assert_says(on_file("simulate", ""), 1, &["hold no node, pod"]);
    assert_says(on_file("simulate", "a,b\n1,2\n"), 1, &["/input.yaml, document 1", "no kind"]);
    assert_says(on_file("simulate", b"kind: Node\n# caf\xe9\n"), 1, &["line 2 is not UTF-8"]);
    assert_says(
        on_file("simulate", documents.replace("2Gi", "2GB")),
        1,
        &["document 1 (Node n1)", "memory", "\"2GB\" is not a quantity"],
    );
}

#[test]
fn names_stay_text_on_the_terminal_and_in_pictures() {
    let folder = tempfile::TempDir::new().unwrap();
    let (picture, hostile) = (folder.path().join("chart.svg"), "<script>&\x1b[2J\u{202e}");
    let list = json!({"kind": "List", "items": [node(hostile, "a", "2", "2Gi"), job("job", "tasks: [{name: a}]")]});
    assert_says(
        on_file(&format!("simulate --svg {}", picture.display()), list.to_string()),
        0,
        &[r"<script>&\u{1b}[2J\u{202e}"],
    );
    let svg = std::fs::read_to_string(picture).unwrap();
    assert!(svg.contains("&lt;script&gt;&amp;") && !svg.contains(['\x1b', '\u{202e}']), "{svg}");
}

#[test]
fn lint_finds_offline_what_the_controller_would() {
    assert_says(offline("lint -f manifests/examples"), 0, &["nightly): no problems"]);
    let cases = [
        ("{name: a, dependsOn: [b]}, {name: b, dependsOn: [a]}", "cycle: a, b"),
        ("{name: a, dependsOn: [z]}", "depends on \"z\""),
        ("{name: a}, {name: a}", "defined twice"),
        ("{name: A}", "lower-case"),
        ("{name: a, retrys: 1}", "unknown field \"spec.tasks.0.retrys\""),
        ("{name: a, retries: 5000}", "more than 1000 retries"),
        ("{name: a, timeout: -30s}", "\"-30s\" is not a time"),
        ("{name: a, dataMegabytes: -1}", "negative dataMegabytes"),
        ("{name: a, command: null}", "missing field `command`"),
        ("{name: a, podTemplate: {spec: {nodeSelectr: {}}}}", "unknown field \"spec.nodeSelectr\""),
        ("{name: a, resources: {requests: {cpu: 0.5, memory: 1GB}}}", "\"1GB\" is not a quantity"),
    ];
    for (tasks, problem) in cases {
        assert_says(
            on_file("lint", job("job", &format!("tasks: [{tasks}]")).to_string()),
            3,
            &["(FaultTolerantJob job)", problem],
        );
    }
    let cold =
        job("job", "tasks: [{name: a, resources: {limits: {cpu: 0.5}}, podTemplate: {spec: {hostNetwork: true}}}]");
    assert_says(on_file("lint", cold.to_string()), 0, &["no standby"]);
    let secret =
        job("job", "tasks: [{name: a, podTemplate: {spec: {volumes: [{name: s, secret: {defaultMode: MODE}}]}}}]");
    assert_says(
        on_file("lint", serde_saphyr::to_string(&secret).unwrap().replace("MODE", "0400")),
        0,
        &["no problems"],
    );
    assert_says(offline("completion bash"), 0, &["simulate"]);
    assert_says(offline("top"), 1, &["error: cannot find a cluster"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn top_plan_explain_and_simulate_read_the_live_cluster() {
    let plane = plane_with_nodes(1).await;
    let _running = (plane.evenkeel(&["--rebalance=off"]).await, plane.controllers("deployment,replicaset", &[]));
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    plane.create([pod("bare", "1", "1Gi"), deployment("web", 4, &pod("", "500m", "512Mi"))]).await;
    until("all are ready", async || (plane.ready("").await == 5).then_some(())).await;
    plane
        .create([node("new", "a", "4", "4Gi"), node("closed", "b", "4", "4Gi").with("spec: {unschedulable: true}")])
        .await;
    let plugin = |arguments: &str| call(plane.tool("kubectl-evenkeel"), arguments);

    assert_says(plugin("top"), 0, &["zone a", "75%", "cordoned", "between nodes"]);
    let top = yaml(&plugin("top -o yaml").1);
    assert!((top["balance"].as_f64().unwrap() - 0.5).abs() < 1e-9, "{top}");
    assert_says(
        plugin("plan --set least-age=3600"),
        0,
        &["0 pods would move", "it is young", "no Deployment or StatefulSet would recreate it"],
    );
    assert_says(plugin("plan --set least-age=0"), 0, &["3 pods would move", "evens out the load between nodes"]);
    assert_says(plugin("plan --set bend=1"), 1, &["--bend"]);
    assert_says(plugin("explain pod/bare"), 0, &["is on n0", "greatest entropy gain", "new", "the node is cordoned"]);
    let replica = plane.kubectl("get pods --selector app=web --output jsonpath={.items[0].metadata.name}");
    assert_says(
        plugin(&format!("explain {replica}")),
        0,
        &["by the spreading of replicas", "nearer to other replicas"],
    );
    assert_says(plugin("explain bare -n kube-system"), 1, &["not found"]);
    assert_says(plugin("explain other/bare"), 1, &["give a namespace with --namespace"]);
    assert_says(plugin("top --as nobody"), 1, &["cannot list nodes", "forbidden"]);
    assert_says(plugin("simulate --fail n0@10s"), 3, &["pod default/bare: lost with n0"]);

    let dumped = plane.kubectl("get nodes,pods,deployments --output yaml");
    assert_eq!(on_file("simulate --fail n0@10s --set least-age=45", dumped).0, 3);
    let elsewhere = format!("top --kubeconfig {} --context bare", plane.kubeconfig.display());
    let mut behind_a_proxy = program("kubectl-evenkeel");
    behind_a_proxy.env("HTTPS_PROXY", "http://proxy.invalid").env("NO_PROXY", "127.0.0.1");
    assert_says(call(behind_a_proxy, &elsewhere), 0, &["closed"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_is_watched_suspended_resumed_retried_and_drawn() {
    let plane = plane_with_nodes(2).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let running = Kubelets::start(&plane.client, |_| Script::Run);
    plane.apply(&job("job", "tasks: [{name: a}, {name: b, dependsOn: [a]}]"));
    plane.until_protected("job").await;
    let plugin = |arguments: &str| call(plane.tool("kubectl-evenkeel"), arguments);

    assert_says(plugin("status ftj/job"), 0, &["job: Running", "#1 n0", "#2 n1 waiting", "0.50", "waiting for task a"]);
    assert_says(plugin("retry job"), 1, &["only a job that has failed"]);
    assert_says(plugin("suspend job"), 0, &["suspended"]);
    plane.until_task("job", "it has stopped", |task| task.live.is_empty()).await;
    drop(running);
    let failing = Kubelets::start(&plane.client, |pod| match attempt_of(pod).0 {
        "b" => Script::End(Verdict::Failed("oops \u{202e}\x1b[2J".into())),
        _ => Script::succeed(),
    });
    assert_says(plugin("resume job"), 0, &["resumed"]);
    assert_says(tokio::task::block_in_place(|| plugin("status job --watch")), 3, &["job: Failed", r"oops \u{202e}"]);

    drop(failing);
    let _mended = Kubelets::start(&plane.client, |_| Script::succeed());
    assert_says(plugin("retry job"), 0, &["will run again"]);
    assert_says(tokio::task::block_in_place(|| plugin("status job --watch")), 0, &["job: Complete"]);
    assert_eq!(yaml(&plugin("status job -o json").1)["succeeded"], "2/2");
    let picture = plane.path("job.svg");
    assert_says(
        plugin(&format!("timeline job --svg {}", picture.display())),
        0,
        &["Removed", "Failed", "Succeeded", "█"],
    );
    assert!(std::fs::read_to_string(picture).unwrap().contains("× Failed"));
}
