//! Prometheus metrics.

use std::{sync::atomic::AtomicU64, time::Duration};

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::{Metric, Registry},
};

use crate::cluster::{Path, View};

type Labelled<const N: usize, M> = Family<[(&'static str, &'static str); N], M>;

pub struct Metrics {
    registry: Registry,
    leader: Gauge,
    reservations: Gauge,
    pending: Gauge,
    binds: Labelled<2, Counter>,
    decisions: Histogram,
    job_events: Labelled<1, Counter>,
    reports: Labelled<1, Counter>,
    moves: Labelled<1, Counter>,
    imbalance: Family<[(&'static str, String); 1], Gauge<f64, AtomicU64>>,
    balance: Gauge<f64, AtomicU64>,
}

impl Default for Metrics {
    fn default() -> Self {
        fn add<M: Metric + Clone>(registry: &mut Registry, name: &str, help: &str, metric: M) -> M {
            registry.register(name, help, metric.clone());
            metric
        }
        let mut registry = Registry::with_prefix("evenkeel");
        let r = &mut registry;
        let seconds = Histogram::new(exponential_buckets(1e-5, 4.0, 9));
        Self {
            leader: add(r, "leader", "1 while this replica leads with a complete view", Gauge::default()),
            reservations: add(r, "reservations", "Placements that the watch has yet to show", Gauge::default()),
            pending: add(r, "pending_pods", "Evenkeel's pods that wait for a node", Gauge::default()),
            binds: add(r, "binds", "Bind requests, by path and result", Family::default()),
            decisions: add(r, "decision_seconds", "Time to choose a node", seconds),
            job_events: add(r, "job_events", "What happened to jobs, by event reason", Family::default()),
            reports: add(r, "reports", "Reports from shims, by result", Family::default()),
            moves: add(r, "moves", "Steps of the rebalancer's moves, by result", Family::default()),
            imbalance: add(
                r,
                "imbalance",
                "The part of the imbalance at each level of the topology",
                Family::default(),
            ),
            balance: add(r, "balance", "exp(-imbalance): 1 when all nodes are equally utilised", Gauge::default()),
            registry,
        }
    }
}

impl Metrics {
    pub fn count_bind(&self, path: Path, bound: bool) {
        self.binds.get_or_create(&[("path", path.into()), ("result", if bound { "bound" } else { "refused" })]).inc();
    }

    pub fn time_decision(&self, took: Duration) {
        self.decisions.observe(took.as_secs_f64());
    }

    pub fn count_job_event(&self, reason: &'static str) {
        self.job_events.get_or_create(&[("reason", reason)]).inc();
    }

    pub fn count_report(&self, result: &'static str) {
        self.reports.get_or_create(&[("result", result)]).inc();
    }

    pub fn count_move(&self, result: &'static str) {
        self.moves.get_or_create(&[("result", result)]).inc();
    }

    pub fn set_imbalance<'a>(&self, parts: impl Iterator<Item = (&'a str, f64)>, balance: f64) {
        for (level, part) in parts {
            self.imbalance.get_or_create(&[("level", level.into())]).set(part);
        }
        self.balance.set(balance);
    }

    /// Reads the gauges off the view. A replica that does not lead has none.
    pub fn sample(&self, view: Option<&View>) {
        self.leader.set(view.is_some().into());
        self.reservations.set(view.map_or(0, |view| view.ledger.reservation_count()) as i64);
        self.pending.set(view.map_or(0, |view| view.pending_pods().filter(|pod| pod.ours).count()) as i64);
        if view.is_none() {
            self.imbalance.clear();
            self.balance.set(f64::NAN);
        }
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        encode(&mut text, &self.registry).expect("writing to a string cannot fail");
        text
    }
}
