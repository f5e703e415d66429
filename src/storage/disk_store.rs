//! Spark's DiskStore.

use bytes::Bytes;

use crate::shard::{Request, Tier, Weight};
use crate::{Block, BlockWriter, Engine, Error, Result, StorageLevel};

/// An engine's blocks on disk. What it puts is disk-only, and it never reads from memory or promotes.
///
/// ```
/// # use blockyard::{Config, Engine, Error};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let store = engine.disk_store();
/// store.put("spill", async |writer| writer.write_all(b"sorted run").await).await?;
/// assert_eq!(store.get_size("spill").await?, Some(10));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct DiskStore(Engine);

impl Engine {
    /// This engine's blocks on disk.
    pub fn disk_store(&self) -> DiskStore {
        DiskStore(self.clone())
    }
}

impl DiskStore {
    /// Stores what `write` writes, unless the block exists, and returns whether it was stored. If
    /// `write` fails, nothing is left.
    pub async fn put<E: From<Error>>(
        &self,
        id: impl AsRef<str>,
        write: impl AsyncFnOnce(&mut BlockWriter) -> Result<(), E>,
    ) -> Result<bool, E> {
        if self.0.contains(&id).await? {
            return Ok(false);
        }
        let mut writer = self.0.writer(id, StorageLevel::DiskOnly)?;
        write(&mut writer).await?;
        Ok(writer.commit_if_absent().await?)
    }

    /// Stores `bytes`, unless the block exists, and returns whether they were stored.
    pub async fn put_bytes(&self, id: impl AsRef<str>, bytes: impl Into<Bytes>) -> Result<bool> {
        self.0.put_if_absent(id, bytes, StorageLevel::DiskOnly).await
    }

    /// Reads a block from disk, in [chunks](Block::chunks) of 1 MiB if it has its own file.
    pub async fn get_bytes(&self, id: impl AsRef<str>) -> Result<Option<Block>> {
        let (mailbox, target) = self.0.route(id.as_ref())?;
        mailbox.call(Weight::Read, |reply| Request::GetFromDisk(target, reply)).await
    }

    /// The size of a block on disk.
    pub async fn get_size(&self, id: impl AsRef<str>) -> Result<Option<u64>> {
        Ok(self.0.status(id).await?.filter(|status| status.on_disk).map(|status| status.size))
    }

    /// Whether a block is on disk.
    pub async fn contains(&self, id: impl AsRef<str>) -> Result<bool> {
        Ok(self.get_size(id).await?.is_some())
    }

    /// Removes a block from disk, and says whether it was there. A copy in memory stays, and is
    /// written again if it is evicted.
    pub async fn remove(&self, id: impl AsRef<str>) -> Result<bool> {
        self.0.start_remove(id.as_ref(), Tier::Disk, None).await.await
    }
}
