//! Spark's `putIterator`: values at any storage level.

use std::fmt;
use std::sync::Arc;

use super::serialized::{unroll_bytes, write_values};
use super::shape::Recorder;
use super::unroll::{Unroll, check_thread};
use super::values::unroll_values;
use super::{HeapSize, PartiallyUnrolled, Postcard, PutOutcome, SerializedValues, Serializer};
use crate::{Engine, MemoryMode, PutOptions, Result};

/// Every value of a memory-only [`put_iterator`](Engine::put_iterator) that found no room, once and
/// in order. Only values that had been serialized can give an error.
pub struct Unstored<I: Iterator, S = Postcard>(Box<Form<I, S>>);

#[allow(clippy::large_enum_variant, reason = "it is only ever in a box")]
enum Form<I: Iterator, S> {
    Values(PartiallyUnrolled<'static, I>),
    Serialized(SerializedValues<'static, I, S>),
}

impl Engine {
    /// Stores an iterator's values, unless the block exists. They need never fit in memory at once.
    ///
    /// In memory they stay as they are, or as bytes with [`PutOptions::serialized`]. If they outgrow
    /// it, or are evicted, a level that includes disk writes them there with [`Postcard`]. A
    /// persistent store writes them at once. The iterator runs in this future, which therefore
    /// fails on a shard's thread.
    ///
    /// ```
    /// # use blockyard::{Config, Engine, StorageLevel};
    /// # #[tokio::main] async fn main() -> blockyard::Result<()> {
    /// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
    /// let rows = (0..1000u32).map(|n| (n, n.to_string()));
    /// assert!(engine.put_iterator("rdd_3_0", rows, StorageLevel::MemoryAndDisk).await?.is_stored());
    ///
    /// let mut rows = engine.get_values::<(u32, String)>("rdd_3_0").await?.unwrap();
    /// assert_eq!(rows.next().await?, Some((0, "0".to_owned())));
    /// # Ok(()) }
    /// ```
    pub async fn put_iterator<I: IntoIterator>(
        &self,
        id: impl AsRef<str>,
        values: I,
        options: impl Into<PutOptions>,
    ) -> Result<PutOutcome<Unstored<I::IntoIter>>>
    where
        I::Item: HeapSize + Send + Sync + 'static,
        Postcard: Serializer<I::Item>,
    {
        self.put_iterator_with(id, values, options, Postcard).await
    }

    /// The same with another serializer.
    pub async fn put_iterator_with<I: IntoIterator, S: Serializer<I::Item>>(
        &self,
        id: impl AsRef<str>,
        values: I,
        options: impl Into<PutOptions>,
        serializer: S,
    ) -> Result<PutOutcome<Unstored<I::IntoIter, S>>>
    where
        I::Item: HeapSize + Send + Sync + 'static,
    {
        check_thread()?;
        let (id, options): (_, PutOptions) = (id.as_ref(), options.into());
        let (level, serialized) = (options.level, options.serialized);
        let mode = serialized.unwrap_or(MemoryMode::OnHeap);
        let Some(unroll) = Unroll::begin(self, None, id, options.clone(), mode).await? else {
            return Ok(PutOutcome::AlreadyPresent);
        };
        let (values, mut writer) = (values.into_iter(), self.writer(id, options)?);
        writer.bypass_memory(true);
        let unstored = |form| Ok(PutOutcome::NoRoom(Unstored(Box::new(form))));

        if !self.shared().settings().starts_in_memory(level) {
            write_values(values, &serializer, Recorder::default(), &mut writer).await?;
        } else if serialized.is_some() {
            match unroll_bytes(unroll, values, serializer).await? {
                PutOutcome::NoRoom(rest) if level.uses_disk() => rest.finish(&mut writer).await?,
                PutOutcome::NoRoom(rest) => return unstored(Form::Serialized(rest.into_values())),
                done => return Ok(PutOutcome::of_commit(done.is_stored())),
            }
        } else {
            let serializer = Arc::new(serializer);
            match unroll_values(unroll, values, Some(serializer.clone())).await? {
                PutOutcome::NoRoom(rest) if level.uses_disk() => {
                    write_values(rest, &*serializer, Recorder::default(), &mut writer).await?;
                }
                PutOutcome::NoRoom(rest) => return unstored(Form::Values(rest)),
                done => return Ok(PutOutcome::of_commit(done.is_stored())),
            }
        }
        writer.commit_if_absent().await.map(PutOutcome::of_commit)
    }
}

impl<I: Iterator, S: Serializer<I::Item>> Iterator for Unstored<I, S> {
    type Item = Result<I::Item>;

    fn next(&mut self) -> Option<Self::Item> {
        match &mut *self.0 {
            Form::Values(values) => values.next().map(Ok),
            Form::Serialized(values) => values.next(),
        }
    }
}

impl<I: Iterator, S> fmt::Debug for Unstored<I, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Unstored").finish_non_exhaustive()
    }
}
