//! The job controller.
//!
//! ```text
//! job and pod watches ─┐                                      ┌─▶ desk ──replies──▶ shims
//! shims ─reports─▶ desk ┴▶ reconcile ─▶ policy ─▶ status write ┴─▶ pod writes
//! ```
//!
//! [`reconcile`] gathers what is known, asks the policy, and commits the result before anything follows from it.
//! [`chores`] does what belongs to no single job.

mod chores;
mod claims;
mod create_backoff;
pub mod desk;
pub mod forwarding;
mod memory;
mod node_probe;
mod pod_writer;
mod pods;
mod preemption;
mod reconcile;
pub mod reports;
mod turns;
pub mod uninstall;
mod warning_events;

use std::{sync::Arc, time::Duration};

use foldhash::{HashMap, HashSet};
use futures::{StreamExt, stream};
use kube::{Api, core::DeserializeGuard};
use kube_runtime::{
    Controller,
    controller::{self, Action},
    reflector::ObjectRef,
};
use parking_lot::Mutex;
use tracing::warn;

use self::{desk::Desk, memory::Memory, reconcile::ReconcileError, reports::Tokens, turns::Turns};
use crate::{
    api::FaultTolerantJob,
    cluster::{
        JobKey, Live, Urgency, Wakes,
        watch::{self, WatchBackoff},
    },
    model::Uid,
    policy::{backoff::Backoff, job::ShimConfig},
};

/// An event for the job ends the delay early.
const RECONCILE_BACKOFF: Backoff = Backoff { initial: Duration::from_millis(250), max: Duration::from_secs(8) };

/// A job can take over a mebibyte.
const JOB_PAGE_SIZE: u32 = 500;

/// One unreadable job must not stop the watch of all the others.
type StoredJob = DeserializeGuard<FaultTolerantJob>;

pub struct Jobs {
    live: Arc<Live>,
    shim: ShimConfig,
    desk: Mutex<Desk>,
    tokens: Tokens,
    turns: Turns,
    memories: Mutex<HashMap<JobKey, Memory>>,
    /// Standbys that have been asked to give way.
    yielding: Mutex<HashSet<Uid>>,
    /// The latest warning event of each task pod that has not started.
    pod_warnings: Mutex<HashMap<Uid, String>>,
}

impl Jobs {
    pub fn new(live: Arc<Live>, shim: ShimConfig) -> Arc<Self> {
        let desk = Mutex::new(Desk::new(std::time::Instant::now()));
        Arc::new(Self {
            live,
            shim,
            desk,
            tokens: Tokens::default(),
            turns: Turns::default(),
            memories: Mutex::default(),
            yielding: Mutex::default(),
            pod_warnings: Mutex::default(),
        })
    }

    /// Runs for ever.
    pub async fn run(self: Arc<Self>, mut woken: Wakes) {
        let jobs = self.clone();
        let woken = stream::poll_fn(move |context| woken.poll_recv(context)).map(move |(job, urgency)| {
            if urgency == Urgency::Alarm {
                jobs.turns.hurry(&job);
            }
            object_ref(&job)
        });
        let controller = Controller::new(
            Api::<StoredJob>::all(self.live.clients.watches.clone()),
            watch::build_config().page_size(JOB_PAGE_SIZE),
        )
        .trigger_backoff(WatchBackoff::default())
        .reconcile_on(woken);
        let store = controller.store();
        let on_error = |job: Arc<StoredJob>, ReconcileError { error, failure_count }: &ReconcileError, _| {
            warn!(job = %ObjectRef::from_obj(&*job), error = crate::cluster::describe(error), "reconcile failed");
            Action::requeue(RECONCILE_BACKOFF.get_delay(*failure_count))
        };
        let reconciling = controller.run(reconcile::reconcile, on_error, self.clone()).for_each(|result| async {
            if let Err(controller::Error::QueueError(error)) = result {
                warn!(%error, "watch of jobs failed");
            }
        });
        tokio::join!(
            reconciling,
            chores::run(&self, &store),
            node_probe::probe_overdue_nodes(&self),
            preemption::preempt_standbys(&self),
            warning_events::follow_warning_events(&self),
        );
    }
}

fn object_ref(job: &JobKey) -> ObjectRef<StoredJob> {
    ObjectRef::new(&job.name).within(&job.namespace)
}
