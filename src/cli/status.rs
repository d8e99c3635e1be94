use std::io::IsTerminal;

use anyhow::Result;
use kube::ResourceExt;

use super::{
    connection::{Connection, follow},
    output::*,
};
use crate::{
    api::{Attempt, FaultTolerantJob, JobPhase, Role, TaskPhase, TaskStatus},
    policy::job::Pipeline,
};

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Arguments {
    job: String,
    /// Shows every change until the job ends.
    #[arg(short, long)]
    watch: bool,
}

pub async fn run(arguments: Arguments, connection: &Connection, format: Option<Format>) -> Result<Verdict> {
    let (api, job) = connection.job(&arguments.job).await?;
    let phase = |job: &FaultTolerantJob| {
        job.status.as_ref().filter(|_| !job.awaits_rerun()).map_or_default(|status| status.phase)
    };
    let show = |job: &FaultTolerantJob| print(&job.status, format, |_, page| write(page, job)).map(|()| phase(job));
    let last = if arguments.watch {
        let separator = match format {
            None if std::io::stdout().is_terminal() => CLEAR_SCREEN,
            Some(Format::Yaml) => "---\n",
            _ => "\n",
        };
        let visit = |job| {
            std::io::Write::write_all(&mut std::io::stdout(), separator.as_bytes())?;
            Ok(Some(show(&job)?).filter(|phase| phase.has_ended()))
        };
        follow(&api, &job, visit).await?
    } else {
        show(&job)?
    };
    Ok(Verdict::bad_if(last == JobPhase::Failed))
}

fn write(page: &mut Page, job: &FaultTolerantJob) {
    let Some(status) = &job.status else {
        return page
            .line(format!("{} has no status yet. If that lasts, check that Evenkeel is running.", job.name_any()));
    };
    let facts = format!(": {}, {} tasks succeeded, {} failovers", status.phase, status.succeeded, status.failovers);
    page.line([paint(STRONG, job.name_any()), facts.into()].into_iter().collect::<Cell>());
    status.message.iter().for_each(|message| page.line(paint(WARY, message)));
    let Ok(pipeline) = Pipeline::compile(job) else { return };
    if status.tasks.is_empty() || pipeline.check_status(Some(status)).is_err() {
        return;
    }

    page.header(&["TASK", "AFTER", "PHASE", "PRIMARY", "BACKUP", "LEVEL", "NOTE"]);
    let mut order = Vec::from_iter(&pipeline.tasks);
    // Parents have higher steps than their children.
    order.sort_by_key(|plan| std::cmp::Reverse(plan.step));
    for plan in order {
        let mut parents: Vec<_> =
            plan.parents.iter().take(3).map(|&parent| pipeline.tasks[parent].spec.name.clone()).collect();
        parents.extend((plan.parents.len() > 3).then(|| format!("{} more", plan.parents.len() - 3)));
        for task in &status.tasks[plan.entries.clone()] {
            let style = match task.phase {
                TaskPhase::Succeeded => GOOD,
                TaskPhase::Failed => BAD,
                TaskPhase::Running | TaskPhase::Pending => BUSY,
                TaskPhase::Waiting | TaskPhase::Skipped => FAINT,
            };
            let level = task.level.map_or_default(|level| format!("{level:.2}"));
            let note = task.message.as_ref().or(task.protection_reason.as_ref()).map_or("", String::as_str);
            page.row(cells![
                task.title(),
                parents.join(","),
                paint(style, task.phase),
                primary(task),
                backup(task),
                level,
                note
            ]);
        }
    }
}

fn primary(task: &TaskStatus) -> String {
    let won_on =
        task.history.iter().find(|past| Some(past.number) == task.winner).and_then(|past| past.node.as_deref());
    let winner = task.winner.map(|number| format!("#{number} {}", won_on.unwrap_or_default()));
    task.attempt(Role::Primary).map(copy).or(winner).unwrap_or_default()
}

fn backup(task: &TaskStatus) -> String {
    let protection =
        task.protection.filter(|_| !task.live.is_empty()).map(|protection| protection.to_string().to_lowercase());
    task.attempt(Role::Backup).map(copy).or(protection).unwrap_or_default()
}

fn copy(attempt: &Attempt) -> String {
    let state = match attempt.started {
        Some(_) if attempt.paused => Some("paused".to_owned()),
        None if attempt.role == Role::Backup => Some("waiting".into()),
        _ => None,
    };
    let parts = [Some(format!("#{}", attempt.number)), attempt.node.clone(), attempt.progress.map(percent), state];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}
