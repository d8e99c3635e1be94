//! How long the planner and the plugin take on large inputs.

use std::time::Instant;

use anyhow::Result;
use evenkeel::{
    model::{Cluster, Health, Node},
    policy::{
        placement::Placer,
        rebalance::{Settings, Situation, plan},
    },
};
use evenkeel_e2e::{bare::ControlPlane, objects, process};
use rand::{RngExt, SeedableRng, rngs::SmallRng};
use serde_json::json;

use crate::{
    data, row,
    table::{heading, quantile},
};

const NODES: usize = 5000;

fn time<T>(what: &str, mut work: impl FnMut() -> T) {
    let once = |_| {
        let began = Instant::now();
        std::hint::black_box(work());
        began.elapsed().as_secs_f64() * 1000.0
    };
    row!(what, format!("{:.0} ms", quantile(&[(); 3].map(once), 0.5)));
}

/// 150,000 pods of four sizes and 1,500 workloads, at random on the nodes that are not `empty`.
fn busy_cluster(empty: impl Fn(usize) -> bool, lost: impl Fn(usize) -> bool) -> Cluster {
    let (mut rng, mut cluster) = (SmallRng::seed_from_u64(1), Cluster::default());
    let health = |index| if lost(index) { Health::Unreachable } else { Health::Ready };
    let ids: Vec<_> = (0..NODES)
        .map(|index| cluster.put_node(Node { health: health(index), ..data::node(index, 80, 1.0) }))
        .collect();
    let hosts: Vec<_> = ids.iter().filter(|id| !empty(id.index())).map(|&id| cluster[id].name.clone()).collect();
    let sizes =
        [("500m", "1Gi"), ("1", "512Mi"), ("2", "2Gi"), ("1", "2Gi")].map(|(cpu, memory)| data::replicas(cpu, memory));
    (0..150_000)
        .for_each(|n| data::put(&mut cluster, &hosts[rng.random_range(0..hosts.len())], sizes[n % 4](n % 1500, n)));
    cluster
}

pub async fn run() -> Result<()> {
    heading("Speed, median of three", &["What", "Time"]);
    let situation = Situation { now: jiff::Timestamp::MAX, ..Situation::default() };
    let cases = [
        ("50 nodes have returned", busy_cluster(|index| index < 50, |_| false)),
        ("a zone has returned", busy_cluster(|index| index % 3 == 0, |_| false)),
        ("a zone is lost", busy_cluster(|_| false, |index| index % 3 == 0)),
    ];
    for (what, cluster) in &cases {
        let planning = || plan(cluster.clone(), &Placer::default(), &Settings::default(), &situation).moves.len();
        time(&format!("A plan for 5,000 nodes and 150,000 pods: {what}"), planning);
    }
    time("Its snapshot, the only part under the lock that binding takes", || cases[0].1.clone());

    let plane = ControlPlane::start().await;
    let mut rng = SmallRng::seed_from_u64(1);
    let mut task = |index: usize| {
        (Vec::from_iter((index >= 200).then(|| rng.random_range(0..index))), rng.random_range(10.0..100.0))
    };
    let nodes = (0..1000).map(|index| objects::node(&format!("n{index}"), &(index % 3).to_string(), "8", "8Gi"));
    let items: Vec<_> = nodes.chain([data::job_json(&(0..1000).map(&mut task).collect())]).collect();
    std::fs::write(plane.path("input.yaml"), serde_saphyr::to_string(&json!({"kind": "List", "items": items}))?)?;
    let mut simulate = process::program("kubectl-evenkeel");
    simulate.args(["simulate", "--mtbf=10h", "-f"]).arg(plane.path("input.yaml"));
    time("`simulate`, 1,000 tasks on 1,000 nodes", || process::run(&mut simulate));

    plane
        .create((0..NODES).map(|index| objects::node(&format!("n{index}"), &(index % 3).to_string(), "8", "8Gi")))
        .await;
    plane
        .create(
            (0..2 * NODES)
                .map(|index| objects::ballast(&format!("p{index}"), &format!("n{}", index % NODES), "1", "1Gi")),
        )
        .await;
    time("`top`, 5,000 nodes and 10,000 pods", || process::run(plane.tool("kubectl-evenkeel").arg("top")));
    time("`kubectl get nodes,pods -A` on the same", || plane.kubectl("get nodes,pods -A"));
    Ok(())
}
