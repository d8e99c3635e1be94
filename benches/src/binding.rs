//! Pods bound per second on the bare control plane, and the openb trace through the real kube-scheduler.

use std::{
    collections::HashMap,
    path::Path,
    pin::pin,
    time::{Duration, Instant},
};

use anyhow::Result;
use evenkeel::{
    api::names::{HOST_LABEL, ZONE_LABEL},
    model::wire::PodObject,
};
use evenkeel_e2e::{
    bare::{ControlPlane, Server},
    objects::{self, With},
    pass,
    process::Daemon,
};
use futures::{Stream, StreamExt, stream};
use kube::{Api, api::DeleteParams, core::PartialObjectMeta};
use kube_runtime::{WatchStreamExt, watcher};
use serde_json::{Value, json};

use crate::{
    data::Openb,
    papers::entropy,
    row,
    scale::plane_with_nodes,
    table::{heading, quantile},
};

/// The stock kube-scheduler is held to about 50 pods a second, which this is long enough to show.
const STOCK_WINDOW: Duration = Duration::from_secs(5);
/// A backlog is over when nothing has been bound for this long.
const QUIET: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Contender {
    Stock,
    /// With its request cap lifted.
    Tuned,
    Evenkeel,
    /// With direct binding off.
    Extender,
    /// Binds in turn with no decision: the ceiling.
    Raw,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Workload {
    Equal,
    /// The sizes of the openb trace's pods.
    Openb,
    /// Pods that a Service selects, which get the implicit spreading of replicas.
    Replicas,
    /// Pods with a preferred node affinity.
    Preference,
    /// Groups of 50 that prefer not to share a node, and to be spread over zones.
    SoftSpread,
    /// Groups of 50 that must not share a node.
    AntiAffinity,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, value_delimiter = ',', default_value = "100,1000,5000")]
    nodes: Vec<usize>,
    #[arg(long, default_value_t = 3000)]
    pods: usize,
    /// Pods with soft anti-affinity that already run in another namespace.
    #[arg(long, default_value_t = 0)]
    neighbours: usize,
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "equal,openb,replicas,anti-affinity,preference,soft-spread"
    )]
    workloads: Vec<Workload>,
    #[arg(long, value_enum, value_delimiter = ',', default_value = "stock,tuned,evenkeel,raw")]
    contenders: Vec<Contender>,
}

/// The processes of a contender.
struct Running(Option<Server>, Option<Daemon>);

impl Running {
    async fn start(plane: &ControlPlane, contender: Contender) -> Self {
        let direct = format!("--direct-binding={}", contender == Contender::Evenkeel);
        match contender {
            Contender::Stock => Self(None, Some(plane.scheduler(objects::scheduler_config()))),
            Contender::Tuned => Self(None, Some(plane.scheduler(objects::uncapped_scheduler_config()))),
            Contender::Evenkeel | Contender::Extender => {
                let (server, scheduler) = plane.evenkeel(&[&direct]).await;
                Self(Some(server), Some(scheduler))
            }
            Contender::Raw => Self(None, None),
        }
    }

    fn processes(&self) -> impl Iterator<Item = &Daemon> {
        self.0.iter().map(Server::process).chain(&self.1)
    }

    fn cpu_time(&self) -> Duration {
        self.processes().map(Daemon::cpu_time).sum()
    }
}

fn pod(workload: Workload, index: usize, openb: &Openb) -> Value {
    let (name, group) = (format!("p{index:05}"), index / 50);
    let equal = objects::pod(&name, "1", "4Gi");
    match workload {
        Workload::Equal => equal,
        Workload::Openb => objects::pod(&name, &openb.pods[index % openb.pods.len()].0, &openb.pods[index % openb.pods.len()].1),
        Workload::Replicas => equal.with(&format!("metadata: {{labels: {{service: s{}}}}}", index % 10)),
        Workload::Preference => equal.with(
            "spec: {affinity: {nodeAffinity: {preferredDuringSchedulingIgnoredDuringExecution: [{weight: 1, preference:
             {matchExpressions: [{key: topology.kubernetes.io/zone, operator: In, values: ['0', '1']}]}}]}}}",
        ),
        Workload::SoftSpread => {
            let labels = json!({"group": format!("g{group}")});
            let term = json!({"topologyKey": HOST_LABEL, "labelSelector": {"matchLabels": labels}});
            let apart = json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": term}]});
            let spread = json!({"topologyKey": ZONE_LABEL, "maxSkew": 1, "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": {"matchLabels": labels}});
            let spec = json!({"affinity": {"podAntiAffinity": apart}, "topologySpreadConstraints": [spread]});
            equal.with(&json!({"metadata": {"labels": labels}, "spec": spec}).to_string())
        }
        Workload::AntiAffinity => equal.with(&format!(
            "{{metadata: {{labels: {{group: g{group}}}}}, spec: {{affinity: {{podAntiAffinity: {{requiredDuringSchedulingIgnoredDuringExecution:
             [{{topologyKey: kubernetes.io/hostname, labelSelector: {{matchLabels: {{group: g{group}}}}}}}]}}}}}}}}"
        )),
    }
}

pub async fn run(arguments: Arguments, folder: &Path) -> Result<()> {
    let openb = Openb::read(folder)?;
    let columns = [
        "Nodes",
        "Pods",
        "Contender",
        "Pods/s",
        "CPU per pod",
        "Peak MiB",
        "Imbalance",
        "Events",
        "Trickle, median",
        "p99",
    ];
    heading("Binding", &columns);
    for &nodes in &arguments.nodes {
        let plane = plane_with_nodes(nodes).await;
        let service = |n| json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": format!("s{n}")}, "spec": {"selector": {"service": format!("s{n}")}, "clusterIP": "None"}});
        plane.create((0..10).map(service)).await;
        let neighbour = |index: usize| {
            let home = format!("{{metadata: {{namespace: kube-public}}, spec: {{nodeName: n{}}}}}", index % nodes);
            pod(Workload::SoftSpread, index, &openb).with(&home)
        };
        plane.create((0..arguments.neighbours).map(neighbour)).await;
        for &workload in &arguments.workloads {
            for &contender in &arguments.contenders {
                // The ceiling does not depend on the pods.
                if contender == Contender::Raw && workload != arguments.workloads[0] {
                    continue;
                }
                plane.create((0..arguments.pods).map(|index| pod(workload, index, &openb))).await;
                let events = event_count(&plane).await;
                let (running, rate, cpu) = backlog(&plane, contender, arguments.pods, nodes).await;
                let events = event_count(&plane).await - events;
                let is_whole = !matches!(contender, Contender::Stock | Contender::Raw);
                let imbalance = if is_whole {
                    format!("{:.4}", entropy::measure(&plane.snapshot().await.0)[1])
                } else {
                    String::new()
                };
                let latency = if is_whole && workload == Workload::Equal { trickle(&plane).await } else { "|".into() };
                let memory: Vec<_> =
                    running.processes().map(|process| format!("{:.0}", process.peak_mebibytes())).collect();
                row!(
                    nodes,
                    format!("{workload:?}"),
                    format!("{contender:?}"),
                    format!("{rate:.0}"),
                    format!("{cpu:.2?}"),
                    memory.join(" + "),
                    imbalance,
                    events,
                    latency
                );
                drop(running);
                plane
                    .api::<PodObject>()
                    .delete_collection(&DeleteParams::default().grace_period(0), &Default::default())
                    .await?;
            }
        }
    }
    Ok(())
}

pub async fn trace(folder: &Path) -> Result<()> {
    let openb = Openb::read(folder)?;
    heading("openb through the real kube-scheduler", &entropy::COLUMNS);
    for contender in [Contender::Tuned, Contender::Extender, Contender::Evenkeel] {
        let plane = ControlPlane::start().await;
        plane
            .create(
                openb
                    .nodes
                    .iter()
                    .enumerate()
                    .map(|(n, (cpu, memory))| objects::node(&format!("n{n}"), "a", cpu, memory)),
            )
            .await;
        plane.create((0..openb.pods.len()).map(|index| pod(Workload::Openb, index, &openb))).await;
        backlog(&plane, contender, openb.pods.len(), 0).await;
        entropy::print(&format!("{contender:?}"), entropy::measure(&plane.snapshot().await.0));
    }
    Ok(())
}

/// The names of pods as they are bound, once the watch is established.
async fn binds(plane: &ControlPlane) -> impl Stream<Item = String> + Unpin + use<> {
    let api = plane.api::<PartialObjectMeta<k8s_openapi::api::core::v1::Pod>>();
    let mut events = watcher(api, watcher::Config::default().fields("spec.nodeName!="))
        .backoff(evenkeel::cluster::watch::WatchBackoff::default())
        .boxed();
    while !matches!(events.next().await, Some(Ok(watcher::Event::InitDone))) {}
    events.applied_objects().filter_map(async |pod| pod.ok()?.metadata.name).boxed()
}

/// Pods per second and CPU per pod, from the first bind to the last.
async fn backlog(plane: &ControlPlane, contender: Contender, pods: usize, nodes: usize) -> (Running, f64, Duration) {
    let mut binds = binds(plane).await;
    let running = Running::start(plane, contender).await;
    let raw = (contender == Contender::Raw).then(|| tokio::spawn(bind_in_turn(plane.api(), pods, nodes)));
    let mut bound = std::collections::HashSet::from([binds.next().await.expect("the watch goes on")]);
    let (began, cpu_before, mut last) = (Instant::now(), running.cpu_time(), Instant::now());
    while bound.len() < pods && (contender != Contender::Stock || began.elapsed() < STOCK_WINDOW) {
        let Ok(Some(name)) = tokio::time::timeout(QUIET, binds.next()).await else { break };
        last = if bound.insert(name) { Instant::now() } else { last };
    }
    raw.inspect(|task| task.abort());
    let cpu = (running.cpu_time() - cpu_before) / bound.len() as u32;
    (running, bound.len() as f64 / (last - began).as_secs_f64(), cpu)
}

async fn bind_in_turn(api: Api<PodObject>, pods: usize, nodes: usize) {
    let bind = |index: usize| {
        let (api, name) = (api.clone(), format!("p{index:05}"));
        let binding = json!({"metadata": {"name": name}, "target": {"name": format!("n{}", index % nodes)}});
        async move { drop(api.create_subresource::<_, Value>("binding", &name, &Default::default(), &binding).await) }
    };
    stream::iter(0..pods).for_each_concurrent(64, bind).await;
}

/// The median and p99 time from creating a pod to seeing it bound, at 50 pods a second.
async fn trickle(plane: &ControlPlane) -> String {
    const PODS: usize = 150;
    pass(2).await;
    let (binds, mut sent) = (binds(plane).await, HashMap::new());
    let send = async {
        let mut clock = tokio::time::interval(Duration::from_millis(20));
        for name in (0..PODS).map(|index| format!("trickle{index}")) {
            clock.tick().await;
            sent.insert(name.clone(), Instant::now());
            plane.create([objects::pod(&name, "1", "4Gi")]).await;
        }
    };
    let mut seen = HashMap::new();
    let receive = async {
        let mut binds = pin!(binds.filter(|name| std::future::ready(name.starts_with("trickle"))));
        while seen.len() < PODS {
            seen.entry(binds.next().await.expect("the watch goes on")).or_insert_with(Instant::now);
        }
    };
    tokio::join!(send, receive);
    let waits: Vec<_> = seen.iter().map(|(name, at)| (*at - sent[name]).as_secs_f64() * 1000.0).collect();
    format!("{:.1} ms | {:.1} ms", quantile(&waits, 0.5), quantile(&waits, 0.99))
}

async fn event_count(plane: &ControlPlane) -> i64 {
    let api = plane.api::<k8s_openapi::api::core::v1::Event>();
    let page = api.list_metadata(&kube::api::ListParams::default().limit(1)).await.expect("events can be listed");
    page.items.len() as i64 + page.metadata.remaining_item_count.unwrap_or(0)
}
