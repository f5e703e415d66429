//! The fuzz targets: one check for each decoder. `fuzz/run` searches them, and the tests try a few
//! inputs on each. This is not part of the API.

pub(crate) mod target;

pub use self::target::Target;

/// Every target.
pub fn targets() -> impl Iterator<Item = &'static Target> {
    use crate::{disk, storage, stream};
    [disk::fuzz::TARGETS, storage::fuzz::TARGETS, stream::fuzz::TARGETS].into_iter().flatten()
}

#[test]
fn every_target_passes_its_seeds_and_some_changes_to_them() {
    let mut rng = fastrand::Rng::with_seed(1);
    for target in targets() {
        for seed in (target.seeds)() {
            for round in 0..40 {
                let mut input = seed.clone();
                for _ in 0..round % 4 {
                    input[rng.usize(..seed.len())] = [0, 0xff, rng.u8(..)][rng.usize(..3)];
                }
                input.truncate(if round % 4 == 0 {
                    seed.len() * (40 - round) / 40
                } else {
                    seed.len()
                });
                let outcome = std::panic::catch_unwind(|| (target.check)(&input));
                assert!(outcome.is_ok(), "{} failed on {input:02x?}", target.name);
            }
        }
    }
}
