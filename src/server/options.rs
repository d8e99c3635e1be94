//! The flags of `evenkeel serve`. Their defaults are the chart's.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use crate::policy::{
    entropy::Weights,
    job::{ARCHITECTURE, ShimConfig},
    placement::{DEFAULT_HEADROOM, Placer},
    rebalance::Settings,
};
use crate::rebalancer::Mode;

#[derive(Clone, Debug, clap::Args)]
pub struct Options {
    /// Where the Lease and the nodes' safety record are kept.
    #[arg(long, default_value = "evenkeel-system")]
    pub namespace: String,
    /// Lead only while this pod's kube-scheduler holds this Lease. Without it, lead at once.
    #[arg(long, requires = "hostname")]
    pub lease: Option<String>,
    /// The host name by which kube-scheduler signs the Lease.
    #[arg(long)]
    pub hostname: Option<String>,
    /// The node that this replica runs on, which standbys avoid.
    #[arg(long)]
    pub node: Option<String>,

    /// The extender's port. It has no authentication, so it listens on 127.0.0.1 only.
    #[arg(long, default_value_t = 8888)]
    pub extender_port: u16,
    /// The address for shims' reports, metrics and probes.
    #[arg(long, default_value = "127.0.0.1")]
    listen: IpAddr,
    /// The pod's addresses. In place of --listen, the server listens on every address of their families.
    #[arg(long, conflicts_with = "listen", value_delimiter = ',')]
    pod_ip: Vec<IpAddr>,
    /// The port for shims' reports.
    #[arg(long, default_value_t = 8081)]
    pub report_port: u16,
    /// The port for /metrics and /healthz.
    #[arg(long, default_value_t = 8080)]
    pub metrics_port: u16,
    /// The Service in --namespace through which shims report.
    #[arg(long, conflicts_with = "report_address")]
    pub report_service: Option<String>,
    /// The address at which shims report, in place of a Service. With neither, they rely on the kubelet alone.
    #[arg(long)]
    pub report_address: Option<SocketAddr>,
    /// The image that task pods copy the shim from.
    #[arg(long, default_value = concat!("localhost/evenkeel:", env!("CARGO_PKG_VERSION")))]
    pub shim_image: String,
    #[arg(long, default_value = "IfNotPresent", value_parser = ["Always", "IfNotPresent", "Never"])]
    pub shim_pull_policy: String,
    /// Whether to create a standby that fits on no node, so that a node autoscaler adds one.
    #[arg(long, default_value_t = false, action = clap::ArgAction::Set)]
    pub standby_scale_up: bool,

    /// Whether to bind a backlog of plain pods without asking kube-scheduler about each.
    #[arg(long, default_value_t = true, action = clap::ArgAction::Set)]
    pub direct_binding: bool,
    #[command(flatten)]
    pub placement: PlacementOptions,

    /// Whether to move Evenkeel's pods when the load is uneven or a node is lost.
    #[arg(long, value_enum, default_value = "on")]
    pub rebalance: Mode,
    /// The most moves for balance that are under way at once.
    #[arg(long, default_value_t = 10)]
    pub moves_in_flight: usize,
    #[command(flatten)]
    pub rebalancing: RebalanceOptions,
}

#[derive(Clone, Debug, clap::Args)]
pub struct PlacementOptions {
    /// The resources to balance, and their weights.
    #[arg(long, default_value = "cpu=1,memory=1")]
    pub weights: Weights,
    /// Nodes are filled beyond this share of a resource only when all are.
    #[arg(long, default_value_t = DEFAULT_HEADROOM, value_parser = fraction)]
    pub headroom: f64,
}

#[derive(Clone, Debug, clap::Args)]
pub struct RebalanceOptions {
    /// The node labels that group nodes, widest first.
    #[arg(long, value_delimiter = ',', default_values_t = Settings::default().levels)]
    pub levels: Vec<String>,
    /// Rebalancing starts when the cluster's balance falls below this.
    #[arg(long, default_value_t = Settings::default().least_balance, value_parser = fraction)]
    pub least_balance: f64,
    /// It also starts when a node, zone or region is further than this share from its group's mean.
    #[arg(long, default_value_t = Settings::default().band, value_parser = fraction)]
    pub band: f64,
    /// It starts only where some node has this share of a resource requested.
    #[arg(long, default_value_t = Settings::default().busy, value_parser = fraction)]
    pub busy: f64,
    /// Pods younger than this many seconds stay.
    #[arg(long, default_value_t = Settings::default().least_age.as_secs() as u32)]
    pub least_age: u32,
    /// Batch pods younger than this many seconds do not count as load.
    #[arg(long, default_value_t = Settings::default().batch_age.as_secs() as u32)]
    pub batch_age: u32,
    /// How many seconds an imbalance must last before it moves a pod, unless a node has just become available.
    #[arg(long, default_value_t = Settings::default().imbalance_duration.as_secs() as u32)]
    pub imbalance_duration: u32,
    /// For how many seconds after its moves a workload stays, unless a node has just become available.
    #[arg(long, default_value_t = Settings::default().cooldown.as_secs() as u32)]
    pub cooldown: u32,
    /// The API server's --default-unreachable-toleration-seconds. A pod with any other value is not rescued.
    #[arg(long, default_value_t = Settings::default().default_toleration_seconds)]
    pub default_toleration: u32,
}

impl RebalanceOptions {
    pub fn settings(&self) -> Settings {
        let to_duration = |seconds: u32| Duration::from_secs(seconds.into());
        Settings {
            levels: self.levels.iter().filter(|label| !label.is_empty()).cloned().collect(),
            least_balance: self.least_balance,
            band: self.band,
            busy: self.busy,
            least_age: to_duration(self.least_age),
            batch_age: to_duration(self.batch_age),
            imbalance_duration: to_duration(self.imbalance_duration),
            cooldown: to_duration(self.cooldown),
            default_toleration_seconds: self.default_toleration,
        }
    }
}

impl PlacementOptions {
    pub fn placer(&self) -> Placer {
        Placer { weights: self.weights.clone(), headroom: self.headroom, ..Placer::default() }
    }
}

impl Options {
    pub fn listen_address(&self) -> IpAddr {
        match self.pod_ip.as_slice() {
            [] => self.listen,
            // In a pod's network namespace, a socket on the IPv6 wildcard accepts IPv4 too.
            addresses if addresses.iter().any(IpAddr::is_ipv6) => Ipv6Addr::UNSPECIFIED.into(),
            _ => Ipv4Addr::UNSPECIFIED.into(),
        }
    }

    pub fn shim(&self, operator: Option<SocketAddr>) -> ShimConfig {
        ShimConfig {
            image: self.shim_image.clone(),
            pull_policy: self.shim_pull_policy.clone(),
            architecture: Some(ARCHITECTURE),
            operator: operator.map_or_default(|address| address.to_string()),
            standby_scale_up: self.standby_scale_up,
        }
    }
}

pub fn fraction(text: &str) -> Result<f64, String> {
    text.parse().ok().filter(|number| (0.0..=1.0).contains(number)).ok_or("it must be a number from 0 to 1".into())
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Arguments {
        #[command(flatten)]
        options: Options,
    }

    #[test]
    fn dual_stack_pod_listens_on_both_families() {
        for (addresses, expected) in [("10.0.0.1", "0.0.0.0"), ("10.0.0.1,fd00::1", "::"), ("fd00::1", "::")] {
            let options = Arguments::parse_from(["serve", "--pod-ip", addresses]).options;
            assert_eq!(options.listen_address().to_string(), expected);
        }
    }
}
