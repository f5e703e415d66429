//! The engine for plain threads. Each call blocks until its asynchronous twin is done.
//!
//! ```
//! use blockyard::{Config, StorageLevel, blocking::Engine};
//!
//! let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch())?;
//! engine.put("rdd_1_0", vec![7; 4096], StorageLevel::DiskOnly)?;
//! assert_eq!(engine.size("rdd_1_0")?, Some(4096));
//! # Ok::<(), blockyard::Error>(())
//! ```
//!
//! On a shard's own thread these calls fail, because the shard could never answer them.

use std::future::poll_fn;
use std::io;
use std::ops::RangeBounds;
use std::path::Path;

use bytes::Bytes;
use futures_util::TryStreamExt;
use tokio::io::ReadBuf;

use crate::offload::on_shard_thread;
use crate::shard::Extent;
use crate::{
    Backup, Block, BlockId, BlockStatus, BoxError, Computed, Config, Error, PendingPut, PutOptions,
    Result, Stats, Verification, Version,
};

/// The blocking twin of [`crate::Engine`]. Clones are cheap and share the store.
///
/// ```
/// use blockyard::{Config, StorageLevel, blocking::Engine};
///
/// let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch())?;
/// let handle = engine.clone();
/// let worker = std::thread::spawn(move || handle.put("run-1", "sorted", StorageLevel::DiskOnly));
/// worker.join().expect("it does not panic")?;
/// assert!(engine.contains("run-1")?);
/// engine.stop()?;
/// # Ok::<(), blockyard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Engine(crate::Engine);

/// The blocking twin of [`crate::BlockReader`]. It implements [`io::Read`], [`io::BufRead`] and
/// [`io::Seek`].
///
/// ```
/// # use blockyard::{Config, StorageLevel, blocking::Engine};
/// use std::io::{self, Seek, SeekFrom};
///
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch())?;
/// engine.put("digits", "0123456789", StorageLevel::DiskOnly)?;
/// let mut reader = engine.reader("digits")?.expect("it was just stored");
/// reader.seek(SeekFrom::End(-3))?;
/// assert_eq!(io::read_to_string(reader)?, "789");
/// # Ok::<(), io::Error>(())
/// ```
#[derive(Debug)]
pub struct BlockReader(crate::BlockReader);

/// The blocking twin of [`crate::BlockWriter`]. It implements [`io::Write`].
///
/// ```
/// # use blockyard::{Config, StorageLevel, blocking::Engine};
/// use std::io::Write;
///
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch())?;
/// let mut writer = engine.writer("report", StorageLevel::DiskOnly)?;
/// writeln!(writer, "{} rows", 42)?;
/// writer.commit()?;
/// assert_eq!(engine.size("report")?, Some(8));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
#[must_use = "a writer stores nothing until it is committed"]
pub struct BlockWriter(crate::BlockWriter);

/// Blocks the calling thread on any of the engine's futures, for those that have no twin here.
pub fn wait<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    if on_shard_thread() { Err(would_deadlock()) } else { block_on(future) }
}

impl crate::Engine {
    /// A handle to the same store for plain threads.
    pub fn blocking(&self) -> Engine {
        Engine(self.clone())
    }
}

/// Defines methods that wait for the asynchronous ones of the same name.
macro_rules! twins {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        #[doc = concat!("See [`crate::Engine::", stringify!($name), "`].")]
        pub fn $name(&self, $($argument: $type),*) -> $output {
            wait(self.0.$name($($argument),*))
        }
    )*};
}

impl Engine {
    twins! {
        fn stop() -> Result<()>;
        fn put(
            id: impl AsRef<str>, data: impl Into<Bytes>, options: impl Into<PutOptions>
        ) -> Result<()>;
        fn put_if_absent(
            id: impl AsRef<str>, data: impl Into<Bytes>, options: impl Into<PutOptions>
        ) -> Result<bool>;
        fn put_if_version(
            id: impl AsRef<str>, version: Version, data: impl Into<Bytes>, options: impl Into<PutOptions>
        ) -> Result<bool>;
        fn get_with_version(id: impl AsRef<str>) -> Result<Option<(Block, Version)>>;
        fn remove_if_version(id: impl AsRef<str>, version: Version) -> Result<bool>;
        fn metadata(id: impl AsRef<str>) -> Result<Option<Bytes>>;
        fn status(id: impl AsRef<str>) -> Result<Option<BlockStatus>>;
        fn contains(id: impl AsRef<str>) -> Result<bool>;
        fn size(id: impl AsRef<str>) -> Result<Option<u64>>;
        fn remove(id: impl AsRef<str>) -> Result<bool>;
        fn remove_prefix(prefix: &str) -> Result<u64>;
        fn remove_rdd(rdd: u32) -> Result<u64>;
        fn remove_shuffle(shuffle: u32) -> Result<u64>;
        fn remove_broadcast(broadcast: u64) -> Result<u64>;
        fn list(prefix: &str) -> Result<Vec<BlockId>>;
        fn flush() -> Result<()>;
        fn compact() -> Result<()>;
        fn backup(dest: impl AsRef<Path>) -> Result<Backup>;
        fn verify(progress: impl FnMut(&Verification)) -> Result<Verification>;
        fn repair(progress: impl FnMut(&Verification)) -> Result<Verification>;
        fn stats() -> Result<Stats>;
    }

    /// See [`crate::Engine::open`].
    pub fn open(config: Config) -> Result<Self> {
        wait(crate::Engine::open(config)).map(Self)
    }

    /// The asynchronous handle to the same store.
    pub fn as_async(&self) -> &crate::Engine {
        &self.0
    }

    /// See [`crate::Engine::put_many`].
    pub fn put_many(
        &self,
        blocks: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Bytes>)>,
        options: impl Into<PutOptions>,
    ) -> Vec<Result<()>> {
        wait_for_each(blocks, |blocks| self.0.put_many(blocks, options))
    }

    /// See [`crate::Engine::try_put`].
    pub fn try_put(
        &self,
        id: impl AsRef<str>,
        data: impl Into<Bytes>,
        options: impl Into<PutOptions>,
    ) -> Result<PendingPut> {
        self.0.try_put(id, data, options)
    }

    /// See [`crate::Engine::writer`].
    pub fn writer(
        &self,
        id: impl AsRef<str>,
        options: impl Into<PutOptions>,
    ) -> Result<BlockWriter> {
        self.0.writer(id, options).map(BlockWriter)
    }

    /// See [`crate::Engine::get`].
    pub fn get(&self, id: impl AsRef<str>) -> Result<Option<Block>> {
        self.get_range(id, ..)
    }

    /// See [`crate::Engine::get_range`].
    pub fn get_range(
        &self,
        id: impl AsRef<str>,
        range: impl RangeBounds<u64>,
    ) -> Result<Option<Block>> {
        wait(self.0.read(id.as_ref(), Extent::of(range), true))
    }

    /// See [`crate::Engine::get_many`].
    pub fn get_many(
        &self,
        ids: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Vec<Result<Option<Block>>> {
        wait_for_each(ids, |ids| self.0.get_many(ids))
    }

    /// See [`crate::Engine::list_from`].
    pub fn list_from(
        &self,
        prefix: &str,
        first: &str,
    ) -> impl Iterator<Item = Result<(BlockId, BlockStatus)>> + use<> {
        let mut blocks = Some(self.0.list_from(prefix, first));
        std::iter::from_fn(move || {
            let next = wait(blocks.as_mut()?.try_next()).transpose();
            blocks.take_if(|_| !matches!(next, Some(Ok(_))));
            next
        })
    }

    /// See [`crate::Engine::reader`].
    pub fn reader(&self, id: impl AsRef<str>) -> Result<Option<BlockReader>> {
        Ok(wait(self.0.reader(id))?.map(BlockReader))
    }

    /// See [`crate::Engine::get_or_compute`]. The loader may run on any thread that waits for it.
    pub fn get_or_compute<B: Into<Computed> + 'static, E: Into<BoxError> + 'static>(
        &self,
        id: impl AsRef<str>,
        options: impl Into<PutOptions>,
        load: impl FnOnce() -> Result<B, E> + Send + 'static,
    ) -> Result<Block> {
        wait(self.0.get_or_compute(id, options, || async { load() }))
    }
}

/// Runs a batch, or gives each of its items the reason why this thread may not wait.
fn wait_for_each<I: IntoIterator, T, F: Future<Output = Vec<Result<T>>>>(
    items: I,
    batch: impl FnOnce(I) -> F,
) -> Vec<Result<T>> {
    if on_shard_thread() {
        return items.into_iter().map(|_| Err(would_deadlock())).collect();
    }
    block_on(batch(items))
}

fn would_deadlock() -> Error {
    Error::invalid_input("a blocking call on a shard's thread; use the async engine")
}

fn block_on<T>(future: impl Future<Output = T>) -> T {
    // Inside a tokio task that has spent its budget, tokio's channels would never become ready.
    futures_lite::future::block_on(tokio::task::coop::unconstrained(future))
}

impl BlockReader {
    /// See [`crate::BlockReader::size`].
    pub fn size(&self) -> u64 {
        self.0.size()
    }

    /// See [`crate::BlockReader::metadata`].
    pub fn metadata(&self) -> &[u8] {
        self.0.metadata()
    }

    /// See [`crate::BlockReader::next_chunk`].
    pub fn next_chunk(&mut self) -> Result<Option<Bytes>> {
        wait(self.0.next_chunk())
    }
}

impl io::Read for BlockReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        wait(poll_fn(|cx| self.0.poll_fill(cx)))?;
        let mut buffer = ReadBuf::new(buffer);
        self.0.copy_buffered(&mut buffer);
        Ok(buffer.filled().len())
    }
}

impl io::BufRead for BlockReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        wait(poll_fn(|cx| self.0.poll_fill(cx)))?;
        Ok(self.0.buffered())
    }

    fn consume(&mut self, count: usize) {
        self.0.skip_buffered(count);
    }
}

impl io::Seek for BlockReader {
    fn seek(&mut self, to: io::SeekFrom) -> io::Result<u64> {
        Ok(self.0.move_by(to)?)
    }
}

impl BlockWriter {
    /// See [`crate::BlockWriter::size`].
    pub fn size(&self) -> u64 {
        self.0.size()
    }

    /// See [`crate::BlockWriter::commit`].
    pub fn commit(self) -> Result<()> {
        wait(self.0.commit())
    }

    /// See [`crate::BlockWriter::commit_if_absent`].
    pub fn commit_if_absent(self) -> Result<bool> {
        wait(self.0.commit_if_absent())
    }
}

impl io::Write for BlockWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        wait(self.0.write_all(data))?;
        Ok(data.len())
    }

    /// Reports an earlier write's failure. Only a commit makes the bytes visible or durable.
    fn flush(&mut self) -> io::Result<()> {
        Ok(wait(poll_fn(|cx| self.0.poll_settled(cx)))?)
    }
}
