//! Writes Kubernetes events in the background. They are a courtesy, so a flood is dropped rather than queued.

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::Client;
use kube_runtime::events::{Event, EventType, Recorder};
use tokio::sync::mpsc;
use tracing::debug;

use crate::{
    api::{limits::clip, names::SCHEDULER},
    model::Pod,
};

const QUEUE: usize = 1000;
const WRITERS: usize = 2;

pub struct Note {
    pub about: ObjectReference,
    pub warning: bool,
    pub reason: &'static str,
    pub text: String,
}

impl Note {
    pub fn on_pod(pod: &Pod, reason: &'static str, text: String) -> Self {
        let about = ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            namespace: Some(pod.namespace.to_string()),
            name: Some(pod.name.to_string()),
            uid: Some(pod.uid.as_str().into()),
            ..ObjectReference::default()
        };
        Self { about, warning: false, reason, text }
    }
}

pub struct EventSink(mpsc::Sender<Note>);

impl EventSink {
    /// The writer ends once the sink is dropped.
    pub fn spawn(client: Client) -> Self {
        let (sender, mut notes) = mpsc::channel(QUEUE);
        let notes = stream::poll_fn(move |context| notes.poll_recv(context));
        tokio::spawn(notes.for_each_concurrent(WRITERS, move |note| write(client.clone(), note)));
        Self(sender)
    }

    /// For events that come by the thousand, and must not crowd out the others.
    pub fn publish_if_quiet(&self, note: Note) {
        if self.0.capacity() > QUEUE / 2 {
            self.publish(note);
        }
    }

    pub fn publish(&self, note: Note) {
        let _ = self.0.try_send(note);
    }
}

async fn write(client: Client, Note { about, warning, reason, text }: Note) {
    let type_ = if warning { EventType::Warning } else { EventType::Normal };
    let event = Event { type_, reason: reason.into(), action: reason.into(), note: Some(clip(&text)), secondary: None };
    // A recorder merges events that share a reason even if their text differs, so each gets a new one.
    if let Err(error) = Recorder::new(client, SCHEDULER.into()).publish(&event, &about).await {
        debug!(%error, reason, "event not written");
    }
}
