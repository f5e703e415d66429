//! Where random operations land.

use std::ops::Range;

use rand::RngExt;
use rand::rngs::SmallRng;

use crate::bench::job::{Amount, Distribution};

/// 2^64 over the golden ratio. fio scatters ranks with it, and some then share a slot unless the
/// slots are a power of two. That decides how much of a file a job touches.
const SCATTER: u64 = 0x61c8_8646_80b5_83eb;

/// fio adds up the weights of this many ranks at most.
const MAX_WEIGHED_RANKS: u64 = 10_000_000;

/// Draws one of a number of slots.
pub struct Draw {
    slots: u64,
    shape: Shape,
    shift: u64,
}

enum Shape {
    Uniform,
    /// As fio has it, this is the approximation of Gray and others, in "Quickly Generating
    /// Billion-Record Synthetic Databases".
    Zipf {
        theta: f64,
        total_weight: f64,
        eta: f64,
    },
    Pareto {
        exponent: f64,
    },
    Normal {
        jitter: f64,
    },
    /// Each zone's percentage of the draws, and its slots.
    Zoned(Vec<(u64, Range<u64>)>),
}

/// The units of a file that this pass has not touched.
pub struct Map {
    units: u64,
    /// A bit for each unit that is taken, and then a bit for each word of those that is full.
    taken: Vec<u64>,
    full: Vec<u64>,
}

impl Draw {
    /// A slot has `slot_size` bytes. `shift` moves the popular ones, unless there is a centre.
    pub fn new(of: &Distribution, slots: u64, slot_size: u64, shift: u64) -> Self {
        let at = |centre: f64| (slots as f64 * centre) as u64;
        let (shape, shift) = match *of {
            Distribution::Uniform => (Shape::Uniform, 0),
            Distribution::Zipf(theta, centre) => {
                let total_weight = zeta(slots.min(MAX_WEIGHED_RANKS), theta);
                let rest = 1.0 - zeta(2, theta) / total_weight;
                let eta = (1.0 - (2.0 / slots as f64).powf(1.0 - theta)) / rest;
                (Shape::Zipf { theta, total_weight, eta }, centre.map_or(shift, at))
            }
            Distribution::Pareto(power, centre) => {
                (Shape::Pareto { exponent: power.log(1.0 - power) }, centre.map_or(shift, at))
            }
            Distribution::Normal(percent, centre) => {
                let jitter = percent.min(50.0) / 100.0;
                (Shape::Normal { jitter }, centre.map_or(0, |centre| at(centre + 0.5)))
            }
            Distribution::Zoned(ref zones) => {
                let (mut percent, mut bytes, mut end) = (0, 0, 0);
                let zone = |&(share, part): &(u64, Amount)| {
                    match part {
                        Amount::Percent(more) => percent += more,
                        Amount::Bytes(more) => bytes += more,
                    }
                    let start = end.min(slots - 1);
                    end = slots * percent / 100 + bytes / slot_size;
                    (share, start..end.clamp(start + 1, slots))
                };
                (Shape::Zoned(zones.iter().map(zone).collect()), 0)
            }
        };
        Self { slots, shape, shift }
    }

    /// The popular slots are scattered, except for zones.
    pub fn slot(&self, rng: &mut SmallRng) -> u64 {
        match self.shape {
            Shape::Uniform | Shape::Zoned(_) => self.rank(rng),
            _ => self.rank(rng).wrapping_mul(SCATTER).wrapping_add(self.shift) % self.slots,
        }
    }

    pub fn rank(&self, rng: &mut SmallRng) -> u64 {
        let slots = self.slots as f64;
        let rank = match self.shape {
            Shape::Uniform => return rng.random_range(0..self.slots),
            Shape::Zoned(ref zones) => {
                let zone = by_percent(zones.iter().map(|zone| zone.0), rng);
                return rng.random_range(zones[zone].1.clone());
            }
            Shape::Zipf { theta, total_weight, eta } => match rng.random::<f64>() {
                drawn if drawn * total_weight < 1.0 => 0.0,
                drawn if drawn * total_weight < 1.0 + (-theta).exp2() => 1.0,
                drawn => slots * (1.0 - eta * (1.0 - drawn)).powf((1.0 - theta).recip()),
            },
            Shape::Pareto { exponent } => (slots - 1.0) * rng.random::<f64>().powf(exponent),
            // fio's bell is the mean of twelve draws, and its parameter only blurs that.
            Shape::Normal { jitter } => {
                let bell = (0..12).map(|_| rng.random::<f64>()).sum::<f64>() / 12.0;
                slots * (bell + jitter * (rng.random::<f64>() - 0.5))
            }
        };
        (rank as u64).min(self.slots - 1)
    }
}

/// The sum of `rank^-theta` over the first `ranks`. Past the first few, an integral stands for it.
fn zeta(ranks: u64, theta: f64) -> f64 {
    let summed = ranks.min(100);
    let integral = |end: u64| (end as f64 + 0.5).powf(1.0 - theta) / (1.0 - theta);
    let head: f64 = (1..=summed).map(|rank| (rank as f64).powf(-theta)).sum();
    head + (integral(ranks) - integral(summed))
}

/// An index into percentages that add up to 100.
pub fn by_percent(mut shares: impl Iterator<Item = u64>, rng: &mut SmallRng) -> usize {
    let (drawn, mut sum) = (rng.random_range(0..100), 0);
    let reaches = |share| {
        sum += share;
        sum > drawn
    };
    shares.position(reaches).unwrap_or_default()
}

impl Map {
    pub fn new(units: u64) -> Self {
        let words = units.div_ceil(64);
        Self { units, taken: bits(units), full: bits(words) }
    }

    pub fn clear(&mut self) {
        *self = Self::new(self.units);
    }

    /// The first free unit from `unit` on, wrapping around at the end.
    pub fn next_free(&self, unit: u64) -> Option<u64> {
        let word = unit / 64;
        first_clear(&self.taken[..=word as usize], unit).or_else(|| {
            let word = first_clear(&self.full, word + 1).or_else(|| first_clear(&self.full, 0))?;
            first_clear(&self.taken, word * 64)
        })
    }

    /// Takes up to `count` units in a row, and says how many were free.
    pub fn take(&mut self, first: u64, count: u64) -> u64 {
        let end = self.units.min(first + count);
        for unit in first..end {
            let (word, bit) = ((unit / 64) as usize, 1 << (unit % 64));
            if self.taken[word] & bit != 0 {
                return unit - first;
            }
            self.taken[word] |= bit;
            self.full[word / 64] |= u64::from(self.taken[word] == u64::MAX) << (word % 64);
        }
        end - first
    }
}

/// That many clear bits, and set ones to fill the last word.
fn bits(count: u64) -> Vec<u64> {
    let mut words = vec![0; count.div_ceil(64) as usize];
    if !count.is_multiple_of(64) {
        words[(count / 64) as usize] = u64::MAX << (count % 64);
    }
    words
}

fn first_clear(words: &[u64], from: u64) -> Option<u64> {
    let mut before = !(u64::MAX << (from % 64));
    (from / 64..words.len() as u64).find_map(|index| {
        let word = words[index as usize] | std::mem::take(&mut before);
        (word != u64::MAX).then(|| index * 64 + u64::from(word.trailing_ones()))
    })
}
