//! 70% gets and 30% puts: on a store that is compacting, and on one that is all in memory.

use std::sync::Arc;

use anyhow::{Result, ensure};
use rand::RngExt;
use rand::rngs::SmallRng;
use rand_distr::Zipf;

use super::data::{Data, random};
use super::disk::fill;
use super::driver::{Op, Until, micros, play};
use crate::host;
use crate::plan::{IN_FLIGHT, KIB, Row, Trial};
use crate::results::{Figure, Metric};
use crate::stores::Store;

const SCRIPT_OPS: usize = 1 << 19;
const PUT_SHARE: f64 = 0.3;
const ZIPF_EXPONENT: f64 = 0.99;
const TIERED_VALUE_BYTES: usize = 16 * KIB;
const MEMORY_KEYS: usize = 16_384;

pub async fn while_compacting<S: Store>(trial: &Trial, store: &Arc<S>) -> Result<Vec<Figure>> {
    let count = trial.scale.overwritten_bytes() / TIERED_VALUE_BYTES;
    let data = Data::new(count, TIERED_VALUE_BYTES);
    fill(store, data, data.shuffled(1)).await?;
    // Random overwrites leave garbage in every file, so that compaction is due from the start.
    let mut picks = random(2);
    fill(store, data, (0..2 * count).map(|_| picks.random_range(..count)).collect()).await?;
    store.flush().await?;
    host::drop_page_cache(&trial.dir)?;

    let (by_rank, zipf) = (data.shuffled(3), Zipf::new(count as f64, ZIPF_EXPONENT)?);
    let script = script(|random| by_rank[random.sample(zipf) as usize - 1]);
    let before = store.compactions().await?;
    let until = Until::Elapsed(trial.scale.time_box);
    let (tally, _) = play(store, data, script, IN_FLIGHT, until).await?;
    let mut figures = vec![
        (Row::Mixed, Metric::Rate, tally.rate()),
        (Row::Mixed, Metric::P99, micros(&tally.hits, 0.99)),
        (Row::Mixed, Metric::ReadBack, 100.0 * tally.read_back()),
        (Row::Mixed, Metric::Resident, host::peak_resident_mib()?),
    ];
    if let Some((before, after)) = before.zip(store.compactions().await?) {
        figures.push((Row::Mixed, Metric::Compactions, (after - before) as f64));
    }
    Ok(figures)
}

pub async fn in_memory<S: Store>(trial: &Trial, store: &Arc<S>) -> Result<Vec<Figure>> {
    let data = Data::new(MEMORY_KEYS, 4 * KIB);
    fill(store, data, data.shuffled(1)).await?;
    let script = script(|random| random.random_range(..MEMORY_KEYS));
    let (tally, _) =
        play(store, data, script, IN_FLIGHT, Until::Elapsed(trial.scale.time_box)).await?;
    ensure!(tally.misses == 0, "{} gets found nothing", tally.misses);
    Ok(vec![(Row::Shards, Metric::Rate, tally.rate())])
}

fn script(mut pick: impl FnMut(&mut SmallRng) -> usize) -> impl Iterator<Item = Op> {
    let mut random = random(4);
    (0..SCRIPT_OPS).map(move |_| match random.random_bool(PUT_SHARE) {
        true => Op::Put(pick(&mut random)),
        false => Op::Get(pick(&mut random)),
    })
}
