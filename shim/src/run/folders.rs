//! The files through which the shim talks to the kubelet and the task.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use evenkeel_shim::{
    files::{OutputError, parse_outputs, parse_progress},
    machine::PreStopHook,
    protocol::{Orders, Verdict},
    settings::{NOTIFYING_HOOK_FILE, ORDERS_FILE, OUTPUT_FILE, PASSIVE_HOOK_FILE, PROGRESS_FILE, Settings},
};
use rustix::fs::{Mode, OFlags};

/// A task may append to its progress file for hours, and only the last line matters.
const PROGRESS_TAIL: u64 = 64;
/// An outputs file may repeat names, so it can be larger than the outputs. Past this it is not read.
const OUTPUT_FILE_LIMIT: u64 = 256 * 1024;

pub struct Folders {
    orders: PathBuf,
    output: PathBuf,
    progress: PathBuf,
    work_directory: PathBuf,
    termination_log: PathBuf,
}

impl Folders {
    /// Fails if a shim already ran in this pod: a second one would not know what the first had run or granted.
    pub fn claim(settings: &Settings) -> Result<Self> {
        let marker = settings.work_folder.join("claimed");
        File::create_new(&marker).with_context(|| format!("cannot create {}", marker.display()))?;
        Ok(Self {
            orders: settings.control_folder.join(ORDERS_FILE),
            output: settings.work_folder.join(OUTPUT_FILE),
            progress: settings.work_folder.join(PROGRESS_FILE),
            work_directory: settings.work_folder.clone(),
            termination_log: settings.termination_log.clone(),
        })
    }

    /// The kubelet swaps this file through a symbolic link, so it is opened anew each time.
    pub fn orders(&self) -> Option<Orders> {
        serde_json::from_slice(&fs::read(&self.orders).ok()?).ok()
    }

    pub fn progress(&self) -> Option<f64> {
        let mut file = open(&self.progress).ok()?;
        file.seek(SeekFrom::Start(file.metadata().ok()?.len().saturating_sub(PROGRESS_TAIL))).ok()?;
        parse_progress(&io::read_to_string(file.take(PROGRESS_TAIL)).ok()?)
    }

    /// Returns the preStop hook that the kubelet has started, if any.
    pub fn read_pre_stop_hook(&self) -> Option<PreStopHook> {
        let markers = [(NOTIFYING_HOOK_FILE, PreStopHook::Notifying), (PASSIVE_HOOK_FILE, PreStopHook::Passive)];
        markers.into_iter().find(|(name, _)| self.work_directory.join(name).exists()).map(|(_, hook)| hook)
    }

    /// The verdict on a task that exited with 0.
    pub fn success(&self) -> Verdict {
        let mut bytes = Vec::new();
        let outputs = match open(&self.output).and_then(|f| f.take(OUTPUT_FILE_LIMIT).read_to_end(&mut bytes)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                return Verdict::Failed(format!("cannot read $EVENKEEL_OUTPUT: {error}"));
            }
            Ok(length) if length as u64 == OUTPUT_FILE_LIMIT => Err(OutputError::TooLarge),
            _ => parse_outputs(&bytes),
        };
        outputs.map_or_else(|error| Verdict::Failed(error.to_string()), Verdict::Succeeded)
    }

    /// Writes `verdict` as the termination message, and returns its size in bytes.
    pub fn record(&self, verdict: &Verdict) -> usize {
        let json = serde_json::to_vec(verdict).expect("a verdict is plain data");
        if let Err(error) = fs::write(&self.termination_log, &json) {
            eprintln!("evenkeel: cannot write {}: {error}", self.termination_log.display());
        }
        json.len()
    }
}

/// A task could leave a pipe in a file's place, and waiting for that would keep the shim from ever stopping it.
fn open(path: &Path) -> io::Result<File> {
    Ok(rustix::fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?.into())
}
