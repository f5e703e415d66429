//! Map outputs.

use blockyard::storage::MapOutput;
use blockyard::{Engine, ErrorKind, StorageLevel};

use crate::open;
use crate::support::{LEVELS, MIB, Sandbox, assert_fails, payload};

async fn attempt(engine: &Engine, map: u64, level: StorageLevel, sizes: &[usize]) -> MapOutput {
    let mut writer = engine.map_output_writer(1, map, sizes.len() as u32, level).unwrap();
    for (partition, &size) in sizes.iter().enumerate().filter(|(_, size)| **size > 0) {
        for part in payload(partition, size).chunks(100_000) {
            writer.write(partition as u32, part).await.unwrap();
        }
    }
    writer.commit().await.unwrap()
}

async fn assert_every_run(output: &MapOutput, sizes: &[usize]) {
    assert!(output.lengths().eq(sizes.iter().map(|&size| size as u64)));
    for start in 0..=sizes.len() {
        for end in start..=sizes.len() {
            let expected =
                (start..end).map(|at| payload(at, sizes[at])).collect::<Vec<_>>().concat();
            assert!(output.read(start as u32..end as u32).await.unwrap() == expected[..]);
            let (run, third) = (output.byte_range(start as u32..end as u32), expected.len() / 3);
            let middle = run.map(|run| run.start + third as u64..run.end - third as u64).unwrap();
            for bytes in
                [output.blocking_read_bytes(middle.clone()), output.read_bytes(middle).await]
            {
                assert!(bytes.unwrap() == expected[third..expected.len() - third]);
            }
        }
    }
}

#[tokio::test]
async fn every_run_of_partitions_reads_back() {
    let sandbox = Sandbox::new();
    let shapes: [&[usize]; 4] = [&[], &[0, 0], &[0, 7, 0, 70_000, 0], &[1, 5 * MIB, 0, 9]];
    for config in [sandbox.scratch(), sandbox.persistent()] {
        let engine = open(config).await;
        for level in LEVELS {
            for (map, sizes) in (0..).zip(shapes) {
                attempt(&engine, map, level, sizes).await;
                assert_every_run(&engine.map_output(1, map).await.unwrap().unwrap(), sizes).await;
            }
            assert_eq!(engine.remove_shuffle(1).await.unwrap(), 4);
        }
    }
}

#[tokio::test]
async fn an_output_that_would_crowd_memory_goes_straight_to_disk_if_its_level_allows() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch().memory(32 << 20)).await;
    let cases = [
        (StorageLevel::MemoryAndDisk, 6, true),
        (StorageLevel::MemoryAndDisk, 10, false),
        (StorageLevel::MemoryOnly, 10, true),
    ];
    for (level, partitions, is_in_memory) in cases {
        let output = attempt(&engine, 0, level, &vec![MIB; partitions]).await;
        let shards = engine.stats().await.unwrap().shards;
        assert_eq!(shards.iter().any(|shard| shard.memory_bytes > 0), is_in_memory);
        assert!(output.read(5..6).await.unwrap() == payload(5, MIB)[..]);
        engine.remove_shuffle(1).await.unwrap();
    }
}

#[tokio::test]
async fn the_first_attempt_wins_whole_and_its_offsets_never_read_another() {
    let sandbox = Sandbox::new();
    let (engine, level) = (open(sandbox.scratch()).await, StorageLevel::DiskOnly);
    let shapes = [[10, 20], [20, 10]];
    let (first, second) = tokio::join!(
        attempt(&engine, 0, level, &shapes[0]),
        attempt(&engine, 0, level, &shapes[1])
    );
    let winner = usize::from(first.lengths().next() == Some(20));
    assert_every_run(&first, &shapes[winner]).await;
    assert_every_run(&second, &shapes[winner]).await;

    for successor in [&shapes[1 - winner][..], &[]] {
        engine.remove_shuffle(1).await.unwrap();
        attempt(&engine, 0, level, successor).await;
        assert_fails(first.read(0..1).await, ErrorKind::Missing, &["shuffle_1_0_0.data"]);
        assert_fails(first.read_bytes(0..1).await, ErrorKind::Missing, &["shuffle_1_0_0.data"]);
        assert_fails(first.blocking_read_bytes(0..1), ErrorKind::Missing, &["shuffle_1_0_0.data"]);
    }
}

#[tokio::test]
async fn a_file_of_partitions_is_moved_in_unless_it_is_wrong_or_late() {
    let (sandbox, outside) = (Sandbox::new(), tempfile::tempdir().unwrap());
    let (file, sizes) = (outside.path().join("spill"), [0, 7, 70_000, 0]);
    let lengths = sizes.map(|size| size as u64);
    for config in [sandbox.scratch(), sandbox.persistent()] {
        let engine = open(config).await;
        std::fs::write(&file, [payload(1, 7), payload(2, 70_000)].concat()).unwrap();
        for wrong in [&[70_006][..], &[u64::MAX, 70_008]] {
            let refusal = engine.commit_map_output_file(1, 0, &file, wrong).await;
            assert_fails(refusal, ErrorKind::InvalidInput, &["spill", "it has 70007 bytes"]);
        }
        let first = engine.commit_map_output_file(1, 0, &file, &lengths).await.unwrap();
        assert_every_run(&first, &sizes).await;

        std::fs::write(&file, "late").unwrap();
        let winner = engine.commit_map_output_file(1, 0, &file, &[4]).await.unwrap();
        assert_every_run(&winner, &sizes).await;
    }
}

#[tokio::test]
async fn misuse_is_named() {
    let sandbox = Sandbox::new();
    let (engine, level, invalid) =
        (open(sandbox.scratch()).await, StorageLevel::DiskOnly, ErrorKind::InvalidInput);
    assert_fails(engine.map_output_writer(u32::MAX, 0, 1, level), invalid, &["Spark's range"]);
    assert_fails(engine.map_output_writer(1, 0, u32::MAX, level), invalid, &["the limit"]);
    let mut writer = engine.map_output_writer(1, 0, 3, level).unwrap();
    writer.write(1, b"x").await.unwrap();
    for partition in [0, 3] {
        assert_fails(writer.write(partition, b"x").await, invalid, &["still open, 1..3"]);
    }
    assert!(engine.map_output(1, 0).await.unwrap().is_none());
    let output = writer.commit().await.unwrap();
    assert_fails(output.read(2..4).await, invalid, &["3 partitions"]);
    assert_fails(output.read_bytes(0..2).await, invalid, &["0..2 is not within the 1 bytes"]);
    engine.put("shuffle_1_1_0.data", "raw", level).await.unwrap();
    assert_fails(engine.map_output(1, 1).await, ErrorKind::WrongType, &["not a map output"]);
}
