//! Reads a pod's placement rules, and notices any field that could be one and is not understood.

use k8s_openapi::api::core::v1::{PodAffinityTerm, TopologySpreadConstraint, WeightedPodAffinityTerm};
use kube::core::{Expression, Selector};

use super::pod::{Rest, Spec};
use crate::model::{
    Labels,
    rules::{HostPort, Namespaces, PodTerm, Rules, Spread, Sway},
};

// Fields known to have no bearing on where a pod may go. Any other field that `Spec` does not read is unjudged,
// so a field added by a later Kubernetes is safe by default.
const HARMLESS_POD_FIELDS: &[&str] = &[
    "automountServiceAccountToken",
    "dnsConfig",
    "dnsPolicy",
    "enableServiceLinks",
    "ephemeralContainers",
    "hostAliases",
    "hostIPC",
    "hostPID",
    "hostname",
    "hostnameOverride",
    "imagePullSecrets",
    "os",
    "preemptionPolicy",
    "priorityClassName",
    "runtimeClassName",
    "securityContext",
    "serviceAccount",
    "serviceAccountName",
    "setHostnameAsFQDN",
    "shareProcessNamespace",
    "subdomain",
];
const HARMLESS_CONTAINER_FIELDS: &[&str] = &[
    "envFrom",
    "image",
    "imagePullPolicy",
    "livenessProbe",
    "readinessProbe",
    "resizePolicy",
    "securityContext",
    "startupProbe",
    "stdin",
    "stdinOnce",
    "terminationMessagePath",
    "terminationMessagePolicy",
    "tty",
    "workingDir",
];
const HARMLESS_VOLUMES: &[&str] = &["configMap", "downwardAPI", "emptyDir", "hostPath", "image", "nfs", "secret"];

/// kube-scheduler's `hardPodAffinityWeight`.
const REQUIRED_AFFINITY_WEIGHT: i64 = 1;

pub(super) fn read(spec: Spec, namespace: &str, labels: &Labels) -> Rules {
    let mut rules = Rules {
        unjudged: unknown_field(&spec).or_else(|| find_declared_feature(&spec)),
        host_ports: host_ports(&spec),
        ..Rules::default()
    };
    let affinity = spec.affinity.map_or_default(|affinity| *affinity);
    let (near, apart) = (affinity.pod_affinity.unwrap_or_default(), affinity.pod_anti_affinity.unwrap_or_default());
    let nodes = affinity.node_affinity.unwrap_or_default();

    let required = |terms: Option<Vec<PodAffinityTerm>>| terms.into_iter().flatten();
    let preferred = |terms: Option<Vec<WeightedPodAffinityTerm>>, sign: i64| {
        terms.into_iter().flatten().map(move |term| (term.pod_affinity_term, sign * i64::from(term.weight), false))
    };
    let needs_company = near.required_during_scheduling_ignored_during_execution.iter().flatten().next().is_some();
    rules.anti_affinity = required(apart.required_during_scheduling_ignored_during_execution)
        .filter_map(|term| pod_term(term, namespace))
        .collect();
    rules.sways = required(near.required_during_scheduling_ignored_during_execution)
        .map(|term| (term, REQUIRED_AFFINITY_WEIGHT, true))
        .chain(preferred(near.preferred_during_scheduling_ignored_during_execution, 1))
        .chain(preferred(apart.preferred_during_scheduling_ignored_during_execution, -1))
        .filter_map(|(term, weight, required)| Some(Sway { term: pod_term(term, namespace)?, weight, required }))
        .collect();
    if needs_company {
        rules.unjudged.get_or_insert("podAffinity".into());
    }
    if rules.anti_affinity.iter().any(|term| term.namespaces == Namespaces::Unknown) {
        rules.unjudged.get_or_insert("namespaceSelector".into());
    }
    Rules {
        node_selector: spec.node_selector,
        node_terms: nodes.required_during_scheduling_ignored_during_execution.map(|terms| terms.node_selector_terms),
        preferred_nodes: nodes.preferred_during_scheduling_ignored_during_execution.unwrap_or_default(),
        tolerations: spec.tolerations,
        spreads: spec.topology_spread_constraints.into_iter().map(|constraint| spread(constraint, labels)).collect(),
        ..rules
    }
}

fn unknown_field(spec: &Spec) -> Option<String> {
    let unknown = |rest: &Rest, known: &[&str]| rest.keys().find(|field| !known.contains(&field.as_str())).cloned();
    let mut containers = spec.containers.iter().chain(&spec.init_containers);
    unknown(&spec.rest, HARMLESS_POD_FIELDS)
        .or_else(|| containers.find_map(|container| unknown(&container.rest, HARMLESS_CONTAINER_FIELDS)))
        .or_else(|| spec.volumes.iter().find_map(|volume| unknown(&volume.source, HARMLESS_VOLUMES)))
}

/// Returns the first field that needs a feature which a node must declare in its status.
fn find_declared_feature(spec: &Spec) -> Option<String> {
    if spec.host_network && spec.host_users == Some(false) {
        return Some("hostUsers".into());
    }
    let mut mounts = spec.containers.iter().chain(&spec.init_containers).flat_map(|container| &container.volume_mounts);
    mounts.any(|mount| mount.bind_mount_options.is_some()).then(|| "bindMountOptions".into())
}

fn host_ports(spec: &Spec) -> Vec<HostPort> {
    let running = spec.containers.iter().chain(spec.init_containers.iter().filter(|container| container.is_sidecar()));
    let ports = running.flat_map(|container| &container.ports).filter(|port| port.host_port > 0);
    ports
        .map(|port| HostPort {
            port: port.host_port,
            protocol: port.protocol.clone().unwrap_or_else(|| "TCP".into()),
            address: port.host_ip.clone().filter(|address| !address.is_empty() && address != "0.0.0.0"),
        })
        .collect()
}

/// A term with no selector matches no pod. The API server has already merged `matchLabelKeys` into the selector.
fn pod_term(term: PodAffinityTerm, own_namespace: &str) -> Option<PodTerm> {
    let listed = term.namespaces.unwrap_or_default();
    let namespaces = match term.namespace_selector.map(Selector::try_from) {
        None if listed.is_empty() => Namespaces::Listed(vec![own_namespace.into()]),
        None => Namespaces::Listed(listed),
        Some(Ok(selector)) if selector.selects_all() => Namespaces::All,
        Some(_) => Namespaces::Unknown,
    };
    Some(PodTerm { selector: term.label_selector?.try_into().ok()?, namespaces, topology_key: term.topology_key })
}

fn spread(constraint: TopologySpreadConstraint, labels: &Labels) -> Spread {
    let mut selector = constraint.label_selector.and_then(|selector| Selector::try_from(selector).ok());
    if let Some(selector) = &mut selector {
        let keys = constraint.match_label_keys.into_iter().flatten();
        selector.extend(keys.filter_map(|key| Some(Expression::Equal(key.clone(), labels.get(&key)?.clone()))));
    }
    Spread {
        hard: constraint.when_unsatisfiable != "ScheduleAnyway",
        selector,
        topology_key: constraint.topology_key,
        max_skew: constraint.max_skew.max(0) as usize,
        min_domains: constraint.min_domains.unwrap_or(1).max(0) as usize,
        honours_affinity: constraint.node_affinity_policy.as_deref() != Some("Ignore"),
        honours_taints: constraint.node_taints_policy.as_deref() == Some("Honor"),
    }
}
