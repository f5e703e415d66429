//! Unrolling and reading values, beside doing the same with a plain `Vec`.

mod support;

use std::hint::black_box;
use std::time::Instant;

use blockyard::blocking::{Engine, wait};
use blockyard::storage::{Postcard, Serializer};
use blockyard::{Config, MemoryMode};

type Row = (u64, f64, String);

/// About 64 MiB and 4 MiB when serialized.
const BLOCK_ROWS: [usize; 2] = [1 << 20, 1 << 16];

fn main() -> blockyard::Result<()> {
    let engine = Engine::open(
        Config::new().scratch().dir(env!("CARGO_TARGET_TMPDIR")).shards(2).memory(1 << 30),
    )?;
    let (store, engine) = (engine.as_async().memory_store(), engine.as_async());
    let task = store.task(0);
    for count in BLOCK_ROWS {
        let rows: Vec<Row> = (0..count).map(|n| (n as u64, n as f64, format!("{n:52}"))).collect();
        let blocks = 2 * BLOCK_ROWS[0] / count;
        // Both sides keep each block of a round, as a cache does, and free them untimed.
        let put_all = |put: &dyn Fn(String) -> bool| {
            wait(store.clear()).unwrap();
            millis_for(blocks, |block| assert!(put(format!("rdd_0_{block}"))))
        };
        let serialize = || {
            let mut bytes = Vec::new();
            rows.iter().for_each(|row| Postcard.serialize(row, &mut bytes).unwrap());
            bytes
        };
        for mode in [MemoryMode::OnHeap, MemoryMode::OffHeap] {
            let put = |id| {
                wait(store.put_iterator_as_bytes_with(&task, id, &rows, mode, ByReference))
                    .unwrap()
                    .is_stored()
            };
            let row = format!("as bytes, {mode:?}, {count}");
            support::compare(
                &row,
                "ms",
                || put_all(&put),
                ("Vec", || millis_for(blocks, |_| serialize())),
            );
        }

        let bytes = serialize();
        wait(engine.put("bytes", bytes.clone(), blockyard::StorageLevel::MemoryOnly))?;
        let read = |_| {
            let values = wait(engine.get_values::<Row>("bytes")).unwrap().unwrap();
            assert_eq!(values.into_iter().filter(|row| black_box(row).is_ok()).count(), count);
        };
        let deserialize = |_| {
            let mut input = &bytes[..];
            while let Some::<Row>(row) = Postcard.deserialize(&mut input).unwrap() {
                black_box(row);
            }
        };
        let row = format!("get values, {count}");
        support::compare(
            &row,
            "ms",
            || millis_for(blocks, read),
            ("Vec", || millis_for(blocks, deserialize)),
        );

        let put = |id| {
            wait(store.put_iterator_as_values(&task, id, rows.iter().cloned())).unwrap().is_stored()
        };
        let collect = || {
            wait(store.clear()).unwrap();
            // The filter hides the length, which an unroll does not know either.
            millis_for(blocks, |_| rows.iter().filter(|_| true).cloned().collect::<Vec<_>>())
        };
        support::compare(&format!("as values, {count}"), "ms", || put_all(&put), ("Vec", collect));
    }
    Ok(())
}

/// Serializes rows that already exist, so that making them is no part of the figure.
struct ByReference;

impl<'a> Serializer<&'a Row> for ByReference {
    fn serialize(&self, row: &&Row, out: &mut Vec<u8>) -> Result<(), blockyard::BoxError> {
        Postcard.serialize(*row, out)
    }

    fn deserialize(&self, _: &mut &[u8]) -> Result<Option<&'a Row>, blockyard::BoxError> {
        Err("a reference cannot be read back".into())
    }
}

fn millis_for<T>(blocks: usize, make: impl Fn(usize) -> T) -> f64 {
    let started = Instant::now();
    let _kept: Vec<_> = black_box((0..blocks).map(make).collect());
    started.elapsed().as_secs_f64() * 1e3
}
