//! The annotations, taints and pending pods that the cluster autoscaler and Karpenter act on.

use evenkeel::api::{Protection, Role, TaskStatus};
use evenkeel_e2e::{api::Kube, bare::kubelet::*, objects::*, pass, until};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::plane_with_nodes;

/// Returns the pod's `karpenter.sh/do-not-disrupt` and `safe-to-evict` annotations, or "unset".
async fn get_disruption_annotations(kube: &Kube, pod: &str) -> [String; 2] {
    let pod = kube.api::<Pod>().get(pod).await.unwrap();
    ["karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict"]
        .map(|key| pod.annotations().get(key).map_or("unset", String::as_str).to_owned())
}

#[tokio::test(flavor = "multi_thread")]
async fn disruption_annotations_follow_the_role_unless_the_template_sets_them() {
    let plane = plane_with_nodes(2).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    let own = "{karpenter.sh/do-not-disrupt: 'false', cluster-autoscaler.kubernetes.io/safe-to-evict: 'true'}";
    let cases =
        [("default", "{}", ["true", "unset"], ["unset", "true"]), ("own", own, ["false", "true"], ["false", "true"])];
    for (name, annotations, on_primary, on_standby) in cases {
        plane.apply(&job(
            name,
            &format!("{{podTemplate: {{metadata: {{annotations: {annotations}}}}}, tasks: [{{name: a}}]}}"),
        ));
        let (primary, standby) = plane.until_protected(name).await;
        assert_eq!(get_disruption_annotations(&plane, &primary.pod).await, on_primary);
        assert_eq!(get_disruption_annotations(&plane, &standby.pod).await, on_standby);

        plane.kubectl(&format!("delete pod {} --wait=false", primary.pod));
        plane.kubectl(&format!("wait pod {} --for condition=evenkeel.dev/promoted --timeout 1m", standby.pod));
        assert_eq!(get_disruption_annotations(&plane, &standby.pod).await, on_primary);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn scale_down_taints_move_a_standby_like_a_cordon() {
    let plane = plane_with_nodes(4).await;
    let _evenkeel = plane.evenkeel(&[]).await;
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    plane.apply(&job("job", "tasks: [{name: a}]"));
    for taint in ["karpenter.sh/disrupted", "ToBeDeletedByClusterAutoscaler"] {
        let node = plane.until_protected("job").await.1.node;
        plane.kubectl(&format!("taint node {} {taint}:NoSchedule", node.as_ref().unwrap()));
        let has_moved = |task: &TaskStatus| task.attempt(Role::Backup).is_some_and(|standby| standby.node != node);
        plane.until_task("job", "the standby has moved", has_moved).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn standby_stays_unschedulable_for_an_autoscaler_when_scale_up_is_on() {
    let plane = plane_with_nodes(1).await;
    let _evenkeel = plane.evenkeel(&["--standby-scale-up=true"]).await;
    let _kubelets = Kubelets::start(&plane.client, |_| Script::Run);
    plane.apply(&job("job", "tasks: [{name: a}]"));
    let get_unschedulable = async || {
        let (_, pods) = plane.snapshot().await;
        pods.into_iter().find(|pod| pod.is_standby() && pod.unschedulable.is_some())
    };
    let pending = until("the standby is unschedulable", get_unschedulable).await;
    assert_eq!(pending.rules.node_terms, None, "Karpenter ignores a pod with matchFields");
    pass(2).await;
    assert_eq!(plane.status("job").await.unwrap().tasks[0].protection, Some(Protection::Unprotected));

    plane.create([node("new", "b", "4", "4Gi")]).await;
    let (_, standby) = plane.until_protected("job").await;
    assert_eq!((standby.pod.as_str(), standby.node.as_deref()), (&*pending.name, Some("new")));
}
