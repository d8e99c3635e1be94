//! Builders that the unit tests share.

use proptest::test_runner::{Config, RngSeed};

use crate::{
    api::names::{HOST_LABEL, ZONE_LABEL},
    model::{Health, Node, Pod, Resources, wire::PodObject},
};

/// The same cases on every run.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

fn resources(cpu: i64, memory: i64, pods: i64) -> Resources {
    let mut resources = Resources::default();
    (resources.cpu, resources.memory, resources.pods) = (cpu, memory, pods);
    resources
}

pub fn node(name: &str, zone: &str, cpu: i64, memory: i64) -> Node {
    Node {
        name: name.into(),
        labels: [(ZONE_LABEL.into(), zone.into()), (HOST_LABEL.into(), name.into())].into(),
        allocatable: resources(cpu, memory, 110),
        cordoned: false,
        taints: Vec::new(),
        health: Health::Ready,
        speed: 1.0,
        bandwidth: None,
        kubelet_address: None,
    }
}

pub fn pod(name: &str, cpu: i64, memory: i64) -> Pod {
    let requests = resources(cpu, memory, 1);
    Pod { uid: name.into(), name: name.into(), ours: true, load: requests.clone(), requests, ..Pod::default() }
}

pub fn pod_from_yaml(yaml: &str) -> Pod {
    serde_saphyr::from_str::<PodObject>(yaml).unwrap().into()
}
