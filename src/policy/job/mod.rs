//! A job's next step.
//!
//! The controller compiles the spec into a [`Pipeline`] once. Then, for every change, it gathers what it has
//! [`Observed`] and calls [`advance`] for a new status. Only after that status is committed does it call
//! [`pod_writes`] and pass on orders, so nothing ever follows from a decision that a newer leader has overruled.

mod advance;
mod compact;
mod effects;
mod hooks;
mod inputs;
mod manifest;
mod observed;
mod pipeline;
mod refusal;
mod roles;
mod summary;
mod task;
mod template;
mod writes;

pub use self::{
    advance::{advance, reject},
    effects::{Effects, Event, Loss},
    manifest::{ARCHITECTURE, DOOR_PORT, ShimConfig, manifest, model_pod, pod_name, sample_manifests},
    observed::{ClaimAccess, Contact, NodeState, Observed, Presence},
    pipeline::{Invalid, Pipeline, TaskPlan},
    refusal::{Refusal, RefusalKind},
    roles::build_promotion_annotations,
    task::{FindRoom, IGNORED_LIMIT, MOST_LOSSES, active_share},
    template::Cold,
    writes::{PodWrite, list_writes_after_job_deletion, pod_writes},
};

#[cfg(test)]
mod tests;
