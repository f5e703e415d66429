//! Serialized values are refused as another shape, whichever way they became bytes.

use blockyard::storage::{HeapSize, Postcard, Serializer};
use blockyard::{BoxError, Engine, ErrorKind, PutOptions, StorageLevel};
use serde::{Deserialize, Serialize};

use crate::support::{MIB, Sandbox, assert_fails, payload};
use crate::{MODES, leftover, memory_used, open};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Row<T> {
    id: u64,
    note: Option<T>,
}

impl<T> HeapSize for Row<T> {
    fn heap_size(&self) -> usize {
        0
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Renamed {
    id: u64,
    note: Option<u32>,
}

/// Only the first has a note, so a shape of the last batch alone would not do.
fn rows(count: u64) -> impl Iterator<Item = Row<u32>> {
    (0..count).map(|n| Row { id: u64::MAX - n, note: (n == 0).then_some(1) })
}

async fn assert_checked(engine: &Engine, id: &str, count: u64) {
    let right = engine.get_values::<Renamed>(id).await.unwrap().unwrap().into_iter();
    let right = right.map(Result::unwrap).map(|Renamed { id, note }| Row { id, note });
    assert!(right.eq(rows(count)), "{id}");
    let mut wrong = engine.get_values::<Row<i32>>(id).await.unwrap().unwrap();
    assert_fails(wrong.next().await, ErrorKind::WrongType, &[id, "u32", "i32", "note"]);
}

#[tokio::test]
async fn values_on_disk_are_checked_after_a_restart_and_a_promotion() {
    let sandbox = Sandbox::new();
    let config = sandbox.persistent().pack_below(64 << 10);
    let blocks = [("packed", 3), ("file", 100_000)];
    let engine = open(config.clone()).await;
    for (id, count) in blocks {
        let put = engine.put_iterator(id, rows(count), StorageLevel::MemoryAndDisk).await;
        assert!(put.unwrap().is_stored());
        assert_checked(&engine, id, count).await;
    }
    engine.stop().await.unwrap();
    let engine = open(config).await;
    for (id, count) in blocks {
        assert_checked(&engine, id, count).await;
        engine.get(id).await.unwrap();
        assert!(engine.status(id).await.unwrap().unwrap().in_memory);
        assert_checked(&engine, id, count).await;
    }
}

#[tokio::test]
async fn values_in_any_form_are_checked_after_a_spill() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().pack_below(64 << 10)).await;
    let plain = PutOptions::new(StorageLevel::MemoryAndDisk);
    let [on_heap, off_heap] = MODES.map(|mode| plain.clone().serialized(mode));
    for (options, is_serialized) in [(plain, false), (on_heap, true), (off_heap, true)] {
        for count in [1000, 200_000] {
            let put = engine.put_iterator("rows", rows(count), options.clone()).await;
            assert!(put.unwrap().is_stored());
            assert!(!engine.status("rows").await.unwrap().unwrap().on_disk);
            if is_serialized {
                assert_checked(&engine, "rows", count).await;
            }
            engine
                .put("flood", payload(0, 8 * MIB - 4096), StorageLevel::MemoryOnly)
                .await
                .unwrap();
            assert!(!engine.status("rows").await.unwrap().unwrap().in_memory);
            assert_checked(&engine, "rows", count).await;
            engine.remove_prefix("").await.unwrap();
            assert_eq!(memory_used(&engine).await, 0);
        }
    }
}

#[tokio::test]
async fn values_that_outgrow_memory_are_checked() {
    const COUNT: u64 = 250_000;
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().memory(2 << 20)).await;
    let put = engine.put_iterator("values", rows(COUNT), StorageLevel::MemoryAndDisk).await;
    assert!(put.unwrap().is_stored());
    assert_checked(&engine, "values", COUNT).await;

    let store = engine.memory_store();
    let task = store.task(0);
    let rest = leftover(store.put_iterator_as_bytes(&task, "bytes", rows(COUNT), MODES[0]).await);
    let mut writer = engine.writer("finished", StorageLevel::DiskOnly).unwrap();
    rest.finish(&mut writer).await.unwrap();
    writer.commit().await.unwrap();
    assert_checked(&engine, "finished", COUNT).await;
}

#[tokio::test]
async fn a_broadcast_is_checked_on_another_engine() {
    let sandbox = Sandbox::new();
    let (source, copy) = (open(sandbox.scratch()).await, open(sandbox.scratch()).await);
    let (original, wrong) = (source.broadcast::<Vec<u32>>(1), copy.broadcast::<Vec<i32>>(1));
    for index in 0..original.store(&vec![1, 2, 3]).await.unwrap() {
        wrong.add_piece(original.piece(index).await.unwrap()).await.unwrap();
    }
    assert_fails(wrong.fetch().await, ErrorKind::WrongType, &["broadcast_1", "u32 was written"]);
    assert_eq!(*copy.broadcast::<Vec<u32>>(1).fetch().await.unwrap(), [1, 2, 3]);
}

/// A variant of an enum with endless variants.
#[derive(Clone, Debug, PartialEq, Deserialize)]
struct Code(u32);

impl Serialize for Code {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_unit_variant("Code", self.0, format!("Code{:06}", self.0).leak())
    }
}

#[tokio::test]
async fn a_shape_near_its_limit_is_kept_and_one_beyond_it_fails_the_put() {
    let sandbox = Sandbox::new();
    let codes = |count| (0..count).map(|id| Row { id: 0, note: Some(Code(id)) });
    let engine = open(sandbox.persistent()).await;
    let put = engine.put_iterator("near", codes(1800), StorageLevel::DiskOnly).await;
    assert!(put.unwrap().is_stored());
    let put = engine.put_iterator("beyond", codes(1900), StorageLevel::DiskOnly).await;
    assert_fails(put, ErrorKind::Serialization, &["beyond", "too many"]);
    engine.stop().await.unwrap();

    let engine = open(sandbox.persistent()).await;
    assert_eq!(engine.list("").await.unwrap(), ["near"]);
    let right = engine.get_values::<Row<Code>>("near").await.unwrap().unwrap();
    assert!(right.into_iter().map(Result::unwrap).eq(codes(1800)));
    let mut wrong = engine.get_values::<Row<u32>>("near").await.unwrap().unwrap();
    assert_fails(wrong.next().await, ErrorKind::WrongType, &["enum was written"]);
}

struct Custom;

impl Serializer<u32> for Custom {
    fn serialize(&self, value: &u32, out: &mut Vec<u8>) -> Result<(), BoxError> {
        Postcard.serialize(value, out)
    }

    fn deserialize(&self, input: &mut &[u8]) -> Result<Option<u32>, BoxError> {
        Postcard.deserialize(input)
    }
}

#[tokio::test]
async fn plain_bytes_and_other_serializers_have_no_shape() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch()).await;
    let level = StorageLevel::DiskOnly;
    assert!(engine.put_iterator_with("custom", [1, 2], level, Custom).await.unwrap().is_stored());
    assert!(engine.put_iterator("replaced", ["a".to_owned()], level).await.unwrap().is_stored());
    engine.put("replaced", vec![1, 2], level).await.unwrap();
    for id in ["custom", "replaced"] {
        let values = engine.get_values::<u8>(id).await.unwrap().unwrap();
        assert_eq!(values.collect().await.unwrap(), [1, 2]);
    }
}
