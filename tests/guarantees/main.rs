//! The four guarantees, under random orders of faults.
//!
//! The controller's policy, its desk and the shims' machines are the real ones. Around them a seeded [`world`] plays
//! the API server, the kubelets and the network, and [`checker`] watches what the tasks' processes really do.

mod checker;
mod faults;
mod leader;
mod node;
mod world;

use std::{collections::BTreeMap, thread};

use self::world::{Plant, World};

/// `EVENKEEL_SEEDS=7..8 cargo test --test guarantees` replays one run, and prints its story.
fn seeds() -> std::ops::Range<u64> {
    let given = std::env::var("EVENKEEL_SEEDS").ok();
    let range = given.as_deref().and_then(|text| text.split_once(".."));
    range.map_or(0..100_000, |(from, to)| from.parse().unwrap()..to.parse().unwrap())
}

#[test]
fn the_guarantees_hold_under_any_order_of_faults() {
    let run_half = |half: usize| {
        let mut seen = BTreeMap::<&str, u64>::new();
        for seed in seeds().skip(half).step_by(2) {
            let sights = World::new(seed, Plant::Nothing, seeds().count() == 1).run();
            for sight in sights.unwrap_or_else(|violation| panic!("seed {seed}: {violation}")) {
                *seen.entry(sight).or_default() += 1;
            }
        }
        seen
    };
    let [seen, _] =
        thread::scope(|scope| [0, 1].map(|half| scope.spawn(move || run_half(half))).map(|t| t.join().unwrap()));
    println!("in half of the runs: {seen:?}");
    if seeds().count() >= 10_000 {
        for sight in checker::SIGHTS {
            assert!(seen.contains_key(sight), "no run reached {sight:?}, so the runs prove too little");
        }
    }
}

#[test]
fn the_checker_catches_a_primary_that_ignores_its_permit() {
    let violation = (0..2000).find_map(|seed| World::new(seed, Plant::NoFencing, false).run().err());
    assert!(violation.is_some_and(|violation| violation.contains("ran beside")));
}
