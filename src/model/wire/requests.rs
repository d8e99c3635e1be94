//! A pod's effective requests, counted as kube-scheduler counts them.

use super::{
    condition,
    pod::{Container, PodObject, Status},
};
use crate::model::Resources;

/// What a container that requests no CPU or no memory weighs in scores.
const DEFAULT_CPU: i64 = 100;
const DEFAULT_MEMORY: i64 = 200 << 20;

/// The room that the pod takes, and the load that it counts as.
pub(super) fn effective(pod: &PodObject) -> (Resources, Resources) {
    let mut defaults = Resources::default();
    (defaults.cpu, defaults.memory) = (DEFAULT_CPU, DEFAULT_MEMORY);
    (total(pod, &Resources::default()), total(pod, &defaults))
}

fn total(PodObject { spec, status, .. }: &PodObject, defaults: &Resources) -> Resources {
    // An init container runs alone but for the sidecars that started before it.
    let (mut running, mut peak) = (Resources::default(), Resources::default());
    for container in &spec.init_containers {
        let mut at_its_start = of_container(container, status, defaults);
        at_its_start += &running;
        peak.raise_to(&at_its_start);
        if container.is_sidecar() {
            running = at_its_start;
        }
    }
    for container in &spec.containers {
        running += &of_container(container, status, defaults);
    }
    running.raise_to(&peak);

    let mut total = spec.resources.requests.over(running);
    total += &spec.overhead.over(Resources::default());
    total.pods = 1;
    total
}

fn of_container(container: &Container, status: &Status, defaults: &Resources) -> Resources {
    // The API server copies limits into missing requests. A template or a user's file has not been through that.
    let wanted = container.resources.requests.over(container.resources.limits.over(defaults.clone()));
    let mut statuses = status.container_statuses.iter().chain(&status.init_container_statuses);
    let Some((actual, allocated)) = statuses
        .find(|reported| reported.name == container.name)
        .and_then(|reported| Some((reported.resources.as_ref()?, &reported.allocated_resources)))
    else {
        return wanted;
    };
    // During a resize the largest figure counts, unless the node has said that it can never grant the new one.
    let mut held = actual.requests.over(wanted.clone());
    held.raise_to(&allocated.over(Resources::default()));
    if condition(&status.conditions, "PodResizePending").is_none_or(|pending| pending.reason != "Infeasible") {
        held.raise_to(&wanted);
    }
    held
}

#[cfg(test)]
mod tests {
    use crate::testing::pod_from_yaml;

    fn cpu(yaml: &str) -> (i64, i64) {
        let pod = pod_from_yaml(&format!("metadata: {{name: p}}\n{yaml}"));
        (pod.requests.cpu, pod.load.cpu)
    }

    #[test]
    fn a_missing_request_is_load_but_takes_no_room_and_a_zero_is_neither() {
        assert_eq!(cpu("spec: {containers: [{name: a}, {name: b, resources: {requests: {cpu: 0}}}]}"), (0, 100));
        assert_eq!(cpu("spec: {containers: [{name: a, resources: {limits: {cpu: 0.5}}}]}"), (500, 500));
    }

    #[test]
    fn an_init_container_counts_with_the_sidecars_before_it() {
        let with_init = |init: u32| {
            cpu(&format!(
                "spec:
                  initContainers:
                    - {{name: early, restartPolicy: Always, resources: {{requests: {{cpu: 1}}}}}}
                    - {{name: init, resources: {{requests: {{cpu: {init}}}}}}}
                    - {{name: late, restartPolicy: Always, resources: {{requests: {{cpu: 2}}}}}}
                  containers: [{{name: main, resources: {{requests: {{cpu: 4}}}}}}]"
            ))
        };
        assert_eq!(with_init(5).0, 7000);
        assert_eq!(with_init(8).0, 9000);
    }

    #[test]
    fn a_pod_level_request_replaces_the_containers_and_overhead_is_added() {
        let yaml = "spec: {resources: {requests: {cpu: 2}}, overhead: {cpu: 250m}, containers: [{name: a}]}";
        assert_eq!(cpu(yaml), (2250, 2250));
    }

    #[test]
    fn a_resize_counts_the_largest_figure_unless_it_is_infeasible() {
        let resizing = |wanted: u32, reason: &str| {
            cpu(&format!(
                "spec: {{containers: [{{name: a, resources: {{requests: {{cpu: {wanted}}}}}}}]}}\n\
                 status:
                   conditions: [{{type: PodResizePending, reason: {reason}}}]
                   containerStatuses: [{{name: a, resources: {{requests: {{cpu: 2}}}}, allocatedResources: {{cpu: 3}}}}]"
            ))
        };
        assert_eq!(resizing(1, "Deferred").0, 3000);
        assert_eq!(resizing(9, "Deferred").0, 9000);
        assert_eq!(resizing(9, "Infeasible").0, 3000);
    }
}
