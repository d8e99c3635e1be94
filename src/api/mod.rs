//! The public surface in Kubernetes: the `FaultTolerantJob` resource, and the labels and annotations on pods and nodes.

mod history;
mod job;
pub mod limits;
pub mod names;
mod schema;
mod spec;
mod status;

pub use self::{
    history::{Offset, Outcome, PastAttempt},
    job::FaultTolerantJob,
    schema::crd,
    spec::*,
    status::*,
};
