//! `evenkeel serve`: three listeners that last as long as the process, and one term of leadership after another.

mod health;
mod lease;
pub mod options;
mod term;

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use rustix::{
    net::sockopt,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tracing::{info, warn};

use self::{lease::Election, options::Options, term::Office};
use crate::{
    cluster::Clients,
    controller::{forwarding::ReportForwarder, reports},
    extender,
};

/// The delay between the end of one term and the next attempt to lead.
const TERM_RESTART_DELAY: Duration = Duration::from_secs(1);

pub async fn serve(options: Options) -> Result<()> {
    let config = kube::Config::infer().await.context("cannot find a cluster: set KUBECONFIG")?;
    // Every shim keeps a connection open, and some runtimes start a container with a limit of 1,024 files.
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).context("cannot raise the file limit")?;
    let office = Arc::new(Office::default());
    let monitoring =
        Router::new().route("/healthz", get(health)).route("/metrics", get(metrics)).with_state(office.clone());
    let report_router =
        reports::router(office.jobs.subscribe(), ReportForwarder::new(office.leader_address.subscribe()));
    let mut terminated = signal(SignalKind::terminate())?;

    // Every write is safe to interrupt, so there is nothing to wind down.
    tokio::select! {
        result = listen((Ipv4Addr::LOCALHOST, options.extender_port).into(), extender::router(office.scheduling.subscribe())) => result,
        result = listen((options.listen_address(), options.report_port).into(), report_router) => result,
        result = listen((options.listen_address(), options.metrics_port).into(), monitoring) => result,
        result = lead_when_elected(&options, &config, &office) => result,
        _ = terminated.recv() => Ok(()),
    }
}

async fn listen(address: SocketAddr, router: Router) -> Result<()> {
    let listener = TcpListener::bind(address).await.with_context(|| format!("cannot listen on {address}"))?;
    // Connections inherit these. A dead node closes none of its own, so they would stay open for ever.
    sockopt::set_socket_keepalive(&listener, true)?;
    sockopt::set_tcp_keepidle(&listener, Duration::from_secs(60))?;
    sockopt::set_tcp_nodelay(&listener, true)?;
    Ok(axum::serve(listener, router).await?)
}

async fn lead_when_elected(options: &Options, config: &kube::Config, office: &Office) -> Result<()> {
    let client = Clients::new(config)?.requests;
    let lease = options.lease.as_deref().zip(options.hostname.as_deref());
    let mut election = lease.map(|(name, hostname)| {
        Election::new(client, &options.namespace, name, hostname, office.leader_address.clone())
    });
    loop {
        if let Some(election) = &mut election
            && !election.check_leadership().await
        {
            office.startup.stop();
            election.wait_until_leader().await;
        }
        office.startup.start(Instant::now());
        let deposed = async {
            match &mut election {
                Some(election) => election.wait_until_follower().await,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            result = term::lead(options, config, office) => match result {
                Err(term::Ended::NotStarted(error)) => warn!("cannot take the lead: {error:#}"),
                Err(term::Ended::Crashed(error)) => return Err(error.into()),
                Ok(()) => {}
            },
            () = deposed => info!("no longer leading"),
        }
        office.vacate();
        tokio::time::sleep(TERM_RESTART_DELAY).await;
    }
}

/// Takes the view's lock, so that a server that hangs fails its probe, and its kube-scheduler gives up the lead.
async fn health(State(office): State<Arc<Office>>) -> Result<&'static str, (StatusCode, String)> {
    office.startup.check(Instant::now()).map_err(|problem| (StatusCode::SERVICE_UNAVAILABLE, problem))?;
    drop(office.get_live().as_ref().map(|live| live.view.lock()));
    Ok("ok\n")
}

async fn metrics(State(office): State<Arc<Office>>) -> impl IntoResponse {
    let metrics = &office.metrics;
    metrics.sample(office.get_live().as_ref().map(|live| live.view.lock()).as_deref());
    ([(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], metrics.render())
}
