use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::Pod;
use serde::Serialize;

use super::{
    files::{self, Object, strictly},
    output::*,
};
use crate::{
    api::names::JOB_KIND,
    policy::job::{ShimConfig, sample_manifests},
    sim::SimJob,
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A file, a folder, or - for standard input.
    #[arg(short, long = "filename", required = true)]
    files: Vec<PathBuf>,
}

#[derive(Serialize)]
struct Finding {
    job: String,
    problem: Option<String>,
    /// Allowed, but perhaps not meant.
    notes: Vec<String>,
}

pub fn run(arguments: &Arguments, format: Option<Format>) -> Result<Verdict> {
    let objects = files::read(&arguments.files)?;
    let finding = |object: &Object| {
        let (problem, notes) =
            check(object).map_or_else(|error| (Some(format!("{error:#}")), Vec::new()), |notes| (None, notes));
        Finding { job: object.place.clone(), problem, notes }
    };
    let findings: Vec<_> = objects.iter().filter(|object| object.kind == JOB_KIND).map(finding).collect();
    if findings.is_empty() {
        bail!("the files hold no {JOB_KIND}");
    }
    print(&findings, format, |findings, page| {
        for Finding { job, problem, notes } in findings {
            page.line(
                problem.as_ref().map_or_else(|| format!("{job}: no problems").into(), |problem| paint(BAD, problem)),
            );
            notes.iter().for_each(|note| page.line(format!("  note: {note}")));
        }
    })?;
    Ok(Verdict::bad_if(findings.iter().any(|finding| finding.problem.is_some())))
}

fn check(object: &Object) -> Result<Vec<String>> {
    let SimJob { job, pipeline, .. } = SimJob::new(object.job()?).with_context(|| object.place.clone())?;
    for (task, pod) in sample_manifests(&job, &pipeline, &ShimConfig::default()) {
        if let Err(problem) = strictly::<Pod>(&pod) {
            bail!("{}: task {task} has an invalid pod: {problem}", object.place);
        }
    }
    let cold = pipeline.tasks.iter().filter_map(|plan| Some((&plan.spec.name, plan.traits.cold.as_ref()?)));
    Ok(cold.map(|(task, why)| format!("task {task} gets no standby, as {why}")).collect())
}
