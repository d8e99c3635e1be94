//! Nodes that leave a busy kind cluster and return. The tests check the outcomes, and a benchmark reports the times.

use std::time::{Duration, Instant};

use evenkeel::model::{Pod, wire::PodObject};
use kube::Api;

use crate::{
    kind::{Fault, Kind, WORKERS},
    objects::{deployment, pod},
    pass, until,
};

const WEB: &str = "app=web";
/// Each replica requests an eighth of a worker's CPU, whatever the machine, and three workers can hold them all.
pub const REPLICAS: usize = 16;

pub struct Return {
    pub took: Duration,
    pub evictions: usize,
    /// The evictions without which the same balance could not be had.
    pub fewest: usize,
}

pub async fn make_busy(kind: &Kind) {
    let cores = kind.kubectl(&format!("get node {} --output jsonpath={{.status.allocatable.cpu}}", WORKERS[0]));
    let cpu = format!("{}m", cores.parse::<evenkeel::model::Quantity>().unwrap().thousandths() / 8);
    kind.apply(&deployment("web", REPLICAS, &pod("", &cpu, "0")));
    kind.until_even(WEB, REPLICAS, WORKERS.len()).await;
}

/// Kills the nodes, and returns how long it takes until as many replicas as there is room for are ready elsewhere.
pub async fn lose(kind: &mut Kind, nodes: &[&str], replicas: usize) -> Duration {
    let began = Instant::now();
    nodes.iter().for_each(|node| _ = kind.inflict(Fault::Kill, node));
    let elsewhere = async || {
        let pods = Api::<PodObject>::namespaced(kind.client.clone(), &kind.namespace);
        let pods = pods.list(&kube::api::ListParams::default().labels(WEB)).await.ok()?.into_iter().map(Pod::from);
        let serving = pods.filter(|pod| pod.ready && pod.node.as_deref().is_some_and(|node| !nodes.contains(&node)));
        (serving.count() >= replicas).then_some(())
    };
    until("the replicas run elsewhere", elsewhere).await;
    began.elapsed()
}

/// Undoes the faults, waits until the load is even, and checks that nothing more is evicted.
pub async fn heal(kind: &mut Kind) -> Return {
    let evictions = async |kind: &Kind| kind.events("Rebalanced").await.len();
    let (before, evicted_before, began) = (kind.counts(WEB).await, evictions(kind).await, Instant::now());
    kind.heal();
    kind.until_even(WEB, REPLICAS, WORKERS.len()).await;
    let took = began.elapsed();

    pass(1).await;
    let (after, evicted) = (kind.counts(WEB).await, evictions(kind).await);
    pass(5).await;
    assert_eq!((kind.counts(WEB).await, evictions(kind).await), (after.clone(), evicted), "it has not settled");
    let fewest = after.iter().map(|(node, count)| count.saturating_sub(before.get(node).copied().unwrap_or(0))).sum();
    Return { took, evictions: evicted - evicted_before, fewest }
}
