use std::sync::Arc;

use proptest::prelude::*;

use super::*;
use crate::{
    api::Role,
    model::{FitCheck, Node, Owner, OwnerKind, Resource, TaskPod},
    testing::{node, pod, seeded},
};

fn choose(placer: &Placer, cluster: &Cluster, pod: &Pod) -> Option<String> {
    let fit = FitCheck::new(cluster, pod);
    placer.choose(cluster, pod, cluster.ids(), |id| fit.on(id).is_ok()).map(|id| cluster[id].name.to_string())
}

fn cluster(nodes: impl IntoIterator<Item = (Node, Pod)>) -> Cluster {
    let mut cluster = Cluster::default();
    for (node, load) in nodes {
        cluster.add_pod(&node.name, Arc::new(load));
        cluster.put_node(node);
    }
    cluster
}

fn task(placement: Placement, standby: Option<StandbyTicket>, size: i64) -> Pod {
    let role = if standby.is_some() { Role::Backup } else { Role::Primary };
    let task = TaskPod { role, ticket: Ticket { placement, standby, ..Ticket::default() }, ..TaskPod::default() };
    Pod { task: Some(Box::new(task)), ..pod("task", size, size) }
}

fn standby_of(primary_node: &str, size: i64) -> Pod {
    task(Placement::Drft, Some(StandbyTicket { primary_node: primary_node.into(), active_share: 0.0 }), size)
}

fn loaded(name: &str, zone: &str, percent: i64) -> (Node, Pod) {
    (node(name, zone, 100, 100), pod(name, percent, percent))
}

/// `Σ p·ln(p/q)` straight from its definition, averaged over CPU and memory.
fn imbalance_by_definition(cluster: &Cluster) -> f64 {
    let of = |resource: Resource| {
        let shares = |amount: &dyn Fn(&Slot) -> i64| {
            let total: i64 = cluster.ids().map(|id| amount(&cluster[id])).sum();
            cluster.ids().map(|id| amount(&cluster[id]) as f64 / total as f64).collect::<Vec<_>>()
        };
        let (p, q) = (shares(&|slot| slot.load.get(&resource)), shares(&|slot| slot.allocatable.get(&resource)));
        p.iter().zip(q).filter(|(p, _)| **p > 0.0).map(|(p, q)| p * (p / q).ln()).sum::<f64>()
    };
    (of(Resource::Cpu) + of(Resource::Memory)) / 2.0
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn the_chosen_node_is_the_best_by_brute_force(
        nodes in prop::collection::vec((prop_oneof![Just(8), 1..64i64], prop_oneof![Just(8), 1..64i64], 0..=100i64, 0..=100i64), 1..12),
        (cpu, memory) in (0..3000i64, 0..3000i64),
    ) {
        let cluster = cluster(nodes.iter().enumerate().map(|(index, &(cores, gibs, cpu_percent, memory_percent))| {
            let name = format!("n{index}");
            (node(&name, "a", cores * 1000, gibs * 1000), pod(&name, cores * 10 * cpu_percent, gibs * 10 * memory_percent))
        }));
        let (placer, pod) = (Placer::default(), pod("new", cpu, memory));
        let outcome = |id: NodeId| {
            let mut after = cluster.clone();
            after.add_pod(&cluster[id].name, Arc::new(pod.clone()));
            let Slot { load, allocatable, .. } = &after[id];
            let fullness = f64::max(load.cpu as f64 / allocatable.cpu as f64, load.memory as f64 / allocatable.memory as f64);
            (fullness, imbalance_by_definition(&after))
        };
        let feasible: Vec<_> = cluster.ids().map(outcome).filter(|(fullness, _)| *fullness <= 1.0).collect();

        let Some(chosen) = choose(&placer, &cluster, &pod) else {
            prop_assert!(feasible.is_empty());
            return Ok(());
        };
        let (fullness, imbalance) = outcome(cluster.id(&chosen).unwrap());
        if feasible.iter().any(|other| other.0 <= 0.8) {
            prop_assert!(fullness <= 0.8);
            prop_assert!(feasible.iter().all(|other| other.0 > 0.8 || imbalance <= other.1 + 1e-12));
        } else {
            prop_assert!(feasible.iter().all(|other| fullness <= other.0));
        }
        let fit = FitCheck::new(&cluster, &pod);
        prop_assert_eq!(placer.rank(&cluster, &pod, cluster.ids().filter(|&id| fit.on(id).is_ok()))[0].name, chosen);
    }
}

#[test]
fn a_primary_trades_load_against_safety_and_speed() {
    let mut cluster = cluster([loaded("idle", "a", 10), loaded("busy", "a", 20)]);
    let (placer, primary) = (Placer::default(), task(Placement::Drft, None, 5));
    assert_eq!(choose(&placer, &cluster, &primary).unwrap(), "idle");

    cluster.set_trust(cluster.id("idle").unwrap(), 0.5, false);
    assert_eq!(choose(&placer, &cluster, &primary).unwrap(), "busy");
    assert_eq!(choose(&placer, &cluster, &task(Placement::Entropy, None, 5)).unwrap(), "idle");

    cluster.put_node(Node { speed: 2.0, ..node("idle", "a", 100, 100) });
    assert_eq!(choose(&placer, &cluster, &primary).unwrap(), "idle");
}

#[test]
fn a_passive_share_holds_room_but_is_not_load_to_a_primary() {
    let cluster = cluster([(node("held", "a", 100, 100), standby_of("other", 50)), loaded("busy", "a", 20)]);
    assert_eq!(choose(&Placer::default(), &cluster, &task(Placement::Drft, None, 5)).unwrap(), "held");
    assert_eq!(choose(&Placer::default(), &cluster, &task(Placement::Drft, None, 55)).unwrap(), "busy");
}

#[test]
fn a_standby_leaves_its_primarys_zone_whenever_another_has_room_and_never_shares_its_node() {
    let cluster = cluster([loaded("a1", "a", 0), loaded("a2", "a", 50), loaded("b1", "b", 85)]);
    let choice = |size| choose(&Placer::default(), &cluster, &standby_of("a1", size));
    assert_eq!([10, 20, 60].map(choice), [Some("b1".into()), Some("a2".into()), None]);
}

#[test]
fn a_suspect_node_is_the_last_resort() {
    let mut cluster = cluster([loaded("suspect", "a", 0), loaded("full", "a", 90)]);
    cluster.set_trust(cluster.id("suspect").unwrap(), 1.0, true);
    assert_eq!(choose(&Placer::default(), &cluster, &pod("p", 5, 5)).unwrap(), "full");
    assert_eq!(choose(&Placer::default(), &cluster, &pod("p", 20, 20)).unwrap(), "suspect");
}

#[test]
fn ants_favour_a_fast_node_until_its_trail_has_worn() {
    let fast = (Node { speed: 1.3, ..node("fast", "a", 100, 100) }, pod("none", 0, 0));
    let (cluster, ant) = (cluster([fast, loaded("slow", "a", 0)]), task(Placement::AntColony, None, 1));
    let mut placer = Placer::default();
    let choices = [(); 4].map(|()| {
        let choice = choose(&placer, &cluster, &ant).unwrap();
        placer.placed(&ant, &choice.as_str().into());
        choice
    });
    assert_eq!(choices, ["fast", "fast", "fast", "slow"]);
}

#[test]
fn a_replica_goes_to_a_fuller_node_sooner_than_beside_its_sibling() {
    let owner = Owner { kind: OwnerKind::ReplicaSet, name: "web".into(), uid: "web".into() };
    let replica = |name| Pod { owner: Some(owner.clone()), ..pod(name, 1, 1) };
    let mut cluster = cluster([(node("empty", "a", 100, 100), replica("first")), loaded("full", "a", 50)]);
    let next = |cluster: &Cluster| choose(&Placer::default(), cluster, &replica("second")).unwrap();
    assert_eq!(next(&cluster), "full");
    cluster.remove_pod("empty", &"first".into());
    assert_eq!(next(&cluster), "empty");
    assert_eq!(cluster.hosts_of(&replica("second")).count(), 0);
}
