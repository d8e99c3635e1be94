//! The leader's picture of the cluster. Watch events become plain calls here, so it is tested without a server.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::{Hold, Ledger, kubelets::Kubelets, queue::Queue};
use crate::{
    model::{Cluster, Main, Name, Node, NodeId, OwnerKind, Pod, Resource, Uid},
    policy::{job::NodeState, placement::Placer, safety::SafetyRecord},
};

/// By then Kubernetes has formed its own opinion of the node.
const SUSPICION: Duration = Duration::from_secs(60);

/// Names a `FaultTolerantJob`. It is empty but for the namespace for task pods that have lost their owner.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct JobKey {
    pub namespace: Name,
    pub name: Name,
    pub uid: Uid,
}

impl JobKey {
    pub fn of(pod: &Pod) -> Option<Self> {
        pod.task.as_ref()?;
        let owner = pod.owner.as_ref().filter(|owner| owner.kind == OwnerKind::FaultTolerantJob);
        let (name, uid) = owner.map_or_default(|owner| (owner.name.clone(), owner.uid.clone()));
        Some(Self { namespace: pod.namespace.clone(), name, uid })
    }
}

#[derive(Debug, Default)]
pub struct View {
    pub ledger: Ledger,
    pub queue: Queue,
    pub placer: Placer,
    pub safety: SafetyRecord,
    /// As the watch last showed them. Finished pods are kept only if they belong to a job.
    pods: HashMap<Uid, Arc<Pod>>,
    /// The pods of any scheduler that wait for a node.
    pending: HashSet<Uid>,
    by_job: HashMap<JobKey, HashMap<Name, Arc<Pod>>>,
    /// The standbys that have not finished, by priority and then by creation time.
    standbys: BTreeSet<(i32, Timestamp, Uid)>,
    suspects: HashMap<Name, Instant>,
    kubelets: Kubelets,
    /// The pod that came last. Lists are sorted by name, so it is often a sibling of the next.
    latest: Arc<Pod>,
}

impl View {
    pub fn new(placer: Placer, safety: SafetyRecord) -> Self {
        Self { placer, safety, ..Self::default() }
    }

    pub fn cluster(&self) -> &Cluster {
        &self.ledger.cluster
    }

    pub fn pod(&self, uid: &Uid) -> Option<&Arc<Pod>> {
        self.pods.get(uid)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.values()
    }

    pub fn pending_pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pending.iter().filter_map(|uid| self.pods.get(uid))
    }

    /// Every owner of task pods, with its pods by name.
    pub fn jobs(&self) -> &HashMap<JobKey, HashMap<Name, Arc<Pod>>> {
        &self.by_job
    }

    pub fn has_standbys(&self) -> bool {
        !self.standbys.is_empty()
    }

    /// For a primary that preemption could choose over a standby: a start time before that of every such standby.
    pub fn get_backdated_start_time(&self, pod: &Pod) -> Option<Timestamp> {
        // An earlier start would shorten a deadline that admission has added.
        let task = pod.task.as_ref().filter(|task| !pod.is_standby() && task.active_deadline_seconds.is_none())?;
        // Preempting a pod without requests frees nothing.
        pod.requests.iter().find(|(resource, _)| *resource != Resource::Pods)?;
        let oldest = self.standbys.range((pod.priority, Timestamp::MIN, Uid::default())..).next();
        let oldest = oldest.filter(|(priority, ..)| *priority == pod.priority).map(|(_, created, _)| *created);
        // Start times are in whole seconds, so the pod's own standby, which is created next, could tie with it.
        let own_standby = (!task.ticket.cold).then_some(pod.created);
        oldest.into_iter().chain(own_standby).min()?.checked_sub(Duration::from_secs(1)).ok()
    }

    pub fn node_state(&self, name: &str) -> Option<NodeState> {
        NodeState::of(&self.cluster()[self.cluster().id(name)?], self.kubelets.is_mute(name))
    }

    /// Returns the jobs that should look at their pods again.
    pub fn put_node(&mut self, node: Node, now: Timestamp) -> Vec<JobKey> {
        if self.cluster().node(&node.name) == Some(&node) {
            return Vec::new();
        }
        let id = self.ledger.cluster.put_node(node);
        self.refresh_trust(id, now);
        self.jobs_on(id)
    }

    pub fn remove_node(&mut self, name: &str) -> Vec<JobKey> {
        let jobs = self.cluster().id(name).map_or_default(|id| self.jobs_on(id));
        self.ledger.cluster.remove_node(name);
        jobs
    }

    /// Returns the pod's job, if it should look at the pod again.
    pub fn put_pod(&mut self, mut pod: Pod, now: Instant) -> Option<JobKey> {
        if self.pods.get(&pod.uid).is_some_and(|known| **known == pod) {
            return None;
        }
        let old = self.forget(&pod.uid);
        pod.share_with(old.as_ref().unwrap_or(&self.latest));
        let pod = Arc::new(pod);
        self.latest = pod.clone();
        self.update_reservation(&pod, old.as_deref(), now);
        // Only a kubelet that is alive says these things.
        let said =
            |pod: &Pod| (pod.finished, pod.task.as_ref().map(|task| (task.acknowledged, task.main == Main::Running)));
        if let Some(node) = pod.node.as_ref().filter(|_| old.is_some_and(|old| said(&old) != said(&pod))) {
            self.hear(node);
        }
        if pod.finished && pod.task.is_none() {
            return None;
        }
        if let Some(node) = pod.node.as_ref().filter(|_| !pod.finished) {
            self.ledger.cluster.add_pod(node, pod.clone());
        } else if pod.is_waiting_for_a_node() {
            self.pending.insert(pod.uid.clone());
            self.queue.offer(&pod, now);
        }
        if pod.is_standby() && !pod.finished {
            self.standbys.insert((pod.priority, pod.created, pod.uid.clone()));
        }
        let job = JobKey::of(&pod);
        if let Some(job) = &job {
            self.by_job.entry(job.clone()).or_default().insert(pod.name.clone(), pod.clone());
        }
        self.pods.insert(pod.uid.clone(), pod);
        job
    }

    pub fn remove_pod(&mut self, uid: &Uid) -> Option<JobKey> {
        self.ledger.release(uid);
        JobKey::of(&*self.forget(uid)?)
    }

    /// Counts an attempt in the node's safety record.
    pub fn tally(&mut self, node: &str, lost: bool, now: Timestamp) {
        self.safety.count(node, lost, now);
        self.cluster().id(node).into_iter().for_each(|id| self.refresh_trust(id, now));
    }

    pub fn suspect(&mut self, node: &str, (instant, now): (Instant, Timestamp)) -> Vec<JobKey> {
        self.suspects.insert(node.into(), instant + SUSPICION);
        let Some(id) = self.cluster().id(node) else { return Vec::new() };
        self.refresh_trust(id, now);
        self.jobs_on(id)
    }

    /// Lets reservations, suspicions and old losses run out. Returns the jobs on nodes that have been found mute.
    pub fn age(&mut self, (instant, now): (Instant, Timestamp)) -> Vec<JobKey> {
        self.ledger.expire(instant, |uid| self.pending.contains(uid));
        self.suspects.retain(|_, until| instant < *until);
        let cluster = self.cluster();
        let doubted: Vec<_> = cluster.ids().filter(|&id| cluster[id].suspect || cluster[id].safety < 1.0).collect();
        doubted.into_iter().for_each(|id| self.refresh_trust(id, now));

        let is_unanswered = |pod: &&Arc<Pod>| !pod.finished && pod.task.as_ref().is_some_and(|task| !task.acknowledged);
        let pods = self.by_job.values().flat_map(HashMap::values).filter(is_unanswered);
        // A node that is known to be in trouble says nothing about the others.
        let is_healthy = |node: &Name| self.cluster().id(node).is_some_and(|id| self.cluster()[id].is_healthy());
        let unanswered = pods.filter_map(|pod| pod.node.clone()).filter(is_healthy).collect();
        let mute = self.kubelets.review(unanswered, instant);
        mute.iter().filter_map(|node| self.cluster().id(node)).flat_map(|id| self.jobs_on(id)).collect()
    }

    fn hear(&mut self, node: &str) {
        self.kubelets.hear(node);
        if let Some(id) = self.suspects.remove(node).and_then(|_| self.cluster().id(node)) {
            self.ledger.cluster.set_trust(id, self.cluster()[id].safety, false);
        }
    }

    fn refresh_trust(&mut self, id: NodeId, now: Timestamp) {
        let name = &self.cluster()[id].name;
        let (safety, suspect) = (self.safety.safety(name, now), self.suspects.contains_key(name));
        self.ledger.cluster.set_trust(id, safety, suspect);
    }

    fn update_reservation(&mut self, pod: &Arc<Pod>, old: Option<&Pod>, now: Instant) {
        let gave_up = pod.unschedulable.is_some() && old.is_some_and(|old| old.unschedulable != pod.unschedulable);
        let stands = match self.ledger.get(&pod.uid).map(|reservation| &reservation.hold) {
            Some(Hold::Binding) => true,
            Some(Hold::Chosen { .. } | Hold::Provisional) => !gave_up,
            _ => false,
        };
        match &pod.nominated {
            _ if !pod.is_waiting_for_a_node() => drop(self.ledger.release(&pod.uid)),
            _ if stands => {}
            Some(node) => self.ledger.reserve(node.clone(), pod.clone(), Hold::Nominated, now),
            None => drop(self.ledger.release(&pod.uid)),
        }
    }

    /// Takes the pod out of everything but the reservations.
    fn forget(&mut self, uid: &Uid) -> Option<Arc<Pod>> {
        let pod = self.pods.remove(uid)?;
        self.standbys.remove(&(pod.priority, pod.created, uid.clone()));
        if self.pending.remove(uid) {
            self.queue.remove(&pod);
        }
        if let Some(node) = &pod.node {
            self.ledger.cluster.remove_pod(node, uid);
        }
        if let Some(job) = JobKey::of(&pod)
            && let Some(pods) = self.by_job.get_mut(&job)
        {
            // After a fresh list, a newer pod of the same name may already have taken its place.
            if pods.get(&pod.name).is_some_and(|listed| listed.uid == *uid) {
                pods.remove(&pod.name);
            }
            if pods.is_empty() {
                self.by_job.remove(&job);
            }
        }
        Some(pod)
    }

    fn jobs_on(&self, id: NodeId) -> Vec<JobKey> {
        self.cluster()[id].pods.iter().filter_map(|pod| JobKey::of(pod)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        api::{Role, names::Ticket},
        model::TaskPod,
        testing::{node, pod},
    };

    #[test]
    fn primary_starts_before_its_own_standby_and_every_other_of_its_priority() {
        let build_pod = |role, cold, second| {
            let task = TaskPod { role, ticket: Ticket { cold, ..Ticket::default() }, ..TaskPod::default() };
            Pod { task: Some(task.into()), created: Timestamp::from_second(second).unwrap(), ..pod("p", 1, 1) }
        };
        let get_start_second = |view: &View, pod| view.get_backdated_start_time(&pod).map(Timestamp::as_second);
        let mut view = View::default();
        assert_eq!(get_start_second(&view, build_pod(Role::Primary, false, 100)), Some(99));
        assert_eq!(get_start_second(&view, build_pod(Role::Primary, true, 100)), None);
        view.put_pod(build_pod(Role::Backup, false, 50), Instant::now());
        assert_eq!(get_start_second(&view, build_pod(Role::Primary, true, 100)), Some(49));
        assert_eq!(get_start_second(&view, Pod { priority: -1, ..build_pod(Role::Primary, true, 100) }), None);
        assert_eq!(get_start_second(&view, build_pod(Role::Backup, false, 100)), None);
    }

    #[test]
    fn a_suspect_is_cleared_as_soon_as_its_kubelet_speaks() {
        let (mut view, now) = (View::default(), (Instant::now(), Timestamp::UNIX_EPOCH));
        let running = Pod { node: Some("n".into()), ..pod("p", 1, 1) };
        view.put_node(node("n", "a", 100, 100), now.1);
        view.put_pod(running.clone(), now.0);
        view.suspect("n", now);
        assert!(view.node_state("n").unwrap().suspect);
        view.put_pod(Pod { finished: true, ..running }, now.0);
        assert!(!view.node_state("n").unwrap().suspect);
    }
}
