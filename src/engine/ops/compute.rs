//! Reading a block, or computing it once.

use bytes::Bytes;

use crate::engine::Engine;
use crate::shard::WhenPresent;
use crate::{Block, BoxError, Error, ErrorKind, PutOptions, Result};

impl Engine {
    /// Reads a block, or if there is none stores and returns what `load` gives.
    ///
    /// Callers that ask while a loader runs share its result, and theirs never run. Any of them may
    /// drive it, so it goes on if the first is cancelled. Its error reaches them all, as
    /// [`Loader`](ErrorKind::Loader), and is not cached. A memory-only block that finds no room is
    /// returned all the same.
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
        B: Into<Bytes>,
        E: Into<BoxError>,
    {
        if let Some(block) = self.get(&id).await? {
            return Ok(block);
        }
        let options = options.into();
        let id = self.route_put(id.as_ref(), 0, &options)?.1.id;
        let (engine, flight_id) = (self.clone(), id.clone());
        let compute = |validity| async move {
            // Another flight may have ended since the first look.
            if let Some(block) = engine.get(&id).await? {
                return Ok((block, true));
            }
            let failed = |cause: E| {
                let error = Error::new(ErrorKind::Loader, "the loader failed");
                error.caused_by(cause).during("load", &id)
            };
            let bytes: Bytes = load().await.map_err(failed)?.into();
            let computed = Block::from_bytes(bytes.clone(), &options.metadata, &options.shape);
            match engine.store(id.as_str(), bytes, options, WhenPresent::Load(validity)).await {
                Ok(false) => Ok((engine.get(&id).await?.unwrap_or(computed), true)),
                Err(error) if error.kind() != ErrorKind::OutOfMemory => Err(error),
                stored => Ok((computed, stored.is_ok())),
            }
        };
        let (mut compute, loads) = (Some(compute), &self.shared().loads[self.shard_of(&flight_id)]);
        loop {
            let (block, was_stored) = loads.join(&flight_id, &mut compute).await?;
            if compute.is_none() || !was_stored {
                return Ok(block);
            }
            if let Some(block) = self.get(&flight_id).await? {
                return Ok(block);
            }
        }
    }
}
