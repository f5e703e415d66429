//! Sorts ten times more data than the memory budget: sorted runs go into the engine, which keeps
//! what fits in memory and spills the rest, and a merge reads them all back at once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use blockyard::{Config, Engine, Result, StorageLevel};

/// A key and its payload: 128 bytes in all.
type Record = (u64, String);

const BUDGET_BYTES: usize = 32 << 20;
const RECORDS: usize = 10 * BUDGET_BYTES / 128;
const RUN_RECORDS: usize = BUDGET_BYTES / 4 / 128;

#[tokio::main]
async fn main() -> Result<()> {
    let config = Config::new().dir(std::env::temp_dir()).scratch().memory(BUDGET_BYTES as u64);
    let engine = Engine::open(config).await?;

    let mut random = fastrand::Rng::with_seed(1);
    let mut input = (0..RECORDS).map(|number| (random.u64(..), format!("{number:120}")));
    let mut run_ids = Vec::new();
    loop {
        let mut run: Vec<Record> = input.by_ref().take(RUN_RECORDS).collect();
        if run.is_empty() {
            break;
        }
        run.sort_unstable();
        let id = format!("rdd_0_{}", run_ids.len());
        assert!(engine.put_iterator(&id, run, StorageLevel::MemoryAndDisk).await?.is_stored());
        run_ids.push(id);
    }

    let (mut runs, mut heads) = (Vec::new(), BinaryHeap::new());
    for (index, id) in run_ids.iter().enumerate() {
        let mut run = engine.get_values::<Record>(id).await?.expect("it was just stored");
        heads.extend(run.next().await?.map(|record| Reverse((record, index))));
        runs.push(run);
    }
    let (mut merged, mut last_key) = (0, 0);
    while let Some(Reverse(((key, _payload), index))) = heads.pop() {
        assert!(key >= last_key, "the output is sorted");
        (merged, last_key) = (merged + 1, key);
        heads.extend(runs[index].next().await?.map(|record| Reverse((record, index))));
    }
    assert_eq!(merged, RECORDS);

    let on_disk = engine.disk_block_manager().get_all_blocks().await?.len();
    println!(
        "sorted {merged} records ({} MiB) with a budget of {} MiB; {on_disk} of {} runs went to disk",
        (merged * 128) >> 20,
        BUDGET_BYTES >> 20,
        runs.len(),
    );
    engine.stop().await
}
