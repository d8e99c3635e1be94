//! Starts the task's command as the container runtime would have.

use std::{
    env,
    ffi::{CString, OsString},
    io::{self, IsTerminal},
    os::unix::ffi::OsStrExt,
    thread,
};

use evenkeel_shim::settings::SETTINGS_VARIABLE;
use nix::{
    spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawnp},
    sys::signal::SigSet,
};
use rustix::{
    process::{Pid, Signal, kill_process_group, nice},
    termios::tcsetpgrp,
};

/// Lets the shim run ahead of the task's processes under their shared CPU limit. Nice values apply within a cgroup,
/// so the container's share of the node does not change.
const TASK_NICE_INCREMENT: i32 = 10;

/// Spawns `command`, which is the program and its arguments, as the leader of a new process group.
///
/// With a group of its own, the task's `kill 0` does not reach the shim.
pub fn spawn_command(command: &[OsString]) -> io::Result<Pid> {
    // On Linux the nice value belongs to a thread, and a child inherits that of the thread that spawned it.
    let spawn_with_lower_priority = || {
        nice(TASK_NICE_INCREMENT)?;
        spawn_group_leader(command)
    };
    let pid = thread::scope(|scope| scope.spawn(spawn_with_lower_priority).join()).expect("spawning does not panic")?;
    if io::stdin().is_terminal() {
        match tcsetpgrp(io::stdin(), pid) {
            // A read from the terminal before this point has stopped the group with SIGTTIN.
            Ok(()) => _ = kill_process_group(pid, Signal::CONT),
            Err(error) => eprintln!("evenkeel: cannot give the terminal to the task: {error}"),
        }
    }
    Ok(pid)
}

/// `std::process::Command` cannot be used, as its child would inherit the shim's blocked signals.
fn spawn_group_leader(command: &[OsString]) -> io::Result<Pid> {
    let arguments: Vec<_> =
        command.iter().map(|argument| CString::new(argument.as_bytes())).collect::<Result<_, _>>()?;
    let mut environment = Vec::new();
    for (name, value) in env::vars_os().filter(|(name, _)| name != SETTINGS_VARIABLE) {
        environment.push(CString::new([name.as_bytes(), b"=", value.as_bytes()].concat())?);
    }
    let mut attributes = PosixSpawnAttr::init()?;
    attributes.set_sigmask(&SigSet::empty())?;
    attributes.set_sigdefault(&SigSet::all())?;
    attributes.set_flags(
        PosixSpawnFlags::POSIX_SPAWN_SETPGROUP
            | PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK
            | PosixSpawnFlags::POSIX_SPAWN_SETSIGDEF,
    )?;
    let pid = posix_spawnp(&arguments[0], &PosixSpawnFileActions::init()?, &attributes, &arguments, &environment)?;
    Ok(Pid::from_raw(pid.as_raw()).expect("a child's PID is positive"))
}
