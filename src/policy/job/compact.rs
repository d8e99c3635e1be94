//! Keeps a large job's status within etcd's object size, by dropping what no decision reads.

use crate::api::{JobStatus, TaskPhase, TaskStatus, limits};

/// A job with no more entries than this cannot reach the limit, so it is not measured.
const ALWAYS_FITS: usize = 40;

pub fn shed(status: &mut JobStatus, previous: Option<&JobStatus>, own_bytes: usize) {
    if status.tasks.len() <= ALWAYS_FITS {
        return;
    }
    let mut excess = (own_bytes + json_size(status)).saturating_sub(limits::OBJECT_BYTES);
    // The controller reads a failed attempt's history to keep its pod, so what ended just now goes last.
    let was_over = |entry: usize| previous.and_then(|old| old.tasks.get(entry)).is_some_and(|old| old.live.is_empty());
    let first_failure = status.tasks.iter().position(|task| task.phase == TaskPhase::Failed);
    for spare_recent in [true, false] {
        for (entry, task) in status.tasks.iter_mut().enumerate().rev() {
            if excess == 0 {
                return;
            }
            if (spare_recent && !was_over(entry)) || first_failure == Some(entry) {
                continue;
            }
            let before = json_size(task);
            strip(task);
            excess = excess.saturating_sub(before - json_size(task));
        }
    }
}

fn strip(task: &mut TaskStatus) {
    task.history.clear();
    if task.live.is_empty() {
        (task.level, task.protection, task.protection_reason) = (None, None, None);
        // The first item of a fan-out keeps saying why it waits, which speaks for the others.
        task.message.take_if(|_| task.phase.has_ended() || task.item > Some(0));
    }
}

fn json_size(value: &impl serde::Serialize) -> usize {
    serde_json::to_vec(value).map_or(0, |json| json.len())
}
