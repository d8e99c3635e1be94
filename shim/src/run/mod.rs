//! The shim's I/O. One loop owns the [`Machine`] and the task's processes, and polls for signals, fencing leases and
//! replies. Reports are sent from another thread, so the loop never waits for the network and nothing delays a stop.

mod door;
mod folders;
mod pause;
mod process_table;
mod reporter;
mod signals;
mod spawn;
mod tree;

use std::{ffi::OsString, process::ExitCode, time::Duration};

use anyhow::Result;
use evenkeel_shim::{
    machine::{Action, Machine, StopSignal},
    protocol::{Activity, Door, Mode, Reply, Report, Uptime, Verdict},
    settings::Settings,
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::Signal,
    time::{ClockId, clock_gettime},
};

use self::{
    door::{LeaseMessage, LeaseSocket},
    folders::Folders,
    pause::PausedTask,
    reporter::{ReceivedReply, Reporter},
    signals::{ReceivedSignal, SignalReceiver},
    tree::{Exit, Tree},
};
use crate::environment::{read_pod_ip, read_settings};

/// How often the orders and progress files are read.
const FILE_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long after the command's exit a stop signal still counts as its cause. An OS shutdown signals the processes of
/// a container one by one, in any order.
const STOP_SIGNAL_WINDOW: Duration = Duration::from_millis(100);
/// How long the shim tries to report its verdict. After that the termination message carries it.
const VERDICT_DELIVERY_TIMEOUT: Duration = Duration::from_secs(2);
/// The same for a verdict that the kubelet may truncate. It outlasts an outage of the operator.
const LARGE_VERDICT_DELIVERY_TIMEOUT: Duration = Duration::from_secs(3600);

enum Phase {
    /// The command has not exited.
    Supervising,
    /// The command has exited, and the verdict is open until `decide_at` and until the awaited processes have exited.
    Settling { exit: Exit, decide_at: Uptime },
    /// The verdict is final, and the shim exits once it is acknowledged, or at `exit_at`. If the termination message
    /// `may_be_truncated`, only the order to die acknowledges it, since that follows the commit.
    Delivering { exit_code: u8, exit_at: Uptime, may_be_truncated: bool },
}

struct Supervisor {
    machine: Machine,
    phase: Phase,
    tree: Tree,
    paused_task: Option<PausedTask>,
    files: Folders,
    signals: SignalReceiver,
    /// The first stop signal that was received.
    stop_signal: Option<Signal>,
    reporter: Reporter,
    has_reached_operator: bool,
    termination_message_limit: Option<usize>,
    lease_socket: LeaseSocket,
    /// The endpoint of the standby that the current orders name.
    standby_endpoint: Option<Door>,
}

/// Runs `command`, which is the program and its arguments, as ordered. Returns its exit code.
pub fn supervise(command: &[OsString]) -> Result<ExitCode> {
    let signals = SignalReceiver::install()?;
    let settings: Settings = read_settings()?;
    let mut supervisor = Supervisor {
        machine: Machine::new(settings.idempotent, settings.expected_duration),
        phase: Phase::Supervising,
        tree: Tree::new(command)?,
        paused_task: None,
        files: Folders::claim(&settings)?,
        signals,
        stop_signal: None,
        reporter: Reporter::spawn(settings.control_folder)?,
        has_reached_operator: false,
        termination_message_limit: settings.termination_message_limit,
        lease_socket: LeaseSocket::bind(read_pod_ip()?, settings.door_port)?,
        standby_endpoint: None,
    };
    Ok(supervisor.run().into())
}

impl Supervisor {
    fn run(&mut self) -> u8 {
        let mut due_at = now();
        loop {
            self.receive_replies();
            self.receive_lease_messages();
            self.track_processes();
            // The time since `due_at` was spent waiting for a CPU, apart from the few system calls above.
            self.machine.record_scheduling_delay(now(), now().since(due_at));
            self.apply_next_action();
            self.send_updates();
            if let Phase::Delivering { exit_code, exit_at, .. } = self.phase
                && now() >= exit_at
            {
                return exit_code;
            }
            due_at = self.get_next_deadline();
            self.wait_for_input(due_at);
        }
    }

    fn get_next_deadline(&self) -> Uptime {
        let decide_at = match self.phase {
            Phase::Settling { decide_at, .. } if !self.tree.has_awaited_processes() => Some(decide_at),
            _ => None,
        };
        let deadlines = self.machine.deadline().into_iter().chain(decide_at);
        deadlines.fold(now() + FILE_POLL_INTERVAL, Uptime::min)
    }

    fn wait_for_input(&self, deadline: Uptime) {
        let mut sources = [
            PollFd::new(&self.signals, PollFlags::IN),
            PollFd::new(&self.lease_socket, PollFlags::IN),
            PollFd::new(&self.reporter, PollFlags::IN),
        ];
        let timeout = deadline.since(now()).try_into().expect("the timeout is at most FILE_POLL_INTERVAL");
        // After an interruption the loop runs early, which is harmless.
        let _ = poll(&mut sources, Some(&timeout));
    }

    fn receive_replies(&mut self) {
        for ReceivedReply { reply, acknowledges_verdict } in self.reporter.receive_replies() {
            self.has_reached_operator = true;
            let awaits_commit = matches!(self.phase, Phase::Delivering { may_be_truncated: true, .. })
                && reply.orders.mode != Mode::Die;
            self.apply_reply(reply);
            if acknowledges_verdict && !awaits_commit {
                self.shorten_delivery(Duration::ZERO);
            }
        }
        if let Some(orders) = self.files.orders() {
            self.apply_reply(Reply { orders, door: None });
        }
    }

    fn apply_reply(&mut self, Reply { orders, door }: Reply) {
        let previous_standby = self.machine.orders().standby;
        self.machine.obey(now(), orders);
        if self.machine.orders().standby != previous_standby {
            self.standby_endpoint = None;
        }
        if door.is_some() && self.machine.orders().standby == orders.standby {
            self.standby_endpoint = door;
        }
    }

    fn receive_lease_messages(&mut self) {
        for message in self.lease_socket.receive_messages(self.standby_endpoint.as_ref()) {
            match message {
                LeaseMessage::Request { permit, sender } => {
                    if let Some(granted) = self.machine.grant_permit(now(), permit) {
                        self.lease_socket.send_grant(sender, granted);
                    }
                }
                LeaseMessage::Grant(permit) => self.machine.accept_permit(&permit),
            }
        }
    }

    /// Handles exits and signals, and decides the verdict once it is due.
    ///
    /// The order matters: the clock is read before the signals, so a verdict takes in every signal sent within
    /// [`STOP_SIGNAL_WINDOW`], however long the shim is descheduled between two steps.
    fn track_processes(&mut self) {
        let checked_at = now();
        while let Some(signal) = self.signals.try_receive() {
            self.handle_signal(signal);
        }
        if let Some(exit) = self.tree.reap() {
            self.phase = Phase::Settling { exit, decide_at: now() + STOP_SIGNAL_WINDOW };
        }
        if let Some(signal) = self.stop_signal {
            self.tree.propagate_stop_signal(signal);
        }
        if let Some(fraction) = self.files.progress() {
            self.machine.progressed(fraction);
        }
        if let Phase::Settling { exit, decide_at } = &self.phase
            && (checked_at >= *decide_at || self.stop_signal.is_some())
            && !self.tree.has_awaited_processes()
        {
            self.finish_task(&exit.clone());
        }
    }

    fn handle_signal(&mut self, received: ReceivedSignal) {
        let has_pre_stop_hook_run = self.check_pre_stop_hook();
        let signal = match received {
            // In a shutdown, a process that handles the signal may have exited before its disposition was read.
            ReceivedSignal::Continue if self.stop_signal.is_some() => {
                return self.machine.terminate(StopSignal::Delivered);
            }
            ReceivedSignal::Continue => return,
            ReceivedSignal::Other(signal) if !has_pre_stop_hook_run => return self.tree.forward(signal),
            // The signal that follows the hook is the stop signal. Under hostPID its sender does not show that.
            ReceivedSignal::Stop(signal) | ReceivedSignal::Other(signal) => signal,
        };
        if matches!(self.phase, Phase::Delivering { .. }) {
            return self.shorten_delivery(VERDICT_DELIVERY_TIMEOUT);
        }
        self.stop_signal.get_or_insert(signal);
        self.machine.terminate(if self.tree.ignores_signal(signal) {
            StopSignal::Ignored
        } else {
            StopSignal::Delivered
        });
        // The kubelet reads this if the grace period ends in SIGKILL.
        self.files.record(&self.machine.get_interrupted_verdict());
        self.tree.forward(signal);
    }

    /// Returns whether the kubelet has started the preStop hook.
    fn check_pre_stop_hook(&mut self) -> bool {
        let Some(hook) = self.files.read_pre_stop_hook() else { return false };
        self.machine.record_pre_stop_hook(hook);
        true
    }

    fn apply_next_action(&mut self) {
        match self.machine.tick(now()) {
            None => {}
            Some(Action::Start) => self.tree.start().unwrap_or_else(|exit| self.finish_task(&exit)),
            Some(Action::Stop) => self.pause_task(),
            Some(Action::Resume) => {
                if let Some(paused_task) = self.paused_task.take() {
                    paused_task.resume();
                }
            }
            Some(Action::Kill) => self.finish_task(&Exit::killed()),
        }
    }

    fn pause_task(&mut self) {
        match PausedTask::pause(self.machine.get_ordered_stop_timeout(now())) {
            Ok(paused_task) => self.paused_task = Some(paused_task),
            Err(_) => self.finish_task(&Exit::unstoppable()),
        }
    }

    /// Kills the remaining processes, and records the verdict for `exit`.
    fn finish_task(&mut self, exit: &Exit) {
        let are_all_gone = self.tree.kill().is_ok();
        self.check_pre_stop_hook();
        self.machine.exited(exit.failure.clone().map_or_else(|| self.files.success(), Verdict::Failed));
        let Activity::Ended(verdict) = self.machine.activity() else { unreachable!("exited() sets the verdict") };
        let message_size = self.files.record(verdict);
        if let (Verdict::Failed(cause), 0 | 126 | 127) = (verdict, exit.code) {
            eprintln!("evenkeel: {cause}");
        }
        if !are_all_gone {
            // A process of another user ends only with the container, so only the kubelet may report the end.
            std::process::exit(exit.code.into());
        }
        let may_be_truncated = self.termination_message_limit.is_some_and(|limit| message_size > limit);
        let delivery_timeout = match self.has_reached_operator {
            true if may_be_truncated => LARGE_VERDICT_DELIVERY_TIMEOUT,
            true => VERDICT_DELIVERY_TIMEOUT,
            false => Duration::ZERO,
        };
        self.phase = Phase::Delivering { exit_code: exit.code, exit_at: now() + delivery_timeout, may_be_truncated };
    }

    /// If the verdict is being delivered, makes the shim exit within `timeout`.
    fn shorten_delivery(&mut self, timeout: Duration) {
        if let Phase::Delivering { exit_at, .. } = &mut self.phase {
            *exit_at = (now() + timeout).min(*exit_at);
        }
    }

    fn send_updates(&mut self) {
        if let Some(standby) = &self.standby_endpoint
            && let Some(request) = self.machine.request_permit(now())
        {
            self.lease_socket.send_request(standby, request);
        }
        self.reporter.update(Report { door: self.lease_socket.get_standby_endpoint(), ..self.machine.report(now()) });
    }
}

fn now() -> Uptime {
    Uptime(Duration::try_from(clock_gettime(ClockId::Boottime)).expect("the time since boot is not negative"))
}
