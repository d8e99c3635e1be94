//! `evenkeel serve` as a child process.

use std::{path::Path, process::Command};

use super::{ControlPlane, free_port};
use crate::{
    process::{Daemon, program},
    until,
};

pub struct Server {
    command: Command,
    log: std::path::PathBuf,
    daemon: Option<Daemon>,
    extender_port: u16,
    report_port: u16,
    metrics_port: u16,
}

impl Server {
    pub async fn start(plane: &ControlPlane, kubeconfig: &Path, flags: &[&str]) -> Self {
        let (extender_port, report_port, metrics_port) = (free_port(), free_port(), free_port());
        let mut command = program("evenkeel");
        command.arg("serve").args(flags).env("KUBECONFIG", kubeconfig).env("NO_PROXY", "127.0.0.1");
        for (name, port) in [("extender", extender_port), ("report", report_port), ("metrics", metrics_port)] {
            command.arg(format!("--{name}-port={port}"));
        }
        let log = plane.path(&format!("evenkeel-{metrics_port}.log"));
        let mut server = Self { command, log, daemon: None, extender_port, report_port, metrics_port };
        server.restart().await;
        server
    }

    pub fn kill(&mut self) {
        self.daemon = None;
    }

    /// Returns once it listens, which is before it leads.
    pub async fn restart(&mut self) {
        self.kill();
        self.daemon = Some(Daemon::start(&mut self.command, &self.log));
        until("the server listens", async || self.metrics()).await;
    }

    pub async fn until_leading(&self) {
        until("the server leads", async || (self.metric("evenkeel_leader") == 1.0).then_some(())).await;
    }

    pub fn process(&self) -> &Daemon {
        self.daemon.as_ref().expect("the server is running")
    }

    pub fn extender_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.extender_port)
    }

    pub fn get_report_port(&self) -> u16 {
        self.report_port
    }

    pub fn report_url(&self) -> String {
        format!("http://127.0.0.1:{}{}", self.report_port, evenkeel_shim::protocol::REPORT_PATH)
    }

    /// The sum of the series whose name and labels start with this.
    pub fn metric(&self, prefix: &str) -> f64 {
        sum_of(&self.metrics().expect("the server answers"), prefix)
    }

    fn metrics(&self) -> Option<String> {
        let url = format!("http://127.0.0.1:{}/metrics", self.metrics_port);
        Self::agent().get(url).call().ok()?.body_mut().read_to_string().ok()
    }

    /// The status and body of the answer, or status 0 if the server hung up.
    pub fn post(url: &str, token: &str, body: &str) -> (u16, String) {
        let response = Self::agent().post(url).header("authorization", format!("Bearer {token}")).send(body);
        let read = |mut response: axum::http::Response<ureq::Body>| {
            (response.status().as_u16(), response.body_mut().read_to_string().unwrap_or_default())
        };
        response.map_or_default(read)
    }

    fn agent() -> ureq::Agent {
        ureq::Agent::config_builder().proxy(None).http_status_as_error(false).build().into()
    }
}

pub fn sum_of(metrics: &str, prefix: &str) -> f64 {
    let series = metrics.lines().filter(|line| line.starts_with(prefix));
    series.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum()
}
