//! When nodes fail and return.

use std::iter;

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::Seconds;
use crate::model::NodeId;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outage {
    pub node: NodeId,
    pub at: Seconds,
    /// Infinite for a node that never returns.
    pub length: Seconds,
}

/// The same for every strategy, since it draws on nothing but the seed.
#[derive(Clone, Debug, Default)]
pub struct Outages {
    pub planned: Vec<Outage>,
    /// Nodes that also fail at random, each with its mean time between failures.
    pub random: Vec<(NodeId, Seconds)>,
    /// How long a random outage lasts.
    pub repair: Seconds,
    /// Random outages go on for at least this long, and for as long as a job runs.
    pub horizon: Seconds,
    pub seed: u64,
}

impl Outages {
    /// A Poisson process, in order of time and without end.
    pub(super) fn at_random(&self) -> impl Iterator<Item = Outage> + use<> {
        let add_rate = |sum: &mut f64, &(node, mean): &(NodeId, Seconds)| {
            *sum += 1.0 / mean;
            Some((*sum, node))
        };
        let rates: Vec<_> = self.random.iter().scan(0.0, add_rate).collect();
        let (mut rng, mut at, length) = (SmallRng::seed_from_u64(self.seed), 0.0, self.repair);
        iter::from_fn(move || {
            let total = rates.last()?.0;
            at -= (1.0 - rng.random::<f64>()).ln() / total;
            let draw = rng.random::<f64>() * total;
            Some(Outage { node: rates[rates.partition_point(|(sum, _)| *sum < draw)].1, at, length })
        })
    }
}
