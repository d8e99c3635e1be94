//! The moves that are under way, and the owners whose moves have gone wrong.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};

use crate::{
    cluster::{Claim, Hold, View},
    model::{Pod, Uid},
    policy::{
        backoff::Backoff,
        rebalance::{Move, Reason},
    },
};

/// From eviction to a ready replacement. A StatefulSet makes its replacement only once the old pod has ended.
const FLIGHT_LIMIT: Duration = Duration::from_secs(300);
/// A disruption budget often has room again soon.
const REFUSED_PAUSE: Duration = Duration::from_secs(15);
/// Applies to an owner whose consecutive moves were misplaced or abandoned.
const FAILED_MOVE_BACKOFF: Backoff = Backoff { initial: Duration::from_mins(5), max: Duration::from_mins(320) };
/// A workload's cooldown takes hold this long after a move, so that a series of moves can finish.
const COOLDOWN_DELAY: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Landing {
    Arrived,
    /// The replacement is on another node.
    Astray(Arc<Pod>),
    /// No replacement came, or it did not become ready.
    Abandoned,
}

struct Flight {
    planned: Move,
    deadline: Instant,
}

#[derive(Default)]
pub struct Flights {
    flights: Vec<Flight>,
    /// By owner: until when, and how many moves in a row went wrong.
    setbacks: HashMap<Uid, (Instant, u32)>,
    /// By owner: until when.
    refusals: HashMap<Uid, Instant>,
    /// By owner: when its latest move for balance ended.
    last_moves: HashMap<Uid, Instant>,
}

impl Flights {
    pub fn moves(&self) -> impl Iterator<Item = &Move> {
        self.flights.iter().map(|flight| &flight.planned)
    }

    pub fn count_for_balance(&self) -> usize {
        self.moves().filter(|planned| matches!(planned.reason, Reason::Balance { .. })).count()
    }

    pub fn astray(&self, now: Instant) -> HashSet<Uid> {
        self.setbacks.iter().filter(|(_, (until, _))| now < *until).map(|(owner, _)| owner.clone()).collect()
    }

    /// Returns the owners that are in their `cooldown`, and forgets those that are past it.
    pub fn list_cooling_down(&mut self, cooldown: Duration, now: Instant) -> HashSet<Uid> {
        self.last_moves.retain(|_, ended_at| now < *ended_at + cooldown);
        let cooling_down = self.last_moves.iter().filter(|(_, ended_at)| now >= **ended_at + COOLDOWN_DELAY);
        cooling_down.map(|(owner, _)| owner.clone()).collect()
    }

    pub fn refused(&self) -> HashSet<Uid> {
        self.refusals.keys().cloned().collect()
    }

    pub fn was_refused(&self, pod: &Pod) -> bool {
        self.refusals.contains_key(pod.workload())
    }

    pub fn take_off(&mut self, view: &mut View, planned: Move, now: Instant) {
        let stand_in = Pod { uid: claim_id(&planned.pod), node: None, ..(*planned.pod).clone() };
        let claim = Claim { owner: planned.pod.workload().clone(), name: None, lifetime: FLIGHT_LIMIT };
        view.ledger.reserve(planned.to.clone(), Arc::new(stand_in), Hold::Claim(claim), now);
        self.flights.push(Flight { planned, deadline: now + FLIGHT_LIMIT });
    }

    /// For a move whose eviction was refused.
    pub fn call_off(&mut self, view: &mut View, pod: &Pod, now: Instant) {
        view.ledger.close_claim(&claim_id(pod));
        self.flights.retain(|flight| flight.planned.pod.uid != pod.uid);
        self.refusals.insert(pod.workload().clone(), now + REFUSED_PAUSE);
    }

    /// Ends the flights that have landed, one way or another.
    pub fn follow(&mut self, view: &mut View, now: Instant) -> Vec<(Move, Landing)> {
        let mut landed = Vec::new();
        for flight in std::mem::take(&mut self.flights) {
            let Some(landing) = landing(&flight, view, now) else {
                self.flights.push(flight);
                continue;
            };
            view.ledger.close_claim(&claim_id(&flight.planned.pod));
            let owner = flight.planned.pod.workload().clone();
            if matches!(flight.planned.reason, Reason::Balance { .. }) {
                self.last_moves.insert(owner.clone(), now);
            }
            if landing == Landing::Arrived {
                self.setbacks.retain(|other, (until, _)| *other != owner || now < *until);
            } else if matches!(flight.planned.reason, Reason::Balance { .. }) {
                let (until, failure_count) = self.setbacks.entry(owner).or_insert((now, 0));
                *failure_count += 1;
                *until = now + FAILED_MOVE_BACKOFF.get_delay(*failure_count);
            }
            landed.push((flight.planned, landing));
        }
        self.setbacks.retain(|_, (until, _)| now < *until + FAILED_MOVE_BACKOFF.max);
        self.refusals.retain(|_, until| now < *until);
        landed
    }
}

fn claim_id(evicted: &Pod) -> Uid {
    format!("after {}", evicted.uid.as_str()).as_str().into()
}

fn landing(Flight { planned, deadline }: &Flight, view: &View, now: Instant) -> Option<Landing> {
    let claim = claim_id(&planned.pod);
    let Some(taker) = view.ledger.taker_of(&claim) else {
        return (now >= *deadline || view.ledger.get(&claim).is_none()).then_some(Landing::Abandoned);
    };
    match view.pod(taker) {
        // The job controller takes the claim for a standby, and sees to the rest.
        _ if planned.pod.is_standby() => Some(Landing::Arrived),
        Some(pod) if pod.node.as_ref().is_some_and(|node| *node != planned.to) => Some(Landing::Astray(pod.clone())),
        Some(pod) if pod.ready => Some(Landing::Arrived),
        None if view.ledger.get(taker).is_none() => Some(Landing::Abandoned),
        _ => (now >= *deadline).then_some(Landing::Abandoned),
    }
}
