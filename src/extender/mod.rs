//! kube-scheduler's extender protocol, over loopback HTTP.
//!
//! kube-scheduler applies every hard constraint and offers all feasible nodes to `filter`. For most pods the answer
//! is one node, reserved at once. A pod with a preference that only kube-scheduler can weigh keeps all nodes and is
//! ranked in `prioritize`. Either way the pod comes back to `bind`. The answers themselves are in [`decide`].

pub mod decide;
mod protocol;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use serde::Deserialize;
use tokio::sync::watch;

use self::{
    decide::{Bind, Filtered},
    protocol::*,
};
use crate::{
    binder::Binder,
    cluster::{self, Live, Path, View},
};

/// A pod of etcd's largest size, and the names of many more nodes than Kubernetes supports.
const BODY_LIMIT: usize = 8 << 20;
/// kube-scheduler takes the lead before this process has listed the cluster, so its first calls wait.
const VIEW_PATIENCE: Duration = Duration::from_secs(20);
const OUTCOME_POLL: Duration = Duration::from_millis(20);

/// Holds the view while this replica leads, and only once the view is complete.
pub type Leading = watch::Receiver<Option<Scheduling>>;

#[derive(Clone)]
pub struct Scheduling {
    pub live: Arc<Live>,
    /// Unset if direct binding is off.
    pub binder: Option<Arc<Binder>>,
}

pub fn router(leading: Leading) -> Router {
    Router::new()
        .route("/filter", post(filter))
        .route("/prioritize", post(prioritize))
        .route("/preempt", post(preempt))
        .route("/bind", post(bind))
        .layer(DefaultBodyLimit::max(BODY_LIMIT))
        .with_state(leading)
}

type Answer = Result<Response, (StatusCode, String)>;

async fn filter(State(leading): State<Leading>, body: Bytes) -> Answer {
    let NodesRequest { pod, mut node_names } = parse(&body)?;
    let (Scheduling { live, binder }, pod) = (complete_view(leading).await?, Arc::new(pod.into()));
    let filtered = timed(&live, |view| decide::filter(view, pod, &node_names, Instant::now()));
    if let Some(binder) = binder {
        binder.take_turn(matches!(filtered, Filtered::One(_))).await;
    }
    let response = match &filtered {
        Filtered::One(node) => FilterResponse { node_names: vec![node], error: "" },
        Filtered::AllBut(left_out) => {
            node_names.retain(|name| left_out.iter().all(|other| **other != **name));
            FilterResponse { node_names, error: "" }
        }
        Filtered::None => FilterResponse::default(),
        // With an error the pod is tried again within seconds. With no nodes it could wait for minutes, or preempt.
        Filtered::TryAgain => FilterResponse { node_names: Vec::new(), error: decide::TRY_AGAIN },
    };
    Ok(Json(response).into_response())
}

async fn prioritize(State(leading): State<Leading>, body: Bytes) -> Answer {
    let NodesRequest { pod, node_names } = parse(&body)?;
    let (live, pod) = (complete_view(leading).await?.live, Arc::new(pod.into()));
    let ranked = timed(&live, |view| decide::prioritize(view, pod, &node_names, Instant::now()));
    let scores: Vec<_> = ranked.iter().rev().zip(1..).map(|(host, score)| HostScore { host, score }).collect();
    Ok(Json(scores).into_response())
}

async fn preempt(State(leading): State<Leading>, body: Bytes) -> Answer {
    let PreemptRequest { pod, mut victims } = parse(&body)?;
    let live = complete_view(leading).await?.live;
    let view = live.view.lock();
    let has_only_standbys = |candidate: &Victims| decide::are_all_standbys(&view, candidate.list_uids());
    if !decide::may_preempt(&view, &pod.into()) {
        victims.clear();
    } else if victims.values().any(has_only_standbys) {
        victims.retain(|_, candidate| has_only_standbys(candidate));
    }
    Ok(Json(PreemptResponse { victims }).into_response())
}

async fn bind(State(leading): State<Leading>, body: Bytes) -> Answer {
    let BindRequest { pod_uid, node } = parse(&body)?;
    let live = complete_view(leading).await?.live;
    let result = loop {
        let decision = decide::begin_bind(&mut live.view.lock(), &pod_uid, &node, Instant::now());
        match decision {
            // kube-scheduler never retries a pod that it was told is bound, so that must be true.
            Ok(Bind::UnderWay) if !live.is_over() => tokio::time::sleep(OUTCOME_POLL).await,
            Ok(Bind::UnderWay) => break Err("this replica has stopped leading".into()),
            Ok(Bind::Send(pod, why)) => {
                // In a task of its own, so that it sees the bind through even if kube-scheduler hangs up.
                let outcome = tokio::spawn(cluster::bind(live, pod, node, why, Path::Extender)).await;
                break outcome
                    .map_err(|error| error.to_string())
                    .and_then(|bound| bound.map_err(|error| error.to_string()));
            }
            Ok(Bind::Done) => break Ok(()),
            Err(why) => break Err(why),
        }
    };
    Ok(Json(BindResponse { error: result.err().unwrap_or_default() }).into_response())
}

fn parse<'a, T: Deserialize<'a>>(body: &'a [u8]) -> Result<T, (StatusCode, String)> {
    serde_json::from_slice(body).map_err(|error| (StatusCode::BAD_REQUEST, error.to_string()))
}

async fn complete_view(mut leading: Leading) -> Result<Scheduling, (StatusCode, String)> {
    let live = tokio::time::timeout(VIEW_PATIENCE, leading.wait_for(Option::is_some)).await;
    let live = live.ok().and_then(|live| live.ok()?.clone());
    live.ok_or((StatusCode::SERVICE_UNAVAILABLE, "this replica does not lead, or is still listing the cluster".into()))
}

fn timed<T>(live: &Live, decide: impl FnOnce(&mut View) -> T) -> T {
    let began = Instant::now();
    let decision = decide(&mut live.view.lock());
    live.metrics.time_decision(began.elapsed());
    decision
}
