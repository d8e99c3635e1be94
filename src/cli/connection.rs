//! kubectl's usual flags for reaching a cluster.

use std::{path::PathBuf, pin::pin, time::Duration};

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use kube::{
    Api, Client, Config, ResourceExt,
    config::{KubeConfigOptions, Kubeconfig},
};
use kube_runtime::watcher::{Error, watch_object};

use crate::{api::FaultTolerantJob, cluster::has_code};

const WATCH_RETRY_DELAY: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
pub struct Connection {
    /// The kubeconfig file, in place of $KUBECONFIG or ~/.kube/config.
    #[arg(long, global = true)]
    kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use.
    #[arg(long, global = true)]
    context: Option<String>,
    /// The kubeconfig's cluster to use.
    #[arg(long, global = true)]
    cluster: Option<String>,
    /// The kubeconfig's user to use.
    #[arg(long, global = true)]
    user: Option<String>,
    /// The namespace of the job or pod.
    #[arg(short, long, global = true)]
    namespace: Option<String>,
    /// The user to impersonate.
    #[arg(long = "as", global = true, value_name = "USER")]
    impersonate: Option<String>,
    /// A group to impersonate.
    #[arg(long = "as-group", global = true, value_name = "GROUP", requires = "impersonate")]
    impersonate_groups: Vec<String>,
    /// How long to wait for the API server, such as 10s.
    #[arg(long, global = true, value_name = "DURATION")]
    request_timeout: Option<kube::core::Duration>,
}

impl Connection {
    pub async fn client(&self) -> Result<Client> {
        let options =
            KubeConfigOptions { context: self.context.clone(), cluster: self.cluster.clone(), user: self.user.clone() };
        let mut config = match &self.kubeconfig {
            Some(path) => Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
            None if options.context.is_some() || options.cluster.is_some() || options.user.is_some() => {
                Config::from_kubeconfig(&options).await?
            }
            None => Config::infer().await.context("cannot find a cluster")?,
        };
        config.default_namespace = self.namespace.clone().unwrap_or(config.default_namespace);
        if self.impersonate.is_some() {
            (config.auth_info.impersonate, config.auth_info.impersonate_groups) =
                (self.impersonate.clone(), Some(self.impersonate_groups.clone()));
        }
        if let Some(timeout) = self.request_timeout.map(Duration::from).filter(|timeout| !timeout.is_zero()) {
            (config.connect_timeout, config.read_timeout) = (Some(timeout), Some(timeout));
        }
        Ok(config.try_into()?)
    }

    /// `name` may be as kubectl prints it, such as `ftj/nightly`.
    pub async fn job(&self, name: &str) -> Result<(Api<FaultTolerantJob>, FaultTolerantJob)> {
        let api = Api::default_namespaced(self.client().await?);
        let job = api.get(without_kind(name, &["ftj", "faulttolerantjob"])?).await?;
        Ok((api, job))
    }
}

pub fn without_kind<'a>(name: &'a str, kinds: &[&str]) -> Result<&'a str> {
    let Some((prefix, rest)) = name.split_once('/') else { return Ok(name) };
    let kind = prefix.split('.').next().unwrap_or_default().to_lowercase();
    if !kinds.contains(&kind.trim_end_matches('s')) {
        bail!("{prefix:?} is not the kind {}: give a namespace with --namespace", kinds[0]);
    }
    Ok(rest)
}

/// Shows each version of the job to `visit`, until that has an answer.
pub async fn follow<T>(
    api: &Api<FaultTolerantJob>,
    job: &FaultTolerantJob,
    mut visit: impl FnMut(FaultTolerantJob) -> Result<Option<T>>,
) -> Result<T> {
    let mut versions = pin!(watch_object(api.clone(), &job.name_any()));
    loop {
        match versions.next().await {
            Some(Ok(Some(job))) => {
                if let Some(answer) = visit(job)? {
                    return Ok(answer);
                }
            }
            Some(Err(Error::InitialListFailed(error) | Error::WatchStartFailed(error)))
                if has_code(&error, &[401, 403]) =>
            {
                return Err(error.into());
            }
            Some(Err(error)) => {
                super::output::warn(&error);
                tokio::time::sleep(WATCH_RETRY_DELAY).await;
            }
            _ => bail!("the job was deleted"),
        }
    }
}
