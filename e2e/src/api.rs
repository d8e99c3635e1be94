//! A test's handle on a cluster and on its own namespace there.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    process::Command,
};

use evenkeel::{
    api::{Attempt, FaultTolerantJob, JobPhase, JobStatus, Role, TaskStatus},
    model::{
        self, Cluster,
        wire::{NodeObject, PodObject},
    },
};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::{
    Api, Client, Config,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams},
    config::Kubeconfig,
};
use serde_json::{Value, json};

use crate::{
    process::{output, program},
    until,
};

#[derive(Clone)]
pub struct Kube {
    pub client: Client,
    pub kubeconfig: PathBuf,
    pub namespace: String,
    /// Whether real shims run in its task pods, and report.
    pub has_shims: bool,
}

pub async fn connect(kubeconfig: &Path) -> Client {
    let file = Kubeconfig::read_from(kubeconfig).unwrap_or_else(|error| panic!("{error}: run `make up`"));
    let mut config = Config::from_custom_kubeconfig(file, &Default::default()).await.unwrap();
    config.proxy_url = None;
    config.try_into().unwrap()
}

impl Kube {
    pub async fn new(kubeconfig: &Path, namespace: &str) -> Self {
        Self {
            client: connect(kubeconfig).await,
            kubeconfig: kubeconfig.into(),
            namespace: namespace.into(),
            has_shims: false,
        }
    }

    pub fn tool(&self, name: &str) -> Command {
        let mut command = program(name);
        command.env("KUBECONFIG", &self.kubeconfig);
        command
    }

    /// Arguments are split at spaces.
    pub fn try_kubectl(&self, arguments: &str, input: &str) -> Result<String, String> {
        output(self.tool("kubectl").args(["--namespace", &self.namespace]).args(arguments.split(' ')), input)
    }

    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        self.try_kubectl(arguments, "").unwrap_or_else(|error| panic!("kubectl {arguments} failed: {error}"))
    }

    /// As a user would, with strict validation.
    pub fn try_apply(&self, object: &Value) -> Result<String, String> {
        self.try_kubectl("apply --filename -", &object.to_string())
    }

    #[track_caller]
    pub fn apply(&self, object: &Value) {
        self.try_apply(object).unwrap();
    }

    /// Creates many objects at once.
    pub async fn create(&self, objects: impl IntoIterator<Item = Value>) {
        let create = async |object: Value| {
            let object: DynamicObject = serde_json::from_value(object).unwrap();
            let kind = ApiResource::from_gvk(&GroupVersionKind::try_from(object.types.as_ref().unwrap()).unwrap());
            let namespace = object.metadata.namespace.as_ref().unwrap_or(&self.namespace);
            let api = match kind.kind.as_str() {
                "Node" | "PriorityClass" | "Namespace" => Api::all_with(self.client.clone(), &kind),
                _ => Api::namespaced_with(self.client.clone(), namespace, &kind),
            };
            let _: DynamicObject = api.create(&PostParams::default(), &object).await.unwrap();
        };
        stream::iter(objects).for_each_concurrent(32, create).await;
    }

    pub fn api<K: kube::Resource<DynamicType = (), Scope = kube::core::NamespaceResourceScope>>(&self) -> Api<K> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    pub async fn pods(&self, selector: &str) -> Vec<Pod> {
        self.api().list(&ListParams::default().labels(selector)).await.unwrap().items
    }

    /// The nodes with their pods, and the pods of all namespaces, bound or not.
    pub async fn snapshot(&self) -> (Cluster, Vec<model::Pod>) {
        let pods = Api::<PodObject>::all(self.client.clone()).list(&Default::default()).await.unwrap();
        let (mut cluster, pods) = (Cluster::default(), Vec::from_iter(pods.into_iter().map(model::Pod::from)));
        for node in Api::<NodeObject>::all(self.client.clone()).list(&Default::default()).await.unwrap() {
            cluster.put_node(node.into());
        }
        pods.iter().for_each(|pod| pod.node.iter().for_each(|node| cluster.add_pod(node, pod.clone().into())));
        (cluster, pods)
    }

    /// Waits until Evenkeel has bound this many of the selected pods, and counts them by node.
    pub async fn until_bound(&self, selector: &str, count: usize) -> BTreeMap<String, usize> {
        let probe = async || Some(self.counts(selector).await).filter(|counts| counts.values().sum::<usize>() == count);
        until(&format!("{count} pods are bound"), probe).await
    }

    /// Evenkeel's pods that are bound and not being deleted, by node.
    pub async fn counts(&self, selector: &str) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        let staying = self.pods(selector).await.into_iter().filter(|pod| pod.metadata.deletion_timestamp.is_none());
        for spec in staying.filter_map(|pod| pod.spec).filter(|spec| spec.scheduler_name.as_deref() == Some("evenkeel"))
        {
            spec.node_name.into_iter().for_each(|node| *counts.entry(node).or_default() += 1);
        }
        counts
    }

    /// Waits until the selected pods are ready, on `nodes` nodes whose counts differ by at most one.
    pub async fn until_even(&self, selector: &str, count: usize, nodes: usize) {
        until("the pods are spread evenly", async || {
            let counts = self.counts(selector).await;
            let is_even = counts.len() == nodes && counts.values().max()? - counts.values().min()? <= 1;
            (is_even && self.ready(selector).await == count).then_some(())
        })
        .await;
    }

    /// How many of the selected pods are serving.
    pub async fn ready(&self, selector: &str) -> usize {
        let pods = self.api::<PodObject>().list(&ListParams::default().labels(selector)).await.unwrap();
        pods.into_iter().map(model::Pod::from).filter(|pod| pod.ready && pod.deleted.is_none()).count()
    }

    pub async fn node_of(&self, pod: &str) -> String {
        until(&format!("{pod} is bound"), async || self.api::<Pod>().get_opt(pod).await.ok()??.spec?.node_name).await
    }

    pub async fn status(&self, job: &str) -> Option<JobStatus> {
        self.api::<FaultTolerantJob>().get(job).await.ok()?.status
    }

    pub async fn until_status(&self, job: &str, what: &str, holds: impl Fn(&JobStatus) -> bool) -> JobStatus {
        until(what, async || self.status(job).await.filter(&holds)).await
    }

    /// For the job's first task.
    pub async fn until_task(&self, job: &str, what: &str, holds: impl Fn(&TaskStatus) -> bool) -> TaskStatus {
        self.until_status(job, what, |status| status.tasks.first().is_some_and(&holds)).await.tasks.remove(0)
    }

    /// Waits for the job's first task to run with a standby that could take over, and returns both.
    pub async fn until_protected(&self, job: &str) -> (Attempt, Attempt) {
        let pair =
            |task: &TaskStatus| Some((task.attempt(Role::Primary)?.clone(), task.attempt(Role::Backup)?.clone()));
        let ready = |task: &TaskStatus| {
            pair(task).is_some_and(|(primary, standby)| {
                let in_touch = (!self.has_shims && !primary.heard)
                    || (primary.heard && standby.heard && task.protection_reason.is_none());
                primary.started.is_some() && standby.node.is_some() && in_touch
            })
        };
        pair(&self.until_task(job, "the task runs with a standby", ready).await).unwrap()
    }

    pub async fn until_ended(&self, job: &str, phase: JobPhase) -> JobStatus {
        let status = self.until_status(job, "the job ends", |status| status.phase.has_ended()).await;
        assert_eq!(status.phase, phase, "{:?}", status.message);
        status
    }

    /// Requests the eviction of `pod`. The error is the API server's refusal.
    pub fn evict_pod(&self, pod: &str) -> Result<String, String> {
        let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}});
        let path = format!("/api/v1/namespaces/{}/pods/{pod}/eviction", self.namespace);
        self.try_kubectl(&format!("create --raw {path} --filename -"), &eviction.to_string())
    }

    /// Waits until the message of the job's first task contains `expected`.
    pub async fn wait_for_message(&self, job: &str, expected: &str) -> TaskStatus {
        let has_message = |task: &TaskStatus| task.message.as_ref().is_some_and(|message| message.contains(expected));
        self.until_task(job, &format!("the task's message contains {expected:?}"), has_message).await
    }

    /// Waits until the annotation of `pod` has the order to run.
    pub async fn wait_for_run_orders(&self, pod: &str) {
        let has_orders =
            async || self.kubectl(&format!("get pod {pod} --output yaml")).contains(r#""run""#).then_some(());
        until(&format!("{pod} is ordered to run"), has_orders).await;
    }

    pub async fn until_no_finalizers(&self) {
        let is_free = |pod: &Pod| pod.metadata.finalizers.as_ref().is_none_or(Vec::is_empty);
        until("no pod has a finalizer", async || self.pods("").await.iter().all(is_free).then_some(())).await;
    }

    /// The texts of the namespace's events with this reason.
    pub async fn events(&self, reason: &str) -> Vec<String> {
        let events =
            self.api::<Event>().list(&ListParams::default().fields(&format!("reason={reason}"))).await.unwrap();
        events.into_iter().filter_map(|event| event.message).collect()
    }

    pub async fn until_event(&self, reason: &str) -> String {
        until(&format!("there is a {reason} event"), async || self.events(reason).await.pop()).await
    }

    /// Prints the first lines of what these kubectl commands show.
    pub fn dump(&self, more: &[&str]) {
        let usual = ["get ftj --output jsonpath={.items[*].status}", "get pods --output wide", "get nodes", "events"];
        for arguments in usual.iter().chain(more) {
            let text = self.try_kubectl(&format!("--request-timeout 5s {arguments}"), "").unwrap_or_else(|error| error);
            eprintln!("--- kubectl {arguments}");
            text.lines().take(60).for_each(|line| eprintln!("{line:.5000}"));
        }
    }
}
