//! A control plane on loopback. Nodes are plain objects, and bound pods stay pending unless [`kubelet`] plays them.

pub mod kubelet;
pub mod proxy;
mod server;
pub mod shims;

use std::{
    fs,
    net::TcpListener,
    ops::Deref,
    path::PathBuf,
    sync::atomic::{AtomicU16, Ordering},
};

use k8s_openapi::api::core::v1::Namespace;
use kube::Api;
use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::server::{Server, sum_of};
use crate::{
    api::Kube,
    objects::yaml,
    process::{Daemon, program, run},
    root, until,
};

pub struct ControlPlane {
    kube: Kube,
    port: u16,
    api_server: Option<Daemon>,
    _etcd: Daemon,
    etcd_url: String,
    folder: TempDir,
}

impl Deref for ControlPlane {
    type Target = Kube;

    fn deref(&self) -> &Kube {
        &self.kube
    }
}

/// Below the ephemeral range, so that no outgoing connection takes it before its owner does.
pub fn free_port() -> u16 {
    static NEXT: AtomicU16 = AtomicU16::new(0);
    let base = 10_000 + (std::process::id() % 20) as u16 * 1000;
    let mut ports = std::iter::repeat_with(|| base + NEXT.fetch_add(1, Ordering::Relaxed) % 1000);
    ports.find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok()).unwrap()
}

/// Kubernetes' own programs, from `$EVENKEEL_KUBERNETES` if that names a folder with another version.
fn component(name: &str) -> std::process::Command {
    let other = std::env::var_os("EVENKEEL_KUBERNETES").map(|folder| PathBuf::from(folder).join(name));
    other.map_or_else(|| program(name), std::process::Command::new)
}

impl ControlPlane {
    /// Starts etcd and kube-apiserver, and applies the rendered install. Its Deployment stays a plain object.
    pub async fn start() -> Self {
        let folder = TempDir::new().unwrap();
        let path = |name: &str| folder.path().join(name);
        let (port, etcd_url) = (free_port(), format!("http://127.0.0.1:{}", free_port()));
        let mut etcd = program("etcd");
        etcd.args(["--unsafe-no-fsync", "--quota-backend-bytes=8000000000", "--data-dir"]).arg(path("etcd"));
        etcd.args(["--listen-client-urls", &etcd_url, "--advertise-client-urls", &etcd_url]);
        etcd.arg(format!("--listen-peer-urls=http://127.0.0.1:{}", free_port()));
        let etcd = Daemon::start(&mut etcd, &path("etcd.log"));

        run(program("openssl").args(["ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out"]).arg(path("key")));
        let token = format!("{:x}", rand::random::<u128>());
        fs::write(path("tokens"), format!("{token},admin,admin,system:masters\n")).unwrap();
        fs::write(path("admin"), kubeconfig(&format!("https://127.0.0.1:{port}"), &token)).unwrap();
        let kube = Kube::new(&path("admin"), "default").await;
        let mut plane = Self { kube, port, api_server: None, _etcd: etcd, etcd_url, folder };
        plane.start_api_server().await;

        run(plane.tool("kubectl").args(["apply", "--filename"]).arg(root().join("manifests/install.yaml")));
        plane.kubectl("create serviceaccount default");
        until("the CRD is served", async || plane.try_kubectl("get ftj", "").ok()).await;
        plane
    }

    pub async fn start_api_server(&mut self) {
        let flags = format!(
            "--etcd-servers={} --secure-port={} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
             --cert-dir=certs --token-auth-file=tokens --authorization-mode=RBAC --endpoint-reconciler-type=none
             --service-cluster-ip-range=10.96.0.0/16 --service-account-issuer=https://kubernetes.default.svc
             --service-account-key-file=key --service-account-signing-key-file=key
             --enable-admission-plugins=OwnerReferencesPermissionEnforcement
             --disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            self.etcd_url, self.port
        );
        let mut command = component("kube-apiserver");
        command.current_dir(self.folder.path()).args(flags.split_whitespace());
        self.api_server = Some(Daemon::start(&mut command, &self.path("kube-apiserver.log")));
        let namespaces = Api::<Namespace>::all(self.client.clone());
        until("the API server answers", async || namespaces.get("default").await.ok()).await;
        until("the API server is ready", async || self.try_kubectl("get --raw /readyz", "").ok()).await;
    }

    pub fn stop_api_server(&mut self) {
        self.api_server = None;
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// A kubeconfig with the rights that the chart gives, so that every test also tests those.
    pub fn service_account(&self) -> PathBuf {
        let token = self.kubectl("--namespace evenkeel-system create token evenkeel --duration 4h");
        let url = format!("https://127.0.0.1:{}", self.port);
        fs::write(self.path("evenkeel"), kubeconfig(&url, token.trim())).unwrap();
        self.path("evenkeel")
    }

    /// kube-scheduler with the chart's configuration, calling this server.
    pub fn scheduler_for(&self, server: &Server) -> Daemon {
        let path = r"jsonpath={.data.kube-scheduler\.yaml}";
        let mut config = yaml(&self.kubectl(&format!("--namespace evenkeel-system get configmap evenkeel -o {path}")));
        config["extenders"][0]["urlPrefix"] = server.extender_url().into();
        self.scheduler(config)
    }

    /// kube-scheduler without an election.
    pub fn scheduler(&self, mut config: Value) -> Daemon {
        config["leaderElection"] = json!({"leaderElect": false});
        config["clientConnection"]["kubeconfig"] = json!(self.service_account());
        let file = self.path(&format!("kube-scheduler-{}.json", free_port()));
        fs::write(&file, config.to_string()).unwrap();
        let mut command = component("kube-scheduler");
        Daemon::start(command.args(["--secure-port=0", "--config"]).arg(&file), &file.with_extension("log"))
    }

    /// kube-controller-manager with only these controllers, and any further flags.
    pub fn controllers(&self, controllers: &str, flags: &[&str]) -> Daemon {
        let mut command = component("kube-controller-manager");
        command.args(["--leader-elect=false", "--secure-port=0", "--controllers", controllers]).args(flags);
        Daemon::start(command.arg("--kubeconfig").arg(&self.kubeconfig), &self.path("kube-controller-manager.log"))
    }

    /// The server and its kube-scheduler.
    pub async fn evenkeel(&self, flags: &[&str]) -> (Server, Daemon) {
        let server = Server::start(self, &self.service_account(), flags).await;
        let scheduler = self.scheduler_for(&server);
        (server, scheduler)
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.dump(&[]);
        }
    }
}

/// The certificate is self-signed, and the server is our own child on loopback.
fn kubeconfig(server: &str, token: &str) -> String {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "bare",
        "contexts": [{"name": "bare", "context": {"cluster": "bare", "user": "bare"}}],
        "clusters": [{"name": "bare", "cluster": {"server": server, "insecure-skip-tls-verify": true}}],
        "users": [{"name": "bare", "user": {"token": token}}],
    })
    .to_string()
}
