//! A cluster's nodes and pods and Evenkeel's settings, from the API server or from files.

use std::{collections::BTreeMap, fmt::Debug, sync::Arc};

use anyhow::{Context, Result, bail};
use clap::Parser;
use jiff::Timestamp;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::files::Object;
use crate::{
    api::names::HOST_LABEL,
    cluster::safety,
    model::{
        Cluster, Node, OwnerKind, Pod,
        wire::{NodeObject, PodObject},
    },
    policy::{placement::Placer, rebalance::Settings, safety::SafetyRecord},
    server::options::{PlacementOptions, RebalanceOptions},
};

const PAGE_SIZE: u32 = 10_000;
const MOST_REPLICAS: u64 = 200_000;

#[derive(clap::Args)]
pub struct Overrides {
    /// Changes a setting of the installed server, such as --set band=0.2 or --set weights=cpu=2,memory=1.
    #[arg(long, value_name = "NAME=VALUE")]
    set: Vec<String>,
}

#[derive(Parser)]
#[command(no_binary_name = true, args_override_self = true)]
struct Tuning {
    #[command(flatten)]
    placement: PlacementOptions,
    #[command(flatten)]
    rebalancing: RebalanceOptions,
}

#[derive(Default)]
pub struct Snapshot {
    pub cluster: Cluster,
    pub pending: Vec<Pod>,
    pub placer: Placer,
    pub settings: Settings,
    pub safety: SafetyRecord,
}

impl Snapshot {
    /// A user who may not read the settings, the safety record or the Services gets the defaults.
    pub async fn live(client: &Client, overrides: &Overrides) -> Result<Self> {
        let deployments = Api::<Deployment>::all(client.clone());
        let ours = ListParams::default().labels("app.kubernetes.io/name=evenkeel");
        let (nodes, pods, services, installed) = tokio::join!(
            list::<NodeObject, Node>(client, ""),
            list::<PodObject, Pod>(client, "status.phase!=Succeeded,status.phase!=Failed"),
            list::<Service, Service>(client, ""),
            deployments.list(&ours)
        );
        let installed = installed.ok().and_then(|list| list.into_iter().next());
        let containers = installed
            .iter()
            .flat_map(|installed| &installed.spec)
            .flat_map(|spec| &spec.template.spec)
            .flat_map(|pod| &pod.containers);
        let mut snapshot = Self::tuned(containers.flat_map(|container| container.args.iter().flatten()), overrides)?;
        let namespace = installed.and_then(|installed| installed.namespace()).unwrap_or("evenkeel-system".into());
        snapshot.safety = safety::load(client, &namespace).await.unwrap_or_default();

        for node in nodes.context("cannot list nodes")? {
            let safety = snapshot.safety.safety(&node.name, Timestamp::now());
            let id = snapshot.cluster.put_node(node);
            snapshot.cluster.set_trust(id, safety, false);
        }
        pods.context("cannot list pods")?.into_iter().for_each(|pod| snapshot.add(pod));
        services.into_iter().flatten().for_each(|service| snapshot.cluster.services_mut().put(service));
        Ok(snapshot)
    }

    pub fn empty(overrides: &Overrides) -> Result<Self> {
        Self::tuned([].into_iter(), overrides)
    }

    /// Takes nodes, pods, Services, and Deployments that have not been applied yet. One that has brings its own pods.
    pub fn add_objects(&mut self, objects: &[Object]) -> Result<()> {
        let mut deployments = BTreeMap::new();
        for object in objects {
            let metadata = &object.value["metadata"];
            match object.kind.as_str() {
                "Node" => self.add_node(object)?,
                "Pod" => self.add(object.parse::<PodObject>()?.into()),
                "Service" if object.value["apiVersion"] == "v1" => self.cluster.services_mut().put(object.parse()?),
                "Deployment" if metadata["uid"].is_null() => {
                    let namespace = metadata["namespace"].as_str().unwrap_or("default");
                    deployments.insert((namespace, metadata["name"].as_str().unwrap_or_default()), object);
                }
                _ => {}
            }
        }
        // As with `kubectl apply`, each replaces a Deployment of its name.
        let is_replaced =
            |pod: &Pod| deployment_of(pod).is_some_and(|name| deployments.contains_key(&(&*pod.namespace, name)));
        self.cluster.remove_pods(is_replaced);
        self.pending.retain(|pod| !is_replaced(pod));
        deployments.into_iter().try_for_each(|(key, deployment)| self.add_replicas(key, deployment))
    }

    fn add_node(&mut self, object: &Object) -> Result<()> {
        let mut node: Node = object.parse::<NodeObject>()?.into();
        if node.allocatable.cpu == 0 || node.allocatable.pods == 0 {
            bail!("{}: status.allocatable must give cpu and pods", object.place);
        }
        // Its kubelet would add this.
        node.labels.entry(HOST_LABEL.into()).or_insert(node.name.to_string());
        self.cluster.put_node(node);
        Ok(())
    }

    fn add_replicas(&mut self, (namespace, name): (&str, &str), deployment: &Object) -> Result<()> {
        let spec = &deployment.value["spec"];
        let Some(replicas) =
            spec.get("replicas").map_or(Some(1), |count| count.as_u64()).filter(|&count| count <= MOST_REPLICAS)
        else {
            bail!("{}: spec.replicas must be a number from 0 to {MOST_REPLICAS}", deployment.place);
        };
        let (uid, template) = (format!("{namespace}/{name}"), &spec["template"]);
        let owner =
            json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": uid, "controller": true});
        let metadata = json!({
            "namespace": namespace, "ownerReferences": [owner],
            "labels": template["metadata"]["labels"], "annotations": template["metadata"]["annotations"],
        });
        let value = json!({"metadata": metadata, "spec": template["spec"]});
        let pod: Pod = Object { place: format!("{}, spec.template", deployment.place), kind: "Pod".into(), value }
            .parse::<PodObject>()?
            .into();
        for number in 1..=replicas {
            self.add(Pod {
                uid: format!("{uid}-{number}").as_str().into(),
                name: format!("{name}-{number}").into(),
                ..pod.clone()
            });
        }
        Ok(())
    }

    fn add(&mut self, pod: Pod) {
        match pod.node.clone().filter(|_| !pod.finished) {
            Some(node) => {
                // The same pod can be in two files.
                self.cluster.remove_pod(&node, &pod.uid);
                self.cluster.add_pod(&node, Arc::new(pod));
            }
            None => self.pending.extend(Some(pod).filter(Pod::is_waiting_for_a_node)),
        }
    }

    fn tuned<'a>(installed: impl Iterator<Item = &'a String>, overrides: &Overrides) -> Result<Self> {
        let name = |flag: &str| flag.split('=').next().unwrap_or_default().to_owned();
        let given: Vec<_> = overrides.set.iter().map(|setting| format!("--{setting}")).collect();
        let is_kept =
            |flag: &&String| Tuning::try_parse_from([flag]).is_ok() && given.iter().all(|own| name(own) != name(flag));
        let flags: Vec<_> = installed.filter(is_kept).cloned().chain(given.iter().cloned()).collect();
        let tuning = Tuning::try_parse_from(flags).map_err(|error| {
            anyhow::anyhow!(
                "--set: {}",
                error.to_string().lines().next().unwrap_or_default().trim_start_matches("error: ")
            )
        })?;
        Ok(Self { placer: tuning.placement.placer(), settings: tuning.rebalancing.settings(), ..Self::default() })
    }
}

fn deployment_of(pod: &Pod) -> Option<&str> {
    let owner = pod.owner.as_ref().filter(|owner| owner.kind == OwnerKind::ReplicaSet)?;
    owner.name.strip_suffix(pod.labels.get("pod-template-hash")?)?.strip_suffix('-')
}

async fn list<K, T>(client: &Client, fields: &str) -> kube::Result<Vec<T>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Into<T>,
{
    let (api, mut all) = (Api::<K>::all(client.clone()), Vec::new());
    let mut params = ListParams::default().fields(fields).limit(PAGE_SIZE);
    loop {
        let page = api.list(&params).await?;
        all.extend(page.items.into_iter().map(Into::into));
        match page.metadata.continue_.filter(|token| !token.is_empty()) {
            Some(token) => params = params.continue_token(&token),
            None => return Ok(all),
        }
    }
}
