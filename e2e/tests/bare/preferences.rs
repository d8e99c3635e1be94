//! The server's weighing of soft preferences against the real kube-scheduler's.

use evenkeel::{
    model::{FitCheck, Pod, wire::PodObject},
    policy::placement::Placer,
};
use evenkeel_e2e::{bare::ControlPlane, objects::*, pass};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::{Value, json};

use crate::dice::{Dice, SOFT};

/// Adds a term that matches no pod and so changes no score, but that only kube-scheduler can weigh.
fn for_kube_scheduler(mut pod: Value) -> Value {
    let none = json!({"matchLabels": {"none": "none"}});
    let term = json!({"topologyKey": "none", "labelSelector": none, "namespaceSelector": none});
    let terms = &mut pod["spec"]["affinity"]["podAffinity"][SOFT];
    let own = terms.as_array().into_iter().flatten().cloned();
    *terms = own.chain([json!({"weight": 1, "podAffinityTerm": term})]).collect();
    pod
}

/// The metadata of a ReplicaSet's pod.
fn replica_metadata(plane: &ControlPlane) -> Value {
    plane.apply(&deployment("set", 0, &pod("", "1", "0")).with("kind: ReplicaSet"));
    let uid = plane.kubectl("get replicaset set --output jsonpath={.metadata.uid}");
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "set", "uid": uid, "controller": true});
    json!({"metadata": {"labels": {"app": "set"}, "ownerReferences": [owner]}})
}

#[tokio::test(flavor = "multi_thread")]
async fn preferences_are_weighed_exactly_as_kube_scheduler_weighs_them() {
    let plane = ControlPlane::start().await;
    let (mut dice, replica) = (Dice(SmallRng::seed_from_u64(1)), replica_metadata(&plane).to_string());
    let unwanted = |keys: &[&str]| {
        let taints = Vec::from_iter(keys.iter().map(|key| json!({"key": key, "effect": "PreferNoSchedule"})));
        json!({"spec": {"taints": taints}}).to_string()
    };
    let mut nodes = Vec::from_iter((0..12).map(|index| dice.node(&format!("n{index}"))));
    nodes.push(node("once", "a", "4", "4Gi").with(&unwanted(&["x"])).with("metadata: {labels: {size: '1'}}"));
    nodes.push(node("twice", "b", "4", "4Gi").with(&unwanted(&["x", "y"])));
    let ready = "status: {conditions: [{type: Ready, status: 'True'}]}";
    plane.create(nodes.into_iter().map(|node| node.with(ready))).await;
    let needs_a = "spec: {affinity: {podAffinity: {requiredDuringSchedulingIgnoredDuringExecution:
        [{topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {app: a}}}]}}}";
    plane.create([ballast("needs-a", "n0", "0", "0").with(needs_a)]).await;
    let _evenkeel = plane.evenkeel(&["--rebalance=off"]).await;

    let mut swayed = 0;
    for name in (0..150).map(|index| format!("p{index}")) {
        let object = dice.choosy_pod(&name).with(if dice.0.random_bool(0.3) { &replica } else { "{}" });
        let pod: Pod = serde_json::from_str::<PodObject>(&object.to_string()).unwrap().into();
        let (cluster, placer) = (plane.snapshot().await.0, Placer::default());
        let fit = FitCheck::new(&cluster, &pod);
        let ours = placer.choose(&cluster, &pod, cluster.ids(), |id| fit.may_fit(id)).unwrap();
        swayed += usize::from(placer.rank(&cluster, &pod, cluster.ids().filter(|&id| fit.may_fit(id)))[0].id != ours);

        plane.create([for_kube_scheduler(object)]).await;
        assert_eq!(plane.node_of(&name).await, *cluster[ours].name, "{pod:#?}");
    }
    assert!(swayed > 75, "only {swayed} pods went elsewhere than by entropy alone");
}

#[tokio::test(flavor = "multi_thread")]
async fn replicas_are_spread_exactly_as_kube_scheduler_spreads_them() {
    let plane = ControlPlane::start().await;
    let places = [("a", "2"), ("a", "4"), ("a", "16"), ("a", "8"), ("b", "3"), ("b", "32"), ("c", "1")];
    plane.create(places.iter().zip(0..).map(|((zone, cpu), n)| node(&format!("n{n}"), zone, cpu, "64Gi"))).await;
    plane.kubectl("create service clusterip web --clusterip None");
    let workloads = [json!({"metadata": {"labels": {"app": "web"}}}), replica_metadata(&plane)];
    let _evenkeel = plane.evenkeel(&["--rebalance=off"]).await;

    for workload in workloads {
        let (replica, mut outcomes) = (pod("", "250m", "1Gi").with(&workload.to_string()), Vec::new());
        for replica in [replica.clone(), for_kube_scheduler(replica)] {
            // One at a time, as kube-scheduler's own choice is known to the ledger only when it binds.
            for index in 0..24 {
                plane.create([replica.clone().with(&format!("metadata: {{name: p{index}}}"))]).await;
                plane.node_of(&format!("p{index}")).await;
            }
            outcomes.push(plane.counts("").await);
            plane.kubectl("delete pods --all");
            pass(2).await;
        }
        assert_eq!(outcomes[0], outcomes[1]);
        assert!(outcomes[0]["n6"] > 1, "by entropy alone the smallest node would get no more than one");
    }
}
