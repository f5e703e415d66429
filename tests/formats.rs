//! Stores that earlier releases wrote must open whole. `tests/data/format-N` is never regenerated.

mod support;

use std::path::{Path, PathBuf};
use std::time::Duration;

use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk};
use blockyard::stream::{Exit, Receiver, ReceiverSupervisor, ReceiverTracker};
use blockyard::{BoxError, Compression, Config, Engine, ErrorKind, PutOptions, SyncMode};
use support::{Sandbox, assert_fails, copy_tree, snapshot};

const SIZES: [usize; 6] = [0, 1, 300, 4096, 70_000, 140_000];
const CODECS: [Compression; 2] = [Compression::Lz4, Compression::Zstd];
const LINES: [&str; 2] = ["first", "second"];
const OFFSET: &[u8] = b"offset 2";

fn config(root: &Path) -> Config {
    let config = Config::new().dirs(["a", "b"].map(|dir| root.join(dir))).shards(2).memory(8 << 20);
    config.segment_size(64 << 10).pack_below(100_000).persistent(SyncMode::Always)
}

/// Spelt out here, because a library's random numbers may change between its releases.
fn contents(size: usize) -> Vec<u8> {
    (0..size).map(|at| (at % 251 + at / 4093 + size) as u8).collect()
}

fn protected() -> PutOptions {
    PutOptions::new(DiskOnly).protected()
}

fn cache_config(root: &Path) -> Config {
    Config::new().dir(root.join("cache")).shards(1).segment_size(64 << 10)
}

fn compressed_config(root: &Path) -> Config {
    let config = Config::new().dir(root.join("compressed")).shards(1).segment_size(64 << 10);
    config.pack_below(100_000).persistent(SyncMode::OnFlush)
}

/// Pushes one block and stays, unless the store says that it has been pushed.
struct Source;

impl Receiver for Source {
    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        if let Some(offset) = supervisor.last_metadata() {
            assert_eq!(offset, OFFSET);
            return Ok(Exit::Finished);
        }
        supervisor.push_block(LINES, Some(OFFSET.into())).await?;
        std::future::pending().await
    }
}

#[tokio::test]
#[ignore = "writes a store of the current format to /tmp/blockyard-format, to check in as a new version"]
async fn write_a_store() -> blockyard::Result<()> {
    let root = Path::new("/tmp/blockyard-format");
    std::fs::create_dir(root).unwrap();
    let engine = Engine::open(config(&root.join("live"))).await?;
    for id in ["removed", "sized/300"] {
        engine.put(id, "an older value", DiskOnly).await?;
    }
    engine.stop().await?;

    let engine = Engine::open(config(&root.join("live"))).await?;
    engine.remove("removed").await?;
    for size in SIZES {
        let options = PutOptions::new(MemoryAndDisk).metadata(size.to_string());
        engine.put(format!("sized/{size}"), contents(size), options).await?;
    }
    assert!(engine.put_iterator("rdd_1_2", [(1u32, "é".to_owned())], DiskOnly).await?.is_stored());
    engine.broadcast(3).store(&vec![2u64, 3, 500]).await?;
    let mut output = engine.map_output_writer(4, 5, 3, DiskOnly)?;
    output.write(1, b"partition").await?;
    output.commit().await?;
    let streams = ReceiverTracker::builder().batch_interval(Duration::from_millis(10));
    let (_tracker, mut batches) = streams.receiver(Source).start(&engine).await?;
    let _unacknowledged = batches.recv().await?;
    // A copy of a running store has open segments too.
    copy_tree(&root.join("live"), &root.join("store"));
    engine.stop().await?;

    let engine = Engine::open(compressed_config(&root.join("store"))).await?;
    for (codec, size) in CODECS.into_iter().flat_map(|codec| SIZES.map(|size| (codec, size))) {
        let options = PutOptions::new(DiskOnly).compression(codec);
        engine.put(format!("{codec:?}/{size}"), contents(size), options).await?;
    }
    engine.stop().await?;

    let cache = Engine::open(cache_config(&root.join("store")).cache(1 << 20)).await?;
    cache.put("protected", "bytes", protected()).await?;
    cache.stop().await
}

fn copy_of(format: &str, sandbox: &Sandbox) -> PathBuf {
    let root = sandbox.join("store");
    copy_tree(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data").join(format), &root);
    root
}

async fn open_whole(config: Config, blocks: u64) -> blockyard::Result<Engine> {
    let engine = Engine::open(config.create_if_missing(false)).await?;
    let report = engine.verify(|_| ()).await?;
    assert_eq!((report.blocks, report.damaged.len(), report.findings), (blocks, 0, vec![]));
    assert!(!engine.contains("removed").await?);
    for size in SIZES {
        let block = engine.get(format!("sized/{size}")).await?.unwrap();
        assert!(block == contents(size)[..] && block.metadata() == size.to_string().as_bytes());
    }
    let values = engine.get_values::<(u32, String)>("rdd_1_2").await?.unwrap();
    assert_eq!(values.collect().await?, [(1, "é".to_owned())]);
    assert_eq!(*engine.broadcast::<Vec<u64>>(3).fetch().await?, [2, 3, 500]);
    let output = engine.map_output(4, 5).await?.unwrap();
    assert!(output.lengths().eq([0, 9, 0]) && output.read(0..3).await? == b"partition"[..]);

    Ok(engine)
}

async fn finish_its_batch(engine: Engine) -> blockyard::Result<()> {
    let (_tracker, mut batches) =
        ReceiverTracker::builder().receiver(Source).start(&engine).await?;
    let batch = batches.recv().await?.unwrap();
    assert!(batch.read(&batch.blocks()[0]).await?.iter().eq(LINES.map(str::as_bytes)));
    batch.ack().await?;
    assert!(batches.recv().await?.is_none());
    engine.stop().await
}

#[tokio::test]
async fn a_store_of_format_1_opens_whole_before_and_after_its_upgrade() -> blockyard::Result<()> {
    let sandbox = Sandbox::new();
    let root = copy_of("format-1", &sandbox);
    let format = || std::fs::read(root.join("a/blockyard-store/manifest.0")).unwrap()[16];
    let before = snapshot(&root);
    open_whole(config(&root).read_only(true), 10).await?.stop().await?;
    assert_eq!(snapshot(&root), before);

    let engine = open_whole(config(&root), 10).await?;
    engine.put("plain", "", DiskOnly).await?;
    assert_eq!(format(), 1);
    engine.put("protected", "", protected()).await?;
    assert_eq!(format(), 2);
    engine.stop().await?;
    finish_its_batch(open_whole(config(&root), 12).await?).await
}

/// Pushes the metadata that it is given as a record.
struct Echo;

impl Receiver for Echo {
    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        supervisor.push_block(supervisor.last_metadata(), None).await?;
        Ok(Exit::Finished)
    }
}

/// The first release wrote this store with two receivers, and was killed. Its first batch is
/// acknowledged, its second is not, and its last block is in no batch.
#[tokio::test]
async fn streams_from_before_they_had_names_go_on_under_their_numbers() -> blockyard::Result<()> {
    let sandbox = Sandbox::new();
    let config = Config::new().dir(copy_of("streams-1", &sandbox)).create_if_missing(false);
    let engine = Engine::open(config.persistent(SyncMode::Always)).await?;
    let builder = || ReceiverTracker::builder().batch_interval(Duration::from_secs(86_400));
    let fewer = builder().receiver(Echo).start(&engine).await;
    assert_fails(fewer, ErrorKind::InvalidConfig, &["2 receivers without names"]);

    let runs = [
        (builder().named_receiver("1", Echo), vec!["1: b1", "0: a2", "1: b2", "1: b at 2"]),
        (builder().receiver(Echo).receiver(Echo), vec!["0: a at 1", "1: b at 2"]),
    ];
    for (builder, expected) in runs {
        let ((_tracker, mut batches), mut seen) = (builder.start(&engine).await?, Vec::new());
        while let Some(batch) = batches.recv().await? {
            for block in batch.blocks() {
                for record in &batch.read(block).await? {
                    seen.push(format!("{}: {}", block.stream_name(), record.escape_ascii()));
                }
            }
            batch.ack().await?;
        }
        assert_eq!(seen, expected);
    }
    engine.stop().await
}

#[tokio::test]
async fn a_store_of_format_2_opens_whole() -> blockyard::Result<()> {
    let sandbox = Sandbox::new();
    let root = copy_of("format-2", &sandbox);
    let cache = Engine::open(cache_config(&root).persistent(SyncMode::Always)).await?;
    assert_eq!(cache.stats().await?.disk_quota, Some(1 << 20));
    for number in 0..40 {
        cache.put(number.to_string(), contents(100_000), DiskOnly).await?;
    }
    assert!(cache.get("protected").await?.unwrap() == b"bytes"[..]);

    let engine = Engine::open(compressed_config(&root)).await?;
    for (codec, size) in CODECS.into_iter().flat_map(|codec| SIZES.map(|size| (codec, size))) {
        assert!(engine.get(format!("{codec:?}/{size}")).await?.unwrap() == contents(size)[..]);
    }

    let engine = open_whole(config(&root), 10).await?;
    let misread =
        async { engine.get_values::<(i32, String)>("rdd_1_2").await?.unwrap().collect().await };
    assert_fails(misread.await, ErrorKind::WrongType, &[]);
    finish_its_batch(engine).await
}
