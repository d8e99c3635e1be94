//! The built shim, with real processes and orders through its file.

use std::{
    assert_matches, fs,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use evenkeel_shim::{
    protocol::{Mode, Orders, Outputs, Verdict, Wait},
    settings::*,
};
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

const RUN: Mode = Mode::Run(Wait::Nothing);

/// How often each test of a race repeats.
const RACE_ROUND_COUNT: usize = 50;

#[derive(Clone, Copy, Debug, PartialEq)]
enum PidNamespace {
    /// As with `shareProcessNamespace` or `hostPID`.
    Shared,
    /// The shim is PID 1, as in most pods.
    Private,
}

struct Shim {
    namespace: PidNamespace,
    child: Option<Child>,
    folder: TempDir,
    sequence: u32,
}

impl Shim {
    fn script(script: &str) -> Self {
        Self::start(&["sh", "-c", script])
    }

    fn start(command: &[&str]) -> Self {
        Self::start_in(PidNamespace::Shared, command)
    }

    fn start_in(namespace: PidNamespace, command: &[&str]) -> Self {
        let mut shim = Self { child: None, folder: TempDir::new().unwrap(), sequence: 0, namespace };
        shim.spawn(command);
        shim
    }

    fn spawn(&mut self, command: &[&str]) {
        let path = self.folder.path();
        let settings = Settings {
            idempotent: true,
            control_folder: path.into(),
            work_folder: path.into(),
            termination_log: path.join("verdict"),
            ..Settings::default()
        };
        // `$EVENKEEL_SHIM_BINARY` selects another build, such as the last release.
        let binary = std::env::var("EVENKEEL_SHIM_BINARY").unwrap_or(env!("CARGO_BIN_EXE_evenkeel-shim").into());
        let launcher: &[&str] = match self.namespace {
            PidNamespace::Shared => &["env"],
            PidNamespace::Private => &["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"],
        };
        let mut shim = Command::new(launcher[0]);
        shim.args(&launcher[1..]).args([&binary, "run"]).args(command).current_dir(path);
        shim.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        shim.env(SETTINGS_VARIABLE, serde_json::to_string(&settings).unwrap()).env(POD_IP_VARIABLE, "127.0.0.1");
        self.child = Some(shim.spawn().unwrap());
    }

    fn order(&mut self, mode: Mode) -> &mut Self {
        self.sequence += 1;
        let orders = Orders { sequence: self.sequence, mode, standby: None };
        fs::write(self.folder.path().join(ORDERS_FILE), serde_json::to_vec(&orders).unwrap()).unwrap();
        self
    }

    fn signal(&self, signal: Signal) {
        kill_process(self.get_pid(), signal).unwrap();
    }

    fn get_pid(&self) -> Pid {
        let launcher = Pid::from_child(self.child.as_ref().unwrap());
        if self.namespace == PidNamespace::Shared { launcher } else { list_children(launcher)[0] }
    }

    /// Returns the shim and its descendants, parents first.
    fn list_processes(&self) -> Vec<Pid> {
        let mut processes = vec![self.get_pid()];
        let mut index = 0;
        while index < processes.len() {
            processes.extend(list_children(processes[index]));
            index += 1;
        }
        processes
    }

    fn wait_for_file(&self, name: &str) {
        until(|| self.folder.path().join(name).exists());
    }

    fn create_file(&self, name: &str, contents: &str) {
        fs::write(self.folder.path().join(name), contents).unwrap();
    }

    /// Makes a task that works ahead pause, and waits until the shim has stopped all of its processes.
    fn pause(&self) {
        self.create_file(PROGRESS_FILE, "0.5");
        until(|| self.list_processes()[1..].iter().all(|pid| matches!(read_state(*pid), Some('T' | 'Z') | None)));
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.folder.path().join(name)).unwrap_or_default()
    }

    /// The state letter of the process whose id is in the named file, once that is written.
    fn state_of(&self, name: &str) -> Option<char> {
        until(|| self.read(name).ends_with('\n'));
        read_state(Pid::from_raw(self.read(name).trim().parse().unwrap()).unwrap())
    }

    /// The exit code, standard output and error, and the verdict.
    fn finish(&mut self) -> (i32, String, Verdict) {
        let output = self.child.take().unwrap().wait_with_output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        (output.status.code().unwrap(), text, serde_json::from_str(&self.read("verdict")).unwrap())
    }
}

impl Drop for Shim {
    fn drop(&mut self) {
        if let Some(mut child) = self.child.take() {
            self.order(Mode::Die);
            let _ = child.wait();
        }
    }
}

fn read_state(pid: Pid) -> Option<char> {
    fs::read_to_string(format!("/proc/{pid}/stat")).ok()?.rsplit(") ").next()?.chars().next()
}

fn list_children(pid: Pid) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists: String = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|child| Pid::from_raw(child.parse().unwrap())).collect()
}

#[track_caller]
fn until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(30);
    while !condition() {
        assert!(Instant::now() < deadline, "it never happened");
        sleep(Duration::from_millis(10));
    }
}

#[test]
fn output_and_exit_code_pass_through() {
    let result = Shim::script("echo out; echo err >&2; exit 7").order(RUN).finish();
    assert_eq!(result, (7, "out\nerr\n".into(), Verdict::Failed("exit code 7".into())));
}

#[test]
fn outputs_reach_the_verdict_and_bad_ones_fail_the_attempt() {
    let (_, _, verdict) = Shim::script("echo rows=42 >output").order(RUN).finish();
    assert_eq!(verdict, Verdict::Succeeded(Outputs::from([("rows".into(), "42".into())])));
    let (_, text, verdict) = Shim::script("echo rows >output").order(RUN).finish();
    assert_matches!(verdict, Verdict::Failed(cause) if cause.starts_with("line 1") && text.contains(&cause));
}

#[test]
fn a_missing_program_is_named() {
    let (code, _, verdict) = Shim::start(&["/no/such/program"]).order(RUN).finish();
    assert_eq!(code, 127);
    assert_matches!(verdict, Verdict::Failed(cause) if cause.contains("/no/such/program"));
}

#[test]
fn a_held_task_ends_without_having_run() {
    let mut shim = Shim::script("echo ran");
    until(|| shim.folder.path().join("claimed").exists());
    shim.signal(Signal::TERM);
    assert_eq!(shim.finish(), (137, String::new(), Verdict::Terminated));
}

#[test]
fn signals_are_forwarded_and_a_terminated_task_has_no_result() {
    let mut shim = Shim::script("trap 'echo >got' USR1; trap 'exit 0' TERM; echo $$ >pid; while :; do sleep .05; done");
    shim.order(RUN).state_of("pid");
    shim.signal(Signal::USR1);
    until(|| shim.read("got") == "\n");
    shim.signal(Signal::TERM);
    assert_eq!(shim.finish(), (0, String::new(), Verdict::Terminated));
}

#[test]
fn a_share_stops_the_whole_tree_and_promotion_resumes_it() {
    let mut shim = Shim::script(
        "(setsid sleep 1000 & echo $! >orphan); echo $$ >pid; echo 0.5 >progress
         until [ -e go ]; do sleep .05; done",
    );
    shim.order(Mode::Ahead(0.5));
    until(|| shim.state_of("orphan") == Some('T'));
    until(|| matches!(shim.state_of("pid"), Some('T' | 'D')));
    shim.order(RUN);
    until(|| shim.state_of("orphan") == Some('S'));
    fs::write(shim.folder.path().join("go"), "").unwrap();
    assert_eq!(shim.finish().0, 0);
    assert_eq!(shim.state_of("orphan"), None, "nothing outlives the verdict");
}

#[test]
fn a_paused_loser_is_killed_without_being_resumed() {
    let mut shim = Shim::script("trap 'echo resumed' CONT TERM; sleep 1000 & echo $$ >pid; echo 1 >progress; wait");
    shim.order(Mode::Ahead(0.5));
    until(|| shim.state_of("pid") == Some('T'));
    assert_eq!(shim.order(Mode::Die).finish(), (137, String::new(), Verdict::Terminated));
}

#[test]
fn orphans_are_reaped_while_the_task_runs() {
    let mut shim = Shim::script("(sleep .1 & echo $! >orphan); sleep 1000");
    shim.order(RUN);
    until(|| shim.state_of("orphan").is_none());
}

#[test]
fn a_restarted_container_does_not_run_the_task_again() {
    let mut shim = Shim::script("echo ran");
    assert_eq!(shim.order(RUN).finish().1, "ran\n");
    shim.spawn(&["echo", "again"]);
    let (code, text, _) = shim.finish();
    assert!(code != 0 && !text.contains("again"), "{text}");
}

#[test]
fn a_task_that_signals_its_own_group_or_leaves_pipes_for_files_keeps_its_result() {
    for script in ["trap '' TERM; kill 0; sleep .2", "mkfifo progress output; sleep .2"] {
        assert_eq!(Shim::script(script).order(RUN).finish().2, Verdict::Succeeded(Outputs::new()), "{script}");
    }
}

#[test]
fn sigterm_to_every_process_in_any_order_is_no_result() {
    let scripts = ["echo >ready; exec sleep 1000", "trap 'exit 0' TERM; sleep 1000 & echo >ready; wait"];
    for round in 0..RACE_ROUND_COUNT {
        for script in scripts {
            let mut shim = Shim::script(script);
            shim.order(RUN).wait_for_file("ready");
            let mut processes = shim.list_processes();
            if round % 2 == 1 {
                processes.reverse();
            }
            // systemd sends SIGTERM alone to a unit, and these three to whatever is left at the end.
            let signals: &[_] =
                if round % 4 < 2 { &[Signal::TERM] } else { &[Signal::STOP, Signal::TERM, Signal::CONT] };
            for signal in signals {
                for pid in &processes {
                    let _ = kill_process(*pid, *signal);
                }
            }
            assert_eq!(shim.finish().2, Verdict::Terminated, "round {round}: {script}");
        }
    }
}

#[test]
fn any_signal_from_outside_the_pid_namespace_is_the_stop_signal() {
    let script = "trap 'echo >inside' HUP; trap 'exit 0' USR1 WINCH; kill -HUP 1; while :; do sleep .05; done";
    for signal in [Signal::USR1, Signal::WINCH] {
        let mut shim = Shim::start_in(PidNamespace::Private, &["sh", "-c", script]);
        shim.order(RUN).wait_for_file("inside");
        assert_eq!(shim.read("verdict"), "", "a signal from inside is only forwarded");
        shim.signal(signal);
        assert_eq!(shim.finish().2, Verdict::Terminated);
    }
}

#[test]
fn task_that_ignores_sigterm_keeps_its_result() {
    let mut shim = Shim::script("trap '' TERM; echo >ready; until [ -e go ]; do sleep .05; done");
    shim.order(RUN).wait_for_file("ready");
    shim.signal(Signal::TERM);
    // This is what the kubelet would read after a SIGKILL.
    until(|| shim.read("verdict") == r#""terminated""#);
    shim.create_file("go", "");
    assert_eq!(shim.finish().2, Verdict::Succeeded(Outputs::new()));
}

#[test]
fn shutdown_is_no_result_for_a_wrapper_that_ignores_sigterm() {
    let mut shim =
        Shim::script("trap '' TERM; env --default-signal=TERM sh -c 'echo $$ >pid; exec sleep 1000'; cat go");
    rustix::fs::mkfifoat(rustix::fs::CWD, shim.folder.path().join("go"), 0o600.into()).unwrap();
    shim.order(RUN).state_of("pid");
    // The worker is gone before the shim sees any signal.
    kill_process(shim.list_processes()[2], Signal::TERM).unwrap();
    until(|| shim.state_of("pid").is_none());
    shim.signal(Signal::TERM);
    shim.signal(Signal::CONT);
    shim.create_file("go", "");
    assert_eq!(shim.finish().2, Verdict::Terminated);
}

#[test]
fn stop_signal_reaches_a_worker_under_nested_wrapper_shells() {
    let mut shim = Shim::script("sh -c 'sh worker; echo inner'; echo outer");
    shim.create_file("worker", "trap 'sleep .3; echo saved; exit' TERM; echo >ready; while :; do sleep .05; done");
    shim.order(RUN).wait_for_file("ready");
    shim.signal(Signal::TERM);
    assert_eq!(shim.finish(), (143, "saved\n".into(), Verdict::Terminated));
}

#[test]
fn pause_stops_a_task_that_forks_and_exits_continuously() {
    for round in 0..RACE_ROUND_COUNT {
        let namespace = [PidNamespace::Shared, PidNamespace::Private][round % 2];
        let launcher = ["", "setsid"][round / 2 % 2];
        let mut shim = Shim::start_in(namespace, &["sh", "-c", "sh chain; sleep 1000"]);
        shim.create_file("chain", &format!("echo >>ticks; {launcher} sh chain &"));
        shim.order(Mode::Ahead(0.5)).wait_for_file("ticks");
        shim.create_file(PROGRESS_FILE, "0.5");
        until(|| {
            let tick_count = shim.read("ticks").len();
            sleep(Duration::from_millis(150));
            shim.read("ticks").len() == tick_count
        });
        assert_eq!(shim.order(Mode::Die).finish().2, Verdict::Terminated, "round {round}");
    }
}

#[test]
fn pause_is_invisible_to_a_shell_with_job_control() {
    let script = "set -m; sh -c 'echo >ready; until [ -e go ]; do sleep .02; done; echo child'; echo parent $?";
    for round in 0..RACE_ROUND_COUNT {
        let namespace = [PidNamespace::Shared, PidNamespace::Private][round % 2];
        // `setsid` detaches the shell from the terminal of whoever runs the tests.
        let mut shim = Shim::start_in(namespace, &["setsid", "--wait", "bash", "-c", script]);
        shim.order(Mode::Ahead(0.5)).wait_for_file("ready");
        shim.pause();
        shim.create_file("go", "");
        let (code, log, _) = shim.order(RUN).finish();
        assert_eq!((code, log.as_str()), (0, "child\nparent 0\n"), "round {round}");
    }
}

#[test]
fn resume_leaves_a_process_that_the_task_stopped_itself() {
    let mut shim =
        Shim::script("sleep 1000 & kill -STOP $!; echo $! >stopped; echo $$ >pid; while :; do sleep .05; done");
    shim.order(Mode::Ahead(0.5));
    until(|| shim.state_of("stopped") == Some('T'));
    shim.pause();
    shim.order(RUN);
    until(|| shim.state_of("pid") == Some('S'));
    assert_eq!(shim.state_of("stopped"), Some('T'));
}
