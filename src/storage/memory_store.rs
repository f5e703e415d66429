//! Spark's MemoryStore.

use bytes::Bytes;

use super::serialized::{ByteSink, unroll_bytes};
use super::unroll::{Unroll, check_thread};
use super::values::{unroll_values, wrong_type};
use super::{
    HeapSize, PartiallySerialized, PartiallyUnrolled, Postcard, PutOutcome, Serializer,
    SharedValues, Task,
};
use crate::memory::Entry;
use crate::shard::{Request, Tier, Weight};
use crate::{Block, Engine, Error, MemoryMode, Result, StorageLevel};

/// An engine's blocks in memory. What it puts is memory-only, and may evict other blocks.
///
/// ```
/// use blockyard::storage::PutOutcome;
/// # use blockyard::{Config, Engine};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch().memory(1 << 20)).await?;
/// let (store, task) = (engine.memory_store(), engine.memory_store().task(1));
///
/// assert!(store.put_iterator_as_values(&task, "rdd_0_0", 0..1000u64).await?.is_stored());
/// assert_eq!(store.get_values::<u64>("rdd_0_0").await?.unwrap()[999], 999);
///
/// let outcome = store.put_iterator_as_values(&task, "rdd_0_1", 0u64..).await?;
/// let PutOutcome::NoRoom(mut values) = outcome else { panic!("it never ends") };
/// assert_eq!(values.nth(500_000), Some(500_000));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct MemoryStore(Engine);

impl Engine {
    /// This engine's blocks in memory.
    pub fn memory_store(&self) -> MemoryStore {
        MemoryStore(self.clone())
    }
}

impl MemoryStore {
    /// A guard for the unroll memory of the task with this id.
    pub fn task(&self, id: u64) -> Task {
        Task::new(&self.0, id)
    }

    /// Reserves `size` bytes, and only if they are granted calls `bytes`, which must give that many.
    pub async fn put_bytes<B: Into<Bytes>>(
        &self,
        id: impl AsRef<str>,
        size: u64,
        mode: MemoryMode,
        bytes: impl FnOnce() -> B,
    ) -> Result<PutOutcome> {
        let Some(mut unroll) = self.begin(None, id.as_ref(), mode).await? else {
            return Ok(PutOutcome::AlreadyPresent);
        };
        if !unroll.reserve_exactly(size as usize).await? {
            return Ok(PutOutcome::NoRoom(()));
        }
        let bytes: Bytes = bytes().into();
        if bytes.len() as u64 != size {
            let message = format!("{size} bytes were announced, and {} given", bytes.len());
            return Err(Error::invalid_input(message).during("put", unroll.id()));
        }
        let mut sink = ByteSink::new(unroll);
        match mode {
            MemoryMode::OnHeap => sink.take(&mut bytes.into()),
            MemoryMode::OffHeap => sink.copy_to_arena(&bytes),
        }
        sink.commit().await
    }

    /// Keeps the values themselves, on the heap, reserving memory as they come. They have no
    /// serializer, so they cannot be read as bytes.
    pub async fn put_iterator_as_values<'t, I: IntoIterator>(
        &self,
        task: &'t Task,
        id: impl AsRef<str>,
        values: I,
    ) -> Result<PutOutcome<PartiallyUnrolled<'t, I::IntoIter>>>
    where
        I::Item: HeapSize + Send + Sync + 'static,
    {
        check_thread()?;
        match self.begin(Some(task), id.as_ref(), MemoryMode::OnHeap).await? {
            Some(unroll) => unroll_values(unroll, values.into_iter(), None).await,
            None => Ok(PutOutcome::AlreadyPresent),
        }
    }

    /// Keeps the values serialized by [`Postcard`], reserving memory as they come.
    pub async fn put_iterator_as_bytes<'t, I: IntoIterator>(
        &self,
        task: &'t Task,
        id: impl AsRef<str>,
        values: I,
        mode: MemoryMode,
    ) -> Result<PutOutcome<PartiallySerialized<'t, I::IntoIter>>>
    where
        Postcard: Serializer<I::Item>,
    {
        self.put_iterator_as_bytes_with(task, id, values, mode, Postcard).await
    }

    /// The same with another serializer.
    pub async fn put_iterator_as_bytes_with<'t, I: IntoIterator, S: Serializer<I::Item>>(
        &self,
        task: &'t Task,
        id: impl AsRef<str>,
        values: I,
        mode: MemoryMode,
        serializer: S,
    ) -> Result<PutOutcome<PartiallySerialized<'t, I::IntoIter, S>>> {
        check_thread()?;
        match self.begin(Some(task), id.as_ref(), mode).await? {
            Some(unroll) => unroll_bytes(unroll, values.into_iter(), serializer).await,
            None => Ok(PutOutcome::AlreadyPresent),
        }
    }

    /// A block of bytes that is in memory. One of typed values is an error.
    pub async fn get_bytes(&self, id: impl AsRef<str>) -> Result<Option<Block>> {
        let Some(entry) = self.entry(id.as_ref()).await? else { return Ok(None) };
        match entry.values() {
            Some(values) => {
                Err(wrong_type(Some(&*values.list()), "bytes").during("get", entry.id()))
            }
            None => Ok(Some(Block::in_memory(entry))),
        }
    }

    /// A block of typed values that is in memory. One of bytes, or of another type, is an error.
    pub async fn get_values<T: Send + Sync + 'static>(
        &self,
        id: impl AsRef<str>,
    ) -> Result<Option<SharedValues<T>>> {
        self.entry(id.as_ref()).await?.map(SharedValues::of).transpose()
    }

    /// The size of a block in memory: an estimate for typed values. Asking is not a use.
    pub async fn get_size(&self, id: impl AsRef<str>) -> Result<Option<u64>> {
        Ok(self.0.status(id).await?.filter(|status| status.in_memory).map(|status| status.size))
    }

    /// Whether a block is in memory.
    pub async fn contains(&self, id: impl AsRef<str>) -> Result<bool> {
        Ok(self.get_size(id).await?.is_some())
    }

    /// Drops a block from memory without spilling it, and says whether it was there. A copy on disk
    /// stays.
    pub async fn remove(&self, id: impl AsRef<str>) -> Result<bool> {
        self.0.start_remove(id.as_ref(), Tier::Memory, None).await.await
    }

    /// [Removes](Self::remove) every block from memory, and says how many there were.
    pub async fn clear(&self) -> Result<u64> {
        self.0.remove_where("", Tier::Memory, |_| true).await
    }

    /// The total size of the blocks that are stored in this mode.
    pub async fn storage_memory(&self, mode: MemoryMode) -> Result<u64> {
        let shards = self.0.stats().await?.shards;
        let bytes = shards.iter().map(|shard| match mode {
            MemoryMode::OnHeap => shard.on_heap_bytes,
            MemoryMode::OffHeap => shard.memory_bytes - shard.on_heap_bytes,
        });
        Ok(bytes.sum())
    }

    /// The memory that all unfinished and partial blocks hold in this mode.
    pub fn unroll_memory(&self, mode: MemoryMode) -> u64 {
        self.0.unroll_table().sum(mode, |_| true)
    }

    /// The part of that which the task with this id holds.
    pub fn unroll_memory_of(&self, task: u64, mode: MemoryMode) -> u64 {
        self.0.unroll_table().sum(mode, |owner| owner.is_some_and(|(id, _)| id == task))
    }

    async fn begin<'t>(
        &self,
        task: Option<&'t Task>,
        id: &str,
        mode: MemoryMode,
    ) -> Result<Option<Unroll<'t>>> {
        Unroll::begin(&self.0, task, id, StorageLevel::MemoryOnly.into(), mode).await
    }

    async fn entry(&self, id: &str) -> Result<Option<Entry>> {
        if let Some(entry) = self.0.direct().pin(id, |_| true) {
            return Ok(Some(entry));
        }
        let (mailbox, target) = self.0.route(id)?;
        mailbox.call(Weight::Read, |reply| Request::GetFromMemory(target, reply)).await
    }
}
