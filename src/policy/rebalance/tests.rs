use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Taint, Toleration};
use proptest::prelude::*;

use super::*;
use crate::{
    api::Role,
    model::{FitCheck, Health, Main, Misfit, Node, Owner, OwnerKind, Resource, TaskPod, Tie},
    policy::entropy::{Weights, imbalance},
    testing::{node, pod, pod_from_yaml, seeded},
};

fn replica(owner: &str, name: &str, size: i64) -> Pod {
    let owner = Some(Owner { kind: OwnerKind::ReplicaSet, name: owner.into(), uid: owner.into() });
    Pod { owner, ready: true, ..pod(name, size, size) }
}

/// `place` is a region's letter and a zone's digit, such as "e1".
fn node_in(place: &str, index: usize, size: i64) -> Node {
    let mut node = node(&format!("{place}-{index}"), place, size, size);
    node.labels.insert(REGION_LABEL.into(), place[..1].into());
    node
}

fn put(cluster: &mut Cluster, node: &Name, pod: Pod) {
    cluster.add_pod(node, Arc::new(Pod { node: Some(node.clone()), ..pod }));
}

/// Equal pods of one Deployment, on equal nodes that the fullest makes busy.
fn equal(nodes: &[(&str, usize)]) -> Cluster {
    let (mut cluster, most) = (Cluster::default(), nodes.iter().map(|node| node.1).max().unwrap().max(1));
    for (index, &(place, count)) in nodes.iter().enumerate() {
        let node = node_in(place, index, 2 * most as i64);
        (0..count).for_each(|n| put(&mut cluster, &node.name, replica("web", &format!("{index}-{n}"), 1)));
        cluster.put_node(node);
    }
    cluster
}

fn change(cluster: &mut Cluster, name: &str, change: impl Fn(&mut Node)) {
    let mut node = cluster.node(name).unwrap().clone();
    change(&mut node);
    cluster.put_node(node);
}

fn situation(under_way: bool) -> Situation {
    let episodes = under_way.then(Vec::new).into_iter().collect();
    Situation { now: Timestamp::from_second(1000).unwrap(), episodes, ..Situation::default() }
}

fn plan_for(cluster: &Cluster, under_way: bool) -> Plan {
    plan(cluster.clone(), &Placer::default(), &Settings::default(), &situation(under_way))
}

/// The replacement is a new pod, and so is young.
fn apply(cluster: &mut Cluster, Move { pod, from, to, .. }: &Move) {
    assert_eq!(FitCheck::new(cluster, pod).on(cluster.id(to).unwrap()), Ok(()));
    cluster.remove_pod(from, &pod.uid).unwrap();
    put(cluster, to, Pod { created: situation(false).now, ..(**pod).clone() });
}

fn counts_after(mut cluster: Cluster, plan: &Plan) -> Vec<usize> {
    plan.moves.iter().for_each(|planned| apply(&mut cluster, planned));
    cluster.ids().map(|id| cluster[id].pods.len()).collect()
}

fn crossings(plan: &Plan) -> BTreeMap<&str, usize> {
    let mut crossings = BTreeMap::new();
    plan.moves.iter().for_each(|planned| *crossings.entry(planned.reason.across()).or_default() += 1);
    crossings
}

const PLACES: [&str; 4] = ["e1", "e2", "e3", "w1"];

/// Pods of kinds 6 and up are each on the never-move list for another reason.
fn pod_of_kind(kind: usize, name: &str) -> Pod {
    let mut pod = replica(&format!("w{kind}"), name, 1);
    (pod.load.cpu, pod.load.memory) = [(1, 1), (2, 5), (7, 2), (4, 4), (3, 3), (2, 2)][kind % 6];
    (pod.requests, pod.labels) = (pod.load.clone(), Arc::new([("app".into(), format!("w{kind}"))].into()));
    let rules = |spec: &str| pod_from_yaml(&format!("{{metadata: {{namespace: ''}}, spec: {{{spec}}}}}")).rules;
    let mut own_by = |kind| pod.owner.as_mut().unwrap().kind = kind;
    match kind {
        3 => pod.rules = rules("nodeSelector: {topology.kubernetes.io/region: e}"),
        4 => {
            pod.rules = rules(
                "topologySpreadConstraints: [{maxSkew: 2, topologyKey: kubernetes.io/hostname, \
                 whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {app: w4}}}]",
            );
        }
        6 => own_by(OwnerKind::DaemonSet),
        7 => own_by(OwnerKind::Job),
        8 => own_by(OwnerKind::FaultTolerantJob),
        9 => own_by(OwnerKind::Node),
        10 => pod.ours = false,
        11 => pod.owner = None,
        12 => pod.priority = 2_000_000_000,
        13 => pod.tie = Some(Tie::LocalData),
        14 => pod.tie = Some(Tie::OptedOut),
        15 => pod.created = situation(false).now,
        16 => pod.owner.as_mut().unwrap().uid = name.into(),
        17 => pod.rules = rules("volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]"),
        _ => {}
    }
    pod
}

fn mixed_cluster() -> impl Strategy<Value = Cluster> {
    let kind = prop_oneof![3 => 0..6usize, 1 => 6..18usize];
    prop::collection::vec((0..4usize, 40..160i64, prop::collection::vec(kind, 0..16), 0..12u8), 2..12).prop_map(
        |nodes| {
            let mut cluster = Cluster::default();
            for (index, (place, size, kinds, luck)) in nodes.into_iter().enumerate() {
                let node = Node { cordoned: luck == 0, ..node_in(PLACES[place], index, size) };
                for (n, kind) in kinds.into_iter().enumerate() {
                    put(&mut cluster, &node.name, pod_of_kind(kind, &format!("{kind}-{index}-{n}")));
                }
                cluster.put_node(node);
            }
            cluster
        },
    )
}

proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn every_move_fits_and_raises_entropy_and_planning_again_changes_nothing(mut cluster in mixed_cluster()) {
        let (plan, nodes) = (plan_for(&cluster, true), cluster.ids().collect::<Vec<_>>());
        let pods: usize = nodes.iter().map(|&id| cluster[id].pods.len()).sum();
        let moved: HashSet<_> = plan.moves.iter().map(|planned| &planned.pod.uid).collect();
        prop_assert_eq!((moved.len(), plan.stays.len()), (plan.moves.len(), pods - plan.moves.len()));

        for planned in &plan.moves {
            let kind: usize = planned.pod.name.split('-').next().unwrap().parse().unwrap();
            prop_assert!(kind < 6, "{} is on the never-move list", planned.pod.name);
            let in_zone_of = |node: &Name| {
                let zone = nodes.iter().map(|&id| &cluster[id]).filter(|slot| slot.name[..2] == node[..2]);
                zone.flat_map(|slot| &slot.pods).filter(|other| other.owner == planned.pod.owner).count()
            };
            prop_assert!(planned.from[..2] == planned.to[..2] || in_zone_of(&planned.from) > in_zone_of(&planned.to));
            let before = Weights::default().imbalance(&cluster, &nodes);
            apply(&mut cluster, planned);
            prop_assert!(Weights::default().imbalance(&cluster, &nodes) < before);
        }
        let again = plan_for(&cluster, true);
        prop_assert!(again.moves.is_empty(), "{:?}", again.moves);
    }

    #[test]
    fn the_levels_parts_are_the_chain_rules_and_sum_to_the_whole(cluster in mixed_cluster()) {
        let (topology, cpu): (_, Weights) = (Topology::new(&cluster, cluster.ids(), &Settings::default().levels), "cpu=1".parse().unwrap());
        let parts = cpu.imbalance_by_level(&cluster, &topology);
        let whole = cpu.imbalance(&cluster, &cluster.ids().collect::<Vec<_>>());
        prop_assert!((parts.iter().map(|part| part.1).sum::<f64>() - whole).abs() < 1e-9);

        // Each level's part is the imbalance among the members of each group above it, weighted by the group's load.
        for (depth, (_, part)) in parts.iter().enumerate() {
            let within = |group: &crate::model::Group| {
                let groups = group.children.iter().map(|&child| (topology[child].load.cpu, topology[child].capacity.cpu));
                let nodes = group.nodes.iter().filter(|_| depth == 2).map(|&id| (cluster[id].load.cpu, cluster[id].allocatable.cpu));
                imbalance(groups.chain(nodes)) * group.load.cpu as f64 / topology[Topology::ROOT].load.cpu.max(1) as f64
            };
            prop_assert!((topology.at_depth(depth).map(within).sum::<f64>() - part).abs() < 1e-9);
        }
    }

    #[test]
    fn equal_pods_end_within_one_of_each_other_with_close_to_the_fewest_evictions(
        per_zone in 1..5usize,
        counts in prop::collection::vec(prop_oneof![1 => Just(0), 4 => 0..60usize], 16),
    ) {
        let nodes: Vec<_> = counts.iter().take(4 * per_zone).enumerate().map(|(index, &count)| (PLACES[index % 4], count)).collect();
        let cluster = equal(&nodes);
        let plan = plan_for(&cluster, true);
        let after = counts_after(cluster, &plan);
        let (least, most) = (*after.iter().min().unwrap(), *after.iter().max().unwrap());
        prop_assert!(most - least <= 1, "{after:?}");
        let excess: usize = nodes.iter().map(|node| node.1.saturating_sub(most)).sum();
        let deficit: usize = nodes.iter().map(|node| least.saturating_sub(node.1)).sum();
        prop_assert!(plan.moves.len() * 10 <= excess.max(deficit) * 11, "{} moves for {nodes:?}", plan.moves.len());
    }

    #[test]
    fn what_each_zone_can_mend_causes_no_move_between_zones(zones in prop::collection::vec((0..=20usize, 0..2usize), 4)) {
        let pair = |(&place, &(first, extra)): (&'static &str, &(usize, usize))| [(place, first), (place, 20 - first + extra)];
        let cluster = equal(&PLACES.iter().zip(&zones).flat_map(pair).collect::<Vec<_>>());
        let plan = plan_for(&cluster, true);
        prop_assert!(crossings(&plan).keys().all(|across| *across == "node"));
        prop_assert!(counts_after(cluster, &plan).iter().all(|count| [10, 11].contains(count)));
    }
}

#[test]
fn a_returned_node_is_filled_from_its_own_zone_then_its_region_then_beyond() {
    let cluster = equal(&[("e1", 0), ("e1", 12), ("e2", 12), ("e2", 12), ("w1", 12), ("w1", 12)]);
    let plan = plan_for(&cluster, false);
    assert_eq!(crossings(&plan), [("node", 2), ("zone", 4), ("region", 4)].into());
    assert_eq!([0, 2, 6].map(|index| plan.moves[index].reason.across()), ["node", "zone", "region"]);
}

#[test]
fn an_episode_needs_a_trigger_and_a_busy_node_but_then_runs_to_the_end() {
    let nearly_even = equal(&[("e1", 31), ("e1", 29)]);
    assert_eq!([false, true].map(|under_way| plan_for(&nearly_even, under_way).moves.len()), [0, 1]);

    let mut idle = equal(&[("e1", 10), ("e1", 0)]);
    assert_eq!(plan_for(&idle, false).moves.len(), 5);
    change(&mut idle, "e1-0", |node| node.allocatable.set(&Resource::Cpu, 21));
    change(&mut idle, "e1-0", |node| node.allocatable.set(&Resource::Memory, 21));
    assert!(plan_for(&idle, false).moves.is_empty());
}

#[test]
fn the_largest_pod_that_fits_under_the_mean_goes_first() {
    let mut cluster = equal(&[("e1", 0), ("e1", 0)]);
    ["e1-0", "e1-1"]
        .into_iter()
        .for_each(|name| change(&mut cluster, name, |node| *node = node_in("e1", (name == "e1-1").into(), 100)));
    [40, 20, 5, 5]
        .iter()
        .enumerate()
        .for_each(|(n, &size)| put(&mut cluster, &"e1-0".into(), replica("web", &n.to_string(), size)));
    assert_eq!(
        plan_for(&cluster, false).moves.iter().map(|planned| planned.pod.load.cpu).collect::<Vec<_>>(),
        [20, 5, 5]
    );
}

#[test]
fn a_pod_says_what_keeps_it_from_an_idle_node() {
    let mut cluster = equal(&[("e1", 10), ("e1", 0)]);
    change(&mut cluster, "e1-1", |node| node.allocatable.pods = 0);
    let plan = plan_for(&cluster, false);
    assert!(
        plan.moves.is_empty() && plan.stays.iter().all(|(_, stay)| *stay == Stay::NoFit(Misfit::Lacks(Resource::Pods)))
    );

    let taint = Taint { key: "k".into(), effect: "PreferNoSchedule".into(), ..Taint::default() };
    change(&mut cluster, "e1-1", |node| (node.allocatable.pods, node.taints) = (110, vec![taint.clone()]));
    assert!(plan_for(&cluster, false).stays.iter().all(|(_, stay)| *stay == Stay::Preference));
}

fn lose(cluster: &mut Cluster, names: &[&str]) {
    names.iter().for_each(|name| change(cluster, name, |node| node.health = Health::Unreachable));
}

#[test]
fn a_lost_nodes_work_stays_in_its_zone_while_that_is_in_the_band_and_then_in_its_region() {
    let mut cluster = equal(&[("e1", 10), ("e1", 10), ("e2", 10), ("e2", 10), ("e3", 9), ("w1", 10)]);
    lose(&mut cluster, &["e1-0"]);
    let plan = plan_for(&cluster, false);
    // The mean will be 59/5 pods, so the band ends just below 13.
    assert_eq!(crossings(&plan), [("node", 2), ("zone", 8)].into());
    assert_eq!(&*plan.moves[2].to, "e3-4");

    lose(&mut cluster, &["w1-5"]);
    assert_eq!(crossings(&plan_for(&cluster, false))["region"], 10);
}

#[test]
fn nothing_is_rescued_when_most_nodes_look_lost_or_against_a_users_toleration() {
    let mut cluster = equal(&[("e1", 0), ("e1", 2), ("e1", 2)]);
    lose(&mut cluster, &["e1-1", "e1-2"]);
    assert!(plan_for(&cluster, false).stays.iter().filter(|(_, stay)| *stay == Stay::ClusterInDoubt).count() == 4);

    let mut cluster = equal(&[("e1", 0), ("e1", 2), ("e1", 2)]);
    for seconds in [300, 600] {
        let mut pod = replica("web", &seconds.to_string(), 1);
        let key = Some("node.kubernetes.io/unreachable".into());
        let toleration = Toleration {
            key,
            operator: Some("Exists".into()),
            toleration_seconds: Some(seconds),
            ..Default::default()
        };
        Arc::make_mut(&mut pod.rules).tolerations.push(toleration);
        put(&mut cluster, &"e1-0".into(), pod);
    }
    lose(&mut cluster, &["e1-0"]);
    for default_toleration_seconds in [300, 600] {
        let settings = Settings { default_toleration_seconds, ..Settings::default() };
        let moves = plan(cluster.clone(), &Placer::default(), &settings, &situation(false)).moves;
        let rescued: Vec<_> = moves.iter().map(|planned| planned.pod.name.to_string()).collect();
        assert_eq!(rescued, [default_toleration_seconds.to_string()]);
    }
}

#[test]
fn a_move_that_went_astray_holds_up_no_rescue_but_a_refused_eviction_does() {
    let mut cluster = equal(&[("e1", 0), ("e1", 2), ("e1", 2)]);
    let pod = replica("web", "stranded", 1);
    let owners: HashSet<_> = [pod.workload().clone()].into_iter().collect();
    put(&mut cluster, &"e1-0".into(), pod);
    lose(&mut cluster, &["e1-0"]);
    let moves = |situation| plan(cluster.clone(), &Placer::default(), &Settings::default(), &situation).moves.len();
    assert_eq!(moves(Situation { astray: owners.clone(), ..situation(false) }), 1);
    assert_eq!(moves(Situation { refused: owners, ..situation(false) }), 0);
}

/// Returns the first second at which the plan has a move. `get_cluster` returns the cluster at each second.
fn find_first_move_second(cooling_down: &[&str], get_cluster: impl Fn(i64) -> Cluster) -> Option<i64> {
    let mut history = LoadHistory::default();
    let settings = Settings::default();
    (0..1500).step_by(5).find(|&second| {
        let cluster = get_cluster(second);
        let now = situation(false).now + jiff::SignedDuration::from_secs(second);
        let trends = history.record(&cluster, &settings, now);
        let cooling_down = cooling_down.iter().map(|&owner| owner.into()).collect();
        let situation = Situation { now, trends, cooling_down, ..Situation::default() };
        !plan(cluster, &Placer::default(), &settings, &situation).moves.is_empty()
    })
}

/// Two even nodes, of which the first also has another scheduler's pod from second 100 until `end_second`.
fn build_cluster_with_visitor(second: i64, end_second: i64, is_batch: bool) -> Cluster {
    let mut cluster = equal(&[("e1", 10), ("e1", 10)]);
    if (100..end_second).contains(&second) {
        let created = situation(false).now + Duration::from_secs(100);
        put(&mut cluster, &"e1-0".into(), Pod { ours: false, is_batch, created, ..pod("visitor", 8, 8) });
    }
    cluster
}

#[test]
fn load_moves_a_service_only_once_it_has_lasted() {
    let find_move = |end_second, is_batch| {
        find_first_move_second(&[], |second| build_cluster_with_visitor(second, end_second, is_batch))
    };
    assert_eq!(find_move(155, false), None);
    assert_eq!(find_move(i64::MAX, false), Some(160));
    assert_eq!(find_move(755, true), None);
    assert_eq!(find_move(i64::MAX, true), Some(760));
    assert_eq!(find_first_move_second(&["web"], |second| build_cluster_with_visitor(second, i64::MAX, false)), None);
}

#[test]
fn new_node_is_filled_at_once_despite_a_cooldown_and_a_new_leader_waits() {
    let with_new_node = |second| if second < 10 { equal(&[("e1", 10)]) } else { equal(&[("e1", 10), ("e1", 0)]) };
    assert_eq!(find_first_move_second(&["web"], with_new_node), Some(10));
    assert_eq!(find_first_move_second(&[], |_| equal(&[("e1", 10), ("e1", 0)])), Some(60));
}

#[test]
fn cordoned_node_that_keeps_its_pods_holds_back_moves_for_a_limited_time() {
    let mut cluster = equal(&[("e1", 10), ("e1", 0), ("e1", 1)]);
    change(&mut cluster, "e1-2", |node| node.cordoned = true);
    assert_eq!(find_first_move_second(&[], |_| cluster.clone()), Some(600));
}

#[test]
fn waiting_standby_moves_although_it_is_not_ready() {
    let mut cluster = equal(&[("e1", 0), ("e1", 0)]);
    for name in ["a", "b"] {
        let task = Some(Box::new(TaskPod { role: Role::Backup, main: Main::Running, ..TaskPod::default() }));
        let owner = Some(Owner { kind: OwnerKind::FaultTolerantJob, name: "job".into(), uid: "job".into() });
        put(&mut cluster, &"e1-0".into(), Pod { owner, task, ..pod(name, 1, 1) });
    }
    assert_eq!(plan_for(&cluster, false).moves.len(), 1);
}

#[test]
fn new_node_is_filled_without_emptying_its_neighbour_below_its_final_load() {
    let mut cluster = Cluster::default();
    let mut history = LoadHistory::default();
    let settings = Settings::default();
    for (index, (zone, replica_count, fixed_load)) in [("e1", 7, 8), ("e2", 4, 8), ("e2", 5, 0)].into_iter().enumerate()
    {
        let node = node_in(zone, index, 100);
        for number in 0..replica_count {
            put(&mut cluster, &node.name, replica("web", &format!("{index}-{number}"), 10));
        }
        put(&mut cluster, &node.name, pod(&format!("fixed-{index}"), fixed_load, fixed_load));
        cluster.put_node(node);
    }
    history.record(&cluster, &settings, Timestamp::UNIX_EPOCH);
    cluster.put_node(node_in("e1", 3, 100));
    let trends = history.record(&cluster, &settings, situation(false).now);
    let cooling_down = ["web".into()].into_iter().collect();
    let plan = plan(cluster, &Placer::default(), &settings, &Situation { trends, cooling_down, ..situation(false) });
    let sources: Vec<_> = plan.moves.iter().map(|planned| &*planned.from).collect();
    assert_eq!(sources, ["e1-0", "e1-0", "e1-0", "e2-2"]);
}
