use std::collections::BTreeMap;

use evenkeel::{
    api::{JobPhase, Protection},
    model::{Node, Pod, wire::*},
};
use evenkeel_e2e::{
    kind::{Fault, Kind, WORKERS},
    objects::*,
    pass, until,
};
use kube::Api;

/// Per node and resource: load and capacity.
type Loads = BTreeMap<String, [(f64, f64); 2]>;

/// The mean over CPU and memory of `Σ p·ln(p/q)`.
fn imbalance(loads: &Loads) -> f64 {
    let of = |resource: usize| {
        let (load, capacity) =
            loads.values().fold((0.0, 0.0), |sum, node| (sum.0 + node[resource].0, sum.1 + node[resource].1));
        let shares = loads.values().map(|node| (node[resource].0 / load, node[resource].1 / capacity));
        shares.filter(|(p, _)| *p > 0.0).map(|(p, q)| p * (p / q).ln()).sum::<f64>()
    };
    (of(0) + of(1)) / 2.0
}

#[tokio::test]
async fn a_burst_lands_as_the_formula_predicts_with_existing_load_counted() {
    let kind = Kind::enter("burst").await;
    let all_pods = async || {
        Api::<PodObject>::all(kind.client.clone())
            .list(&Default::default())
            .await
            .unwrap()
            .into_iter()
            .map(Pod::from)
            .filter(|pod| !pod.finished)
    };
    until("earlier tests' pods are gone", async || {
        all_pods()
            .await
            .all(|pod| pod.namespace.ends_with("-system") || *pod.namespace == *"local-path-storage")
            .then_some(())
    })
    .await;
    kind.create([ballast("cpu", WORKERS[0], "330m", "10Mi"), ballast("memory", WORKERS[2], "10m", "900Mi")]).await;

    let nodes = Api::<NodeObject>::all(kind.client.clone())
        .list(&Default::default())
        .await
        .unwrap()
        .into_iter()
        .map(Node::from);
    let empty = |node: Node| {
        (node.name.to_string(), [(0.0, node.allocatable.cpu as f64), (0.0, node.allocatable.memory as f64)])
    };
    let mut loads: Loads = nodes.map(empty).collect();
    let add = |loads: &mut Loads, node: &str, cpu: i64, memory: i64| {
        let node = loads.get_mut(node).unwrap();
        (node[0].0, node[1].0) = (node[0].0 + cpu as f64, node[1].0 + memory as f64);
    };
    all_pods().await.for_each(|pod| add(&mut loads, pod.node.as_deref().unwrap(), pod.load.cpu, pod.load.memory));
    let mut predicted = BTreeMap::<String, usize>::new();
    for _ in 0..24 {
        let with_pod_on = |node: &str| {
            let mut after = loads.clone();
            add(&mut after, node, 50, 64 << 20);
            after
        };
        let best = WORKERS
            .into_iter()
            .min_by(|a, b| imbalance(&with_pod_on(a)).total_cmp(&imbalance(&with_pod_on(b))))
            .unwrap();
        loads = with_pod_on(best);
        *predicted.entry(best.into()).or_default() += 1;
    }
    assert!(predicted.values().any(|count| *count != 6), "the existing load must matter");

    kind.create((0..24).map(|index| pod(&format!("p{index}"), "50m", "64Mi"))).await;
    assert_eq!(kind.until_bound("", 24).await, predicted);
}

#[tokio::test]
async fn p6_while_evenkeel_is_down_other_pods_schedule_and_its_own_bind_on_its_return() {
    let mut kind = Kind::enter("down").await;
    kind.stop_operator();
    kind.create([pod("ours", "10m", "10Mi"), pod("other", "10m", "10Mi").with("spec: {schedulerName: null}")]).await;
    kind.node_of("other").await;
    pass(2).await;
    assert!(kind.counts("").await.is_empty());

    // Its own pods come back without it, since the default scheduler places them.
    kind.heal();
    kind.node_of("ours").await;
}

#[tokio::test]
async fn with_one_node_a_job_runs_and_says_that_it_is_unprotected() {
    let mut kind = Kind::enter("alone").await;
    WORKERS[1..].iter().for_each(|node| _ = kind.inflict(Fault::Cordon, node));
    kind.apply(&job("job", "tasks: [{name: a}]"));
    let status = kind.until_ended("job", JobPhase::Complete).await;
    assert_eq!((status.tasks[0].protection, status.tasks[0].attempts), (Some(Protection::Unprotected), 1));
    kind.kubectl("wait ftj job --for condition=Protected=False --timeout 1s");
    assert!(kind.until_event("Unprotected").await.contains("no other node"));
}

#[tokio::test]
async fn ant_colony_tasks_favour_the_nodes_labelled_fast() {
    let mut kind = Kind::enter("ants").await;
    let fast = [WORKERS[1], WORKERS[3]];
    fast.iter().for_each(|node| _ = kind.inflict(Fault::LabelFast, node));
    kind.apply(&job(
        "job",
        "{placement: AntColony, tasks: [{name: a, items: [1, 2, 3, 4, 5, 6], expectedDuration: 9s, backup: Cold}]}",
    ));
    kind.until_ended("job", JobPhase::Complete).await;
    assert_eq!(Vec::from_iter(kind.counts("").await.into_keys()), fast);
}
