//! The endpoint at which shims report. A pod-bound token says which pod is speaking, and the report cannot say otherwise.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    body::Bytes,
    extract::{DefaultBodyLimit, State},
    http::{HeaderMap, StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use evenkeel_shim::{
    files::{MAX_OUTPUT_BYTES, encoded_size},
    protocol::{Activity, REPORT_PATH, Report, Verdict, Witness},
};
use foldhash::HashMap;
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec};
use kube::{Api, Client, api::PostParams};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use super::{Jobs, desk::Refused, forwarding::ReportForwarder};
use crate::{api::names::AUDIENCE, cluster::Urgency, model::Uid};

const BODY_LIMIT: usize = 8 * 1024;
const TOKEN_LIMIT: usize = 8 * 1024;
/// Bounds what a flood of made-up tokens can ask of the API server.
const REVIEWS_AT_ONCE: usize = 16;
/// A reviewed token is trusted while it stays in use: a shim must be able to report its end after its pod is gone.
const IDLE_TOKEN_LIFETIME: Duration = Duration::from_secs(120);

/// `leading` holds the controller while this replica leads. At other times `forwarder` passes reports on.
pub fn router(leading: watch::Receiver<Option<Arc<Jobs>>>, forwarder: ReportForwarder) -> Router {
    let router = Router::new().route(REPORT_PATH, post(report)).layer(DefaultBodyLimit::max(BODY_LIMIT));
    router.with_state((leading, forwarder))
}

#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum Rejection {
    Unauthenticated,
    #[strum(serialize = "unauthenticated")]
    ExpiredToken,
    Malformed,
    UnknownPod,
    Replayed,
    ReviewFailed,
}

async fn report(
    State((leading, forwarder)): State<(watch::Receiver<Option<Arc<Jobs>>>, ReportForwarder)>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let Some(jobs) = leading.borrow().clone() else {
        // Closing the connection makes the shim connect anew, and the Service may then pick the leader.
        return ([(header::CONNECTION, "close")], forwarder.forward(&headers, body).await).into_response();
    };
    let result = accept(&jobs, &headers, &body).await;
    jobs.live.metrics.count_report(result.as_ref().map_or_else(|&rejection| rejection.into(), |_| "accepted"));
    result.unwrap_or_else(|rejection| {
        if matches!(rejection, Rejection::ExpiredToken | Rejection::ReviewFailed) {
            jobs.desk.lock().record_unverified_report(Instant::now());
        }
        let status = match rejection {
            Rejection::Unauthenticated | Rejection::ExpiredToken => StatusCode::UNAUTHORIZED,
            Rejection::Malformed => StatusCode::BAD_REQUEST,
            Rejection::UnknownPod => StatusCode::NOT_FOUND,
            Rejection::Replayed => StatusCode::CONFLICT,
            Rejection::ReviewFailed => StatusCode::SERVICE_UNAVAILABLE,
        };
        status.into_response()
    })
}

async fn accept(jobs: &Jobs, headers: &HeaderMap, body: &[u8]) -> Result<Response, Rejection> {
    let token = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let token = token.filter(|token| token.len() <= TOKEN_LIMIT).ok_or(Rejection::Unauthenticated)?;
    let report: Report = serde_json::from_slice(body).map_err(|_| Rejection::Malformed)?;
    if matches!(&report.activity, Activity::Ended(Verdict::Succeeded(outputs)) if encoded_size(outputs) > MAX_OUTPUT_BYTES)
    {
        return Err(Rejection::Malformed);
    }
    let pod = jobs.tokens.identify(&jobs.live.clients.requests, token).await?;
    let tells_of_loss = report.standby_lost.is_some()
        || matches!(report.primary, Witness::Silent | Witness::Lapsed)
        || matches!(&report.activity, Activity::Ended(verdict) if verdict.is_interrupted());
    let (reply, job) = jobs.desk.lock().hear(&pod, report, Instant::now()).map_err(|refused| match refused {
        Refused::Unknown => Rejection::UnknownPod,
        Refused::Replayed => Rejection::Replayed,
    })?;
    jobs.live.wake(job, if tells_of_loss { Urgency::Alarm } else { Urgency::Routine });
    Ok(Json(reply).into_response())
}

/// The pods behind the tokens that the API server has vouched for.
pub struct Tokens {
    known: Mutex<HashMap<Box<str>, (Uid, Instant)>>,
    reviews: Semaphore,
}

impl Default for Tokens {
    fn default() -> Self {
        Self { known: Mutex::default(), reviews: Semaphore::new(REVIEWS_AT_ONCE) }
    }
}

impl Tokens {
    pub fn forget_idle(&self, now: Instant) {
        self.known.lock().retain(|_, (_, used)| now < *used + IDLE_TOKEN_LIFETIME);
    }

    async fn identify(&self, client: &Client, token: &str) -> Result<Uid, Rejection> {
        if let Some((pod, used)) = self.known.lock().get_mut(token) {
            *used = Instant::now();
            return Ok(pod.clone());
        }
        let _turn = self.reviews.acquire().await;
        let spec = TokenReviewSpec { audiences: Some(vec![AUDIENCE.into()]), token: Some(token.into()) };
        let review = TokenReview { spec, ..TokenReview::default() };
        let review = Api::all(client.clone()).create(&PostParams::default(), &review).await;
        let review: TokenReview = review.map_err(|_| Rejection::ReviewFailed)?;
        // The API server checks the expiry only after the signature.
        if review
            .status
            .as_ref()
            .and_then(|status| status.error.as_ref())
            .is_some_and(|error| error.contains("expired"))
        {
            return Err(Rejection::ExpiredToken);
        }
        let pod = vouched_pod(review).ok_or(Rejection::Unauthenticated)?;
        self.known.lock().insert(token.into(), (pod.clone(), Instant::now()));
        Ok(pod)
    }
}

fn vouched_pod(review: TokenReview) -> Option<Uid> {
    let status = review.status.filter(|status| status.authenticated == Some(true))?;
    // An authenticator that knows nothing of audiences accepts the token and leaves ours out.
    status.audiences?.iter().find(|audience| *audience == AUDIENCE)?;
    Some(status.user?.extra?.get("authentication.kubernetes.io/pod-uid")?.first()?.as_str().into())
}
