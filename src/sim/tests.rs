use super::*;
use crate::testing::{node, pod_from_yaml};

fn scenario(tasks: &str, outages: &[(&str, Seconds, Seconds)]) -> Scenario {
    let mut scenario = Scenario::default();
    for (name, zone) in [("a1", "a"), ("a2", "a"), ("b1", "b")] {
        scenario.cluster.put_node(node(name, zone, 4000, 4 << 30));
    }
    let spec = format!("{{podTemplate: {{spec: {{containers: [{{name: main, image: i}}]}}}}, tasks: [{tasks}]}}");
    let job = FaultTolerantJob::new("job", serde_saphyr::from_str(&spec).unwrap());
    scenario.jobs.extend((!tasks.is_empty()).then(|| SimJob::new(job).unwrap()));
    let outage = |&(name, at, length): &(&str, _, _)| Outage { node: scenario.cluster.id(name).unwrap(), at, length };
    scenario.outages.planned = outages.iter().map(outage).collect();
    scenario
}

fn run(scenario: &Scenario, mut choice: Choice) -> Report {
    simulate(scenario, &mut choice, &mut |_, _| {})
}

#[track_caller]
fn assert_finish(fields: &str, outages: &[(&str, Seconds, Seconds)], expected: Seconds) {
    let task = format!("{{name: a, command: [c], expectedDuration: 30s, {fields}}}");
    let finish = run(&scenario(&task, outages), Choice::AsWritten).finish_seconds.unwrap();
    assert!((finish - expected).abs() < 1e-6, "{fields}: {finish}");
}

#[test]
fn a_loss_costs_its_detection_and_the_work_that_no_backup_had_done() {
    let dies = [("a1", 20.0, f64::INFINITY)];
    assert_finish("", &[], 31.2);
    assert_finish("", &dies, 20.0 + 6.5 + 30.0);
    assert_finish("idempotent: true", &dies, 20.0 + 2.5 + 30.0);
    assert_finish("idempotent: true, backupLevel: 0.5", &dies, 20.0 + 2.5 + 15.0);
    assert_finish("idempotent: true, backupLevel: 1", &dies, 31.2);
    assert_finish("idempotent: true, backup: Cold", &dies, 20.0 + 2.5 + 31.2);
}

#[test]
fn a_default_task_with_no_standby_left_waits_for_kubernetes_or_for_its_node() {
    assert_finish("backup: Cold", &[("a1", 20.0, f64::INFINITY)], 20.0 + 350.0 + 31.2);
    assert_finish("", &[("a1", 20.0, f64::INFINITY), ("b1", 20.0, f64::INFINITY)], 20.0 + 350.0 + 31.2);
    assert_finish("backup: Cold", &[("a1", 20.0, 100.0)], 20.0 + 100.0 + 31.2);
    assert_finish("backup: Cold", &[("a1", 20.0, 100.0), ("a1", 50.0, 100.0)], 50.0 + 100.0 + 31.2);
}

#[test]
fn the_seed_decides_the_run_and_a_task_that_fits_nowhere_ends_it() {
    let tasks = "{name: a, command: [c], items: [1, 2, 3, 4, 5, 6], idempotent: true, resources: {requests: {cpu: 3}}}, \
                 {name: huge, command: [c], dependsOn: [a], resources: {requests: {cpu: 9}}}";
    let with_seed = |seed| {
        let mut scenario = scenario(tasks, &[]);
        let random = scenario.cluster.ids().map(|id| (id, 200.0)).collect();
        scenario.outages = Outages { random, repair: 30.0, seed, ..Outages::default() };
        run(&scenario, Choice::Drft)
    };
    assert_eq!(with_seed(1), with_seed(1));
    assert_ne!(with_seed(1), with_seed(2));
    assert_eq!((with_seed(1).finish_seconds, with_seed(1).stranded), (None, vec!["task huge: not enough cpu".into()]));
}

fn replica(index: usize, kind: &str, cpu: u32) -> crate::model::Pod {
    pod_from_yaml(&format!(
        "metadata: {{name: p{index}, ownerReferences: [{{apiVersion: apps/v1, kind: {kind}, name: w, uid: w, controller: true}}]}}\n\
         spec: {{schedulerName: evenkeel, containers: [{{name: c, resources: {{requests: {{cpu: {cpu}}}}}}}]}}"
    ))
}

#[test]
fn a_replica_takes_the_room_that_a_task_frees_and_a_stateful_one_waits_for_its_node() {
    let stranded = |kind| {
        let task = "{name: a, command: [c], items: [1, 2], expectedDuration: 10m, resources: {requests: {cpu: 3}}}";
        let mut scenario = scenario(task, &[("a1", 10.0, f64::INFINITY)]);
        scenario.pending.push(replica(0, kind, 3));
        run(&scenario, Choice::AsWritten).stranded
    };
    assert_eq!(stranded("ReplicaSet"), [""; 0]);
    assert_eq!(stranded("StatefulSet"), ["pod default/p0: is not replaced while a1 is down"]);
}

#[test]
fn replicas_leave_a_dead_zone_and_those_that_no_longer_fit_are_named() {
    let mut scenario = scenario("", &[("b1", 10.0, f64::INFINITY)]);
    scenario.pending.extend((0..9).map(|index| replica(index, "ReplicaSet", 1)));
    let report = run(&scenario, Choice::AsWritten);
    // Spreading over zones fills b1 with four, and the other zone has room for three of them.
    assert_eq!((report.moves, report.stranded.len()), (3, 1));
    assert!(report.stranded[0].ends_with("not enough cpu") && report.final_balance > 0.999);
}
