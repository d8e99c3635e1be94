use super::*;
use crate::protocol::{Outputs, Witness};

fn at(seconds: f64) -> Uptime {
    Uptime(Duration::from_secs_f64(seconds))
}

fn orders(sequence: u32, mode: Mode, standby: Option<u32>) -> Orders {
    Orders { sequence, mode, standby }
}

/// A running primary and its standby, with a permit requested at `seconds` and granted half a second later.
fn armed_pair(seconds: f64) -> (Machine, Machine) {
    let (mut primary, mut standby) = (Machine::new(false, None), Machine::new(false, None));
    primary.obey(at(0.0), orders(1, Mode::Run(Wait::Nothing), Some(2)));
    assert_eq!(primary.tick(at(0.0)), Some(Action::Start));
    primary.tick(at(seconds));
    renew(&mut primary, &mut standby, seconds);
    (primary, standby)
}

fn renew(primary: &mut Machine, standby: &mut Machine, seconds: f64) {
    let request = primary.request_permit(at(seconds)).unwrap();
    primary.accept_permit(&standby.grant_permit(at(seconds + 0.5), request).unwrap());
}

/// Returns the requests that `primary` sends from `start` until `end`, in seconds.
fn send_unanswered_requests(primary: &mut Machine, start: f64, end: f64) -> Vec<Permit> {
    let times = std::iter::successors(Some(start), |time| Some(time + 0.05)).take_while(|time| *time < end);
    times.filter_map(|time| primary.request_permit(at(time))).collect()
}

#[test]
fn nothing_runs_without_orders() {
    assert_eq!(Machine::new(true, None).tick(at(1000.0)), None);
}

#[test]
fn an_armed_primary_stops_when_its_permit_ends_and_resumes_with_a_fresh_one() {
    let (mut primary, mut standby) = armed_pair(1.0);
    assert_eq!(primary.report(at(2.0)).armed_by, Some(2));
    assert_eq!(primary.deadline(), Some(at(7.0)));
    assert_eq!(primary.tick(at(6.9)), None);
    assert_eq!(primary.tick(at(7.0)), Some(Action::Stop));
    renew(&mut primary, &mut standby, 9.0);
    assert_eq!(primary.tick(at(9.5)), Some(Action::Resume));
}

#[test]
fn permits_grow_to_a_tenth_of_the_running_time_and_at_most_a_minute() {
    assert_eq!(armed_pair(200.0).0.deadline(), Some(at(220.0)));
    assert_eq!(armed_pair(5000.0).0.deadline(), Some(at(5060.0)));
}

#[test]
fn a_promoted_standby_grants_no_more_and_waits_out_its_permit() {
    let (mut primary, mut standby) = armed_pair(1.0);
    assert_eq!(standby.report(at(5.0)).primary, Witness::Silent);
    standby.obey(at(5.0), orders(2, Mode::Run(Wait::OwnPermit), None));
    assert_eq!(standby.grant_permit(at(5.0), primary.request_permit(at(5.0)).unwrap()), None);
    assert_eq!(standby.tick(at(8.4)), None);
    assert_eq!(standby.tick(at(8.5)), Some(Action::Start));
}

#[test]
fn a_disarmed_primary_runs_on_and_ignores_older_orders() {
    let (mut primary, _) = armed_pair(1.0);
    send_unanswered_requests(&mut primary, 2.0, 3.5);
    assert_eq!(primary.report(at(3.5)).standby_lost, Some(2));
    primary.obey(at(4.0), orders(3, Mode::Run(Wait::Nothing), None));
    primary.obey(at(4.0), orders(2, Mode::Hold, Some(2)));
    assert_eq!(primary.tick(at(100.0)), None);
    assert_eq!(primary.report(at(100.0)).armed_by, None);
}

#[test]
fn a_share_is_measured_by_progress_before_the_clock() {
    let mut backup = Machine::new(true, Some(Duration::from_secs(10)));
    backup.obey(at(0.0), orders(1, Mode::Ahead(0.5), None));
    assert_eq!(backup.tick(at(0.0)), Some(Action::Start));
    assert_eq!(backup.clone().tick(at(5.0)), Some(Action::Stop));
    backup.progressed(0.4);
    assert_eq!(backup.tick(at(20.0)), None);
    backup.progressed(0.5);
    assert_eq!(backup.tick(at(21.0)), Some(Action::Stop));
}

#[test]
fn a_task_that_is_not_idempotent_never_works_ahead() {
    let mut backup = Machine::new(false, Some(Duration::from_secs(10)));
    backup.obey(at(0.0), orders(1, Mode::Ahead(1.0), None));
    assert_eq!(backup.tick(at(0.0)), None);
}

#[test]
fn a_terminated_task_has_no_result_whatever_its_exit_code() {
    let (mut primary, _) = armed_pair(1.0);
    primary.terminate(StopSignal::Delivered);
    assert_eq!(primary.tick(at(2.0)), None, "it gets its grace period");
    assert_eq!(primary.tick(at(7.0)), Some(Action::Kill), "but not beyond its permit");
    primary.exited(Verdict::Succeeded(Outputs::new()));
    assert_eq!(primary.activity(), &Activity::Ended(Verdict::Terminated));
}

#[test]
fn a_standby_remembers_that_its_primary_finished() {
    let (mut primary, mut standby) = armed_pair(1.0);
    primary.exited(Verdict::Succeeded(Outputs::new()));
    renew(&mut primary, &mut standby, 1.6);
    assert_eq!(standby.report(at(100.0)).primary, Witness::Finished);
}

#[test]
fn when_the_path_breaks_the_standby_says_so_before_its_primary_gives_up_on_it() {
    let (mut primary, mut standby) = armed_pair(1.0);
    let request = primary.request_permit(at(2.0)).unwrap();
    primary.accept_permit(&standby.grant_permit(at(2.0), request).unwrap());
    send_unanswered_requests(&mut primary, 3.0, 4.2);
    let said = |now| (standby.report(at(now)).misses_primary, primary.report(at(now)).standby_lost);
    assert_eq!([3.5, 4.2, 4.5].map(said), [(false, None), (true, None), (true, Some(2))]);
}

#[test]
fn lease_expires_at_the_standby_when_only_its_grants_are_lost() {
    let (mut primary, mut standby) = armed_pair(1.0);
    for request in send_unanswered_requests(&mut primary, 2.0, 9.5) {
        standby.grant_permit(request.sent, request);
    }
    assert_eq!(primary.tick(at(9.5)), Some(Action::Stop));
    assert_eq!(standby.report(at(9.5)).primary, Witness::Lapsed);

    // The first answered probe is followed by a full request.
    renew(&mut primary, &mut standby, 10.0);
    assert_eq!(primary.tick(at(10.5)), None);
    renew(&mut primary, &mut standby, 10.5);
    assert_eq!(primary.tick(at(11.0)), Some(Action::Resume));
}

#[test]
fn starved_primary_blames_no_standby_and_stops_further_ahead_of_it() {
    let (mut primary, mut standby) = armed_pair(1.0);
    primary.record_scheduling_delay(at(3.5), Duration::from_millis(1250));
    assert_eq!(primary.report(at(3.5)).standby_lost, None);
    assert_eq!(primary.deadline(), Some(at(4.0)), "the current lease is shortened");
    renew(&mut primary, &mut standby, 3.5);
    assert_eq!(primary.deadline(), Some(at(11.5)));
    assert_eq!(primary.get_ordered_stop_timeout(at(14.0)), Duration::ZERO);
    standby.obey(at(6.0), orders(2, Mode::Run(Wait::OwnPermit), None));
    assert_eq!(standby.tick(at(16.9)), None);
    assert_eq!(standby.tick(at(17.0)), Some(Action::Start));
}

#[test]
fn exit_code_zero_counts_unless_the_task_was_told_to_exit_before_it_was_complete() {
    let success = Verdict::Succeeded(Outputs::new());
    let cases = [
        (None, Some(StopSignal::Ignored), 0.5, &success),
        (None, Some(StopSignal::Delivered), 1.0, &success),
        (None, Some(StopSignal::Delivered), 0.99, &Verdict::Terminated),
        (Some(PreStopHook::Passive), None, 0.5, &success),
        (Some(PreStopHook::Passive), Some(StopSignal::Delivered), 0.5, &Verdict::StoppedByKubelet),
        (Some(PreStopHook::Notifying), None, 0.5, &Verdict::StoppedByKubelet),
        (Some(PreStopHook::Notifying), Some(StopSignal::Ignored), 0.5, &Verdict::StoppedByKubelet),
    ];
    for (hook, signal, progress, expected) in cases {
        let (mut primary, _) = armed_pair(1.0);
        primary.progressed(progress);
        if let Some(hook) = hook {
            primary.record_pre_stop_hook(hook);
        }
        if let Some(signal) = signal {
            primary.terminate(signal);
        }
        primary.exited(success.clone());
        assert_eq!(primary.activity(), &Activity::Ended(expected.clone()), "{hook:?}, {signal:?}, {progress}");
    }
}
