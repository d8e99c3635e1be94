//! The clock, the queue of events, and what happens to nodes.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::{Outage, Report, Scenario, Seconds, Strategy, Timing, replicas::Replicas, tasks::Tasks};
use crate::{
    model::{Cluster, Health, Node, NodeId},
    policy::{entropy::balance, placement::Placer, safety::SafetyRecord},
};

#[derive(Clone, Copy)]
pub(super) enum Event {
    Down(Outage),
    RandomDown(Outage),
    /// These two name the moment of the death, so that they lapse if the node has returned since.
    Unreachable(NodeId, Seconds),
    PodsDeleted(NodeId, Seconds),
    Up(NodeId),
    Rebalance,
    /// Something may have become due for this task.
    Task(usize),
}

/// What tasks and replicas share.
pub(super) struct World<'a> {
    pub now: Seconds,
    pub cluster: Cluster,
    pub placer: Placer,
    pub strategy: &'a mut dyn Strategy,
    pub timing: Timing,
    pub report: Report,
    safety: SafetyRecord,
    /// By node.
    down_since: Vec<Option<Seconds>>,
    /// By node: how many outages hold it down.
    outages: Vec<usize>,
    /// By the bits of the time, which order as times do, and then by arrival.
    events: BTreeMap<(u64, u64), Event>,
    arrivals: u64,
}

impl World<'_> {
    pub fn schedule(&mut self, at: Seconds, event: Event) {
        if at.is_finite() {
            self.arrivals += 1;
            self.events.insert((at.max(self.now).to_bits(), self.arrivals), event);
        }
    }

    pub fn down_since(&self, node: NodeId) -> Option<Seconds> {
        self.down_since[node.index()]
    }

    pub fn timestamp(&self) -> Timestamp {
        let elapsed = Duration::try_from_secs_f64(self.now).unwrap_or(Duration::MAX);
        Timestamp::UNIX_EPOCH.checked_add(elapsed).unwrap_or(Timestamp::MAX)
    }

    /// Counts an attempt that has ended. A node that lost one is avoided until it returns.
    pub fn tally(&mut self, node: NodeId, lost: bool) {
        self.safety.count(&self.cluster[node].name, lost, self.timestamp());
        self.trust(node, self.down_since(node).is_some() && (lost || self.cluster[node].suspect));
    }

    fn trust(&mut self, node: NodeId, suspect: bool) {
        self.cluster.set_trust(node, self.safety.safety(&self.cluster[node].name, self.timestamp()), suspect);
    }

    fn set_health(&mut self, id: NodeId, health: Health) {
        let node = self.cluster[id].node.as_deref().cloned();
        node.into_iter().for_each(|node| _ = self.cluster.put_node(Node { health, ..node }));
    }

    fn balance(&self) -> f64 {
        let up = self.cluster.ids().filter(|&id| self.down_since(id).is_none() && self.cluster[id].is_open());
        balance(self.placer.weights.imbalance(&self.cluster, &up.collect::<Vec<_>>()))
    }
}

/// `progress` is told how many tasks have ended, of how many.
pub fn simulate(scenario: &Scenario, strategy: &mut dyn Strategy, progress: &mut dyn FnMut(usize, usize)) -> Report {
    let mut world = World {
        now: 0.0,
        cluster: scenario.cluster.clone(),
        placer: scenario.placer.clone(),
        timing: strategy.timing(),
        strategy,
        report: Report::default(),
        safety: scenario.safety.clone(),
        down_since: vec![None; scenario.cluster.id_limit()],
        outages: vec![0; scenario.cluster.id_limit()],
        events: BTreeMap::new(),
        arrivals: 0,
    };
    scenario.cluster.ids().for_each(|id| world.trust(id, false));
    let (mut replicas, mut tasks) = (Replicas::new(scenario, &mut world), Tasks::new(scenario, &world));
    let mut random = scenario.outages.at_random();
    replicas.place(&mut world);
    tasks.launch(&mut world);
    scenario.outages.planned.iter().for_each(|&outage| world.schedule(outage.at, Event::Down(outage)));
    random.next().into_iter().for_each(|outage| world.schedule(outage.at, Event::RandomDown(outage)));

    let (mut balance_seconds, mut measured, mut is_calm) = (0.0, 0.0, false);
    loop {
        // Everything that happens at one moment happens before anything is placed.
        if world.events.first_key_value().is_none_or(|((at, _), _)| f64::from_bits(*at) > world.now) {
            replicas.place(&mut world);
            tasks.launch(&mut world);
            progress(tasks.ended(), tasks.count());
            // Failures pause while every task waits for a node, or a task that fits nowhere would wait for ever.
            if is_calm && tasks.any_running() {
                is_calm = false;
                let next = random.find(|outage| outage.at > world.now);
                next.into_iter().for_each(|outage| world.schedule(outage.at, Event::RandomDown(outage)));
            }
        }
        let Some(((at, _), event)) = world.events.pop_first() else { break };
        let at = f64::from_bits(at);
        if let Event::RandomDown(_) = event {
            if at > scenario.outages.horizon && !tasks.any_running() {
                is_calm = true;
                continue;
            }
            random.next().into_iter().for_each(|outage| world.schedule(outage.at, Event::RandomDown(outage)));
        }
        if at > world.now && (tasks.count() == 0 || tasks.any_running()) {
            balance_seconds += world.balance() * (at - world.now);
            measured += at - world.now;
        }
        world.now = at;
        happen(event, &mut world, &mut tasks, &mut replicas);
    }

    let final_balance = world.balance();
    let stranded = replicas.stranded(&world).chain(tasks.stranded(&world)).collect();
    let mean_balance = if measured > 0.0 { balance_seconds / measured } else { final_balance };
    Report { finish_seconds: tasks.finish_time(), final_balance, mean_balance, stranded, ..world.report }
}

fn happen(event: Event, world: &mut World<'_>, tasks: &mut Tasks<'_>, replicas: &mut Replicas<'_>) {
    match event {
        Event::Down(Outage { node, length, .. }) | Event::RandomDown(Outage { node, length, .. }) => {
            let now = world.now;
            world.outages[node.index()] += 1;
            world.schedule(now + length, Event::Up(node));
            if world.down_since(node).is_none() {
                world.down_since[node.index()] = Some(now);
                world.schedule(now + world.timing.unreachable, Event::Unreachable(node, now));
                world.schedule(now + world.timing.deletion, Event::PodsDeleted(node, now));
                tasks.node_died(world, node);
            }
        }
        Event::Unreachable(node, died) if world.down_since(node) == Some(died) => {
            world.set_health(node, Health::Unreachable);
            replicas.rebalance(world);
        }
        Event::PodsDeleted(node, died) if world.down_since(node) == Some(died) => replicas.evict_from(world, node),
        Event::Unreachable(..) | Event::PodsDeleted(..) => {}
        Event::Up(node) if world.outages[node.index()] > 1 => world.outages[node.index()] -= 1,
        Event::Up(node) => {
            world.outages[node.index()] = 0;
            world.down_since[node.index()] = None;
            world.set_health(node, Health::Ready);
            world.trust(node, false);
            tasks.node_returned(world, node);
            replicas.node_returned(world);
        }
        Event::Rebalance => replicas.rebalance(world),
        Event::Task(index) => {
            let ended = tasks.ended();
            tasks.review(world, index);
            replicas.worth_trying |= tasks.ended() > ended;
        }
    }
}
