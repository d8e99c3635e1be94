//! Which pods may be moved at all, and why the others stay.

use std::time::Duration;

use evenkeel_shim::protocol::Mode;
use foldhash::HashMap;

use super::{Settings, Situation, history::is_young_batch};
use crate::model::{Cluster, Main, Misfit, OwnerKind, Pod, Tie, Uid};

/// The priority of `system-cluster-critical`.
const CRITICAL: i32 = 2_000_000_000;
/// One in this many of a workload's replicas may be away at once, and at least one.
const AWAY_SHARE: usize = 10;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, strum::Display)]
pub enum Stay {
    #[strum(to_string = "another scheduler placed it")]
    OtherScheduler,
    #[strum(to_string = "no Deployment or StatefulSet would recreate it")]
    NotReplicated,
    #[strum(to_string = "it belongs to its node")]
    NodeBound,
    #[strum(to_string = "it is critical to the cluster")]
    Critical,
    #[strum(to_string = "it is a task that would lose its work")]
    Working,
    #[strum(to_string = "it is the only replica")]
    SingleReplica,
    #[strum(to_string = "it has local data")]
    LocalData,
    #[strum(to_string = "an annotation opts it out")]
    OptedOut,
    #[strum(to_string = "it is young")]
    Young,
    #[strum(to_string = "it or other replicas are not ready")]
    Unsettled,
    #[strum(to_string = "its owner's last move was refused or went astray")]
    BackedOff,
    #[strum(to_string = "a drain is in progress")]
    DrainInProgress,
    #[strum(to_string = "its workload was moved recently")]
    Cooldown,
    #[strum(to_string = "the imbalance has not lasted long enough")]
    TransientImbalance,
    #[strum(to_string = "it sets its own toleration of unreachable nodes")]
    OwnToleration,
    #[strum(to_string = "a StatefulSet replaces a pod only once it is known to have ended")]
    Stateful,
    #[strum(to_string = "most nodes look lost, so the fault may be in the control plane")]
    ClusterInDoubt,
    #[strum(to_string = "no better node will do: {0}")]
    NoFit(Misfit),
    #[strum(to_string = "a move would worsen its workload's spread over zones")]
    ZoneSpread,
    #[strum(to_string = "it prefers its node to the emptier ones")]
    Preference,
    #[strum(to_string = "it is left for a later plan")]
    Deferred,
    #[strum(to_string = "moving it would gain too little")]
    NoGain,
}

/// How many pods each owner has, and how many of them are not serving.
#[derive(Clone, Debug, Default)]
pub struct Workloads(HashMap<Uid, Replicas>);

#[derive(Clone, Copy, Debug, Default)]
struct Replicas {
    all: usize,
    unready: usize,
}

impl Workloads {
    /// A claim for a replacement counts as a replica that is not ready.
    pub(super) fn of(cluster: &Cluster, situation: &Situation) -> Self {
        let mut workloads = HashMap::<Uid, Replicas>::default();
        for pod in cluster.ids().flat_map(|id| &cluster[id].pods).chain(&situation.pending).filter(|pod| pod.ours) {
            let replicas = workloads.entry(pod.workload().clone()).or_default();
            replicas.all += 1;
            replicas.unready += usize::from(!pod.is_available() || pod.node.is_none());
        }
        Self(workloads)
    }

    pub fn may_send_away(&self, pod: &Pod) -> bool {
        self.0.get(pod.workload()).is_some_and(|replicas| replicas.unready < (replicas.all / AWAY_SHARE).max(1))
    }

    pub fn send_away(&mut self, pod: &Pod) {
        self.0.entry(pod.workload().clone()).or_default().unready += 1;
    }
}

/// Why the pod is never moved, whether for balance or off a dead node.
fn fixed(pod: &Pod, situation: &Situation) -> Option<Stay> {
    let Some(owner) = pod.owner.as_ref().filter(|_| pod.ours) else {
        return Some(if pod.ours { Stay::NotReplicated } else { Stay::OtherScheduler });
    };
    match (owner.kind, pod.tie) {
        (OwnerKind::DaemonSet | OwnerKind::Node, _) => Some(Stay::NodeBound),
        (OwnerKind::Other, _) => Some(Stay::NotReplicated),
        (OwnerKind::Job, _) => Some(Stay::Working),
        (OwnerKind::FaultTolerantJob, _) if !is_waiting_standby(pod) => Some(Stay::Working),
        _ if pod.priority >= CRITICAL => Some(Stay::Critical),
        (_, Some(Tie::OptedOut)) => Some(Stay::OptedOut),
        (_, Some(Tie::LocalData)) => Some(Stay::LocalData),
        _ if pod.node.is_none() => Some(Stay::Young),
        _ if situation.refused.contains(&owner.uid) => Some(Stay::BackedOff),
        _ => pod.rules.unjudged.clone().map(|field| Stay::NoFit(Misfit::Unknown(field))),
    }
}

/// Why the pod may not be moved for balance.
pub fn held_from_balance(pod: &Pod, workloads: &Workloads, settings: &Settings, situation: &Situation) -> Option<Stay> {
    fixed(pod, situation).or_else(|| {
        let age = Duration::try_from(situation.now.duration_since(pod.created)).unwrap_or_default();
        if situation.astray.contains(pod.workload()) {
            Some(Stay::BackedOff)
        } else if workloads.0.get(pod.workload()).is_none_or(|replicas| replicas.all < 2) {
            Some(Stay::SingleReplica)
        } else if age < settings.least_age || is_young_batch(pod, settings, situation.now) {
            Some(Stay::Young)
        } else if situation.trends.is_drain_in_progress {
            Some(Stay::DrainInProgress)
        } else {
            (!pod.is_available() || !workloads.may_send_away(pod)).then_some(Stay::Unsettled)
        }
    })
}

/// Why the pod is left on its unreachable node until Kubernetes deletes it.
pub fn held_from_rescue(pod: &Pod, settings: &Settings, situation: &Situation) -> Option<Stay> {
    let default_toleration = Some(settings.default_toleration_seconds.into());
    fixed(pod, situation).or_else(|| match pod.owner.as_ref()?.kind {
        OwnerKind::StatefulSet => Some(Stay::Stateful),
        // The job controller has its own rules for lost pods.
        OwnerKind::FaultTolerantJob => Some(Stay::Working),
        _ => pod
            .rules
            .unreachable_tolerations()
            .any(|seconds| seconds != default_toleration)
            .then_some(Stay::OwnToleration),
    })
}

fn is_waiting_standby(pod: &Pod) -> bool {
    pod.is_standby()
        && pod.task.as_ref().is_some_and(|task| task.orders.mode == Mode::Hold && task.main == Main::Running)
}
