//! Nearest-first against flat rebalancing, on the grid paper's 10 clusters of 1 to 5 sites of 1 to 5 nodes, with 1 to
//! 50 pods on each. A cluster is a region here, and a site a zone.

use std::path::Path;

use anyhow::Result;
use evenkeel::{
    api::names::{REGION_LABEL, ZONE_LABEL},
    model::Cluster,
    policy::{
        placement::Placer,
        rebalance::{Settings, Situation, plan},
    },
};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use crate::{
    data, plot, row,
    table::{heading, mean},
};

fn grid(seed: u64) -> Cluster {
    let (mut rng, mut cluster, replica) =
        (SmallRng::seed_from_u64(seed), Cluster::default(), data::replicas("1", "1Gi"));
    for region in 0..10 {
        for zone in 0..rng.random_range(1..=5) {
            for _ in 0..rng.random_range(1..=5) {
                let (index, first) = (cluster.id_limit(), cluster.total_load().pods as usize);
                let mut node = data::node(index, 60, 1.0);
                node.labels.extend([
                    (REGION_LABEL.into(), region.to_string()),
                    (ZONE_LABEL.into(), format!("{region}-{zone}")),
                ]);
                // Workloads of two replicas, so that keeping their spread seldom stands in the way.
                (first..first + rng.random_range(1..=50))
                    .for_each(|n| data::put(&mut cluster, &node.name, replica(n / 2, n)));
                cluster.put_node(node);
            }
        }
    }
    cluster
}

/// All moves, those between zones, those between regions, and the widest gap in pods that is left.
fn rebalance(mut cluster: Cluster, settings: &Settings) -> [f64; 4] {
    let moves = plan(
        cluster.clone(),
        &Placer::default(),
        settings,
        &Situation { now: jiff::Timestamp::MAX, ..Situation::default() },
    )
    .moves;
    let label = |node: &str, key| cluster.node(node).and_then(|node| node.label(key));
    let crossing =
        |key| moves.iter().filter(|planned| label(&planned.from, key) != label(&planned.to, key)).count() as f64;
    let (zones, regions) = (crossing(ZONE_LABEL), crossing(REGION_LABEL));
    for planned in &moves {
        cluster.remove_pod(&planned.from, &planned.pod.uid);
        cluster.add_pod(&planned.to, planned.pod.clone());
    }
    let counts = cluster.ids().map(|id| cluster[id].pods.len());
    [moves.len() as f64, zones, regions, (counts.clone().max().unwrap_or(0) - counts.min().unwrap_or(0)) as f64]
}

pub fn run(plots: &Path, seeds: u64) -> Result<()> {
    heading("Rebalancing the grid", &["Order", "Moves", "Between zones", "Between regions", "Widest gap left, pods"]);
    let curves =
        [("Nearest first", Settings::default()), ("Flat", Settings { levels: Vec::new(), ..Settings::default() })].map(
            |(name, settings)| {
                let mut runs: Vec<_> = (0..seeds).map(|seed| rebalance(grid(seed), &settings)).collect();
                row!(
                    name,
                    [0, 1, 2, 3].map(|column| format!("{:.1}", mean(runs.iter().map(|run| run[column])))).join(" | ")
                );
                runs.sort_by(|a, b| a[1].total_cmp(&b[1]));
                (name.to_owned(), runs.iter().zip(1..).map(|(run, rank)| (f64::from(rank), run[1])).collect())
            },
        );
    plot::lines(&plots.join("grid.svg"), ["Moves between zones on random grids", "Grids, sorted", "Moves"], &curves)
}
