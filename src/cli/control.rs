//! `retry`, `suspend` and `resume`, each one change to the spec.

use anyhow::{Result, bail};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use super::{connection::Connection, output::*};
use crate::api::{FaultTolerantJob, JobPhase};

#[derive(clap::Args)]
pub struct Arguments {
    job: String,
}

pub async fn retry(arguments: Arguments, connection: &Connection, format: Option<Format>) -> Result<Verdict> {
    let (api, job) = connection.job(&arguments.job).await?;
    match &job.status {
        Some(status) if status.phase == JobPhase::Failed => {
            change(&api, &job, &json!({"reruns": status.reruns.saturating_add(1)}), "will run again", format).await
        }
        _ => bail!("only a job that has failed can be retried, and {} has not", job.name_any()),
    }
}

pub async fn suspend(
    arguments: Arguments,
    suspend: bool,
    connection: &Connection,
    format: Option<Format>,
) -> Result<Verdict> {
    let (api, job) = connection.job(&arguments.job).await?;
    if job.status.as_ref().is_some_and(|status| status.phase.has_ended()) {
        bail!("{} has already ended", job.name_any());
    }
    change(&api, &job, &json!({"suspend": suspend}), if suspend { "suspended" } else { "resumed" }, format).await
}

async fn change(
    api: &Api<FaultTolerantJob>,
    job: &FaultTolerantJob,
    spec: &Value,
    done: &str,
    format: Option<Format>,
) -> Result<Verdict> {
    let job = api.patch(&job.name_any(), &PatchParams::default(), &Patch::Merge(json!({"spec": spec}))).await?;
    print(&job, format, |job, page| page.line(format!("faulttolerantjob.evenkeel.dev/{} {done}", job.name_any())))?;
    Ok(Verdict::Good)
}
