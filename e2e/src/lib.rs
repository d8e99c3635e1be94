//! The harness for tests and benchmarks against real Kubernetes components.
//!
//! [`bare`] starts etcd, kube-apiserver and kube-scheduler on loopback, for whatever needs no real kubelet. [`kind`]
//! drives the cluster that `make up` starts. Both use the binaries in `target/dist` and the tools in `.tools/bin`.
//! Everything here panics on failure, and a panic prints the logs and objects needed to debug it.

pub mod api;
pub mod bare;
pub mod chaos;
pub mod churn;
pub mod kind;
pub mod objects;
pub mod process;
pub mod ticks;

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

/// Generous, since it bounds only how long a failure takes to show.
pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("this crate is in the workspace").into()
}

/// Polls until `probe` finds something.
pub async fn until<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> T {
    until_within(PATIENCE, what, probe).await
}

pub async fn until_within<T>(patience: Duration, what: &str, mut probe: impl AsyncFnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = probe().await {
            return found;
        }
        assert!(began.elapsed() < patience, "waited {patience:?} in vain until {what}");
        tokio::time::sleep((began.elapsed() / 20).clamp(Duration::from_millis(50), Duration::from_millis(500))).await;
    }
}

/// How often the tests of races repeat: `$EVENKEEL_RACE_ROUNDS`, or once.
pub fn get_race_round_count() -> usize {
    std::env::var("EVENKEEL_RACE_ROUNDS").map_or(1, |count| count.parse().expect("EVENKEEL_RACE_ROUNDS is a number"))
}

/// For showing that something does not happen.
pub async fn pass(seconds: u64) {
    tokio::time::sleep(Duration::from_secs(seconds)).await;
}
