//! The fuzz targets: one check for each decoder. `fuzz/run` searches them, and the tests try a few
//! inputs on each. This is not part of the API.

/// A check that must hold for any input.
pub struct Target {
    /// What `fuzz/run` calls it.
    pub name: &'static str,
    /// Panics if the decoder has broken a promise.
    pub check: fn(&[u8]),
    /// Valid inputs to start from.
    pub seeds: fn() -> Vec<Vec<u8>>,
}

/// Every target.
pub fn targets() -> impl Iterator<Item = &'static Target> {
    use crate::{disk, storage, stream};
    [disk::fuzz::TARGETS, storage::fuzz::TARGETS, stream::fuzz::TARGETS].into_iter().flatten()
}

/// Takes `N` bytes from the front of `input`, with zeros for any that it lacks.
pub(crate) fn take<const N: usize>(input: &mut &[u8]) -> [u8; N] {
    let (mut bytes, len) = ([0; N], N.min(input.len()));
    bytes[..len].copy_from_slice(&input[..len]);
    *input = &input[len..];
    bytes
}

/// Takes a byte, and then up to that many more.
pub(crate) fn take_counted<'a>(input: &mut &'a [u8]) -> &'a [u8] {
    let [len] = take(input);
    input.split_off(..input.len().min(len.into())).unwrap_or_default()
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
