//! A stored `FaultTolerantJob`. The type that kube derives from the spec, [`JobDefinition`], supplies the CRD.

use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer, Serialize};

use super::{
    JobDefinition, JobPhase, JobSpec, JobStatus,
    names::{JOB_API_VERSION, JOB_KIND},
};

/// The `observedGeneration` that the CRD gives a job with no status. Without one, Flux and Helm take a job that the
/// controller has not seen yet for finished.
pub const UNOBSERVED_GENERATION: i64 = -1;

#[derive(Clone, Debug, Serialize, Deserialize, kube::Resource)]
#[resource(inherit = JobDefinition)]
#[serde(rename_all = "camelCase")]
pub struct FaultTolerantJob {
    #[serde(default)]
    api_version: String,
    #[serde(default)]
    kind: String,
    pub metadata: ObjectMeta,
    pub spec: JobSpec,
    /// Unset until the controller has written one.
    #[serde(default, deserialize_with = "deserialize_written_status", skip_serializing_if = "Option::is_none")]
    pub status: Option<JobStatus>,
}

impl FaultTolerantJob {
    pub fn new(name: &str, spec: JobSpec) -> Self {
        let metadata = ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() };
        Self { api_version: JOB_API_VERSION.into(), kind: JOB_KIND.into(), metadata, spec, status: None }
    }

    /// Whether it has failed, and the controller has yet to see that it is to run again.
    pub fn awaits_rerun(&self) -> bool {
        self.status.as_ref().is_some_and(|status| status.phase == JobPhase::Failed && self.spec.reruns > status.reruns)
    }
}

fn deserialize_written_status<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<JobStatus>, D::Error> {
    let status = Option::<JobStatus>::deserialize(deserializer)?;
    Ok(status.filter(|status| status.observed_generation != Some(UNOBSERVED_GENERATION)))
}
