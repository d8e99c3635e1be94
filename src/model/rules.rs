//! Where a pod may go, apart from needing room.

use k8s_openapi::api::core::v1::{
    NodeSelectorRequirement, NodeSelectorTerm, PreferredSchedulingTerm, Taint, Toleration,
};
use kube::core::{Selector, SelectorExt};

use super::{Labels, Node, Pod, node::SCALE_DOWN_TAINTS};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    pub node_selector: Labels,
    /// Required node affinity: one term must match.
    pub node_terms: Option<Vec<NodeSelectorTerm>>,
    pub tolerations: Vec<Toleration>,
    pub host_ports: Vec<HostPort>,
    /// Required pod anti-affinity. It binds both ways: the pods that it matches must stay away from this one too.
    pub anti_affinity: Vec<PodTerm>,
    /// Every topology spread constraint, hard or soft.
    pub spreads: Vec<Spread>,
    /// Pod affinity, and preferred anti-affinity.
    pub sways: Vec<Sway>,
    pub preferred_nodes: Vec<PreferredSchedulingTerm>,
    /// The first field that may limit where the pod can go, and that Evenkeel cannot judge.
    pub unjudged: Option<String>,
}

impl Rules {
    pub fn selects(&self, node: &Node) -> bool {
        self.node_selector.iter().all(|(key, value)| node.label(key) == Some(value))
            && self.node_terms.as_ref().is_none_or(|terms| terms.iter().any(|term| term_matches(term, node)))
    }

    /// Whether the node's labels and taints allow the pod.
    pub fn admits(&self, node: &Node) -> bool {
        self.selects(node) && self.barred_by(node).is_none()
    }

    /// The summed weight of the preferred node affinities that the node meets.
    pub fn liking(&self, node: &Node) -> i64 {
        let met = self.preferred_nodes.iter().filter(|term| term_matches(&term.preference, node));
        met.map(|term| i64::from(term.weight)).sum()
    }

    /// For how many seconds each toleration lets it wait on an unreachable node. Unset means for ever.
    pub fn unreachable_tolerations(&self) -> impl Iterator<Item = Option<i64>> {
        let taint =
            Taint { key: "node.kubernetes.io/unreachable".into(), effect: "NoExecute".into(), ..Taint::default() };
        let covering = self.tolerations.iter().filter(move |toleration| covers(toleration, &taint));
        covering.map(|toleration| toleration.toleration_seconds)
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| covers(toleration, taint))
    }

    fn tolerates_no_schedule_taint(&self, key: &str) -> bool {
        self.tolerates(&Taint { key: key.into(), effect: "NoSchedule".into(), ..Taint::default() })
    }

    pub fn tolerates_cordon(&self) -> bool {
        self.tolerates_no_schedule_taint("node.kubernetes.io/unschedulable")
    }

    /// Whether the pod can be scheduled on some node that is marked for a drain.
    pub fn tolerates_drain(&self) -> bool {
        self.tolerates_cordon() || SCALE_DOWN_TAINTS.iter().any(|key| self.tolerates_no_schedule_taint(key))
    }

    /// The first taint that keeps the pod off the node.
    pub fn barred_by<'a>(&self, node: &'a Node) -> Option<&'a Taint> {
        node.taints.iter().find(|taint| taint.effect != PREFER_NO_SCHEDULE && !self.tolerates(taint))
    }

    /// How many taints make the node allowed but unwanted.
    pub fn discouragement(&self, node: &Node) -> i64 {
        node.taints.iter().filter(|taint| taint.effect == PREFER_NO_SCHEDULE && !self.tolerates(taint)).count() as i64
    }
}

const PREFER_NO_SCHEDULE: &str = "PreferNoSchedule";

fn covers(toleration: &Toleration, taint: &Taint) -> bool {
    let matches = |wanted: &Option<String>, actual: &str| text(wanted).is_empty() || text(wanted) == actual;
    matches(&toleration.effect, &taint.effect)
        && matches(&toleration.key, &taint.key)
        && match text(&toleration.operator) {
            "Exists" => true,
            "" | "Equal" => text(&toleration.value) == text(&taint.value),
            _ => false,
        }
}

fn text(value: &Option<String>) -> &str {
    value.as_deref().unwrap_or_default()
}

/// An empty term matches no node.
fn term_matches(term: &NodeSelectorTerm, node: &Node) -> bool {
    let labels = term.match_expressions.iter().flatten().map(|rule| holds(rule, node.label(&rule.key)));
    // The only field that a term can name is `metadata.name`.
    let fields = term.match_fields.iter().flatten().map(|rule| holds(rule, Some(&node.name)));
    labels.chain(fields).reduce(|all, one| all && one).unwrap_or(false)
}

fn holds(rule: &NodeSelectorRequirement, actual: Option<&str>) -> bool {
    let values = rule.values.as_deref().unwrap_or_default();
    let listed = || values.iter().any(|value| Some(value.as_str()) == actual);
    let order = || Some(actual?.parse::<i64>().ok()?.cmp(&values.first()?.parse().ok()?));
    match rule.operator.as_str() {
        "In" => listed(),
        "NotIn" => !listed(),
        "Exists" => actual.is_some(),
        "DoesNotExist" => actual.is_none(),
        "Gt" => order().is_some_and(|order| order.is_gt()),
        "Lt" => order().is_some_and(|order| order.is_lt()),
        _ => false,
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct HostPort {
    pub port: u16,
    pub protocol: String,
    /// Unset for all of the node's addresses.
    pub address: Option<String>,
}

impl HostPort {
    pub fn clashes_with(&self, other: &Self) -> bool {
        self.port == other.port
            && self.protocol == other.protocol
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

/// A set of pods, and the node label that says which nodes count as near one of them.
#[derive(Clone, Debug, PartialEq)]
pub struct PodTerm {
    pub selector: Selector,
    pub namespaces: Namespaces,
    pub topology_key: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Namespaces {
    Listed(Vec<String>),
    All,
    /// Chosen by their labels, which Evenkeel does not watch.
    Unknown,
}

impl PodTerm {
    /// True also where it depends on a namespace's labels.
    pub fn may_match(&self, pod: &Pod) -> bool {
        let in_scope = match &self.namespaces {
            Namespaces::Listed(names) => names.iter().any(|name| **name == *pod.namespace),
            Namespaces::All | Namespaces::Unknown => true,
        };
        in_scope && self.selector.matches(&pod.labels)
    }
}

/// A term that draws its pod and those that it matches together, or with a negative weight apart.
#[derive(Clone, Debug, PartialEq)]
pub struct Sway {
    pub term: PodTerm,
    pub weight: i64,
    /// For its own pod it is then a constraint, and it sways only the others.
    pub required: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Spread {
    /// `DoNotSchedule` rather than `ScheduleAnyway`.
    pub hard: bool,
    /// Unset to match no pod.
    pub selector: Option<Selector>,
    pub topology_key: String,
    pub max_skew: usize,
    pub min_domains: usize,
    /// Whether nodes that the pod does not select are left out of the count.
    pub honours_affinity: bool,
    /// Whether nodes whose taints it does not tolerate are.
    pub honours_taints: bool,
}

impl Spread {
    /// Whether `other` counts against `pod`. kube-scheduler counts no pods for an empty selector.
    pub fn counts(&self, pod: &Pod, other: &Pod) -> bool {
        other.namespace == pod.namespace
            && other.deleted.is_none()
            && self.selector.as_ref().is_some_and(|selector| !selector.selects_all() && selector.matches(&other.labels))
            && other.uid != pod.uid
    }

    /// Whether the node's pods count, for a pod with these rules.
    pub fn covers(&self, rules: &Rules, node: &Node) -> bool {
        (!self.honours_affinity || rules.selects(node)) && (!self.honours_taints || rules.barred_by(node).is_none())
    }
}
