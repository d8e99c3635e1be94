//! Real work comes first: a standby is created only where it fits now, and gives way to a pod that cannot start.

use std::{sync::Arc, time::Duration};

use foldhash::HashMap;
use jiff::Timestamp;

use super::{backoff::Backoff, placement::Placer};
use crate::{
    api::{
        Role,
        names::{StandbyTicket, Ticket},
    },
    model::{Cluster, FitCheck, Name, NodeId, Pod, TaskPod, Uid},
};

/// Between two preemptions for one pod, where the first did not get it scheduled.
const PREEMPTION_BACKOFF: Backoff = Backoff { initial: Duration::from_secs(5), max: Duration::from_secs(3600) };
/// What kube-scheduler's message contains if other pods are in the way on some node.
const POD_CONFLICT_PHRASES: [&str; 5] =
    ["Insufficient ", "Too many pods", "free ports", "anti-affinity", "topology spread"];

/// A stand-in for the standby of `primary`. It is modelled on the real pod, which shows what admission adds.
pub fn sketch(primary: &Pod, name: &str, standby: StandbyTicket) -> Pod {
    let mut rules = (*primary.rules).clone();
    // A promoted backup still carries the rule that kept it off its own primary's node, last in every term.
    if let Some(promoted) = primary.task.as_ref().and_then(|task| task.ticket.standby.as_ref()) {
        for fields in rules.node_terms.iter_mut().flatten().filter_map(|term| term.match_fields.as_mut()) {
            fields.pop_if(|rule| rule.operator == "NotIn" && rule.values.iter().flatten().eq([&promoted.primary_node]));
        }
        rules.node_terms.take_if(|terms| {
            terms.iter().all(|term| term.match_fields.iter().chain(&term.match_expressions).all(Vec::is_empty))
        });
    }
    let (task, item) = primary.task.as_ref().map_or_default(|task| (task.task.clone(), task.ticket.item));
    let ticket = Ticket { item, standby: Some(standby), ..Ticket::default() };
    Pod {
        uid: format!("{}/{name}", primary.namespace).as_str().into(),
        name: name.into(),
        node: None,
        rules: rules.into(),
        task: Some(Box::new(TaskPod { task, role: Role::Backup, ticket, ..TaskPod::default() })),
        ..primary.clone()
    }
}

/// Where the standby should go, if a healthy node has room. `target` is where the rebalancer wants it.
pub fn find_room(cluster: &Cluster, placer: &Placer, standby: &Pod, target: Option<NodeId>) -> Option<NodeId> {
    let fit = FitCheck::new(cluster, standby);
    let has_room = |id: NodeId| cluster[id].is_healthy() && fit.may_fit(id);
    placer
        .choose(cluster, standby, target.into_iter(), has_room)
        .or_else(|| placer.choose(cluster, standby, cluster.ids(), has_room))
}

/// Chooses standbys to remove for unschedulable pods, and remembers where that did not help.
#[derive(Debug, Default)]
pub struct StandbyPreemptor {
    /// By pending pod.
    attempts: HashMap<Uid, PreemptionAttempts>,
}

#[derive(Debug)]
struct PreemptionAttempts {
    /// The node of each earlier preemption.
    nodes: Vec<Name>,
    retry_at: Timestamp,
}

impl StandbyPreemptor {
    pub fn retain_pending(&mut self, is_pending: impl Fn(&Uid) -> bool) {
        self.attempts.retain(|uid, _| is_pending(uid));
    }

    /// Returns the standbys to remove so that the `unschedulable` pods can start, in that order: the fewest for each.
    pub fn select_victims(
        &mut self,
        mut cluster: Cluster,
        unschedulable: Vec<Arc<Pod>>,
        now: Timestamp,
    ) -> Vec<Arc<Pod>> {
        // Capacity that is being freed needs no victim.
        cluster.remove_pods(|pod| pod.deleted.is_some());
        let mut all_victims = Vec::new();
        for pod in unschedulable.into_iter().filter(|pod| !pod.is_standby() && pod.nominated.is_none()) {
            let blocked_nodes = match self.find_capacity(&cluster, &pod, now) {
                Capacity::Free(id) => {
                    cluster.add_pod(&cluster[id].name.clone(), pod);
                    continue;
                }
                Capacity::Blocked(nodes) => nodes,
            };
            let Some((id, victims)) = find_fewest_victims(&mut cluster, &pod, blocked_nodes) else { continue };
            let node = cluster[id].name.clone();
            all_victims.extend(victims.iter().filter_map(|uid| cluster.remove_pod(&node, uid)));
            let attempts = PreemptionAttempts { nodes: Vec::new(), retry_at: now };
            let attempts = self.attempts.entry(pod.uid.clone()).or_insert(attempts);
            attempts.nodes.push(node.clone());
            attempts.retry_at = now + PREEMPTION_BACKOFF.get_delay(attempts.nodes.len() as u32);
            cluster.add_pod(&node, pod);
        }
        all_victims
    }

    fn find_capacity(&self, cluster: &Cluster, pod: &Pod, now: Timestamp) -> Capacity {
        let fit = FitCheck::new(cluster, pod);
        if let Some(id) = cluster.ids().find(|&id| fit.on(id).is_ok()) {
            return Capacity::Free(id);
        }
        let attempts = self.attempts.get(&pod.uid);
        // For a constraint that only kube-scheduler checks, its message and earlier preemptions are all the evidence.
        let message = pod.unschedulable.as_deref().unwrap_or_default();
        let is_blocked_by_pods =
            !fit.has_doubts() || POD_CONFLICT_PHRASES.iter().any(|phrase| message.contains(phrase));
        if !is_blocked_by_pods || attempts.is_some_and(|attempts| now < attempts.retry_at) {
            return Capacity::Blocked(Vec::new());
        }
        let tried_nodes = attempts.filter(|_| fit.has_doubts()).map_or(&[][..], |attempts| &attempts.nodes);
        // Where the pod may already fit, something else stops it, and removing a standby would not help.
        let is_candidate = |&id: &NodeId| {
            cluster[id].pods.iter().any(|other| is_preemptible(other, pod))
                && !fit.may_fit(id)
                && !tried_nodes.contains(&cluster[id].name)
        };
        Capacity::Blocked(cluster.ids().filter(is_candidate).collect())
    }
}

enum Capacity {
    Free(NodeId),
    /// With the nodes on which removing standbys may help.
    Blocked(Vec<NodeId>),
}

fn is_preemptible(other: &Pod, preemptor: &Pod) -> bool {
    other.is_standby() && other.node.is_some() && other.priority <= preemptor.priority
}

fn find_fewest_victims(cluster: &mut Cluster, pod: &Pod, blocked: Vec<NodeId>) -> Option<(NodeId, Vec<Uid>)> {
    let mut cheapest: Option<(NodeId, Vec<Uid>)> = None;
    for id in blocked {
        let node = cluster[id].name.clone();
        let standbys: Vec<_> = cluster[id].pods.iter().filter(|other| is_preemptible(other, pod)).cloned().collect();
        standbys.iter().for_each(|standby| drop(cluster.remove_pod(&node, &standby.uid)));
        let helps = FitCheck::new(cluster, pod).may_fit(id);
        // Put each back, and take out again those that are in the way.
        let mut victims = Vec::new();
        for standby in standbys {
            cluster.add_pod(&node, standby.clone());
            if helps && !FitCheck::new(cluster, pod).may_fit(id) {
                victims.extend(cluster.remove_pod(&node, &standby.uid));
            }
        }
        if helps && cheapest.as_ref().is_none_or(|(_, fewest)| victims.len() < fewest.len()) {
            cheapest = Some((id, victims.iter().map(|victim| victim.uid.clone()).collect()));
        }
        victims.into_iter().for_each(|victim| cluster.add_pod(&node, victim));
        if cheapest.as_ref().is_some_and(|(_, victims)| victims.len() == 1) {
            break;
        }
    }
    cheapest
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        model::rules::Rules,
        testing::{node, pod},
    };

    fn build_cluster(standby_sizes: &[i64]) -> Cluster {
        let mut cluster = Cluster::default();
        cluster.put_node(node("n", "a", 100, 100));
        cluster.add_pod(&"n".into(), Arc::new(pod("work", 40, 1)));
        for size in standby_sizes {
            let standby = sketch(&pod("primary", *size, 1), &format!("s{size}"), StandbyTicket::default());
            cluster.add_pod(&"n".into(), Arc::new(Pod { node: Some("n".into()), ..standby }));
        }
        cluster
    }

    fn yielded(standby_sizes: &[i64], pending: Pod) -> Vec<String> {
        let victims = StandbyPreemptor::default().select_victims(
            build_cluster(standby_sizes),
            vec![pending.into()],
            Timestamp::UNIX_EPOCH,
        );
        victims.iter().map(|pod| pod.name.to_string()).collect()
    }

    #[test]
    fn only_the_standbys_in_the_way_yield() {
        assert_eq!(yielded(&[10, 45], pod("stuck", 30, 1)), ["s45"]);
        assert_eq!(yielded(&[10, 45], pod("stuck", 55, 1)), ["s10", "s45"]);
    }

    #[test]
    fn none_yields_in_vain_or_to_a_lower_priority() {
        assert!(yielded(&[10, 45], pod("stuck", 5, 1)).is_empty());
        assert!(yielded(&[10, 45], pod("stuck", 70, 1)).is_empty());
        assert!(yielded(&[10, 45], Pod { priority: -1, ..pod("stuck", 30, 1) }).is_empty());
    }

    #[test]
    fn preemption_that_does_not_help_is_repeated_with_backoff_or_not_at_all() {
        let list_preemption_seconds = |pending: Pod| {
            let (mut preemptor, start) = (StandbyPreemptor::default(), Timestamp::UNIX_EPOCH);
            let preempts_at = |second: &u64| {
                let now = start + Duration::from_secs(*second);
                !preemptor.select_victims(build_cluster(&[45]), vec![pending.clone().into()], now).is_empty()
            };
            (0..60).filter(preempts_at).collect::<Vec<_>>()
        };
        let with_claim = |message: &str| {
            let rules = Arc::new(Rules { unjudged: Some("persistentVolumeClaim".into()), ..Rules::default() });
            Pod { rules, unschedulable: Some(message.into()), ..pod("pending", 30, 1) }
        };
        assert_eq!(list_preemption_seconds(pod("pending", 30, 1)), [0, 5, 15, 35]);
        assert_eq!(list_preemption_seconds(with_claim("0/1 nodes are available: 1 Insufficient cpu.")), [0]);
        assert!(list_preemption_seconds(with_claim(r#"persistentvolumeclaim "data" not found"#)).is_empty());
    }
}
