//! Pauses and resumes the task's processes, so that none escapes and none observes it.
//!
//! A parent that waits with `WUNTRACED`, as `su` and a shell with job control do, acts on a child that stops. So a
//! child is stopped only after its parent has stopped, and is resumed before its parent.

use std::{
    collections::HashSet,
    thread,
    time::{Duration, Instant},
};

use rustix::{
    io::Errno,
    process::{Pid, Signal},
};

use super::{
    process_table::{Process, ProcessState, ProcessTable},
    tree::{SIGNAL_POLL_INTERVAL, signal_namespace, signal_process, signal_with_groups},
};

/// How often the processes are read again while one is still active. A process in uninterruptible sleep stays active,
/// but has SIGSTOP pending and runs no more of its own code.
const MAX_VERIFICATION_ROUNDS: usize = 10;

#[derive(Default)]
pub struct PausedTask {
    /// Processes that were stopped before the pause, and must stay so after it.
    previously_stopped: HashSet<Pid>,
}

impl PausedTask {
    /// Stops every process of the task. After `ordered_stop_timeout` the rest are stopped in any order.
    ///
    /// Fails if a process belongs to another user.
    pub fn pause(ordered_stop_timeout: Duration) -> Result<Self, Errno> {
        let mut paused = Self::default();
        paused.stop_parents_first(Instant::now() + ordered_stop_timeout)?;
        if signal_namespace(Signal::STOP) {
            let table = ProcessTable::read(None);
            paused.resume_children_first(&table.list_exec_processes());
            // `kill(-1)` skips the processes of other users without an error.
            signal_with_groups(&table.list_task_processes(), Signal::STOP)?;
        } else {
            stop_until_stable()?;
        }
        Ok(paused)
    }

    pub fn resume(self) {
        self.resume_children_first(&ProcessTable::read(None).list_task_processes());
    }

    fn stop_parents_first(&mut self, deadline: Instant) -> Result<(), Errno> {
        let mut table = ProcessTable::read(Some(deadline));
        for process in table.list_task_processes().into_iter().chain(table.list_exec_processes()) {
            if process.state == ProcessState::Stopped {
                self.previously_stopped.insert(process.pid);
            }
        }
        while Instant::now() < deadline {
            let processes = table.list_task_processes();
            let active = processes.iter().filter(|process| process.state == ProcessState::Active);
            let active_pids: HashSet<Pid> = active.clone().map(|process| process.pid).collect();
            let has_active_parent = |process: &Process| process.parent.is_some_and(|pid| active_pids.contains(&pid));
            for process in active.filter(|process| !has_active_parent(process)) {
                signal_process(process.pid, Signal::STOP)?;
            }
            // A process that has not stopped yet may have forked since the table was read.
            if active_pids.is_empty() {
                break;
            }
            thread::sleep(SIGNAL_POLL_INTERVAL);
            table = ProcessTable::read(Some(deadline));
        }
        Ok(())
    }

    fn resume_children_first(&self, processes: &[Process]) {
        for process in processes.iter().rev().filter(|process| !self.previously_stopped.contains(&process.pid)) {
            if let Err(error) = signal_process(process.pid, Signal::CONT) {
                eprintln!("evenkeel: cannot resume process {}: {error}", process.pid);
            }
        }
    }
}

/// For a shim that shares its PID namespace. Nothing is reaped meanwhile, so a process that forks and exits to evade
/// one round leaves a new zombie for the next round to find.
fn stop_until_stable() -> Result<(), Errno> {
    let mut known_pids = HashSet::new();
    let mut stable_round_count = 0;
    loop {
        let processes = ProcessTable::read(None).list_task_processes();
        signal_with_groups(&processes, Signal::STOP)?;
        let known_count = known_pids.len();
        known_pids.extend(processes.iter().map(|process| process.pid));
        if known_pids.len() == known_count {
            stable_round_count += 1;
            let has_active = processes.iter().any(|process| process.state == ProcessState::Active);
            if !has_active || stable_round_count == MAX_VERIFICATION_ROUNDS {
                return Ok(());
            }
            thread::sleep(SIGNAL_POLL_INTERVAL);
        }
    }
}
