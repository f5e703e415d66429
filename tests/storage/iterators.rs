//! Values at every storage level.

use std::sync::{Arc, Mutex};
use std::thread;

use blockyard::storage::{HeapSize, PutOutcome, Serializer};
use blockyard::{BoxError, Engine, ErrorKind, MemoryMode, PutOptions, StorageLevel};

use crate::support::{LEVELS, MIB, Sandbox, assert_fails, payload};
use crate::{leftover, open, rows};

async fn assert_rows(engine: &Engine, id: &str, count: usize) {
    let values = engine.get_values::<(u64, String)>(id).await.unwrap().unwrap();
    assert!(values.into_iter().map(Result::unwrap).eq(rows(count)), "{id}");
}

#[tokio::test]
#[ignore = "slow"]
async fn values_come_back_at_every_level_in_every_form_and_size() {
    let sandbox = Sandbox::new();
    for config in [sandbox.scratch(), sandbox.persistent()] {
        let engine = open(config.memory(2 << 20)).await;
        for level in LEVELS {
            let plain = PutOptions::new(level).metadata("tag");
            let serialized = |mode| plain.clone().serialized(mode);
            for options in
                [serialized(MemoryMode::OnHeap), serialized(MemoryMode::OffHeap), plain.clone()]
            {
                for count in [0, 100, 25_000, 60_000] {
                    let outcome = engine.put_iterator("a", rows(count), options.clone()).await;
                    if count > 100 && !level.uses_disk() {
                        assert!(leftover(outcome).map(Result::unwrap).eq(rows(count)));
                        assert!(!engine.contains("a").await.unwrap());
                        continue;
                    }
                    assert!(outcome.unwrap().is_stored());
                    let again = engine.put_iterator("a", rows(1), level).await.unwrap();
                    assert!(matches!(again, PutOutcome::AlreadyPresent));
                    assert_rows(&engine, "a", count).await;
                    assert_eq!(engine.metadata("a").await.unwrap().unwrap(), "tag");
                    engine.remove("a").await.unwrap();
                }
            }
        }
    }
}

#[tokio::test]
async fn values_on_a_persistent_store_survive_it() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.persistent()).await;
    assert!(
        engine.put_iterator("a", rows(9), StorageLevel::MemoryAndDisk).await.unwrap().is_stored()
    );
    drop(engine);
    assert_rows(&open(sandbox.persistent()).await, "a", 9).await;
}

#[tokio::test]
async fn evicted_values_are_serialized_to_the_bytes_that_a_get_gave() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().pack_below(64 << 10)).await;
    for count in [100, 30_000] {
        let id = format!("rows-{count}");
        // Moving the future to another task also shows that it is `Send`.
        let (inner, name) = (engine.clone(), id.clone());
        let put =
            async move { inner.put_iterator(name, rows(count), StorageLevel::MemoryAndDisk).await };
        assert!(tokio::spawn(put).await.unwrap().unwrap().is_stored());
        let before = engine.get(&id).await.unwrap().unwrap().to_vec();
        assert!(!engine.status(&id).await.unwrap().unwrap().on_disk);

        engine.put("flood", payload(0, 8 * MIB - 4096), StorageLevel::MemoryOnly).await.unwrap();
        assert!(!engine.status(&id).await.unwrap().unwrap().in_memory);
        assert!(engine.get(&id).await.unwrap().unwrap() == before[..]);
        assert_rows(&engine, &id, count).await;
    }
}

/// A megabyte that records the threads which serialize and drop it.
struct Watched(u8, Arc<Mutex<Vec<thread::ThreadId>>>);

const FAILS: u8 = 1;
const PANICS: u8 = 2;

impl Watched {
    fn note_thread(&self) {
        self.1.lock().unwrap().push(thread::current().id());
    }
}

impl HeapSize for Watched {
    fn heap_size(&self) -> usize {
        MIB
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.note_thread();
    }
}

struct OneByte;

impl Serializer<Watched> for OneByte {
    fn serialize(&self, value: &Watched, out: &mut Vec<u8>) -> Result<(), BoxError> {
        value.note_thread();
        out.push(value.0);
        assert_ne!(value.0, PANICS);
        if value.0 == FAILS { Err("not this one".into()) } else { Ok(()) }
    }

    fn deserialize(&self, input: &mut &[u8]) -> Result<Option<Watched>, BoxError> {
        Ok(input.split_off_first().map(|&byte| Watched(byte, Arc::default())))
    }
}

#[tokio::test]
async fn a_callers_code_runs_off_the_shard_and_its_failure_harms_no_other_block() {
    let sandbox = Sandbox::new();
    let (engine, threads) = (open(sandbox.scratch().shards(1)).await, Arc::default());
    let put = async |id: &str, byte, level| {
        engine.put_iterator_with(id, [Watched(byte, Arc::clone(&threads))], level, OneByte).await
    };
    for (id, byte) in
        [("fails", FAILS), ("panics", PANICS), ("spilled", 7), ("removed", 8), ("replaced", 9)]
    {
        assert!(put(id, byte, StorageLevel::MemoryAndDisk).await.unwrap().is_stored());
    }
    engine.remove("removed").await.unwrap();
    engine.put("replaced", "", StorageLevel::DiskOnly).await.unwrap();
    engine.put("flood", payload(0, 11 * MIB / 2), StorageLevel::MemoryOnly).await.unwrap();
    assert_eq!(engine.disk_store().get_bytes("spilled").await.unwrap().unwrap().to_vec(), [7]);
    for id in ["fails", "panics"] {
        assert_eq!(
            engine.memory_store().get_values::<Watched>(id).await.unwrap().unwrap().len(),
            1
        );
    }
    let refused = put("direct", FAILS, StorageLevel::DiskOnly).await;
    assert_fails(refused, ErrorKind::Serialization, &["direct", "not this one"]);
    assert!(!engine.contains("direct").await.unwrap());

    let shard =
        engine.spawn_on(0, || async { thread::current().id() }).await.unwrap().await.unwrap();
    engine.stop().await.unwrap();
    let threads = threads.lock().unwrap();
    assert_eq!(threads.len(), 4 + 6, "serializations and drops");
    assert!(!threads.contains(&shard));
}

#[tokio::test]
async fn bulk_removal_takes_exactly_its_own_blocks() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch()).await;
    let kept = ["broadcast_10", "rdd_10_0", "rdd_1_x", "shuffle_11_0_0", "shuffle_1_notes"];
    let removed = [
        "rdd_1_0",
        "rdd_1_1",
        "shuffle_1_0_0.data",
        "shuffle_1_2_3",
        "broadcast_1",
        "broadcast_1_piece0",
        "tmp/a",
    ];
    for (index, id) in kept.iter().chain(&removed).enumerate() {
        engine.put(id, "x", LEVELS[index % 3]).await.unwrap();
    }
    assert_eq!(engine.remove_rdd(1).await.unwrap(), 2);
    assert_eq!(engine.remove_shuffle(1).await.unwrap(), 2);
    assert_eq!(engine.remove_broadcast(1).await.unwrap(), 2);
    assert_eq!(engine.remove_prefix("tmp/").await.unwrap(), 1);
    assert_eq!(engine.list("").await.unwrap(), kept);
}
