//! The ant colony against random placement and fastest-node-first, on unequal nodes that never fail.

use std::path::Path;

use anyhow::Result;
use evenkeel::{
    api::Placement,
    model::{Cluster, Node, NodeId, Pod},
    policy::{job::TaskPlan, placement::Placer},
    sim::{Scenario, SimJob, Strategy, simulate},
};
use rand::{RngExt, SeedableRng, rngs::SmallRng, seq::IteratorRandom};

use crate::{
    data::{self, Graph},
    plot, row,
    table::{deviation, heading, mean},
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    AntColony,
    Random,
    FastestFirst,
    Drft,
}

struct Contender(Kind, SmallRng);

/// The fastest node with room.
pub fn fastest(cluster: &Cluster, fits: &dyn Fn(NodeId) -> bool) -> Option<NodeId> {
    let speed = |id: &NodeId| cluster[*id].node.as_ref().map_or(0.0, |node| node.speed);
    cluster.ids().filter(|&id| fits(id)).max_by(|a, b| speed(a).total_cmp(&speed(b)))
}

impl Strategy for Contender {
    fn placement(&self) -> Option<Placement> {
        Some(if self.0 == Kind::AntColony { Placement::AntColony } else { Placement::Drft })
    }

    fn place(
        &mut self,
        cluster: &Cluster,
        placer: &Placer,
        pod: &Pod,
        fits: &dyn Fn(NodeId) -> bool,
    ) -> Option<NodeId> {
        match self.0 {
            Kind::AntColony | Kind::Drft => placer.choose(cluster, pod, cluster.ids(), fits),
            Kind::Random => cluster.ids().filter(|&id| fits(id)).choose(&mut self.1),
            Kind::FastestFirst => fastest(cluster, fits),
        }
    }

    fn share(&self, _: &TaskPlan, _: f64) -> Option<f64> {
        None
    }
}

/// The paper's resources: 1 to 5 processors, rated 10 or 50, with a bandwidth of 1,000 or 5,000. Here both are
/// relative to the slower. Returns the finish time, and the standard deviation of the nodes' utilisation.
fn run_once(kind: Kind, job: &SimJob, nodes: usize, seed: u64) -> (f64, f64) {
    let (mut rng, mut scenario) =
        (SmallRng::seed_from_u64(seed), Scenario { jobs: vec![job.clone()], ..Scenario::default() });
    for index in 0..nodes {
        let (cores, speed, bandwidth) =
            (rng.random_range(1..=5), if rng.random() { 5.0 } else { 1.0 }, if rng.random() { 5.0 } else { 1.0 });
        scenario.cluster.put_node(Node { bandwidth: Some(bandwidth), ..data::node(index, cores, speed) });
    }
    let report = simulate(&scenario, &mut Contender(kind, rng), &mut |_, _| {});
    let finish = report.finish_seconds.expect("nothing fails");
    let utilisation = |id| {
        let slot: &evenkeel::model::Slot = &scenario.cluster[id];
        let busy: f64 =
            report.attempts.iter().filter(|attempt| *attempt.node == *slot.name).map(|a| a.ended - a.created).sum();
        busy / finish / (slot.allocatable.cpu / 1000) as f64
    };
    (finish, deviation(&scenario.cluster.ids().map(utilisation).collect::<Vec<_>>()))
}

/// Independent tasks of three sizes in equal numbers, each fetching data in proportion.
fn mixed(tasks: usize) -> Result<SimJob> {
    let graph: Graph = (0..tasks).map(|index| (Vec::new(), [50.0, 150.0, 250.0][index % 3])).collect();
    let mut job = data::job(&graph);
    job.spec.tasks.iter_mut().zip(&graph).for_each(|(task, (_, work))| task.data_megabytes = Some(work / 10.0));
    Ok(SimJob::new(job)?)
}

pub fn run(folder: &Path, plots: &Path, seeds: u64) -> Result<()> {
    const KINDS: [Kind; 4] = [Kind::AntColony, Kind::Random, Kind::FastestFirst, Kind::Drft];
    let mut cases = vec![
        ("10 tasks on 100 nodes".into(), mixed(10)?, 100),
        ("100 on 10".into(), mixed(100)?, 10),
        ("1,000 on 100".into(), mixed(1000)?, 100),
    ];
    for (name, graph) in data::workflows(folder)? {
        cases.push((format!("{name}, on 30"), SimJob::new(data::job(&graph))?, 30));
    }
    let average = |kind, job: &SimJob, nodes| {
        let runs: Vec<_> = (0..seeds).map(|seed| run_once(kind, job, nodes, seed)).collect();
        (mean(runs.iter().map(|run| run.0)), mean(runs.iter().map(|run| run.1)))
    };
    heading(
        "Ant colony: finish time, and the s.d. of utilisation",
        &["Case", "AntColony", "Random", "FastestFirst", "DRFT"],
    );
    for (name, job, nodes) in &cases {
        row!(
            name,
            KINDS
                .map(|kind| average(kind, job, *nodes))
                .map(|(finish, spread)| format!("{finish:.0} s, {spread:.2}"))
                .join(" | ")
        );
    }

    let jobs = [10, 20, 40, 60, 100, 150, 200]
        .into_iter()
        .map(|tasks| Ok((tasks as f64, mixed(tasks)?)))
        .collect::<Result<Vec<_>>>()?;
    let curves = KINDS.map(|kind| {
        (format!("{kind:?}"), jobs.iter().map(|(tasks, job)| (*tasks, average(kind, job, 30).0)).collect())
    });
    plot::lines(&plots.join("ants.svg"), ["Independent tasks on 30 unequal nodes", "Tasks", "Finish, seconds"], &curves)
}
