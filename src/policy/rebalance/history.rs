//! What the recent past says about an imbalance: whether it has lasted, and whether a drain is under way.

use std::{collections::VecDeque, time::Duration};

use foldhash::HashMap;
use jiff::Timestamp;

use super::Settings;
use crate::model::{Cluster, Health, Name, OwnerKind, Pod, Resources, Slot};

/// For how long after a node becomes available its lack of load counts as lasting.
const NEW_NODE_PERIOD: Duration = Duration::from_secs(300);
/// A node that is marked for a drain, and whose pods have not changed for this long, is only cordoned.
const DRAIN_IDLE_TIMEOUT: Duration = Duration::from_secs(600);

/// The default holds back no move, for callers that have no history.
#[derive(Clone, Debug, Default)]
pub struct Trends {
    pub nodes: HashMap<Name, NodeTrend>,
    /// The history is shorter than [`Settings::imbalance_duration`].
    pub is_incomplete: bool,
    pub is_drain_in_progress: bool,
}

/// How a node's load compares with its loads over the last [`Settings::imbalance_duration`].
#[derive(Clone, Debug, Default)]
pub struct NodeTrend {
    /// The current load less the lowest. It may go away again.
    pub recent_increase: Resources,
    /// The highest load less the current one. It may come back.
    pub recent_decrease: Resources,
    /// The node has just joined, returned, or lost a cordon or a taint.
    pub is_new: bool,
}

#[derive(Debug, Default)]
pub struct LoadHistory {
    started_at: Option<Timestamp>,
    nodes: HashMap<Name, NodeHistory>,
}

#[derive(Debug, Default)]
struct NodeHistory {
    /// Each load and since when it held, oldest first.
    loads: VecDeque<(Timestamp, Resources)>,
    /// Unset while the node takes no pods at all.
    taint_count: Option<usize>,
    available_since: Option<Timestamp>,
    /// While it is marked for a drain: how many pods are left to evict, and since when.
    drain_progress: Option<(usize, Timestamp)>,
}

impl LoadHistory {
    /// Adds the state of `cluster` at `now`, and returns the trends up to then.
    pub fn record(&mut self, cluster: &Cluster, settings: &Settings, now: Timestamp) -> Trends {
        let is_first_record = self.started_at.is_none();
        let started_at = *self.started_at.get_or_insert(now);
        let mut trends =
            Trends { is_incomplete: !has_elapsed(started_at, settings.imbalance_duration, now), ..Trends::default() };
        self.nodes.retain(|name, _| cluster.id(name).is_some());
        for node in cluster.ids().map(|id| &cluster[id]) {
            let history = self.nodes.entry(node.name.clone()).or_default();
            if history.record_availability(node) && !is_first_record {
                history.available_since = Some(now);
            }
            let mut trend = history.record_load(&sum_lasting_load(node, settings, now), settings, now);
            trend.is_new = history.available_since.is_some_and(|since| !has_elapsed(since, NEW_NODE_PERIOD, now));
            trends.nodes.insert(node.name.clone(), trend);
            trends.is_drain_in_progress |= history.record_drain_progress(node, now);
        }
        trends
    }
}

impl NodeHistory {
    /// Returns whether the node takes pods that it did not take at the last call.
    fn record_availability(&mut self, node: &Slot) -> bool {
        let available = node.node.as_ref().filter(|node| node.health == Health::Ready && !node.is_marked_for_drain());
        let taint_count = available.map(|node| node.taints.len());
        let previous = std::mem::replace(&mut self.taint_count, taint_count);
        taint_count.is_some_and(|count| previous.is_none_or(|previous| count < previous))
    }

    fn record_load(&mut self, load: &Resources, settings: &Settings, now: Timestamp) -> NodeTrend {
        if self.loads.back().is_none_or(|(_, latest)| latest != load) {
            self.loads.push_back((now, load.clone()));
        }
        while self.loads.get(1).is_some_and(|(since, _)| has_elapsed(*since, settings.imbalance_duration, now)) {
            self.loads.pop_front();
        }
        let mut trend = NodeTrend::default();
        for (_, earlier) in &self.loads {
            trend.recent_increase.raise_to(&subtract(load, earlier));
            trend.recent_decrease.raise_to(&subtract(earlier, load));
        }
        trend
    }

    /// Returns whether the node is being drained. A dead node's pods cannot be drained.
    fn record_drain_progress(&mut self, node: &Slot, now: Timestamp) -> bool {
        let is_marked = node.is_healthy() && node.node.as_ref().is_some_and(|node| node.is_marked_for_drain());
        if !is_marked {
            self.drain_progress = None;
            return false;
        }
        let is_node_bound = |pod: &Pod| {
            pod.owner.as_ref().is_some_and(|owner| matches!(owner.kind, OwnerKind::DaemonSet | OwnerKind::Node))
        };
        let pod_count = node.pods.iter().filter(|pod| !is_node_bound(pod)).count();
        self.drain_progress.take_if(|(previous_count, _)| pod_count < *previous_count);
        let (_, since) = *self.drain_progress.get_or_insert((pod_count, now));
        pod_count > 0 && !has_elapsed(since, DRAIN_IDLE_TIMEOUT, now)
    }
}

/// Whether `pod` runs to completion and is younger than [`Settings::batch_age`], so that it moves no service.
pub fn is_young_batch(pod: &Pod, settings: &Settings, now: Timestamp) -> bool {
    let is_job =
        pod.owner.as_ref().is_some_and(|owner| matches!(owner.kind, OwnerKind::Job | OwnerKind::FaultTolerantJob));
    (pod.is_batch || is_job) && !has_elapsed(pod.created, settings.batch_age, now)
}

/// Returns the load of `node` without its terminating pods and young batch pods.
pub fn sum_lasting_load(node: &Slot, settings: &Settings, now: Timestamp) -> Resources {
    let mut load = node.load.clone();
    for pod in node.pods.iter().filter(|pod| pod.deleted.is_some() || is_young_batch(pod, settings, now)) {
        load -= &pod.load;
    }
    load
}

fn subtract(minuend: &Resources, subtrahend: &Resources) -> Resources {
    let mut difference = minuend.clone();
    difference -= subtrahend;
    difference
}

fn has_elapsed(since: Timestamp, period: Duration, now: Timestamp) -> bool {
    Duration::try_from(now.duration_since(since)).unwrap_or_default() >= period
}
