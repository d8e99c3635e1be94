//! The values of a task's inputs, which come only from winners.

use super::TaskPlan;
use crate::api::{Input, TaskStatus, limits};

/// Each variable's name and value. Fails with the reason why the task cannot run.
pub fn resolve<'a>(
    plan: &'a TaskPlan,
    plans: &[TaskPlan],
    entries: &[TaskStatus],
) -> Result<Vec<(&'a str, String)>, String> {
    let resolve = |(input, &source): (&'a Input, &usize)| {
        let source = &plans[source];
        let values = entries[source.entries.clone()].iter().map(|entry| value(input, entry));
        let mut values: Vec<_> = values.collect::<Result<_, _>>()?;
        let value = if source.spec.items.is_some() { serde_json::json!(values).to_string() } else { values.remove(0) };
        if value.len() > limits::INPUT_BYTES {
            return Err(format!("input {} is over the limit of {} KiB", input.name, limits::INPUT_BYTES / 1024));
        }
        Ok((input.name.as_str(), value))
    };
    plan.spec.inputs.iter().zip(&plan.sources).map(resolve).collect()
}

fn value(input: &Input, source: &TaskStatus) -> Result<String, String> {
    let found = match &input.output {
        Some(name) => source.outputs.get(name).cloned(),
        None => source.winner.map(|winner| winner.to_string()),
    };
    found.or_else(|| input.default.clone()).ok_or_else(|| {
        let missing = input.output.as_ref().map_or("winning attempt".into(), |name| format!("output {name:?}"));
        limits::clip(&format!("input {} has no default, and task {} has no {missing}", input.name, source.title()))
    })
}
