//! The container's preStop hook. It marks that the kubelet is stopping the container, and then runs the user's hook.
//!
//! The marker tells the supervisor two things that no signal does: that the user's hook may have ended the task, and
//! that the stop comes from the kubelet rather than from an OS shutdown.

use std::{fs, net::SocketAddr, os::unix::process::CommandExt, process::Command, thread, time::Duration};

use anyhow::{Context, Result};
use evenkeel_shim::settings::{NOTIFYING_HOOK_FILE, PASSIVE_HOOK_FILE, PreStopAction, SETTINGS_VARIABLE};
use ureq::Agent;

use crate::environment::{read_pod_ip, read_settings};

/// `action` is a [`PreStopAction`] as JSON.
pub fn run_pre_stop_hook(action: &str) -> Result<()> {
    let action: PreStopAction = serde_json::from_str(action).context("cannot parse the preStop action")?;
    let marker_name =
        if matches!(action, PreStopAction::Sleep { .. }) { PASSIVE_HOOK_FILE } else { NOTIFYING_HOOK_FILE };
    let marker = read_settings()?.work_folder.join(marker_name);
    // The marker is empty, so that a full disk has room for it. Without it, the user's hook could cause a false success.
    fs::File::create(&marker).with_context(|| format!("cannot create {}", marker.display()))?;
    match action {
        PreStopAction::Sleep { seconds } => thread::sleep(Duration::from_secs(seconds)),
        PreStopAction::Exec { program, arguments } => {
            let error = Command::new(&program).args(arguments).env_remove(SETTINGS_VARIABLE).exec();
            return Err(error).with_context(|| format!("cannot start {program}"));
        }
        PreStopAction::HttpGet { port, path, headers } => {
            let url = format!("http://{}/{}", SocketAddr::new(read_pod_ip()?, port), path.trim_start_matches('/'));
            // Like the kubelet, this uses no proxy and accepts any status code.
            let agent: Agent = Agent::config_builder().proxy(None).http_status_as_error(false).build().into();
            let mut request = agent.get(&url);
            for (name, value) in headers {
                request = request.header(name, value);
            }
            request.call().with_context(|| format!("GET {url} failed"))?;
        }
    }
    Ok(())
}
