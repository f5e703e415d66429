//! Spark's storage classes, through the public API.

mod broadcast;
mod compute;
mod files;
mod iterators;
mod memory_store;
mod shapes;
mod shuffle;
#[path = "../support/mod.rs"]
mod support;
mod unrolling;

use blockyard::storage::PutOutcome;
use blockyard::{Config, Engine, MemoryMode};

const MODES: [MemoryMode; 2] = [MemoryMode::OnHeap, MemoryMode::OffHeap];

async fn open(config: Config) -> Engine {
    Engine::open(config).await.unwrap()
}

fn row(number: usize) -> (u64, String) {
    (number as u64, format!("row {number:>0$}", number % 200))
}

fn rows(count: usize) -> impl Iterator<Item = (u64, String)> {
    (0..count).map(row)
}

#[track_caller]
fn leftover<R>(outcome: blockyard::Result<PutOutcome<R>>) -> R {
    match outcome.unwrap() {
        PutOutcome::NoRoom(rest) => rest,
        _ => panic!("the put should have run out of memory"),
    }
}

async fn memory_used(engine: &Engine) -> u64 {
    engine.stats().await.unwrap().memory_used
}
