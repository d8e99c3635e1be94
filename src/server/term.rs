//! One term of leadership. It starts with fresh lists, so nothing is decided on what an earlier term believed.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use k8s_openapi::api::core::v1::Service;
use kube::Api;
use tokio::{
    sync::{Barrier, watch},
    task::{JoinError, JoinSet},
};
use tracing::info;

use super::{health::StartupMonitor, options::Options};
use crate::{
    binder::Binder,
    cluster::{self, Clients, Live, View, safety},
    controller::Jobs,
    extender::Scheduling,
    metrics::Metrics,
    policy::placement::Placer,
    rebalancer::Rebalancer,
};

/// How long binding waits for the last leader's binds to land and show in the watch. That leader stops sending within
/// half a second of losing the Lease.
const HANDOVER: Duration = Duration::from_secs(1);

/// Where the listeners find the current term.
#[derive(Default)]
pub struct Office {
    pub scheduling: watch::Sender<Option<Scheduling>>,
    pub jobs: watch::Sender<Option<Arc<Jobs>>>,
    /// Where the leader takes reports, while that is another replica.
    pub leader_address: watch::Sender<Option<SocketAddr>>,
    pub startup: StartupMonitor,
    pub metrics: Arc<Metrics>,
}

impl Office {
    pub fn get_live(&self) -> Option<Arc<Live>> {
        Some(self.scheduling.borrow().as_ref()?.live.clone())
    }

    pub fn vacate(&self) {
        self.scheduling.send_replace(None);
        self.jobs.send_replace(None);
    }
}

pub enum Ended {
    /// The API server could not be asked for what a term needs.
    NotStarted(anyhow::Error),
    /// A part panicked, and may have left the view half updated.
    Crashed(JoinError),
}

/// Runs until it is dropped, which stops all its parts.
pub async fn lead(options: &Options, config: &kube::Config, office: &Office) -> Result<(), Ended> {
    let (clients, view, operator) = prepare(options, config).await.map_err(Ended::NotStarted)?;
    let (live, woken) = Live::new(clients, view, office.metrics.clone());
    let mut parts = JoinSet::new();

    let complete = Arc::new(Barrier::new(cluster::watch::PARTIES));
    parts.spawn(cluster::watch::run(live.clone(), complete.clone()));
    tokio::select! {
        _ = complete.wait() => info!("leading, with a complete view"),
        Some(Err(error)) = parts.join_next() => return Err(Ended::Crashed(error)),
    }

    office.startup.stop();

    let jobs = Jobs::new(live.clone(), options.shim(operator));
    parts.spawn(jobs.clone().run(woken));
    parts.spawn(safety::keep_saved(live.clone(), options.namespace.clone()));
    let settings = options.rebalancing.settings();
    parts.spawn(Rebalancer::new(live.clone(), options.rebalance, settings, options.moves_in_flight).run());
    office.jobs.send_replace(Some(jobs));

    if options.lease.is_some() {
        tokio::time::sleep(HANDOVER).await;
    }
    let binder = options.direct_binding.then(|| Binder::new(live.clone(), options.lease.is_some()));
    binder.iter().for_each(|binder| _ = parts.spawn(binder.clone().run()));
    office.scheduling.send_replace(Some(Scheduling { live, binder }));
    parts.join_next().await.unwrap_or(Ok(())).map_err(Ended::Crashed)
}

async fn prepare(options: &Options, config: &kube::Config) -> anyhow::Result<(Clients, View, Option<SocketAddr>)> {
    let clients = Clients::new(config)?;
    let record =
        safety::load(&clients.requests, &options.namespace).await.context("cannot read the nodes' safety record")?;
    let placer = Placer { operator_node: options.node.as_deref().map(Into::into), ..options.placement.placer() };
    let operator = match &options.report_service {
        Some(name) => {
            let service = Api::<Service>::namespaced(clients.requests.clone(), &options.namespace).get(name).await?;
            Some(address_of(service).with_context(|| format!("the Service {name} has no cluster IP and port"))?)
        }
        None => options.report_address,
    };
    Ok((clients, View::new(placer, record), operator))
}

/// Shims get an address rather than a name, so that they depend on neither DNS nor the task image's resolver.
fn address_of(service: Service) -> Option<SocketAddr> {
    let spec = service.spec?;
    Some(SocketAddr::new(spec.cluster_ip?.parse().ok()?, spec.ports?.first()?.port.try_into().ok()?))
}
