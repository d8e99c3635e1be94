use evenkeel::api::{JobPhase, Outcome, Role, TaskPhase};
use evenkeel_e2e::{
    kind::{Fault, Kind, WORKERS},
    objects::With,
    until,
};
use serde_json::json;

use crate::{armed_task, endless, finish_without_overlap};

#[tokio::test]
async fn j5_a_drain_under_a_three_step_pipeline_completes_and_the_backup_takes_over_with_no_retry() {
    let mut kind = Kind::enter("drain").await;
    let node = kind.bystander().await;
    let step = |name: &str, after: &str| json!({"name": name, "dependsOn": [after], "retries": 0});
    kind.run_job(Some(node), &[endless("retries: 0"), step("second", "work"), step("third", "second")]);
    let (_, standby) = kind.until_protected("job").await;
    let zone = |node: &str| WORKERS.iter().position(|worker| *worker == node).unwrap() / 2;
    assert_ne!(zone(node), zone(standby.node.as_ref().unwrap()));
    assert_eq!(Vec::from_iter(kind.ticks.read("work").into_keys()), [1], "the backup runs nothing before promotion");

    kind.drain(node);
    let (promoted, next) = kind.until_protected("job").await;
    assert_eq!((promoted.number, next.number), (standby.number, 3));
    let labelled =
        async || kind.pods("evenkeel.dev/role=primary").await.pop()?.metadata.name.filter(|name| *name == standby.pod);
    until("the backup is labelled as the primary", labelled).await;
    assert_eq!(finish_without_overlap(&kind, 2).await.succeeded, "3/3");
    assert!(kind.until_event("Failover").await.contains("evicted"));
}

#[tokio::test]
async fn j4_an_evicted_task_that_exits_with_zero_is_lost_and_its_children_wait() {
    let kind = Kind::enter("trap").await;
    let trapping =
        json!({"name": "work", "command": ["sh", "-c", "trap 'echo bye; exit 0' TERM; while :; do sleep .1; done"]});
    kind.run_job(None, &[trapping, json!({"name": "child", "dependsOn": ["work"]})]);
    let (primary, _) = kind.until_protected("job").await;
    kind.evict_pod(&primary.pod).unwrap();

    let status = kind.until_status("job", "it fails over", |status| status.failovers == 1).await;
    assert_eq!((status.tasks[0].history[0].outcome, status.tasks[0].winner), (Outcome::Lost, None));
    assert_eq!((status.tasks[1].phase, status.tasks[1].attempts), (TaskPhase::Waiting, 0));
}

#[tokio::test]
async fn a_force_deleted_primary_is_not_overlapped() {
    let kind = Kind::enter("force").await;
    let (primary, standby) = armed_task(&kind, kind.bystander().await).await;
    kind.kubectl(&format!(r#"patch pod {} --type merge --patch {{"metadata":{{"finalizers":null}}}}"#, primary.pod));
    kind.kubectl(&format!("delete pod {} --force --grace-period 0", primary.pod));
    kind.ticks.until_tick("work", primary.number, 0.0).await;
    finish_without_overlap(&kind, standby.number).await;
}

#[tokio::test]
async fn a_cordon_lets_an_idempotent_tasks_backup_run_in_full() {
    let mut kind = Kind::enter("cordon").await;
    kind.run_job(None, &[endless("{}").with("idempotent: true")]);
    let (primary, standby) = kind.until_protected("job").await;
    assert_eq!(standby.started, None, "an exit task's backup has no share");
    kind.inflict(Fault::Cordon, primary.node.as_ref().unwrap());
    kind.ticks.until_tick("work", primary.number, 0.0).await;
    assert_eq!(kind.status("job").await.unwrap().tasks[0].attempt(Role::Primary).unwrap().number, primary.number);
    kind.ticks.finish("work");
    kind.until_ended("job", JobPhase::Complete).await;
}
