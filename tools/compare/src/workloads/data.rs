//! The keys and values that every store is given, and the check of what it gives back.

use std::ops::Range;

use bytes::{Buf, Bytes};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, RngExt, SeedableRng};

use crate::plan::{KIB, Values};
use crate::stores::Check;

/// Values are windows on one run of bytes, so making one costs nothing while a clock runs.
const WINDOWS: usize = 1 << 18;
const WINDOW_STEP: usize = 64;
const PAGE: usize = 4 * KIB;

pub struct Data {
    pub keys: Vec<String>,
    pub value_bytes: usize,
    source: Vec<u8>,
}

impl Data {
    pub fn new(count: usize, value_bytes: usize) -> &'static Self {
        Self::of(Values::Random, count, value_bytes)
    }

    /// Leaked, since every caller needs it until the trial's process ends.
    pub fn of(values: Values, count: usize, value_bytes: usize) -> &'static Self {
        let mut source = vec![0; WINDOWS * WINDOW_STEP + value_bytes];
        match values {
            Values::Random => random(0).fill_bytes(&mut source),
            Values::Json => {
                source = json_lines().flat_map(String::into_bytes).take(source.len()).collect()
            }
        }
        let keys = (0..count).map(|number| format!("rdd_{}_{number}", number % 7)).collect();
        Box::leak(Box::new(Self { keys, value_bytes, source }))
    }

    pub fn value(&'static self, number: usize) -> Bytes {
        Bytes::from_static(self.expected(number).0)
    }

    pub fn expected(&'static self, number: usize) -> Expected {
        // An odd factor reaches every window once, and keeps neighbours' values apart.
        let window = number.wrapping_mul(0x9E37_79B1) % WINDOWS;
        Expected(&self.source[window * WINDOW_STEP..][..self.value_bytes])
    }

    /// Every key's number, in an order that depends only on `seed`.
    pub fn shuffled(&self, seed: u64) -> Vec<usize> {
        shuffled(0..self.keys.len(), seed)
    }
}

/// A web service's log, with a random trace id in each line.
fn json_lines() -> impl Iterator<Item = String> {
    let (mut random, mut time) = (random(0), 1_700_000_000_000_u64);
    std::iter::repeat_with(move || {
        time += random.random_range(..50_u64);
        let line = serde_json::json!({
            "time": time,
            "level": (["debug", "info", "warn"][random.random_range(..3_usize)]),
            "service": (["cart", "checkout", "search"][random.random_range(..3_usize)]),
            "path": format!("/api/v1/items/{}", random.random_range(..100_000_u32)),
            "status": ([200, 200, 404, 500][random.random_range(..4_usize)]),
            "millis": random.random_range(..900_u32),
            "trace": format!("{:016x}", random.next_u64()),
            "message": "request finished",
        });
        format!("{line}\n")
    })
}

pub fn shuffled(numbers: Range<usize>, seed: u64) -> Vec<usize> {
    let mut numbers = Vec::from_iter(numbers);
    numbers.shuffle(&mut random(seed));
    numbers
}

pub fn random(seed: u64) -> SmallRng {
    SmallRng::seed_from_u64(seed)
}

/// Checks a value's length, its last word and the first word of each page. Comparing every byte
/// would cost about as much CPU as the fastest stores spend on the read itself.
pub struct Expected(&'static [u8]);

impl Check for Expected {
    fn accepts(self, mut value: impl Buf) -> bool {
        let len = self.0.len();
        let mut words = (0..len - 8).step_by(PAGE).chain([len - 8]);
        value.remaining() == len
            && words.all(|offset| {
                value.advance(offset - (len - value.remaining()));
                value.get_u64_ne() == (&self.0[offset..]).get_u64_ne()
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_refuses_another_value_a_short_one_and_a_wrong_page() {
        let data = Data::new(2, 4 * PAGE);
        let value = data.value(0);
        assert!(data.expected(0).accepts(value.slice(..PAGE + 3).chain(value.slice(PAGE + 3..))));
        assert!(!data.expected(1).accepts(value.clone()));
        assert!(!data.expected(0).accepts(value.slice(..3 * PAGE)));
        for offset in [0, 2 * PAGE, 4 * PAGE - 1] {
            let mut damaged = value.to_vec();
            damaged[offset] ^= 1;
            assert!(!data.expected(0).accepts(&damaged[..]));
        }
    }
}
