//! The chart's life cycle and its RBAC rules.

use std::{collections::BTreeSet, fs, path::Path};

use evenkeel_e2e::{
    bare::{ControlPlane, Server, kubelet::*, proxy::Proxy, shims::Shims},
    objects::*,
    process::run,
    root, until,
};
use serde_json::Value;

use crate::plane_with_nodes;

fn helm(plane: &ControlPlane, arguments: &str, chart: Option<&Path>) {
    run(plane.tool("helm").args(arguments.split(' ')).args(chart));
}

#[tokio::test(flavor = "multi_thread")]
async fn any_release_name_and_namespace_install_and_an_upgrade_and_a_rollback_update_the_crd() {
    let plane = ControlPlane::start().await;
    plane.kubectl("delete crd faulttolerantjobs.evenkeel.dev");
    let chart = root().join("charts/evenkeel");
    for (release, namespace) in [("1.2", "true"), (&"x".repeat(53), "123")] {
        let place = format!("{release} --namespace {namespace}");
        helm(&plane, &format!("install --create-namespace --take-ownership {place}"), Some(&chart));
        helm(&plane, &format!("uninstall --no-hooks {place}"), None);
    }

    let newer = plane.path("newer");
    run(std::process::Command::new("cp").arg("-r").args([&chart, &newer]));
    let crd = fs::read_to_string(newer.join("templates/crd.yaml")).unwrap();
    fs::write(newer.join("templates/crd.yaml"), crd.replace("- ftj\n", "- ftj\n    - newer\n")).unwrap();
    let short_names = || plane.kubectl("get crd faulttolerantjobs.evenkeel.dev -o jsonpath={.spec.names.shortNames}");

    helm(&plane, "install --take-ownership other", Some(&chart));
    plane.apply(&job("kept", "tasks: [{name: a}]"));
    helm(&plane, "upgrade other", Some(&newer));
    assert_eq!(short_names(), r#"["ftj","newer"]"#);
    helm(&plane, "rollback other", None);
    assert_eq!(short_names(), r#"["ftj"]"#);
    helm(&plane, "uninstall --no-hooks other", None);
    plane.kubectl("get ftj kept");
}

#[tokio::test(flavor = "multi_thread")]
async fn viewers_read_jobs_and_editors_write_them_in_their_own_namespace_but_never_a_status() {
    let plane = ControlPlane::start().await;
    let _aggregation = plane.controllers("clusterrole-aggregation", &[]);
    for role in ["view", "edit"] {
        plane.kubectl(&format!("create rolebinding {role} --clusterrole {role} --user {role}"));
    }
    let can = |request: &str| plane.try_kubectl(&format!("auth can-i {request}"), "").is_ok();
    for allowed in ["list ftj --as view", "get ftj --as edit", "create ftj --as edit", "delete ftj --as edit"] {
        until(allowed, async || can(allowed).then_some(())).await;
    }
    for refused in ["create ftj --as view", "update ftj --subresource status --as edit", "list ftj -n other --as edit"]
    {
        assert!(!can(refused), "{refused}");
    }
}

/// Each verb and resource of the server's own roles.
fn granted(plane: &ControlPlane) -> BTreeSet<String> {
    let roles = yaml(&plane.kubectl("--namespace evenkeel-system get clusterrole/evenkeel role/evenkeel -o json"));
    let each = |list: &Value| list.as_array().unwrap().clone();
    let rules = each(&roles["items"]).into_iter().flat_map(|role| each(&role["rules"]));
    let mut granted = BTreeSet::new();
    for rule in rules {
        for verb in each(&rule["verbs"]) {
            let name = |resource: Value| format!("{} {}", verb.as_str().unwrap(), resource.as_str().unwrap());
            granted.extend(each(&rule["resources"]).into_iter().map(name));
        }
    }
    granted
}

#[tokio::test(flavor = "multi_thread")]
async fn the_server_uses_every_verb_that_it_is_granted() {
    let plane = plane_with_nodes(2).await;
    plane.apply(&yaml(
        "{apiVersion: v1, kind: PersistentVolume, metadata: {name: data},
          spec: {accessModes: [ReadWriteOnce], capacity: {storage: 1Gi}, hostPath: {path: /data}}}",
    ));
    plane.apply(&yaml(
        "{apiVersion: v1, kind: PersistentVolumeClaim,
          metadata: {name: data, annotations: {pv.kubernetes.io/bind-completed: 'yes'}},
          spec: {accessModes: [ReadWriteOnce], volumeName: data, resources: {requests: {storage: 1Gi}}}}",
    ));
    let proxy = Proxy::start(&plane).await;
    let flags = ["--lease=evenkeel", "--hostname=me", "--report-service=evenkeel", "--least-age=0"];
    let server = Server::start(&plane, &proxy.kubeconfig, &flags).await;
    let lease = r#"{"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "evenkeel"}, "spec":
        {"holderIdentity": "other_1", "leaseDurationSeconds": 3600, "renewTime": "2027-01-01T00:00:00.000000Z"}}"#;
    plane.try_kubectl("--namespace evenkeel-system create --filename -", lease).unwrap();
    until("the leader's pod is looked up", async || proxy.interference().used.contains("get pods").then_some(())).await;
    let handover = r#"{"spec":{"holderIdentity":"me_1","renewTime":"2027-01-01T00:00:01.000000Z"}}"#;
    plane.kubectl(&format!("--namespace evenkeel-system patch lease evenkeel --patch {handover}"));
    let _running = (plane.scheduler_for(&server), plane.controllers("deployment,replicaset", &[]));
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    let shims = Shims::start(&plane, &server, "");

    // A lost standby, a promotion, a claim to look up, a job that expires, one that is deleted, and a node to fill.
    plane.apply(&job("job", "tasks: [{name: a, idempotent: true}]"));
    plane.until_task("job", "both are heard", |task| task.live.iter().filter(|live| live.heard).count() == 2).await;
    shims.silence(&plane.until_protected("job").await.1.pod);
    let claim = "podTemplate: {spec: {volumes: [{name: v, persistentVolumeClaim: {claimName: data}}]}}";
    plane.apply(&job("brief", &format!("{{ttlSecondsAfterFinished: 0, {claim}, tasks: [{{name: a, timeout: 2s}}]}}")));
    plane.until_task("job", "the standby is lost", |task| !task.history.is_empty()).await;
    let (primary, standby) = plane.until_protected("job").await;
    plane.kubectl(&format!("delete pod {} --wait=false", primary.pod));
    plane.kubectl(&format!("wait pod {} --for condition=evenkeel.dev/promoted --timeout 1m", standby.pod));
    plane.kubectl("delete ftj job");
    plane.apply(&deployment("web", 8, &pod("", "750m", "0")));
    plane.until_bound("app=web", 8).await;
    plane.create([node("empty", "a", "4", "4Gi")]).await;

    // kube-scheduler renews the Lease, and the API server counts an apply that creates as a create too.
    // Admission checks the right to update finalizers when a pod blocks its owner's deletion.
    let indirect = ["update leases", "create configmaps", "update faulttolerantjobs/finalizers"];
    let mut unused = &granted(&plane) - &indirect.map(String::from).into();
    until("every verb has been used", async || {
        unused = &unused - &proxy.interference().used;
        eprintln!("not used yet: {unused:?}");
        unused.is_empty().then_some(())
    })
    .await;
}
