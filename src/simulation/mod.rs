//! Real shards on a simulated machine, under generated work, faults and crashes, against a model.
//!
//! A seed picks a [`scenario`] and decides all that follows. A [`trial`] takes one store through
//! several lives, each a [`process`] that runs the [`workload`], and the [`model`] judges what the
//! clients saw and what each open finds. `docs/durability.md` has the commands.

mod backup;
mod cases;
mod compaction;
mod eviction;
mod expiry;
mod full_disk;
mod history;
mod invalidation;
mod losses;
mod model;
pub(crate) mod process;
mod rereads;
mod scenario;
mod trial;
mod value;
mod workload;

use std::time::{Duration, Instant};

use self::scenario::Scenario;
use self::trial::Tally;

/// Runs one seed, and names it if it fails.
fn run(seed: u64, narrates: bool) -> Tally {
    std::panic::catch_unwind(|| trial::run(Scenario::new(seed), narrates)).unwrap_or_else(|_| {
        panic!(
            "seed {seed} failed; to replay it:\n\
             BLOCKYARD_SIM_SEED={seed} cargo test --lib simulation::replay -- --ignored --nocapture"
        )
    })
}

pub(crate) fn setting(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(text.trim().parse().unwrap_or_else(|_| panic!("{name} is {text:?}, not a whole number")))
}

#[test]
fn a_few_seeds_keep_every_promise() {
    assert!((100..104).map(|seed| run(seed, false).crashes).sum::<u64>() > 0);
}

#[test]
#[ignore = "slow"]
fn the_first_seeds_keep_every_promise() {
    let tally: Tally = (0..100).map(|seed| run(seed, false)).sum();
    println!("{tally:?}");
    assert!(tally.crashes > 1000 && tally.compactions > 100 && tally.faults > 100, "{tally:?}");
    assert!(tally.evictions > 100 && tally.expirations > 100 && tally.admissions > 20, "{tally:?}");
}

#[test]
#[ignore = "slow"]
fn a_seed_replays_identically_and_another_differs() {
    let traces = || (100..112).map(|seed| run(seed, false).trace).collect::<Vec<_>>();
    let first = traces();
    assert_eq!(first, traces());
    assert_eq!(first.iter().collect::<std::collections::BTreeSet<_>>().len(), first.len());
}

#[test]
#[ignore = "runs for BLOCKYARD_SIM_SECONDS, from BLOCKYARD_SIM_SEED or a random seed"]
fn soak() {
    let end = Instant::now() + Duration::from_secs(setting("BLOCKYARD_SIM_SECONDS").unwrap_or(10));
    let first = setting("BLOCKYARD_SIM_SEED").unwrap_or_else(|| fastrand::u64(..1 << 48));
    let seeds = (first..).take_while(|_| Instant::now() < end);
    println!("from seed {first}: {:?}", seeds.map(|seed| run(seed, false)).sum::<Tally>());
}

#[test]
#[ignore = "prints each step of BLOCKYARD_SIM_SEED"]
fn replay() {
    println!("{:?}", run(setting("BLOCKYARD_SIM_SEED").unwrap_or_default(), true));
}
