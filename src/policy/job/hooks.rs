//! Makes the shim the task container's preStop hook, so that it knows when the kubelet stops the container.

use evenkeel_shim::settings::{PRE_STOP_VERB, PreStopAction};
use serde_json::{Value, json};

use super::template::list;
use crate::api::names::SHIM_PATH;

/// Wraps the preStop hook of the task container in the pod's `spec`, or adds one where the shim needs it.
///
/// A hook that the shim cannot run, such as an HTTPS request, is left as it is. So is a malformed one, which the API
/// server then reports.
pub fn wrap_pre_stop_hook(spec: &mut Value) {
    let uses_host_pid = spec["hostPID"] == true;
    let main = &mut spec["containers"][0];
    let lifecycle = &main["lifecycle"];
    // A failed probe must be told from an OS shutdown. Under hostPID the image's stop signal must be told from others.
    let needs_marker = uses_host_pid
        || [&main["livenessProbe"], &main["startupProbe"], &lifecycle["postStart"]]
            .iter()
            .any(|field| field.is_object());
    let action = match &lifecycle["preStop"] {
        Value::Null if lifecycle.is_null() || lifecycle.is_object() => Some(PreStopAction::Sleep { seconds: 0 }),
        hook => parse_hook(hook, main),
    };
    if let Some(action) = action.filter(|action| needs_marker || !matches!(action, PreStopAction::Sleep { .. })) {
        main["lifecycle"]["preStop"] =
            json!({"exec": {"command": [SHIM_PATH, PRE_STOP_VERB, json!(action).to_string()]}});
    }
}

/// The hooks that the shim can run. Any other field makes the parse fail.
#[derive(serde::Deserialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
enum Hook {
    Sleep {
        seconds: u64,
    },
    Exec {
        command: Vec<String>,
    },
    HttpGet {
        port: Value,
        #[serde(default)]
        path: String,
        scheme: Option<String>,
        #[serde(default)]
        http_headers: Vec<Header>,
    },
}

#[derive(serde::Deserialize)]
#[serde(deny_unknown_fields)]
struct Header {
    name: String,
    value: String,
}

fn parse_hook(hook: &Value, container: &Value) -> Option<PreStopAction> {
    match serde_json::from_value(hook.clone()).ok()? {
        Hook::Sleep { seconds } => Some(PreStopAction::Sleep { seconds }),
        Hook::Exec { command } => {
            let (program, arguments) = command.split_first()?;
            Some(PreStopAction::Exec { program: program.clone(), arguments: arguments.into() })
        }
        Hook::HttpGet { scheme: Some(scheme), .. } if scheme != "HTTP" => None,
        Hook::HttpGet { port, path, http_headers, .. } => {
            let named_port = list(&container["ports"]).iter().find(|entry| entry["name"] == port);
            let port = named_port.map_or(&port, |entry| &entry["containerPort"]).as_u64()?.try_into().ok()?;
            let headers = http_headers.into_iter().map(|header| (header.name, header.value)).collect();
            Some(PreStopAction::HttpGet { port, path, headers })
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the action that the shim gets, or `None` if the container is left as it is.
    fn get_wrapped_action(container_fields: &str) -> Option<PreStopAction> {
        let original: Value = serde_saphyr::from_str(&format!("containers: [{{{container_fields}}}]")).unwrap();
        let mut spec = original.clone();
        wrap_pre_stop_hook(&mut spec);
        let action = &spec["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][2];
        (spec != original).then(|| serde_json::from_str(action.as_str().unwrap()).unwrap())
    }

    #[test]
    fn hook_is_wrapped_only_where_needed_and_possible() {
        assert_eq!(get_wrapped_action("livenessProbe: {}"), Some(PreStopAction::Sleep { seconds: 0 }));
        let named_port =
            "ports: [{name: web, containerPort: 80}], lifecycle: {preStop: {httpGet: {port: web, path: /a}}}";
        let expected = PreStopAction::HttpGet { port: 80, path: "/a".into(), headers: Vec::new() };
        assert_eq!(get_wrapped_action(named_port), Some(expected));
        for unchanged in [
            "name: main",
            "lifecycle: {preStop: {sleep: {seconds: 5}}}",
            "lifecycle: {preStop: {httpGet: {port: 443, scheme: HTTPS}}}",
            "lifecycle: {preStop: {httpGet: {port: 80, host: other}}}",
            "lifecycle: {preStop: {exec: {comand: [a], command: [a]}}}",
            "livenessProbe: {}, lifecycle: text",
        ] {
            assert_eq!(get_wrapped_action(unchanged), None, "{unchanged}");
        }
    }
}
