//! The signals that the shim receives.
//!
//! Every signal is blocked and read from a `signalfd`. Unlike a handler on another thread, that lets the main loop
//! see every signal that was sent before it decides a verdict.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result};
use nix::{
    libc::SI_USER,
    sys::{
        signal::SigSet,
        signalfd::{SfdFlags, SignalFd},
    },
};
use rustix::process::Signal;

/// Signals about the shim's own children, terminal, sockets and limits. The task gets its own.
const NOT_FORWARDED: [Signal; 6] =
    [Signal::CHILD, Signal::TSTP, Signal::TTIN, Signal::TTOU, Signal::PIPE, Signal::XFSZ];

#[derive(Clone, Copy)]
pub enum ReceivedSignal {
    /// Asks the container to end.
    Stop(Signal),
    /// Means whatever the task defines.
    Other(Signal),
    /// SIGCONT, which an init system sends after it has sent the stop signal to every process.
    Continue,
}

pub struct SignalReceiver(SignalFd);

impl SignalReceiver {
    /// Must be called before any thread is spawned, so that each inherits the signal mask.
    pub fn install() -> Result<Self> {
        let signals = SigSet::all();
        signals.thread_block().context("cannot block signals")?;
        let flags = SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC;
        Ok(Self(SignalFd::with_flags(&signals, flags).context("cannot create a signalfd")?))
    }

    /// Returns the next pending signal that concerns the task.
    pub fn try_receive(&self) -> Option<ReceivedSignal> {
        while let Ok(Some(info)) = self.0.read_signal() {
            // Real-time signals have no name, and cannot be sent on. SIGTERM is the closest to a real-time stop signal.
            let signal = Signal::from_named_raw(info.ssi_signo.cast_signed()).unwrap_or(Signal::TERM);
            if NOT_FORWARDED.contains(&signal) {
                continue;
            }
            if signal == Signal::CONT {
                return Some(ReceivedSignal::Continue);
            }
            // An image's STOPSIGNAL can be any signal. The container runtime sends it from outside the PID namespace,
            // for which the kernel reports sender 0.
            let is_from_runtime = info.ssi_code == SI_USER && info.ssi_pid == 0;
            if is_from_runtime || [Signal::TERM, Signal::INT, Signal::QUIT].contains(&signal) {
                return Some(ReceivedSignal::Stop(signal));
            }
            return Some(ReceivedSignal::Other(signal));
        }
        None
    }
}

impl AsFd for SignalReceiver {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
