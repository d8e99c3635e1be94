//! Maximum-entropy balance, measured against capacity so that it holds for unequal nodes.
//!
//! For one resource, with each node's share `p` of the load and `q` of the capacity, the imbalance is
//! `D = Σ p·ln(p/q)`. It is 0 when all nodes are equally utilised, and on `n` equal nodes it is `ln n − H`.

use std::{fmt, str::FromStr};

use crate::model::{Cluster, NodeId, Resource, Resources, Slot, Topology};

/// The resources that are balanced, with weights that sum to 1.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights(Vec<(Resource, f64)>);

impl Default for Weights {
    fn default() -> Self {
        Self(vec![(Resource::Cpu, 0.5), (Resource::Memory, 0.5)])
    }
}

impl FromStr for Weights {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let entry = |entry: &str| {
            let (name, weight) = entry.split_once('=')?;
            let weight = weight.trim().parse().ok().filter(|weight: &f64| (0.0..=1e9).contains(weight))?;
            Some((Resource::from(name.trim()), weight))
        };
        let entries = text.split(',').map(|text| entry(text).ok_or(format!("{text:?} is not like cpu=1")));
        let mut weights: Vec<_> = entries.collect::<Result<_, _>>()?;
        weights.retain(|(_, weight)| *weight > 0.0);
        let sum: f64 = weights.iter().map(|(_, weight)| weight).sum();
        weights.iter_mut().for_each(|(_, weight)| *weight /= sum);
        if weights.is_empty() { Err("at least one weight must be above 0".into()) } else { Ok(Self(weights)) }
    }
}

impl fmt::Display for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries: Vec<_> = self.0.iter().map(|(resource, weight)| format!("{resource}={weight}")).collect();
        f.write_str(&entries.join(","))
    }
}

impl Weights {
    pub fn iter(&self) -> impl Iterator<Item = (&Resource, f64)> {
        self.0.iter().map(|(resource, weight)| (resource, *weight))
    }

    /// The weighted mean share of `capacity` that `load` takes.
    pub fn utilisation(&self, load: &Resources, capacity: &Resources) -> f64 {
        let offered = self.iter().filter(|(resource, _)| capacity.get(resource) > 0);
        offered.map(|(resource, weight)| weight * load.get(resource) as f64 / capacity.get(resource) as f64).sum()
    }

    /// The highest share of `capacity` that `load` takes in any balanced resource.
    pub fn peak(&self, load: &Resources, capacity: &Resources) -> f64 {
        let offered = self.iter().filter(|(resource, _)| capacity.get(resource) > 0);
        offered.map(|(resource, _)| load.get(resource) as f64 / capacity.get(resource) as f64).fold(0.0, f64::max)
    }

    /// Entropy's chain rule: the parts of the imbalance between the groups of each level, and last between nodes.
    pub fn imbalance_by_level(&self, cluster: &Cluster, topology: &Topology) -> Vec<(String, f64)> {
        let among_groups = |depth| {
            let of = |resource| {
                imbalance(topology.at_depth(depth).map(|g| (g.load.get(resource), g.capacity.get(resource))))
            };
            self.iter().map(|(resource, weight)| weight * of(resource)).sum()
        };
        let mut totals: Vec<f64> = (0..=topology.levels.len()).map(among_groups).collect();
        totals.push(self.imbalance(cluster, &topology[Topology::ROOT].nodes));
        let part =
            |(level, pair): (usize, &[f64])| (topology.level_name(level).to_owned(), (pair[1] - pair[0]).max(0.0));
        totals.windows(2).enumerate().map(part).collect()
    }

    /// The weighted mean of the imbalance in each resource, over these nodes.
    pub fn imbalance(&self, cluster: &Cluster, nodes: &[NodeId]) -> f64 {
        let of = |resource| {
            imbalance(nodes.iter().map(|&id| (cluster[id].load.get(resource), cluster[id].allocatable.get(resource))))
        };
        self.iter().map(|(resource, weight)| weight * of(resource)).sum()
    }
}

/// `D` for pairs of load and capacity. Members without capacity are left out.
pub fn imbalance(members: impl Iterator<Item = (i64, i64)>) -> f64 {
    let (mut sum, mut total_load, mut total_capacity) = (0.0, 0.0, 0.0);
    for (load, capacity) in members.filter(|(_, capacity)| *capacity > 0) {
        sum += term(load as f64, capacity as f64);
        total_load += load as f64;
        total_capacity += capacity as f64;
    }
    if total_load > 0.0 { ((sum - term(total_load, total_capacity)) / total_load).max(0.0) } else { 0.0 }
}

/// 1 when all nodes are equally utilised, falling towards 0.
pub fn balance(imbalance: f64) -> f64 {
    (-imbalance).exp()
}

/// `f(x) = x·ln(x/C)`: one node's part of `D·ΣL`, up to a constant.
pub fn term(load: f64, capacity: f64) -> f64 {
    if load > 0.0 { load * (load / capacity).ln() } else { 0.0 }
}

/// `f(load + amount) − f(load)`, in a form that loses no digits when the amount is small beside the load.
pub fn growth(load: f64, amount: f64, capacity: f64) -> f64 {
    let dilution = if load > 0.0 { load * (amount / load).ln_1p() } else { 0.0 };
    amount * ((load + amount) / capacity).ln() + dilution
}

/// One pod's request, ready to be priced on many nodes.
pub struct Request<'a> {
    /// Each resource, the amount, and its weight over the cluster's load with the pod added.
    parts: Vec<(&'a Resource, f64, f64)>,
}

impl<'a> Request<'a> {
    pub fn new(cluster: &Cluster, load: &Resources, weights: &'a Weights) -> Self {
        let part = |(resource, weight)| {
            let amount = load.get(resource) as f64;
            (resource, amount, weight / (cluster.total_load().get(resource) as f64 + amount))
        };
        Self { parts: weights.iter().map(part).collect() }
    }

    /// The cluster's imbalance after placing the pod here, less a constant. The least cost is the greatest gain.
    pub fn cost(&self, slot: &Slot) -> f64 {
        self.on(slot)
            .filter(|&(_, amount, ..)| amount > 0.0)
            .map(|(load, amount, capacity, factor)| factor * growth(load, amount, capacity))
            .sum()
    }

    /// The node's highest utilisation with the pod added.
    pub fn fullness(&self, slot: &Slot) -> f64 {
        self.on(slot).map(|(load, amount, capacity, _)| (load + amount) / capacity).fold(0.0, f64::max)
    }

    /// Whether `rival` is sure to beat the node, as it is of the same size and no fuller. Most nodes of a large cluster
    /// are ruled out by this, which takes no logarithm. A tie goes to the first name.
    pub fn is_outdone(&self, slot: &Slot, rival: &Slot) -> bool {
        let mut costs_more = false;
        for &(resource, amount, _) in &self.parts {
            let (load, rivals_load, capacity) =
                (slot.load.get(resource), rival.load.get(resource), slot.allocatable.get(resource));
            if load < rivals_load || capacity != rival.allocatable.get(resource) {
                return false;
            }
            costs_more |= load > rivals_load && amount > 0.0 && capacity > 0;
        }
        costs_more || slot.name > rival.name
    }

    fn on(&self, slot: &Slot) -> impl Iterator<Item = (f64, f64, f64, f64)> {
        self.parts.iter().filter_map(|&(resource, amount, factor)| {
            let capacity = slot.allocatable.get(resource);
            (capacity > 0).then(|| (slot.load.get(resource) as f64, amount, capacity as f64, factor))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_equal_nodes_it_is_the_papers_entropy() {
        let table = [
            ([11, 11, 16, 15, 10], 1.5914),
            ([10, 13, 12, 15, 13], 1.6010),
            ([13, 11, 13, 13, 13], 1.6074),
            ([12, 13, 12, 13, 13], 1.6087),
        ];
        for (loads, expected) in table {
            let entropy = 5f64.ln() - imbalance(loads.into_iter().map(|load| (load, 100)));
            assert!((entropy - expected).abs() < 5e-5, "{loads:?} gives {entropy}");
        }
    }

    #[test]
    fn unequal_nodes_are_balanced_when_equally_utilised() {
        assert!(imbalance([(1, 4), (8, 32), (5, 0)].into_iter()) < 1e-12);
        assert!(imbalance([(4, 4), (4, 32)].into_iter()) > 0.4);
    }

    #[test]
    fn weights_are_normalised_and_bad_ones_named() {
        assert_eq!("cpu=3, memory=3,pods=0".parse(), Ok(Weights::default()));
        assert!("cpu=1,memory".parse::<Weights>().unwrap_err().contains("\"memory\""));
        assert!("cpu=0".parse::<Weights>().is_err());
    }
}
