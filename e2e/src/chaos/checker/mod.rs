//! The guarantees, as pure checks of a record.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    faults::{Blow, Trouble},
    history::{Record, Task, Version},
    workload::{LEAST_READY, PLANTED},
};

/// Tasks tick ten times a second. A longer gap than this is a pause, and not a busy machine.
const PAUSE: f64 = 3.0;
/// How long a thawed attempt may run on beside its successor.
const THAW: f64 = 1.0;
/// A budget is enforced on a count of ready pods that lags by this much at most.
const BUDGET_LAG: f64 = 3.0;

#[derive(Debug)]
pub struct Violation {
    pub rule: &'static str,
    pub subject: String,
    pub detail: String,
}

type Check = fn(&Task, &Record) -> Option<String>;

pub fn check(record: &Record) -> Vec<Violation> {
    let checks: [(&str, Check); 7] = [
        ("one result", result_changes),
        ("one result", child_sees_a_loser),
        ("one result", loser_is_resumed),
        ("no overlap", overlap),
        ("losses are free", is_unsuccessful),
        ("outages stop nothing", pauses_in_an_outage),
        ("outages repeat nothing", finished_work_is_lost),
    ];
    let mut found = Vec::new();
    for (name, task) in &record.tasks {
        for (rule, check) in checks {
            found.extend(check(task, record).map(|detail| Violation { rule, subject: name.clone(), detail }));
        }
    }
    found.extend(broken_budgets(&record.replicas));
    let left = |what: &String| Violation { rule: "nothing is left", subject: what.clone(), detail: "is left".into() };
    found.extend(record.leftovers.iter().map(left));
    found
}

/// The winner's number, and when the watch first showed it.
fn win(task: &Task) -> Option<(u32, f64)> {
    task.versions.iter().find_map(|version| Some((version.object["winner"].as_u64()? as u32, version.seen)))
}

fn is_fenced(task: &Task) -> bool {
    task.spec["idempotent"] != true || task.spec["name"] == PLANTED
}

/// The faults of the node that an attempt ran on.
fn blows_to<'a>(task: &'a Task, attempt: u32, record: &'a Record) -> impl Iterator<Item = &'a Blow> {
    let live = task.versions.iter().filter_map(|version| version.object["live"].as_array()).flatten();
    let node = live.filter(|live| live["number"] == attempt).find_map(|live| live["node"].as_str());
    record.blows.iter().filter(move |blow| Some(blow.node.as_str()) == node)
}

/// The ticks before and after each pause.
fn pauses(ticks: &[f64]) -> impl Iterator<Item = (f64, f64)> {
    ticks.windows(2).map(|pair| (pair[0], pair[1])).filter(|(before, after)| after - before > PAUSE)
}

fn result_changes(task: &Task, _: &Record) -> Option<String> {
    let (winner, _) = win(task)?;
    if !task.done.contains_key(&winner) {
        return Some(format!("attempt {winner} won without finishing"));
    }
    let mut since = task.versions.iter().map(|version| &version.object).skip_while(|entry| entry["winner"].is_null());
    let other =
        since.find(|entry| entry["winner"] != winner || entry["outputs"]["by"] != winner.to_string().as_str())?;
    Some(format!("attempt {winner} won, and then the status was {other}"))
}

fn child_sees_a_loser(task: &Task, record: &Record) -> Option<String> {
    let parent = record.tasks.get(task.spec["inputs"][0]["task"].as_str()?)?;
    let mut together = task.versions.iter().zip(&parent.versions).map(|(own, theirs)| (&own.object, &theirs.object));
    if together.any(|(own, theirs)| !own["attempts"].is_null() && theirs["winner"].is_null()) {
        return Some("it started before its parent had a winner".into());
    }
    let (winner, _) = win(parent)?;
    let (attempt, saw) = task.saw.iter().find(|(_, saw)| **saw != [f64::from(winner)])?;
    Some(format!("attempt {attempt} saw {saw:?}, and the winner is {winner}"))
}

fn loser_is_resumed(task: &Task, record: &Record) -> Option<String> {
    let (winner, won) = win(task)?;
    task.ticks.iter().filter(|(attempt, _)| **attempt != winner).find_map(|(&attempt, ticks)| {
        let is_thaw = |at: f64| blows_to(task, attempt, record).any(|blow| is_just_after_thaw(blow, at));
        let (_, resumed) = pauses(ticks).find(|&(_, after)| after > won + THAW && !is_thaw(after))?;
        Some(format!("attempt {attempt} was resumed {:.1} s after it had lost", resumed - won))
    })
}

fn is_just_after_thaw(blow: &Blow, tick: f64) -> bool {
    blow.trouble == Trouble::Freeze && (blow.healing..blow.healed + THAW).contains(&tick)
}

/// For each attempt, its ticks from after a later attempt had started.
fn late_ticks(task: &Task) -> impl Iterator<Item = (u32, &[f64])> {
    task.ticks.iter().filter(|_| is_fenced(task)).filter_map(|(&attempt, ticks)| {
        let successor = task.ticks.range(attempt + 1..).map(|(_, later)| later[0]).min_by(f64::total_cmp)?;
        Some((attempt, &ticks[ticks.partition_point(|&tick| tick <= successor)..])).filter(|(_, late)| !late.is_empty())
    })
}

fn overlap(task: &Task, record: &Record) -> Option<String> {
    late_ticks(task).find_map(|(attempt, late)| {
        let is_thaw = |blow: &Blow| late.iter().all(|&tick| is_just_after_thaw(blow, tick));
        let is_excused = span(late) < THAW && blows_to(task, attempt, record).any(is_thaw);
        (!is_excused).then(|| format!("attempt {attempt} ran beside a later one for {:.1} s", span(late)))
    })
}

/// A tick stands for the tenth of a second that follows it.
fn span(ticks: &[f64]) -> f64 {
    ticks[ticks.len() - 1] - ticks[0] + 0.1
}

pub fn thaw_overlap(record: &Record) -> f64 {
    let tasks = record.tasks.values().filter(|task| overlap(task, record).is_none());
    tasks.flat_map(late_ticks).map(|(_, late)| span(late)).fold(0.0, f64::max)
}

/// No task has a retry to spend, and none has a fault of its own.
fn is_unsuccessful(task: &Task, _: &Record) -> Option<String> {
    let last = task.last();
    (last["phase"] != "Succeeded" || !last["failures"].is_null()).then(|| format!("it ended as {last}"))
}

fn pauses_in_an_outage(task: &Task, record: &Record) -> Option<String> {
    let outages = record.blows.iter().filter(|blow| blow.trouble.is_outage() && is_fenced(task));
    outages.flat_map(|outage| task.ticks.iter().map(move |log| (outage, log))).find_map(|(outage, (attempt, ticks))| {
        let last = *ticks.last()?;
        let for_good = (!task.done.contains_key(attempt)).then_some(last);
        let mut stops = pauses(ticks).map(|(before, _)| before).chain(for_good);
        let stop = stops.find(|stop| (outage.began..outage.healing - PAUSE).contains(stop))?;
        Some(format!("attempt {attempt} stopped {:.1} s into an {:?}", stop - outage.began, outage.trouble))
    })
}

/// A result may be lost only with its node.
fn finished_work_is_lost(task: &Task, record: &Record) -> Option<String> {
    let (winner, won) = win(task).filter(|_| is_fenced(task))?;
    let is_excused = |attempt: u32, done: f64| {
        blows_to(task, attempt, record).any(|blow| blow.began < won && done < blow.healed + PAUSE)
    };
    let (attempt, _) = task.done.iter().find(|&(&attempt, done)| attempt != winner && !is_excused(attempt, done[0]))?;
    Some(format!("attempt {attempt} finished on a healthy node, and attempt {winner} won"))
}

/// A ready replica may be removed only if enough others are ready, unless Kubernetes itself gave up its node.
fn broken_budgets(versions: &[Version]) -> Vec<Violation> {
    let has = |pod: &Value, field: &str, value: &str| {
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        conditions.any(|condition| condition[field] == value && condition["status"] == "True")
    };
    // When each replica that is not being deleted stopped being ready.
    let (mut ready_until, mut found) = (BTreeMap::new(), Vec::new());
    for Version { seen, object: pod } in versions {
        let name = pod["metadata"]["name"].as_str().unwrap_or_default();
        if pod["metadata"]["deletionTimestamp"].is_null() {
            let until = ready_until.entry(name).or_insert(f64::MIN);
            *until = if has(pod, "type", "Ready") { f64::MAX } else { until.min(*seen) };
        } else if ready_until.remove(name) == Some(f64::MAX) && !has(pod, "reason", "DeletionByTaintManager") {
            let others = ready_until.values().filter(|&&until| until > seen - BUDGET_LAG).count();
            let detail = format!("was removed with only {others} others ready");
            found.extend((others < LEAST_READY).then(|| Violation {
                rule: "budgets hold",
                subject: name.into(),
                detail,
            }));
        }
    }
    found
}

#[cfg(test)]
mod tests;
