//! Follows kube-scheduler's election. There is no second one: this replica leads while its own kube-scheduler does.

use std::{net::SocketAddr, time::Duration};

use k8s_openapi::{
    api::{coordination::v1::Lease, core::v1::Pod},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};
use kube::{Api, Client};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout, timeout_at},
};
use tracing::warn;

use crate::cluster::describe;

/// The Lease is polled, because a watch over a dead connection looks like a quiet one.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const READ_TIMEOUT: Duration = Duration::from_secs(3);
/// The container port on which a replica takes reports.
const REPORT_PORT_NAME: &str = "reports";

pub struct Election {
    leases: Api<Lease>,
    pods: Api<Pod>,
    lease_name: String,
    own_pod: String,
    /// The pod whose kube-scheduler holds the Lease.
    leader_pod: Option<String>,
    renew_time: Option<MicroTime>,
    /// By this process's clock, so that the clocks of other machines do not matter.
    leads_until: Option<Instant>,
    /// Where the leader takes reports, while that is another replica.
    leader_address: watch::Sender<Option<SocketAddr>>,
}

impl Election {
    pub fn new(
        client: Client,
        namespace: &str,
        lease_name: &str,
        own_pod: &str,
        leader_address: watch::Sender<Option<SocketAddr>>,
    ) -> Self {
        Self {
            leases: Api::namespaced(client.clone(), namespace),
            pods: Api::namespaced(client, namespace),
            lease_name: lease_name.into(),
            own_pod: own_pod.into(),
            leader_pod: None,
            renew_time: None,
            leads_until: None,
            leader_address,
        }
    }

    /// Reads the Lease, and returns whether this replica holds it.
    pub async fn check_leadership(&mut self) -> bool {
        self.read_lease().await;
        self.leads_until.is_some_and(|until| Instant::now() < until)
    }

    pub async fn wait_until_leader(&mut self) {
        while !self.check_leadership().await {
            self.resolve_leader_address().await;
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns as soon as the Lease expires, even while a read of it hangs.
    pub async fn wait_until_follower(&mut self) {
        while let Some(expiry) = self.leads_until {
            let poll = async {
                sleep(POLL_INTERVAL).await;
                self.read_lease().await;
            };
            if timeout_at(expiry, poll).await.is_err() {
                self.leads_until = None;
            }
        }
    }

    async fn read_lease(&mut self) {
        let sent_at = Instant::now();
        let spec = match timeout(READ_TIMEOUT, self.leases.get_opt(&self.lease_name)).await {
            Ok(Ok(lease)) => lease.and_then(|lease| lease.spec).unwrap_or_default(),
            Ok(Err(error)) => return warn!(lease = self.lease_name, error = describe(&error), "cannot read the Lease"),
            Err(_) => return warn!(lease = self.lease_name, "reading the Lease timed out after {READ_TIMEOUT:?}"),
        };
        // kube-scheduler's identity is its host name, an underscore and a random suffix.
        let leader_pod = spec.holder_identity.and_then(|holder| Some(holder.split_once('_')?.0.to_owned()));
        if leader_pod.as_ref() != Some(&self.own_pod) {
            self.leads_until = None;
        } else if spec.renew_time != self.renew_time {
            let duration = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
            self.leads_until = Some(sent_at + duration);
        }
        if leader_pod != self.leader_pod {
            self.leader_address.send_replace(None);
        }
        self.leader_pod = leader_pod;
        self.renew_time = spec.renew_time;
    }

    async fn resolve_leader_address(&self) {
        let is_unresolved = self.leader_address.borrow().is_none();
        let Some(name) = self.leader_pod.as_ref().filter(|name| is_unresolved && **name != self.own_pod) else {
            return;
        };
        match timeout(READ_TIMEOUT, self.pods.get_opt(name)).await {
            Ok(Ok(pod)) => _ = self.leader_address.send_replace(pod.and_then(get_report_address)),
            Ok(Err(error)) => warn!(pod = name, error = describe(&error), "cannot read the leader's pod"),
            Err(_) => warn!(pod = name, "reading the leader's pod timed out after {READ_TIMEOUT:?}"),
        }
    }
}

fn get_report_address(pod: Pod) -> Option<SocketAddr> {
    let mut ports = pod.spec?.containers.into_iter().flat_map(|container| container.ports.unwrap_or_default());
    let port = ports.find(|port| port.name.as_deref() == Some(REPORT_PORT_NAME))?.container_port;
    Some(SocketAddr::new(pod.status?.pod_ip?.parse().ok()?, port.try_into().ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn leader_steps_down_at_expiry_while_a_read_hangs() {
        let unresponsive = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let config = kube::Config::new(format!("http://{}", unresponsive.local_addr().unwrap()).parse().unwrap());
        let mut election = Election::new(config.try_into().unwrap(), "n", "lease", "pod", watch::Sender::new(None));
        let start = Instant::now();
        election.leads_until = Some(start + 2 * POLL_INTERVAL);
        // Both timers are on one runtime and the election is polled first, so load cannot change their order.
        assert!(timeout_at(start + READ_TIMEOUT, election.wait_until_follower()).await.is_ok());
    }
}
