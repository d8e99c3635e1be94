use std::path::PathBuf;

use anyhow::{Context, Result};
use jiff::Timestamp;
use kube::ResourceExt;

use super::{connection::Connection, draw, output::*};
use crate::{
    api::{JobStatus, Offset, Role},
    sim::AttemptSpan,
};

#[derive(clap::Args)]
pub struct Arguments {
    job: String,
    /// Also writes the chart to this file.
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub async fn run(arguments: Arguments, connection: &Connection, format: Option<Format>) -> Result<Verdict> {
    let (_, job) = connection.job(&arguments.job).await?;
    let attempts = spans(job.status.as_ref().context("the job has no status yet")?);
    if let Some(path) = &arguments.svg {
        draw::save_svg(path, &[(job.name_any(), &attempts)])?;
    }
    print(&attempts, format, |attempts, page| draw::on_page(page, attempts))?;
    Ok(Verdict::Good)
}

fn spans(status: &JobStatus) -> Vec<AttemptSpan> {
    let (mut spans, since_start) = (Vec::new(), |time| Offset::between(status.start_time, time).seconds());
    for task in &status.tasks {
        spans.extend(task.history.iter().map(|past| AttemptSpan {
            task: task.title().to_string(),
            number: past.number,
            node: past.node.clone().unwrap_or_default(),
            outcome: Some(past.outcome),
            standby: past.standby,
            created: past.created.seconds(),
            started: past.started.map(Offset::seconds),
            promoted: past.promoted.map(Offset::seconds),
            ended: past.ended.seconds(),
        }));
        spans.extend(task.live.iter().map(|attempt| AttemptSpan {
            task: task.title().to_string(),
            number: attempt.number,
            node: attempt.node.clone().unwrap_or_default(),
            outcome: None,
            standby: attempt.role == Role::Backup || attempt.promoted.is_some(),
            created: since_start(attempt.created),
            started: attempt.started.map(since_start),
            promoted: attempt.promoted.map(since_start),
            ended: since_start(Timestamp::now()),
        }));
    }
    spans
}
