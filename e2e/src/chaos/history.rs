//! The evidence of a soak: every version of every job and replica, and the tasks' own logs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind, Patch},
};
use kube_runtime::watcher::{self, Event, watcher};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::faults::Blow;
use crate::{
    kind::Kind,
    pass,
    ticks::{Log, Ticks, uptime},
};

/// In seconds from a job's end. Its pods stay this long, so a loser that is resumed has time to show it.
const TIME_TO_LIVE: u32 = 8;

/// An object as the watch showed it, at a time in seconds of uptime.
#[derive(Clone)]
pub struct Version {
    pub seen: f64,
    pub object: Value,
}

#[derive(Default)]
pub struct Task {
    pub spec: Value,
    /// Its entry in the job's status.
    pub versions: Vec<Version>,
    pub ticks: Log,
    /// By attempt: the input that it saw.
    pub saw: Log,
    /// By attempt: when its work was done.
    pub done: Log,
}

impl Task {
    pub fn last(&self) -> &Value {
        self.versions.last().map_or(&Value::Null, |version| &version.object)
    }
}

#[derive(Default)]
pub struct Record {
    pub tasks: BTreeMap<String, Task>,
    /// A pod that is gone has a last version with a `deletionTimestamp`.
    pub replicas: Vec<Version>,
    pub blows: Vec<Blow>,
    pub leftovers: Vec<String>,
}

pub struct Recorder {
    jobs: Arc<Mutex<Vec<Version>>>,
    replicas: Arc<Mutex<Vec<Version>>>,
    _tasks: JoinSet<()>,
}

impl Recorder {
    pub fn start(kind: &Kind) -> Self {
        let api = |group, version, of| {
            let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, of));
            Api::namespaced_with(kind.client.clone(), &kind.namespace, &resource)
        };
        let (job_api, all) = (api("evenkeel.dev", "v1alpha1", "FaultTolerantJob"), watcher::Config::default());
        let (jobs, replicas, mut tasks) = (Arc::default(), Arc::default(), JoinSet::new());
        tasks.spawn(record(job_api.clone(), all.clone(), Arc::clone(&jobs)));
        tasks.spawn(record(api("", "v1", "Pod"), all.labels("app=web"), Arc::clone(&replicas)));
        tasks.spawn(let_expire(job_api, Arc::clone(&jobs)));
        Self { jobs, replicas, _tasks: tasks }
    }

    pub fn finish(self, ticks: &Ticks, blows: Vec<Blow>, leftovers: Vec<String>) -> Record {
        let mut tasks = BTreeMap::new();
        for Version { seen, object } in self.jobs.lock().iter() {
            for (index, spec) in object["spec"]["tasks"].as_array().into_iter().flatten().enumerate() {
                let name = spec["name"].as_str().unwrap_or_default();
                let task = tasks.entry(name.to_owned()).or_insert_with(|| Task {
                    spec: spec.clone(),
                    versions: Vec::new(),
                    ticks: ticks.read(name),
                    saw: ticks.read(&format!("{name}-saw")),
                    done: ticks.read(&format!("{name}-done")),
                });
                task.versions.push(Version { seen: *seen, object: object["status"]["tasks"][index].clone() });
            }
        }
        Record { tasks, replicas: self.replicas.lock().clone(), blows, leftovers }
    }
}

async fn record(api: Api<DynamicObject>, config: watcher::Config, versions: Arc<Mutex<Vec<Version>>>) {
    let mut events = watcher(api, config).boxed();
    while let Some(event) = events.next().await {
        let object = match event {
            Ok(Event::Apply(object) | Event::InitApply(object)) => json!(object),
            Ok(Event::Delete(object)) => {
                let mut object = json!(object);
                object["metadata"]["deletionTimestamp"] = "gone".into();
                object
            }
            Ok(Event::Init | Event::InitDone) => continue,
            Err(_) => {
                tokio::time::sleep(Duration::from_millis(200)).await;
                continue;
            }
        };
        versions.lock().push(Version { seen: uptime(), object });
    }
}

/// Gives a job its time to live only once its end is on record. A watch skips what happened around an API outage, so
/// a job that had one from the start could end and vanish unseen.
async fn let_expire(api: Api<DynamicObject>, versions: Arc<Mutex<Vec<Version>>>) {
    let patch = Patch::Merge(json!({"spec": {"ttlSecondsAfterFinished": TIME_TO_LIVE}}));
    let ended = |Version { object, .. }: &Version| {
        let name = object["metadata"]["name"].as_str().map(str::to_owned);
        name.filter(|_| matches!(object["status"]["phase"].as_str(), Some("Complete" | "Failed")))
    };
    let mut expiring = BTreeSet::new();
    loop {
        pass(1).await;
        let due: BTreeSet<_> = versions.lock().iter().filter_map(ended).collect();
        for name in &due - &expiring {
            if api.patch(&name, &Default::default(), &patch).await.is_ok() {
                expiring.insert(name);
            }
        }
    }
}

/// Jobs get a time to live, so in the end there should be no job, task pod or reservation, and so no finalizer.
pub async fn leftovers(kind: &Kind) -> Vec<String> {
    let names = kind.try_kubectl("get ftj,pods --selector app!=web --output name", "").unwrap_or_else(|error| error);
    let reservations = kind.metric("evenkeel_reservations").await;
    let reservations = (reservations != Some(0.0)).then(|| format!("{reservations:?} reservations"));
    names.lines().map(str::to_owned).chain(reservations).collect()
}
