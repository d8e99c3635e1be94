//! How soon replicas leave a dead node, and how soon and how cheaply a returned node is filled.

use evenkeel_e2e::{
    churn::{self, REPLICAS, Return},
    kind::Kind,
    until,
};

use crate::{row, table::heading};

pub async fn run() {
    let mut kind = Kind::enter("churn").await;
    churn::make_busy(&kind).await;
    let report = |what: &str, Return { took, evictions, fewest }| row!(what, format!("{took:.0?}"), evictions, fewest);
    heading("Rebalancing on kind", &["Event", "Time", "Evictions", "Fewest possible"]);

    let node = kind.bystander().await;
    kind.drain(node);
    until("the replicas are ready again", async || (kind.ready("app=web").await == REPLICAS).then_some(())).await;
    report("A drained node is uncordoned, until loads are within one pod", churn::heal(&mut kind).await);

    let node = kind.bystander().await;
    let took = churn::lose(&mut kind, &[node], REPLICAS).await;
    row!("A node dies, until its replicas are ready elsewhere", format!("{took:.0?}"), "", "");
    report("It returns, until loads are within one pod", churn::heal(&mut kind).await);
}
