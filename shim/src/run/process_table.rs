//! A snapshot of `/proc`. It is not atomic: processes fork and exit while it is read.

use std::{collections::HashMap, fs, time::Instant};

use rustix::process::{Pid, Signal, getpid};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ProcessState {
    Active,
    Stopped,
    /// Stopped for its tracer, as at each system call under `strace`.
    Traced,
    Exited,
}

#[derive(Clone, Copy)]
pub struct Process {
    pub pid: Pid,
    /// Unset if the parent is outside this PID namespace.
    pub parent: Option<Pid>,
    /// Unset if the group's leader is outside this PID namespace.
    pub group: Option<Pid>,
    pub state: ProcessState,
}

pub struct ProcessTable {
    children_by_parent: HashMap<Option<Pid>, Vec<Process>>,
}

impl ProcessTable {
    /// Reads every process but the shim, or as many as can be read before `deadline`.
    pub fn read(deadline: Option<Instant>) -> Self {
        let mut children_by_parent = HashMap::<_, Vec<_>>::new();
        for entry in fs::read_dir("/proc").into_iter().flatten().flatten() {
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                break;
            }
            let process = entry.file_name().to_str().and_then(|name| read_process(name.parse().ok()?));
            if let Some(process) = process.filter(|process| process.pid != getpid()) {
                children_by_parent.entry(process.parent).or_default().push(process);
            }
        }
        Self { children_by_parent }
    }

    /// Returns the shim's descendants, each after its parent.
    pub fn list_task_processes(&self) -> Vec<Process> {
        self.list_descendants(Some(getpid()))
    }

    /// Returns the processes that entered the PID namespace from outside, and their descendants, each after its
    /// parent. These are `kubectl exec` sessions, probes and hooks.
    pub fn list_exec_processes(&self) -> Vec<Process> {
        self.list_descendants(None)
    }

    fn list_descendants(&self, ancestor: Option<Pid>) -> Vec<Process> {
        let mut descendants = Vec::new();
        let mut parents = vec![ancestor];
        while let Some(parent) = parents.pop() {
            for child in self.children_by_parent.get(&parent).into_iter().flatten() {
                parents.push(Some(child.pid));
                descendants.push(*child);
            }
        }
        descendants
    }
}

/// Whether the disposition of `signal` in process `pid` is to ignore it. Unset if the process is gone.
pub fn is_signal_ignored(pid: Pid, signal: Signal) -> Option<bool> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let mask = status.lines().find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    Some(mask.is_some_and(|mask| mask & (1 << (signal.as_raw() - 1)) != 0))
}

fn read_process(pid: i32) -> Option<Process> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The fields follow the name, which is in parentheses and may hold any byte.
    let mut fields = str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace();
    let state = match fields.next()? {
        "T" => ProcessState::Stopped,
        "t" => ProcessState::Traced,
        "Z" | "X" => ProcessState::Exited,
        _ => ProcessState::Active,
    };
    // The group of a process that is being reaped reads as -1.
    let mut parse_pid = || Some(Pid::from_raw(fields.next()?.parse::<i32>().ok()?.max(0)));
    let parent = parse_pid()?;
    let group = parse_pid()?;
    Some(Process { pid: Pid::from_raw(pid)?, parent, group, state })
}
