//! Futures and writers that are dropped unfinished.

use std::io::Write;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::thread;

use blockyard::ErrorKind::InvalidInput;
use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk, MemoryOnly};
use blockyard::SyncMode;
use futures_lite::future::block_on;
use tokio::io::AsyncReadExt;

use crate::support::*;

/// Polls a future up to `polls` times, and then drops it.
fn abandon_after<T>(polls: u8, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    for poll in 0..polls {
        if poll > 0 {
            thread::yield_now();
        }
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return Some(output);
        }
    }
    None
}

#[test]
#[ignore = "slow"]
fn dropping_100_000_futures_leaves_each_block_whole_and_leaks_nothing() {
    const IDS: usize = 200;
    let sandbox = Sandbox::new();
    let scratch = sandbox.scratch().memory(512 << 10).pack_below(100 << 10);
    let persistent = scratch.clone().persistent(SyncMode::OnFlush);
    for (config, io) in
        [scratch, persistent].into_iter().flat_map(|it| BACK_ENDS.map(|io| (it.clone(), io)))
    {
        let blocking = open(config.io(io));
        let (engine, mut rng) = (blocking.as_async(), fastrand::Rng::with_seed(3));
        for number in 0..25_000 {
            let (slot, polls) = (rng.usize(..IDS), rng.u8(..3));
            let (id, level) = (block_id(slot), rng.choice([MemoryAndDisk, DiskOnly]).unwrap());
            let outcome = match rng.u8(..9) {
                0 => abandon_after(polls, async { engine.remove(id).await.map(|_| None) }),
                1..5 => {
                    let put = engine.put(id, numbered(number * IDS + slot), level);
                    abandon_after(polls, async { put.await.map(|()| None) })
                }
                _ => abandon_after(polls, engine.get(id)),
            };
            if let Some(block) = outcome.and_then(Result::unwrap) {
                assert_eq!(number_of(&block) % IDS, slot);
            }
        }
        for slot in 0..IDS {
            let block = blocking.get(block_id(slot)).unwrap();
            assert!(block.is_none_or(|block| number_of(&block) % IDS == slot));
        }
        remove_all(&blocking);
        wait_until(|| blocking.stats().unwrap().memory_used == 0);
        // Each of these needs the whole of its shard's queue.
        put_blocks(&blocking, 0..2, 16 * MIB, DiskOnly);
        blocking.stop().unwrap();
    }
}

#[test]
fn dropping_open_leaves_no_files_and_no_lock() {
    let sandbox = Sandbox::new();
    for polls in 0..20 {
        abandon_after(polls, blockyard::Engine::open(sandbox.scratch()));
        assert_eq!(tree(sandbox.path()).len(), 0);
    }
    for polls in 0..5 {
        abandon_after(polls, blockyard::Engine::open(sandbox.persistent()));
        open(sandbox.persistent()).stop().unwrap();
    }
}

#[test]
fn a_dropped_writer_leaves_nothing() {
    let sandbox = Sandbox::new();
    for config in [sandbox.scratch(), sandbox.persistent()] {
        let engine = open(config);
        for (level, size) in
            [(MemoryOnly, 6), (MemoryAndDisk, 6), (MemoryAndDisk, 12), (DiskOnly, 6)]
        {
            let mut writer = engine.writer("unfinished", level).unwrap();
            writer.write_all(&payload(0, size * MIB)).unwrap();
            assert!(!engine.contains("unfinished").unwrap());
            drop(writer);
            wait_until(|| {
                engine.stats().unwrap().memory_used == 0
                    && files_ending(sandbox.path(), "blk").is_empty()
            });
            assert!(!engine.contains("unfinished").unwrap());
        }
    }
}

#[test]
fn a_writer_with_a_dropped_write_never_commits_a_gap() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch());
    let mut writer = engine.as_async().writer("gapped", DiskOnly).unwrap();
    assert!(abandon_after(1, writer.write_all(&payload(0, 20 * MIB))).is_none());
    assert_fails(block_on(writer.write_all(b"more")), InvalidInput, &["\"gapped\"", "incomplete"]);
    assert_fails(block_on(writer.commit()), InvalidInput, &["\"gapped\"", "incomplete"]);
    assert!(!engine.contains("gapped").unwrap());
}

#[test]
fn a_reader_keeps_its_place_when_a_read_is_dropped() {
    let sandbox = Sandbox::new();
    let (engine, data) = (open(sandbox.scratch()), payload(0, 6 * MIB));
    engine.put("read", data.clone(), DiskOnly).unwrap();
    let mut reader = block_on(engine.as_async().reader("read")).unwrap().unwrap();
    let (mut rng, mut buffer) = (fastrand::Rng::with_seed(4), [0; 1000]);
    for _ in 0..100 {
        let start = rng.usize(..data.len() - 2 * buffer.len());
        reader.set_position(start as u64);
        let skipped =
            abandon_after(rng.u8(..3), reader.read(&mut buffer)).map_or(0, Result::unwrap);
        let count = block_on(reader.read(&mut buffer)).unwrap();
        assert!(count > 0 && buffer[..count] == data[start + skipped..][..count]);
    }
}

#[tokio::test]
async fn futures_that_are_no_longer_polled_hold_up_nobody() {
    use futures_util::{StreamExt, stream};

    let sandbox = Sandbox::new();
    let engine = &blockyard::Engine::open(sandbox.scratch().shards(1)).await.unwrap();
    let data = payload(0, 4 * MIB);
    let put = async |number| {
        engine
            .put(block_id(number), data.clone(), blockyard::StorageLevel::DiskOnly)
            .await
            .map(|()| number)
    };
    // `buffered` leaves its other puts alone while each remove runs.
    let removed =
        stream::iter(0..64).map(put).buffered(16).then(|put| engine.remove(block_id(put.unwrap())));
    assert_eq!(
        removed.filter(|existed| std::future::ready(matches!(existed, Ok(true)))).count().await,
        64
    );
}
