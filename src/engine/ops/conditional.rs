//! Changes on condition that a block is still the version that was read.

use bytes::Bytes;

use crate::engine::Engine;
use crate::shard::{Tier, WhenPresent};
use crate::{Block, PutOptions, Result, Version};

impl Engine {
    /// Reads a whole block with its version. [`status`](Self::status) gives a version alone: ask for it
    /// before a [`reader`](Self::reader) is opened, and not after.
    pub async fn get_with_version(&self, id: impl AsRef<str>) -> Result<Option<(Block, Version)>> {
        let version = async || self.status(&id).await.map(|status| status.map(|it| it.version));
        let mut before = version().await?;
        loop {
            let Some(block) = self.get(&id).await? else { return Ok(None) };
            match std::mem::replace(&mut before, version().await?) {
                Some(version) if before == Some(version) => return Ok(Some((block, version))),
                _ => {}
            }
        }
    }

    /// Replaces a block if it still has this version, and says whether it did. Of several callers who
    /// have read one version, exactly one gets `true`. [`put_if_absent`](Self::put_if_absent) makes the
    /// first.
    ///
    /// ```
    /// # use blockyard::{Config, Engine, StorageLevel::DiskOnly};
    /// # #[tokio::main] async fn main() -> blockyard::Result<()> {
    /// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
    /// engine.put_if_absent("log", "a", DiskOnly).await?;
    /// while let Some((old, version)) = engine.get_with_version("log").await? {
    ///     let new = [old.to_vec(), b"b".to_vec()].concat();
    ///     if engine.put_if_version("log", version, new, DiskOnly).await? {
    ///         break;
    ///     }
    /// }
    /// assert_eq!(engine.get("log").await?.unwrap().into_bytes(), "ab");
    /// # Ok(()) }
    /// ```
    pub async fn put_if_version(
        &self,
        id: impl AsRef<str>,
        version: Version,
        data: impl Into<Bytes>,
        options: impl Into<PutOptions>,
    ) -> Result<bool> {
        self.store(id.as_ref(), data.into(), options.into(), WhenPresent::ReplaceVersion(version.0))
            .await
    }

    /// Removes a block if it still has this version, and says whether it did.
    pub async fn remove_if_version(&self, id: impl AsRef<str>, version: Version) -> Result<bool> {
        self.start_remove(id.as_ref(), Tier::Both, Some(version.0)).await.await
    }
}
