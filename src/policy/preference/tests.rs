use super::*;
use crate::{
    model::Health,
    testing::{node, pod_from_yaml},
};

const SOFT: &str = "preferredDuringSchedulingIgnoredDuringExecution";

fn web(name: &str, spec: &str) -> Pod {
    pod_from_yaml(&format!("{{metadata: {{name: {name}, labels: {{app: web}}}}, spec: {{{spec}}}}}"))
}

fn in_zone(zone: &str) -> String {
    let rule = format!("{{key: topology.kubernetes.io/zone, operator: In, values: [{zone}]}}");
    format!("nodeAffinity: {{{SOFT}: [{{weight: 1, preference: {{matchExpressions: [{rule}]}}}}]}}")
}

fn apart(scope: &str) -> String {
    let term =
        format!("{{topologyKey: kubernetes.io/hostname, labelSelector: {{matchLabels: {{app: web}}}}, {scope}}}");
    format!("podAntiAffinity: {{{SOFT}: [{{weight: 1, podAffinityTerm: {term}}}]}}")
}

fn cluster_with(resident: Pod) -> Cluster {
    let mut cluster = Cluster::default();
    for name in ["a1", "a2", "b1"] {
        cluster.put_node(node(name, &name[..1], 100, 100));
    }
    cluster.add_pod(&"a1".into(), resident.into());
    cluster
}

fn liked(cluster: &Cluster, pod: &Pod) -> String {
    Vec::from_iter(favourites(cluster, pod, cluster.ids()).into_iter().map(|id| &*cluster[id].name)).join(" ")
}

#[test]
fn preferences_add_up_and_health_comes_before_them() {
    let mut cluster = cluster_with(web("old", ""));
    let with = |affinity: &str| web("new", &format!("affinity: {{{affinity}}}"));
    assert_eq!(liked(&cluster, &with(&in_zone("a"))), "a1 a2");
    assert_eq!(liked(&cluster, &with(&apart(""))), "a2 b1");
    assert_eq!(liked(&cluster, &with(&format!("{}, {}", in_zone("a"), apart("")))), "a2");
    cluster.put_node(crate::model::Node { health: Health::NotReady, ..node("b1", "b", 100, 100) });
    assert_eq!(liked(&cluster, &with(&in_zone("b"))), "a1 a2");
}

#[test]
fn another_pods_term_counts_too_and_one_on_namespace_labels_needs_kube_scheduler() {
    let beside = |scope| cluster_with(web("old", &format!("affinity: {{{}}}", apart(scope))));
    let (plain, scoped, pod) = (beside(""), beside("namespaceSelector: {matchLabels: {team: a}}"), web("new", ""));
    assert_eq!((Preference::of(&plain, &pod), &*liked(&plain, &pod)), (Some(Preference::Stated), "a2 b1"));
    assert_eq!([plain, scoped].map(|cluster| needs_kube_scheduler(&cluster, &pod)), [false, true]);
}
