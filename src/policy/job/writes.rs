//! The writes that bring a job's pods in line with its committed status. All can be repeated, or done late, safely.

use std::sync::Arc;

use evenkeel_shim::protocol::{Mode, Orders};
use foldhash::HashMap;

use crate::{
    api::{Attempt, JobStatus, Outcome, Role, Stop, TaskStatus},
    model::{Main, Name, Pod, TaskPod},
};

#[derive(Clone, Debug, PartialEq)]
pub enum PodWrite<'a> {
    /// For an attempt of this entry of the status.
    Create(usize, &'a Attempt),
    /// Sets the orders annotation, the role label and the operator's address.
    Order(&'a Arc<Pod>, Orders, Role),
    /// For a promoted standby of this entry of the status: gives it a primary's annotations and lets it become ready.
    Promote(usize, &'a Arc<Pod>),
    /// Has the kubelet end the pod's containers gracefully, and leaves the pod for its logs.
    Expire(&'a Arc<Pod>),
    /// Deletes gracefully. The finalizer stays, since the outcome is still open.
    Delete(&'a Arc<Pod>),
    /// Removes the finalizer from a pod that stays for its logs.
    Release(&'a Arc<Pod>),
    /// Orders the shim to die, removes the finalizer and deletes the pod.
    Discard(&'a Arc<Pod>),
}

pub fn pod_writes<'a>(status: &'a JobStatus, pods: &'a HashMap<Name, Arc<Pod>>, operator: &str) -> Vec<PodWrite<'a>> {
    let mut writes = Vec::new();
    let mut live = HashMap::default();
    for (entry, task) in status.tasks.iter().enumerate() {
        for attempt in &task.live {
            live.insert(attempt.pod.as_str(), (entry, attempt));
            if attempt.uid.is_none() && !pods.contains_key(attempt.pod.as_str()) {
                writes.push(PodWrite::Create(entry, attempt));
            }
        }
    }

    let tasks: HashMap<_, _> = status.tasks.iter().map(|task| ((task.name.as_str(), task.item), task)).collect();
    for (pod, facts) in pods.values().filter_map(|pod| Some((pod, pod.task.as_deref()?))) {
        match live.get(&*pod.name) {
            Some((_, attempt)) if attempt.uid.is_none() => {}
            Some(&(entry, attempt)) if attempt.uid.as_deref() == Some(pod.uid.as_str()) => {
                writes.extend(steer(attempt, pod, facts, operator));
                if attempt.role == Role::Primary && facts.awaits_promotion {
                    writes.push(PodWrite::Promote(entry, pod));
                }
            }
            _ => writes.extend(settle(tasks.get(&(facts.task.as_str(), facts.ticket.item)).copied(), pod, facts)),
        }
    }
    writes
}

/// Returns the writes for a pod that still has the finalizer, and whose job is gone or being deleted.
///
/// The garbage collector deletes the pod, unless the job was deleted with `--cascade=orphan`. So a pod that would wait
/// for orders for ever is discarded, and a primary is disarmed before its standby goes.
pub fn list_writes_after_job_deletion(pod: &Arc<Pod>) -> Vec<PodWrite<'_>> {
    let Some(facts) = pod.task.as_deref() else { return Vec::new() };
    match facts.orders.mode {
        _ if pod.finished => vec![PodWrite::Release(pod)],
        Mode::Run(_) => {
            // The annotation can lag behind the orders that the shim has, so the sequence must outrank them all.
            let disarmed = Orders { sequence: Orders::DIE.sequence - 1, standby: None, ..facts.orders };
            vec![PodWrite::Order(pod, disarmed, facts.role), PodWrite::Release(pod)]
        }
        Mode::Die => vec![PodWrite::Release(pod)],
        Mode::Hold | Mode::Ahead(_) => vec![PodWrite::Discard(pod)],
    }
}

fn steer<'a>(attempt: &Attempt, pod: &'a Arc<Pod>, facts: &TaskPod, operator: &str) -> Vec<PodWrite<'a>> {
    let mut writes = Vec::new();
    let role = attempt.role;
    // Newer orders than ours mean that this status is stale.
    if facts.orders.sequence <= attempt.orders.sequence
        && (facts.orders.sequence, facts.role, facts.operator.as_str()) != (attempt.orders.sequence, role, operator)
    {
        writes.push(PodWrite::Order(pod, attempt.orders, role));
    }
    match attempt.stopping {
        Some(Stop::Suspended) if pod.deleted.is_none() => writes.push(PodWrite::Delete(pod)),
        Some(Stop::TimedOut | Stop::JobTimedOut) if !facts.is_expired() => writes.push(PodWrite::Expire(pod)),
        _ => {}
    }
    writes
}

/// For a pod that is not a live attempt.
fn settle<'a>(task: Option<&TaskStatus>, pod: &'a Arc<Pod>, facts: &TaskPod) -> Option<PodWrite<'a>> {
    let number = facts.ticket.number;
    if task.is_some_and(|task| number > task.attempts) {
        // A newer status than this one made it.
        return None;
    }
    let has_ended = pod.finished || matches!(facts.main, Main::Ended(_));
    let is_worth_keeping = |task: &TaskStatus| {
        task.winner == Some(number)
            || task.history.iter().any(|past| past.number == number && past.outcome == Outcome::Failed)
    };
    // History is trimmed, so a pod that was released earlier is not judged again.
    let was_kept = has_ended && !facts.has_finalizer && facts.orders.mode != Mode::Die;
    match was_kept || task.is_some_and(is_worth_keeping) {
        // Either the task was quicker than the watch, or a stale leader made a second pod of its name, which would
        // hold for ever. This ends the second without costing the first its logs.
        true if facts.orders.sequence == 0 && !has_ended => Some(PodWrite::Order(pod, Orders::DIE, facts.role)),
        true if facts.has_finalizer => Some(PodWrite::Release(pod)),
        true => {
            (facts.has_companions && !facts.is_expired() && has_ended && !pod.finished).then_some(PodWrite::Expire(pod))
        }
        false => (facts.has_finalizer || pod.deleted.is_none()).then_some(PodWrite::Discard(pod)),
    }
}
