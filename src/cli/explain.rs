use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use kube::{Api, ResourceExt};
use serde::Serialize;

use super::{
    connection::{Connection, without_kind},
    output::*,
    snapshot::{Overrides, Snapshot},
};
use crate::{
    api::names::PLACED_ANNOTATION,
    model::{FitCheck, Pod, wire::PodObject},
    policy::{
        placement::Rule,
        preference::{Preference, favourites},
    },
};

/// Besides the pod's own node.
const SHOWN: usize = 8;

#[derive(clap::Args)]
pub struct Arguments {
    pod: String,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Answer {
    pod: String,
    node: Option<String>,
    /// As recorded when it was bound, or why it has no node.
    reason: String,
    rule: String,
    /// As the cluster is now, without the pod.
    ranking: Vec<Candidate>,
    /// How many nodes are out, by reason.
    ruled_out: BTreeMap<String, usize>,
    /// A rule that the ranking leaves out.
    unjudged: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Candidate {
    rank: usize,
    node: String,
    load: f64,
    safety: f64,
    /// How much more imbalance the cluster would have than with the first.
    extra_imbalance: f64,
    drawback: Option<&'static str>,
}

pub async fn run(arguments: Arguments, connection: &Connection, format: Option<Format>) -> Result<Verdict> {
    let client = connection.client().await?;
    let object =
        Api::<PodObject>::default_namespaced(client.clone()).get(without_kind(&arguments.pod, &["pod", "po"])?).await?;
    let recorded = object.annotations().get(PLACED_ANNOTATION).cloned();
    let answer = explain(&object.into(), recorded, Snapshot::live(&client, &arguments.overrides).await?);
    print(&answer, format, write)?;
    Ok(Verdict::Good)
}

fn explain(pod: &Pod, recorded: Option<String>, Snapshot { mut cluster, placer, .. }: Snapshot) -> Answer {
    pod.node.iter().for_each(|node| drop(cluster.remove_pod(node, &pod.uid)));
    let fit = FitCheck::new(&cluster, pod);
    let mut ruled_out = BTreeMap::new();
    for misfit in cluster.ids().filter_map(|id| fit.on(id).err()).filter(|misfit| !misfit.is_unknown()) {
        *ruled_out.entry(misfit.to_string()).or_default() += 1;
    }
    let feasible = cluster.ids().filter(|&id| fit.may_fit(id));
    let preference = Preference::of(&cluster, pod);
    let liked = preference.map(|_| BTreeSet::from_iter(favourites(&cluster, pod, feasible.clone())));
    let (liked, rest): (Vec<_>, _) = feasible.partition(|id| liked.as_ref().is_none_or(|liked| liked.contains(id)));
    let liked_count = liked.len();
    let scores = [liked, rest].map(|nodes| placer.rank(&cluster, pod, nodes.into_iter())).concat();
    let shown =
        scores.iter().zip(1..).filter(|(score, rank)| *rank <= SHOWN || pod.node.as_deref() == Some(score.name));
    let ranking = shown.map(|(score, rank)| {
        let drawbacks = [
            (score.unhealthy, "not ready"),
            (rank > liked_count && preference == Some(Preference::Implicit), "nearer to other replicas"),
            (rank > liked_count, "less preferred"),
            (score.shares_zone, "in the primary's zone"),
            (score.overfull.is_some(), "beyond the headroom"),
        ];
        Candidate {
            rank,
            node: score.name.into(),
            load: placer.weights.utilisation(&cluster[score.id].load, &cluster[score.id].allocatable),
            safety: cluster[score.id].safety,
            extra_imbalance: score.entropy_cost - scores[0].entropy_cost,
            drawback: drawbacks.into_iter().find(|(holds, _)| *holds).map(|(_, drawback)| drawback),
        }
    });
    let otherwise = match (pod.ours, &pod.node) {
        (false, _) => "it is not Evenkeel's, as its schedulerName is not evenkeel",
        (true, Some(_)) => "no reason is on record, so it was created with its node",
        (true, None) => "it has not been tried yet",
    };
    Answer {
        pod: format!("{}/{}", pod.namespace, pod.name),
        node: pod.node.as_deref().map(Into::into),
        reason: recorded.or(pod.unschedulable.clone()).unwrap_or(otherwise.into()),
        rule: Rule::describe(&cluster, pod),
        ranking: ranking.collect(),
        ruled_out,
        unjudged: pod.rules.unjudged.clone(),
    }
}

fn write(answer: &Answer, page: &mut Page) {
    let place = answer.node.as_ref().map_or("has no node".into(), |node| format!("is on {node}"));
    page.line(paint(STRONG, format!("{} {place}", answer.pod)));
    page.line(format!("Why: {}", answer.reason));
    page.line(format!("Placed now, by {}:", answer.rule));
    page.header(&["RANK", "NODE", "LOAD", "SAFETY", "EXTRA IMBALANCE", "DRAWBACK"]);
    for Candidate { rank, node, load, safety, extra_imbalance, drawback } in &answer.ranking {
        let node = if answer.node.as_ref() == Some(node) { paint(GOOD, node) } else { node.into() };
        page.row(cells![
            rank,
            node,
            percent(*load),
            format!("{safety:.2}"),
            format!("{extra_imbalance:+.2e}"),
            drawback.unwrap_or_default()
        ]);
    }
    if !answer.ruled_out.is_empty() {
        page.header(&["NODES", "RULED OUT, AS"]);
        answer.ruled_out.iter().for_each(|(reason, count)| page.row(cells![count, reason]));
    }
    answer
        .unjudged
        .iter()
        .for_each(|field| page.line(format!("Only kube-scheduler can judge its {field}, which may rule out more.")));
}
