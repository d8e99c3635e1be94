//! The cluster as it will be: bound pods, plus reservations for pods that the watch does not show bound yet.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use crate::model::{Cluster, FitCheck, Name, NodeId, Pod, Uid};

/// How firmly a reservation holds its room.
#[derive(Clone, Debug, PartialEq)]
pub enum Hold {
    /// Set aside for a pod that does not exist yet.
    Claim(Claim),
    /// The pod preempted others on this node, and waits for them to end.
    Nominated,
    /// The best guess for a pod whose soft preferences kube-scheduler is still weighing.
    Provisional,
    /// Promised to kube-scheduler, whose bind can come minutes later. So it never expires while the pod is pending.
    Chosen { steered: bool },
    /// The bind was sent, and may have succeeded whatever the answer was.
    Binding,
}

/// Steers a future pod to the node.
#[derive(Clone, Debug, PartialEq)]
pub struct Claim {
    pub owner: Uid,
    /// Unset for whichever pod the owner makes next.
    pub name: Option<Name>,
    pub lifetime: Duration,
}

#[derive(Clone, Debug)]
pub struct Reservation {
    pub node: Name,
    pub pod: Arc<Pod>,
    pub hold: Hold,
    since: Instant,
}

/// How long a reservation outlives a pod that the watch does not show: one that was deleted before kube-scheduler
/// asked about it, or that a lagging watch has yet to deliver.
const UNSEEN_LIFETIME: Duration = Duration::from_secs(120);

#[derive(Debug, Default)]
pub struct Ledger {
    /// Holds every reserved pod on its node, like a bound one.
    pub cluster: Cluster,
    reservations: HashMap<Uid, Reservation>,
    /// The reservations that are claims, by owner.
    claims: HashMap<Uid, Vec<Uid>>,
    /// By claim, until whoever made the claim closes it.
    takers: HashMap<Uid, Uid>,
}

impl Ledger {
    pub fn get(&self, pod: &Uid) -> Option<&Reservation> {
        self.reservations.get(pod)
    }

    pub fn reservation_count(&self) -> usize {
        self.reservations.len()
    }

    /// Replaces any reservation that the pod had.
    pub fn reserve(&mut self, node: Name, pod: Arc<Pod>, hold: Hold, now: Instant) {
        self.release(&pod.uid);
        if let Hold::Claim(claim) = &hold {
            self.claims.entry(claim.owner.clone()).or_default().push(pod.uid.clone());
        }
        self.cluster.add_pod(&node, pod.clone());
        self.reservations.insert(pod.uid.clone(), Reservation { node, pod, hold, since: now });
    }

    pub fn release(&mut self, pod: &Uid) -> Option<Reservation> {
        let reservation = self.reservations.remove(pod)?;
        self.cluster.remove_pod(&reservation.node, pod);
        if let Hold::Claim(Claim { owner, .. }) = &reservation.hold
            && let Some(claims) = self.claims.get_mut(owner)
        {
            claims.retain(|claim| claim != pod);
            if claims.is_empty() {
                self.claims.remove(owner);
            }
        }
        Some(reservation)
    }

    /// Releases the claim that is meant for this pod, and returns its node. Only the pods of the claim's owner, in
    /// its namespace, can take one.
    pub fn take_claim(&mut self, pod: &Pod) -> Option<Name> {
        let is_for_pod = |uid: &&Uid| {
            let Some(Reservation { pod: stand_in, hold: Hold::Claim(claim), .. }) = self.get(uid) else { return false };
            // The pods of one job differ, unlike replicas.
            let part = |pod: &Pod| pod.task.as_ref().map(|task| (task.task.clone(), task.ticket.item, task.role));
            stand_in.namespace == pod.namespace
                && claim.name.as_ref().map_or_else(|| part(stand_in) == part(pod), |name| *name == pod.name)
        };
        let uid = self.claims.get(&pod.owner.as_ref()?.uid)?.iter().find(is_for_pod)?.clone();
        let Reservation { node, hold, .. } = self.release(&uid)?;
        if matches!(hold, Hold::Claim(Claim { name: None, .. })) {
            self.takers.insert(uid, pod.uid.clone());
        }
        Some(node)
    }

    /// The pod that took a claim without a name.
    pub fn taker_of(&self, claim: &Uid) -> Option<&Uid> {
        self.takers.get(claim)
    }

    pub fn close_claim(&mut self, claim: &Uid) {
        self.release(claim);
        self.takers.remove(claim);
    }

    /// For a pod that fits on no node: calls `select_node` on the cluster without the reservations that must not keep
    /// `pod` out, and releases only those that conflict with it on the selected node.
    pub fn release_conflicts(
        &mut self,
        pod: &Pod,
        select_node: impl FnOnce(&Cluster) -> Option<NodeId>,
    ) -> Option<NodeId> {
        let is_preemptible = |reservation: &&Reservation| match reservation.hold {
            Hold::Claim(_) | Hold::Provisional => true,
            Hold::Nominated => reservation.pod.priority < pod.priority,
            Hold::Chosen { .. } | Hold::Binding => false,
        };
        let mut preemptible: Vec<_> = self.reservations.values().filter(is_preemptible).cloned().collect();
        preemptible.sort_by_key(|reservation| reservation.since);
        for reservation in &preemptible {
            self.cluster.remove_pod(&reservation.node, &reservation.pod.uid);
        }
        let selected = select_node(&self.cluster);
        for reservation in preemptible {
            self.cluster.add_pod(&reservation.node, reservation.pod.clone());
            if selected.is_some_and(|id| FitCheck::new(&self.cluster, pod).beside_other_pods(id).is_err()) {
                self.release(&reservation.pod.uid);
            }
        }
        selected
    }

    pub fn expire(&mut self, now: Instant, is_pending: impl Fn(&Uid) -> bool) {
        let is_expired = |Reservation { hold, pod, since, .. }: &&Reservation| match hold {
            Hold::Claim(claim) => now >= *since + claim.lifetime,
            _ => now >= *since + UNSEEN_LIFETIME && !is_pending(&pod.uid),
        };
        let expired = self.reservations.values().filter(is_expired);
        for uid in expired.map(|reservation| reservation.pod.uid.clone()).collect::<Vec<_>>() {
            self.release(&uid);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::{Owner, OwnerKind},
        testing::pod,
    };

    #[test]
    fn a_claim_goes_to_its_owners_pod_in_its_namespace_whatever_others_are_labelled() {
        let owner = |uid: &str| Some(Owner { kind: OwnerKind::ReplicaSet, name: "web".into(), uid: uid.into() });
        let meant =
            Pod { owner: owner("web"), labels: Arc::new([("app".into(), "web".into())].into()), ..pod("p", 1, 1) };
        let mut ledger = Ledger::default();
        let claim = Claim { owner: "web".into(), name: None, lifetime: Duration::MAX };
        ledger.reserve("n".into(), Arc::new(meant.clone()), Hold::Claim(claim), Instant::now());
        for impostor in [
            Pod { owner: None, ..meant.clone() },
            Pod { owner: owner("other"), ..meant.clone() },
            Pod { namespace: "other".into(), ..meant.clone() },
        ] {
            assert_eq!(ledger.take_claim(&impostor), None);
        }
        assert_eq!(ledger.take_claim(&meant), Some("n".into()));
    }
}
