use std::assert_matches;

use evenkeel::{
    api::{JobPhase, Role},
    model::wire::PodObject,
};
use evenkeel_e2e::{
    api::Kube,
    bare::{Server, kubelet::*},
    objects::*,
    pass,
};
use evenkeel_shim::protocol::{Activity, Door, Mode, Reply, Report, Verdict};
use kube::api::Patch;
use serde_json::json;

use crate::plane_with_nodes;

#[tokio::test(flavor = "multi_thread")]
async fn a_pod_speaks_only_for_itself_and_forged_replayed_or_oversized_reports_are_refused() {
    let plane = plane_with_nodes(2).await;
    let (server, _scheduler) = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    plane.apply(&job("job", "tasks: [{name: a}]"));
    let (primary, standby) = plane.until_protected("job").await;

    plane.wait_for_run_orders(&primary.pod).await;

    // An impostor with the primary's labels and annotations, and with a result.
    let real = yaml(&plane.kubectl(&format!("get pod {} --output json", primary.pod)));
    let mut impostor = ballast("impostor", "n0", "0", "0").with("spec: {serviceAccountName: default}");
    for field in ["labels", "annotations"] {
        impostor["metadata"][field] = real["metadata"][field].clone();
    }
    impostor["metadata"]["finalizers"] = real["metadata"]["finalizers"].clone();
    plane.create([impostor]).await;
    let result = json!({"status": ended(&Verdict::Succeeded([("by".into(), "forger".into())].into()))});
    plane.api::<PodObject>().patch_status("impostor", &Default::default(), &Patch::Merge(result)).await.unwrap();

    let token = |pod: &str, audience: &str| {
        let bound = format!("--audience {audience} --bound-object-kind Pod --bound-object-name {pod}");
        plane.kubectl(&format!("create token default {bound}")).trim().to_owned()
    };
    let success = |beat, value: &str| {
        let activity = Activity::Ended(Verdict::Succeeded([("by".into(), value.into())].into()));
        json!(Report { beat, activity, ..Report::default() }).to_string()
    };
    let post = |token: &str, body: &str| Server::post(&server.report_url(), token, body);
    let (own, unbound) =
        (token(&primary.pod, "evenkeel.dev"), plane.kubectl("create token default --audience evenkeel.dev"));
    for (token, status) in [
        ("made-up", 401),
        (unbound.trim(), 401),
        (&token(&primary.pod, "other"), 401),
        (&token("impostor", "evenkeel.dev"), 404),
    ] {
        assert_eq!(post(token, &success(1, "forger")).0, status);
    }
    assert_eq!(post(&own, "{").0, 400);
    assert_eq!(post(&own, &success(1, &"x".repeat(3000))).0, 400);
    assert_eq!(post(&own, &success(1, &"x".repeat(20_000))).0, 413);

    let door = Some(Door { address: ([127, 0, 0, 1], 1).into(), secret: "open-sesame".into() });
    let standby_token = token(&standby.pod, "evenkeel.dev");
    assert_eq!(post(&standby_token, &json!(Report { beat: 1, door, ..Report::default() }).to_string()).0, 200);
    let (_, reply) = post(&own, &json!(Report { beat: 5, ..Report::default() }).to_string());
    assert_matches!(serde_json::from_str::<Reply>(&reply).unwrap().orders.mode, Mode::Run(_));
    assert_eq!(post(&own, &success(5, "replay")).0, 409);

    // A standby that was never told to run cannot win by saying that it has.
    assert_eq!(post(&standby_token, &success(2, "standby")).0, 200);
    plane
        .until_task("job", "the standby is dropped", |task| task.attempt(Role::Backup).is_none_or(|s| s.number > 2))
        .await;
    assert_eq!(post(&own, &success(6, "primary")).0, 200);
    assert_eq!(plane.until_ended("job", JobPhase::Complete).await.tasks[0].outputs["by"], "primary");

    let everything = plane.kubectl("get ftj,pods,events --output yaml") + &server.process().log();
    assert!([own.as_str(), &standby_token, "open-sesame"].iter().all(|secret| !everything.contains(secret)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lost_impostor_lowers_no_safety_and_a_job_makes_pods_only_in_its_own_namespace() {
    let plane = plane_with_nodes(2).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |pod| {
        if &*pod.name == "impostor" { Script::End(Verdict::Terminated) } else { Script::Run }
    });
    plane.apply(&job("job", "tasks: [{name: a}]"));
    let (primary, _) = plane.until_protected("job").await;
    plane.wait_for_run_orders(&primary.pod).await;
    let before = plane.status("job").await.unwrap();

    // It has even the owner reference, and is on a node that is known to be off.
    plane.create([node("dead", "a", "4", "4Gi")]).await;
    plane.kubectl("taint node dead node.kubernetes.io/out-of-service:NoExecute");
    let mut impostor = ballast("impostor", "dead", "0", "0");
    let real = yaml(&plane.kubectl(&format!("get pod {} --output json", primary.pod)));
    for field in ["labels", "annotations", "finalizers", "ownerReferences"] {
        impostor["metadata"][field] = real["metadata"][field].clone();
    }
    let elsewhere = Kube { namespace: "kube-public".into(), ..(*plane).clone() };
    plane.create([impostor.clone()]).await;
    plane.kubectl("wait --for delete pod/impostor --timeout 1m");
    elsewhere.create([impostor]).await;
    elsewhere.until_no_finalizers().await;
    elsewhere.kubectl("delete pod impostor");
    // Longer than the safety record takes to be saved.
    pass(6).await;
    assert_eq!(plane.status("job").await.unwrap().tasks[0].history, before.tasks[0].history);
    assert_eq!(plane.kubectl("--namespace evenkeel-system get configmap evenkeel-node-safety --ignore-not-found"), "");

    let abroad = job("abroad", "{podTemplate: {metadata: {namespace: kube-public}}, tasks: [{name: a}]}");
    assert!(plane.try_apply(&abroad).unwrap_err().contains("unknown field"));
    plane.create([abroad]).await;
    plane.until_protected("abroad").await;
    assert!(elsewhere.pods("").await.is_empty());
}
