//! Seeded fuzzing of what the server reads from the API. Objects that are sound are mutated at random, and whatever
//! still parses goes through the decisions, which must not panic.

use std::{sync::Arc, time::Instant};

use jiff::Timestamp;
use proptest::{prelude::*, sample::Index};
use serde_json::{Value, json};

use crate::{
    api::FaultTolerantJob,
    cluster::View,
    extender::decide,
    model::{
        Pod,
        wire::{NodeObject, PodObject},
    },
    policy::{
        entropy::Weights,
        job::{self, Observed, Pipeline, ShimConfig},
        rebalance::{self, Settings, Situation},
    },
    testing::{node, seeded},
};

const JOB: &str = "
metadata: {name: job, namespace: n, uid: u}
spec:
  parallelism: 3
  lambda: 1.5
  timeout: 1h
  reruns: 0
  ttlSecondsAfterFinished: 1
  podTemplate:
    metadata: {labels: {a: b}}
    spec: {terminationGracePeriodSeconds: 1, affinity: {nodeAffinity: {}}, volumes: [{name: v}], initContainers: []}
  tasks:
    - {name: a, image: i, command: [c], items: [1, x], idempotent: true, expectedDuration: 9s, backupLevel: 0.5}
    - {name: b, image: i, command: [c], retries: 2, retryBackoff: 1s, timeout: 1s, pendingTimeout: 1s}
    - {name: c, image: i, command: [c], inputs: [{name: X, task: a, output: o}], resources: {limits: {cpu: 1}}}
status:
  phase: Running
  succeeded: 1/4
  failovers: 1
  startTime: 1970-01-01T00:00:00Z
  activeSince: 1970-01-01T00:00:00Z
  tasks:
    - {name: a, item: 0, phase: Succeeded, attempts: 1, winner: 1, outputs: {o: v}, history: [1 Succeeded created=0 ended=1]}
    - name: a
      item: 1
      phase: Running
      attempts: 2
      level: 0.5
      losses: 1
      live:
        - {number: 1, role: primary, pod: p1, uid: u1, node: a, created: 1970-01-01T00:00:00Z, orders: {sequence: 1, mode: {run: Nothing}}}
        - {number: 2, role: backup, pod: p2, created: 1970-01-01T00:00:00Z, progress: 0.5}
    - name: b
      phase: Running
      attempts: 1
      failures: 1
      live: [{number: 1, role: primary, pod: p3, created: 1970-01-01T00:00:00Z, stopping: TimedOut, ending: 1970-01-01T00:00:00Z}]
    - {name: c, phase: Waiting, attempts: 0}
";

const POD_AND_NODE: &str = r#"
node:
  metadata: {name: a, labels: {evenkeel.dev/speed: "2", evenkeel.dev/bandwidth: "9", zone: z}}
  spec: {taints: [{key: k, effect: PreferNoSchedule}]}
  status: {allocatable: {cpu: "4", memory: 1Gi, pods: "9", gpu: "1"}, conditions: [{type: Ready, status: "True"}]}
pod:
  metadata:
    name: p
    labels: {app: x, evenkeel.dev/role: backup}
    finalizers: [evenkeel.dev/outcome]
    annotations: {evenkeel.dev/orders: '{"sequence":1,"mode":{"ahead":0.5}}'}
    ownerReferences: [{apiVersion: apps/v1, kind: ReplicaSet, name: w, uid: w, controller: true}]
    deletionGracePeriodSeconds: 1
  spec:
    schedulerName: evenkeel
    priority: 1
    overhead: {cpu: 1m}
    containers: [{name: main, ports: [{hostPort: 1}], resources: {requests: {cpu: "3", memory: 1Mi, gpu: "1"}}}]
    initContainers: [{name: i, restartPolicy: Always, resources: {limits: {cpu: 1m}}}]
    tolerations: [{key: k, operator: Exists, tolerationSeconds: 1}]
    topologySpreadConstraints: [{maxSkew: 1, minDomains: 1, topologyKey: zone, whenUnsatisfiable: DoNotSchedule, labelSelector: {}}]
    affinity:
      nodeAffinity:
        preferredDuringSchedulingIgnoredDuringExecution:
          - {weight: 1, preference: {matchExpressions: [{key: zone, operator: Gt, values: ["1"]}]}}
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution: [{topologyKey: zone, labelSelector: {matchLabels: {app: x}}}]
  status:
    phase: Running
    containerStatuses: [{name: main, state: {terminated: {exitCode: 137, message: '"terminated"'}}}]
"#;

fn pointers(value: &Value, own: &str) -> Vec<String> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => fields.iter().map(|(name, field)| (name.replace('/', "~1"), field)).collect(),
        Value::Array(entries) => entries.iter().enumerate().map(|(index, entry)| (index.to_string(), entry)).collect(),
        _ => Vec::new(),
    };
    let with_descendants = |(name, child): (String, &Value)| {
        let pointer = format!("{own}/{name}");
        pointers(child, &pointer).into_iter().chain([pointer])
    };
    children.into_iter().flat_map(with_descendants).collect()
}

/// Replaces a few parts of the object, with extreme values or with other parts of it.
fn mutated(yaml: &str) -> impl Strategy<Value = Value> + use<> {
    let sound: Value = serde_saphyr::from_str(yaml).unwrap();
    let places = pointers(&sound, "");
    let numbers = json!([0, -1, 26, u32::MAX, i32::MAX, i64::MAX, u64::MAX, 1e300, -1e300]);
    let texts = json!(["", "é", "0", "1e308", "9e99Ei", "0s", "999999h", "9999-12-30T00:00:00Z", "primary", "Failed"]);
    let others = json!([null, true, [], {}, [null], [{}]]);
    let extremes = [numbers, texts, others].map(|list| list.as_array().unwrap().clone()).concat();
    let own = places.iter().filter_map(|place| sound.pointer(place).cloned()).collect::<Vec<_>>();
    let value = prop_oneof![3 => prop::sample::select(extremes), 1 => prop::sample::select(own)];
    prop::collection::vec((any::<Index>(), value), 1..=2).prop_map(move |changes| {
        let mut object = sound.clone();
        for (place, value) in changes {
            object.pointer_mut(place.get::<String>(&places)).into_iter().for_each(|old| *old = value.clone());
        }
        object
    })
}

proptest! {
    #![proptest_config(seeded(20_000))]

    #[test]
    fn a_stored_job_is_refused_or_gets_a_status_that_can_be_read_again(stored in mutated(JOB)) {
        let Ok(mut job) = serde_json::from_value::<FaultTolerantJob>(stored) else { return Ok(()) };
        let (compiled, shim) = (Pipeline::compile(&job), ShimConfig::default());
        for second in [0, 100, 10_000] {
            let seen = Observed { now: Timestamp::from_second(second).unwrap(), ..Observed::default() };
            let pipeline = compiled.as_ref().ok().and_then(|pipeline| pipeline.check_status(job.status.as_ref()).ok());
            let Some(pipeline) = pipeline else {
                prop_assert!(job::reject(&job, "cause", seen.now).0.phase.has_ended());
                break;
            };
            let (status, _) = job::advance(&job, pipeline, &seen, &mut |_| true);
            for write in job::pod_writes(&status, &seen.pods, "") {
                if let job::PodWrite::Create(entry, attempt) = write {
                    let pod = job::manifest(&job, pipeline, &status, (entry, attempt), &shim);
                    prop_assert_eq!(&pod["metadata"]["namespace"], &json!(job.metadata.namespace));
                }
            }
            job.status = Some(serde_json::from_value(json!(status)).unwrap());
        }
    }

    #[test]
    fn any_pod_that_is_read_can_be_placed_planned_for_and_removed_without_a_trace(both in mutated(POD_AND_NODE)) {
        let pod = serde_json::from_value::<PodObject>(both["pod"].clone());
        let (Ok(pod), Ok(odd)) = (pod, serde_json::from_value::<NodeObject>(both["node"].clone())) else { return Ok(()) };
        let (pod, mut view, now) = (Pod::from(pod), View::default(), Instant::now());
        view.put_node(odd.into(), Timestamp::UNIX_EPOCH);
        view.put_node(node("b", "z", 4000, 1 << 30), Timestamp::UNIX_EPOCH);
        view.put_pod(Pod { uid: "bound".into(), node: Some("a".into()), ..pod.clone() }, now);
        view.put_pod(pod.clone(), now);
        decide::filter(&mut view, Arc::new(pod.clone()), &["a", "b"], now);
        decide::prioritize(&mut view, Arc::new(pod.clone()), &["a", "b"], now);
        rebalance::plan(view.cluster().clone(), &view.placer, &Settings::default(), &Situation::default());
        [pod.uid, "bound".into()].iter().for_each(|uid| drop(view.remove_pod(uid)));
        prop_assert_eq!((view.cluster().total_load().iter().count(), view.ledger.reservation_count()), (0, 0));
    }

    #[test]
    fn weights_are_refused_or_survive_a_round_trip(text in "((cpu|gpu|é| )?=?(-?[0-9.]{0,4}(e-?[0-9]{1,3})?|nan|inf),?){0,3}") {
        if let Ok(weights) = text.parse::<Weights>() {
            prop_assert!(weights.to_string().parse::<Weights>().is_ok(), "{weights}");
        }
    }
}
