//! A map task's shuffle output: its partitions end to end, and then their offsets, in one block.

use std::fs::OpenOptions;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};

use crate::shard::{Request, Weight, WhenPresent};
use crate::{
    Block, BlockId, BlockWriter, Engine, Error, ErrorKind, PutOptions, Result, StorageLevel,
};

/// The most reduce partitions that Spark's serialized shuffle allows.
const MAX_PARTITIONS: usize = 1 << 24;

/// An output above this fraction of the budget would soon be evicted, and so be copied twice.
const MEMORY_FRACTION: u64 = 4;

/// Starts the block's metadata. The digit is the layout's version.
const MAGIC: &[u8] = b"BYmap1";

/// Writes one map task's partitions, in ascending order. Dropping it leaves nothing.
///
/// At [`MemoryAndDisk`](StorageLevel::MemoryAndDisk), an output that is too large to pack goes straight
/// to disk if its first partitions promise more than a quarter of the memory budget.
///
/// ```
/// # use blockyard::{Config, Engine, StorageLevel};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let mut writer = engine.map_output_writer(0, 7, 4, StorageLevel::DiskOnly)?;
/// writer.write(0, b"apples").await?;
/// writer.write(2, b"pears").await?;
/// writer.commit().await?;
///
/// let output = engine.map_output(0, 7).await?.expect("it was committed");
/// assert_eq!(output.lengths().collect::<Vec<_>>(), [6, 0, 5, 0]);
/// assert_eq!(output.read(1..4).await?.into_bytes(), "pears");
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use = "a writer stores nothing until it is committed"]
pub struct MapOutputWriter {
    engine: Engine,
    id: BlockId,
    writer: BlockWriter,
    partitions: u32,
    most_in_memory: u64,
    /// Where each partition that is complete ends.
    ends: Vec<u64>,
}

/// One committed attempt's output. It holds the offsets, so keep it to read many ranges. Cheap to clone.
#[derive(Clone, Debug)]
pub struct MapOutput {
    engine: Engine,
    id: BlockId,
    ends: Arc<[u64]>,
    /// The block's metadata. It contains a random id, so it tells this attempt's block from
    /// another's.
    seal: Bytes,
}

impl Engine {
    /// Starts an attempt at a map task's output, the block `shuffle_<shuffle>_<map>_0.data`.
    pub fn map_output_writer(
        &self,
        shuffle: u32,
        map: u64,
        partitions: u32,
        level: StorageLevel,
    ) -> Result<MapOutputWriter> {
        let id = output_id(shuffle, map)?;
        check_count(&id, partitions as usize)?;
        let writer = self.writer(&id, PutOptions::new(level).protected())?;
        let most_in_memory = match level.uses_disk() {
            true => self.shared().settings().memory_budget / MEMORY_FRACTION,
            false => u64::MAX,
        };
        Ok(MapOutputWriter {
            engine: self.clone(),
            id,
            writer,
            partitions,
            most_in_memory,
            ends: Vec::new(),
        })
    }

    /// Makes a file of partitions end to end, with these `lengths`, a map task's output on disk,
    /// unless another attempt has committed. It returns the one that won.
    ///
    /// The file gets the offsets appended, is read once for its checksums, and is moved, or copied if
    /// it is on another filesystem. If it is still there afterwards, it is the caller's to delete.
    pub async fn commit_map_output_file(
        &self,
        shuffle: u32,
        map: u64,
        file: impl AsRef<Path>,
        lengths: &[u64],
    ) -> Result<MapOutput> {
        let (id, path) = (output_id(shuffle, map)?, file.as_ref().to_owned());
        check_count(&id, lengths.len())?;
        let ends = lengths.iter().scan(0, |end: &mut u64, &length| {
            *end = end.saturating_add(length);
            Some(*end)
        });
        let output = MapOutput::attempt(self.clone(), id, ends.collect());
        output.append_table(&path).map_err(|error| error.at(&path).during("put", &output.id))?;

        let options =
            PutOptions::new(StorageLevel::DiskOnly).protected().metadata(output.seal.clone());
        let (mailbox, target) = self.route_put(output.id.as_str(), 0, &options)?;
        let put = self.queue_put(target, options, WhenPresent::Keep);
        let commit = |reply| Request::CommitFile(put, path, reply);
        output.or_winner(mailbox.call(Weight::Write(0), commit).await?).await
    }

    /// A map task's committed output.
    pub async fn map_output(&self, shuffle: u32, map: u64) -> Result<Option<MapOutput>> {
        MapOutput::open(self, output_id(shuffle, map)?).await
    }
}

fn output_id(shuffle: u32, map: u64) -> Result<BlockId> {
    BlockId::sparks(format!("shuffle_{shuffle}_{map}_0.data"))
}

fn check_count(id: &BlockId, partitions: usize) -> Result<()> {
    if partitions <= MAX_PARTITIONS {
        return Ok(());
    }
    let message = format!("{partitions} partitions; the limit is {MAX_PARTITIONS}");
    Err(Error::invalid_input(message).during("put", id))
}

impl MapOutputWriter {
    /// Appends to a partition. Those that are skipped are empty, and none can be gone back to.
    pub async fn write(&mut self, partition: u32, bytes: &[u8]) -> Result<()> {
        let open = self.ends.len() as u32..self.partitions;
        if !open.contains(&partition) {
            let message = format!("partition {partition} is not among those still open, {open:?}");
            return Err(Error::invalid_input(message).during("put", &self.id));
        }
        self.ends.resize(partition as usize, self.writer.size());
        let mean = (self.writer.size() + bytes.len() as u64) / (u64::from(partition) + 1);
        self.writer
            .bypass_memory(mean.saturating_mul(self.partitions.into()) > self.most_in_memory);
        self.writer.write_all(bytes).await
    }

    /// Commits the output, unless another attempt has, and returns the one that won.
    pub async fn commit(self) -> Result<MapOutput> {
        let Self { engine, id, mut writer, partitions, mut ends, .. } = self;
        ends.resize(partitions as usize, writer.size());
        let output = MapOutput::attempt(engine, id, ends.into());
        writer.write_all(&output.table()).await?;
        writer.set_metadata(output.seal.clone());
        output.or_winner(writer.commit_if_absent().await?).await
    }
}

impl MapOutput {
    /// What an attempt's output will be, if it wins.
    fn attempt(engine: Engine, id: BlockId, ends: Arc<[u64]>) -> Self {
        let mut seal = MAGIC.to_vec();
        seal.put_u32_le(ends.len() as u32);
        seal.put_u64_le(ends.last().copied().unwrap_or(0));
        seal.put_u128_le(uuid::Uuid::new_v4().as_u128());
        Self { engine, id, ends, seal: seal.into() }
    }

    fn table(&self) -> Vec<u8> {
        self.ends.iter().flat_map(|end| end.to_le_bytes()).collect()
    }

    /// The file is still the caller's, so this does not go through a shard.
    fn append_table(&self, path: &Path) -> Result<()> {
        let failed = |cause| Error::io("append the offsets", cause);
        let mut file = OpenOptions::new().append(true).open(path).map_err(failed)?;
        let (found, size) = (file.metadata().map_err(failed)?.len(), self.size());
        if found != size {
            let message = format!("it has {found} bytes, but the partitions add up to {size}");
            return Err(Error::invalid_input(message));
        }
        file.write_all(&self.table()).map_err(failed)
    }

    async fn or_winner(self, has_won: bool) -> Result<Self> {
        if has_won {
            return Ok(self);
        }
        Self::open(&self.engine, self.id.clone()).await?.ok_or_else(|| gone(&self.id))
    }

    async fn open(engine: &Engine, id: BlockId) -> Result<Option<Self>> {
        let Some(seal) = engine.metadata(&id).await? else { return Ok(None) };
        let foreign =
            || Error::new(ErrorKind::WrongType, "it is not a map output").during("get", &id);
        let table = table_range(&seal).ok_or_else(foreign)?;
        let mut output =
            Self { engine: engine.clone(), id: id.clone(), ends: Arc::default(), seal };
        let mut bytes = output.read_sealed(table.clone()).await?;
        output.ends = std::iter::from_fn(|| bytes.try_get_u64_le().ok()).collect();
        let is_sound = output.ends.is_sorted() && output.ends.last().unwrap_or(&0) == &table.start;
        is_sound.then_some(Some(output)).ok_or_else(foreign)
    }

    /// Its block.
    pub fn id(&self) -> &BlockId {
        &self.id
    }

    /// The size of each partition.
    pub fn lengths(&self) -> impl ExactSizeIterator<Item = u64> {
        (0..self.ends.len()).map(|partition| self.ends[partition] - self.start(partition))
    }

    /// Where a run of partitions lies in the block.
    pub fn byte_range(&self, partitions: Range<u32>) -> Result<Range<u64>> {
        if partitions.start > partitions.end || partitions.end as usize > self.ends.len() {
            let message =
                format!("{partitions:?} is not a run of its {} partitions", self.ends.len());
            return Err(Error::invalid_input(message).during("get", &self.id));
        }
        Ok(self.start(partitions.start as usize)..self.start(partitions.end as usize))
    }

    /// Reads a run of partitions in one range read. If this attempt's output has been removed, even
    /// for another's, that is [`Missing`](ErrorKind::Missing).
    pub async fn read(&self, partitions: Range<u32>) -> Result<Block> {
        self.read_sealed(self.byte_range(partitions)?).await
    }

    /// Reads part of a [`byte_range`](Self::byte_range), for partitions too large to hold at once.
    /// As with [`read`](Self::read), the bytes are never another attempt's.
    pub async fn read_bytes(&self, range: Range<u64>) -> Result<Block> {
        self.read_sealed(self.within_partitions(range)?).await
    }

    /// [`read_bytes`](Self::read_bytes) for a plain thread, which reads the disk itself and blocks
    /// meanwhile.
    pub fn blocking_read_bytes(&self, range: Range<u64>) -> Result<Block> {
        self.if_sealed(self.engine.blocking().get_range(&self.id, self.within_partitions(range)?))
    }

    fn within_partitions(&self, range: Range<u64>) -> Result<Range<u64>> {
        let size = self.size();
        if range.start > range.end || range.end > size {
            let message = format!("{range:?} is not within the {size} bytes of its partitions");
            return Err(Error::invalid_input(message).during("get", &self.id));
        }
        Ok(range)
    }

    /// Of the partitions, without their offsets.
    fn size(&self) -> u64 {
        self.start(self.ends.len())
    }

    fn start(&self, partition: usize) -> u64 {
        partition.checked_sub(1).map_or(0, |before| self.ends[before])
    }

    async fn read_sealed(&self, range: Range<u64>) -> Result<Block> {
        self.if_sealed(self.engine.get_range(&self.id, range).await)
    }

    fn if_sealed(&self, read: Result<Option<Block>>) -> Result<Block> {
        match read {
            Ok(Some(block)) if block.metadata() == self.seal => Ok(block),
            // The range is wrong only for another attempt's block.
            Err(error) if error.kind() != ErrorKind::InvalidInput => Err(error),
            _ => Err(gone(&self.id)),
        }
    }
}

fn table_range(seal: &[u8]) -> Option<Range<u64>> {
    let mut fields = seal.strip_prefix(MAGIC)?;
    let (partitions, start) = (fields.try_get_u32_le().ok()?, fields.try_get_u64_le().ok()?);
    Some(start..start.checked_add(8 * u64::from(partitions))?)
}

fn gone(id: &BlockId) -> Error {
    Error::new(ErrorKind::Missing, "the map output has been removed").during("get", id)
}
