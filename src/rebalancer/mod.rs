//! Carries out the rebalancing plan, a few moves at a time.
//!
//! Each round plans afresh on a snapshot, off the view's lock. A move is checked once more under the lock, claims
//! room on its target, and evicts. The claim then steers the owner's next pod. [`flights`] follows each move until
//! that pod is ready.

mod flights;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use futures::{StreamExt, stream};
use jiff::Timestamp;
use kube::{Resource, api::PostParams, core::Request};
use serde::de::IgnoredAny;
use serde_json::json;
use tracing::info;

use self::flights::{Flights, Landing};
use crate::{
    cluster::{Live, Note, delete_pod, describe, has_code},
    model::{GroupPath, Pod, Uid, wire::PodObject},
    policy::{
        entropy::balance,
        rebalance::{self, LoadHistory, Move, Plan, Reason, Settings, Situation, check_move},
    },
};

const ROUND: Duration = Duration::from_secs(1);
/// On a large cluster, rounds are spaced so that planning takes no more than this share of a core.
const DUTY: u32 = 10;
const EVICTIONS_AT_ONCE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    On,
    /// Only writes an event on each pod that would be moved.
    DryRun,
    /// Only measures balance.
    Off,
}

pub struct Rebalancer {
    live: Arc<Live>,
    mode: Mode,
    settings: Settings,
    /// The most moves for balance that are under way at once.
    most_in_flight: usize,
    flights: Flights,
    history: LoadHistory,
    /// When each episode ends unless it has another move: by then, pods that were too young have come of age.
    episodes: HashMap<GroupPath, Instant>,
    /// The pods whose moves a dry run has announced.
    announced: HashSet<Uid>,
}

impl Rebalancer {
    pub fn new(live: Arc<Live>, mode: Mode, settings: Settings, most_in_flight: usize) -> Self {
        Self {
            live,
            mode,
            settings,
            most_in_flight,
            flights: Flights::default(),
            history: LoadHistory::default(),
            episodes: HashMap::default(),
            announced: HashSet::default(),
        }
    }

    /// Runs for ever.
    pub async fn run(mut self) {
        loop {
            self.follow_flights();
            let began = Instant::now();
            let plan = self.plan().await;
            let pause = ROUND.max(began.elapsed() * DUTY);
            let imbalance = plan.imbalance.iter().map(|(level, part)| (level.as_str(), *part));
            self.live.metrics.set_imbalance(imbalance.clone(), balance(imbalance.map(|(_, part)| part).sum()));
            match self.mode {
                Mode::On => self.execute(plan).await,
                Mode::DryRun => self.announce(&plan.moves),
                Mode::Off => {}
            }
            tokio::time::sleep(pause).await;
        }
    }

    fn follow_flights(&mut self) {
        for (planned, landing) in self.flights.follow(&mut self.live.view.lock(), Instant::now()) {
            self.live.metrics.count_move((&landing).into());
            if let Landing::Astray(replacement) = landing {
                let text = format!("it was meant for {}, so its owner's pods are left alone for a while", planned.to);
                self.live.events.publish(Note { warning: true, ..Note::on_pod(&replacement, "RebalanceAstray", text) });
            }
        }
    }

    async fn plan(&mut self) -> Plan {
        self.episodes.retain(|_, until| Instant::now() < *until);
        let (mut cluster, placer, pending) = {
            let view = self.live.view.lock();
            let unplaced = view.pending_pods().filter(|pod| view.ledger.get(&pod.uid).is_none());
            (view.cluster().clone(), view.placer.clone(), unplaced.cloned().collect())
        };
        // The watch may not show the latest evictions yet.
        self.flights.moves().for_each(|planned| drop(cluster.remove_pod(&planned.from, &planned.pod.uid)));
        let mut situation = Situation {
            now: Timestamp::now(),
            pending,
            episodes: self.episodes.keys().cloned().collect(),
            refused: self.flights.refused(),
            astray: self.flights.astray(Instant::now()),
            cooling_down: self.flights.list_cooling_down(self.settings.cooldown, Instant::now()),
            ..Situation::default()
        };
        let settings = self.settings.clone();
        let mut history = std::mem::take(&mut self.history);
        let planning = tokio::task::spawn_blocking(move || {
            situation.trends = history.record(&cluster, &settings, situation.now);
            (history, Plan { stays: Vec::new(), ..rebalance::plan(cluster, &placer, &settings, &situation) })
        });
        let (history, plan) = planning.await.expect("the planner does not panic");
        self.history = history;
        let until = Instant::now() + self.settings.least_age + 10 * ROUND;
        self.episodes.extend(plan.episodes.iter().map(|path| (path.clone(), until)));
        plan
    }

    async fn execute(&mut self, Plan { moves, mut workloads, .. }: Plan) {
        let mut rescues = Vec::new();
        for planned in moves {
            if matches!(planned.reason, Reason::Rescue { .. }) {
                rescues.extend(self.take_off(&planned).then_some(planned));
            } else if self.flights.count_for_balance() < self.most_in_flight
                && workloads.may_send_away(&planned.pod)
                && self.take_off(&planned)
            {
                workloads.send_away(&planned.pod);
                let result = evict(&self.live, &planned.pod).await;
                self.evicted(&planned, &result);
            }
        }
        let evictions: Vec<_> = rescues.iter().map(|planned| remove_from_dead_node(&self.live, &planned.pod)).collect();
        let results: Vec<_> = stream::iter(evictions).buffered(EVICTIONS_AT_ONCE).collect().await;
        rescues.iter().zip(results).for_each(|(planned, result)| self.evicted(planned, &result));
    }

    /// Checks the move against the cluster as it is now, and claims its target.
    fn take_off(&mut self, planned: &Move) -> bool {
        let mut view = self.live.view.lock();
        if view.pod(&planned.pod.uid) != Some(&planned.pod) || self.flights.was_refused(&planned.pod) {
            return false;
        }
        let evicted = self.flights.moves().map(|other| other.pod.uid.clone()).collect();
        let holds =
            check_move(view.cluster(), &view.placer.weights, &self.settings, planned, &evicted, Timestamp::now());
        if holds {
            self.flights.take_off(&mut view, planned.clone(), Instant::now());
        }
        holds
    }

    fn evicted(&mut self, planned: &Move, result: &kube::Result<()>) {
        let Move { pod, from, to, reason } = planned;
        let (outcome, note) = match result {
            Ok(()) => ("evicted", Note::on_pod(pod, "Rebalanced", format!("moving from {from} to {to}, as {reason}"))),
            Err(error) => {
                // 429 is a disruption budget at its limit, and 500 two budgets that match the pod.
                let outcome = if has_code(error, &[429, 500]) { "blocked" } else { "failed" };
                (outcome, Note::on_pod(pod, "RebalanceBlocked", format!("not moved to {to}: {}", describe(error))))
            }
        };
        if result.is_err() {
            self.flights.call_off(&mut self.live.view.lock(), pod, Instant::now());
        }
        info!(namespace = &*pod.namespace, pod = &*pod.name, outcome, "{}", note.text);
        self.live.metrics.count_move(outcome);
        self.live.events.publish(note);
    }

    fn announce(&mut self, moves: &[Move]) {
        for Move { pod, from, to, reason } in moves.iter().filter(|planned| !self.announced.contains(&planned.pod.uid))
        {
            self.live.metrics.count_move("dry_run");
            let text = format!("would move from {from} to {to}, as {reason}");
            self.live.events.publish(Note::on_pod(pod, "RebalanceDryRun", text));
        }
        self.announced = moves.iter().map(|planned| planned.pod.uid.clone()).collect();
    }
}

/// A disruption budget that is already unmet refuses to evict even a pod that is not ready. Such a pod serves nobody,
/// and Kubernetes would delete it regardless of the budget once its toleration ends, so it is deleted now.
async fn remove_from_dead_node(live: &Live, pod: &Pod) -> kube::Result<()> {
    match evict(live, pod).await {
        Err(error) if !pod.ready && has_code(&error, &[429, 500]) => delete_pod(&live.clients.requests, pod).await,
        result => result,
    }
}

/// The Eviction API is what checks disruption budgets. The UID spares a newer pod of the same name.
async fn evict(live: &Live, pod: &Pod) -> kube::Result<()> {
    let eviction = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name},
        "deleteOptions": {"preconditions": {"uid": pod.uid.as_str()}},
    });
    let request = Request::new(PodObject::url_path(&(), Some(&pod.namespace)))
        .create_subresource("eviction", &pod.name, &PostParams::default(), eviction.to_string().into())
        .map_err(kube::Error::BuildRequest)?;
    live.clients.requests.request::<IgnoredAny>(request).await.map(drop)
}
