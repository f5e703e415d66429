//! Gets and puts on a store whose data has been overwritten several times.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use rand::RngExt;

use super::data::{Data, random};
use super::disk::fill;
use super::driver::{Op, Until, micros, play};
use crate::host;
use crate::plan::{IN_FLIGHT, KIB, Row, Trial};
use crate::results::{Figure, Metric};
use crate::stores::Store;

const VALUE_BYTES: usize = 16 * KIB;
const WARM_UP_OVERWRITES: usize = 3;

pub async fn after_overwrites<S: Store>(trial: &Trial, store: &Arc<S>) -> Result<Vec<Figure>> {
    let bytes = trial.scale.overwritten_bytes();
    let (count, mut random) = (bytes / VALUE_BYTES, random(2));
    let (data, mut pick) = (Data::new(count, VALUE_BYTES), || random.random_range(..count));
    fill(store, data, data.shuffled(1)).await?;
    fill(store, data, (0..WARM_UP_OVERWRITES * count).map(|_| pick()).collect()).await?;
    store.flush().await?;
    host::sync_filesystem(&trial.dir)?;
    host::drop_page_cache(&trial.dir)?;

    let script = Vec::from_iter((0..count).flat_map(|_| [Op::Put(pick()), Op::Get(pick())]));
    let written = host::device_bytes_written()?;
    let (mut tally, _) = play(store, data, script, IN_FLIGHT, Until::ScriptEnds).await?;
    let (space, flush) = (host::allocated_bytes(&trial.dir), Instant::now());
    store.flush().await?;
    tally.elapsed += flush.elapsed();
    let figures = [
        (Metric::Rate, tally.rate()),
        (Metric::GetP999, micros(&tally.hits, 0.999)),
        (Metric::PutP999, micros(&tally.puts, 0.999)),
        (Metric::Amplification, (host::device_bytes_written()? - written) as f64 / bytes as f64),
        (Metric::Space, space as f64 / bytes as f64),
        (Metric::ReadBack, 100.0 * tally.read_back()),
    ];
    Ok(figures.map(|(metric, value)| (Row::Steady, metric, value)).into())
}
