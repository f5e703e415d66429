//! Reading a block, or computing it once.

use std::time::Duration;

use bytes::Bytes;

use crate::engine::Engine;
use crate::shard::{Request, Weight, WhenPresent};
use crate::single_flight::Validity;
use crate::{Block, BlockId, BoxError, Error, ErrorKind, PutOptions, Result};

/// Callers wait this long for a loader whose own caller has gone, before one of theirs takes over.
const GRACE: Duration = Duration::from_millis(250);

/// What the loader of a [`get_or_compute`](Engine::get_or_compute) returns. Plain bytes convert into this,
/// and are stored with the call's options.
///
/// ```
/// # use blockyard::{Computed, Config, PutOptions, blocking::Engine};
/// # use std::time::Duration;
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch())?;
/// let fetch = || {
///     let options = PutOptions::default().ttl(Duration::from_secs(60)).metadata("etag=7");
///     Ok::<_, std::io::Error>(Computed::new("body", options))
/// };
/// assert_eq!(engine.get_or_compute("page", PutOptions::default(), fetch)?.metadata(), b"etag=7");
/// # Ok::<(), blockyard::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Computed {
    bytes: Bytes,
    options: Option<PutOptions>,
}

impl Computed {
    /// A block with its own options, which replace the call's. With a time to live of zero, it goes to
    /// the callers that wait, and is not stored.
    pub fn new(bytes: impl Into<Bytes>, options: impl Into<PutOptions>) -> Self {
        Self { bytes: bytes.into(), options: Some(options.into()) }
    }
}

impl<B: Into<Bytes>> From<B> for Computed {
    fn from(bytes: B) -> Self {
        Self { bytes: bytes.into(), options: None }
    }
}

impl Engine {
    /// Reads a block, or if there is none stores and returns what `load` gives: bytes, or a [`Computed`].
    ///
    /// Callers that ask while a loader runs share its result, and theirs never run. Its error reaches them
    /// all, as [`Loader`](ErrorKind::Loader), and is not cached. If its own caller is cancelled, they
    /// drive it for another 250 ms, and then one of their loaders takes over. Later callers do not wait
    /// for it.
    ///
    /// A failure of the store does not fail the call. A block that cannot be read is removed and loaded
    /// again, and one that cannot be stored is returned all the same. Both count in
    /// [`errors`](crate::stats::ShardStats::errors).
    ///
    /// A [cache](crate::Config::cache) keeps the block in memory, and writes it to disk only if it is asked
    /// for again, or at a stop. One that is protected or for the disk alone is written at once.
    ///
    /// A put or removal of the id while the loader runs voids the load: its value goes to the callers
    /// that were already waiting, and is not stored.
    ///
    /// ```
    /// # use blockyard::{Config, Engine, StorageLevel};
    /// # #[tokio::main] async fn main() -> blockyard::Result<()> {
    /// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
    /// let load = || async { Ok::<_, std::io::Error>("rendered") };
    /// let page = engine.get_or_compute("page", StorageLevel::MemoryAndDisk, load).await?;
    /// assert_eq!(page.into_bytes(), "rendered");
    /// # Ok(()) }
    /// ```
    pub async fn get_or_compute<F, B, E>(
        &self,
        id: impl AsRef<str>,
        options: impl Into<PutOptions>,
        load: impl FnOnce() -> F + Send + 'static,
    ) -> Result<Block>
    where
        F: Future<Output = Result<B, E>> + Send + 'static,
        B: Into<Computed>,
        E: Into<BoxError>,
    {
        match self.get_if_readable(id.as_ref()).await {
            Some(block) => Ok(block),
            None => self.compute(id.as_ref(), options.into(), load, |_| true).await,
        }
    }

    /// The rest of [`get_or_compute`](Self::get_or_compute), after its miss. A stored block that is not
    /// `usable` counts as absent, and stays.
    pub(crate) async fn compute<F, B, E>(
        &self,
        id: &str,
        options: PutOptions,
        load: impl FnOnce() -> F + Send + 'static,
        is_usable: fn(&Block) -> bool,
    ) -> Result<Block>
    where
        F: Future<Output = Result<B, E>> + Send + 'static,
        B: Into<Computed>,
        E: Into<BoxError>,
    {
        let (mailbox, target) = self.route_put(id, 0, &options)?;
        let (engine, id) = (self.clone(), target.id.clone());
        let mut compute = Some(move |validity| async move {
            // Another flight may have ended since the first look, which has counted the miss.
            if engine.contains(&id).await.unwrap_or(false)
                && let Some(block) = engine.get_if_readable(id.as_str()).await.filter(is_usable)
            {
                return Ok((block, true));
            }
            let failed = |cause: E| {
                let error = Error::new(ErrorKind::Loader, "the loader failed");
                error.caused_by(cause).during("load", &id)
            };
            let Computed { bytes, options: own } = load().await.map_err(failed)?.into();
            engine.store_computed(&id, bytes, own.unwrap_or(options), validity, is_usable).await
        });
        let loads = &self.shared().loads[self.shard_of(&target.id)];
        loop {
            let grace = mailbox.call(Weight::Exempt, |reply| Request::Sleep(GRACE, reply));
            let Some(loaded) = loads.join(&target.id, &mut compute, grace).await else { continue };
            let (block, was_stored) = loaded?;
            if compute.is_none() || !was_stored {
                return Ok(block);
            }
            if let Some(block) = self.get_if_readable(target.id.as_str()).await.filter(is_usable) {
                return Ok(block);
            }
        }
    }

    /// A block that is damaged is removed.
    #[inline]
    pub(crate) async fn get_if_readable(&self, id: &str) -> Option<Block> {
        let error = match self.get(id).await {
            Ok(block) => return block,
            Err(error) => error,
        };
        let (mailbox, target) = self.route(id).ok().filter(|_| error.is_damage())?;
        tracing::warn!(%error, "a damaged block counts as absent");
        let removal = mailbox.call(Weight::Write(0), |reply| Request::RemoveDamaged(target, reply));
        Box::pin(removal).await.ok().and(None)
    }

    /// Gives the block for the load's callers, and whether later ones should look in the store.
    async fn store_computed(
        &self,
        id: &BlockId,
        bytes: Bytes,
        mut options: PutOptions,
        validity: Validity,
        is_usable: fn(&Block) -> bool,
    ) -> Result<(Block, bool)> {
        self.route_put(id.as_str(), 0, &options)?;
        let computed = Block::from_bytes(bytes.clone(), &options.metadata, &options.shape);
        if options.ttl == Some(Duration::ZERO) {
            return Ok((computed, false));
        }
        options.needs_admission = self.shared().settings().disk.is_cache
            && options.level.uses_disk()
            && !options.is_protected;
        let stored = self.store(id.as_str(), bytes, options, WhenPresent::Load(validity)).await;
        // The store has counted any failure. It may also have turned the block away.
        let is_there = stored.is_ok() && self.contains(id).await.unwrap_or(false);
        match stored {
            Ok(false) if is_there => {
                let winner = self.get_if_readable(id.as_str()).await.filter(is_usable);
                Ok(winner.map_or((computed, false), |winner| (winner, true)))
            }
            Ok(false) => Ok((computed, true)),
            _ => Ok((computed, is_there)),
        }
    }
}
