//! Jobs' files as blocks in engines: a read is a get, and a write is a put.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use arrayvec::ArrayString;
use blockyard::{Block, Bytes, Engine, StorageLevel};
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt, stream};

use super::contents::Contents;
use super::offsets::Map;
use super::pattern::Operation;
use crate::bench::job::{Callers, Extent, Instance, Level, Stage};

/// Without `verify`, this much of each read is compared: enough to tell one block from another.
const SPOT_CHECK_BYTES: usize = 16;

/// The untimed operations in flight.
const UNTIMED_DEPTH: usize = 256;

type Id = ArrayString<40>;

pub struct Blocks {
    /// One for each of the stages' places.
    pub engines: Vec<Engine>,
    files: Vec<BlockFile>,
}

struct BlockFile {
    name: PathBuf,
    engine: Engine,
    contents: Contents,
    block_size: u64,
    padding: u64,
    blocks: u64,
    level: StorageLevel,
    /// For shard-local callers: the shard that owns every block, and for each the suffix of its id
    /// that makes it so.
    home: Option<usize>,
    suffixes: Vec<u16>,
}

impl Blocks {
    /// The `stages` have the same files.
    pub fn new(engines: Vec<Engine>, stages: &[Stage]) -> Result<Self> {
        let mut files = Vec::new();
        for file in &stages[0].files {
            files.push(BlockFile {
                name: file.path.clone(),
                engine: engines[file.place].clone(),
                contents: Contents::new(&file.buffers, file.block_size)?,
                block_size: file.block_size,
                padding: file.padding,
                blocks: file.blocks,
                level: match file.level {
                    Level::MemoryOnly => StorageLevel::MemoryOnly,
                    Level::MemoryAndDisk => StorageLevel::MemoryAndDisk,
                    Level::DiskOnly => StorageLevel::DiskOnly,
                },
                home: None,
                suffixes: Vec::new(),
            });
        }
        let mut shards = (0..engines[0].shards()).cycle();
        let is_local = |it: &&Instance| it.job.uses_blocks() && it.job.callers() == Callers::Shards;
        for Instance { extents, .. } in stages.iter().flat_map(|it| &it.instances).filter(is_local)
        {
            let home = extents.iter().find_map(|extent| files[extent.file].home);
            let home = home.or_else(|| shards.next());
            for &Extent { file: index, .. } in extents {
                let file = &mut files[index];
                if file.home.is_none() {
                    let suffix = |block| {
                        let is_home = |&it: &u16| {
                            Some(file.engine.shard_of(id(index, block, Some(it)))) == home
                        };
                        (0..=u16::MAX).find(is_home).context("no id belongs to the job's shard")
                    };
                    file.suffixes = (0..file.blocks).map(suffix).collect::<Result<_>>()?;
                    file.home = home;
                }
            }
        }
        Ok(Self { engines, files })
    }

    /// The engine of an instance's first place.
    pub fn engine_of(&self, instance: &Instance) -> &Engine {
        &self.engines[instance.places.first().copied().unwrap_or_default()]
    }

    /// The shard that a shard-local instance runs on.
    pub fn home_of(&self, instance: &Instance) -> usize {
        let home = instance.extents.iter().find_map(|extent| self.files[extent.file].home);
        home.unwrap_or(instance.copy % self.engines[0].shards())
    }

    pub async fn flush(&self, instance: &Instance) -> Result<()> {
        let flushes = Vec::from_iter(instance.places.iter().map(|&it| self.engines[it].flush()));
        Ok(try_join_all(flushes).await.map(drop)?)
    }

    /// Returns when the engine answered, which is before the answer is checked.
    pub async fn read(&self, read: Operation, checks_all: bool) -> Result<Instant> {
        let BlockFile { block_size: size, padding, .. } = self.files[read.file];
        let read = Operation { offset: padding + read.offset, ..read };
        let (first, start) = (read.offset / size, read.offset % size);
        if start + read.len <= size {
            let range = start..start + read.len;
            let found = self.get(read.file, first, range.clone()).await?;
            let ended = Instant::now();
            self.check((read.file, first), range, found, checks_all)?;
            return Ok(ended);
        }
        // Boxed, to keep the future of the usual read small.
        Box::pin(self.read_several(read, checks_all)).await
    }

    pub async fn write(&self, write: Operation) -> Result<()> {
        let BlockFile { ref engine, block_size, padding, level, .. } = self.files[write.file];
        let write = Operation { offset: padding + write.offset, ..write };
        if write.len == block_size {
            let (id, data) = self.named_contents(write.file, write.offset / block_size);
            return Ok(engine.put(id, data, level).await?);
        }
        let blocks = self.covering(write.file, write.offset, write.len);
        let blocks = Vec::from_iter(blocks.map(|block| self.named_contents(write.file, block)));
        Ok(Box::pin(engine.put_many(blocks, level)).await.into_iter().collect::<Result<_, _>>()?)
    }

    /// Writes the blocks of these extents that do not exist yet.
    pub async fn lay_out(&self, extents: &[Extent]) -> Result<()> {
        if extents.is_empty() {
            return Ok(());
        }
        let new_map = |it: &Extent| (it.file, Map::new(self.files[it.file].blocks));
        let files = BTreeMap::from_iter(extents.iter().map(|it| (it.file, it)));
        let mut present = HashMap::<_, _>::from_iter(files.into_values().map(new_map));
        for id in
            try_join_all(self.engines.iter().map(|it| it.list(""))).await?.into_iter().flatten()
        {
            let mut numbers = id.as_str().split('/').map_while(|number| number.parse().ok());
            if let Some((file, block)) = numbers.next().zip(numbers.next())
                && let Some(map) = present.get_mut(&(file as usize))
            {
                map.take(block, 1);
            }
        }
        let is_missing = |&(file, block): &(usize, u64)| {
            present.get_mut(&file).is_some_and(|map| map.take(block, 1) == 1)
        };
        let put = |(file, block)| {
            let (id, data) = self.named_contents(file, block);
            self.files[file].engine.put(id, data, self.files[file].level)
        };
        let puts = stream::iter(self.all_of(extents).filter(is_missing)).map(put);
        puts.buffer_unordered(UNTIMED_DEPTH).try_collect::<()>().await?;
        Ok(try_join_all(self.engines.iter().map(Engine::flush)).await.map(drop)?)
    }

    /// Brings blocks into memory, if their level lets them.
    pub async fn pre_read(&self, extents: &[Extent]) -> Result<()> {
        let get = |(file, block): (usize, u64)| self.files[file].engine.get(self.id(file, block));
        let gets = stream::iter(self.all_of(extents)).map(get).buffer_unordered(UNTIMED_DEPTH);
        Ok(gets.map_ok(drop).try_collect().await?)
    }

    /// Drops blocks from memory. The store must be persistent, so that they are also on disk.
    pub async fn invalidate(&self, extents: &[Extent]) -> Result<()> {
        let mut removals = stream::FuturesUnordered::new();
        for (file, block) in self.all_of(extents) {
            if self.files[file].level == StorageLevel::MemoryAndDisk {
                let (memory, id) = (self.files[file].engine.memory_store(), self.id(file, block));
                removals.push(async move { memory.remove(id).await });
            }
            if removals.len() == UNTIMED_DEPTH {
                removals.try_next().await?;
            }
        }
        while removals.try_next().await?.is_some() {}
        Ok(())
    }

    async fn read_several(&self, read: Operation, checks_all: bool) -> Result<Instant> {
        let Operation { file, offset, len, .. } = read;
        let (size, blocks) = (self.files[file].block_size, self.covering(file, offset, len));
        let range =
            |block| offset.saturating_sub(block * size)..size.min(offset + len - block * size);
        let found = if offset.is_multiple_of(size) && len.is_multiple_of(size) {
            let ids = Vec::from_iter(blocks.clone().map(|block| self.id(file, block)));
            self.files[file]
                .engine
                .get_many(ids)
                .await
                .into_iter()
                .collect::<Result<Vec<_>, _>>()?
        } else {
            let gets = Vec::from_iter(blocks.clone().map(|it| self.get(file, it, range(it))));
            try_join_all(gets).await?
        };
        let ended = Instant::now();
        for (block, found) in blocks.zip(found) {
            self.check((file, block), range(block), found, checks_all)?;
        }
        Ok(ended)
    }

    async fn get(
        &self,
        file: usize,
        block: u64,
        range: Range<u64>,
    ) -> blockyard::Result<Option<Block>> {
        let (engine, id) = (&self.files[file].engine, self.id(file, block));
        if range.end - range.start == self.files[file].block_size {
            engine.get(id).await
        } else {
            engine.get_range(id, range).await
        }
    }

    fn check(
        &self,
        (file, block): (usize, u64),
        range: Range<u64>,
        found: Option<Block>,
        checks_all: bool,
    ) -> Result<()> {
        let BlockFile { ref name, contents, block_size, padding, level, .. } = self.files[file];
        let place = || {
            format!(
                "the block at offset {} of {name:?}",
                (block * block_size).saturating_sub(padding)
            )
        };
        let found = match found {
            Some(found) => found,
            None if level.uses_disk() => bail!("{} was written, but is missing", place()),
            None => bail!("{} is memory-only, and was evicted; raise --memory", place()),
        };
        let whole = contents.of(file, block);
        let expected = &whole[range.start as usize..range.end as usize];
        let starts_right =
            |first: &[u8]| expected.starts_with(&first[..first.len().min(SPOT_CHECK_BYTES)]);
        let is_right = match checks_all {
            true => found == *expected,
            false => {
                found.len() == expected.len() && found.chunks().next().is_some_and(starts_right)
            }
        };
        ensure!(is_right, "{} came back with wrong bytes", place());
        Ok(())
    }

    fn all_of<'a>(&'a self, extents: &'a [Extent]) -> AllOf<'a> {
        let of_one = |&Extent { file, start, len }: &Extent| {
            self.covering(file, self.files[file].padding + start, len)
                .map(move |block| (file, block))
        };
        Box::new(extents.iter().flat_map(of_one))
    }

    fn covering(&self, file: usize, offset: u64, len: u64) -> Range<u64> {
        let size = self.files[file].block_size;
        offset / size..(offset + len).div_ceil(size)
    }

    fn named_contents(&self, file: usize, block: u64) -> (Id, Bytes) {
        let data = self.files[file].contents.of(file, block);
        (self.id(file, block), Bytes::from_static(data))
    }

    fn id(&self, file: usize, block: u64) -> Id {
        id(file, block, self.files[file].suffixes.get(block as usize).copied())
    }
}

/// Each block of some extents, with its file.
type AllOf<'a> = Box<dyn Iterator<Item = (usize, u64)> + Send + 'a>;

/// Such as `0/17`, or `0/17/1` with a suffix.
fn id(file: usize, block: u64, suffix: Option<u16>) -> Id {
    let (mut id, mut digits) = (Id::new(), itoa::Buffer::new());
    id.push_str(digits.format(file));
    for number in [Some(block), suffix.map(u64::from)].into_iter().flatten() {
        id.push('/');
        id.push_str(digits.format(number));
    }
    id
}

#[cfg(test)]
mod tests {
    use blockyard::Config;

    use super::*;
    use crate::bench::job::{Plan, READ};
    use crate::bench::load::plan_of;

    async fn laid_out(options: &str) -> (Blocks, Plan, tempfile::TempDir) {
        let (dir, plan) = (tempfile::tempdir().unwrap(), plan_of(options));
        let engine = Engine::open(Config::new().scratch().dir(dir.path()).shards(3)).await.unwrap();
        let blocks = Blocks::new(vec![engine], &plan.stages).unwrap();
        let extents = Vec::from_iter(plan.instances().flat_map(|it| it.extents.clone()));
        blocks.lay_out(&extents).await.unwrap();
        (blocks, plan, dir)
    }

    #[tokio::test]
    async fn a_wrong_or_missing_block_fails_a_read_of_any_shape() {
        let (blocks, plan, _dir) = laid_out("filename=f size=80k").await;
        let errors = async |checks_all| {
            let mut errors = Vec::new();
            for (offset, len) in
                [(28 << 10, 4 << 10), (31 << 10, 1024), (0, 64 << 10), (31 << 10, 2048)]
            {
                let read =
                    blocks.read(Operation { direction: READ, file: 0, offset, len }, checks_all);
                errors.push(read.await.err().map(|error| error.to_string()));
            }
            errors
        };
        let name = &blocks.files[0].name;
        let all = |what| vec![Some(format!("the block at offset 28672 of {name:?} {what}")); 4];
        assert_eq!(errors(true).await, [const { None }; 4]);

        let replace =
            async |data: Vec<u8>| blocks.engines[0].put("0/7", data, StorageLevel::DiskOnly).await;
        let mut last_bit_flipped = blocks.files[0].contents.of(0, 7).to_vec();
        last_bit_flipped[4095] ^= 1;
        replace(last_bit_flipped).await.unwrap();
        assert_eq!(errors(true).await, all("came back with wrong bytes"));
        replace(blocks.files[0].contents.of(0, 8).to_vec()).await.unwrap();
        assert_eq!(errors(false).await, all("came back with wrong bytes"));
        blocks.engines[0].remove("0/7").await.unwrap();
        assert_eq!(errors(false).await, all("was written, but is missing"));

        let puts = async || {
            blocks.engines[0].stats().await.unwrap().shards.iter().map(|it| it.puts).sum::<u64>()
        };
        let before = puts().await;
        blocks.lay_out(&plan.stages[0].instances[0].extents).await.unwrap();
        assert_eq!((puts().await - before, errors(true).await), (1, vec![None; 4]));
    }

    #[tokio::test]
    async fn a_shard_local_instance_has_all_its_blocks_on_its_own_shard() {
        let (blocks, plan, _dir) = laid_out("size=400k nrfiles=2 numjobs=2 callers=shards").await;
        assert_eq!(Vec::from_iter(plan.instances().map(|it| blocks.home_of(it))), [0, 1]);
        let shards = blocks.engines[0].stats().await.unwrap().shards;
        assert_eq!(Vec::from_iter(shards.iter().map(|shard| shard.blocks)), [100, 100, 0]);
    }
}
