//! One caller's gets while another scans a large store.

use std::sync::Arc;

use anyhow::{Context, Result};

use super::data::Data;
use super::disk::fill;
use super::driver::{Op, Until, micros, play};
use crate::plan::{Row, Trial};
use crate::results::{Figure, Metric};
use crate::stores::Store;

const BLOCKS: usize = 2_000_000;
const VALUE_BYTES: usize = 100;

pub async fn gets_beside_scans<S: Store>(trial: &Trial, store: &Arc<S>) -> Result<Vec<Figure>> {
    let (data, engine) =
        (Data::new(BLOCKS, VALUE_BYTES), store.engine().context("only blockyard scans")?);
    fill(store, data, data.shuffled(1)).await?;
    store.flush().await?;
    let worst_get = async |seed| {
        let gets = data.shuffled(seed).into_iter().map(Op::Get);
        let (tally, _) = play(store, data, gets, 1, Until::Elapsed(trial.scale.time_box)).await?;
        anyhow::Ok(micros(&tally.hits, 1.0))
    };
    let quiet = worst_get(2).await?;
    let scans = async {
        loop {
            engine.list("absent").await?;
            engine.remove_shuffle(7).await?;
        }
    };
    let worst = futures_lite::future::or(worst_get(3), scans).await?;
    Ok(vec![(Row::Bulk, Metric::Worst, worst), (Row::Bulk, Metric::QuietWorst, quiet)])
}
