//! Evenkeel: a Kubernetes scheduler and operator.
//!
//! ```text
//! API server ──watches──▶ cluster (view, ledger) ──model──▶ policy (pure decisions)
//!      ▲                                                       │
//!      └──────────── writes ◀── extender, controller ◀─────────┘
//! ```

pub mod api;
pub mod binder;
pub mod cli;
pub mod cluster;
pub mod controller;
pub mod extender;
pub mod metrics;
pub mod model;
pub mod policy;
pub mod rebalancer;
pub mod server;
pub mod sim;

#[cfg(test)]
mod formats;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod testing;
