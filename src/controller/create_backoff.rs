//! Backoff for pod creation. The instances of a task are refused for the same cause, so they share one backoff.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::{
    api::Role,
    policy::{backoff::Backoff, job::Refusal},
};

const CREATE_BACKOFF: Backoff = Backoff { initial: Duration::from_millis(500), max: Duration::from_secs(30) };

/// The pods of one task of the spec, in one role.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PodGroup {
    pub task: String,
    pub role: Role,
}

struct GroupFailure {
    count: u32,
    /// Selects the next pod to try. Unlike `count`, it is never reset.
    try_count: usize,
    retry_at: Instant,
    /// Unset if the API server gave no answer, or asked for fewer requests.
    refusal: Option<Refusal>,
}

/// The groups of one job whose latest creation failed.
#[derive(Default)]
pub struct CreateBackoff {
    failures: HashMap<PodGroup, GroupFailure>,
    active_pod_count: usize,
}

impl CreateBackoff {
    /// Whether to create the pod at `index` among the `missing_count` missing pods of `group` now.
    ///
    /// After a failure only one pod is tried per delay. It is another each time, as a policy may refuse only some.
    pub fn is_due(&self, group: &PodGroup, index: usize, missing_count: usize, now: Instant) -> bool {
        let failure = self.failures.get(group);
        failure.is_none_or(|failure| now >= failure.retry_at && index == failure.try_count % missing_count)
    }

    pub fn record_success(&mut self, group: &PodGroup) {
        self.failures.remove(group);
    }

    pub fn record_failure(&mut self, group: PodGroup, refusal: Option<Refusal>, now: Instant) {
        let previous = self.failures.get(&group);
        let count = previous.map_or(1, |failure| failure.count.saturating_add(1));
        let try_count = previous.map_or(1, |failure| failure.try_count + 1);
        self.failures
            .insert(group, GroupFailure { count, try_count, retry_at: now + CREATE_BACKOFF.get_delay(count), refusal });
    }

    /// Takes the number of the job's unfinished pods. A decrease has freed quota, so every backoff starts anew.
    pub fn observe_active_pods(&mut self, count: usize, now: Instant) {
        if count < std::mem::replace(&mut self.active_pod_count, count) {
            for failure in self.failures.values_mut() {
                failure.count = 1;
                failure.retry_at = failure.retry_at.min(now + CREATE_BACKOFF.initial);
            }
        }
    }

    pub fn retain_groups(&mut self, has_missing_pods: impl Fn(&PodGroup) -> bool) {
        self.failures.retain(|group, _| has_missing_pods(group));
    }

    pub fn get_refusal(&self, group: &PodGroup) -> Option<&Refusal> {
        self.failures.get(group)?.refusal.as_ref()
    }

    pub fn get_next_retry(&self) -> Option<Instant> {
        self.failures.values().map(|failure| failure.retry_at).min()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refused_group_tries_one_pod_per_doubling_delay_until_one_is_created() {
        let group = PodGroup { task: "a".into(), role: Role::Primary };
        let mut backoff = CreateBackoff::default();
        let start = Instant::now();
        backoff.record_failure(group.clone(), None, start);
        let mut tries = Vec::new();
        for second in 1..100 {
            let now = start + Duration::from_secs(second);
            let due: Vec<_> = (0..200).filter(|&index| backoff.is_due(&group, index, 200, now)).collect();
            for index in due {
                tries.push((second, index));
                backoff.record_failure(group.clone(), None, now);
            }
        }
        assert_eq!(tries, [(1, 1), (2, 2), (4, 3), (8, 4), (16, 5), (32, 6), (62, 7), (92, 8)]);
        backoff.record_success(&group);
        assert!((0..200).all(|index| backoff.is_due(&group, index, 200, start)));
    }
}
