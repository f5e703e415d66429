//! The folder that a backup goes to: whether it may be replaced, and what it has already.

use std::collections::BTreeSet;
use std::io::ErrorKind::NotFound;

use crate::disk::DiskStore;
use crate::disk::context::Context;
use crate::disk::dirs::backup_folder::BackupFolder;
use crate::disk::dirs::manifests::ManifestFiles;
use crate::disk::format::backup::{FileList, FileName, LAST_LIST, Listed};
use crate::disk::format::manifest::Member;
use crate::disk::format::names::SEGMENTS;
use crate::disk::format::{Catalog, Manifest, SegmentName};
use crate::disk::read::scan::SegmentReader;
use crate::io::{Access, File, Io, OpenMode, Root};
use crate::{Error, Result};

pub(crate) struct Destination<'a> {
    ctx: &'a Context,
    /// It writes, even if the store is read-only.
    pub(super) io: Io,
    pub(super) root: Root,
    last: FileList,
}

impl<'a> Destination<'a> {
    /// Checks that the folder at `root`, which the caller has locked, holds nothing that a backup would
    /// lose, and prepares it.
    pub async fn prepare(store: &'a DiskStore, root: Root, access: Access) -> Result<Self> {
        let (ctx, io) = (&*store.ctx, store.ctx.io.with_access(access));
        let mut this = Self { ctx, io, root, last: FileList::default() };
        let (io, path) = (&this.io, &this.root.path);
        let is_ours = match ManifestFiles::read(io, &ctx.buffers, path).await?.manifest {
            Some(it) => {
                it.store == ctx.dirs.id && it.members.len() == 1 && it.cache.quota.is_none()
            }
            None => !io.list(path).await?.iter().any(|name| name == SEGMENTS),
        };
        if !is_ours {
            return Err(this.refusal("holds a store that is no backup of this one"));
        }
        this.folder().finish_commit().await?;
        this.last = this.folder().read_list(LAST_LIST).await?.unwrap_or_default();
        this.check_unchanged().await?;
        this.folder().begin().await?;
        this.update_manifest().await?;
        this.io.create_dir(&this.root.path.join(SEGMENTS)).await?;
        Ok(this)
    }

    pub(super) fn folder(&self) -> BackupFolder<'_> {
        BackupFolder { io: &self.io, buffers: &self.ctx.buffers, root: &self.root.path }
    }

    /// Makes `files` the backup.
    pub(super) async fn commit(&self, files: BTreeSet<Listed>) -> Result<()> {
        // The store may have moved to a newer format before the cut.
        let epoch = self.update_manifest().await?;
        self.folder().commit(&FileList { epoch, files }).await?;
        match self.root.is_in_place() {
            true => Ok(()),
            false => Err(Error::io("finish the backup", NotFound.into()).at(&self.root.path)),
        }
    }

    /// The records and the length of this segment's copy, if there is one with an intact index.
    pub(super) async fn find_segment(&self, listed: Listed) -> Result<Option<(Catalog, u64)>> {
        let (FileName::Segment(name), Some(file)) = (listed.name, self.open(listed).await?) else {
            return Ok(None);
        };
        let len = self.io.len(&file).await?;
        Ok(self.reader(name, &file).read_index(len).await?.map(|catalog| (catalog, len)))
    }

    pub(super) async fn read_copy(&self, listed: Listed) -> Result<Catalog> {
        Ok(self.find_segment(listed).await?.ok_or_else(|| self.unreadable(listed))?.0)
    }

    pub(super) async fn has_blob(&self, listed: Listed, size: u64) -> Result<bool> {
        match self.open(listed).await? {
            Some(file) => Ok(self.io.len(&file).await? == size),
            None => Ok(false),
        }
    }

    /// The copy of a file that would count after a commit.
    pub(super) async fn open(&self, listed: Listed) -> Result<Option<File>> {
        let root = &self.root.path;
        let in_place = self.last.files.contains(&listed).then(|| listed.place(root));
        for path in [listed.staged(root)].into_iter().chain(in_place) {
            match self.io.open(&path, self.read_mode()).await {
                Err(error) if error.is_os(NotFound) => {}
                opened => return opened.map(Some),
            }
        }
        Ok(None)
    }

    pub(super) fn unreadable(&self, listed: Listed) -> Error {
        Error::corrupt(
            "this copy does not read back as it was written",
            &listed.place(&self.root.path),
        )
    }

    /// An open that only reads may still write segments, but only with tombstones of expired blocks and with
    /// puts that keep their versions.
    async fn check_unchanged(&self) -> Result<()> {
        let (folder, epoch) = (self.root.path.join(SEGMENTS), self.last.epoch);
        let names = self.io.list_if_there(&folder).await?;
        let names = names.iter().filter_map(|name| SegmentName::parse(name));
        for name in names.filter(|name| name.serial.epoch > epoch) {
            let file = self.io.open(&folder.join(name.to_string()), self.read_mode()).await?;
            let catalog = self.reader(name, &file).contents().await?.catalog;
            if catalog.records().flatten().any(|it| it.put.is_some() && it.version.epoch > epoch) {
                return Err(self.refusal("has blocks of its own, which would be lost"));
            }
        }
        Ok(())
    }

    /// Gives the folder the store's manifest, which also suits the last backup's files, and returns its epoch.
    async fn update_manifest(&self) -> Result<u32> {
        let Self { ctx, io, root, .. } = self;
        let files = ManifestFiles::read(io, &ctx.buffers, &root.path).await?;
        let source = ctx.dirs.manifest().await;
        let source = source.ok_or_else(|| Error::invalid_input("the store is not persistent"))?;
        let last = files.manifest.as_ref().unwrap_or(&source);
        // Its id differs from the store's directories', so that it cannot stand in for one of them.
        let dir = files.manifest.as_ref().map_or(source.dir.wrapping_sub(1 << 64), |it| it.dir);
        let next = Manifest {
            format: source.format.max(last.format),
            epoch: source.epoch.max(last.epoch),
            dir,
            members: vec![Member { dir, path: root.path.clone() }],
            ..source.clone()
        };
        files.secure(io, files.manifest.as_ref().unwrap_or(&next)).await?;
        files.replace(io, &next).await.map(|()| next.epoch)
    }

    fn reader<'b>(&'b self, name: SegmentName, file: &'b File) -> SegmentReader<'b> {
        let Context { buffers, settings, dirs, .. } = self.ctx;
        SegmentReader { io: &self.io, buffers, file, seed: dirs.seed(name.serial), settings }
    }

    fn read_mode(&self) -> OpenMode {
        OpenMode { create: false, direct: self.root.direct_io }
    }

    fn refusal(&self, reason: &str) -> Error {
        Error::invalid_input(format!("{reason}; back up to another directory")).at(&self.root.path)
    }
}
