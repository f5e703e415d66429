//! Applies each step to an engine and to a map, and compares what they say.

use std::collections::{BTreeMap, VecDeque};
use std::fs;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use blockyard::StorageLevel::{DiskOnly, MemoryOnly};
use blockyard::blocking::{BlockReader, Engine};
use blockyard::{Block, BlockId, BlockKind, Bytes, Config, ErrorKind, IoMode, PutOptions};
use blockyard::{Result, StorageLevel};

use super::script::{DirChange, Ending, Id, Offset, Setup, Shape, Step};
use crate::support::{KIB, Sandbox, files_ending, open, payload, total, tree};

const OPEN_READERS: usize = 3;

/// What an entry and the page that it is rounded up to may add to a block's size in memory.
const OVERHEAD: usize = 32 * KIB;

/// How often the cases reached the paths that small blocks in ample memory never take.
#[derive(Clone, Copy, Debug, Default)]
pub struct Coverage {
    pub evictions: u64,
    pub spills: u64,
    pub promotions: u64,
    pub compactions: u64,
    pub own_files: u64,
}

#[derive(Clone)]
struct Value {
    bytes: Bytes,
    metadata: Bytes,
    level: StorageLevel,
}

pub struct Oracle {
    readers: VecDeque<(BlockReader, Value)>,
    engine: Option<Engine>,
    map: BTreeMap<Id, Value>,
    /// Memory that a memory-only put may find taken by writers that were given up.
    abandoned: usize,
    setup: Setup,
    io: IoMode,
    dirs: Vec<PathBuf>,
    /// Makes each value and each directory's name unique.
    serial: usize,
    coverage: Coverage,
    sandbox: Sandbox,
}

impl Value {
    fn options(&self) -> PutOptions {
        PutOptions::new(self.level).metadata(self.metadata.clone())
    }

    fn fold(&self, offset: Offset) -> usize {
        offset.0 % (self.bytes.len() + 1)
    }

    fn check(&self, id: Id, block: &Block, range: Range<usize>) {
        assert!(
            *block == self.bytes[range.clone()],
            "{id:?} at {range:?} gave other bytes: {block:?}"
        );
        assert!(block.metadata() == self.metadata, "{id:?} gave other metadata");
    }
}

impl Oracle {
    pub fn open(setup: Setup, io: IoMode, coverage: Coverage) -> Self {
        let sandbox = Sandbox::new();
        let mut oracle = Self {
            readers: VecDeque::new(),
            engine: None,
            map: BTreeMap::new(),
            abandoned: 0,
            dirs: (0..setup.dirs).map(|dir| sandbox.join(dir.to_string())).collect(),
            serial: setup.dirs,
            setup,
            io,
            coverage,
            sandbox,
        };
        oracle.start();
        oracle
    }

    /// Checks every block, before and after a last reopen.
    pub fn finish(mut self) -> Coverage {
        self.check_everything();
        self.close(true);
        self.start();
        self.check_everything();
        self.coverage
    }

    pub fn apply(&mut self, step: Step) {
        match step {
            Step::Put(id, shape) => {
                let value = self.value(shape);
                let outcome = self.engine().put(id, value.bytes.clone(), value.options());
                self.record_put(id, value, outcome, 0);
            }
            Step::PutIfAbsent(id, shape) => {
                let value = self.value(shape);
                let outcome = self.engine().put_if_absent(id, value.bytes.clone(), value.options());
                self.record_put_if_absent(id, value, outcome);
            }
            Step::TryPut(id, shape) => self.try_put(id, shape),
            Step::PutMany(blocks, shape) => self.put_many(&blocks, shape),
            Step::Write { id, shape, piece, ending } => self.write(id, shape, piece, ending),
            Step::Get(id) => self.get(id),
            Step::GetRange(id, a, b) => self.get_range(id, a, b),
            Step::GetMany(ids) => {
                let blocks = self.engine().get_many(&ids);
                assert_eq!(blocks.len(), ids.len());
                ids.into_iter().zip(blocks).for_each(|(id, block)| self.check_whole(id, block));
            }
            Step::Describe(id) => self.describe(id),
            Step::Remove(id) => {
                let existed = self.engine().remove(id).unwrap();
                self.observe(id, existed);
                self.map.remove(id);
            }
            Step::List(prefix) => self.list(prefix),
            Step::OpenReader(id) => self.open_reader(id),
            Step::SeekAndRead(offset, len) => self.seek_and_read(offset, len),
            Step::Flush => self.engine().flush().unwrap(),
            Step::Compact => self.engine().compact().unwrap(),
            Step::Verify => self.verify(),
            Step::Reopen { tuning, dirs, stop_first } => {
                self.close(stop_first);
                self.setup.tuning = tuning.unwrap_or(self.setup.tuning.clone());
                self.change_dirs(dirs);
                self.start();
                self.list("");
            }
        }
    }

    fn engine(&self) -> &Engine {
        self.engine.as_ref().unwrap()
    }

    fn next_serial(&mut self) -> usize {
        self.serial += 1;
        self.serial
    }

    fn value(&mut self, shape: Shape) -> Value {
        let bytes = payload(self.next_serial(), shape.size);
        Value { bytes, metadata: payload(self.next_serial(), shape.metadata), level: shape.level }
    }

    /// The value of a block that the engine says exists. Only an eviction excuses a difference,
    /// and the map then forgets the block too, so that it may never come back.
    fn observe(&mut self, id: Id, exists: bool) -> Option<Value> {
        if exists {
            return Some(self.map.get(id).unwrap_or_else(|| panic!("{id:?} came back")).clone());
        }
        if let Some(value) = self.map.remove(id) {
            assert_eq!(value.level, MemoryOnly, "{id:?} was lost");
            assert_ne!(total(self.engine(), |shard| shard.memory_evictions), 0, "{id:?} was lost");
        }
        None
    }

    /// `alongside` is the memory that other puts under way may have taken.
    fn record_put(&mut self, id: Id, value: Value, outcome: Result<()>, alongside: usize) {
        let Err(error) = outcome else {
            self.map.insert(id, value);
            return;
        };
        assert_eq!((error.kind(), value.level), (ErrorKind::OutOfMemory, MemoryOnly), "{error}");
        let same_rdd =
            self.map.iter().filter(|(other, _)| rdd(id).is_some() && rdd(other) == rdd(id));
        let kept = same_rdd.map(|(_, it)| it).chain(self.readers.iter().map(|(_, it)| it));
        let needed: usize = kept.chain([&value]).map(|it| it.bytes.len() + OVERHEAD).sum();
        let had_room = needed + alongside + self.abandoned <= self.setup.tuning.memory;
        assert!(!had_room, "{needed} bytes fit, but: {error}");
    }

    fn record_put_if_absent(&mut self, id: Id, value: Value, outcome: Result<bool>) {
        match outcome {
            Ok(false) => drop(self.observe(id, true)),
            Ok(true) => {
                self.observe(id, false);
                self.record_put(id, value, Ok(()), 0);
            }
            Err(error) => self.record_put(id, value, Err(error), 0),
        }
    }

    fn try_put(&mut self, id: Id, shape: Shape) {
        let value = self.value(shape);
        let pending = self.engine().try_put(id, value.bytes.clone(), value.options()).unwrap();
        let read_meanwhile = self.engine().get(id);
        self.record_put(id, value, pending.wait(), 0);
        self.check_whole(id, read_meanwhile);
    }

    fn put_many(&mut self, blocks: &[(Id, usize)], shape: Shape) {
        let shared = self.value(shape);
        let mut with_bytes = |&(id, size)| (id, payload(self.next_serial(), size));
        let blocks: Vec<_> = blocks.iter().map(&mut with_bytes).collect();
        let outcomes = self.engine().put_many(blocks.clone(), shared.options());
        assert_eq!(outcomes.len(), blocks.len());
        let batch = blocks.iter().map(|(_, bytes)| bytes.len() + OVERHEAD).sum();
        for ((id, bytes), outcome) in blocks.into_iter().zip(outcomes) {
            self.record_put(id, Value { bytes, ..shared.clone() }, outcome, batch);
        }
    }

    fn write(&mut self, id: Id, shape: Shape, piece: usize, ending: Ending) {
        let value = self.value(shape);
        let mut writer = self.engine().writer(id, value.options()).unwrap();
        if let Err(error) = value.bytes.chunks(piece).try_for_each(|piece| writer.write_all(piece))
        {
            self.record_put(id, value, Err(io::Error::downcast(error).unwrap()), 0);
            self.abandoned += shape.size;
            return;
        }
        assert_eq!(writer.size(), shape.size as u64);
        self.get(id);
        match ending {
            Ending::Commit => self.record_put(id, value, writer.commit(), 0),
            Ending::CommitIfAbsent => {
                self.record_put_if_absent(id, value, writer.commit_if_absent())
            }
            Ending::Drop => self.abandoned += shape.size,
        }
    }

    fn get(&mut self, id: Id) {
        self.check_whole(id, self.engine().get(id));
    }

    fn check_whole(&mut self, id: Id, block: Result<Option<Block>>) {
        match block.unwrap() {
            Some(block) => {
                let value = self.observe(id, true).unwrap();
                value.check(id, &block, 0..value.bytes.len());
            }
            None => drop(self.observe(id, false)),
        }
    }

    fn get_range(&mut self, id: Id, a: Offset, b: Offset) {
        let (a, b) = self.map.get(id).map_or((a.0, b.0), |value| (value.fold(a), value.fold(b)));
        let range = a.min(b)..a.max(b);
        let block = self.engine().get_range(id, range.start as u64..range.end as u64).unwrap();
        if let Some((value, block)) = self.observe(id, block.is_some()).zip(block) {
            value.check(id, &block, range);
        }
    }

    fn describe(&mut self, id: Id) {
        let status = self.engine().status(id).unwrap();
        if let Some((value, status)) = self.observe(id, status.is_some()).zip(status) {
            assert_eq!((status.size, status.level), (value.bytes.len() as u64, value.level));
            let is_in_place = match value.level {
                MemoryOnly => status.in_memory && !status.on_disk,
                DiskOnly => status.on_disk && !status.in_memory,
                _ => status.on_disk || (status.in_memory && self.setup.sync.is_none()),
            };
            assert!(is_in_place, "{id:?} is {status:?}");
        }
        let size = self.engine().size(id).unwrap();
        assert_eq!(size, self.observe(id, size.is_some()).map(|value| value.bytes.len() as u64));
        let metadata = self.engine().metadata(id).unwrap();
        assert_eq!(metadata, self.observe(id, metadata.is_some()).map(|value| value.metadata));
        let exists = self.engine().contains(id).unwrap();
        self.observe(id, exists);
    }

    fn list(&mut self, prefix: &str) {
        let listed = self.engine().list(prefix).unwrap();
        let matching = |map: &BTreeMap<Id, Value>| -> Vec<Id> {
            map.keys().copied().filter(|id| id.starts_with(prefix)).collect()
        };
        for id in matching(&self.map) {
            self.observe(id, listed.iter().any(|other| *other == id));
        }
        assert_eq!(listed, matching(&self.map));
    }

    fn open_reader(&mut self, id: Id) {
        let reader = self.engine().reader(id).unwrap();
        if let Some((value, reader)) = self.observe(id, reader.is_some()).zip(reader) {
            assert_eq!(reader.size(), value.bytes.len() as u64);
            self.readers.truncate(OPEN_READERS - 1);
            self.readers.push_front((reader, value));
        }
    }

    fn seek_and_read(&mut self, offset: Offset, len: usize) {
        for (reader, value) in &mut self.readers {
            let (start, size) = (value.fold(offset), value.bytes.len());
            let to = match len % 3 {
                0 => SeekFrom::Start(start as u64),
                1 => SeekFrom::End(start as i64 - size as i64),
                _ => SeekFrom::Current(start as i64 - reader.stream_position().unwrap() as i64),
            };
            assert_eq!(reader.seek(to).unwrap(), start as u64);
            let mut bytes = Vec::new();
            reader.take(len as u64).read_to_end(&mut bytes).unwrap();
            assert!(
                bytes == value.bytes[start..size.min(start + len)],
                "a reader left its version"
            );
            assert!(reader.metadata() == value.metadata, "a reader gave other metadata");
        }
    }

    fn verify(&mut self) {
        let report = self.engine().verify(|_| ()).unwrap();
        assert!(report.damaged.is_empty() && report.findings.is_empty(), "{report:?}");
        if self.setup.sync.is_some() {
            let on_disk = || self.map.values().filter(|value| value.level.uses_disk());
            let bytes: usize = on_disk().map(|value| value.bytes.len()).sum();
            assert_eq!((report.blocks, report.bytes), (on_disk().count() as u64, bytes as u64));
        }
    }

    fn check_everything(&mut self) {
        self.list("");
        self.map.clone().into_keys().for_each(|id| self.get(id));
        self.seek_and_read(Offset(0), u32::MAX as usize);
        self.verify();
    }

    fn start(&mut self) {
        let Setup { sync, tuning, .. } = &self.setup;
        let config = Config::new()
            .scratch()
            .dirs(&self.dirs)
            .io(self.io)
            .shards(tuning.shards)
            .sub_dirs(tuning.sub_dirs)
            .memory(tuning.memory as u64)
            .pack_below(tuning.pack_below as u64)
            .segment_size(tuning.segment_size as u64)
            .direct_io(tuning.direct_io);
        self.engine = Some(open(sync.iter().copied().fold(config, Config::persistent)));
        let stats = self.engine().stats().unwrap();
        assert_eq!((stats.blocks(), stats.findings), (self.map.len() as u64, Vec::new()));
    }

    fn close(&mut self, stop_first: bool) {
        let engine = self.engine.take().unwrap();
        let stats = engine.stats().unwrap();
        assert!(stats.memory_used <= stats.memory_budget, "{stats:?}");
        for shard in stats.shards {
            self.coverage.evictions += shard.memory_evictions;
            self.coverage.spills += shard.spills;
            self.coverage.promotions += shard.promotions;
            self.coverage.compactions += shard.compactions;
        }
        self.coverage.own_files += files_ending(self.sandbox.path(), "blk").len() as u64;
        if stop_first {
            engine.stop().unwrap();
        }
        self.readers.clear();
        drop(engine);
        self.abandoned = 0;
        let persistent = self.setup.sync.is_some();
        self.map.retain(|_, value| persistent && value.level.uses_disk());
        assert!(persistent || self.dirs.iter().all(|dir| tree(dir).is_empty()), "files were left");
    }

    fn change_dirs(&mut self, change: DirChange) {
        let name = self.next_serial().to_string();
        let fresh = self.sandbox.join(name);
        match change {
            DirChange::Keep => {}
            DirChange::Reorder => self.dirs.rotate_left(1),
            DirChange::Move => {
                fs::rename(&self.dirs[0], &fresh).unwrap();
                self.dirs[0] = fresh;
            }
            DirChange::Add => self.dirs.insert(self.dirs.len() / 2, fresh),
        }
    }
}

fn rdd(id: &str) -> Option<u32> {
    match BlockId::new(id).unwrap().kind() {
        BlockKind::Rdd { rdd, .. } => Some(rdd),
        _ => None,
    }
}
