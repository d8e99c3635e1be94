use evenkeel_e2e::{
    churn::{self, REPLICAS},
    kind::{Kind, WORKERS},
    until,
};

use crate::{armed_task, finish_without_overlap};

/// The three faults share one Deployment, since its pods must come of age before any is moved.
#[tokio::test]
async fn a_deployment_is_evened_out_after_a_drain_a_dead_node_and_a_lost_zone() {
    let mut kind = Kind::enter("churn").await;
    churn::make_busy(&kind).await;

    let node = kind.bystander().await;
    kind.drain(node);
    until("the replicas are ready again", async || (kind.ready("app=web").await == REPLICAS).then_some(())).await;
    let uncordoned = churn::heal(&mut kind).await;
    assert_eq!(uncordoned.evictions, uncordoned.fewest);

    let node = kind.bystander().await;
    churn::lose(&mut kind, &[node], REPLICAS).await;
    let returned = churn::heal(&mut kind).await;
    assert_eq!(returned.evictions, returned.fewest);

    // The other zone has room for 14 replicas beside Evenkeel's own pods. The task's standby is there too.
    let node = kind.bystander().await;
    let zone = WORKERS.chunks(2).find(|zone| zone.contains(&node)).unwrap();
    let (primary, standby) = armed_task(&kind, node).await;
    churn::lose(&mut kind, zone, 13).await;
    kind.ticks.until_tick("work", primary.number, 0.0).await;
    finish_without_overlap(&kind, standby.number).await;
    churn::heal(&mut kind).await;
}
