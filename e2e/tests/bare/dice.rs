//! Random nodes and pods, for comparing Evenkeel's verdicts with kube-scheduler's.

use evenkeel_e2e::objects::*;
use rand::{RngExt, rngs::SmallRng, seq::IndexedRandom};
use serde_json::{Value, json};

const ZONE: &str = "topology.kubernetes.io/zone";
const HOST: &str = "kubernetes.io/hostname";
pub const SOFT: &str = "preferredDuringSchedulingIgnoredDuringExecution";

pub struct Dice(pub SmallRng);

impl Dice {
    fn pick(&mut self, options: &Value) -> Value {
        options.as_array().unwrap().choose(&mut self.0).unwrap().clone()
    }

    /// A list of one entry, or null.
    fn maybe(&mut self, chance: f64, make: impl Fn(&mut Self) -> Value) -> Value {
        if self.0.random_bool(chance) { json!([make(self)]) } else { Value::Null }
    }

    pub fn node(&mut self, name: &str) -> Value {
        let room = json!({
            "cpu": self.pick(&json!(["2", "4", "7500m"])), "memory": self.pick(&json!(["4Gi", "8G"])),
            "pods": self.pick(&json!(["3", "110"])), "example.com/gpu": self.pick(&json!(["0", "2"])),
            "ephemeral-storage": "10Gi",
        });
        let labels = json!({HOST: name, ZONE: self.pick(&json!(["a", "b", "c", "a", "b", null])), "size": self.pick(&json!(["1", "5", "x", null]))});
        let effects = json!(["NoSchedule", "NoExecute", "PreferNoSchedule"]);
        let taints =
            self.maybe(0.25, |d| json!({"key": "k", "value": d.pick(&json!(["", "v"])), "effect": d.pick(&effects)}));
        let spec = json!({"taints": taints, "unschedulable": self.0.random_bool(0.08)});
        clean(
            json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": spec, "status": {"capacity": room}}),
        )
    }

    fn container(&mut self, name: &str) -> Value {
        let limits = json!({
            "cpu": self.pick(&json!([null, "100m", "0.7", "1"])), "memory": self.pick(&json!([null, "100Mi", "1.5Gi"])),
            "example.com/gpu": self.pick(&json!([null, null, null, null, null, "1"])),
            "ephemeral-storage": self.pick(&json!([null, null, null, "4Gi"])),
        });
        let port = |d: &mut Self| {
            let (protocol, ip) = (d.pick(&json!(["TCP", "UDP"])), d.pick(&json!([null, "127.0.0.1", "127.0.0.2"])));
            json!({"containerPort": 80, "hostPort": 80, "protocol": protocol, "hostIP": ip})
        };
        json!({"name": name, "image": IMAGE, "resources": {"limits": limits}, "ports": self.maybe(0.2, port)})
    }

    fn selector(&mut self) -> Value {
        let other = json!({"matchExpressions": [{"key": "app", "operator": "NotIn", "values": ["a", "b", "c"]}]});
        self.pick(&json!([{"matchLabels": {"app": "a"}}, {"matchLabels": {"app": "b"}}, other]))
    }

    /// With hard constraints of every kind.
    pub fn pod(&mut self, name: &str, node: Option<&str>) -> Value {
        let terms = json!([
            {"matchExpressions": [{"key": ZONE, "operator": "NotIn", "values": ["a"]}]},
            {"matchExpressions": [{"key": "size", "operator": "Gt", "values": ["2"]}]},
            {"matchExpressions": [{"key": "size", "operator": "Lt", "values": ["2"]}, {"key": ZONE, "operator": "Exists"}]},
            {"matchExpressions": [{"key": "size", "operator": "DoesNotExist"}]},
            {"matchFields": [{"key": "metadata.name", "operator": "NotIn", "values": ["n0-1"]}]},
        ]);
        let tolerations = json!([
            {"operator": "Exists"}, {"key": "k", "value": "v"}, {"key": "k", "operator": "Exists", "effect": "NoSchedule"},
        ]);
        let apart = |d: &mut Self| {
            let key = if node.is_some() { json!(HOST) } else { d.pick(&json!([HOST, HOST, ZONE, "size"])) };
            let scope =
                d.pick(&json!([null, null, null, {}, {"matchLabels": {"kubernetes.io/metadata.name": "other"}}]));
            json!({"topologyKey": key, "labelSelector": d.selector(), "namespaces": d.pick(&json!([null, ["other"]])), "namespaceSelector": scope})
        };
        let spread = |d: &mut Self| {
            let selector = d.selector();
            json!({
                "topologyKey": d.pick(&json!([HOST, ZONE])), "maxSkew": d.pick(&json!([1, 2])), "whenUnsatisfiable": "DoNotSchedule",
                "labelSelector": d.pick(&json!([selector, selector, selector, {}])), "matchLabelKeys": d.pick(&json!([null, null, ["v"]])),
                "minDomains": d.pick(&json!([null, null, 4])), "nodeAffinityPolicy": d.pick(&json!([null, "Ignore"])),
                "nodeTaintsPolicy": d.pick(&json!([null, "Honor"])),
            })
        };
        let init = |d: &mut Self| {
            let policy = d.pick(&json!([null, "Always"]));
            d.container("init").with(&json!({"restartPolicy": policy}).to_string())
        };
        let (required, terms) = ("requiredDuringSchedulingIgnoredDuringExecution", self.maybe(0.3, |d| d.pick(&terms)));
        let node_affinity = terms.is_array().then(|| json!({required: {"nodeSelectorTerms": terms}}));
        let spec = json!({
            "schedulerName": "evenkeel", "nodeName": node,
            "containers": [self.container("main")], "initContainers": self.maybe(0.3, init),
            "nodeSelector": self.pick(&json!([null, null, null, {ZONE: "b"}])),
            "tolerations": self.maybe(0.4, |d| d.pick(&tolerations)),
            "affinity": {"nodeAffinity": node_affinity, "podAntiAffinity": {required: self.maybe(0.25, apart)}},
            "topologySpreadConstraints": self.maybe(0.3, spread),
        });
        let labels = json!({"app": self.pick(&json!(["a", "b", "c", null])), "v": self.pick(&json!(["1", "2"]))});
        clean(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": labels}, "spec": spec}))
    }

    /// A small pod with soft preferences of every kind.
    pub fn choosy_pod(&mut self, name: &str) -> Value {
        let weight = |d: &mut Self| d.0.random_range(1..=100);
        let of_nodes = |d: &mut Self| {
            let rule = json!({"key": d.pick(&json!([ZONE, "size"])), "operator": "In", "values": d.pick(&json!([["a", "1"], ["b", "5"]]))});
            json!({"weight": weight(d), "preference": {"matchExpressions": [rule]}})
        };
        let of_pods = |d: &mut Self| {
            let term = json!({"topologyKey": d.pick(&json!([HOST, ZONE, "size"])), "labelSelector": d.selector()});
            json!({"weight": weight(d), "podAffinityTerm": term})
        };
        let spread = |d: &mut Self, key| {
            json!({
                "topologyKey": key, "maxSkew": d.pick(&json!([1, 3])), "whenUnsatisfiable": "ScheduleAnyway", "labelSelector": d.selector(),
                "nodeAffinityPolicy": d.pick(&json!([null, "Ignore"])), "nodeTaintsPolicy": d.pick(&json!([null, "Honor"])),
            })
        };
        let keys = self.pick(&json!([[], [], [], [HOST], [ZONE], [HOST, "size"]]));
        let spreads = Vec::from_iter(keys.as_array().unwrap().iter().map(|key| spread(self, key)));
        let nodes = Vec::from_iter((0..self.0.random_range(0..3)).map(|_| of_nodes(self)));
        let affinity = json!({
            "nodeAffinity": {SOFT: nodes},
            "podAffinity": {SOFT: self.maybe(0.3, of_pods)}, "podAntiAffinity": {SOFT: self.maybe(0.5, of_pods)},
        });
        let spec = json!({
            "affinity": affinity, "topologySpreadConstraints": spreads,
            "nodeSelector": self.pick(&json!([null, null, null, null, {"size": "1"}])),
            "tolerations": self.maybe(0.5, |_| json!({"operator": "Exists", "effect": "PreferNoSchedule"})),
        });
        let labels = json!({"app": self.pick(&json!(["a", "b", "c", null]))});
        pod(name, "10m", "10Mi").with(&clean(json!({"metadata": {"labels": labels}, "spec": spec})).to_string())
    }
}

/// Without nulls, which in a map of labels or quantities would be values.
fn clean(value: Value) -> Value {
    match value {
        Value::Object(fields) => fields.into_iter().filter(|(_, v)| !v.is_null()).map(|(k, v)| (k, clean(v))).collect(),
        Value::Array(entries) => entries.into_iter().map(clean).collect(),
        other => other,
    }
}
