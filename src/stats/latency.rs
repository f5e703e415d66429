//! A histogram of durations that costs a shard a few instructions to update.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// The width of the narrowest buckets.
const UNIT_NANOS: u64 = 64;

/// Each doubling of the duration is split into two to the power of this many buckets.
const FINE_BITS: u32 = 3;

/// How long one kind of operation has taken, since the engine opened.
///
/// ```
/// use blockyard::{Config, StorageLevel, blocking::Engine};
///
/// let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch().shards(1))?;
/// engine.put("block", "bytes", StorageLevel::DiskOnly)?;
/// let puts = &engine.stats()?.shards[0].put_latency;
/// assert_eq!(puts.count(), 1);
/// assert!(puts.quantile(0.99) >= Some(puts.total()));
/// # Ok::<(), blockyard::Error>(())
/// ```
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Latency {
    /// Up to the last bucket that is not empty.
    buckets: Vec<u64>,
    total_nanos: u64,
}

impl Latency {
    /// The number of operations.
    pub fn count(&self) -> u64 {
        self.buckets.iter().sum()
    }

    /// The sum of their durations.
    pub fn total(&self) -> Duration {
        Duration::from_nanos(self.total_nanos)
    }

    /// A duration that this fraction of the operations stayed within, or `None` if there were none.
    /// It is at most an eighth, or 64 ns, too long.
    pub fn quantile(&self, fraction: f64) -> Option<Duration> {
        let rank = (fraction.clamp(0.0, 1.0) * self.count() as f64).ceil().max(1.0) as u64;
        let mut seen = 0;
        let reaches_rank = |count: &u64| {
            seen += count;
            seen >= rank
        };
        self.buckets.iter().position(reaches_rank).map(upper_bound)
    }

    #[inline]
    pub(crate) fn record(&mut self, duration: Duration) {
        let nanos = duration.as_nanos() as u64;
        self.total_nanos = self.total_nanos.wrapping_add(nanos);
        self.add(bucket_of(nanos), 1);
    }

    pub(crate) fn merged<'a>(parts: impl Iterator<Item = &'a Self>) -> Self {
        let mut all = Self::default();
        parts.for_each(|part| all.merge(part));
        all
    }

    pub(crate) fn merge(&mut self, other: &Self) {
        self.total_nanos = self.total_nanos.wrapping_add(other.total_nanos);
        other.buckets.iter().enumerate().for_each(|(bucket, &count)| self.add(bucket, count));
    }

    /// Each bucket's upper bound, and how many operations it has gained since `earlier`.
    #[cfg(feature = "metrics")]
    pub(crate) fn since(&self, earlier: Option<&Self>) -> impl Iterator<Item = (Duration, u64)> {
        self.buckets.iter().enumerate().map(move |(bucket, count)| {
            let before = earlier.and_then(|earlier| earlier.buckets.get(bucket));
            (upper_bound(bucket), count - before.unwrap_or(&0))
        })
    }

    #[inline]
    fn add(&mut self, bucket: usize, count: u64) {
        if self.buckets.len() <= bucket {
            self.buckets.resize(bucket + 1, 0);
        }
        self.buckets[bucket] += count;
    }
}

#[inline]
fn bucket_of(nanos: u64) -> usize {
    let units = nanos / UNIT_NANOS;
    let coarse = (units | 1 << FINE_BITS).ilog2() - FINE_BITS;
    (u64::from(coarse << FINE_BITS) + (units >> coarse)) as usize
}

fn upper_bound(bucket: usize) -> Duration {
    let coarse = (bucket >> FINE_BITS).saturating_sub(1);
    let steps = (bucket - (coarse << FINE_BITS) + 1) as u64;
    Duration::from_nanos((steps * UNIT_NANOS).saturating_mul(2u64.saturating_pow(coarse as u32)))
}

impl fmt::Debug for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Latency")
            .field("count", &self.count())
            .field("p50", &self.quantile(0.5))
            .field("p99", &self.quantile(0.99))
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_is_at_most_an_eighth_wide() {
        let mut random = fastrand::Rng::with_seed(1);
        for nanos in (0..5000).chain((0..5000).map(|_| random.u64(..) >> random.u32(1..64))) {
            let bound = upper_bound(bucket_of(nanos)).as_nanos() as u64;
            assert!(nanos < bound && bound <= nanos + UNIT_NANOS.max(nanos / 8), "{nanos}");
        }
    }

    #[test]
    fn quantiles_follow_the_ranks_of_all_parts() {
        let mut parts = [Latency::default(), Latency::default()];
        assert_eq!(parts[0].quantile(0.5), None);
        (0..99).for_each(|_| parts[0].record(Duration::from_nanos(1000)));
        parts[1].record(Duration::from_nanos(1_000_000));
        let all = Latency::merged(parts.iter());
        assert_eq!((all.count(), all.total()), (100, Duration::from_nanos(1_099_000)));
        let nanos = [0.0, 0.99, 0.991, 7.0].map(|it| all.quantile(it).unwrap().as_nanos());
        assert_eq!(nanos, [1024, 1024, 1 << 20, 1 << 20]);
    }
}
