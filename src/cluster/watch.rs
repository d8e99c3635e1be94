//! Watches that keep the view current.

use std::{
    fmt::Debug,
    hash::Hash,
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashSet;
use futures::StreamExt;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::Service;
use kube::{Api, Resource, ResourceExt};
use kube_runtime::{
    WatchStreamExt,
    utils::Backoff,
    watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use tokio::sync::Barrier;
use tracing::warn;

use super::{Live, Urgency, View};
use crate::{
    model::{
        Name, Pod, ServiceKey, Services, TaskPod, Uid,
        wire::{NodeObject, PodObject},
    },
    policy::backoff,
};

/// The parties to the barrier of [`run`]: three watches and whoever waits for them.
pub const PARTIES: usize = 4;
const PAGE_SIZE: u32 = 2000;
/// The API server ends each watch after this long, and it is then resumed. A half-open connection looks like a quiet
/// watch, and kube-runtime abandons one 5 s after this.
pub const WATCH_TIMEOUT_SECONDS: u32 = 15;
/// The default maximum of a minute would leave the leader blind for that long after an outage.
const WATCH_BACKOFF: backoff::Backoff =
    backoff::Backoff { initial: Duration::from_millis(250), max: Duration::from_secs(4) };
/// An error that comes this long after the previous one starts the backoff anew.
const WATCH_BACKOFF_RESET: Duration = Duration::from_secs(60);

pub fn build_config() -> watcher::Config {
    watcher::Config::default().page_size(PAGE_SIZE).timeout(WATCH_TIMEOUT_SECONDS)
}

/// Yields the delay after each error of one watch.
#[derive(Default)]
pub struct WatchBackoff {
    failure_count: u32,
    last_failure: Option<Instant>,
}

impl WatchBackoff {
    /// Records an error at `now`, and returns the delay before the next attempt.
    pub fn record_failure(&mut self, now: Instant) -> Duration {
        if self.last_failure.is_some_and(|last_failure| now >= last_failure + WATCH_BACKOFF_RESET) {
            self.failure_count = 0;
        }
        self.last_failure = Some(now);
        self.failure_count = self.failure_count.saturating_add(1);
        WATCH_BACKOFF.get_delay(self.failure_count)
    }
}

impl Iterator for WatchBackoff {
    type Item = Duration;

    fn next(&mut self) -> Option<Duration> {
        Some(self.record_failure(Instant::now()))
    }
}

impl Backoff for WatchBackoff {
    /// The watcher calls this for every event, even the one that announces another attempt to list.
    fn reset(&mut self) {}
}

/// Runs for ever. `complete` is passed once every kind has been listed.
pub async fn run(live: Arc<Live>, complete: Arc<Barrier>) {
    let (live, complete) = (&*live, &*complete);
    tokio::join!(
        mirror::<NodeObject>(live, complete),
        mirror::<PodObject>(live, complete),
        mirror::<Service>(live, complete)
    );
}

/// A kind of object that the view holds.
trait Mirrored: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static {
    type Key: Eq + Hash;

    fn key(&self) -> Self::Key;
    fn known(view: &View) -> Vec<Self::Key>;
    fn put(self, live: &Live);
    fn remove(key: Self::Key, live: &Live);
}

async fn mirror<K: Mirrored>(live: &Live, complete: &Barrier) {
    let api = Api::<K>::all(live.clients.watches.clone());
    let mut events = pin!(watcher::watcher(api, build_config()).backoff(WatchBackoff::default()));
    let (mut listed, mut barrier) = (HashSet::default(), Some(complete));
    while let Some(event) = events.next().await {
        match event {
            Ok(Event::Apply(object)) => object.put(live),
            Ok(Event::Delete(object)) => K::remove(object.key(), live),
            Ok(Event::Init) => listed.clear(),
            Ok(Event::InitApply(object)) => {
                listed.insert(object.key());
                object.put(live);
            }
            Ok(Event::InitDone) => {
                // What a fresh list lacks was deleted while the watch was down.
                let (known, listed) = (K::known(&live.view.lock()), std::mem::take(&mut listed));
                known.into_iter().filter(|key| !listed.contains(key)).for_each(|key| K::remove(key, live));
                if let Some(barrier) = barrier.take() {
                    barrier.wait().await;
                }
            }
            Err(error) => warn!(kind = %K::kind(&()), %error, "watch failed"),
        }
    }
}

impl Mirrored for NodeObject {
    type Key = Name;

    fn key(&self) -> Name {
        self.name_any().into()
    }

    fn known(view: &View) -> Vec<Name> {
        view.cluster().ids().map(|id| view.cluster()[id].name.clone()).collect()
    }

    fn put(self, live: &Live) {
        let node = self.into();
        live.wake(live.view.lock().put_node(node, Timestamp::now()), Urgency::Alarm);
    }

    fn remove(name: Name, live: &Live) {
        live.wake(live.view.lock().remove_node(&name), Urgency::Alarm);
    }
}

impl Mirrored for PodObject {
    type Key = Uid;

    fn key(&self) -> Uid {
        self.metadata.uid.as_deref().unwrap_or_default().into()
    }

    fn known(view: &View) -> Vec<Uid> {
        view.pods().map(|pod| pod.uid.clone()).collect()
    }

    fn put(self, live: &Live) {
        let pod = Pod::from(self);
        let is_waiting = pod.ours && pod.is_waiting_for_a_node();
        let is_evicted = |task: &TaskPod| task.has_finalizer && (task.disrupted || pod.deleted.is_some());
        let urgency = if pod.task.as_deref().is_some_and(is_evicted) { Urgency::Alarm } else { Urgency::Routine };
        live.wake(live.view.lock().put_pod(pod, Instant::now()), urgency);
        if is_waiting {
            live.pod_arrived.notify_one();
        }
    }

    fn remove(uid: Uid, live: &Live) {
        live.wake(live.view.lock().remove_pod(&uid), Urgency::Routine);
    }
}

impl Mirrored for Service {
    type Key = ServiceKey;

    fn key(&self) -> ServiceKey {
        Services::key(self)
    }

    fn known(view: &View) -> Vec<ServiceKey> {
        view.cluster().services().keys().collect()
    }

    fn put(self, live: &Live) {
        live.view.lock().ledger.cluster.services_mut().put(self);
    }

    fn remove(key: ServiceKey, live: &Live) {
        live.view.lock().ledger.cluster.services_mut().remove(&key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn watch_backoff_doubles_to_its_maximum_and_resets_after_a_minute_without_errors() {
        let start = Instant::now();
        let mut backoff = WatchBackoff::default();
        let failure_seconds = [0, 1, 2, 3, 5, 9, 69];
        let delays = failure_seconds.map(|second| backoff.record_failure(start + Duration::from_secs(second)));
        assert_eq!(delays, [250, 500, 1000, 2000, 4000, 4000, 250].map(Duration::from_millis));
    }
}
