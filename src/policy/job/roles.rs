//! The pod fields that differ between a primary and a standby.

use serde_json::{Map, Value, json};

use super::{
    TaskPlan,
    template::{list, merge, merged, prepend},
};
use crate::api::{FaultTolerantJob, names::*};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

/// Keeps Karpenter from consolidating the primary's node, unless the template says otherwise. The cluster autoscaler
/// leaves that node alone by default.
pub fn configure_primary(pod: &mut Value) {
    set_default_annotation(pod, DO_NOT_DISRUPT_ANNOTATION);
}

/// Keeps the standby off `primary_node`, out of Services and disruption budgets, and from pinning its own node.
pub fn configure_standby(pod: &mut Value, primary_node: &str) {
    set_default_annotation(pod, SAFE_TO_EVICT_ANNOTATION);
    prepend(&mut pod["spec"]["readinessGates"], vec![json!({"conditionType": PROMOTED_CONDITION})]);
    // Either rule is a native one, because neither preemption nor an autoscaler consults the extender.
    match pod["metadata"]["labels"].get(INSTANCE_LABEL).cloned() {
        Some(instance) => exclude_instance_nodes(&mut pod["spec"], &instance),
        None => exclude_node(&mut pod["spec"], primary_node),
    }
}

/// Returns the merge patch that turns the annotations of a standby of `plan` into those of a primary.
pub fn build_promotion_annotations(job: &FaultTolerantJob, plan: &TaskPlan) -> Map<String, Value> {
    let mut primary = merged(&job.spec, &plan.spec);
    configure_primary(&mut primary);
    let get_entry = |key: &str| (key.to_owned(), primary["metadata"]["annotations"][key].clone());
    [DO_NOT_DISRUPT_ANNOTATION, SAFE_TO_EVICT_ANNOTATION].into_iter().map(get_entry).collect()
}

fn set_default_annotation(pod: &mut Value, key: &str) {
    let value = &mut pod["metadata"]["annotations"][key];
    if value.is_null() {
        *value = "true".into();
    }
}

fn exclude_node(spec: &mut Value, node: &str) {
    let exclusion = json!({"key": "metadata.name", "operator": "NotIn", "values": [node]});
    let add_exclusion = |term: &Value| {
        let fields = list(&term["matchFields"]).iter().chain([&exclusion]);
        json!({"matchExpressions": list(&term["matchExpressions"]), "matchFields": fields.collect::<Vec<_>>()})
    };
    let mut terms: Vec<_> =
        list(&spec["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]).iter().map(add_exclusion).collect();
    if terms.is_empty() {
        terms.push(add_exclusion(&Value::Null));
    }
    merge(spec, json!({"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}}}));
}

/// Anti-affinity costs the scheduler more than [`exclude_node`], but Karpenter ignores any pod with `matchFields`.
fn exclude_instance_nodes(spec: &mut Value, instance: &Value) {
    let mut terms = list(&spec["affinity"]["podAntiAffinity"][REQUIRED]).to_vec();
    terms.push(json!({"topologyKey": HOST_LABEL, "labelSelector": {"matchLabels": {INSTANCE_LABEL: instance}}}));
    merge(spec, json!({"affinity": {"podAntiAffinity": {REQUIRED: terms}}}));
}
