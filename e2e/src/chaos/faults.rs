//! Which fault comes next, and doing it.

use rand::{
    RngExt,
    rngs::StdRng,
    seq::{IndexedRandom, SliceRandom},
};

use crate::{
    kind::{CONTROL_PLANE, Fault, Kind, WORKERS},
    pass,
    ticks::uptime,
    until,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trouble {
    Kill,
    Freeze,
    Partition,
    InboundPartition,
    /// SIGTERM to every process of the node's tasks.
    Shutdown,
    Drain,
    OperatorOutage,
    ApiOutage,
}

impl Trouble {
    pub fn is_outage(self) -> bool {
        matches!(self, Self::OperatorOutage | Self::ApiOutage)
    }
}

/// A fault that was done, with its times in seconds of uptime.
#[derive(Clone, Debug)]
pub struct Blow {
    pub trouble: Trouble,
    pub node: String,
    pub began: f64,
    /// Just before it was undone, and just after.
    pub healing: f64,
    pub healed: f64,
}

pub struct Saboteur {
    random: StdRng,
    /// Dealt from a shuffled deck, so that even a short run has each.
    deck: Vec<Trouble>,
    pub blows: Vec<Blow>,
}

impl Saboteur {
    pub fn new(random: StdRng) -> Self {
        Self { random, deck: Vec::new(), blows: Vec::new() }
    }

    /// A node's fault may come while the cluster is still recovering from the last one.
    pub async fn strike_next(&mut self, kind: &mut Kind) {
        use Trouble::*;
        if self.deck.is_empty() {
            self.deck = vec![Kill, Freeze, Partition, InboundPartition, Shutdown, Drain, OperatorOutage, ApiOutage];
            self.deck.shuffle(&mut self.random);
        }
        let trouble = self.deck.pop().expect("the deck was just filled");
        let mut node = *WORKERS.choose(&mut self.random).expect("there are workers");
        // From too short for anyone to notice, to well past a permit.
        let seconds = self.random.random_range(2..=12);
        if trouble.is_outage() {
            // A task whose standby is lost during an outage is meant to pause, so outages start from health.
            kind.until_whole().await;
            pass(2).await;
            node = CONTROL_PLANE;
        }
        let hold = async |kind: &Kind| {
            if trouble == Trouble::Drain {
                // A budget may hold it up, and then it is given up.
                let drain = format!("drain {node} --ignore-daemonsets --delete-emptydir-data --timeout {seconds}s");
                let _ = kind.try_kubectl(&drain, "");
            } else {
                pass(seconds).await;
            }
        };
        self.strike(kind, trouble, node, hold).await;
    }

    /// The fault lasts as long as `hold` takes.
    pub async fn strike(&mut self, kind: &mut Kind, trouble: Trouble, node: &str, hold: impl AsyncFnOnce(&Kind)) {
        eprintln!("fault {}: {trouble:?} of {node}", self.blows.len() + 1);
        let began = uptime();
        match trouble {
            Trouble::Kill => _ = kind.inflict(Fault::Kill, node),
            Trouble::Freeze => _ = kind.inflict(Fault::Freeze, node),
            Trouble::Partition => _ = kind.inflict(Fault::Partition, node),
            Trouble::InboundPartition => _ = kind.inflict(Fault::InboundPartition, node),
            Trouble::Shutdown => kind.send_shutdown_signal(node).await,
            Trouble::Drain => _ = kind.inflict(Fault::Cordon, node),
            Trouble::OperatorOutage => _ = kind.inflict(Fault::OperatorOutage, node),
            Trouble::ApiOutage => _ = kind.inflict(Fault::ApiOutage, node),
        }
        hold(kind).await;
        let healing = uptime();
        kind.heal();
        self.blows.push(Blow { trouble, node: node.into(), began, healing, healed: uptime() });
        until("the API server is ready", async || kind.try_kubectl("get --raw /readyz", "").ok()).await;
        pass(1).await;
    }
}
