//! What is left to do once the controller is gone.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use kube::{Api, Client, api::ListParams};

use super::pods::amend;
use crate::{
    api::names::JOB_LABEL,
    model::{Pod, wire::PodObject},
    policy::job::PodWrite,
};

/// Takes our finalizer off every task pod, and returns how many had it.
pub async fn release_pods(client: &Client) -> kube::Result<usize> {
    let pods = Api::<PodObject>::all(client.clone()).list(&ListParams::default().labels(JOB_LABEL)).await?;
    let held = pods.into_iter().map(Pod::from).filter(|pod| pod.task.as_ref().is_some_and(|task| task.has_finalizer));
    let release = async |pod| amend(client, &PodWrite::Release(&Arc::new(pod)), "").await;
    stream::iter(held).map(release).buffer_unordered(16).try_fold(0, async |count, ()| Ok(count + 1)).await
}
