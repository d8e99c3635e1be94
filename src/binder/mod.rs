//! Direct binding: works off a backlog of plain pods without a round trip through kube-scheduler for each.
//!
//! kube-scheduler sees the same pods. If it lost a race for one it would mark a bound pod as failed to schedule, and
//! its wasted cycles would take the CPU that binding needs. So the two take turns: the backlog is bound while
//! kube-scheduler waits for the answer to a `filter` call, or when it has stopped calling.

mod pick;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{sleep, timeout, timeout_at},
};

use self::pick::{Pick, PickResult};
use crate::cluster::{self, Live, Note, Path};

/// A bind that the API server throttles keeps its place while it waits, so flow control slows the whole backlog.
const IN_FLIGHT: u32 = 64;
/// A shorter queue is not worth making kube-scheduler wait.
const LEAST_BACKLOG: usize = 4;
/// The longest that kube-scheduler is kept from the pods that only it can place.
const TURN: Duration = Duration::from_secs(1);
/// For kube-scheduler's own watch to show it the last binds of a turn.
const SETTLE: Duration = Duration::from_millis(15);
/// How long kube-scheduler may leave a pod untouched before it is taken to be away.
const PATIENCE: Duration = Duration::from_millis(500);

pub struct Binder {
    live: Arc<Live>,
    slots: Arc<Semaphore>,
    /// When kube-scheduler last had an answer. Unset while there is no sign that there is one.
    last_call: Mutex<Option<Instant>>,
}

impl Binder {
    pub fn new(live: Arc<Live>, has_scheduler: bool) -> Arc<Self> {
        let slots = Arc::new(Semaphore::new(IN_FLIGHT as usize));
        Arc::new(Self { live, slots, last_call: Mutex::new(has_scheduler.then(Instant::now)) })
    }

    /// For `filter` to call before it answers. `is_decided` says that the pod in kube-scheduler's hand has its room.
    pub async fn take_turn(&self, is_decided: bool) {
        *self.last_call.lock() = Some(Instant::now());
        let has_backlog = self.live.view.lock().queue.fresh_count() >= LEAST_BACKLOG;
        if is_decided && has_backlog && self.slots.available_permits() > 0 {
            *self.last_call.lock() = Some(Instant::now() + TURN);
            if self.drain(Duration::ZERO).await {
                drop(timeout(TURN, self.slots.acquire_many(IN_FLIGHT)).await);
                sleep(SETTLE).await;
            }
            *self.last_call.lock() = Some(Instant::now());
        }
    }

    /// Runs for ever, and binds whatever kube-scheduler leaves lying.
    pub async fn run(self: Arc<Self>) {
        loop {
            if self.live.view.lock().queue.fresh_count() == 0 {
                self.live.pod_arrived.notified().await;
            }
            let last_call = *self.last_call.lock();
            let has_bound = match last_call {
                None => self.drain(Duration::ZERO).await,
                Some(at) => at.elapsed() >= PATIENCE && self.drain(PATIENCE).await,
            };
            if !has_bound {
                sleep(PATIENCE / 10).await;
            }
        }
    }

    /// Starts binds for one turn, of pods that have waited for `least_wait`. Returns whether it started any.
    async fn drain(&self, least_wait: Duration) -> bool {
        let (deadline, mut any) = (Instant::now() + TURN, false);
        while let Ok(Ok(slot)) = timeout_at(deadline.into(), self.slots.clone().acquire_owned()).await {
            let now = Instant::now();
            if now >= deadline || self.live.is_over() {
                break;
            }
            let result = pick::next(&mut self.live.view.lock(), now - least_wait, now);
            let pick = match result {
                PickResult::Picked(pick) => pick,
                PickResult::QueueEmpty => break,
                PickResult::LimitReached => {
                    tokio::task::yield_now().await;
                    continue;
                }
            };
            self.live.metrics.time_decision(now.elapsed());
            tokio::spawn(bind(self.live.clone(), pick, slot));
            any = true;
        }
        any
    }
}

/// A pod whose bind is refused is still in kube-scheduler's queue, which tries it again and says what is wrong.
async fn bind(live: Arc<Live>, Pick { pod, node, why }: Pick, _slot: OwnedSemaphorePermit) {
    if cluster::bind(live.clone(), pod.clone(), node.clone(), why, Path::Direct).await.is_ok() {
        let text = format!("Successfully assigned {}/{} to {node}", pod.namespace, pod.name);
        live.events.publish_if_quiet(Note::on_pod(&pod, "Scheduled", text));
    }
}
