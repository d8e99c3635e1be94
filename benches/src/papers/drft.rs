//! DRFT against Min-min with restart, and against full replication.

use std::{path::Path, time::Duration};

use anyhow::Result;
use evenkeel::{
    api::Placement,
    model::{Cluster, NodeId, Pod},
    policy::{
        job::{Pipeline, TaskPlan},
        placement::Placer,
    },
    sim::{Outage, Outages, Report, Scenario, SimJob, Strategy, Timing, simulate},
};
use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::ants::fastest;
use crate::{
    data::{self, Graph},
    plot, row,
    table::{heading, mean},
};

const INSTANT: Timing = Timing { pod_start: 0.0, unreachable: 0.0, deletion: 0.0, shims: false };
/// A Job with `tolerationSeconds: 0`, as the recovery benchmark measures it.
pub const TUNED_JOB: Timing = Timing { pod_start: 0.5, unreachable: 50.0, deletion: 55.0, shims: false };

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Drft,
    /// No work ahead for a task that could start over without delaying the job.
    DrftUnlessSlack,
    MinMinRestart,
    FullReplication,
}

const KINDS: [Kind; 4] = [Kind::Drft, Kind::DrftUnlessSlack, Kind::MinMinRestart, Kind::FullReplication];

struct Contender {
    kind: Kind,
    instant: bool,
    can_start_over: Vec<bool>,
}

impl Strategy for Contender {
    fn order(&self, pipeline: &Pipeline, placement: Placement) -> Vec<usize> {
        // Min-min takes the shortest task first, as the ant colony does.
        pipeline.order_for(if self.kind == Kind::MinMinRestart { Placement::AntColony } else { placement })
    }

    fn place(
        &mut self,
        cluster: &Cluster,
        placer: &Placer,
        pod: &Pod,
        fits: &dyn Fn(NodeId) -> bool,
    ) -> Option<NodeId> {
        if self.kind == Kind::MinMinRestart {
            fastest(cluster, fits)
        } else {
            placer.choose(cluster, pod, cluster.ids(), fits)
        }
    }

    fn share(&self, plan: &TaskPlan, level: f64) -> Option<f64> {
        match self.kind {
            Kind::DrftUnlessSlack if self.can_start_over[plan.entries.start] => Some(0.0),
            Kind::Drft | Kind::DrftUnlessSlack => Some(level),
            Kind::MinMinRestart => None,
            Kind::FullReplication => Some(1.0),
        }
    }

    fn timing(&self) -> Timing {
        match self.kind {
            _ if self.instant => INSTANT,
            Kind::MinMinRestart => TUNED_JOB,
            _ => Timing::EVENKEEL,
        }
    }
}

fn job_for(graph: &Graph) -> SimJob {
    SimJob::new(data::job(graph)).expect("the graph is a valid job")
}

/// For each task: whether its slack off the critical path is at least its own duration.
fn can_start_over(Pipeline { tasks, by_dependency, .. }: &Pipeline) -> Vec<bool> {
    let durations: Vec<_> = tasks.iter().map(|task| task.expected_duration().unwrap_or_default()).collect();
    let (mut before, mut after) = (vec![Duration::ZERO; tasks.len()], vec![Duration::ZERO; tasks.len()]);
    for (&forward, &backward) in by_dependency.iter().zip(by_dependency.iter().rev()) {
        for &parent in &tasks[forward].parents {
            before[forward] = before[forward].max(before[parent] + durations[parent]);
        }
        for &parent in &tasks[backward].parents {
            after[parent] = after[parent].max(after[backward] + durations[backward]);
        }
    }
    let paths: Vec<_> = (0..tasks.len()).map(|index| before[index] + durations[index] + after[index]).collect();
    let critical = paths.iter().copied().max().unwrap_or_default();
    paths.into_iter().zip(durations).map(|(path, duration)| critical - path >= duration).collect()
}

fn run_once(scenario: &Scenario, kind: Kind, instant: bool) -> Report {
    let can_start_over = can_start_over(&scenario.jobs[0].pipeline);
    simulate(scenario, &mut Contender { kind, instant, can_start_over }, &mut |_, _| {})
}

/// Nodes whose record shows the given safety. Returns each with its share of losses.
fn add_nodes(scenario: &mut Scenario, nodes: impl Iterator<Item = (usize, f64, f64)>) -> Vec<(NodeId, f64)> {
    let add = |(index, (cores, speed, safety)): (usize, (usize, f64, f64))| {
        let node = data::node(index, cores, speed);
        (0..100).for_each(|n| scenario.safety.count(&node.name, f64::from(n) >= safety * 100.0, Default::default()));
        (scenario.cluster.put_node(node), 1.0 - safety)
    };
    nodes.enumerate().map(add).collect()
}

pub fn run(folder: &Path, plots: &Path, seeds: u64) -> Result<()> {
    papers_setting(seeds * 10);
    let workflows = data::workflows(folder)?;
    for instant in [true, false] {
        let detection = if instant { "instant" } else { "measured" };
        let columns = ["Policy", "Finish, no failure", "Delay, 1 failure", "2", "4", "8", "Backup compute at 4"];
        heading(
            &format!("DRFT: real workflows, {detection} detection, in % of Min-min's failure-free finish"),
            &columns,
        );
        let curves = KINDS.map(|kind| on_workflows(&workflows, kind, instant, seeds));
        let labels = [
            &*format!("Delay that failures add, with {detection} detection"),
            "Node failures expected during the job",
            "% of a failure-free run",
        ];
        plot::lines(&plots.join(format!("drft-{detection}.svg")), labels, &curves)?;
    }
    Ok(())
}

/// Nine tasks of 250 to 350 units, on eight resources of speed 30 to 60 and safety 0.4 to 0.7 that fail for good.
fn papers_setting(seeds: u64) {
    const CHANCES: [f64; 4] = [0.0, 0.2, 0.4, 0.6];
    heading(
        "DRFT: the paper's setting, mean finish in seconds",
        &["Policy", "Detection", "No failure", "20% of nodes fail", "40%", "60%"],
    );
    let finish = |kind, instant, chance: f64, seed| {
        let (mut rng, mut scenario) = (SmallRng::seed_from_u64(seed), Scenario::default());
        let mut task = |index: usize| {
            let layer_above = (index / 3 * 3).saturating_sub(3)..index / 3 * 3;
            (
                layer_above.filter(|parent| parent % 3 == index % 3 || rng.random_bool(0.3)).collect(),
                rng.random_range(250.0..350.0),
            )
        };
        scenario.jobs.push(job_for(&(0..9).map(&mut task).collect()));
        let nodes: Vec<_> = (0..8).map(|_| (1, rng.random_range(30.0..60.0), rng.random_range(0.4..0.7))).collect();
        // Two always survive, so that the job can end.
        for (node, unsafety) in add_nodes(&mut scenario, nodes.into_iter()).into_iter().skip(2) {
            let (draw, at) = (rng.random::<f64>(), rng.random_range(0.0..25.0));
            let fails = draw < chance * 8.0 / 6.0 * unsafety / 0.45;
            scenario.outages.planned.extend(fails.then_some(Outage { node, at, length: f64::INFINITY }));
        }
        run_once(&scenario, kind, instant).finish_seconds.expect("two nodes survive")
    };
    for (instant, kind) in [true, false].into_iter().flat_map(|instant| KINDS.map(|kind| (instant, kind))) {
        let cells =
            CHANCES.map(|chance| format!("{:.1}", mean((0..seeds).map(|seed| finish(kind, instant, chance, seed)))));
        row!(format!("{kind:?}"), if instant { "instant" } else { "measured" }, cells.join(" | "));
    }
}

/// On 24 nodes of 8 cores and speed 1 to 2, which fail in proportion to their unsafety and return after 5 minutes.
fn on_workflows(workflows: &[(String, Graph)], kind: Kind, instant: bool, seeds: u64) -> plot::Series {
    const FAILURES: [f64; 5] = [0.0, 1.0, 2.0, 4.0, 8.0];
    let mut results = Vec::new();
    for (_, graph) in workflows {
        let (job, work) = (job_for(graph), graph.iter().map(|task| task.1).sum::<f64>());
        for seed in 0..seeds {
            let (mut rng, mut scenario) =
                (SmallRng::seed_from_u64(seed), Scenario { jobs: vec![job.clone()], ..Scenario::default() });
            let nodes =
                add_nodes(&mut scenario, (0..24).map(|_| (8, rng.random_range(1.0..2.0), rng.random_range(0.7..0.99))));
            let unit = run_once(&scenario, Kind::MinMinRestart, instant).finish_seconds.expect("nothing fails");
            let unsafety: f64 = nodes.iter().map(|node| node.1).sum();
            results.push(FAILURES.map(|failures| {
                let random = nodes
                    .iter()
                    .filter(|_| failures > 0.0)
                    .map(|&(id, own)| (id, unit / failures * unsafety / own))
                    .collect();
                scenario.outages = Outages { random, repair: 300.0, seed, ..Outages::default() };
                let report = run_once(&scenario, kind, instant);
                (report.finish_seconds.map(|finish| 100.0 * finish / unit), 100.0 * report.backup_seconds / work)
            }));
        }
    }
    let delay = |column: usize| mean(results.iter().filter_map(|run| Some(run[column].0? - run[0].0?)));
    let unfinished = results.iter().flatten().filter(|run| run.0.is_none()).count();
    let name = if unfinished > 0 { format!("{kind:?} ({unfinished} runs gave up)") } else { format!("{kind:?}") };
    let (finish, compute) = (mean(results.iter().filter_map(|run| run[0].0)), mean(results.iter().map(|run| run[3].1)));
    row!(
        name,
        format!("{finish:.0}"),
        [1, 2, 3, 4].map(|column| format!("{:.1}", delay(column))).join(" | "),
        format!("{compute:.1}% of the work")
    );
    (format!("{kind:?}"), FAILURES.iter().enumerate().map(|(column, &failures)| (failures, delay(column))).collect())
}
