//! Files that have changed behind the engine's back.

use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use blockyard::ErrorKind::Corrupt;
use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk};
use blockyard::blocking::Engine;
use blockyard::{Bytes, Config, Error, PutOptions, SyncMode};

use crate::support::*;

/// The file and offset at which `bytes` are stored.
fn locate(dir: &Path, bytes: &[u8]) -> (PathBuf, u64) {
    let find = |path: PathBuf| {
        let offset = fs::read(&path).ok()?.windows(32).position(|window| *window == bytes[..32])?;
        Some((path, offset as u64))
    };
    tree(dir).into_iter().find_map(find).expect("the bytes are in no file")
}

fn writable(path: &Path) -> fs::File {
    fs::File::options().write(true).open(path).unwrap()
}

/// Flips a bit of the first of `bytes`, and returns their file.
fn flip(dir: &Path, bytes: &[u8]) -> PathBuf {
    let (path, offset) = locate(dir, bytes);
    let file = writable(&path);
    file.write_all_at(&[bytes[0] ^ 1], offset).unwrap();
    file.sync_all().unwrap();
    path
}

/// Every way to read byte `at` of the block "damaged" fails, and names it and its file.
#[track_caller]
fn assert_corrupt(engine: &Engine, at: usize, file: &Path) {
    let streamed = engine.reader("damaged").and_then(|reader| {
        reader
            .unwrap()
            .read_to_end(&mut Vec::new())
            .map_err(|error| error.downcast::<Error>().unwrap())
    });
    let mut report = engine.verify(|_| ()).unwrap();
    assert_eq!(report.damaged.len(), 1, "{report:?}");
    for outcome in [
        engine.get("damaged").map(drop),
        engine.get_range("damaged", at as u64..=at as u64).map(drop),
        streamed.map(drop),
        Err(report.damaged.remove(0)),
    ] {
        let error = assert_fails(outcome, Corrupt, &["\"damaged\""]);
        assert_eq!((error.block().unwrap().as_str(), error.path()), ("damaged", Some(file)));
    }
}

#[test]
fn a_flipped_bit_costs_only_its_block() {
    for (index, size) in [100, 4 * KIB, 300 * KIB, 5 * MIB].into_iter().enumerate() {
        let (sandbox, data, at) = (Sandbox::new(), payload(999, size), size - 40);
        let config = sandbox.persistent().shards(1).io(BACK_ENDS[index % 2]);
        let engine = open(config.clone());
        put_blocks(&engine, 0..10, 100, DiskOnly);
        engine.put("damaged", data.clone(), MemoryAndDisk).unwrap();
        put_blocks(&engine, 10..20, 100, DiskOnly);
        drop(engine);

        let file = flip(sandbox.path(), &data[at..]);
        let engine = open(config);
        assert_corrupt(&engine, at, &file);
        assert_blocks(&engine, 0..20, 100);
        if size > 128 * KIB {
            assert!(engine.get_range("damaged", ..1000).unwrap().unwrap() == data[..1000]);
        }
        engine.put("damaged", data.clone(), DiskOnly).unwrap();
        assert_holds(&engine, "damaged", &data);
    }
}

/// A small store with one record of each kind.
struct Specimen {
    dir: PathBuf,
    blocks: Vec<SpecimenBlock>,
}

struct SpecimenBlock {
    id: &'static str,
    data: Bytes,
    metadata: Bytes,
    /// The file, offset and length of each part of it. No other byte may cost this block.
    parts: [(PathBuf, u64, usize); 2],
}

impl Specimen {
    const PACK_BELOW: usize = 4200;

    fn config(dir: &Path) -> Config {
        let config = small().dir(dir).shards(1).sub_dirs(1).persistent(SyncMode::OnFlush);
        config.segment_size(64 << 10).pack_below(Self::PACK_BELOW as u64)
    }

    fn create(dir: PathBuf) -> Self {
        let sizes = [("tiny", 40), ("replaced", 100), ("page", 4096), ("filed", Self::PACK_BELOW)];
        let contents = |size| (payload(size, size), payload(size + 1, 40));
        let engine = open(Self::config(&dir));
        engine.put("replaced", "older", DiskOnly).unwrap();
        engine.put("removed", "gone", DiskOnly).unwrap();
        for (id, size) in sizes {
            let (data, metadata) = contents(size);
            engine.put(id, data, PutOptions::new(DiskOnly).metadata(metadata)).unwrap();
        }
        engine.remove("removed").unwrap();
        engine.stop().unwrap();
        // It only holds space, and nothing reads it.
        fs::remove_file(dir.join("blockyard-store/reserve")).unwrap();
        let describe = |(id, size)| {
            let (data, metadata) = contents(size);
            let part = |bytes: &[u8], more| {
                let (file, offset) = locate(&dir, bytes);
                (file, offset, bytes.len() + more)
            };
            let checksum_len = if size < Self::PACK_BELOW { 0 } else { 4 };
            let parts = [part(&data, 0), part(&metadata, checksum_len)];
            SpecimenBlock { id, data, metadata, parts }
        };
        Self { blocks: sizes.map(describe).into(), dir }
    }

    /// Opens a copy with one byte changed. Returns whether that cost a block.
    fn check_flip(&self, copy: &Path, file: &Path, at: u64) -> bool {
        let _watchdog = Watchdog::start();
        copy_tree(&self.dir, copy);
        let name = file.strip_prefix(&self.dir).unwrap();
        let byte = fs::read(file).unwrap()[at as usize] ^ fastrand::Rng::with_seed(at).u8(1..);
        writable(&copy.join(name)).write_all_at(&[byte], at).unwrap();

        let place = format!("byte {at} of {name:?}");
        let engine = Engine::open(Self::config(copy)).expect(&place);
        assert_eq!(engine.list("").unwrap(), ["filed", "page", "replaced", "tiny"], "{place}");
        let mut is_costly = false;
        for SpecimenBlock { id, data, metadata, parts } in &self.blocks {
            let is_hit = parts.iter().any(|(path, start, len)| {
                path == file && (*start..start + *len as u64).contains(&at)
            });
            let found = engine.get(id).map(|block| {
                block.is_some_and(|block| block == data[..] && block.metadata() == metadata)
            });
            let expected = if is_hit { Err(Corrupt) } else { Ok(true) };
            assert_eq!(found.map_err(|error| error.kind()), expected, "{id}, {place}");
            is_costly |= is_hit;
        }
        engine.stop().expect(&place);
        fs::remove_dir_all(copy).unwrap();
        is_costly
    }
}

/// `BLOCKYARD_FLIP_STEP=1` flips every byte.
#[test]
fn any_flipped_byte_costs_at_most_the_block_that_it_is_in() {
    // Each flip takes an open, whose syncs cost nothing on a tmpfs.
    let dir = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
    let specimen = &Specimen::create(dir.path().canonicalize().unwrap().join("intact"));
    let files = Vec::from_iter(tree(&specimen.dir).into_iter().filter(|path| path.is_file()));
    let bytes =
        files.iter().flat_map(|file| (0..file.metadata().unwrap().len()).map(move |at| (file, at)));
    // Headers and manifests are at the start of a page, and a plain sample would mostly miss them.
    let step = setting("BLOCKYARD_FLIP_STEP", 199) as u64;
    let is_chosen = |at: u64| at.is_multiple_of(if at % 4096 < 256 { step.min(11) } else { step });
    let flips = Vec::from_iter(bytes.filter(|&(_, at)| is_chosen(at)));

    let costly: usize = thread::scope(|scope| {
        let shares = flips.chunks(flips.len().div_ceil(4)).enumerate().map(|(worker, share)| {
            let copy = dir.path().join(worker.to_string());
            let is_costly =
                move |&&(file, at): &&(&PathBuf, u64)| specimen.check_flip(&copy, file, at);
            scope.spawn(move || share.iter().filter(is_costly).count())
        });
        Vec::from_iter(shares).into_iter().map(|worker| worker.join().unwrap()).sum()
    });
    println!("{} flips in {} files; {costly} cost their own block", flips.len(), files.len());
    assert!((1..flips.len()).contains(&costly));
}

#[test]
fn a_flipped_bit_in_a_spilled_block_is_caught() {
    for pack_below in [0, 4 << 20] {
        let (sandbox, data) = (Sandbox::new(), payload(999, 300 * KIB));
        let engine = open(sandbox.scratch().shards(1).memory(1 << 20).pack_below(pack_below));
        engine.put("damaged", data.clone(), MemoryAndDisk).unwrap();
        put_blocks(&engine, 0..1, 900 * KIB, MemoryAndDisk);
        put_blocks(&engine, 1..10, MIB, DiskOnly);
        engine.flush().unwrap();
        let file = flip(sandbox.path(), &data[150 * KIB..]);
        assert_corrupt(&engine, 150 * KIB, &file);
        assert_blocks(&engine, 1..10, MIB);
    }
}

#[test]
fn a_flipped_bit_in_metadata_is_caught() {
    for size in [10, 300 * KIB, 5 * MIB] {
        let (sandbox, metadata) = (Sandbox::new(), payload(999, 100));
        let options = PutOptions::new(DiskOnly).metadata(metadata.clone());
        open(sandbox.persistent()).put("damaged", payload(0, size), options).unwrap();
        flip(sandbox.path(), &metadata[50..]);
        let engine = open(sandbox.persistent());
        assert_fails(engine.metadata("damaged"), Corrupt, &["\"damaged\""]);
        assert_fails(engine.get("damaged"), Corrupt, &["\"damaged\""]);
    }
}

#[test]
fn a_block_whose_file_is_cut_or_gone_reads_as_lost_and_can_be_removed() {
    let harms: [fn(&Path); 2] =
        [|file| writable(file).set_len(MIB as u64).unwrap(), |file| fs::remove_file(file).unwrap()];
    for harm in harms {
        let sandbox = Sandbox::new();
        open(sandbox.persistent()).put("damaged", payload(0, 5 * MIB), DiskOnly).unwrap();
        let file = files_ending(sandbox.path(), "blk").remove(0);
        harm(&file);
        let engine = open(sandbox.persistent());
        assert_corrupt(&engine, 2 * MIB, &file);
        assert!(engine.remove("damaged").unwrap());
        engine.stop().unwrap();
    }
}

#[test]
fn damage_brings_back_no_older_value_and_keeps_its_file_until_it_is_removed() {
    let (sandbox, newer) = (Sandbox::new(), payload(999, 5000));
    let config = sandbox.persistent().shards(1).segment_size(64 << 10);
    let engine = open(config.clone());
    engine.put("damaged", "older", DiskOnly).unwrap();
    engine.put("damaged", newer.clone(), DiskOnly).unwrap();
    put_blocks(&engine, 0..100, 5000, DiskOnly);
    drop(engine);

    let file = flip(sandbox.path(), &newer[100..]);
    let engine = open(config.clone());
    assert_corrupt(&engine, 100, &file);
    // Nearly empty segments are compacted only once there are enough of them.
    let churn = |engine: &Engine, number| {
        engine.remove_prefix("block-").unwrap();
        engine.compact().unwrap();
        engine.put(format!("kept-{number}"), payload(number, 8000), DiskOnly).unwrap();
        put_blocks(engine, 0..10, 5000, DiskOnly);
    };
    (0..50).for_each(|number| churn(&engine, number));
    drop(engine);
    let engine = open(config);
    assert_corrupt(&engine, 100, &file);
    assert!(engine.remove("damaged").unwrap());
    (0..).take_while(|_| file.exists()).for_each(|number| churn(&engine, number));
}

/// A copy of a running store's files is what a crash would leave.
#[test]
fn a_torn_tail_costs_only_the_last_put() {
    const SIZE: usize = 10_000;
    let sandbox = Sandbox::new();
    let config = |dir: &Path| small().dir(dir).shards(1).persistent(SyncMode::Always);
    let (live, crashed) = (sandbox.join("live"), sandbox.join("crashed"));
    let engine = open(config(&live));
    put_blocks(&engine, 0..5, SIZE, DiskOnly);
    put_blocks(&engine, 5..6, SIZE, DiskOnly);
    let (segment, start) = locate(&live, &payload(5, SIZE));
    let segment = crashed.join(segment.strip_prefix(&live).unwrap());

    let tails = [Vec::new(), vec![0; 64 * KIB], payload(9, 64 * KIB).to_vec()];
    for (cut, tail) in (1..SIZE + 12 * KIB).step_by(1021).zip(tails.iter().cycle()) {
        copy_tree(&live, &crashed);
        writable(&segment).set_len(start + cut as u64).unwrap();
        writable(&segment).write_all_at(tail, start + cut as u64).unwrap();

        let recovered = open(config(&crashed));
        assert_blocks(&recovered, 0..5, SIZE);
        match recovered.get(block_id(5)).unwrap() {
            Some(block) => assert!(block == payload(5, SIZE)[..]),
            None => assert_ne!(recovered.stats().unwrap().findings, [], "cut at {cut}"),
        }
        put_blocks(&recovered, 5..7, SIZE, DiskOnly);
        drop(recovered);
        assert_blocks(&open(config(&crashed)), 0..7, SIZE);
        fs::remove_dir_all(&crashed).unwrap();
    }
}

fn assert_reported(harm_segment: impl Fn(&Path)) {
    let sandbox = Sandbox::new();
    let config = sandbox.persistent().shards(1).segment_size(256 << 10);
    put_blocks(&open(config.clone()), 0..100, 10 * KIB, DiskOnly);
    harm_segment(&files_ending(sandbox.path(), "seg")[1]);
    assert_fails(Engine::open(config.clone()), Corrupt, &["repair"]);
    let report = open(config.allow_lost_records(true)).verify(|_| ()).unwrap();
    assert!(report.blocks >= 75, "other segments' blocks were lost too: {report:?}");
    assert!(!report.damaged.is_empty() || !report.findings.is_empty(), "{report:?}");
}

#[test]
fn a_segment_that_is_cut_short_is_reported() {
    for len in [100 << 10, 4 << 10] {
        assert_reported(|segment| writable(segment).set_len(len).unwrap());
    }
}

#[test]
fn a_segment_that_is_emptied_or_gone_is_not_lost_in_silence() {
    assert_reported(|segment| writable(segment).set_len(0).unwrap());
    assert_reported(|segment| fs::remove_file(segment).unwrap());
}
