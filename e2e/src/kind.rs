//! The kind cluster of `make up`, and the faults that can be done to it.

use std::{fs, ops::Deref, process::Command};

use evenkeel::api::names::JOB_LABEL;
use k8s_openapi::api::{
    apps::v1::Deployment,
    coordination::v1::Lease,
    core::v1::{Node, Pod},
};
use kube::Api;
use serde_json::{Value, json};

use crate::{
    api::Kube,
    bare::sum_of,
    objects::{ballast, job_of},
    process::{mebibytes, output, run},
    root,
    ticks::{Ticks, uptime},
    until,
};

pub const WORKERS: [&str; 4] = ["evenkeel-worker", "evenkeel-worker2", "evenkeel-worker3", "evenkeel-worker4"];
pub const CONTROL_PLANE: &str = "evenkeel-control-plane";
/// Exists while a fault is in place, so that `make up` replaces a cluster whose test was interrupted.
const FAULTY: &str = "target/faulty";
pub const SYSTEM: &str = "--namespace evenkeel-system";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// Power loss.
    Kill,
    /// The machine hangs, and its clock goes on.
    Freeze,
    /// Drops every packet to and from the node.
    Partition,
    /// Drops every packet to the node. Its own packets still arrive.
    InboundPartition,
    KubeletStop,
    Cordon,
    /// No fault, but it too must be undone.
    LabelFast,
    /// Task pods cannot reach the operator, as under a network policy.
    BlockReports,
    /// For the control plane's node.
    ApiOutage,
    /// For no node in particular.
    OperatorOutage,
}

/// One test's use of the cluster: a namespace of its own, and faults that are undone when it is dropped.
pub struct Kind {
    kube: Kube,
    pub ticks: Ticks,
    faults: Vec<(Fault, String)>,
}

impl Deref for Kind {
    type Target = Kube;

    fn deref(&self) -> &Kube {
        &self.kube
    }
}

impl Kind {
    /// Waits for the cluster to be whole.
    pub async fn enter(name: &str) -> Self {
        let namespace = format!("{name}-{:x}", rand::random::<u16>());
        let kube = Kube { has_shims: true, ..Kube::new(&root().join("target/kubeconfig"), &namespace).await };
        let kind = Self { kube, ticks: Ticks::new(&namespace), faults: Vec::new() };
        kind.until_whole().await;
        kind.kubectl(&format!("create namespace {namespace}"));
        until("the namespace has its account", async || kind.try_kubectl("get serviceaccount default", "").ok()).await;
        kind.until_kubelets_listen().await;
        kind
    }

    /// After a fault a kubelet's watch can back off for half a minute, and Evenkeel would avoid its node. A pod that
    /// is too large shows that it listens, as it is rejected at once and with no container started.
    async fn until_kubelets_listen(&self) {
        self.create(WORKERS.map(|node| ballast(node, node, "10000", "0"))).await;
        let is_rejected =
            |pod: &Pod| pod.status.as_ref().is_some_and(|status| status.phase.as_deref() == Some("Failed"));
        until("every kubelet has answered", async || self.pods("").await.iter().all(is_rejected).then_some(())).await;
        self.kubectl("delete pods --all");
    }

    /// Waits until every kubelet is reporting, and Evenkeel has two replicas and a leader.
    pub async fn until_whole(&self) {
        let deployments = Api::<Deployment>::namespaced(self.client.clone(), "evenkeel-system");
        until("the cluster is whole", async || {
            for node in WORKERS {
                let spec = Api::<Node>::all(self.client.clone()).get(node).await.ok()?.spec?;
                spec.taints.is_none_or(|taints| taints.is_empty()).then_some(())?;
                self.try_kubectl(&format!("--request-timeout 5s get --raw /api/v1/nodes/{node}/proxy/healthz"), "")
                    .ok()?;
            }
            let status = deployments.get("evenkeel").await.ok()?.status?;
            (status.replicas == Some(2) && status.ready_replicas == Some(2)).then_some(())?;
            let pods =
                Api::<Pod>::namespaced(self.client.clone(), "evenkeel-system").list(&Default::default()).await.ok()?;
            pods.iter().try_for_each(|pod| self.metrics_of(pod).map(drop))?;
            (self.metric("evenkeel_leader").await? == 1.0).then_some(())
        })
        .await;
    }

    pub async fn leader_node(&self) -> String {
        until("there is a leader", async || self.leader().await?.spec?.node_name).await
    }

    /// A worker that does not run the leader, and neither does the other node in its zone.
    pub async fn bystander(&self) -> &'static str {
        if WORKERS[..2].contains(&self.leader_node().await.as_str()) { WORKERS[2] } else { WORKERS[0] }
    }

    /// From the leader.
    pub async fn metric(&self, prefix: &str) -> Option<f64> {
        Some(sum_of(&self.metrics_of(&self.leader().await?)?, prefix))
    }

    /// Applies a job named "job", whose tasks can use [`Ticks::command`] and prefer `node`.
    pub fn run_job(&self, node: Option<&str>, tasks: &[Value]) {
        self.apply(&job_of("job", json!({"podTemplate": {"spec": self.ticks.pod_spec(node)}, "tasks": tasks})));
    }

    /// Returns the uptime just before the fault took hold.
    pub fn inflict(&mut self, fault: Fault, node: &str) -> f64 {
        self.faults.push((fault, node.into()));
        fs::write(root().join(FAULTY), "").unwrap();
        let moment = uptime();
        if let Err(error) = output(&mut self.switch(fault, node, true), "") {
            assert!(fault == Fault::Kill && thaw_remains(node), "{error}");
        }
        moment
    }

    /// Sends SIGTERM to every process of the running task containers on `node`, as systemd does in an OS shutdown.
    pub async fn send_shutdown_signal(&self, node: &str) {
        let mut script = String::new();
        for pod in self.pods(JOB_LABEL).await {
            if pod.spec.and_then(|spec| spec.node_name).as_deref() != Some(node) {
                continue;
            }
            for container in pod.status.and_then(|status| status.container_statuses).unwrap_or_default() {
                if let Some(id) = container.container_id.as_deref().and_then(|id| id.strip_prefix("containerd://")) {
                    // The scope is gone if the container has exited since the list.
                    script += &format!("systemctl kill -s TERM cri-containerd-{id}.scope || true\n");
                }
            }
        }
        run(&mut Self::on_node(node, &script));
    }

    pub fn stop_api_server(&mut self) {
        self.inflict(Fault::ApiOutage, CONTROL_PLANE);
    }

    /// Undoes every fault.
    pub fn heal(&mut self) {
        for (fault, node) in std::mem::take(&mut self.faults).into_iter().rev() {
            if let Err(error) = output(&mut self.switch(fault, &node, false), "") {
                eprintln!("cannot undo {fault:?} on {node}: {error}");
            }
        }
        let _ = fs::remove_file(root().join(FAULTY));
    }

    pub fn drain(&mut self, node: &str) {
        self.inflict(Fault::Cordon, node);
        self.kubectl(&format!("drain {node} --ignore-daemonsets --delete-emptydir-data --timeout 2m"));
    }

    pub fn stop_operator(&mut self) {
        self.inflict(Fault::OperatorOutage, CONTROL_PLANE);
        self.kubectl(&format!("{SYSTEM} wait --for delete pods --all --timeout 1m"));
    }

    /// What the leading server has resident.
    pub async fn leader_mebibytes(&self) -> f64 {
        let script = "cat /proc/$(pgrep --newest --full '^/evenkeel serve')/status";
        let status = until("the leader runs", async || {
            output(&mut Self::on_node(&self.leader().await?.spec?.node_name?, script), "").ok()
        });
        mebibytes(&status.await, "VmRSS:")
    }

    pub fn on_node(node: &str, script: &str) -> Command {
        let mut command = engine();
        command.args(["exec", node, "sh", "-c", script]);
        command
    }

    fn switch(&self, fault: Fault, node: &str, on: bool) -> Command {
        let either = |inflict: &'static str, undo: &'static str| if on { inflict } else { undo };
        let with = |mut command: Command, verb: &str| {
            command.args([verb, node]);
            command
        };
        let kubectl = |arguments: String| {
            let mut command = self.tool("kubectl");
            command.args(arguments.split(' '));
            command
        };
        let rule = either("-I", "-D");
        let drop_inbound = format!("-t raw {rule} PREROUTING -i eth0 -j DROP");
        let drop_outbound = format!("-t mangle {rule} POSTROUTING -o eth0 -j DROP");
        let script = match fault {
            Fault::Kill => return with(engine(), either("kill", "start")),
            Fault::Freeze => return with(engine(), either("pause", "unpause")),
            Fault::Cordon => return kubectl(format!("{} {node}", either("cordon", "uncordon"))),
            Fault::LabelFast => return kubectl(format!("label node {node} evenkeel.dev/speed{}", either("=4", "-"))),
            Fault::OperatorOutage => {
                return kubectl(format!("{SYSTEM} scale deployment evenkeel --replicas {}", either("0", "2")));
            }
            Fault::Partition => for_both_ip_families(&[&drop_inbound, &drop_outbound]),
            Fault::InboundPartition => for_both_ip_families(&[&drop_inbound]),
            Fault::KubeletStop => format!("systemctl {} kubelet", either("stop", "start")),
            Fault::BlockReports => {
                for_both_ip_families(&[&format!("-t raw {rule} PREROUTING -p tcp --dport 8081 -j DROP")])
            }
            // A new kubelet has forgotten its back-off, which would grow to minutes over many outages.
            Fault::ApiOutage => format!(
                "cd /etc/kubernetes && mv {}",
                either(
                    "manifests/kube-apiserver.yaml . && pkill -9 kube-apiserver",
                    "kube-apiserver.yaml manifests && systemctl restart kubelet"
                )
            ),
        };
        Self::on_node(node, &script)
    }

    async fn leader(&self) -> Option<Pod> {
        let lease = Api::<Lease>::namespaced(self.client.clone(), "evenkeel-system").get("evenkeel").await.ok()?;
        let holder = lease.spec?.holder_identity?;
        Api::<Pod>::namespaced(self.client.clone(), "evenkeel-system").get(holder.split_once('_')?.0).await.ok()
    }

    fn metrics_of(&self, pod: &Pod) -> Option<String> {
        let path =
            format!("/api/v1/namespaces/evenkeel-system/pods/{}:8080/proxy/metrics", pod.metadata.name.as_ref()?);
        self.try_kubectl(&format!("--request-timeout 5s get --raw {path}"), "").ok()
    }
}

impl Drop for Kind {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs =
                format!("{SYSTEM} logs --selector app.kubernetes.io/name=evenkeel --all-containers --prefix --tail 15");
            self.dump(&[&format!("{SYSTEM} get pods --output wide"), &logs]);
        }
        self.heal();
        let _ = self.try_kubectl("delete ftj,deployments,jobs,pods --all --now --wait=false", "");
        let _ = self.try_kubectl(&format!("delete namespace {} --wait=false", self.namespace), "");
    }
}

/// Returns a script that applies each rule to IPv4 and IPv6. A kubelet reconnects over whichever family still works.
fn for_both_ip_families(rules: &[&str]) -> String {
    let commands = rules.iter().flat_map(|rule| [format!("iptables {rule}"), format!("ip6tables {rule}")]);
    commands.collect::<Vec<_>>().join(" && ")
}

/// runc freezes a container for a moment while it starts it. If the node is killed just then, under cgroup v1 that
/// container cannot die until it is thawed, and the kill times out. Returns whether there was any.
fn thaw_remains(node: &str) -> bool {
    let id = run(engine().args(["inspect", "--format", "{{.Id}}", node]));
    let states = ["/sys/fs/cgroup/freezer", "-path", &format!("*{}*/freezer.state", id.trim())];
    run(Command::new("find").args(states)).lines().filter(|state| fs::write(state, "THAWED").is_ok()).count() > 0
}

/// The engine that made the cluster.
fn engine() -> Command {
    let mut command = Command::new(fs::read_to_string(root().join("target/engine")).expect("`make up` has run").trim());
    command.env("CONTAINERS_CONF", root().join("e2e/containers.conf"));
    command
}
