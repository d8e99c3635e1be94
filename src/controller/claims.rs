//! Looks up whether several nodes can mount a job's PersistentVolumeClaims.

use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use futures::future::join_all;
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::Api;

use crate::{cluster::describe, policy::job::ClaimAccess};

/// A lookup delays the reconcile, which may be a failover.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_DELAY: Duration = Duration::from_secs(15);

/// A claim's access modes are immutable, so each is read once.
#[derive(Default)]
pub struct ClaimCache {
    pub access_by_name: HashMap<String, ClaimAccess>,
    /// When to repeat the lookups that failed.
    pub retry_at: Option<Instant>,
}

impl ClaimCache {
    pub async fn look_up(&mut self, api: &Api<PersistentVolumeClaim>, names: HashSet<&String>) {
        if self.retry_at.take_if(|retry_at| Instant::now() >= *retry_at).is_some() {
            self.access_by_name.retain(|_, access| !matches!(access, ClaimAccess::Unknown(_)));
        }
        let missing: Vec<_> = names.into_iter().filter(|name| !self.access_by_name.contains_key(*name)).collect();
        let results = join_all(missing.iter().map(|name| read_access(api, name))).await;
        for (name, access) in missing.into_iter().zip(results) {
            if matches!(access, ClaimAccess::Unknown(_)) {
                self.retry_at.get_or_insert(Instant::now() + RETRY_DELAY);
            }
            self.access_by_name.insert(name.clone(), access);
        }
    }
}

async fn read_access(api: &Api<PersistentVolumeClaim>, name: &str) -> ClaimAccess {
    let modes = match tokio::time::timeout(LOOKUP_TIMEOUT, api.get(name)).await {
        Ok(Ok(claim)) => claim.spec.and_then(|spec| spec.access_modes).unwrap_or_default(),
        Ok(Err(error)) => return ClaimAccess::Unknown(describe(&error)),
        Err(_) => return ClaimAccess::Unknown(format!("timed out after {LOOKUP_TIMEOUT:?}")),
    };
    let is_shared = modes.iter().any(|mode| mode == "ReadWriteMany") || modes == ["ReadOnlyMany"];
    if is_shared { ClaimAccess::Shared } else { ClaimAccess::Exclusive }
}
