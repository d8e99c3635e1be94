//! How large a job may be. Together these keep a job and its status within one etcd object of 1.5 MiB.

/// Entries in `spec.tasks`.
pub const TASKS: usize = 2500;
/// Tasks after fan-out.
pub const INSTANCES: usize = 7500;
/// The cap on `spec.parallelism`. A running task takes up to 1 KiB of the status.
pub const PARALLELISM: u32 = 400;
/// The job's metadata and spec as JSON, plus the least that the status says about each task.
pub const FIXED_BYTES: usize = 850 * 1024;
/// The whole object as JSON. Past this, tasks that are not running give up their details.
pub const OBJECT_BYTES: usize = 1100 * 1024;
/// The outputs of all tasks as JSON.
pub const OUTPUT_BYTES: usize = 200 * 1024;
/// One input's value. Linux refuses to start a process with a longer environment variable.
pub const INPUT_BYTES: usize = 120 * 1024;
/// The cap on a task's `retries`.
pub const RETRIES: u32 = 1000;
/// Finished attempts that a task remembers.
pub const HISTORY: usize = 12;
/// A message in the status that quotes Kubernetes or a task.
pub const MESSAGE_BYTES: usize = 400;

/// Cuts text that came from elsewhere down to [`MESSAGE_BYTES`], on one line.
pub fn clip(text: &str) -> String {
    let kept = &text[..text.floor_char_boundary(MESSAGE_BYTES)];
    let line = kept.replace(char::is_control, " ");
    if kept.len() < text.len() { line + "…" } else { line }
}
