//! Puts that go to the device, and gets that come from it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::data::{Data, shuffled};
use super::driver::{Op, Tally, Until, micros, play};
use crate::host;
use crate::plan::{CORES, Codec, Contender, IN_FLIGHT, KIB, MIB, MOST_SETS, Row, Trial, Values};
use crate::results::{Figure, Metric};
use crate::stores::{Callers, Store};

/// The least share of a cold read's bytes that must come from the device. fjall's cache, an eighth
/// of the set, cannot be emptied or bypassed.
const COLD_SHARE: f64 = 0.8;
/// No codec shrinks the JSON lines to less than this.
const LEAST_COMPRESSED_SHARE: f64 = 0.125;
const READ_BACK_KEYS: usize = 1000;

pub async fn put_then_get<S: Store>(
    trial: &Trial,
    store: &Arc<S>,
    block_bytes: usize,
    put: Row,
    get: Row,
) -> Result<Vec<Figure>> {
    let (count, time_box) = (trial.scale.set_bytes / block_bytes, trial.scale.time_box);
    let data = Data::of(trial.scale.values, MOST_SETS * count, block_bytes);
    let (mut figures, put_bytes) = timed_puts(trial, store, data, put, put_callers(store)).await?;
    for (row, callers, seed) in [(get, IN_FLIGHT, 2), (Row::GetOne, 1, 3)] {
        if trial.rows.contains(&row) {
            let gets =
                cold_gets(trial, store, data, shuffled(0..count, seed), callers, time_box).await?;
            let read_gib = (gets.hits.len() * block_bytes as u64) as f64 / f64::from(1 << 30);
            figures.extend([
                (row, Metric::Rate, gets.rate()),
                (row, Metric::Latency, micros(&gets.hits, 0.5)),
                (row, Metric::P99, micros(&gets.hits, 0.99)),
                (row, Metric::Cpu, gets.cpu.as_secs_f64() / read_gib),
            ]);
        }
    }
    if trial.scale.values == Values::Json {
        // A stop gives back the unused part of the open segments.
        if let Some(engine) = store.engine() {
            engine.stop().await?;
        }
        figures.push((put, Metric::Space, host::allocated_bytes(&trial.dir) as f64 / put_bytes));
    }
    Ok(figures)
}

pub async fn lone_puts<S: Store>(trial: &Trial, store: &Arc<S>) -> Result<Vec<Figure>> {
    let data = Data::new(MOST_SETS * trial.scale.set_bytes / (4 * KIB), 4 * KIB);
    let callers = if trial.contender == Contender::ShardLocal { IN_FLIGHT } else { 1 };
    Ok(timed_puts(trial, store, data, Row::PutOne, callers).await?.0)
}

/// Puts the set, and more until the time is up if `row` is wanted. It then flushes, and reads a sample back.
/// It also gives the bytes that it put.
async fn timed_puts<S: Store>(
    trial: &Trial,
    store: &Arc<S>,
    data: &'static Data,
    row: Row,
    callers: usize,
) -> Result<(Vec<Figure>, f64)> {
    let (count, all) = (data.keys.len() / MOST_SETS, data.keys.len());
    let more = shuffled(count..if trial.rows.contains(&row) { all } else { count }, 1);
    let until = Until::ShareAnd(count as f64 / (count + more.len()) as f64, trial.scale.time_box);
    let script = shuffled(0..count, 1).into_iter().chain(more).map(Op::Put);
    let (puts, done) = play(store, data, script, callers, until).await?;
    let flush = Instant::now();
    store.flush().await?;
    let seconds = (puts.elapsed + flush.elapsed()).as_secs_f64();
    store.settle()?;
    host::sync_filesystem(&trial.dir)?;
    let sample =
        done.iter().step_by(done.len().div_ceil(READ_BACK_KEYS)).map(|op| Op::Get(op.number()));
    let read_back = play(store, data, sample, IN_FLIGHT, Until::ScriptEnds).await?.0.read_back();
    let put_bytes = (done.len() * data.value_bytes) as f64;
    let figures = vec![
        (row, Metric::Bandwidth, put_bytes / MIB as f64 * read_back / seconds),
        (row, Metric::ReadBack, 100.0 * read_back),
    ];
    Ok((figures, put_bytes))
}

pub async fn durable_puts<S: Store>(trial: &Trial, store: &Arc<S>) -> Result<Vec<Figure>> {
    let data = Data::new(trial.scale.set_bytes / (4 * KIB), 4 * KIB);
    let (script, time_box) = (data.shuffled(1).into_iter().map(Op::Put), trial.scale.time_box);
    let (puts, done) = play(store, data, script, IN_FLIGHT, Until::ScriptEndsOr(time_box)).await?;
    // The newest puts are the likeliest to be missing.
    let script = done.into_iter().rev().map(|op| Op::Get(op.number()));
    let (gets, _) = play(store, data, script, IN_FLIGHT, Until::ScriptEndsOr(time_box / 4)).await?;
    Ok(vec![
        (Row::Durable, Metric::Rate, puts.rate() * gets.read_back()),
        (Row::Durable, Metric::ReadBack, 100.0 * gets.read_back()),
    ])
}

/// Puts each of `numbers`, without waiting for the device.
pub async fn fill<S: Store>(
    store: &Arc<S>,
    data: &'static Data,
    numbers: Vec<usize>,
) -> Result<Tally> {
    Ok(play(store, data, numbers.into_iter().map(Op::Put), put_callers(store), Until::ScriptEnds)
        .await?
        .0)
}

/// A put that does not wait only copies, so more threads than cores would just fight over the store's lock.
fn put_callers<S: Store>(store: &Arc<S>) -> usize {
    if matches!(store.callers(), Callers::Threads) { CORES } else { IN_FLIGHT }
}

/// Reads `order` over and over for `time`, and fails unless the bytes came from the device.
async fn cold_gets<S: Store>(
    trial: &Trial,
    store: &Arc<S>,
    data: &'static Data,
    order: Vec<usize>,
    callers: usize,
    time: Duration,
) -> Result<Tally> {
    let (mut total, read_before) = (Tally::new(), host::device_bytes_read()?);
    // A last pass much shorter than this would be mostly its callers starting and stopping.
    while total.elapsed < time * 15 / 16 {
        let mut until = Until::Elapsed(time);
        if store.uses_page_cache() {
            host::drop_page_cache(&trial.dir)?;
            until = Until::ScriptEndsOr(time - total.elapsed);
        }
        total.add(&play(store, data, order.iter().copied().map(Op::Get), callers, until).await?.0);
    }
    ensure!(!total.hits.is_empty(), "nothing read back");
    let from_device = (host::device_bytes_read()? - read_before) as f64;
    let share = from_device / (total.hits.len() * data.value_bytes as u64) as f64;
    let shrinks = trial.scale.values == Values::Json && trial.scale.codec != Codec::None;
    let least = COLD_SHARE * if shrinks { LEAST_COMPRESSED_SHARE } else { 1.0 };
    ensure!(share >= least, "only {:.0}% of a cold read came from a device", share * 100.0);
    Ok(total)
}
