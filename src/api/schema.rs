//! The CRD: the schema that the types derive, plus the rules that the API server checks at `kubectl apply`.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use schemars::{Schema, SchemaGenerator, json_schema};
use serde_json::{Value, json};

use super::{JobDefinition, job::UNOBSERVED_GENERATION};

/// The API server prices a rule by the largest lists that the schema allows, and refuses one that compares every
/// task with every other. So these rules look at a fixed number of entries, which covers jobs written by hand. The
/// controller checks the rest before any pod starts.
const CHECKED_TASKS: usize = 24;
const CHECKED_DEPENDENCIES: usize = 8;

pub fn crd() -> CustomResourceDefinition {
    let mut crd = serde_json::to_value(JobDefinition::crd()).expect("a CRD is plain data");
    // Deleting the CRD would delete every job, so `helm uninstall` must leave it.
    crd["metadata"]["annotations"] = json!({"helm.sh/resource-policy": "keep"});
    let root = &mut crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    root["x-kubernetes-validations"] = json!([{
        "rule": "size(self.metadata.name) <= 63",
        "message": "a job's name is a label on its pods, so it can have at most 63 characters",
    }]);
    let spec = &mut root["properties"]["spec"];
    spec["x-kubernetes-validations"] = json!([
        fixed("self.tasks == oldSelf.tasks", "tasks"),
        fixed("self.placement == oldSelf.placement", "placement"),
        fixed(
            "has(self.podTemplate) ? has(oldSelf.podTemplate) && self.podTemplate == oldSelf.podTemplate \
             : !has(oldSelf.podTemplate)",
            "podTemplate"
        ),
    ]);
    spec["properties"]["tasks"]["x-kubernetes-validations"] = task_rules();
    set_default_status(&mut root["properties"]["status"]);
    bound_integers(root);
    serde_json::from_value(crd).expect("the rules have the shape of a CRD")
}

/// The default status has only `observedGeneration`, so the defaults that serde needs for the other fields are removed.
fn set_default_status(status: &mut Value) {
    status["default"] = json!({"observedGeneration": UNOBSERVED_GENERATION});
    let properties = status["properties"].as_object_mut().into_iter().flat_map(|properties| properties.values_mut());
    for property in properties.filter_map(Value::as_object_mut) {
        property.remove("default");
    }
}

/// The API server does not know the format `uint32`, and would store a number that the controller cannot read.
fn bound_integers(schema: &mut Value) {
    let Some(fields) = schema.as_object_mut() else { return };
    if fields.get("format").is_some_and(|format| format == "uint32") {
        fields.insert("format".into(), "int64".into());
        fields.entry("maximum").or_insert(u32::MAX.into());
    }
    fields.values_mut().for_each(bound_integers);
}

fn fixed(rule: &str, field: &str) -> Value {
    json!({"rule": rule, "message": format!("spec.{field} cannot be changed: delete the job and apply it again")})
}

fn task_rules() -> Value {
    let indexes = |count: usize| format!("{:?}", Vec::from_iter(0..count)).replace(' ', "");
    let (tasks, dependencies) = (indexes(CHECKED_TASKS), indexes(CHECKED_DEPENDENCIES));
    let any_dependency = |test: &str| {
        format!("has(self[i].dependsOn) && {dependencies}.exists(d, d < size(self[i].dependsOn) && {test})")
    };
    let rule = |is_bad: String, complaint: &str| {
        let bad = format!("i < size(self) && {is_bad}");
        json!({
            "rule": format!("!{tasks}.exists(i, {bad})"),
            "messageExpression": format!("'task %s {complaint}'.format([self[{tasks}.filter(i, {bad})[0]].name])"),
        })
    };
    let unknown = format!("!{tasks}.exists(k, k < size(self) && self[k].name == self[i].dependsOn[d])");
    json!([
        rule(format!("{tasks}.exists(k, k < i && self[k].name == self[i].name)"), "is defined twice"),
        rule(any_dependency("self[i].dependsOn[d] == self[i].name"), "depends on itself"),
        rule(
            format!("size(self) <= {CHECKED_TASKS} && {}", any_dependency(&unknown)),
            "depends on a task that does not exist"
        ),
    ])
}

pub(super) fn any_object(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
}
