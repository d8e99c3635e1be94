//! `evenkeel-shim install PATH` copies the shim into a task pod; `evenkeel-shim run COMMAND...` supervises the task;
//! `evenkeel-shim pre-stop ACTION` is the task container's preStop hook.

mod environment;
mod pre_stop;
mod run;

use std::{env, ffi::OsString, fs, os::unix::fs::PermissionsExt, path::Path, process::ExitCode};

use anyhow::{Context, Result, bail};
use evenkeel_shim::settings::PRE_STOP_VERB;

fn main() -> Result<ExitCode> {
    let arguments: Vec<OsString> = env::args_os().skip(1).collect();
    match arguments.as_slice() {
        [verb, path] if verb == "install" => install(Path::new(path)).map(|()| ExitCode::SUCCESS),
        [verb, command @ ..] if verb == "run" && !command.is_empty() => run::supervise(command),
        [verb, action] if verb == PRE_STOP_VERB => {
            pre_stop::run_pre_stop_hook(&action.to_string_lossy()).map(|()| ExitCode::SUCCESS)
        }
        _ => bail!("usage: evenkeel-shim install PATH | run COMMAND [ARGUMENT...] | pre-stop ACTION"),
    }
}

fn install(path: &Path) -> Result<()> {
    // An init container can run twice, and cannot write over its own read-only copy.
    let draft = path.with_extension("new");
    fs::copy(env::current_exe()?, &draft).with_context(|| format!("cannot write {}", draft.display()))?;
    // The task's image runs under any user.
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o555))?;
    Ok(fs::rename(&draft, path)?)
}
