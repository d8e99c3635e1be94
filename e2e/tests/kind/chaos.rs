use evenkeel_e2e::chaos::{self, PLANTED, Plan};

#[tokio::test(flavor = "multi_thread")]
async fn one_fault_of_each_kind_violates_nothing_and_a_task_without_fencing_is_caught() {
    let findings = chaos::run(Plan { seed: 1, faults: 8, tasks: 12, plant: true }).await;
    let found: Vec<_> = findings.violations.iter().map(|violation| (violation.rule, &*violation.subject)).collect();
    assert_eq!(found, [("no overlap", PLANTED)], "{:#?}", findings.violations);
}
