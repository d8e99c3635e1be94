//! The public data sets, and builders for simulated clusters and jobs.

use std::{collections::HashMap, fs, path::Path, sync::Arc};

use anyhow::{Context, Result};
use evenkeel::{
    api::FaultTolerantJob,
    model::{Cluster, Name, Node, Pod, wire::*},
};
use evenkeel_e2e::objects;
use serde_json::{Value, json};

/// CPU and memory, as quantities.
pub type Size = (String, String);

pub struct Openb {
    pub nodes: Vec<Size>,
    pub pods: Vec<Size>,
}

impl Openb {
    pub fn read(data: &Path) -> Result<Self> {
        // Both files have a name, CPU in thousandths and memory in MiB first, and no quoted fields.
        let sizes = |file: &str| {
            let path = data.join("openb").join(file);
            let text = fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))?;
            let size = |line: &str| {
                let mut fields = line.split(',').skip(1);
                Some((format!("{}m", fields.next()?), format!("{}Mi", fields.next()?)))
            };
            text.lines()
                .skip(1)
                .map(size)
                .collect::<Option<_>>()
                .with_context(|| format!("{} has a short line", path.display()))
        };
        Ok(Self { nodes: sizes("openb_node_list_all_node.csv")?, pods: sizes("openb_pod_list_default.csv")? })
    }
}

/// Each task's parents, and its duration in seconds.
pub type Graph = Vec<(Vec<usize>, f64)>;

pub fn workflows(data: &Path) -> Result<Vec<(String, Graph)>> {
    let folder = data.join("workflows");
    let mut files: Vec<_> = fs::read_dir(&folder)
        .with_context(|| format!("cannot read {}", folder.display()))?
        .flatten()
        .map(|entry| entry.path())
        .collect();
    files.sort();
    let read = |file: &std::path::PathBuf| {
        let graph =
            graph(&serde_json::from_slice::<Value>(&fs::read(file)?)?["workflow"]).context("it is not in WfFormat")?;
        let family =
            file.file_name().unwrap_or_default().to_string_lossy().split('-').next().unwrap_or_default().to_owned();
        anyhow::Ok((format!("{family}, {} tasks", graph.len()), graph))
    };
    files.iter().map(|file| read(file).with_context(|| file.display().to_string())).collect()
}

fn graph(workflow: &Value) -> Option<Graph> {
    let tasks = workflow["specification"]["tasks"].as_array()?;
    let indexes: HashMap<_, _> = tasks.iter().enumerate().map(|(index, task)| (&task["id"], index)).collect();
    let runs: HashMap<_, _> = workflow["execution"]["tasks"].as_array()?.iter().map(|run| (&run["id"], run)).collect();
    let task = |task: &Value| {
        let parents = task["parents"].as_array()?.iter().map(|id| indexes.get(id).copied()).collect::<Option<_>>()?;
        Some((parents, runs.get(&task["id"])?["runtimeInSeconds"].as_f64()?))
    };
    tasks.iter().map(task).collect()
}

/// Every task is idempotent, and requests one core and 1 GiB.
pub fn job_json(graph: &Graph) -> Value {
    let task = |(index, (parents, seconds)): (usize, &(Vec<usize>, f64))| {
        json!({
            "name": format!("t{index}"), "dependsOn": parents.iter().map(|parent| format!("t{parent}")).collect::<Vec<_>>(),
            "expectedDuration": format!("{seconds:.3}s"), "idempotent": true, "resources": {"requests": {"cpu": 1, "memory": "1Gi"}},
        })
    };
    objects::job_of("job", json!({"parallelism": 400, "tasks": graph.iter().enumerate().map(task).collect::<Vec<_>>()}))
}

pub fn job(graph: &Graph) -> FaultTolerantJob {
    serde_json::from_value(job_json(graph)).expect("it is a job")
}

/// With this many cores and as many GiB, in one of three zones.
pub fn node(index: usize, cores: usize, speed: f64) -> Node {
    let object =
        objects::node(&format!("n{index}"), &(index % 3).to_string(), &cores.to_string(), &format!("{cores}Gi"));
    Node { speed, ..node_from(object) }
}

pub fn node_from(object: Value) -> Node {
    serde_json::from_value::<NodeObject>(object).expect("it is a node").into()
}

pub fn pod_from(object: Value) -> Pod {
    serde_json::from_value::<PodObject>(object).expect("it is a pod").into()
}

pub fn put(cluster: &mut Cluster, node: &Name, pod: Pod) {
    cluster.add_pod(node, Arc::new(Pod { node: Some(node.clone()), ..pod }));
}

/// Makes ready replicas, old enough to move, given an owner's number and their own.
pub fn replicas(cpu: &str, memory: &str) -> impl Fn(usize, usize) -> Pod + use<> {
    let model = pod_from(objects::pod("", cpu, memory));
    move |owner, number| {
        let (uid, name) = (owner.to_string(), format!("{owner}-{number}"));
        let owner = evenkeel::model::Owner {
            kind: evenkeel::model::OwnerKind::ReplicaSet,
            name: "w".into(),
            uid: uid.as_str().into(),
        };
        Pod { uid: name.as_str().into(), name: name.into(), owner: Some(owner), ready: true, ..model.clone() }
    }
}
