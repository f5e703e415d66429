//! Backing the store up while it runs.

use std::path::{Path, PathBuf};

use tracing::{Instrument, debug_span};

use crate::disk::{Backup, Durability};
use crate::engine::Engine;
use crate::io::{Claim, ClaimKind, STORE_FOLDER, outside};
use crate::shard::{BackupRequest, LockedFolder, Request, Weight};
use crate::{Error, Result};

impl Engine {
    /// Makes the directory `dest` a copy of this persistent store as it is at one instant, with every change
    /// that has returned so far. The copy is a store, and is durable when this returns.
    ///
    /// A later backup to the same place copies only what is new. One that fails or is dropped leaves the last
    /// one. It refuses a `dest` that has another store or blocks of its own, and fails if a block is damaged.
    /// A scratch store or a cache has no backup.
    ///
    /// ```
    /// # use blockyard::{Config, Engine, StorageLevel, SyncMode};
    /// # #[tokio::main] async fn main() -> Result<(), blockyard::BoxError> {
    /// # let (dir, dest) = (tempfile::tempdir()?, tempfile::tempdir()?);
    /// let engine = Engine::open(Config::new().dir(dir.path()).persistent(SyncMode::OnFlush)).await?;
    /// engine.put("a", "bytes", StorageLevel::DiskOnly).await?;
    /// engine.backup(dest.path()).await?;
    /// assert_eq!(engine.backup(dest.path()).await?.copied_bytes, 0);
    ///
    /// let restored = Engine::open(Config::new().dir(dest.path()).persistent(SyncMode::Always)).await?;
    /// assert!(restored.contains("a").await?);
    /// # Ok(()) }
    /// ```
    pub async fn backup(&self, dest: impl AsRef<Path>) -> Result<Backup> {
        let (dest, roots) = (dest.as_ref().to_owned(), self.shared().roots());
        let sources = Vec::from_iter(roots.iter().map(|root| root.path.clone()));
        self.back_up_to(move || lock_folder(dest, &sources)).instrument(debug_span!("backup")).await
    }

    /// `lock_folder` may block.
    pub(crate) async fn back_up_to(
        &self,
        lock_folder: impl FnOnce() -> Result<LockedFolder> + Send + 'static,
    ) -> Result<Backup> {
        let (shared, lock_folder) = (self.shared(), Box::new(lock_folder));
        if shared.settings().disk.durability == Durability::Scratch {
            return Err(Error::invalid_input("a scratch store has no backup; make it persistent"));
        } else if shared.settings().disk.is_cache {
            let message =
                "a cache has no backup, which would bring back values that it has replaced";
            return Err(Error::invalid_input(message));
        }
        let request =
            BackupRequest { lock_folder, turn: shared.backups.clone().lock_owned().await };
        shared.mailboxes()[0].call(Weight::Read, |reply| Request::Backup(request, reply)).await
    }
}

/// `sources` are the store's own folders.
fn lock_folder(dest: PathBuf, sources: &[PathBuf]) -> Result<LockedFolder> {
    let folder = outside::real_path(&dest.join(STORE_FOLDER));
    if sources.iter().any(|source| folder.starts_with(source)) {
        let message = "is a part of the store itself; back up to another directory";
        return Err(Error::invalid_input(message).at(&dest));
    }
    let access = outside::access_like(&sources[0])?;
    let claim = Claim::take(&[dest], ClaimKind::OpenOrCreate, access, true)?;
    Ok((claim.roots()[0].clone(), access, Some(claim)))
}
