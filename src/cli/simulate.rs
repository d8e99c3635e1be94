use std::{path::PathBuf, str::FromStr};

use anyhow::{Context, Result, bail};
use indicatif::{ProgressBar, ProgressStyle};
use kube::{Api, ResourceExt, core::DeserializeGuard};
use serde::Serialize;

use super::{
    connection::Connection,
    draw, files,
    output::*,
    snapshot::{Overrides, Snapshot},
};
use crate::{
    api::{FaultTolerantJob, Span, names::JOB_KIND},
    model::Cluster,
    sim::{ASSUMED_DURATION, Choice, Outage, Outages, Report, Scenario, Seconds, SimJob, simulate},
};

/// Without a job to wait for, random failures go on this long.
const DEFAULT_HORIZON: Seconds = 24.0 * 3600.0;
/// A chart of more attempts than this is drawn on the terminal only when asked for.
const CHART_ROWS: usize = 40;
const STRANDED_SHOWN: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    /// Nodes, pods, Deployments and jobs: a file, a folder, or - for standard input. If they hold no node, the live
    /// cluster's nodes and pods are used, and without any file its unfinished jobs too.
    #[arg(short, long = "filename")]
    files: Vec<PathBuf>,
    /// Fails a node, zone or region: NAME@TIME for good, or NAME@TIME+LENGTH, such as a@30s+5m.
    #[arg(long, value_name = "NAME@TIME")]
    fail: Vec<Failure>,
    /// Fails every node at random, with this mean time between failures.
    #[arg(long, value_name = "DURATION", value_parser = period)]
    mtbf: Option<Seconds>,
    /// How long a random failure lasts.
    #[arg(long, value_name = "DURATION", default_value = "5m", value_parser = period)]
    repair: Seconds,
    /// Decides the random failures, which are the same for every policy.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The policies to compare.
    #[arg(long, value_enum, value_delimiter = ',', default_value = "as-written")]
    policy: Vec<Choice>,
    /// Draws every policy's timeline, however long.
    #[arg(long)]
    timeline: bool,
    /// Writes the timelines to this file.
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Clone)]
struct Failure {
    name: String,
    at: Seconds,
    length: Seconds,
}

impl FromStr for Failure {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, times) = text.split_once('@').ok_or("it must be like zone-a@30s or node-1@30s+5m")?;
        let (at, length) = times.split_once('+').map_or((times, None), |(at, length)| (at, Some(length)));
        Ok(Self { name: name.into(), at: seconds(at)?, length: length.map_or(Ok(f64::INFINITY), period)? })
    }
}

fn seconds(text: &str) -> Result<Seconds, String> {
    text.parse().map(|span: Span| span.get().as_secs_f64())
}

fn period(text: &str) -> Result<Seconds, String> {
    seconds(text).and_then(|seconds| if seconds >= 1.0 { Ok(seconds) } else { Err("it must be at least 1s".into()) })
}

#[derive(Serialize)]
struct Run {
    policy: String,
    #[serde(flatten)]
    report: Report,
}

pub async fn run(arguments: Arguments, connection: &Connection, format: Option<Format>) -> Result<Verdict> {
    let scenario = scenario(&arguments, connection).await?;
    let untimed = scenario
        .jobs
        .iter()
        .flat_map(|job| &job.pipeline.tasks)
        .filter(|task| task.expected_duration().is_none())
        .count();
    if untimed > 0 {
        eprintln!(
            "note: {untimed} tasks have no expectedDuration, and are taken to last {}",
            duration(ASSUMED_DURATION)
        );
    }

    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} tasks {elapsed}")?);
    let run = |&(mut policy): &Choice| {
        bar.set_message(policy.to_string());
        let mut progress = |ended: usize, all: usize| {
            bar.set_length(all as u64);
            bar.set_position(ended as u64);
        };
        Run { policy: policy.to_string(), report: simulate(&scenario, &mut policy, &mut progress) }
    };
    let runs: Vec<_> = arguments.policy.iter().map(run).collect();
    bar.finish_and_clear();

    if let Some(path) = &arguments.svg {
        draw::save_svg(
            path,
            &runs.iter().map(|run| (run.policy.clone(), &run.report.attempts[..])).collect::<Vec<_>>(),
        )?;
    }
    print(&runs, format, |runs, page| write(page, runs, arguments.timeline))?;
    Ok(Verdict::bad_if(runs.iter().any(|run| !run.report.stranded.is_empty())))
}

async fn scenario(arguments: &Arguments, connection: &Connection) -> Result<Scenario> {
    let (objects, mut jobs) = (files::read(&arguments.files)?, Vec::new());
    if !arguments.files.is_empty() && objects.iter().all(|object| !files::KINDS.contains(&object.kind.as_str())) {
        bail!("the files hold no node, pod, Deployment or job");
    }
    let mut snapshot = if objects.iter().any(|object| object.kind == "Node") {
        Snapshot::empty(&arguments.overrides)?
    } else {
        let client = connection.client().await.context("no file holds a node, so a cluster is needed")?;
        if arguments.files.is_empty() {
            let all = Api::<DeserializeGuard<FaultTolerantJob>>::all(client.clone())
                .list(&Default::default())
                .await
                .context("cannot list jobs")?;
            let unfinished = all
                .into_iter()
                .filter_map(|job| job.0.inspect_err(warn).ok())
                .filter(|job| job.status.as_ref().is_none_or(|status| !status.phase.has_ended()));
            jobs.extend(unfinished.map(|job| (format!("job {}", job.name_any()), job)));
        }
        Snapshot::live(&client, &arguments.overrides).await?
    };
    snapshot.add_objects(&objects)?;
    for object in objects.iter().filter(|object| object.kind == JOB_KIND) {
        jobs.push((object.place.clone(), object.job()?));
    }

    // Jobs run from their start, so their present pods must not take room as well.
    let Snapshot { mut cluster, mut pending, placer, settings, safety } = snapshot;
    let is_replayed = |pod: &crate::model::Pod| {
        jobs.iter().any(|(_, job)| job.metadata.uid.as_deref() == Some(pod.workload().as_str()))
    };
    cluster.remove_pods(|pod| pod.deleted.is_some() || is_replayed(pod));
    let mut seen = foldhash::HashSet::default();
    pending.retain(|pod| !is_replayed(pod) && seen.insert(pod.uid.clone()));
    let outages = outages(arguments, &cluster, &settings.levels, jobs.is_empty())?;
    let jobs = jobs.into_iter().map(|(place, job)| SimJob::new(job).context(place)).collect::<Result<_>>()?;
    Ok(Scenario {
        cluster,
        pending,
        jobs,
        outages,
        placer,
        rebalancing: settings,
        safety: safety.rewound(jiff::Timestamp::now()),
    })
}

fn outages(arguments: &Arguments, cluster: &Cluster, levels: &[String], has_no_jobs: bool) -> Result<Outages> {
    let mut planned = Vec::new();
    for Failure { name, at, length } in &arguments.fail {
        let is_named =
            |&id: &_| *cluster[id].name == **name || levels.iter().any(|label| cluster[id].label(label) == Some(name));
        let nodes: Vec<_> = cluster.ids().filter(is_named).collect();
        if nodes.is_empty() {
            bail!("--fail: no node, zone or region is named {name:?}");
        }
        planned.extend(nodes.into_iter().map(|node| Outage { node, at: *at, length: *length }));
    }
    let random = arguments.mtbf.iter().flat_map(|&mean| cluster.ids().map(move |id| (id, mean))).collect();
    let horizon = if has_no_jobs { DEFAULT_HORIZON } else { 0.0 };
    Ok(Outages { planned, random, repair: arguments.repair, horizon, seed: arguments.seed })
}

fn write(page: &mut Page, runs: &[Run], all_timelines: bool) {
    page.header(&[
        "POLICY",
        "FINISH",
        "FAILOVERS",
        "BACKUP WORK",
        "ROOM HELD",
        "MEAN BALANCE",
        "FINAL",
        "MOVES",
        "STRANDED",
    ]);
    for Run { policy, report } in runs {
        let finish =
            report.finish_seconds.map_or(if report.attempts.is_empty() { "-" } else { "never" }.into(), duration);
        let (backup, held) = (duration(report.backup_seconds), duration(report.standby_seconds));
        let (mean, last) = (format!("{:.3}", report.mean_balance), format!("{:.3}", report.final_balance));
        page.row(cells![
            policy,
            finish,
            report.failovers,
            backup,
            held,
            mean,
            last,
            report.moves,
            report.stranded.len()
        ]);
    }
    for (index, Run { policy, report }) in runs.iter().enumerate() {
        if !report.stranded.is_empty() {
            page.header(&[&format!("WITHOUT A NODE, UNDER {policy}")]);
            report.stranded.iter().take(STRANDED_SHOWN).for_each(|what| page.line(what));
            report.stranded.get(STRANDED_SHOWN).into_iter().for_each(|_| page.line("and more: -o json lists them all"));
        }
        if !report.attempts.is_empty() && (all_timelines || (index == 0 && report.attempts.len() <= CHART_ROWS)) {
            page.header(&[&format!("TIMELINE UNDER {policy}")]);
            draw::on_page(page, &report.attempts);
        }
    }
}
