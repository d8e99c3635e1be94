use std::{io::Write, pin::pin};

use anyhow::{Context, Result, bail, ensure};
use futures::AsyncBufReadExt;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::LogParams};

use super::{
    connection::{Connection, follow},
    output::{Verdict, plain, warn},
};
use crate::{
    api::{FaultTolerantJob, Outcome, Role, TaskPhase, TaskStatus, names::MAIN_CONTAINER},
    cluster::{describe, has_code},
    policy::job::pod_name,
};

#[derive(clap::Args)]
pub struct Arguments {
    job: String,
    /// A task, or one item of it as NAME[INDEX]. Without it, every task in turn.
    task: Option<String>,
    /// Accepted for habit's sake: a running task is always followed.
    #[arg(short, long, hide = true)]
    follow: bool,
    /// Prints what is there, and does not wait for more.
    #[arg(long, conflicts_with = "follow")]
    no_follow: bool,
}

pub async fn run(arguments: Arguments, connection: &Connection) -> Result<Verdict> {
    let (api, job) = connection.job(&arguments.job).await?;
    let is_current = |job: &FaultTolerantJob| job.status.is_some() && !job.awaits_rerun();
    let job = if arguments.no_follow || is_current(&job) {
        job
    } else {
        follow(&api, &job, |job| Ok(is_current(&job).then_some(job))).await?
    };
    let tasks = job.status.iter().flat_map(|status| status.tasks.iter().enumerate());
    let is_wanted = |task: &TaskStatus| {
        arguments.task.as_ref().is_none_or(|name| *name == task.name || *name == task.title().to_string())
    };
    let entries: Vec<_> = tasks.filter(|(_, task)| is_wanted(task)).map(|(entry, _)| entry).collect();
    if entries.is_empty() {
        bail!("the job has no task {}", arguments.task.as_deref().unwrap_or("that has started"));
    }
    let reader =
        Reader { pods: Api::default_namespaced(api.clone().into_client()), api, job, follows: !arguments.no_follow };
    let (mut failed, mut unread) = (false, 0);
    for entry in entries {
        match reader.print_task(entry).await {
            Err(error) if error.is::<Unreadable>() => {
                warn(&error);
                unread += 1;
            }
            phase => failed |= phase? == TaskPhase::Failed,
        }
    }
    ensure!(unread == 0, "the logs of {unread} tasks could not be read in full");
    Ok(Verdict::bad_if(failed))
}

#[derive(Debug, thiserror::Error)]
#[error("cannot read the log of {0}: {1}")]
struct Unreadable(String, String);

/// The winner, else the primary once it runs, else the last failure of a task that has failed.
fn counting(task: &TaskStatus) -> Option<u32> {
    let running = task.attempt(Role::Primary).filter(|primary| primary.started.is_some()).map(|primary| primary.number);
    let failure = task.history.iter().rfind(|past| past.outcome == Outcome::Failed && task.phase.has_ended());
    task.winner.or(running).or(failure.map(|past| past.number))
}

struct Reader {
    api: Api<FaultTolerantJob>,
    pods: Api<Pod>,
    job: FaultTolerantJob,
    follows: bool,
}

impl Reader {
    async fn print_task(&self, entry: usize) -> Result<TaskPhase> {
        // A log that broke off is printed again once its task has ended.
        let (mut printed, mut broke_off) = (None, false);
        loop {
            let has_news = |task: &TaskStatus| {
                task.phase.has_ended() || counting(task).is_some_and(|number| Some(number) != printed)
            };
            let task = self.until(entry, has_news).await?;
            let Some(number) = counting(&task).filter(|&number| broke_off || Some(number) != printed) else {
                return Ok(task.phase);
            };
            eprintln!("==> {} attempt {number}", plain(&task.title().to_string()));
            if !self.follows || task.phase.has_ended() {
                return self.copy(&task, number).await.map(|()| task.phase);
            }
            // The stream from a dead node never ends, so it is dropped as soon as another attempt counts.
            let superseded = self.until(entry, |task| counting(task).is_some_and(|other| other != number));
            let result = tokio::select! {
                result = self.copy(&task, number) => result,
                result = superseded => result.map(drop),
            };
            (printed, broke_off) = (Some(number), result.is_err());
            result.or_else(|error| error.downcast::<Unreadable>().map(|error| warn(&error)))?;
        }
    }

    async fn until(&self, entry: usize, holds: impl Fn(&TaskStatus) -> bool) -> Result<TaskStatus> {
        if !self.follows {
            return self
                .job
                .status
                .as_ref()
                .and_then(|status| status.tasks.get(entry))
                .cloned()
                .context("no such task");
        }
        let visit = |job: FaultTolerantJob| {
            Ok(job.status.and_then(|status| status.tasks.into_iter().nth(entry)).filter(&holds))
        };
        follow(&self.api, &self.job, visit).await
    }

    async fn copy(&self, task: &TaskStatus, number: u32) -> Result<()> {
        let pod = pod_name(&self.job, &task.name, task.item, number);
        let params = LogParams { container: Some(MAIN_CONTAINER.into()), follow: self.follows, ..LogParams::default() };
        // The shim reports that the task runs before the kubelet says that its container does.
        let mut opened = self.pods.log_stream(&pod, &params).await;
        for _ in 0..20 {
            if !opened.as_ref().is_err_and(|error| has_code(error, &[400])) {
                break;
            }
            tokio::time::sleep(std::time::Duration::from_millis(250)).await;
            opened = self.pods.log_stream(&pod, &params).await;
        }
        let mut stream = pin!(opened.map_err(|error| Unreadable(pod.clone(), describe(&error)))?);
        while let bytes @ [_, ..] =
            stream.fill_buf().await.map_err(|error| Unreadable(pod.clone(), error.to_string()))?
        {
            let length = bytes.len();
            std::io::stdout().write_all(bytes).and_then(|()| std::io::stdout().flush())?;
            stream.consume_unpin(length);
        }
        Ok(())
    }
}
