//! Bounds how many jobs are reconciled at once, without making a failover wait behind a backlog of routine work.

use foldhash::HashSet;
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore, SemaphorePermit};

use crate::cluster::JobKey;

/// Both are for each lane. A pass mostly waits for the API server, whose flow control would answer more pod writes
/// than this by refusing status writes too.
const PASSES: usize = 32;
const POD_WRITES: usize = 64;

struct Lane {
    passes: Semaphore,
    pod_writes: Semaphore,
}

impl Default for Lane {
    fn default() -> Self {
        Self { passes: Semaphore::new(PASSES), pod_writes: Semaphore::new(POD_WRITES) }
    }
}

impl Lane {
    async fn enter(&self) -> Turn<'_> {
        Turn { lane: self, _pass: self.passes.acquire().await.expect("a lane is never closed") }
    }
}

pub struct Turn<'a> {
    lane: &'a Lane,
    _pass: SemaphorePermit<'a>,
}

impl Turn<'_> {
    pub async fn write<T>(&self, request: impl Future<Output = T>) -> T {
        let _slot = self.lane.pod_writes.acquire().await;
        request.await
    }
}

#[derive(Default)]
pub struct Turns {
    routine: Lane,
    express: Lane,
    /// The jobs whose next pass is urgent.
    urgent: Mutex<HashSet<JobKey>>,
    hurried: Notify,
}

impl Turns {
    /// Also moves a pass that is already waiting to the express lane.
    pub fn hurry(&self, job: &JobKey) {
        if self.urgent.lock().insert(job.clone()) {
            self.hurried.notify_waiters();
        }
    }

    pub async fn wait(&self, job: &JobKey) -> Turn<'_> {
        let is_hurried = async {
            loop {
                let hurried = self.hurried.notified();
                if self.urgent.lock().remove(job) {
                    break;
                }
                hurried.await;
            }
        };
        tokio::select! {
            biased;
            () = is_hurried => self.express.enter().await,
            turn = self.routine.enter() => turn,
        }
    }

    pub fn forget(&self, is_gone: impl Fn(&JobKey) -> bool) {
        self.urgent.lock().retain(|job| !is_gone(job));
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures::{future::join_all, poll};

    use super::*;

    #[tokio::test]
    async fn a_job_that_is_hurried_passes_those_before_it() {
        let (turns, [first, second]) =
            (Turns::default(), ["a", "b"].map(|name| JobKey { name: name.into(), ..JobKey::default() }));
        let _busy = join_all((0..PASSES).map(|_| turns.wait(&first))).await;
        let (mut routine, mut urgent) = (pin!(turns.wait(&first)), pin!(turns.wait(&second)));
        assert!(poll!(&mut routine).is_pending() && poll!(&mut urgent).is_pending());
        turns.hurry(&second);
        assert!(poll!(&mut routine).is_pending() && poll!(&mut urgent).is_ready());
    }
}
