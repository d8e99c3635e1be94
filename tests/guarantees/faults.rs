//! The faults that a run injects, and how they are undone.

use std::time::Duration;

use rand::{
    RngExt,
    seq::{IndexedRandom, IteratorRandom},
};
use strum::VariantArray;

use crate::{
    leader::Leader,
    node::{Container, Node},
    world::World,
};

#[derive(Clone, Copy, Debug, PartialEq, VariantArray)]
enum Fault {
    LeaderCrash,
    OperatorOutage,
    ApiOutage,
    ShortWatchLag,
    LongWatchLag,
    SecondLeader,
    PowerLoss,
    Partition,
    InboundLoss,
    OutboundLoss,
    /// As under a default-deny NetworkPolicy: no pod reaches any other, and kubelets work.
    PodNetworkOutage,
    KubeletStop,
    ReportsBlocked,
    Cordon,
    PodDeletion,
    ForcedPodDeletion,
    ContainerCrash,
    ShutdownSignal,
    Suspension,
    JobTimeout,
    PodsRefused,
    NoCapacity,
    StandbyPreemption,
}

/// The faults of a run in which nothing may pause or fail over.
const OUTAGES: &[Fault] = &[Fault::LeaderCrash, Fault::OperatorOutage, Fault::ApiOutage, Fault::ShortWatchLag];
/// The share of injections that heal everything instead.
const HEAL_PROBABILITY: f64 = 0.1;

impl World {
    pub fn inject_random_fault(&mut self) {
        if !self.checker.outages_only && self.rng.random_bool(HEAL_PROBABILITY) {
            self.heal_control_plane();
            return self.heal_nodes(0);
        }
        let faults = if self.checker.outages_only { OUTAGES } else { Fault::VARIANTS };
        let fault = *faults.choose(&mut self.rng).unwrap();
        let running = (0..self.containers.len()).filter(|&index| self.containers[index].exited.is_none());
        let container_index = running.choose(&mut self.rng);
        let node_index = container_index.map_or(0, |index| self.containers[index].node);
        self.tell(|| format!("{fault:?} on node {node_index}"));
        self.inject_control_plane_fault(fault);
        self.inject_node_fault(fault, node_index);
        if let Some(index) = container_index {
            self.inject_container_fault(fault, index);
        }
    }

    fn inject_control_plane_fault(&mut self, fault: Fault) {
        match fault {
            Fault::LeaderCrash => self.leaders.clear(),
            Fault::OperatorOutage => self.operator_up = !self.operator_up,
            Fault::ApiOutage => self.switch_api(!self.api_up),
            Fault::ShortWatchLag | Fault::LongWatchLag => {
                let limit = if fault == Fault::ShortWatchLag { 2 } else { 30 };
                for leader in &mut self.leaders {
                    leader.lag = Duration::from_secs(self.rng.random_range(0..limit));
                }
            }
            Fault::SecondLeader if self.api_up && self.leaders.len() == 1 => {
                self.leaders.push(Leader::new(self));
                for container in &mut self.containers {
                    container.prefers_old_leader = self.rng.random();
                }
            }
            Fault::Suspension if self.api_up => {
                self.job.spec.suspend = !self.job.spec.suspend;
                self.version += 1;
            }
            // Rarely, since it ends the run.
            Fault::JobTimeout if self.api_up && self.rng.random_bool(0.3) => {
                self.job.spec.timeout = Some(Duration::from_secs(1).into());
                self.checker.has_job_timeout = true;
                self.version += 1;
            }
            Fault::PodsRefused => self.refuses_pods = !self.refuses_pods,
            Fault::NoCapacity => self.has_capacity = !self.has_capacity,
            _ => {}
        }
    }

    fn inject_node_fault(&mut self, fault: Fault, index: usize) {
        let node = &mut self.nodes[index];
        match fault {
            Fault::PowerLoss => {
                node.powered = false;
                self.containers.iter_mut().filter(|container| container.node == index).for_each(Container::crash);
            }
            Fault::Partition => node.side = self.rng.random_range(1..3),
            Fault::InboundLoss | Fault::OutboundLoss => {
                node.drops_inbound |= fault == Fault::InboundLoss;
                node.drops_outbound |= fault == Fault::OutboundLoss;
                // The kubelet may use another network or IP family than the pods.
                node.kubelet &= self.rng.random::<bool>();
            }
            Fault::PodNetworkOutage => {
                for node in &mut self.nodes {
                    node.drops_inbound = true;
                }
            }
            Fault::KubeletStop => node.kubelet = false,
            Fault::ReportsBlocked => node.reports_blocked = true,
            Fault::Cordon => {
                node.state.cordoned = true;
                self.nodes_changed = true;
            }
            _ => {}
        }
    }

    fn inject_container_fault(&mut self, fault: Fault, index: usize) {
        let pod = self.containers[index].pod.clone();
        match fault {
            Fault::PodDeletion | Fault::ForcedPodDeletion if self.api_up => {
                self.delete(&pod, fault == Fault::ForcedPodDeletion);
            }
            Fault::ContainerCrash => self.containers[index].crash(),
            Fault::ShutdownSignal => self.containers[index].send_stop_signal(self.now),
            // The controller must ignore the mark if the pod is not a standby, or is promoted meanwhile.
            Fault::StandbyPreemption => {
                for leader in &mut self.leaders {
                    leader.preempted_standbys.insert(pod.uid.clone());
                    leader.wake_at = Some(self.now);
                }
            }
            _ => {}
        }
    }

    pub fn heal_control_plane(&mut self) {
        self.tell(|| "the control plane heals".into());
        self.switch_api(true);
        self.operator_up = true;
        self.refuses_pods = false;
        self.has_capacity = true;
        self.leaders.drain(..self.leaders.len().saturating_sub(1));
        for leader in &mut self.leaders {
            leader.lag = Duration::ZERO;
        }
        if std::mem::take(&mut self.job.spec.suspend) {
            self.version += 1;
        }
    }

    /// Heals every node from `first_index` on.
    pub fn heal_nodes(&mut self, first_index: usize) {
        self.tell(|| format!("the nodes from {first_index} heal"));
        self.nodes_changed = true;
        for (index, node) in self.nodes.iter_mut().enumerate().skip(first_index) {
            *node = Node { last_seen: self.now, ..Node::new(index) };
        }
    }

    fn switch_api(&mut self, up: bool) {
        if up && !self.api_up {
            self.api_back = self.now;
            self.kubelet_backoff = Duration::from_secs(self.rng.random_range(0..7));
        }
        self.api_up = up;
    }
}
