//! Nodes with their pods, and the sums that decisions read.

use std::{collections::hash_map::Entry, ops::Index, sync::Arc};

use foldhash::{HashMap, HashSet};

use super::{Health, Name, Node, Pod, Resources, Services, TermHolders, Uid, rules::Rules};

/// A node's place in one [`Cluster`] and its clones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct NodeId(u32);

impl NodeId {
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A node name and everything on it.
#[derive(Clone, Debug)]
pub struct Slot {
    pub name: Name,
    /// Missing while pods name a node that does not exist, or that the watch has not shown yet.
    pub node: Option<Arc<Node>>,
    /// A copy of the node's, next to the sums that it is compared with. Zero if the node is missing.
    pub allocatable: Resources,
    pub pods: Vec<Arc<Pod>>,
    pub requested: Resources,
    pub load: Resources,
    /// The part of `load` that standbys only hold.
    pub passive: Resources,
    /// The share of its attempts that the node did not lose.
    pub safety: f64,
    /// Task pods fell silent here, and Kubernetes has not had time to notice.
    pub suspect: bool,
}

impl Slot {
    pub fn is_healthy(&self) -> bool {
        !self.suspect && self.node.as_ref().is_some_and(|node| node.health == Health::Ready)
    }

    /// Whether it can be given pods that could also stay where they are.
    pub fn is_open(&self) -> bool {
        self.is_healthy() && self.node.as_ref().is_some_and(|node| !node.is_marked_for_drain())
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.node.as_ref()?.label(key)
    }
}

/// Cloning copies pointers to pods and nodes, so a snapshot is cheap.
#[derive(Clone, Debug, Default)]
pub struct Cluster {
    slots: Vec<Slot>,
    ids: HashMap<Name, NodeId>,
    /// Slots with neither a node nor pods, which an autoscaled cluster would otherwise pile up.
    vacant: Vec<NodeId>,
    /// Over the nodes that exist.
    total_load: Resources,
    repelling: TermHolders,
    swaying: TermHolders,
    /// The nodes with a `PreferNoSchedule` taint.
    discouraging: HashSet<NodeId>,
    /// By [`replica_set`]: how many of its pods each node has.
    hosts: HashMap<(Name, Uid), HashMap<NodeId, u32>>,
    services: Arc<Services>,
}

impl Index<NodeId> for Cluster {
    type Output = Slot;

    fn index(&self, id: NodeId) -> &Slot {
        &self.slots[id.index()]
    }
}

impl Cluster {
    /// Finds a node that exists.
    pub fn id(&self, name: &str) -> Option<NodeId> {
        self.ids.get(name).copied().filter(|&id| self[id].node.is_some())
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self[self.id(name)?].node.as_deref()
    }

    /// The nodes that exist.
    pub fn ids(&self) -> impl Iterator<Item = NodeId> + Clone {
        (0..).zip(&self.slots).filter(|(_, slot)| slot.node.is_some()).map(|(index, _)| NodeId(index))
    }

    /// One more than the highest [`NodeId::index`].
    pub fn id_limit(&self) -> usize {
        self.slots.len()
    }

    pub fn total_load(&self) -> &Resources {
        &self.total_load
    }

    /// On the nodes that exist.
    pub fn pods(&self) -> impl Iterator<Item = (NodeId, &Pod)> {
        self.ids().flat_map(|id| self[id].pods.iter().map(move |pod| (id, &**pod)))
    }

    /// The pods with required anti-affinity.
    pub fn repelling(&self) -> &TermHolders {
        &self.repelling
    }

    /// The pods whose affinities change other pods' scores.
    pub fn swaying(&self) -> &TermHolders {
        &self.swaying
    }

    pub fn discouraging_nodes(&self) -> impl Iterator<Item = &Node> {
        self.discouraging.iter().filter_map(|&id| self[id].node.as_deref())
    }

    /// The nodes that have replicas of the pod's owner, and how many.
    pub fn hosts_of(&self, pod: &Pod) -> impl Iterator<Item = (NodeId, usize)> {
        let hosts = replica_set(pod).and_then(|key| self.hosts.get(&key));
        hosts.into_iter().flatten().map(|(&id, &count)| (id, count as usize))
    }

    pub fn services(&self) -> &Services {
        &self.services
    }

    pub fn services_mut(&mut self) -> &mut Services {
        Arc::make_mut(&mut self.services)
    }

    pub fn put_node(&mut self, node: Node) -> NodeId {
        let id = self.slot_for(&node.name);
        self.discouraging.remove(&id);
        self.discouraging.extend((Rules::default().discouragement(&node) > 0).then_some(id));
        let slot = &mut self.slots[id.index()];
        slot.allocatable = node.allocatable.clone();
        if slot.node.replace(Arc::new(node)).is_none() {
            self.total_load += &slot.load;
        }
        id
    }

    pub fn remove_node(&mut self, name: &str) {
        let Some(id) = self.id(name) else { return };
        let slot = &mut self.slots[id.index()];
        (slot.node, slot.allocatable) = (None, Resources::default());
        self.total_load -= &slot.load;
        self.vacate_if_empty(id);
    }

    pub fn set_trust(&mut self, id: NodeId, safety: f64, suspect: bool) {
        let slot = &mut self.slots[id.index()];
        (slot.safety, slot.suspect) = (safety, suspect);
    }

    pub fn add_pod(&mut self, node: &Name, pod: Arc<Pod>) {
        let id = self.slot_for(node);
        let slot = &mut self.slots[id.index()];
        slot.requested += &pod.requests;
        slot.load += &pod.load;
        slot.passive += &pod.passive_load();
        if slot.node.is_some() {
            self.total_load += &pod.load;
        }
        self.repelling.add(id, &pod, pod.rules.anti_affinity.iter());
        self.swaying.add(id, &pod, pod.rules.sways.iter().map(|sway| &sway.term));
        if let Some(key) = replica_set(&pod) {
            *self.hosts.entry(key).or_default().entry(id).or_default() += 1;
        }
        slot.pods.push(pod);
    }

    pub fn remove_pod(&mut self, node: &str, uid: &Uid) -> Option<Arc<Pod>> {
        let id = *self.ids.get(node)?;
        let slot = &mut self.slots[id.index()];
        let pod = slot.pods.swap_remove(slot.pods.iter().rposition(|pod| pod.uid == *uid)?);
        slot.requested -= &pod.requests;
        slot.load -= &pod.load;
        slot.passive -= &pod.passive_load();
        if slot.node.is_some() {
            self.total_load -= &pod.load;
        }
        self.repelling.remove(&pod);
        self.swaying.remove(&pod);
        if let Some(Entry::Occupied(mut hosts)) = replica_set(&pod).map(|key| self.hosts.entry(key)) {
            let others = hosts.get_mut().remove(&id).filter(|&count| count > 1);
            hosts.get_mut().extend(others.map(|count| (id, count - 1)));
            if hosts.get().is_empty() {
                hosts.remove();
            }
        }
        self.vacate_if_empty(id);
        Some(pod)
    }

    pub fn remove_pods(&mut self, is_removed: impl Fn(&Pod) -> bool) {
        let pods = self.slots.iter().flat_map(|slot| slot.pods.iter().map(move |pod| (&slot.name, pod)));
        let removed = pods.filter(|(_, pod)| is_removed(pod)).map(|(node, pod)| (node.clone(), pod.uid.clone()));
        for (node, uid) in removed.collect::<Vec<_>>() {
            self.remove_pod(&node, &uid);
        }
    }

    fn slot_for(&mut self, name: &Name) -> NodeId {
        if let Some(&id) = self.ids.get(name) {
            return id;
        }
        let slot = Slot {
            name: name.clone(),
            node: None,
            allocatable: Resources::default(),
            pods: Vec::new(),
            requested: Resources::default(),
            load: Resources::default(),
            passive: Resources::default(),
            safety: 1.0,
            suspect: false,
        };
        let id = self.vacant.pop().unwrap_or(NodeId(self.slots.len() as u32));
        match self.slots.get_mut(id.index()) {
            Some(vacant) => *vacant = slot,
            None => self.slots.push(slot),
        }
        self.ids.insert(name.clone(), id);
        id
    }

    fn vacate_if_empty(&mut self, id: NodeId) {
        let slot = &self.slots[id.index()];
        if slot.node.is_none() && slot.pods.is_empty() {
            self.ids.remove(&slot.name);
            self.vacant.push(id);
        }
    }
}

/// The namespace and owner of a replica that is not being deleted.
fn replica_set(pod: &Pod) -> Option<(Name, Uid)> {
    (pod.is_replica() && pod.deleted.is_none()).then(|| (pod.namespace.clone(), pod.workload().clone()))
}
