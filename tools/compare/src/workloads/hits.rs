//! Gets, misses and puts that stay in memory. The gets are too quick to time one by one.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use bytes::Buf;
use futures_lite::future::block_on;
use rand::RngExt;

use super::data::{Data, random, shuffled};
use super::driver::{Op, Until, play};
use crate::plan::{HIT_KEYS, KIB, Row, Trial};
use crate::results::{Figure, Metric};
use crate::stores::{Check, Found, Store};

const VALUE_BYTES: usize = KIB;
const GETS_PER_CLOCK_READ: u32 = 1024;

/// A value starts with its key's number, so checking it touches no other memory.
struct Numbered(usize);

impl Check for Numbered {
    fn accepts(self, mut value: impl Buf) -> bool {
        value.remaining() == VALUE_BYTES && value.get_u64_ne() == self.0 as u64
    }
}

pub async fn hits<S: Store>(trial: &Trial, store: &Arc<S>) -> Result<Vec<Figure>> {
    let data = Data::new(2 * HIT_KEYS, VALUE_BYTES);
    let (keys, absent) = data.keys.split_at(HIT_KEYS);
    for (number, key) in keys.iter().enumerate() {
        let mut value = data.value(number).to_vec();
        value[..8].copy_from_slice(&(number as u64).to_ne_bytes());
        store.put(key, value.into()).await?;
    }
    store.settle()?;
    let time = trial.scale.time_box;
    let on_threads = |keys, expected, seeds: Range<u64>, time| {
        thread::scope(|scope| {
            let read = |seed| {
                scope.spawn(move || block_on(gets_per_second(&**store, keys, expected, seed, time)))
            };
            let ends = Vec::from_iter(seeds.map(read)).into_iter().map(|thread| thread.join());
            ends.map(|end| end.map_err(|_| anyhow!("a caller panicked"))?).sum::<Result<f64>>()
        })
    };
    // Untimed, because a key's first hit may cost more: a cache marks it as used.
    let mut hit_rate = on_threads(keys, Some(true), 0..1, time / 8)?;
    let mut figures = Vec::new();
    for &row in &trial.rows {
        let rate = match row {
            Row::Hit1 => {
                hit_rate = on_threads(keys, Some(true), 1..2, time)?;
                hit_rate
            }
            Row::Hit2 => on_threads(keys, Some(true), 2..4, time)?,
            Row::Miss => {
                figures.push((row, Metric::HitRate, hit_rate));
                on_threads(absent, None, 1..2, time)?
            }
            _ => puts_per_second(store, data, time).await?,
        };
        figures.push((row, Metric::Rate, rate));
    }
    Ok(figures)
}

/// One caller overwrites the values. A shard-local one has only its own shard's.
async fn puts_per_second<S: Store>(
    store: &Arc<S>,
    data: &'static Data,
    time: Duration,
) -> Result<f64> {
    let puts = shuffled(0..HIT_KEYS, 1).into_iter().map(Op::Put);
    let (tally, _) = play(store, data, puts, 1, Until::Elapsed(time)).await?;
    let flush = Instant::now();
    store.flush().await?;
    store.settle()?;
    Ok(tally.puts.len() as f64 / (tally.elapsed + flush.elapsed()).as_secs_f64())
}

async fn gets_per_second(
    store: &impl Store,
    keys: &[String],
    expected: Found,
    seed: u64,
    time: Duration,
) -> Result<f64> {
    let (mut random, mut gets, started) = (random(seed), 0.0, Instant::now());
    while started.elapsed() < time {
        for _ in 0..GETS_PER_CLOCK_READ {
            let number = random.random_range(..keys.len());
            let found = store.get(&keys[number], Numbered(number)).await?;
            ensure!(found == expected, "{} gave {found:?}", keys[number]);
        }
        gets += f64::from(GETS_PER_CLOCK_READ);
    }
    Ok(gets / started.elapsed().as_secs_f64())
}
