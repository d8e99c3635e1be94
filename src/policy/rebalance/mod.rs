//! Plans the moves that even out a cluster, and that get replicas off dead nodes.
//!
//! [`movable`] says which pods may move at all. [`rescue`] places the replicas of unreachable nodes, which comes
//! first. Otherwise [`trigger`] finds the groups that are uneven enough for an episode, and [`levelling`] moves pods
//! within them, nearest first. Both work on a [`draft`] of the cluster, which checks every move. [`history`] says which
//! load has lasted, since only that may move a pod.

mod draft;
mod history;
mod levelling;
mod movable;
mod rescue;
mod trigger;

use std::{sync::Arc, time::Duration};

use foldhash::HashSet;
use jiff::Timestamp;

use self::draft::Draft;
pub use self::{
    draft::check_move,
    history::{LoadHistory, Trends},
    movable::{Stay, Workloads},
};
use super::placement::Placer;
use crate::{
    api::names::{REGION_LABEL, ZONE_LABEL},
    model::{Cluster, GroupPath, Name, NodeId, Pod, Topology, Uid},
};

#[derive(Clone, Debug)]
pub struct Settings {
    /// The node labels that make the tree, widest first.
    pub levels: Vec<String>,
    /// An episode starts when the cluster's balance falls below this,
    pub least_balance: f64,
    /// or a member's utilisation is further than this share from its group's mean,
    pub band: f64,
    /// provided that some node there has this share of a resource requested.
    pub busy: f64,
    /// Younger pods stay.
    pub least_age: Duration,
    /// Younger batch pods do not count as load.
    pub batch_age: Duration,
    /// A move must gain under every load that its two nodes had for this long.
    pub imbalance_duration: Duration,
    /// How long a workload stays after its moves.
    pub cooldown: Duration,
    /// The toleration of unreachable nodes that the API server gives every pod.
    pub default_toleration_seconds: u32,
}

impl Default for Settings {
    fn default() -> Self {
        let levels = vec![REGION_LABEL.into(), ZONE_LABEL.into()];
        Self {
            levels,
            least_balance: 0.95,
            band: 0.1,
            busy: 0.5,
            least_age: Duration::from_secs(45),
            batch_age: Duration::from_secs(600),
            imbalance_duration: Duration::from_secs(60),
            cooldown: Duration::from_secs(600),
            default_toleration_seconds: 300,
        }
    }
}

/// What the planner cannot read off the cluster.
#[derive(Clone, Debug, Default)]
pub struct Situation {
    pub now: Timestamp,
    /// The pods that wait for a node.
    pub pending: Vec<Arc<Pod>>,
    /// Groups in which an episode is under way. It goes on below the trigger, until no move gains.
    pub episodes: HashSet<GroupPath>,
    /// Owners whose last eviction was refused.
    pub refused: HashSet<Uid>,
    /// Owners whose last move went astray. Their pods are still rescued from dead nodes.
    pub astray: HashSet<Uid>,
    /// Owners whose pods move only to a new node.
    pub cooling_down: HashSet<Uid>,
    pub trends: Trends,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Each gains if those before it have been made.
    pub moves: Vec<Move>,
    /// Every other pod on a node.
    pub stays: Vec<(Arc<Pod>, Stay)>,
    /// The groups that are triggered now, or that have moves left from an earlier trigger.
    pub episodes: HashSet<GroupPath>,
    /// The imbalance before the moves, by level.
    pub imbalance: Vec<(String, f64)>,
    /// For pacing the moves.
    pub workloads: Workloads,
}

#[derive(Clone, Debug)]
pub struct Move {
    pub pod: Arc<Pod>,
    pub from: Name,
    pub to: Name,
    pub reason: Reason,
}

#[derive(Clone, Debug, PartialEq, strum::Display)]
pub enum Reason {
    #[strum(to_string = "its node is unreachable; the nearest room is on another {across}")]
    Rescue { across: String },
    /// `gain` is the fall in imbalance per unit of load moved.
    #[strum(to_string = "it evens out the load between {across}s (gain {gain:.3})")]
    Balance { across: String, gain: f64 },
}

#[cfg(test)]
impl Reason {
    /// The widest level that the move crosses: "region", "zone" or "node".
    pub fn across(&self) -> &str {
        let (Self::Rescue { across } | Self::Balance { across, .. }) = self;
        across
    }
}

pub fn plan(cluster: Cluster, placer: &Placer, settings: &Settings, situation: &Situation) -> Plan {
    let mut draft = Draft::new(cluster, placer, settings, situation);
    let open = Topology::new(&draft.cluster, open_nodes(&draft.cluster), &settings.levels);
    let imbalance = placer.weights.imbalance_by_level(&draft.cluster, &open);

    let mut episodes = HashSet::default();
    if !rescue::plan(&mut draft, open) {
        draft.ignore_young_batch_load();
        let topology = Topology::new(&draft.cluster, draft.usable_nodes().into_iter(), &settings.levels);
        for group in trigger::widest_episodes(&draft, &topology, &situation.episodes) {
            let before = draft.move_count();
            let triggered = trigger::is_triggered(&draft, &topology, group);
            levelling::level(&mut draft, &topology, group);
            episodes.extend((triggered || draft.move_count() > before).then(|| topology[group].path.clone()));
        }
    }
    Plan { episodes, imbalance, ..draft.finish() }
}

/// The nodes that can take part in balance: healthy, and not cordoned.
pub fn open_nodes(cluster: &Cluster) -> impl Iterator<Item = NodeId> {
    cluster.ids().filter(|&id| cluster[id].is_open())
}

#[cfg(test)]
mod tests;
