//! Evenkeel's pods that are waiting to be tried, in the order in which they should be.

use std::{cmp::Reverse, collections::BTreeMap, sync::Arc, time::Instant};

use jiff::Timestamp;

use crate::model::{Name, Pod, Uid};

type Turn = (Reverse<i32>, Timestamp, Name, Uid);

fn turn(pod: &Pod) -> Turn {
    (Reverse(pod.priority), pod.created, pod.name.clone(), pod.uid.clone())
}

#[derive(Debug, Default)]
pub struct Queue {
    /// Not looked at by direct binding since they last changed, and when that was.
    fresh: BTreeMap<Turn, (Arc<Pod>, Instant)>,
    /// Left to kube-scheduler.
    passed: BTreeMap<Turn, Arc<Pod>>,
}

impl Queue {
    /// A pod that kube-scheduler could not place is not queued, unless it is preempting: it may wait for days, and
    /// must not hold up the others.
    pub fn offer(&mut self, pod: &Arc<Pod>, now: Instant) {
        if pod.ours && !pod.gated && (pod.unschedulable.is_none() || pod.nominated.is_some()) {
            self.fresh.insert(turn(pod), (pod.clone(), now));
        }
    }

    pub fn remove(&mut self, pod: &Pod) {
        self.fresh.remove(&turn(pod));
        self.passed.remove(&turn(pod));
    }

    pub fn fresh_count(&self) -> usize {
        self.fresh.len()
    }

    /// The next pod, if it came by `cutoff` and no pod of higher priority is still undecided.
    pub fn pop(&mut self, cutoff: Instant, is_decided: impl Fn(&Pod) -> bool) -> Option<Arc<Pod>> {
        while self.passed.first_key_value().is_some_and(|(_, pod)| is_decided(pod)) {
            self.passed.pop_first();
        }
        let next = self.fresh.first_entry()?;
        let (pod, since) = next.get();
        let must_yield = self.passed.first_key_value().is_some_and(|(_, waiting)| waiting.priority > pod.priority);
        (*since <= cutoff && !must_yield).then(|| next.remove().0)
    }

    pub fn pass(&mut self, pod: Arc<Pod>) {
        self.passed.insert(turn(&pod), pod);
    }
}
