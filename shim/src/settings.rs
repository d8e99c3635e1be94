//! What the operator fixes about a shim when it creates the pod.

use std::{path::PathBuf, time::Duration};

use serde::{Deserialize, Serialize};

/// Holds [`Settings`] as JSON.
pub const SETTINGS_VARIABLE: &str = "EVENKEEL_SHIM";
pub const POD_IP_VARIABLE: &str = "EVENKEEL_POD_IP";
pub const OUTPUT_VARIABLE: &str = "EVENKEEL_OUTPUT";
pub const PROGRESS_VARIABLE: &str = "EVENKEEL_PROGRESS";

/// In the control folder: the orders, as JSON.
pub const ORDERS_FILE: &str = "orders";
/// In the control folder: the address that takes reports. Empty if there is none.
pub const OPERATOR_FILE: &str = "operator";
/// In the control folder: the token that proves which pod this is.
pub const TOKEN_FILE: &str = "token";
/// In the work folder: the task's outputs.
pub const OUTPUT_FILE: &str = "output";
/// In the work folder: the task's progress.
pub const PROGRESS_FILE: &str = "progress";
/// In the work directory: created when the kubelet runs a preStop hook that only sleeps.
pub const PASSIVE_HOOK_FILE: &str = "pre-stop-passive";
/// In the work directory: created when the kubelet runs a preStop hook that can end the task.
pub const NOTIFYING_HOOK_FILE: &str = "pre-stop-notifying";
/// The shim's first argument when it runs as the preStop hook. The second is a [`PreStopAction`] as JSON.
pub const PRE_STOP_VERB: &str = "pre-stop";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Settings {
    pub idempotent: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expected_duration: Option<Duration>,
    /// The UDP port on which a standby grants permits. A pod that starts as a primary has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub door_port: Option<u16>,
    /// Kept up to date by the kubelet.
    pub control_folder: PathBuf,
    /// Writable by the task.
    pub work_folder: PathBuf,
    pub termination_log: PathBuf,
    /// The size in bytes above which the kubelet may truncate the termination message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub termination_message_limit: Option<usize>,
}

/// The user's preStop hook, which the shim runs on the kubelet's behalf.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum PreStopAction {
    Sleep {
        seconds: u64,
    },
    Exec {
        program: String,
        arguments: Vec<String>,
    },
    /// Plain HTTP to the pod's own address.
    HttpGet {
        port: u16,
        path: String,
        headers: Vec<(String, String)>,
    },
}
