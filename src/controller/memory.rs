//! What the controller remembers about a job between reconciles. Losing it costs only repeated work.

use std::{
    hash::{BuildHasher, RandomState},
    sync::Arc,
};

use kube::ResourceExt;

use super::{claims::ClaimCache, pod_writer::WriteHistory};
use crate::{
    api::{FaultTolerantJob, JobStatus},
    policy::job::{Effects, Invalid, Pipeline},
};

pub struct Memory {
    /// The newest version known, which is our own last write until the watch catches up.
    pub job: FaultTolerantJob,
    pub pipeline: Arc<Result<Pipeline, Invalid>>,
    pub claims: ClaimCache,
    pub writes: WriteHistory,
    pub unconfirmed_commits: UnconfirmedCommits,
    /// Consecutive reconciles that ended in an error.
    pub failure_count: u32,
}

impl Memory {
    pub fn new(job: &FaultTolerantJob) -> Self {
        Self {
            job: job.clone(),
            pipeline: Arc::new(Pipeline::compile(job)),
            claims: ClaimCache::default(),
            writes: WriteHistory::default(),
            unconfirmed_commits: UnconfirmedCommits::default(),
            failure_count: 0,
        }
    }

    /// Takes a version of the job, unless a newer one is known.
    pub fn learn(&mut self, job: &FaultTolerantJob) {
        // Kubernetes guarantees that the versions of one resource are integers that grow.
        let version = |job: &FaultTolerantJob| job.resource_version()?.parse::<u128>().ok();
        if job.uid() == self.job.uid() && version(job) > version(&self.job) {
            self.job = job.clone();
        }
    }
}

/// Status writes whose response was lost. They all name one `resourceVersion`, so at most one of them has committed.
#[derive(Default)]
pub struct UnconfirmedCommits {
    hasher: RandomState,
    /// The hash of each status, which is much smaller than the status, and its effects.
    commits: Vec<(u64, Effects)>,
}

impl UnconfirmedCommits {
    pub fn add(&mut self, status: &JobStatus, effects: Effects) {
        self.commits.push((self.hash_status(status), effects));
    }

    /// Returns the effects of the write that produced the `stored` status, if one did.
    pub fn confirm(&mut self, stored: Option<&JobStatus>) -> Option<Effects> {
        let hash = self.hash_status(stored.filter(|_| !self.commits.is_empty())?);
        let index = self.commits.iter().position(|(candidate, _)| *candidate == hash)?;
        Some(std::mem::take(&mut self.commits).swap_remove(index).1)
    }

    /// For when another write has committed.
    pub fn clear(&mut self) {
        self.commits.clear();
    }

    fn hash_status(&self, status: &JobStatus) -> u64 {
        self.hasher.hash_one(serde_json::to_vec(status).expect("a status is plain data"))
    }
}
