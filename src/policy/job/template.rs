//! Merges the job's and a task's pod templates with the task's own fields, and reads off what the result allows.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};

use crate::api::{
    Backup, JobSpec, TaskSpec,
    names::{MAIN_CONTAINER, PREFIX, REBALANCE_ANNOTATION, SCHEDULER},
};

const DEFAULT_GRACE: Duration = Duration::from_secs(30);
/// Inline volumes that attach to one node at a time.
const BLOCK_VOLUMES: &[&str] =
    &["awsElasticBlockStore", "azureDisk", "cinder", "fc", "gcePersistentDisk", "iscsi", "rbd", "vsphereVolume"];

/// What a task's pods are like, as far as decisions care.
#[derive(Clone, Debug, PartialEq)]
pub struct Traits {
    /// Why the task can have no standby, whatever its claims turn out to be.
    pub cold: Option<Cold>,
    /// The PersistentVolumeClaims that it mounts.
    pub claims: Vec<String>,
    /// Between SIGTERM and SIGKILL.
    pub grace: Duration,
}

/// Why a standby would do harm.
#[derive(Clone, Debug, PartialEq, Eq, strum::Display)]
pub enum Cold {
    #[strum(to_string = "the task asks for a cold backup")]
    Asked,
    #[strum(to_string = "only one node at a time can mount the volume {0}")]
    ExclusiveVolume(String),
    #[strum(to_string = "the task uses the host's network")]
    HostNetwork,
    #[strum(to_string = "a liveness or startup probe would kill a waiting standby")]
    Probe,
    #[strum(to_string = "a standby would run the task's other containers or hooks, and the task is not idempotent")]
    SideEffects,
    #[strum(to_string = "a standby would allocate a second device, and could not give it to a pod that needs it")]
    ResourceClaim,
}

/// The pod as the user asked for it, with `metadata` and `spec`.
pub fn merged(job: &JobSpec, task: &TaskSpec) -> Value {
    let mut pod = json!({"metadata": {}, "spec": {"containers": [{"name": MAIN_CONTAINER}]}});
    for template in [&job.pod_template, &task.pod_template].into_iter().flatten() {
        merge(&mut pod, json!(template));
    }
    let main = json!({"name": MAIN_CONTAINER, "image": task.image, "env": task.env, "resources": task.resources});
    merge(&mut pod, json!({"spec": {"containers": [main]}}));
    pod
}

/// Objects merge by key and nulls are skipped. Lists whose entries have a `mountPath` or a `name` merge by that,
/// and any other list is replaced.
pub fn merge(base: &mut Value, over: Value) {
    fn key(entry: &Value) -> Option<&Value> {
        entry.get("mountPath").or_else(|| entry.get("name"))
    }
    match (base, over) {
        (_, Value::Null) => {}
        (Value::Object(base), Value::Object(over)) => {
            for (name, value) in over.into_iter().filter(|(_, value)| !value.is_null()) {
                merge(base.entry(name).or_insert(Value::Null), value);
            }
        }
        (Value::Array(base), Value::Array(over)) if base.iter().chain(&over).all(|entry| key(entry).is_some()) => {
            for entry in over {
                match base.iter_mut().find(|known| key(known) == key(&entry)) {
                    // A variable has either a value or a source, so one of either kind replaces the other.
                    Some(known) if entry.get("value").or(entry.get("valueFrom")).is_some() => *known = entry,
                    Some(known) => merge(known, entry),
                    None => base.push(entry),
                }
            }
        }
        (base, over) => *base = over,
    }
}

pub fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Leaves a value that is not a list as it is, for the API server to name.
pub fn prepend(list: &mut Value, entries: Vec<Value>) {
    match list {
        Value::Array(existing) => drop(existing.splice(..0, entries)),
        Value::Null => *list = entries.into(),
        _ => {}
    }
}

/// Refuses what release 0.1 accepted, so it must be applied only to a job that has not started.
pub fn check_new_task(job: &JobSpec, task: &TaskSpec) -> Result<(), String> {
    // A restarted shim cannot know what the first had run or granted, so it exits without a verdict.
    if merged(job, task)["spec"]["containers"][0]["restartPolicyRules"].is_null() {
        return Ok(());
    }
    Err("has a podTemplate that sets restartPolicyRules on the container main: use retries".into())
}

/// Fails with the end of a sentence that starts with the task's name.
pub fn inspect(job: &JobSpec, task: &TaskSpec) -> Result<Traits, String> {
    for (template, field) in
        [&job.pod_template, &task.pod_template].into_iter().flatten().flat_map(|t| [(t, "containers"), (t, "volumes")])
    {
        // Such a list cannot be merged, and would be dropped without a word.
        let is_named =
            |entries: &Value| entries.as_array().is_some_and(|all| all.iter().all(|entry| entry["name"].is_string()));
        if template.spec.get(field).is_some_and(|entries| !entries.is_null() && !is_named(entries)) {
            return Err(format!("has a podTemplate whose {field} are not a list of entries that each have a name"));
        }
    }
    let pod = merged(job, task);
    check(&pod)?;
    check_variables(task, &pod["spec"]["containers"][0]["env"])?;
    let spec = &pod["spec"];
    let main = &spec["containers"][0];
    let block_volume = list(&spec["volumes"]).iter().find(|v| BLOCK_VOLUMES.iter().any(|kind| !v[kind].is_null()));
    let has_extras = list(&spec["containers"]).len() > 1
        || !list(&spec["initContainers"]).is_empty()
        || main["lifecycle"].is_object();
    let reasons = [
        (task.backup == Some(Backup::Cold)).then_some(Cold::Asked),
        block_volume.map(|volume| Cold::ExclusiveVolume(volume["name"].as_str().unwrap_or_default().into())),
        (spec["hostNetwork"] == true).then_some(Cold::HostNetwork),
        (main["livenessProbe"].is_object() || main["startupProbe"].is_object()).then_some(Cold::Probe),
        (!list(&spec["resourceClaims"]).is_empty()).then_some(Cold::ResourceClaim),
        (has_extras && !task.idempotent).then_some(Cold::SideEffects),
    ];
    let claims =
        list(&spec["volumes"]).iter().filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str());
    Ok(Traits {
        cold: reasons.into_iter().flatten().next(),
        claims: claims.map(str::to_owned).collect(),
        grace: spec["terminationGracePeriodSeconds"].as_u64().map_or(DEFAULT_GRACE, Duration::from_secs),
    })
}

/// Of two variables with one name the later wins, which would be the user's.
fn check_variables(task: &TaskSpec, env: &Value) -> Result<(), String> {
    let mut names: BTreeSet<_> = list(env).iter().filter_map(|variable| variable["name"].as_str()).collect();
    if let Some(input) = task.inputs.iter().find(|input| !names.insert(&input.name)) {
        return Err(format!("sets the variable {:?} twice", input.name));
    }
    match names.iter().find(|name| name.starts_with("EVENKEEL_")) {
        Some(name) => Err(format!("sets {name:?}, but names that start with EVENKEEL_ are reserved")),
        None => Ok(()),
    }
}

fn check(pod: &Value) -> Result<(), String> {
    let spec = &pod["spec"];
    let main = &spec["containers"][0];
    let refused = [
        (&spec["nodeName"], None, "nodeName, which leaves nowhere to fail over to: use nodeSelector"),
        (&spec["restartPolicy"], Some("Never"), "a restartPolicy other than Never: use retries"),
        (&spec["schedulerName"], Some(SCHEDULER), "another schedulerName"),
        (&spec["activeDeadlineSeconds"], None, "activeDeadlineSeconds, which would run out in a standby: use timeout"),
        (&main["restartPolicy"], Some("Never"), "a restartPolicy on the container main: use retries"),
        (&main["command"], None, "the command of the container main: use the task's command"),
        (&main["args"], None, "the args of the container main: use the task's args"),
    ];
    if let Some((.., what)) = refused.iter().find(|(value, allowed, _)| !value.is_null() && **value != json!(allowed)) {
        return Err(format!("has a podTemplate that sets {what}"));
    }
    let mut keys = ["labels", "annotations"].into_iter().filter_map(|map| pod["metadata"][map].as_object()).flatten();
    if let Some((key, _)) = keys.find(|(key, _)| key.starts_with(PREFIX) && *key != REBALANCE_ANNOTATION) {
        return Err(format!("has a podTemplate that sets {key:?}, which is reserved"));
    }
    if main["image"].as_str().is_none_or(str::is_empty) { Err("has no image".into()) } else { Ok(()) }
}
