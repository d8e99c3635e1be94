use std::{collections::BTreeMap, sync::Arc};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

use super::{
    connection::Connection,
    output::*,
    snapshot::{Overrides, Snapshot},
};
use crate::{
    model::Pod,
    policy::{
        entropy::balance,
        rebalance::{Situation, plan},
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Plans as if rebalancing had been triggered.
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    overrides: Overrides,
}

#[derive(Serialize)]
struct Answer {
    balance: f64,
    triggered: bool,
    moves: Vec<Move>,
    /// The other pods, by reason.
    stays: BTreeMap<String, Vec<String>>,
}

#[derive(Serialize)]
struct Move {
    pod: String,
    from: String,
    to: String,
    reason: String,
}

pub async fn run(arguments: Arguments, connection: &Connection, format: Option<Format>) -> Result<Verdict> {
    let Snapshot { cluster, pending, placer, settings, .. } =
        Snapshot::live(&connection.client().await?, &arguments.overrides).await?;
    let (pending, episodes) =
        (pending.into_iter().map(Arc::new).collect(), arguments.force.then(Vec::new).into_iter().collect());
    let plan = plan(
        cluster,
        &placer,
        &settings,
        &Situation { now: Timestamp::now(), pending, episodes, ..Situation::default() },
    );

    let name = |pod: &Pod| format!("{}/{}", pod.namespace, pod.name);
    let mut stays = BTreeMap::<_, Vec<_>>::new();
    plan.stays.iter().for_each(|(pod, stay)| stays.entry(stay.to_string()).or_default().push(name(pod)));
    let moves = plan.moves.iter().map(|m| Move {
        pod: name(&m.pod),
        from: m.from.to_string(),
        to: m.to.to_string(),
        reason: m.reason.to_string(),
    });
    let (balance, triggered) = (balance(plan.imbalance.iter().map(|(_, part)| part).sum()), !plan.episodes.is_empty());
    print(&Answer { balance, triggered, moves: moves.collect(), stays }, format, |answer, page| {
        let calm = answer.moves.is_empty() && !answer.triggered && !arguments.force;
        let hint = if calm { " Nothing is both busy and uneven enough to start; --force plans anyway." } else { "" };
        page.line(format!("Balance is {:.3}, and {} pods would move.{hint}", answer.balance, answer.moves.len()));
        if !answer.moves.is_empty() {
            page.header(&["POD", "FROM", "TO", "BECAUSE"]);
            answer
                .moves
                .iter()
                .for_each(|planned| page.row(cells![&planned.pod, &planned.from, &planned.to, &planned.reason]));
        }
        page.header(&["PODS", "STAY, AS", "FOR EXAMPLE"]);
        answer.stays.iter().for_each(|(reason, pods)| page.row(cells![pods.len(), reason, &pods[0]]));
    })?;
    Ok(Verdict::Good)
}
