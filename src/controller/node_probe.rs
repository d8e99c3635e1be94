//! Tells a shim that is starved of CPU from one whose node is dead, hung or cut off.
//!
//! While a shim's report is overdue, its pod's address and its kubelet are probed. The first shows that the pod
//! network works. The second shows that the node runs user-space code, which the kernel's answer alone does not.

use std::{
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use foldhash::HashMap;
use futures::{StreamExt, stream};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};

use super::Jobs;
use crate::{model::Uid, policy::job::DOOR_PORT};

const PROBE_INTERVAL: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_CONCURRENT_PROBES: usize = 64;

struct ProbeTarget {
    kubelet: SocketAddr,
    /// That of one of `pods`.
    pod_address: SocketAddr,
    pods: Vec<Uid>,
}

/// Runs for ever.
pub async fn probe_overdue_nodes(controller: &Jobs) {
    loop {
        sleep(PROBE_INTERVAL).await;
        let probe = async |target: ProbeTarget| {
            let answers = async { tokio::try_join!(probe_kubelet(target.kubelet), probe_pod(target.pod_address)) };
            if matches!(timeout(PROBE_TIMEOUT, answers).await, Ok(Ok(_))) {
                controller.desk.lock().record_node_response(&target.pods, Instant::now());
            }
        };
        stream::iter(list_targets(controller)).for_each_concurrent(MAX_CONCURRENT_PROBES, probe).await;
    }
}

/// Returns one target for each node with an overdue shim.
fn list_targets(controller: &Jobs) -> Vec<ProbeTarget> {
    let overdue = controller.desk.lock().list_overdue(Instant::now());
    if overdue.is_empty() {
        return Vec::new();
    }
    let view = controller.live.view.lock();
    let get_addresses = |uid: &Uid| {
        let pod = view.pod(uid)?;
        let kubelet = view.cluster().node(pod.node.as_ref()?)?.kubelet_address?;
        Some((kubelet, SocketAddr::new(pod.task.as_ref()?.ip?, DOOR_PORT)))
    };
    let mut targets = HashMap::default();
    for uid in overdue {
        if let Some((kubelet, pod_address)) = get_addresses(&uid) {
            targets.entry(kubelet).or_insert(ProbeTarget { kubelet, pod_address, pods: Vec::new() }).pods.push(uid);
        }
    }
    targets.into_values().collect()
}

/// The kubelet answers plain HTTP on its TLS port with status 400, which needs no credentials.
async fn probe_kubelet(address: SocketAddr) -> io::Result<()> {
    let mut connection = TcpStream::connect(address).await?;
    connection.write_all(b"GET /healthz HTTP/1.0\r\n\r\n").await?;
    connection.read_u8().await.map(drop)
}

/// Nothing listens on this TCP port, so the expected answer is a reset.
async fn probe_pod(address: SocketAddr) -> io::Result<()> {
    match TcpStream::connect(address).await {
        Err(error) if error.kind() != io::ErrorKind::ConnectionRefused => Err(error),
        _ => Ok(()),
    }
}
