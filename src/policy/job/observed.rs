//! What the controller knows about a job's pods, as opposed to what its status intends. Any of it may be stale.

use std::{sync::Arc, time::Duration};

use evenkeel_shim::protocol::Report;
use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::Refusal;
use crate::model::{Health, Name, Pod, Slot, Uid};

#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub now: Timestamp,
    /// The pods that the job owns, by name.
    pub pods: HashMap<Name, Arc<Pod>>,
    /// By pod. Missing for a shim that no leader has ever heard.
    pub contacts: HashMap<Uid, Contact>,
    /// The nodes of the job's pods. Missing for a node that does not exist.
    pub nodes: HashMap<Name, NodeState>,
    /// Why the API server would not create a pod, by the pod's name.
    pub refusals: HashMap<String, Refusal>,
    /// Standbys whose room or quota another pod needs.
    pub yielding: HashSet<Uid>,
    /// The PersistentVolumeClaims that have been looked up, by name.
    pub claims: HashMap<String, ClaimAccess>,
    /// The latest warning event of each pod that has not started.
    pub pod_warnings: HashMap<Uid, String>,
    /// Whether a standby is created even if no node has capacity for it, so that an autoscaler adds one.
    pub standby_scale_up: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ClaimAccess {
    /// Several nodes can mount it at once.
    Shared,
    Exclusive,
    /// With the error of the lookup.
    Unknown(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Contact {
    /// The latest that this leader got.
    pub report: Option<Report>,
    pub presence: Presence,
    /// The time since the latest report, or since this leader started.
    pub unheard_for: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Heard,
    /// Not heard, but the fault may be the listener's: it is new, was stalled, or hears no one.
    Doubtful,
    /// Not heard, but its kubelet and its pod's address answer, so it is probably starved of CPU.
    Slow,
    Silent,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NodeState {
    pub health: Health,
    pub suspect: bool,
    /// Its kubelet answers none of its new pods, while other kubelets do.
    pub mute: bool,
    /// It is cordoned, or tainted for removal by an autoscaler.
    pub cordoned: bool,
    pub out_of_service: bool,
    pub safety: f64,
}

impl NodeState {
    pub fn of(slot: &Slot, mute: bool) -> Option<Self> {
        slot.node.as_ref().map(|node| Self {
            health: node.health,
            suspect: slot.suspect,
            mute,
            cordoned: node.is_marked_for_drain(),
            out_of_service: node.is_out_of_service(),
            safety: slot.safety,
        })
    }
}
