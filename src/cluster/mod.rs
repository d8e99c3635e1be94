//! The leader's link to the cluster.
//!
//! [`watch`] feeds nodes, pods and Services into the [`View`], whose [`Ledger`] adds the placements that the
//! watches have not shown yet. Everything that decides reads that one view, under one lock that is never held
//! across I/O.

mod bind;
mod events;
mod kubelets;
mod ledger;
mod queue;
pub mod safety;
mod view;
pub mod watch;

use std::{sync::Arc, time::Duration};

use kube::{
    Api, Client, Config,
    api::{DeleteParams, Preconditions},
};
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

pub use self::{
    bind::{BindError, Path, bind},
    events::{EventSink, Note},
    ledger::{Claim, Hold, Ledger},
    view::{JobKey, View},
};
use crate::{
    metrics::Metrics,
    model::{Pod, wire::PodObject},
};

/// How long a request other than a watch may go unanswered.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// The same for a page of a list, and for the silence of a watch, which [`watch::build_config`] ends sooner.
const LIST_TIMEOUT: Duration = Duration::from_secs(30);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// What the parts of one leader's term share. A new term starts from nothing.
pub struct Live {
    pub clients: Clients,
    pub view: Mutex<View>,
    pub events: EventSink,
    pub metrics: Arc<Metrics>,
    /// Signalled when one of Evenkeel's pods starts to wait for a node.
    pub pod_arrived: Notify,
    /// Asks the job controller to look at a job.
    wakes: mpsc::UnboundedSender<(JobKey, Urgency)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    Routine,
    /// An attempt may have been lost.
    Alarm,
}

pub type Wakes = mpsc::UnboundedReceiver<(JobKey, Urgency)>;

impl Live {
    pub fn new(clients: Clients, view: View, metrics: Arc<Metrics>) -> (Arc<Self>, Wakes) {
        let (wakes, woken) = mpsc::unbounded_channel();
        let events = EventSink::spawn(clients.requests.clone());
        (Arc::new(Self { clients, view: Mutex::new(view), events, metrics, pod_arrived: Notify::new(), wakes }), woken)
    }

    /// Whether this replica has stopped leading.
    pub fn is_over(&self) -> bool {
        self.wakes.is_closed()
    }

    pub fn wake(&self, jobs: impl IntoIterator<Item = JobKey>, urgency: Urgency) {
        // The receiver is gone only when the term is over.
        let _ = jobs.into_iter().try_for_each(|job| self.wakes.send((job, urgency)));
    }
}

/// Neither retries on its own: a late eviction or bind would act on a stale decision.
#[derive(Clone)]
pub struct Clients {
    pub requests: Client,
    /// For lists and watches.
    pub watches: Client,
}

impl Clients {
    pub fn new(config: &Config) -> kube::Result<Self> {
        let mut config = config.clone();
        config.default_retry = false;
        config.connect_timeout = Some(CONNECT_TIMEOUT);
        config.reset_reader_on_write = true;
        config.read_timeout = Some(LIST_TIMEOUT);
        let watches = config.clone().try_into()?;
        config.read_timeout = Some(REQUEST_TIMEOUT);
        Ok(Self { requests: config.try_into()?, watches })
    }
}

/// Deletes `pod`. The UID precondition spares a newer pod of the same name.
pub async fn delete_pod(client: &Client, pod: &Pod) -> kube::Result<()> {
    let preconditions = Preconditions { uid: Some(pod.uid.as_str().into()), resource_version: None };
    let api = Api::<PodObject>::namespaced(client.clone(), &pod.namespace);
    api.delete(&pod.name, &DeleteParams::default().preconditions(preconditions)).await.map(drop)
}

/// The API server's answer, if the error is one.
pub fn status_of(error: &kube::Error) -> Option<&kube::core::Status> {
    match error {
        kube::Error::Api(status) => Some(status),
        _ => None,
    }
}

pub fn has_code(error: &kube::Error, codes: &[u16]) -> bool {
    status_of(error).is_some_and(|status| codes.contains(&status.code))
}

/// The error without kube's dump of the whole response.
pub fn describe(error: &kube::Error) -> String {
    status_of(error).map_or_else(|| error.to_string(), |status| status.message.clone())
}
