//! Readers and writers through tokio's and std's traits, and blocks as streams.

use std::fs;
use std::io::{self, BufRead, SeekFrom};
use std::os::unix::fs::FileExt;

use blockyard::ErrorKind::{Corrupt, InvalidInput};
use blockyard::StorageLevel::{DiskOnly, MemoryOnly};
use blockyard::{BlockReader, BlockStream, BlockWriter, Bytes, Engine};
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncSeekExt, AsyncWriteExt};

use crate::support::*;

/// Empty, packed, on both sides of a file of its own, and many windows.
const SIZES: [usize; 6] = [0, 1, 70_000, 4 * MIB - 1, 4 * MIB, 6 * MIB + 5];

async fn start(sandbox: &Sandbox) -> Engine {
    Engine::open(sandbox.scratch()).await.unwrap()
}

async fn reader(engine: &Engine, id: &str) -> BlockReader {
    engine.reader(id).await.unwrap().unwrap()
}

async fn chunks(stream: BlockStream) -> Vec<Bytes> {
    stream.try_collect().await.unwrap()
}

#[test]
fn they_can_be_shared_between_threads_and_polled_unpinned() {
    fn check<T: Send + Sync + Unpin + 'static>() {}
    check::<(BlockReader, BlockWriter, BlockStream)>();
}

#[tokio::test]
async fn tokio_copies_a_block_in_and_out() {
    let sandbox = Sandbox::new();
    let engine = start(&sandbox).await;
    for (level, size) in LEVELS.into_iter().flat_map(|level| SIZES.map(|size| (level, size))) {
        let data = payload(size, size);
        let mut writer = engine.writer("copied", level).unwrap();
        assert_eq!(tokio::io::copy(&mut &data[..], &mut writer).await.unwrap(), size as u64);
        writer.shutdown().await.unwrap();
        assert!(!engine.contains("copied").await.unwrap(), "only a commit stores it");
        writer.commit().await.unwrap();

        let (mut read, mut lent) = (Vec::new(), Vec::new());
        reader(&engine, "copied").await.read_to_end(&mut read).await.unwrap();
        tokio::io::copy_buf(&mut reader(&engine, "copied").await, &mut lent).await.unwrap();
        assert!(read == data && lent == data, "{level:?}, {size} bytes");
        engine.remove("copied").await.unwrap();
    }
}

#[tokio::test]
async fn seeks_agree_with_a_cursor_even_while_a_read_is_under_way() {
    let sandbox = Sandbox::new();
    let (engine, data) = (start(&sandbox).await, payload(1, 5 * MIB + 3));
    let (mut rng, size) = (fastrand::Rng::with_seed(1), data.len() as i64);
    for level in [MemoryOnly, DiskOnly] {
        engine.put("sought", data.clone(), level).await.unwrap();
        let (mut reader, mut cursor) = (reader(&engine, "sought").await, io::Cursor::new(&data));
        for _ in 0..100 {
            let to = match rng.u8(..3) {
                0 => SeekFrom::Start(rng.u64(..6) * MIB as u64 + rng.u64(..2)),
                1 => SeekFrom::Current(rng.i64(-size..size) >> rng.u8(..20)),
                _ => SeekFrom::End(rng.i64(-size - 10..10)),
            };
            assert_eq!(reader.seek(to).await.ok(), cursor.seek(to).await.ok(), "{to:?}");
            if rng.bool() {
                let _ = reader.fill_buf().now_or_never();
                continue;
            }
            let (length, mut read, mut expected) = (rng.u64(..300_000), Vec::new(), Vec::new());
            (&mut reader).take(length).read_to_end(&mut read).await.unwrap();
            (&mut cursor).take(length).read_to_end(&mut expected).await.unwrap();
            assert!(read == expected, "{length} bytes after {to:?}");
        }
    }
}

#[tokio::test]
async fn a_dropped_write_or_flush_loses_nothing() {
    let sandbox = Sandbox::new();
    let (engine, data) = (start(&sandbox).await, payload(2, 12 * MIB));
    let mut writer = engine.writer("impatient", DiskOnly).unwrap();
    let mut rest = &data[..];
    while !rest.is_empty() {
        let offered = &rest[..rest.len().min(700_001)];
        rest = &rest[writer.write(offered).now_or_never().map_or(0, Result::unwrap)..];
        writer.flush().now_or_never().transpose().unwrap();
        tokio::task::yield_now().await;
    }
    writer.commit().await.unwrap();
    assert_holds(&engine.blocking(), "impatient", &data);
}

#[tokio::test]
async fn a_commit_waits_for_a_chunk_that_the_last_write_left_on_its_way() {
    let sandbox = Sandbox::new();
    let (engine, data) = (start(&sandbox).await, payload(3, 4 * MIB));
    let mut writer = engine.writer("exact", DiskOnly).unwrap();
    assert_eq!(writer.write(&data).await.unwrap(), data.len());
    writer.commit().await.unwrap();
    assert_holds(&engine.blocking(), "exact", &data);
}

#[tokio::test]
async fn a_failed_write_fails_every_later_call() {
    let sandbox = Sandbox::new();
    let engine = start(&sandbox).await;
    let mut writer = engine.writer("too-large", MemoryOnly).unwrap();
    let copied = tokio::io::copy(&mut tokio::io::repeat(7).take(20 << 20), &mut writer).await;
    for outcome in [copied.map(drop), writer.write(b"x").await.map(drop), writer.flush().await] {
        assert_eq!(outcome.unwrap_err().kind(), io::ErrorKind::OutOfMemory);
    }
    assert_fails(writer.commit().await, blockyard::ErrorKind::OutOfMemory, &["too-large"]);
    assert!(!engine.contains("too-large").await.unwrap());
}

#[tokio::test]
async fn a_stream_gives_exactly_its_range() {
    let sandbox = Sandbox::new();
    let (engine, mut rng) = (start(&sandbox).await, fastrand::Rng::with_seed(4));
    for (level, size) in SIZES.into_iter().flat_map(|size| [(MemoryOnly, size), (DiskOnly, size)]) {
        let data = payload(size, size);
        engine.put("streamed", data.clone(), level).await.unwrap();
        let (a, b) = (rng.usize(..=size), rng.usize(..=size));
        for range in [0..size, size..size, a.min(b)..a.max(b), size.min(MIB - 1)..size.min(MIB + 1)]
        {
            let mut reader = reader(&engine, "streamed").await;
            reader.set_position(rng.u64(..=size as u64));
            let _ = reader.fill_buf().now_or_never();
            let stream = reader.into_stream(range.start as u64..range.end as u64).unwrap();
            assert_eq!(stream.remaining(), range.len() as u64);
            let chunks = chunks(stream).await;
            assert!(chunks.iter().all(|chunk| !chunk.is_empty()));
            assert!(chunks.concat() == data[range.clone()], "{range:?} of {size} at {level:?}");
        }
        let too_long = reader(&engine, "streamed").await.into_stream(..=size as u64);
        assert_fails(too_long, InvalidInput, &["past the end"]);
    }
}

#[tokio::test]
async fn a_stream_lends_the_blocks_own_memory() {
    let sandbox = Sandbox::new();
    let engine = start(&sandbox).await;
    engine.put("lent", payload(5, 3 * MIB), MemoryOnly).await.unwrap();
    let block = engine.get("lent").await.unwrap().unwrap();
    let pieces = Vec::from_iter(block.chunks().map(<[u8]>::as_ptr_range));
    for stream in
        [block.clone().into_stream(), reader(&engine, "lent").await.into_stream(..).unwrap()]
    {
        let chunks = chunks(stream).await;
        assert_eq!(Vec::from_iter(chunks.iter().map(|chunk| chunk.as_ptr_range())), pieces);
    }
}

#[tokio::test]
async fn a_stream_reads_only_its_range_and_ends_at_damage() {
    let sandbox = Sandbox::new();
    let (engine, data) = (start(&sandbox).await, payload(6, 6 * MIB));
    engine.put("damaged", data.clone(), DiskOnly).await.unwrap();
    engine.flush().await.unwrap();
    let path = tree(sandbox.path()).into_iter().max_by_key(|path| {
        path.metadata().map_or(0, |file| u64::from(file.len() == data.len() as u64))
    });
    let (file, offset) =
        (fs::File::options().write(true).open(path.unwrap()).unwrap(), 2 * MIB + 5);
    file.write_all_at(&[!data[offset]], offset as u64).unwrap();
    file.sync_all().unwrap();

    let beside = reader(&engine, "damaged").await.into_stream(5 * MIB as u64 / 2..).unwrap();
    assert!(chunks(beside).await.concat() == data[5 * MIB / 2..]);

    let whole = reader(&engine, "damaged").await.into_stream(..).unwrap();
    let mut items: Vec<_> = whole.collect().await;
    assert_fails(items.pop().unwrap(), Corrupt, &["\"damaged\""]);
    assert!(Vec::from_iter(items.into_iter().map(Result::unwrap)).concat() == data[..2 * MIB]);

    let mut reader = reader(&engine, "damaged").await;
    for _ in 0..2 {
        let error = reader.read_to_end(&mut Vec::new()).await.unwrap_err();
        assert_eq!((error.kind(), reader.position()), (io::ErrorKind::InvalidData, 2 << 20));
    }
}

#[test]
fn a_blocking_reader_gives_lines_across_windows() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().pack_below(0));
    let lines = Vec::from_iter((0..3000).map(|number| format!("{number:1000}")));
    engine.put("lines", lines.join("\n"), DiskOnly).unwrap();
    let read = engine.reader("lines").unwrap().unwrap().lines().map(Result::unwrap);
    assert!(read.eq(lines));
}
