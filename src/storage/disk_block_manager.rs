//! Spark's DiskBlockManager: where files go, and temporary ones.

use std::path::{Path, PathBuf};

use uuid::Uuid;

use crate::disk::is_safe_file_name;
use crate::io::outside;
use crate::shard::{Request, Tier, Weight, WhenPresent};
use crate::{BlockId, Engine, Error, PutOptions, Result};

/// The layout of an engine's directories. Methods that are not `async` make a few system calls on
/// the calling thread.
///
/// ```
/// # use blockyard::{Config, Engine, StorageLevel};
/// # #[tokio::main] async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let temp = engine.disk_block_manager().create_temp_local_block()?;
/// std::fs::write(temp.path(), "written by other code")?;
/// assert!(temp.commit("result", StorageLevel::DiskOnly).await?);
/// assert_eq!(engine.get("result").await?.unwrap().into_bytes(), "written by other code");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
pub struct DiskBlockManager(Engine);

impl Engine {
    /// The layout of this engine's directories.
    pub fn disk_block_manager(&self) -> DiskBlockManager {
        DiskBlockManager(self.clone())
    }
}

impl DiskBlockManager {
    /// The path that Spark computes for a name or id. Its sub-directory is created, and the file is not.
    ///
    /// A block's bytes are at this path only on a scratch store with
    /// [`pack_below(0)`](crate::Config::pack_below). Otherwise a small block has no file: it is
    /// packed into a segment with others. A large one lies in this sub-directory under a numbered
    /// name. A name that is not one plain path component is an error.
    pub fn get_file(&self, name: impl AsRef<str>) -> Result<PathBuf> {
        let (name, shared) = (BlockId::new(name)?, self.0.shared());
        if !is_safe_file_name(name.as_str()) {
            return Err(Error::invalid_input(format!("{name:?} cannot be a file's name")));
        }
        let slot = shared.settings().disk.placement.slot(name.as_str());
        let folder = slot.folder(&shared.roots()[slot.dir].path);
        outside::ensure_folder(&folder, shared.settings().access)?;
        Ok(folder.join(name.as_str()))
    }

    /// Whether a block is on disk, packed or not.
    pub async fn contains_block(&self, id: impl AsRef<str>) -> Result<bool> {
        self.0.disk_store().contains(id).await
    }

    /// Every file that holds data, sorted: segments, blocks' blob files, and callers' files.
    pub fn get_all_files(&self) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for root in self.0.shared().roots() {
            files.extend(outside::files_in_folders(&root.path)?);
        }
        files.sort_unstable();
        Ok(files)
    }

    /// Every block on disk, packed or not, sorted. A temp block is none until it is committed.
    pub async fn get_all_blocks(&self) -> Result<Vec<BlockId>> {
        self.0.list_in("", Tier::Disk).await
    }

    /// A new, empty file named `temp_local_<uuid>`.
    pub fn create_temp_local_block(&self) -> Result<TempBlock> {
        self.create_temp_block("temp_local")
    }

    /// A new, empty file named `temp_shuffle_<uuid>`.
    pub fn create_temp_shuffle_block(&self) -> Result<TempBlock> {
        self.create_temp_block("temp_shuffle")
    }

    /// [Stops](Engine::stop) the engine, which deletes a scratch store's folders.
    pub async fn stop(&self) -> Result<()> {
        self.0.stop().await
    }

    fn create_temp_block(&self, family: &str) -> Result<TempBlock> {
        let id = BlockId::new(format!("{family}_{}", Uuid::new_v4()))?;
        let path = self.get_file(&id)?;
        outside::create_empty_file(&path, self.0.shared().settings().access)?;
        Ok(TempBlock { engine: self.0.clone(), id, path })
    }
}

/// A file in the store's directories for the caller to write. It is deleted when this is dropped, or
/// after a crash at the next open.
#[derive(Debug)]
pub struct TempBlock {
    engine: Engine,
    id: BlockId,
    path: PathBuf,
}

impl TempBlock {
    /// Its unique name.
    pub fn id(&self) -> &BlockId {
        &self.id
    }

    /// Its file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the file the block `id`, unless that exists, and returns whether it did. The caller
    /// must have finished writing, and the level must include disk.
    ///
    /// The file is read once for its checksums and moved, or copied if the block's directory is on
    /// another filesystem. It stays if the block exists or the request is refused.
    pub async fn commit(
        &self,
        id: impl AsRef<str>,
        options: impl Into<PutOptions>,
    ) -> Result<bool> {
        let options = options.into();
        let (mailbox, target) = self.engine.route_put(id.as_ref(), 0, &options)?;
        let refuse = |why: &str| Err(Error::invalid_input(why).during("put", &target.id));
        if !options.level.uses_disk() {
            return refuse("a file cannot be committed as memory-only");
        }
        if target.id == self.id {
            return refuse("a temp block cannot be committed under its own id");
        }
        let (put, path) =
            (self.engine.queue_put(target, options, WhenPresent::Keep), self.path.clone());
        mailbox.call(Weight::Write(0), |reply| Request::CommitFile(put, path, reply)).await
    }
}

impl Drop for TempBlock {
    fn drop(&mut self) {
        if let Err(error) = outside::delete_file(&self.path) {
            tracing::warn!(%error, "a temp block stays until the next open");
        }
    }
}
