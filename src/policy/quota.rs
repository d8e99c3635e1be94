//! What to give up when a ResourceQuota refuses a pod.

use std::{cmp::Reverse, sync::Arc};

use evenkeel_shim::protocol::Verdict;

use crate::model::{Ending, Main, Pod, Quantity, Resource};

/// The quota resource that counts finished pods too.
const POD_OBJECT_COUNT: &str = "count/pods";

/// One exceeded resource of a refusal such as
/// `exceeded quota: q, requested: requests.cpu=2, used: requests.cpu=3, limited: requests.cpu=4`.
pub struct ExceededResource<'a> {
    /// As the quota names it.
    name: &'a str,
    resource: Resource,
    requested: i64,
    used: i64,
    limit: i64,
}

impl ExceededResource<'_> {
    /// Whether the pod would be refused even in an empty namespace.
    pub fn exceeds_whole_quota(&self) -> bool {
        self.requested > self.limit
    }
}

/// Returns the exceeded resources, or `None` if `refusal` is not that of a full quota.
pub fn parse_quota_refusal(refusal: &str) -> Option<Vec<ExceededResource<'_>>> {
    let (_, details) = refusal.split_once("exceeded quota")?;
    let parse_amounts = |title: &str| -> Option<Vec<(&str, Quantity)>> {
        let list = details.split_once(title)?.1.split(' ').next()?.trim_end_matches(',');
        let entries = list.split(',').map(|entry| entry.split_once('='));
        entries.map(|entry| entry.and_then(|(name, amount)| Some((name, amount.parse().ok()?)))).collect()
    };
    let used = parse_amounts("used: ")?;
    let limits = parse_amounts("limited: ")?;
    let mut exceeded = Vec::new();
    for (index, (name, requested)) in parse_amounts("requested: ")?.into_iter().enumerate() {
        let prefixes = ["requests.", "limits.", "count/"];
        let resource = Resource::from(prefixes.iter().find_map(|prefix| name.strip_prefix(prefix)).unwrap_or(name));
        exceeded.push(ExceededResource {
            name,
            requested: resource.amount(requested),
            used: resource.amount(used.get(index)?.1),
            limit: resource.amount(limits.get(index)?.1),
            resource,
        });
    }
    Some(exceeded)
}

/// Returns the standby that should give up its share of the quota: the youngest of the lowest priority that holds some
/// of each exceeded resource. There is none if the refused pod would not fit even with all of `standbys` gone.
pub fn select_standby_for_quota<'a>(standbys: &[&'a Pod], refusal: &str) -> Option<&'a Pod> {
    let mut candidates = standbys.to_vec();
    for ExceededResource { name, resource, requested, used, limit } in parse_quota_refusal(refusal)? {
        let held = standbys.iter().fold(0, |sum: i64, standby| sum.saturating_add(standby.requests.get(&resource)));
        // The model has no limits, so the standbys may be holding all that is used of those.
        let remaining = if name.starts_with("limits.") { 0 } else { (used - held).max(0) };
        if remaining + requested > limit {
            return None;
        }
        candidates.retain(|standby| standby.requests.get(&resource) > 0);
    }
    candidates.into_iter().min_by_key(|standby| (standby.priority, Reverse(standby.created)))
}

/// Returns those of a job's `pods` whose deletion would make room under the quota, in the order in which to delete
/// them. They are kept only for their logs, which matter most for a failure and least for an old success.
pub fn list_finished_pods_for_quota<'a>(pods: impl Iterator<Item = &'a Arc<Pod>>, refusal: &str) -> Vec<&'a Arc<Pod>> {
    let is_object_count =
        |exceeded: &ExceededResource<'_>| exceeded.name == POD_OBJECT_COUNT && !exceeded.exceeds_whole_quota();
    if !parse_quota_refusal(refusal).is_some_and(|exceeded| exceeded.iter().all(is_object_count)) {
        return Vec::new();
    }
    let has_succeeded = |pod: &Pod| {
        let state = pod.task.as_ref().map(|task| &task.main);
        matches!(state, Some(Main::Ended(Ending { verdict: Some(Verdict::Succeeded(_)), .. })))
    };
    let pods: Vec<_> = pods.collect();
    // A deletion that is under way frees quota already.
    if pods.iter().any(|pod| pod.finished && pod.deleted.is_some()) {
        return Vec::new();
    }
    let is_recorded = |pod: &&Arc<Pod>| pod.finished && pod.task.as_ref().is_some_and(|task| !task.has_finalizer);
    let mut finished: Vec<_> = pods.into_iter().filter(is_recorded).collect();
    finished.sort_by_key(|pod| (!has_succeeded(pod), pod.created));
    finished
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::pod;

    #[test]
    fn standby_gives_up_quota_only_where_that_can_help() {
        let helps = |name: &str, requested: u32| {
            let refusal =
                format!("exceeded quota: q, requested: {name}={requested}, used: {name}=4, limited: {name}=4");
            select_standby_for_quota(&[&pod("one", 1000, 1), &pod("two", 1000, 1)], &refusal).is_some()
        };
        assert!(helps("pods", 1) && helps("count/pods", 1) && helps("limits.cpu", 4) && helps("requests.cpu", 2));
        assert!(!helps("requests.cpu", 3) && !helps("requests.nvidia.com/gpu", 1) && !helps("count/jobs.batch", 1));
    }
}
