//! The task's processes: the command and everything descended from it.
//!
//! A process group would miss children that start their own session. So the shim adopts orphans, and finds its
//! descendants in `/proc`.

use std::{collections::HashSet, ffi::OsString, io, thread, time::Duration};

use anyhow::Result;
use rustix::{
    io::Errno,
    process::{Pid, Signal, WaitOptions, getpid, kill_process, kill_process_group, set_child_subreaper, wait},
};

use super::{
    process_table::{Process, ProcessTable, is_signal_ignored},
    spawn::spawn_command,
};

/// The delay between signalling a process and reading its state again.
pub const SIGNAL_POLL_INTERVAL: Duration = Duration::from_millis(1);

/// How the command ended.
#[derive(Clone)]
pub struct Exit {
    pub code: u8,
    /// Unset for exit code 0.
    pub failure: Option<String>,
}

impl Exit {
    pub fn killed() -> Self {
        Self::by_signal(Signal::KILL.as_raw())
    }

    pub fn unstoppable() -> Self {
        Self { code: 126, failure: Some("cannot pause a process that the task started as another user".into()) }
    }

    fn by_signal(signal: i32) -> Self {
        let hint = if signal == Signal::KILL.as_raw() { ", as when it runs out of memory" } else { "" };
        Self { code: 128 + signal as u8, failure: Some(format!("killed by signal {signal}{hint}")) }
    }

    fn by_code(code: i32) -> Self {
        Self { code: code as u8, failure: (code != 0).then(|| format!("exit code {code}")) }
    }
}

pub struct Tree {
    command: Vec<OsString>,
    /// The command's own process, until it is reaped.
    root: Option<Pid>,
    /// The processes that must exit before the task has ended: the root, and those that got its stop signal after it.
    awaited: HashSet<Pid>,
    /// The signals that have killed awaited processes since [`Self::propagate_stop_signal`] last passed one on.
    fatal_signals: HashSet<i32>,
}

impl Tree {
    /// `command` is the program and its arguments.
    pub fn new(command: &[OsString]) -> Result<Self> {
        set_child_subreaper(Some(getpid()))?;
        Ok(Self { command: command.into(), root: None, awaited: HashSet::new(), fatal_signals: HashSet::new() })
    }

    /// Fails with the exit code that a shell would give.
    pub fn start(&mut self) -> Result<(), Exit> {
        let pid = spawn_command(&self.command).map_err(|error| Exit {
            code: if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 },
            failure: Some(format!("cannot start {:.200}: {error}", self.command[0].to_string_lossy())),
        })?;
        self.root = Some(pid);
        self.awaited.insert(pid);
        Ok(())
    }

    /// Signals the command alone, as the container runtime would have.
    pub fn forward(&self, signal: Signal) {
        if let Some(Err(error)) = self.root.map(|root| signal_process(root, signal)) {
            eprintln!("evenkeel: cannot forward signal {} to the task: {error}", signal.as_raw());
        }
    }

    /// Whether the command runs and every process ignores `signal`. An OS shutdown signals them all.
    pub fn ignores_signal(&self, signal: Signal) -> bool {
        if self.root.is_none() {
            return false;
        }
        let processes = ProcessTable::read(None).list_task_processes();
        processes.iter().all(|process| is_signal_ignored(process.pid, signal).unwrap_or(true))
    }

    /// If `signal` has killed an awaited process, sends it to the processes that were orphaned, and awaits those.
    ///
    /// As PID 1 of a Job's container, a wrapper shell survives the stop signal, and its worker has the grace period.
    /// Under the shim the wrapper dies, so the worker is given both the signal and the grace period.
    pub fn propagate_stop_signal(&mut self, signal: Signal) {
        if !self.fatal_signals.remove(&signal.as_raw()) {
            return;
        }
        for process in ProcessTable::read(None).list_task_processes() {
            if process.parent == Some(getpid()) && self.awaited.insert(process.pid) {
                // A process of another user cannot be signalled, and has the grace period all the same.
                let _ = signal_process(process.pid, signal);
            }
        }
    }

    pub fn has_awaited_processes(&self) -> bool {
        !self.awaited.is_empty()
    }

    /// Collects every child that has exited, and returns the command's exit if it is among them.
    pub fn reap(&mut self) -> Option<Exit> {
        let mut exit = None;
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
            if self.awaited.remove(&pid) {
                self.fatal_signals.extend(status.terminating_signal());
            }
            if self.root.take_if(|root| *root == pid).is_some() {
                exit = status.exit_status().map(Exit::by_code).or(status.terminating_signal().map(Exit::by_signal));
            }
        }
        exit
    }

    /// Returns once no process of the task is left. Fails if one belongs to another user.
    pub fn kill(&mut self) -> Result<(), Errno> {
        self.root = None;
        self.awaited.clear();
        // Every descendant of a subreaper is a child of it, or descends from one.
        while !matches!(wait(WaitOptions::NOHANG), Err(Errno::CHILD)) {
            signal_namespace(Signal::KILL);
            signal_with_groups(&ProcessTable::read(None).list_task_processes(), Signal::KILL)?;
            thread::sleep(SIGNAL_POLL_INTERVAL);
            self.reap();
        }
        Ok(())
    }
}

/// If the shim is PID 1, signals every other process of its PID namespace in one call, which no fork escapes.
/// Returns whether it did. From any other PID the same call would reach processes outside the container.
pub fn signal_namespace(signal: Signal) -> bool {
    if !getpid().is_init() {
        return false;
    }
    // Process group 1 makes this `kill(-1)`. It fails only if there is no other process.
    let _ = kill_process_group(Pid::INIT, signal);
    true
}

/// Signals `processes` and their process groups. A group also holds the children forked since they were listed.
pub fn signal_with_groups(processes: &[Process], signal: Signal) -> Result<(), Errno> {
    let groups: HashSet<Pid> = processes.iter().filter_map(|process| process.group).collect();
    let own_group = nix::unistd::getpgrp().as_raw();
    for group in groups.into_iter().filter(|group| !group.is_init() && group.as_raw_pid() != own_group) {
        // The loop below reports a missing permission.
        let _ = kill_process_group(group, signal);
    }
    for process in processes {
        signal_process(process.pid, signal)?;
    }
    Ok(())
}

/// A process that is already gone is no error.
pub fn signal_process(pid: Pid, signal: Signal) -> Result<(), Errno> {
    match kill_process(pid, signal) {
        Err(Errno::SRCH) => Ok(()),
        result => result,
    }
}
