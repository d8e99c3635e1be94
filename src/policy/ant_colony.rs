//! Ant-colony placement: a task goes where its pheromone, the inverse of its expected time there, is strongest.

use std::time::Duration;

use foldhash::HashMap;

use crate::model::Name;

/// ξ: how much each assignment weakens a node's trail.
const LOCAL_DECAY: f64 = 0.1;
/// ρ: the weight of the deposit that a finished task leaves.
const EVAPORATION: f64 = 0.05;
/// Expected times under a millisecond, or over about a month, all count alike.
const TRAIL_LIMITS: (f64, f64) = (1e-6 / 3.0, 1e3);
/// A full node is slow, not infinitely slow.
const MOST_LOAD: f64 = 0.99;
/// In megabytes per second, for a node without the label.
pub const DEFAULT_BANDWIDTH: f64 = 100.0;

pub fn pheromone(data: f64, work: f64, bandwidth: f64, speed: f64, load: f64) -> f64 {
    1.0 / (data / bandwidth + work / (speed * (1.0 - load.min(MOST_LOAD))))
}

/// What assignments and the last finished task have done to each node's row of the pheromone matrix.
#[derive(Clone, Debug, Default)]
pub struct Trails {
    assigned: HashMap<Name, i32>,
    deposit: Option<(Name, f64)>,
}

impl Trails {
    pub fn strength(&self, node: &str, pheromone: f64) -> f64 {
        let updated = match &self.deposit {
            Some((on, deposit)) if **on == *node => (1.0 - EVAPORATION) * pheromone + EVAPORATION * deposit,
            _ => pheromone,
        };
        let decay = (1.0 - LOCAL_DECAY).powi(self.assigned.get(node).copied().unwrap_or(0));
        updated.clamp(TRAIL_LIMITS.0, TRAIL_LIMITS.1) * decay
    }

    /// The local update.
    pub fn assign(&mut self, node: &Name) {
        *self.assigned.entry(node.clone()).or_default() += 1;
    }

    /// The global update: every row is computed afresh from current load. `makespan` is the job's time so far.
    pub fn finish(&mut self, node: &str, makespan: Duration) {
        self.assigned.clear();
        self.deposit = Some((node.into(), 1.0 / makespan.as_secs_f64().max(1.0)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Speed, load and bandwidth of the paper's three resources.
    const TABLE_1: [(f64, f64, f64); 3] = [(217.0, 0.15, 10.62), (464.0, 0.10, 24.50), (195.0, 0.20, 12.62)];
    const TABLE_2: [(f64, f64, f64); 3] = [(217.0, 0.15, 8.67), (464.0, 0.25, 15.87), (195.0, 0.20, 10.26)];

    fn row(trails: &Trails, node: &str, (speed, load, bandwidth): (f64, f64, f64), sizes: &[f64]) -> String {
        let entry =
            |&size: &f64| format!("{:.2}", trails.strength(node, pheromone(size, size, bandwidth, speed, load)));
        sizes.iter().map(entry).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn it_reproduces_the_papers_matrices() {
        let mut trails = Trails::default();
        let first = TABLE_1.map(|node| row(&trails, "r2", node, &[5.0, 3.0, 1.0]));
        assert_eq!(first, ["2.01 3.35 10.04", "4.63 7.71 23.14", "2.34 3.89 11.68"]);

        trails.assign(&"r2".into());
        assert_eq!(row(&trails, "r2", TABLE_1[1], &[5.0, 3.0]), "4.17 6.94");

        // The paper leaves the deposit term out of its example.
        trails.finish("r2", Duration::MAX);
        let second = [0, 1, 2].map(|index| row(&trails, &format!("r{}", index + 1), TABLE_2[index], &[5.0, 3.0]));
        assert_eq!(second, ["1.66 2.76", "2.88 4.81", "1.93 3.21"]);
    }
}
