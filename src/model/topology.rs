//! Nodes grouped by region and zone, or by any other labels, with load and capacity summed upwards.

use std::ops::Index;

use super::{Cluster, NodeId, Resources, Slot};

/// The label values that lead to a group from the root. A missing label is the empty string.
pub type GroupPath = Vec<String>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct GroupId(usize);

#[derive(Clone, Debug, Default)]
pub struct Group {
    pub path: GroupPath,
    /// In the order of their names. Empty at the lowest level, whose members are nodes.
    pub children: Vec<GroupId>,
    /// Every node below it.
    pub nodes: Vec<NodeId>,
    pub load: Resources,
    pub capacity: Resources,
}

#[derive(Clone, Debug)]
pub struct Topology {
    /// The labels of the levels, widest first.
    pub levels: Vec<String>,
    /// Parents come before their children.
    groups: Vec<Group>,
}

impl Index<GroupId> for Topology {
    type Output = Group;

    fn index(&self, id: GroupId) -> &Group {
        &self.groups[id.0]
    }
}

impl Topology {
    pub const ROOT: GroupId = GroupId(0);

    pub fn new(cluster: &Cluster, nodes: impl Iterator<Item = NodeId>, levels: &[String]) -> Self {
        let mut topology = Self { levels: levels.to_vec(), groups: vec![Group::default()] };
        let mut placed: Vec<_> = nodes.map(|id| (topology.path_of(&cluster[id]), &cluster[id].name, id)).collect();
        placed.sort_unstable();
        for (path, _, id) in placed {
            let mut group = Self::ROOT;
            for depth in 0..=path.len() {
                if depth > 0 {
                    group = topology.last_or_new_child(group, &path[..depth]);
                }
                let group = &mut topology.groups[group.0];
                group.nodes.push(id);
                group.load += &cluster[id].load;
                group.capacity += &cluster[id].allocatable;
            }
        }
        topology
    }

    pub fn ids(&self) -> impl Iterator<Item = GroupId> + use<> {
        (0..self.groups.len()).map(GroupId)
    }

    pub fn at_depth(&self, depth: usize) -> impl Iterator<Item = &Group> {
        self.groups.iter().filter(move |group| group.path.len() == depth)
    }

    /// The groups that hold the node, or would if it were in the tree, from the root down as far as they exist.
    pub fn ancestors(&self, slot: &Slot) -> Vec<GroupId> {
        let path = self.path_of(slot);
        let child =
            |parent: &GroupId| self[*parent].children.iter().find(|&&child| path.starts_with(&self[child].path));
        std::iter::successors(Some(Self::ROOT), |parent| child(parent).copied()).collect()
    }

    /// The widest level at which two nodes differ, or the number of levels if they share their lowest group.
    pub fn level_between(&self, a: &Slot, b: &Slot) -> usize {
        self.levels.iter().take_while(|label| a.label(label).unwrap_or("") == b.label(label).unwrap_or("")).count()
    }

    /// "zone" for `topology.kubernetes.io/zone`, and "node" below the lowest level.
    pub fn level_name(&self, level: usize) -> &str {
        self.levels.get(level).map_or("node", |label| label.rsplit('/').next().unwrap_or(label))
    }

    pub fn add_load(&mut self, slot: &Slot, load: &Resources) {
        self.ancestors(slot).into_iter().for_each(|id| self.groups[id.0].load += load);
    }

    fn path_of(&self, slot: &Slot) -> GroupPath {
        self.levels.iter().map(|label| slot.label(label).unwrap_or_default().to_owned()).collect()
    }

    fn last_or_new_child(&mut self, parent: GroupId, path: &[String]) -> GroupId {
        self[parent].children.last().copied().filter(|&last| self[last].path == path).unwrap_or_else(|| {
            let id = GroupId(self.groups.len());
            self.groups.push(Group { path: path.to_vec(), ..Group::default() });
            self.groups[parent.0].children.push(id);
            id
        })
    }
}
