//! The pod of one attempt: the user's template, with the shim put in front of the command.

use evenkeel_shim::{protocol::Orders, settings::*};
use foldhash::HashSet;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use serde_json::{Value, json};

use super::{
    Invalid, Pipeline, TaskPlan, active_share,
    hooks::wrap_pre_stop_hook,
    inputs, roles,
    template::{list, merge, merged, prepend},
};
use crate::api::{Attempt, FaultTolerantJob, JobStatus, Role, names::*};
use crate::model::{Pod, wire::PodObject};

const WORK_FOLDER: &str = "/.evenkeel/work";
const CONTROL_FOLDER: &str = "/.evenkeel/control";
const TERMINATION_LOG: &str = "/dev/termination-log";
/// Where a standby grants permits, over UDP. Fixed, so that a network policy can name it.
pub const DOOR_PORT: u16 = 7947;
/// The kubelet divides this many bytes among the termination messages of a pod's containers.
const POD_TERMINATION_MESSAGE_BYTES: usize = 12 * 1024;
/// How many containers admission and `kubectl debug` are assumed to add to a pod.
const INJECTED_CONTAINER_COUNT: usize = 3;

/// This build's, as Kubernetes names it.
pub const ARCHITECTURE: &str = match std::env::consts::ARCH.as_bytes() {
    b"x86_64" => "amd64",
    b"aarch64" => "arm64",
    b"powerpc64" => "ppc64le",
    _ => std::env::consts::ARCH,
};

/// How task pods get their shim, and where it reports.
#[derive(Clone, Debug, Default)]
pub struct ShimConfig {
    pub image: String,
    pub pull_policy: String,
    /// The one that the image is known to run on, as Kubernetes names it.
    pub architecture: Option<&'static str>,
    /// An address and port, or empty if shims cannot reach this operator.
    pub operator: String,
    /// Whether standbys may wait for an autoscaler to add a node.
    pub standby_scale_up: bool,
}

/// What differs between the pods of one task.
struct Particulars<'a> {
    name: &'a str,
    ticket: Ticket,
    inputs: Vec<(&'a str, String)>,
}

/// The pod for a live attempt of the status's `entry`.
pub fn manifest(
    job: &FaultTolerantJob,
    pipeline: &Pipeline,
    status: &JobStatus,
    (entry, attempt): (usize, &Attempt),
    shim: &ShimConfig,
) -> Value {
    let (plan, task) = (pipeline.task_of(entry), &status.tasks[entry]);
    let standby = (attempt.role == Role::Backup).then(|| StandbyTicket {
        primary_node: task.attempt(Role::Primary).and_then(|primary| primary.node.clone()).unwrap_or_default(),
        active_share: active_share(plan, task),
    });
    let ticket = Ticket { number: attempt.number, item: task.item, standby, ..ticket(job, plan) };
    // The attempt exists because its inputs resolved, and winners never change.
    let inputs = inputs::resolve(plan, &pipeline.tasks, &status.tasks).unwrap_or_default();
    build(job, plan, Particulars { name: &attempt.pod, ticket, inputs }, shim)
}

/// One pod for each task whose fields differ from those before it, for the API server to check in a dry run.
pub fn sample_manifests<'a>(
    job: &FaultTolerantJob,
    pipeline: &'a Pipeline,
    shim: &ShimConfig,
) -> Vec<(&'a str, Value)> {
    let mut seen = HashSet::default();
    let is_new = |plan: &&TaskPlan| {
        let task = &plan.spec;
        let variables: Vec<_> = task.inputs.iter().map(|input| &input.name).collect();
        seen.insert(json!([task.pod_template, task.image, task.env, task.resources, variables]).to_string())
    };
    pipeline.tasks.iter().filter(is_new).map(|plan| (plan.spec.name.as_str(), sample(job, plan, shim))).collect()
}

/// A task's primary as the scheduler would see it, but for what admission adds.
pub fn model_pod(job: &FaultTolerantJob, plan: &TaskPlan) -> Result<Pod, Invalid> {
    let pod = serde_path_to_error::deserialize::<_, PodObject>(sample(job, plan, &ShimConfig::default()));
    pod.map(Pod::from).map_err(|error| Invalid::Task {
        task: plan.spec.name.clone(),
        problem: format!("has an invalid pod: {error}"),
    })
}

fn sample(job: &FaultTolerantJob, plan: &TaskPlan, shim: &ShimConfig) -> Value {
    let inputs = plan.spec.inputs.iter().map(|input| (input.name.as_str(), String::new())).collect();
    build(
        job,
        plan,
        Particulars { name: &pod_name(job, &plan.spec.name, None, 0), ticket: ticket(job, plan), inputs },
        shim,
    )
}

fn ticket(job: &FaultTolerantJob, plan: &TaskPlan) -> Ticket {
    let work = plan.expected_duration().map(|duration| duration.as_secs_f64());
    Ticket {
        placement: job.spec.placement,
        work,
        data: plan.spec.data_megabytes,
        cold: plan.traits.cold.is_some(),
        ..Ticket::default()
    }
}

/// At most 63 characters, so that it is also the pod's host name. The hash keeps apart the pods of jobs and tasks
/// whose names were cut alike, and of a job that was deleted and applied again. With 48 bits, two tasks of the largest
/// job share one about once in 100 million jobs.
pub fn pod_name(job: &FaultTolerantJob, task: &str, item: Option<u32>, number: u32) -> String {
    let tail = format!("{}-{number}-{}", format_item_suffix(item), hash_task(job, task));
    let stem = format!("{}-{task}", job.name_any());
    format!("{}{tail}", stem[..stem.floor_char_boundary(63 - tail.len())].trim_end_matches(['-', '.']))
}

fn hash_task(job: &FaultTolerantJob, task: &str) -> String {
    const FNV_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
    const FNV_PRIME: u64 = 0x0100_0000_01b3;
    let identity = job.metadata.uid.iter().flat_map(|uid| uid.bytes()).chain(task.bytes());
    let hash = identity.fold(FNV_BASIS, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME));
    format!("{:012x}", hash % (1 << 48))
}

fn format_item_suffix(item: Option<u32>) -> String {
    item.map_or_default(|item| format!("-{item}"))
}

fn build(job: &FaultTolerantJob, plan: &TaskPlan, particulars: Particulars<'_>, shim: &ShimConfig) -> Value {
    let Particulars { name, ticket, inputs } = particulars;
    let role = if ticket.standby.is_some() { Role::Backup } else { Role::Primary };
    let mut pod = merged(&job.spec, &plan.spec);
    let installer = installer(&pod["spec"], shim);
    let command = [SHIM_PATH, "run"].into_iter().chain(plan.spec.command.iter().map(String::as_str));
    let main = json!({
        "name": MAIN_CONTAINER,
        "command": command.collect::<Vec<_>>(),
        "args": plan.spec.args,
        "terminationMessagePath": TERMINATION_LOG,
        "terminationMessagePolicy": "File",
        "volumeMounts": [
            {"name": "evenkeel-work", "mountPath": WORK_FOLDER},
            {"name": "evenkeel-control", "mountPath": CONTROL_FOLDER, "readOnly": true},
        ],
    });
    // This makes a foreground deletion of the job wait for the pod.
    let owner = job.controller_owner_ref(&()).map(|owner| OwnerReference { block_owner_deletion: Some(true), ..owner });
    let additions = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": job.metadata.namespace,
            "labels": {JOB_LABEL: job.name_any(), TASK_LABEL: plan.spec.name, ROLE_LABEL: role},
            "annotations": {
                TICKET_ANNOTATION: json!(ticket).to_string(),
                ORDERS_ANNOTATION: json!(Orders::default()).to_string(),
                OPERATOR_ANNOTATION: shim.operator,
                "kubectl.kubernetes.io/default-container": MAIN_CONTAINER,
            },
            "finalizers": [FINALIZER],
            "ownerReferences": owner.as_slice(),
        },
        "spec": {"schedulerName": SCHEDULER, "restartPolicy": "Never", "containers": [main], "volumes": volumes()},
    });
    merge(&mut pod, additions);

    let spec = &mut pod["spec"];
    prepend(&mut spec["initContainers"], vec![installer]);
    let settings = build_shim_settings(plan, &ticket, spec);
    // Ours come first, so that the user's variables can refer to them.
    prepend(&mut spec["containers"][0]["env"], environment(job, plan, &ticket, &settings, inputs));
    wrap_pre_stop_hook(spec);
    if spec["serviceAccountName"].is_null() && spec["serviceAccount"].is_null() {
        spec["serviceAccountName"] = "default".into();
    }
    if let Some(architecture) = shim.architecture {
        select_by_default(spec, OS_LABEL, "linux");
        select_by_default(spec, ARCHITECTURE_LABEL, architecture);
    }
    if shim.standby_scale_up {
        let instance = hash_task(job, &plan.spec.name) + &format_item_suffix(ticket.item);
        pod["metadata"]["labels"][INSTANCE_LABEL] = instance.into();
    }
    match &ticket.standby {
        Some(standby) => roles::configure_standby(&mut pod, &standby.primary_node),
        None => roles::configure_primary(&mut pod),
    }
    pod
}

fn build_shim_settings(plan: &TaskPlan, ticket: &Ticket, spec: &Value) -> Settings {
    let container_count = list(&spec["containers"]).len() + list(&spec["initContainers"]).len();
    Settings {
        idempotent: plan.spec.idempotent,
        expected_duration: plan.expected_duration(),
        door_port: ticket.standby.as_ref().map(|_| DOOR_PORT),
        control_folder: CONTROL_FOLDER.into(),
        work_folder: WORK_FOLDER.into(),
        termination_log: TERMINATION_LOG.into(),
        termination_message_limit: Some(POD_TERMINATION_MESSAGE_BYTES / (container_count + INJECTED_CONTAINER_COUNT)),
    }
}

fn environment(
    job: &FaultTolerantJob,
    plan: &TaskPlan,
    ticket: &Ticket,
    settings: &Settings,
    inputs: Vec<(&str, String)>,
) -> Vec<Value> {
    let job_uid = job.uid().unwrap_or_default();
    // A task's name has no dot, so no two attempts share this.
    let item_part = ticket.item.map_or_default(|item| format!(".{item}"));
    let attempt_id = format!("{job_uid}.{}{item_part}.{}", plan.spec.name, ticket.number);
    let item = ticket.item.and_then(|item| plan.spec.items.as_ref()?.get(item as usize));
    let own = [
        ("EVENKEEL_JOB", job.name_any()),
        ("EVENKEEL_JOB_UID", job_uid),
        ("EVENKEEL_ATTEMPT_ID", attempt_id),
        ("EVENKEEL_TASK", plan.spec.name.clone()),
        ("EVENKEEL_ATTEMPT", ticket.number.to_string()),
        ("EVENKEEL_ITEM", item.map_or_default(ToString::to_string)),
        (OUTPUT_VARIABLE, format!("{WORK_FOLDER}/{OUTPUT_FILE}")),
        (PROGRESS_VARIABLE, format!("{WORK_FOLDER}/{PROGRESS_FILE}")),
        (SETTINGS_VARIABLE, json!(settings).to_string()),
    ];
    // The kubelet expands $(NAME) and turns $$ into $, so this makes it deliver the text unchanged.
    let literal = |(name, value): (&str, String)| json!({"name": name, "value": value.replace('$', "$$")});
    let pod_ip = json!({"name": POD_IP_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}});
    own.into_iter().chain(inputs).map(literal).chain([pod_ip]).collect()
}

fn volumes() -> Value {
    let annotation =
        |file, key| json!({"path": file, "fieldRef": {"fieldPath": format!("metadata.annotations['{key}']")}});
    let files = [annotation(ORDERS_FILE, ORDERS_ANNOTATION), annotation(OPERATOR_FILE, OPERATOR_ANNOTATION)];
    json!([
        {"name": "evenkeel-work", "emptyDir": {}},
        {"name": "evenkeel-control", "projected": {"sources": [
            {"downwardAPI": {"items": files}},
            {"serviceAccountToken": {"audience": AUDIENCE, "path": TOKEN_FILE}},
        ]}},
    ])
}

/// The init container that copies in the shim. It passes Pod Security "restricted", and asks for the same CPU and
/// memory as the task, which leaves the pod's requests, quota use and QoS class as they were.
fn installer(spec: &Value, shim: &ShimConfig) -> Value {
    let of_main = |kind: &str| {
        let amounts = spec["containers"][0]["resources"][kind].as_object().into_iter().flatten();
        let kept = amounts.filter(|(name, _)| ["cpu", "memory", "ephemeral-storage"].contains(&name.as_str()));
        Value::from_iter(kept.map(|(name, amount)| (name.clone(), amount.clone())))
    };
    json!({
        "name": "evenkeel-shim",
        "image": shim.image,
        "imagePullPolicy": shim.pull_policy,
        "command": ["/evenkeel-shim", "install", SHIM_PATH],
        "resources": {"requests": of_main("requests"), "limits": of_main("limits")},
        "volumeMounts": [{"name": "evenkeel-work", "mountPath": WORK_FOLDER}],
        "securityContext": {
            "runAsNonRoot": spec["securityContext"]["runAsUser"] != 0,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    })
}

/// Unless the template has its own say on that label.
fn select_by_default(spec: &mut Value, label: &str, value: &str) {
    let is_named = spec["affinity"]["nodeAffinity"].to_string().contains(label);
    let selector = &mut spec["nodeSelector"];
    if !is_named && (selector.is_null() || selector.is_object()) && selector.get(label).is_none() {
        selector[label] = value.into();
    }
}
