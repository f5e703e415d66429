//! What each row does to a store, and the figures that it yields.

mod bulk;
mod data;
mod disk;
mod driver;
mod hits;
mod mixed;
mod steady;

use std::sync::Arc;

use anyhow::Result;

pub use self::hits::hits;
use crate::plan::{MIB, Trial, Workload};
use crate::results::Figure;
use crate::stores::{Role, Setup, Store};

/// Enough that no store evicts in the rows that stay in memory.
const ROOMY_MEMORY: usize = 512 * MIB;

pub fn setup(trial: &Trial) -> Setup {
    let role = match trial.workload {
        Workload::PutThenGet { .. } | Workload::LonePuts | Workload::Bulk => Role::Disk,
        Workload::Durable => Role::Durable,
        Workload::Mixed => Role::Tiered,
        Workload::Steady => Role::Overwritten,
        Workload::Hits | Workload::Shards => Role::Memory,
    };
    let memory_bytes = if role == Role::Memory { ROOMY_MEMORY } else { trial.scale.memory_bytes() };
    Setup {
        dir: trial.dir.clone(),
        role,
        codec: trial.scale.codec,
        memory_bytes,
        data_bytes: trial.scale.overwritten_bytes(),
    }
}

pub async fn measure(trial: &Trial, store: impl Store) -> Result<Vec<Figure>> {
    let store = Arc::new(store);
    let figures = match trial.workload {
        Workload::PutThenGet { block_bytes, put, get } => {
            disk::put_then_get(trial, &store, block_bytes, put, get).await
        }
        Workload::Durable => disk::durable_puts(trial, &store).await,
        Workload::Hits => hits(trial, &store).await,
        Workload::LonePuts => disk::lone_puts(trial, &store).await,
        Workload::Bulk => bulk::gets_beside_scans(trial, &store).await,
        Workload::Mixed => mixed::while_compacting(trial, &store).await,
        Workload::Steady => steady::after_overwrites(trial, &store).await,
        Workload::Shards => mixed::in_memory(trial, &store).await,
    };
    // The process is about to end and its files to be deleted, so a tidy close only wastes time.
    std::mem::forget(store);
    figures
}
