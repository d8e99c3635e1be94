//! Stands between the server and the real API server, to delay, cut and count what passes.

use std::{collections::BTreeSet, fs, path::PathBuf, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    http::{Method, StatusCode, header},
    response::{IntoResponse, Response},
};
use futures::{
    StreamExt,
    channel::mpsc,
    stream::{AbortHandle, Abortable},
};
use kube::Client;
use parking_lot::{Mutex, MutexGuard};
use tokio::{net::TcpListener, sync::Semaphore, task::JoinHandle, time::sleep};

use super::{ControlPlane, kubeconfig};
use crate::api::connect;

/// Each takes a connection, and thousands of TLS handshakes at once stall an API server that is short of CPU.
const BINDS_AT_ONCE: usize = 32;

#[derive(Default)]
pub struct Interference {
    pub watch_lag: Duration,
    /// For lists of pods.
    pub list_delay: Duration,
    /// Binds reach the API server only once this is unset.
    pub holds_binds: bool,
    /// Once this many more writes have passed, the answer to the last is lost and no other gets through.
    pub writes_left: Option<usize>,
    /// The next request whose method, path or body contains this text is forwarded, and then answered with 504.
    pub time_out_after_forwarding: Option<String>,
    /// The next request whose method, path or body contains this text is answered with 500, and not forwarded.
    pub fail_before_forwarding: Option<String>,
    /// The next list of pods is never answered.
    pub stalls_next_pod_list: bool,
    /// Each request, as its method and path, whatever the answer.
    pub requests: Vec<String>,
    /// Each write that the API server accepted, as its method and path.
    pub writes: Vec<String>,
    /// Each kind of request that it accepted, as the verb and resource of an RBAC rule.
    pub used: BTreeSet<String>,
    watches: Vec<AbortHandle>,
    /// The watches at lower indexes of `watches` deliver nothing, and stay open.
    stalled_watch_count: usize,
}

pub struct Proxy {
    pub kubeconfig: PathBuf,
    interference: Arc<Mutex<Interference>>,
    server: JoinHandle<()>,
}

impl Proxy {
    pub async fn start(plane: &ControlPlane) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let path = plane.path(&format!("proxy-{}", address.port()));
        fs::write(&path, kubeconfig(&format!("http://{address}"), "unused")).unwrap();
        let interference = Arc::default();
        let binds = Arc::new(Semaphore::new(BINDS_AT_ONCE));
        let state = (connect(&plane.service_account()).await, Arc::clone(&interference), binds);
        let server = tokio::spawn(async {
            axum::serve(listener, Router::new().fallback(forward).with_state(state)).await.unwrap()
        });
        Self { kubeconfig: path, interference, server }
    }

    /// Ends every watch, and loses what they had yet to deliver.
    pub fn cut_watches(&self) {
        let mut interference = self.interference();
        interference.watch_lag = Duration::ZERO;
        interference.stalled_watch_count = 0;
        interference.watches.drain(..).for_each(|watch| watch.abort());
    }

    /// Makes every open watch silent without closing it, as when the API server's machine loses power.
    pub fn stall_watches(&self) {
        let mut interference = self.interference();
        interference.stalled_watch_count = interference.watches.len();
    }

    /// Counts the requests whose method and path contain `text`.
    pub fn count_requests(&self, text: &str) -> usize {
        self.interference().requests.iter().filter(|request| request.contains(text)).count()
    }

    pub fn interference(&self) -> MutexGuard<'_, Interference> {
        self.interference.lock()
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.server.abort();
    }
}

async fn forward(
    State((client, interference, binds)): State<(Client, Arc<Mutex<Interference>>, Arc<Semaphore>)>,
    request: Request,
) -> Response {
    let (mut parts, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else { return StatusCode::BAD_REQUEST.into_response() };
    let (uri, line) = (parts.uri.to_string(), format!("{} {}", parts.method, parts.uri.path()));
    let is_watch = uri.contains("watch=true");
    let is_write = parts.method != Method::GET && !uri.contains("dryRun") && !line.ends_with("/events");

    let is_pod_list = line == "GET /api/v1/pods" && !is_watch;
    let matches = |text: &mut String| line.contains(&**text) || String::from_utf8_lossy(&body).contains(&**text);
    interference.lock().requests.push(line.clone());
    let times_out = interference.lock().time_out_after_forwarding.take_if(matches).is_some();
    if interference.lock().fail_before_forwarding.take_if(matches).is_some() {
        return StatusCode::INTERNAL_SERVER_ERROR.into_response();
    }
    if is_pod_list && std::mem::take(&mut interference.lock().stalls_next_pod_list) {
        return std::future::pending().await;
    }

    let (delay, writes_left) = {
        let mut interference = interference.lock();
        let delay = if is_pod_list { interference.list_delay } else { Duration::ZERO };
        let left = interference.writes_left.filter(|_| is_write);
        interference.writes_left = left.map(|left| left.saturating_sub(1)).or(interference.writes_left);
        (delay, left)
    };
    if writes_left == Some(0) {
        return std::future::pending().await;
    }
    parts.headers.remove(header::HOST);
    parts.headers.remove(header::AUTHORIZATION);
    // In a task of its own, so that a request lands even if its sender has given up.
    let gate = line.ends_with("/binding").then(|| interference.clone());
    let sent = tokio::spawn(async move {
        sleep(delay).await;
        while gate.as_ref().is_some_and(|gate| gate.lock().holds_binds) {
            sleep(Duration::from_millis(500)).await;
        }
        let _turn = if gate.is_some() { Some(binds.acquire().await) } else { None };
        client.send(Request::from_parts(parts, body.into())).await
    });
    let Ok(Ok(response)) = sent.await else { return StatusCode::BAD_GATEWAY.into_response() };
    if response.status().is_success() || response.status() == StatusCode::NOT_FOUND {
        interference.lock().used.insert(verb_and_resource(&line, is_watch));
    }
    if is_write && response.status().is_success() {
        interference.lock().writes.push(line);
    }
    if writes_left == Some(1) {
        return std::future::pending().await;
    }
    if times_out {
        return StatusCode::GATEWAY_TIMEOUT.into_response();
    }
    response.map(|body| if is_watch { lagged(Body::new(body), interference) } else { Body::new(body) })
}

fn verb_and_resource(line: &str, is_watch: bool) -> String {
    let (method, path) = line.split_once(' ').unwrap();
    let parts: Vec<_> = path.split('/').skip(if path.starts_with("/apis/") { 4 } else { 3 }).collect();
    let parts = if parts[0] == "namespaces" { &parts[2..] } else { &parts[..] };
    let verb = match method {
        "GET" if is_watch => "watch",
        "GET" if parts.len() == 1 => "list",
        "POST" => "create",
        "PUT" => "update",
        other => &other.to_lowercase(),
    };
    format!("{verb} {}{}", parts[0], parts.get(2).map_or_default(|part| format!("/{part}")))
}

fn lagged(body: Body, interference: Arc<Mutex<Interference>>) -> Body {
    let (sender, chunks) = mpsc::unbounded();
    let (handle, registration) = AbortHandle::new_pair();
    let index = {
        let mut interference = interference.lock();
        interference.watches.push(handle);
        interference.watches.len() - 1
    };
    let lag_source = interference.clone();
    let due = move || tokio::time::Instant::now() + lag_source.lock().watch_lag;
    tokio::spawn(body.into_data_stream().map(move |chunk| Ok((due(), chunk))).forward(sender));
    let delivered = chunks.then(move |(due, chunk)| {
        let interference = interference.clone();
        async move {
            tokio::time::sleep_until(due).await;
            if index < interference.lock().stalled_watch_count {
                std::future::pending::<()>().await;
            }
            chunk
        }
    });
    Body::from_stream(Abortable::new(delivered, registration))
}
