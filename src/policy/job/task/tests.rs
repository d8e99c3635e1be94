//! Single moves of the state machine. `tests/guarantees` explores their orders at random.

use std::{sync::Arc, time::Duration};

use evenkeel_shim::protocol::{Activity, Mode, Outputs, Report, Verdict};

use crate::{
    api::{FaultTolerantJob, JobStatus, Outcome, Protection, Role, TaskPhase},
    model::{Ending, Main, Pod, ProbeStop, TaskPod},
    policy::job::{
        Contact, Effects, Observed, Pipeline, Presence, advance,
        tests::{READY, job},
    },
    testing::pod,
};

/// A job whose pods are up as soon as it wants them. Each has a node of its own name.
struct Rig {
    job: FaultTolerantJob,
    seen: Observed,
    has_room: bool,
}

impl Rig {
    fn new(spec: &str) -> Self {
        Self { job: job(spec), seen: Observed::default(), has_room: true }
    }

    fn status(&self) -> &JobStatus {
        self.job.status.as_ref().unwrap()
    }

    fn step(&mut self) -> Effects {
        let pipeline = Pipeline::compile(&self.job).unwrap();
        let (status, effects) = advance(&self.job, &pipeline, &self.seen, &mut |_| self.has_room);
        for name in status.tasks.iter().flat_map(|task| &task.live).map(|attempt| attempt.pod.as_str()) {
            let task = Some(Box::new(TaskPod { main: Main::Running, ..TaskPod::default() }));
            let running = Pod { node: Some(name.into()), task, ..pod(name, 1, 1) };
            self.seen.pods.entry(name.into()).or_insert(running.into());
            self.seen.nodes.entry(name.into()).or_insert(READY);
        }
        self.job.status = Some(status);
        effects
    }

    fn settled(mut self) -> Self {
        (0..3).for_each(|_| drop(self.step()));
        self
    }

    fn report(&mut self, entry: usize, role: Role, report: Report) {
        let uid = self.status().tasks[entry].attempt(role).unwrap().pod.as_str().into();
        self.seen
            .contacts
            .insert(uid, Contact { report: Some(report), presence: Presence::Heard, unheard_for: Duration::ZERO });
    }

    /// Changes what the kubelet reports about the first task's pod with `role`.
    fn edit_pod(&mut self, role: Role, edit: impl FnOnce(&mut TaskPod)) {
        let name = self.status().tasks[0].attempt(role).unwrap().pod.clone();
        edit(Arc::make_mut(self.seen.pods.get_mut(name.as_str()).unwrap()).task.as_mut().unwrap());
    }

    fn end(&mut self, entry: usize, role: Role, verdict: Verdict) {
        self.report(entry, role, Report { activity: Activity::Ended(verdict), ..Report::default() });
    }
}

#[test]
fn a_job_that_is_suspended_as_its_pod_comes_up_never_starts_the_command() {
    let mut rig = Rig::new("tasks: [{name: a}]");
    rig.step();
    rig.job.spec.suspend = true;
    rig.step();
    assert_eq!(rig.status().tasks[0].live, []);
}

#[test]
fn of_standbys_that_keep_failing_only_the_first_keeps_its_pod() {
    let mut rig = Rig::new("tasks: [{name: a, idempotent: true, backupLevel: 1}]").settled();
    let primary = rig.status().tasks[0].live[0].pod.clone();
    rig.seen.nodes.get_mut(primary.as_str()).unwrap().cordoned = true;
    for _ in 0..3 {
        rig.end(0, Role::Backup, Verdict::Failed("the lock is taken".into()));
        rig.step();
        rig.seen.now += Duration::from_secs(3600);
        rig = rig.settled();
    }
    let outcomes = Vec::from_iter(rig.status().tasks[0].history.iter().map(|past| past.outcome));
    assert_eq!(outcomes, [Outcome::Failed, Outcome::Removed, Outcome::Removed]);
}

#[test]
fn a_cordon_does_not_start_a_backup_whose_level_was_set_to_0() {
    let mode_under_a_cordon = |fields: &str| {
        let mut rig = Rig::new(&format!("tasks: [{{name: a, idempotent: true, {fields}}}]")).settled();
        let primary = rig.status().tasks[0].live[0].pod.clone();
        rig.seen.nodes.get_mut(primary.as_str()).unwrap().cordoned = true;
        rig.settled().status().tasks[0].attempt(Role::Backup).unwrap().orders.mode
    };
    assert_eq!(["", "backupLevel: 0"].map(mode_under_a_cordon), [Mode::Ahead(1.0), Mode::Hold]);
}

#[test]
fn a_broken_path_between_the_pods_is_not_held_against_the_standbys_node() {
    let suspects = |misses_primary| {
        let mut rig = Rig::new("tasks: [{name: a}]").settled();
        rig.report(0, Role::Primary, Report { standby_lost: Some(2), ..Report::default() });
        rig.report(0, Role::Backup, Report { misses_primary, ..Report::default() });
        rig.step().suspects.len()
    };
    assert_eq!([true, false].map(suspects), [0, 1]);
}

#[test]
fn a_job_is_protected_again_once_its_unprotected_task_has_ended() {
    let is_protected = |rig: &Rig| rig.status().conditions.iter().any(|c| c.type_ == "Protected" && c.status == "True");
    let mut rig = Rig { has_room: false, ..Rig::new("tasks: [{name: a}, {name: b, dependsOn: [a]}]") }.settled();
    assert!(!is_protected(&rig));
    rig.has_room = true;
    rig.end(0, Role::Primary, Verdict::Succeeded(Outputs::new()));
    assert!(is_protected(&rig.settled()));
}

#[test]
fn outputs_and_inputs_past_their_limits_fail_the_task_and_say_so() {
    let failure_after = |items: usize| {
        let tasks = format!("{{name: a, backup: Cold, items: {:?}}}", vec![1; items]);
        let mut rig = Rig::new(&format!("tasks: [{tasks}, {{name: b, inputs: [{{name: X, task: a, output: o}}]}}]"));
        rig = rig.settled();
        for entry in 0..items {
            rig.end(entry, Role::Primary, Verdict::Succeeded([("o".into(), "x".repeat(1900))].into()));
        }
        rig.step();
        rig.status().tasks.iter().find(|task| task.phase == TaskPhase::Failed)?.message.clone()
    };
    assert_eq!(failure_after(60), None);
    assert_eq!(failure_after(70).unwrap(), "input X is over the limit of 120 KiB");
    assert_eq!(failure_after(110).unwrap(), "the job's outputs are over their limit of 200 KiB");
}

#[test]
fn ambiguous_verdict_waits_for_the_kubelet_to_report_an_eviction() {
    let success = Verdict::Succeeded(Outputs::new());
    let cases = [
        (Some(ProbeStop::Marked), Verdict::StoppedByKubelet, false, Outcome::Failed),
        (Some(ProbeStop::Marked), Verdict::StoppedByKubelet, true, Outcome::Lost),
        (Some(ProbeStop::Unmarked), Verdict::Terminated, false, Outcome::Failed),
        (None, success.clone(), false, Outcome::Succeeded),
        (None, success, true, Outcome::Lost),
    ];
    for (probe_stop, verdict, is_evicted, expected) in cases {
        let mut rig = Rig::new("tasks: [{name: a, backup: Cold}]").settled();
        rig.edit_pod(Role::Primary, |pod| {
            pod.probe_stop = probe_stop;
            pod.has_unwrapped_hook = probe_stop.is_none();
        });
        rig.end(0, Role::Primary, verdict.clone());
        assert!(rig.step().wake_at.is_some() && rig.status().tasks[0].history.is_empty());
        rig.edit_pod(Role::Primary, |pod| {
            pod.main = Main::Ended(Ending { verdict: Some(verdict.clone()), at: None });
            pod.is_status_final = true;
            pod.disrupted = is_evicted;
        });
        rig.step();
        assert_eq!(rig.status().tasks[0].history[0].outcome, expected, "{probe_stop:?}, {verdict:?}, {is_evicted}");
    }
}

#[test]
fn standby_that_never_starts_is_replaced_on_another_node() {
    let mut rig = Rig::new("tasks: [{name: a}]");
    rig.step();
    rig.step();
    rig.edit_pod(Role::Backup, |pod| pod.main = Main::Waiting(None));
    rig = rig.settled();
    assert_eq!(rig.status().tasks[0].protection, Some(Protection::Unprotected));
    let standby = rig.status().tasks[0].attempt(Role::Backup).unwrap().clone();
    rig.seen.pod_warnings.insert(standby.pod.as_str().into(), "FailedMount: timeout".into());

    rig.seen.now += Duration::from_secs(60);
    assert_eq!(rig.step().suspects, standby.node.as_slice());
    let reason = rig.status().tasks[0].protection_reason.as_deref();
    assert_eq!(reason, Some("its standby did not start in time: FailedMount: timeout"));
    rig.seen.now += Duration::from_secs(15);
    assert_eq!(rig.settled().status().tasks[0].protection, Some(Protection::Waiting));
}

#[test]
fn primary_that_stays_silent_on_a_ready_node_is_disarmed_once() {
    let mut rig = Rig::new("tasks: [{name: a}]").settled();
    rig.report(0, Role::Primary, Report::default());
    let primary = rig.status().tasks[0].live[0].pod.as_str().into();
    for silent_seconds in (0..300).step_by(10) {
        rig.report(0, Role::Backup, Report::default());
        rig.seen.now = jiff::Timestamp::from_second(silent_seconds).unwrap();
        let contact = rig.seen.contacts.get_mut(&primary).unwrap();
        contact.presence = if silent_seconds == 0 { Presence::Heard } else { Presence::Silent };
        contact.unheard_for = Duration::from_secs(silent_seconds.unsigned_abs());
        rig = rig.settled();
    }
    let history: Vec<_> =
        rig.status().tasks[0].history.iter().map(|past| (past.number, past.ended.seconds())).collect();
    assert_eq!(history, [(2, 70.0)]);
}
