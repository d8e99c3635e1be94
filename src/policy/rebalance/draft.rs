//! A copy of the cluster on which moves are tried, made and taken back.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::{
    Move, Plan, Reason, Settings, Situation, Stay, Workloads,
    history::{is_young_batch, sum_lasting_load},
    movable::{held_from_balance, held_from_rescue},
    open_nodes,
};
use crate::{
    api::names::ZONE_LABEL,
    model::{Cluster, FitCheck, Health, NodeId, Pod, Resources, Slot, Topology, Uid},
    policy::{
        entropy::{Weights, growth},
        placement::Placer,
        preference::InterPodScores,
    },
};

/// The least fall in imbalance per unit of load moved. Between equal nodes of `n` equal pods, closing a gap of two
/// gains about `1/n`, so this evens out nodes of Kubernetes' usual 110 pods to within one.
pub const LEAST_GAIN: f64 = 0.008;
/// Checking anti-affinity or spread visits every pod. After this many visits such pods are left for a later plan.
const VISIT_BUDGET: usize = 5_000_000;

/// A node's capacity, and the load to assume on it.
struct NodeLoad<'a> {
    load: &'a Resources,
    allocatable: &'a Resources,
}

impl<'a> NodeLoad<'a> {
    fn new(node: &'a Slot, load: &'a Resources) -> Self {
        Self { load, allocatable: &node.allocatable }
    }
}

/// `ΔD·ΣL/w`, averaged over the resources by how much of each is moved. `from` holds the pod.
pub fn gain(cluster: &Cluster, weights: &Weights, pod: &Pod, from: &Slot, to: &Slot) -> f64 {
    compute_gain(cluster, weights, pod, &NodeLoad::new(from, &from.load), &NodeLoad::new(to, &to.load))
}

fn compute_gain(cluster: &Cluster, weights: &Weights, pod: &Pod, from: &NodeLoad<'_>, to: &NodeLoad<'_>) -> f64 {
    let (mut fall, mut moved) = (0.0, 0.0);
    for (resource, weight) in weights.iter().filter(|(resource, _)| pod.load.get(resource) > 0) {
        let (amount, factor) = (pod.load.get(resource) as f64, weight / cluster.total_load().get(resource) as f64);
        let added = |node: &NodeLoad<'_>, base: f64| match node.allocatable.get(resource) {
            0 => 0.0,
            capacity => growth((node.load.get(resource) as f64 + base).max(0.0), amount, capacity as f64),
        };
        fall += factor * (added(from, -amount) - added(to, 0.0));
        moved += factor * amount;
    }
    if moved > 0.0 { fall / moved } else { 0.0 }
}

/// Whether a planned move is still possible, and still worth making once the `evicted` pods have left its source.
pub fn check_move(
    cluster: &Cluster,
    weights: &Weights,
    settings: &Settings,
    planned: &Move,
    evicted: &HashSet<Uid>,
    now: Timestamp,
) -> bool {
    let Move { pod, from, to, reason } = planned;
    let Some((from, to)) = cluster.id(from).zip(cluster.id(to)) else { return false };
    let is_needed = match reason {
        Reason::Rescue { .. } => is_unreachable(&cluster[from]),
        Reason::Balance { .. } => {
            let mut source_load = sum_lasting_load(&cluster[from], settings, now);
            // The watch may not show these as terminating yet.
            for other in
                cluster[from].pods.iter().filter(|other| other.deleted.is_none() && evicted.contains(&other.uid))
            {
                source_load -= &other.load;
            }
            let target_load = sum_lasting_load(&cluster[to], settings, now);
            let source = NodeLoad::new(&cluster[from], &source_load);
            compute_gain(cluster, weights, pod, &source, &NodeLoad::new(&cluster[to], &target_load)) >= LEAST_GAIN
        }
    };
    is_needed && cluster[to].is_open() && FitCheck::new(cluster, pod).on(to).is_ok()
}

pub fn is_unreachable(slot: &Slot) -> bool {
    slot.node.as_ref().is_some_and(|node| node.health == Health::Unreachable)
}

struct Step {
    pod: Arc<Pod>,
    from: NodeId,
    to: NodeId,
    reason: Reason,
}

pub struct Draft<'a> {
    /// Without the pods that are terminating.
    pub cluster: Cluster,
    pub placer: &'a Placer,
    pub settings: &'a Settings,
    situation: &'a Situation,
    /// By node: the pods that may move and have not, so that none moves twice.
    pub movable: Vec<Vec<Arc<Pod>>>,
    held: Vec<(Arc<Pod>, Stay)>,
    /// What last stopped an owner's pods on a node from moving.
    obstacles: HashMap<(Uid, NodeId), Stay>,
    /// By node: a number for its zone.
    zones: Vec<usize>,
    /// Each owner's pods in each zone, on nodes that are reachable.
    per_zone: HashMap<(Uid, usize), usize>,
    steps: Vec<Step>,
    workloads: Workloads,
    pod_count: usize,
    visits: usize,
}

impl<'a> Draft<'a> {
    pub fn new(mut cluster: Cluster, placer: &'a Placer, settings: &'a Settings, situation: &'a Situation) -> Self {
        cluster.remove_pods(|pod| pod.deleted.is_some());
        let workloads = Workloads::of(&cluster, situation);
        let (mut movable, mut zones) = (vec![Vec::new(); cluster.id_limit()], vec![0; cluster.id_limit()]);
        let (mut held, mut per_zone, mut zone_numbers) = (Vec::new(), HashMap::default(), HashMap::default());
        for id in cluster.ids() {
            let (slot, next_zone) = (&cluster[id], zone_numbers.len());
            zones[id.index()] = *zone_numbers.entry(slot.label(ZONE_LABEL)).or_insert(next_zone);
            for pod in &slot.pods {
                let stay = if is_unreachable(slot) {
                    held_from_rescue(pod, settings, situation)
                } else {
                    if let Some(owner) = pod.owner.as_ref().filter(|_| pod.ours) {
                        *per_zone.entry((owner.uid.clone(), zones[id.index()])).or_default() += 1;
                    }
                    held_from_balance(pod, &workloads, settings, situation)
                };
                match stay {
                    Some(stay) => held.push((pod.clone(), stay)),
                    None => movable[id.index()].push(pod.clone()),
                }
            }
        }
        let pod_count = cluster.pods().count();
        let (obstacles, steps) = Default::default();
        Self {
            cluster,
            placer,
            settings,
            situation,
            movable,
            held,
            obstacles,
            zones,
            per_zone,
            steps,
            workloads,
            pod_count,
            visits: 0,
        }
    }

    /// Takes the load of young batch pods out of the cluster. Their requests still count in the fit check.
    pub fn ignore_young_batch_load(&mut self) {
        let is_ignored = |(_, pod): &(NodeId, &Pod)| is_young_batch(pod, self.settings, self.situation.now);
        let without_load = |(id, pod): (NodeId, &Pod)| (id, Pod { load: Resources::default(), ..pod.clone() });
        for (id, pod) in self.cluster.pods().filter(is_ignored).map(without_load).collect::<Vec<_>>() {
            let node = self.cluster[id].name.clone();
            self.cluster.remove_pod(&node, &pod.uid);
            self.cluster.add_pod(&node, pod.into());
        }
    }

    /// The open nodes that hold a movable pod or would accept one. Others, such as a tainted pool, can be empty
    /// without the cluster being uneven in any way that moves could mend.
    pub fn usable_nodes(&self) -> Vec<NodeId> {
        let mut owners = HashSet::default();
        let kinds: Vec<_> = self.movable.iter().flatten().filter(|pod| owners.insert(pod.workload())).collect();
        let is_usable = |&id: &NodeId| {
            let accepts = |pod: &&Arc<Pod>| self.cluster[id].node.as_ref().is_some_and(|node| pod.rules.admits(node));
            !self.movable[id.index()].is_empty() || kinds.iter().any(accepts)
        };
        open_nodes(&self.cluster).filter(is_usable).collect()
    }

    pub fn utilisation(&self, id: NodeId) -> f64 {
        self.share(&self.cluster[id].load, id)
    }

    pub fn share(&self, load: &Resources, id: NodeId) -> f64 {
        self.placer.weights.utilisation(load, &self.cluster[id].allocatable)
    }

    /// Pays for one fit check of the pod, if the budget allows.
    pub fn afford_check(&mut self, pod: &Pod) -> bool {
        let cost = FitCheck::visits(&self.cluster, pod, self.pod_count)
            + InterPodScores::count_visits(&self.cluster, pod, self.pod_count);
        self.visits += cost;
        cost == 0 || self.visits <= VISIT_BUDGET
    }

    /// The rules that only a move for balance has to keep, since it is optional.
    pub fn objection(&self, pod: &Pod, scores: &InterPodScores, from: NodeId, to: NodeId) -> Option<Stay> {
        let (source, target) = (self.cluster[from].node.as_deref()?, self.cluster[to].node.as_deref()?);
        if pod.rules.liking(target) < pod.rules.liking(source)
            || pod.rules.discouragement(target) > 0
            || scores.is_worse(from, to)
        {
            return Some(Stay::Preference);
        }
        let (from, to) = (self.zones[from.index()], self.zones[to.index()]);
        let count = |zone| self.per_zone.get(&(pod.workload().clone(), zone)).copied().unwrap_or(0);
        let primary = pod.task.as_ref().and_then(|task| self.cluster.id(&task.ticket.standby.as_ref()?.primary_node));
        let worsens = from != to && primary.map_or_else(|| count(from) <= count(to), |id| self.zones[id.index()] == to);
        worsens.then_some(Stay::ZoneSpread)
    }

    /// The move must gain even if the source's recent load goes away and the target's former load comes back.
    pub fn check_imbalance_lasts(&self, pod: &Pod, from: NodeId, to: NodeId) -> Option<Stay> {
        let source = &self.cluster[from];
        let target = &self.cluster[to];
        let trends = &self.situation.trends;
        let (source_trend, target_trend) = trends.nodes.get(&source.name).zip(trends.nodes.get(&target.name))?;
        if target_trend.is_new {
            return None;
        }
        if self.situation.cooling_down.contains(pod.workload()) {
            return Some(Stay::Cooldown);
        }
        let mut lowest_source_load = source.load.clone();
        lowest_source_load -= &source_trend.recent_increase;
        let mut highest_target_load = target.load.clone();
        highest_target_load += &target_trend.recent_decrease;
        let source = NodeLoad::new(source, &lowest_source_load);
        let target = NodeLoad::new(target, &highest_target_load);
        let lasting_gain = compute_gain(&self.cluster, &self.placer.weights, pod, &source, &target);
        (trends.is_incomplete || lasting_gain < LEAST_GAIN).then_some(Stay::TransientImbalance)
    }

    pub fn note(&mut self, pod: &Pod, node: NodeId, stay: Stay) {
        self.obstacles.insert((pod.workload().clone(), node), stay);
    }

    pub fn obstacle(&self, pod: &Pod, node: NodeId) -> Option<&Stay> {
        self.obstacles.get(&(pod.workload().clone(), node))
    }

    pub fn move_count(&self) -> usize {
        self.steps.len()
    }

    pub fn make(&mut self, topology: &Topology, pod: Arc<Pod>, from: NodeId, to: NodeId) {
        let (source, target) = (&self.cluster[from], &self.cluster[to]);
        let across = topology.level_name(topology.level_between(source, target)).to_owned();
        let reason = if is_unreachable(source) {
            Reason::Rescue { across }
        } else {
            Reason::Balance { across, gain: gain(&self.cluster, &self.placer.weights, &pod, source, target) }
        };
        self.movable[from.index()].retain(|other| !Arc::ptr_eq(other, &pod));
        self.shift(&pod, from, to);
        self.steps.push(Step { pod, from, to, reason });
    }

    /// Takes back all but the first `count` moves.
    pub fn undo_to(&mut self, count: usize) {
        for Step { pod, from, to, .. } in self.steps.split_off(count).into_iter().rev() {
            self.shift(&pod, to, from);
            self.movable[from.index()].push(pod);
        }
    }

    pub fn finish(self) -> Plan {
        let Self { cluster, movable, mut held, obstacles, steps, workloads, .. } = self;
        for (id, pods) in cluster.ids().map(|id| (id, &movable[id.index()])) {
            let why = |pod: &Pod| obstacles.get(&(pod.workload().clone(), id)).cloned().unwrap_or(Stay::NoGain);
            held.extend(pods.iter().map(|pod| (pod.clone(), why(pod))));
        }
        held.retain(|(pod, _)| pod.node.is_some());
        let name = |id: NodeId| cluster[id].name.clone();
        let moves = steps.into_iter().map(|Step { pod, from, to, reason }| Move {
            pod,
            from: name(from),
            to: name(to),
            reason,
        });
        Plan { moves: moves.collect(), stays: held, workloads, ..Plan::default() }
    }

    fn shift(&mut self, pod: &Arc<Pod>, from: NodeId, to: NodeId) {
        let (source, target) = (self.cluster[from].name.clone(), self.cluster[to].name.clone());
        self.cluster.remove_pod(&source, &pod.uid);
        self.cluster.add_pod(&target, pod.clone());
        for (id, change) in [(from, -1), (to, 1)] {
            let count = self.per_zone.entry((pod.workload().clone(), self.zones[id.index()])).or_default();
            *count = count.saturating_add_signed(change);
        }
    }
}
