//! What outlives a release: stored statuses and annotations, and the messages of shims that run through an upgrade.
//! Each sample must read and write back whole. Add samples for new fields, and never change one.

use evenkeel_shim::{
    protocol::{Permit, Reply, Report},
    settings::PreStopAction,
};
use serde::{Serialize, de::DeserializeOwned};
use serde_json::{Value, json};

use crate::{
    api::{JobStatus, names::Ticket},
    policy::safety::SafetyRecord,
};

#[track_caller]
fn assert_opens_whole<T: Serialize + DeserializeOwned>(sample: &str) {
    let stored: Value = serde_saphyr::from_str(sample).unwrap();
    assert_eq!(json!(serde_json::from_value::<T>(stored.clone()).unwrap()), stored);
}

#[test]
fn a_status_of_0_1_opens_whole() {
    assert_opens_whole::<JobStatus>(
        "
phase: Running
message: a message
succeeded: 1/2
failovers: 1
startTime: &t 2027-01-01T00:00:00Z
activeSince: *t
completionTime: *t
reruns: 1
conditions: [{type: Protected, status: 'True', reason: Protected, message: m, lastTransitionTime: *t}]
tasks:
  - name: a
    item: 0
    phase: Succeeded
    winner: 2
    outputs: {rows: '42'}
    attempts: 2
    history:
      - 1 Lost node=a created=0 started=1 ended=9.1
      - 2 Succeeded node=b standby=0.4 started=1.6 promoted=9.1 ended=30
  - name: b
    phase: Running
    message: a message
    level: 0.5
    protection: Working
    protectionReason: a reason
    attempts: 3
    failures: 1
    losses: 1
    notBefore: *t
    standbyNotBefore: *t
    permitOutstanding: true
    live:
      - {number: 1, role: replaced, pod: p1, created: *t, replaced: *t, ending: *t, stopping: TimedOut}
      - {number: 2, role: primary, pod: p2, uid: u, node: a, created: *t, scheduled: *t, started: *t, promoted: *t,
         heard: true, armedBy: 3, wait: OwnPermit, orders: {sequence: 2, mode: {run: OwnPermit}, standby: 3}}
      - {number: 3, role: backup, pod: p3, created: *t, paused: true, progress: 0.5,
         orders: {sequence: 1, mode: {ahead: 0.5}}}
",
    );
}

#[test]
fn a_safety_record_and_a_ticket_of_0_1_open_whole() {
    assert_opens_whole::<SafetyRecord>("a: {kept: 2.5, lost: 0.5, at: 1798761600}");
    assert_opens_whole::<Ticket>(
        "{number: 2, item: 1, placement: DRFT, work: 0.5, data: 0.5, standby: {primaryNode: a, activeShare: 0.5}}",
    );
}

#[test]
fn a_shim_of_0_1_is_understood_and_understands() {
    let door = "door: {address: '10.0.0.1:7947', secret: s}";
    for report in [
        "activity: Running, progress: 0.5, armedBy: 2, standbyLost: 2, primary: Unheard",
        &format!("activity: Paused, primary: Lapsed, missesPrimary: true, {door}"),
        "activity: {Ended: {succeeded: {rows: '42'}}}, primary: Heard",
        "activity: {Ended: {failed: why}}, primary: Silent",
        "activity: {Ended: terminated}, primary: Finished",
    ] {
        assert_opens_whole::<Report>(&format!("{{beat: 1, {report}}}"));
    }
    for mode in ["hold", "{ahead: 0.5}", "{run: Nothing}", "{run: LongestPermit}", "die"] {
        assert_opens_whole::<Reply>(&format!("{{orders: {{sequence: 1, mode: {mode}, standby: 2}}, {door}}}"));
    }
    assert_opens_whole::<Permit>(
        "{standby: 2, sent: {secs: 9, nanos: 1}, length: {secs: 6, nanos: 0}, finished: false}",
    );
}

#[test]
fn fields_added_since_0_1_open_whole() {
    assert_opens_whole::<JobStatus>(
        "{observedGeneration: 2, phase: Running, succeeded: 0/1, failovers: 0, startTime: &t 2027-01-01T00:00:00Z,
          activeSince: *t, tasks: [{name: a, phase: Running, standbyFailures: 1,
          live: [{number: 1, role: primary, pod: p, created: *t, exited: *t}]}]}",
    );
    assert_opens_whole::<Ticket>("{number: 1, placement: DRFT, cold: true}");
    assert_opens_whole::<Report>("{beat: 1, activity: {Ended: stoppedByKubelet}, primary: Unheard}");
    for action in [
        "sleep: {seconds: 5}",
        "exec: {program: sh, arguments: [-c, ':']}",
        "httpGet: {port: 80, path: /stop, headers: [[name, value]]}",
    ] {
        assert_opens_whole::<PreStopAction>(action);
    }
}
