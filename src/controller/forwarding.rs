//! Passes a report from a replica that does not lead to the leader.
//!
//! A service mesh balances each request rather than each connection, so a shim cannot stay with the leader.

use std::{net::SocketAddr, time::Duration};

use anyhow::{Context, Result};
use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, Request, StatusCode, header},
    response::{IntoResponse, Response},
};
use evenkeel_shim::protocol::REPORT_PATH;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use tokio::{sync::watch, time::timeout};
use tracing::debug;

/// Marks a forwarded report. Two replicas can each take the other for the leader.
const FORWARDED_HEADER: &str = "evenkeel-forwarded";
/// The leader may be dead, and the shim needs several tries before it counts as silent.
const FORWARD_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub struct ReportForwarder {
    client: Client<HttpConnector, Body>,
    leader_address: watch::Receiver<Option<SocketAddr>>,
}

impl ReportForwarder {
    /// `leader_address` is where another replica that leads takes reports.
    pub fn new(leader_address: watch::Receiver<Option<SocketAddr>>) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        Self { client: Client::builder(TokioExecutor::new()).build(connector), leader_address }
    }

    /// Returns the leader's response, or status 503 if there is none.
    pub async fn forward(&self, headers: &HeaderMap, body: Bytes) -> Response {
        self.send_to_leader(headers, body).await.unwrap_or_else(|error| {
            debug!("report not forwarded: {error:#}");
            StatusCode::SERVICE_UNAVAILABLE.into_response()
        })
    }

    async fn send_to_leader(&self, headers: &HeaderMap, body: Bytes) -> Result<Response> {
        anyhow::ensure!(!headers.contains_key(FORWARDED_HEADER), "it was forwarded already");
        let leader = self.leader_address.borrow().context("the leader's address is unknown")?;
        let mut request = Request::post(format!("http://{leader}{REPORT_PATH}")).header(FORWARDED_HEADER, "true");
        if let Some(token) = headers.get(header::AUTHORIZATION) {
            request = request.header(header::AUTHORIZATION, token);
        }
        let response = timeout(FORWARD_TIMEOUT, self.client.request(request.body(body.into())?)).await??;
        Ok(response.map(Body::new))
    }
}
