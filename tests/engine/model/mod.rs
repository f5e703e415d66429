//! Random operations, reopens included, compared with a plain map.
//!
//! `PROPTEST_CASES` runs more cases, and `PROPTEST_RNG_SEED` other ones.

mod oracle;
mod script;

use std::cell::Cell;

use blockyard::IoMode;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use self::oracle::{Coverage, Oracle};

const CASES: u32 = 16;
const SHRINK_MILLIS: u32 = 20_000;
const SEED: u64 = 0xb10c;

fn compare_with_a_map(persistent: bool, io: IoMode) -> Coverage {
    let mut config =
        Config { failure_persistence: None, max_shrink_time: SHRINK_MILLIS, ..Config::default() };
    if std::env::var_os("PROPTEST_CASES").is_none() {
        config.cases = CASES;
    }
    if config.rng_seed == RngSeed::Random {
        config.rng_seed =
            RngSeed::Fixed(SEED + 2 * u64::from(persistent) + u64::from(io == IoMode::Auto));
    }
    let coverage = Cell::new(Coverage::default());
    let scripts = script::scripts(persistent).boxed();
    let outcome = TestRunner::new(config).run(&scripts, |(setup, steps)| {
        let mut oracle = Oracle::open(setup, io, coverage.get());
        steps.into_iter().for_each(|step| oracle.apply(step));
        coverage.set(oracle.finish());
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
    let coverage = coverage.get();
    let Coverage { evictions, promotions, compactions, own_files, .. } = coverage;
    assert!(![evictions, promotions, compactions, own_files].contains(&0), "{coverage:?}");
    coverage
}

#[test]
fn a_scratch_store_behaves_as_a_map() {
    assert_ne!(compare_with_a_map(false, IoMode::Auto).spills, 0);
}

#[test]
#[ignore = "slow"]
fn a_scratch_store_on_the_blocking_back_end_behaves_as_a_map() {
    assert_ne!(compare_with_a_map(false, IoMode::Blocking).spills, 0);
}

#[test]
#[ignore = "slow"]
fn a_persistent_store_behaves_as_a_map() {
    assert_eq!(compare_with_a_map(true, IoMode::Auto).spills, 0, "it writes through");
}

#[test]
#[ignore = "slow"]
fn a_persistent_store_on_the_blocking_back_end_behaves_as_a_map() {
    assert_eq!(compare_with_a_map(true, IoMode::Blocking).spills, 0, "it writes through");
}
