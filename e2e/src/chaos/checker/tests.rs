use serde_json::json;

use super::*;

fn ticking(from: u32, to: u32) -> Vec<f64> {
    (from * 10..=to * 10).map(|tenth| f64::from(tenth) / 10.0).collect()
}

/// Attempt 1 freezes with its node at 5 s, and ticks once more at the thaw at 20 s. Attempt 2 wins.
fn sound() -> Record {
    let live = json!({"attempts": 2, "live": [{"number": 1, "node": "a"}, {"number": 2, "node": "b"}]});
    let won = json!({"attempts": 2, "phase": "Succeeded", "winner": 2, "outputs": {"by": "2"}});
    let task = Task {
        versions: vec![Version { seen: 0.0, object: live }, Version { seen: 18.0, object: won }],
        ticks: [(1, [ticking(0, 5), vec![20.1]].concat()), (2, ticking(12, 17))].into(),
        done: [(2, vec![17.0])].into(),
        ..Task::default()
    };
    let freeze = Blow { trouble: Trouble::Freeze, node: "a".into(), began: 5.0, healing: 20.0, healed: 20.2 };
    Record { tasks: [("t".into(), task)].into(), blows: vec![freeze], ..Record::default() }
}

fn rules_broken_by(change: impl FnOnce(&mut Task, &mut Record)) -> Vec<&'static str> {
    let mut record = sound();
    let mut task = record.tasks.remove("t").unwrap();
    change(&mut task, &mut record);
    record.tasks.insert("t".into(), task);
    check(&record).into_iter().map(|violation| violation.rule).collect()
}

#[test]
fn an_overlap_is_excused_only_for_an_instant_after_a_thaw() {
    assert!(rules_broken_by(|_, _| ()).is_empty());
    assert_eq!(rules_broken_by(|task, _| task.ticks.get_mut(&1).unwrap().extend(ticking(21, 22))), ["no overlap"]);
    assert_eq!(rules_broken_by(|_, record| record.blows[0].trouble = Trouble::Partition), ["one result", "no overlap"]);
}

#[test]
fn a_wrong_result_or_a_spent_retry_is_caught() {
    assert_eq!(rules_broken_by(|task, _| task.versions[1].object["outputs"]["by"] = "1".into()), ["one result"]);
    assert_eq!(rules_broken_by(|task, _| task.versions[1].object["failures"] = 1.into()), ["losses are free"]);
    let child_of_loser = |task: &mut Task, record: &mut Record| {
        record.tasks.insert("parent".into(), sound().tasks.remove("t").unwrap());
        (task.spec, task.saw) = (json!({"inputs": [{"task": "parent"}]}), [(2, vec![1.0])].into());
        task.versions[0].object["attempts"] = Value::Null;
    };
    assert_eq!(rules_broken_by(child_of_loser), ["one result"]);
}

#[test]
fn work_that_an_outage_stops_or_loses_is_caught() {
    let outage = Blow { trouble: Trouble::ApiOutage, node: "control".into(), began: 4.0, healing: 11.0, healed: 11.0 };
    assert_eq!(rules_broken_by(|_, record| record.blows.push(outage)), ["outages stop nothing"]);
    let lost = |task: &mut Task, record: &mut Record| {
        task.done.insert(1, vec![5.0]);
        task.ticks.insert(1, ticking(0, 5));
        record.blows.clear();
    };
    assert_eq!(rules_broken_by(lost), ["outages repeat nothing"]);
}

#[test]
fn the_second_eviction_at_once_breaks_the_budget() {
    let version = |name: usize, deleted: Option<&str>| {
        let ready = json!({"conditions": [{"type": "Ready", "status": "True"}]});
        let metadata = json!({"name": name.to_string(), "deletionTimestamp": deleted});
        Version { seen: 0.0, object: json!({"metadata": metadata, "status": ready}) }
    };
    let versions =
        (0..=LEAST_READY).map(|name| version(name, None)).chain([0, 1].map(|name| version(name, Some("now"))));
    let broken = broken_budgets(&versions.collect::<Vec<_>>());
    assert_eq!(broken.iter().map(|violation| &violation.subject).collect::<Vec<_>>(), ["1"]);
}
