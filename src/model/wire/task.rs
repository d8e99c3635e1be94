//! Reads what the kubelet says about a task pod, and tells the task's own faults from losses.

use evenkeel_shim::protocol::Verdict;
use k8s_openapi::api::core::v1::ContainerStateTerminated;

use super::{
    condition,
    pod::{Container, ContainerStatus, Hook, PodObject},
};
use crate::{
    api::{limits::clip, names::*},
    model::{Ending, Main, Owner, OwnerKind, ProbeStop, Resource, TaskPod},
};

const KILLED: i32 = 137;

/// A pod counts if a job owns it, or if it still has our finalizer, as after `kubectl delete --cascade=orphan`.
pub(super) fn read(object: &PodObject, owner: Option<&Owner>) -> Option<TaskPod> {
    let PodObject { metadata, spec, status } = object;
    let has_finalizer = metadata.finalizers.iter().flatten().any(|finalizer| finalizer == FINALIZER);
    if !has_finalizer && owner.is_none_or(|owner| owner.kind != OwnerKind::FaultTolerantJob) {
        return None;
    }
    let label = |key| metadata.labels.as_ref().and_then(|labels| labels.get(key)).map_or("", String::as_str);
    let annotation = |key| metadata.annotations.as_ref().and_then(|all| all.get(key)).map_or("", String::as_str);
    let container = spec.containers.iter().find(|container| container.name == MAIN_CONTAINER);
    let reported = status.container_statuses.iter().find(|container| container.name == MAIN_CONTAINER);
    let disrupted = condition(&status.conditions, "DisruptionTarget").is_some_and(|target| target.status == "True");
    let main = match reported.and_then(seen_to_end) {
        Some(ended) => Main::Ended(Ending { verdict: verdict(ended), at: ended.finished_at.as_ref().map(|at| at.0) }),
        None if reported.is_some_and(|container| container.state.running.is_some()) => Main::Running,
        None => Main::Waiting(status.init_container_statuses.iter().chain(reported).find_map(obstacle)),
    };
    let left_alone = !disrupted && metadata.deletion_timestamp.is_none();
    let memory_limited = spec.resources.limits.has(&Resource::Memory)
        || container.is_some_and(|main| main.resources.limits.has(&Resource::Memory));
    let pre_stop_hook = container.and_then(|main| main.lifecycle.pre_stop.as_ref());
    // The kubelet runs no hook without a grace period.
    let is_stop_marked = pre_stop_hook.is_some_and(is_shim) && spec.termination_grace_period_seconds != Some(0);
    Some(TaskPod {
        task: label(TASK_LABEL).into(),
        role: label(ROLE_LABEL).parse().unwrap_or_default(),
        ticket: serde_json::from_str(annotation(TICKET_ANNOTATION)).unwrap_or_default(),
        orders: serde_json::from_str(annotation(ORDERS_ANNOTATION)).unwrap_or_default(),
        operator: annotation(OPERATOR_ANNOTATION).into(),
        own_fault: storage_overrun(object)
            .or_else(|| reported.and_then(seen_to_end).and_then(|ended| crash(ended, left_alone && memory_limited)))
            .or_else(|| failed_init(object).filter(|_| left_alone)),
        has_unwrapped_hook: pre_stop_hook.is_some_and(|hook| !is_shim(hook) && hook.sleep.is_none()),
        probe_stop: container.is_some_and(has_probe).then_some(if is_stop_marked {
            ProbeStop::Marked
        } else {
            ProbeStop::Unmarked
        }),
        is_status_final: matches!(main, Main::Ended(_)) && is_status_final(object),
        awaits_promotion: spec.readiness_gates.iter().any(|gate| gate.condition_type == PROMOTED_CONDITION)
            && condition(&status.conditions, PROMOTED_CONDITION).is_none_or(|promoted| promoted.status != "True"),
        scheduling_error: condition(&status.conditions, "PodScheduled")
            .filter(|scheduled| scheduled.status == "False" && scheduled.reason != "Unschedulable")
            .map(|scheduled| clip(&scheduled.message)),
        ip: status.pod_ip.parse().ok(),
        has_companions: spec.containers.len() > 1,
        active_deadline_seconds: spec.active_deadline_seconds,
        acknowledged: reported.is_some(),
        has_finalizer,
        disrupted,
        main,
    })
}

/// The kubelet invents a terminated state for a container that it has lost track of.
fn seen_to_end(container: &ContainerStatus) -> Option<&ContainerStateTerminated> {
    container.state.terminated.as_ref().filter(|ended| ended.reason.as_deref() != Some("ContainerStatusUnknown"))
}

fn is_shim(hook: &Hook) -> bool {
    hook.exec.as_ref().and_then(|exec| exec.command.as_ref()?.first()).is_some_and(|program| program == SHIM_PATH)
}

fn has_probe(container: &Container) -> bool {
    container.lifecycle.post_start.is_some()
        || container.rest.contains_key("livenessProbe")
        || container.rest.contains_key("startupProbe")
}

/// For a pod whose task container has ended. When the kubelet stops a whole pod, it reports all of its containers as
/// ended at once, and adds `DisruptionTarget` only with the terminal phase.
fn is_status_final(PodObject { status, .. }: &PodObject) -> bool {
    matches!(status.phase.as_str(), "Succeeded" | "Failed")
        || status.container_statuses.iter().any(|container| container.state.running.is_some())
}

fn verdict(ended: &ContainerStateTerminated) -> Option<Verdict> {
    let message = ended.message.as_deref()?;
    match serde_json::from_str(message) {
        Ok(verdict) => Some(verdict),
        Err(error) if error.is_eof() && message.starts_with(r#"{"succeeded""#) => Some(Verdict::Failed(format!(
            "the command succeeded, but no report reached the operator and the kubelet truncated its outputs to {} \
             bytes: allow TCP 8081 to Evenkeel, or use smaller outputs or fewer containers",
            message.len()
        ))),
        Err(error) if error.is_eof() => {
            message.strip_prefix(r#"{"failed":""#).map(|cause| Verdict::Failed(cause.into()))
        }
        Err(_) => None,
    }
}

fn obstacle(container: &ContainerStatus) -> Option<String> {
    let waiting = container.state.waiting.as_ref()?;
    let reason = waiting.reason.as_deref().filter(|&r| r != "PodInitializing" && r != "ContainerCreating")?;
    Some(clip(&format!("{reason}: {}", waiting.message.as_deref().unwrap_or(&container.name))))
}

/// An end that left the shim no chance to speak, and is the task's fault. The runtime often misses that a kill was
/// for memory, so under a memory limit any unexplained kill counts as one.
fn crash(ended: &ContainerStateTerminated, kill_means_memory: bool) -> Option<String> {
    match ended.reason.as_deref().filter(|_| verdict(ended).is_none())? {
        "StartError" | "ContainerCannotRun" => {
            Some(clip(&format!("cannot start: {}", ended.message.as_deref().unwrap_or_default())))
        }
        reason if reason == "OOMKilled" || (kill_means_memory && ended.exit_code == KILLED) => {
            Some("out of memory".into())
        }
        _ => None,
    }
}

/// The kubelet gives the same reason for this as for pressure on the node, so only the message tells them apart.
fn storage_overrun(PodObject { status, .. }: &PodObject) -> Option<String> {
    let own_limit = ["exceeds the total limit", "exceeded its local ephemeral storage limit", "exceeds the limit"];
    (status.reason == "Evicted" && own_limit.iter().any(|text| status.message.contains(text)))
        .then(|| clip(&status.message))
}

fn failed_init(PodObject { spec, status, .. }: &PodObject) -> Option<String> {
    status.init_container_statuses.iter().find_map(|container| {
        let is_sidecar = spec.init_containers.iter().any(|init| init.name == container.name && init.is_sidecar());
        // "Unknown" is the runtime's word for a container that a reboot took.
        let ended = seen_to_end(container).filter(|ended| ended.reason.as_deref() != Some("Unknown"))?;
        let detail = ended.message.as_ref().map_or_default(|message| format!(": {message}"));
        (!is_sidecar && ended.exit_code != 0).then(|| {
            clip(&format!("init container {} ended with exit code {}{detail}", container.name, ended.exit_code))
        })
    })
}

#[cfg(test)]
mod tests {
    use std::assert_matches;

    use evenkeel_shim::protocol::Verdict;

    use crate::{model::*, testing::pod_from_yaml};

    fn read(limits: &str, status: &str) -> TaskPod {
        let yaml = format!(
            "metadata: {{name: p, finalizers: [evenkeel.dev/outcome]}}\n\
             spec: {{containers: [{{name: main, resources: {{limits: {{{limits}}}}}}}]}}\n\
             status: {{{status}}}"
        );
        *pod_from_yaml(&yaml).task.unwrap()
    }

    fn terminated(state: &str) -> String {
        format!("containerStatuses: [{{name: main, state: {{terminated: {{{state}}}}}}}]")
    }

    #[test]
    fn a_container_that_the_kubelet_lost_track_of_is_not_known_to_have_ended() {
        let pod = read("", &format!("phase: Failed, {}", terminated("exitCode: 137, reason: ContainerStatusUnknown")));
        assert_eq!((pod.main, pod.own_fault), (Main::Waiting(None), None));
    }

    #[test]
    fn a_kill_is_the_tasks_fault_only_for_memory() {
        let killed = terminated("exitCode: 137, reason: Error");
        assert_eq!(read("", &killed).own_fault, None);
        assert_eq!(read("memory: 1Gi", &killed).own_fault.unwrap(), "out of memory");
        assert_eq!(read("", &terminated("exitCode: 137, reason: OOMKilled")).own_fault.unwrap(), "out of memory");
        let evicted = format!("conditions: [{{type: DisruptionTarget, status: 'True'}}], {killed}");
        assert_eq!(read("memory: 1Gi", &evicted).own_fault, None);
    }

    #[test]
    fn truncated_result_is_a_failure_that_names_the_cause() {
        let get_verdict =
            |message: &str| match read("", &terminated(&format!("exitCode: 0, message: '{message}'"))).main {
                Main::Ended(ending) => ending.verdict,
                state => panic!("{state:?}"),
            };
        let truncated = get_verdict(r#"{"succeeded":{"rows":"4"#);
        assert_matches!(truncated, Some(Verdict::Failed(cause)) if cause.contains("truncated its outputs to 23 bytes"));
        assert_eq!(get_verdict(r#"{"failed":"exit co"#), Some(Verdict::Failed("exit co".into())));
        assert_eq!(get_verdict(""), None);
    }

    #[test]
    fn an_eviction_is_the_tasks_fault_only_for_its_own_storage_limit() {
        let evicted = |message| read("", &format!("reason: Evicted, message: '{message}'")).own_fault;
        assert!(evicted("Pod ephemeral local storage usage exceeds the total limit of containers 1Mi.").is_some());
        assert_eq!(evicted("The node was low on resource: ephemeral-storage."), None);
    }
}
