//! Entropy placement against round robin and a load threshold.

use std::path::Path;

use anyhow::Result;
use evenkeel::{
    model::{Cluster, FitCheck, Pod, Resource},
    policy::placement::Placer,
};
use evenkeel_e2e::objects;
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::SliceRandom};

use crate::{
    data::{self, Openb},
    plot, row,
    table::{deviation, heading, mean},
};

const THRESHOLD: f64 = 0.8;
pub const COLUMNS: [&str; 5] = ["Policy", "Pods placed", "Imbalance", "Utilisation s.d., CPU", "s.d., memory"];

#[derive(Clone, Copy, Debug)]
enum Policy {
    Entropy,
    /// The next node with room.
    RoundRobin,
    /// The same, but skipping nodes that the pod would take over the threshold while any other will do.
    Threshold,
}

/// Pods placed, imbalance, and the standard deviations of CPU and memory utilisation.
pub fn measure(cluster: &Cluster) -> [f64; 4] {
    let ids: Vec<_> = cluster.ids().collect();
    let spread = |resource| {
        let share = |id: &_| cluster[*id].load.get(&resource) as f64 / cluster[*id].allocatable.get(&resource) as f64;
        deviation(&ids.iter().map(share).collect::<Vec<_>>())
    };
    [
        cluster.total_load().pods as f64,
        Placer::default().weights.imbalance(cluster, &ids),
        spread(Resource::Cpu),
        spread(Resource::Memory),
    ]
}

pub fn print(policy: &str, [placed, imbalance, cpu, memory]: [f64; 4]) {
    row!(policy, format!("{placed:.0}"), format!("{imbalance:.4}"), format!("{cpu:.3}"), format!("{memory:.3}"));
}

pub fn run(folder: &Path, plots: &Path, seeds: u64) -> Result<()> {
    compare("Entropy: the paper's five equal nodes and 50 tasks", seeds, |rng| {
        let size =
            |index| data::pod_from(objects::pod(&format!("p{index}"), &rng.random_range(1..=5).to_string(), "0"));
        let pods = (0..50).map(size).map(|mut pod| {
            pod.load.memory = (pod.load.cpu << 30) / 1000;
            pod
        });
        ((0..5).map(|index| data::node(index, 50, 1.0)).collect(), pods.collect())
    });

    let openb = Openb::read(folder)?;
    let node = |(index, (cpu, memory)): (usize, &data::Size)| {
        data::node_from(objects::node(&format!("n{index}"), "a", cpu, memory))
    };
    let pod =
        |(index, (cpu, memory)): (usize, &data::Size)| data::pod_from(objects::pod(&format!("p{index}"), cpu, memory));
    let (nodes, pods): (Vec<_>, Vec<_>) =
        (openb.nodes.iter().enumerate().map(node).collect(), openb.pods.iter().enumerate().map(pod).collect());
    let curves = compare("Entropy: openb in shuffled orders", seeds.min(10), |rng| {
        let mut pods = pods.clone();
        pods.shuffle(rng);
        (nodes.clone(), pods)
    });
    plot::lines(
        &plots.join("entropy.svg"),
        ["Imbalance while the openb trace is placed", "Pods placed", "Imbalance"],
        &curves,
    )
}

/// Returns the first seed's imbalance after the first quarter of the run.
fn compare(
    title: &str,
    seeds: u64,
    make: impl Fn(&mut SmallRng) -> (Vec<evenkeel::model::Node>, Vec<Pod>),
) -> Vec<plot::Series> {
    heading(&format!("{title}, mean of {seeds}"), &COLUMNS);
    let run = |policy: Policy| {
        let runs: Vec<_> = (0..seeds).map(|seed| place_all(policy, make(&mut SmallRng::seed_from_u64(seed)))).collect();
        print(
            &format!("{policy:?}"),
            [0, 1, 2, 3].map(|column| mean(runs.iter().map(|steps| steps[steps.len() - 1][column]))),
        );
        (format!("{policy:?}"), runs[0].iter().skip(runs[0].len() / 4).map(|step| (step[0], step[1])).collect())
    };
    [Policy::Entropy, Policy::RoundRobin, Policy::Threshold].map(run).into()
}

fn place_all(policy: Policy, (nodes, pods): (Vec<evenkeel::model::Node>, Vec<Pod>)) -> Vec<[f64; 4]> {
    let (mut cluster, placer, mut turn, mut steps) = (Cluster::default(), Placer::default(), 0, Vec::new());
    let ids: Vec<_> = nodes.into_iter().map(|node| cluster.put_node(node)).collect();
    for batch in pods.chunks(pods.len().div_ceil(40)) {
        for pod in batch {
            let fit = FitCheck::new(&cluster, pod);
            let mut in_turn = ids.iter().copied().cycle().skip(turn).take(ids.len()).filter(|&id| fit.may_fit(id));
            let is_below = |&id: &_| {
                let mut load = cluster[id].load.clone();
                load += &pod.load;
                placer.weights.peak(&load, &cluster[id].allocatable) <= THRESHOLD
            };
            let chosen = match policy {
                Policy::Entropy => placer.choose(&cluster, pod, ids.iter().copied(), |id| fit.may_fit(id)),
                Policy::RoundRobin => in_turn.next(),
                Policy::Threshold => in_turn.clone().find(is_below).or(in_turn.next()),
            };
            if let Some((index, node)) = chosen.map(|id| (id.index(), cluster[id].name.clone())) {
                turn = index + 1;
                data::put(&mut cluster, &node, pod.clone());
            }
        }
        steps.push(measure(&cluster));
    }
    steps
}
