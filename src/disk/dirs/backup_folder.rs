//! The folder of a store that is a backup, and the step from one backup's files to the next one's.
//!
//! New files wait beside their places, under names that the store ignores. Once their list is durable as
//! `backup.next`, the list alone says which files count, so they can take their places in any order.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::disk::format::MarkerState;
use crate::disk::format::backup::{
    FileList, FileName, LAST_LIST, Listed, NEXT_LIST, PARTIAL, PARTIAL_LIST,
};
use crate::disk::format::names::{INVENTORY, SEGMENTS};
use crate::disk::placement::Slot;
use crate::io::{Buffers, Io, OpenMode};
use crate::{Error, ErrorKind, Result};

const CREATE: OpenMode = OpenMode { create: true, direct: false };

#[derive(Clone, Copy)]
pub(in crate::disk) struct BackupFolder<'a> {
    pub io: &'a Io,
    pub buffers: &'a Buffers,
    pub root: &'a Path,
}

impl BackupFolder<'_> {
    /// Refuses a first backup that has not finished, which would look like an empty store.
    pub async fn check_finished(self) -> Result<()> {
        let names = self.io.list(self.root).await?;
        let has = |list| names.iter().any(|name| name == list);
        if has(PARTIAL_LIST) && !has(NEXT_LIST) && !has(LAST_LIST) {
            let message = "holds a first backup that did not finish; run that backup again";
            return Err(Error::new(ErrorKind::NoStore, message).at(self.root));
        }
        Ok(())
    }

    /// Notes that there may be staged files from now on.
    pub async fn begin(self) -> Result<()> {
        self.io.open(&self.root.join(PARTIAL_LIST), CREATE).await?;
        self.io.sync_dir(self.root).await
    }

    /// Makes `list` the backup. Each of its files is durable, and staged or in its place.
    pub async fn commit(self, list: &FileList) -> Result<()> {
        let (io, partial, text) = (self.io, self.root.join(PARTIAL_LIST), list.encode());
        self.sync_folders().await?;
        let (file, len) = (io.open(&partial, CREATE).await?, text.len() as u64);
        io.write(&file, 0, text.into()).await?;
        io.set_len(&file, len).await?;
        io.sync(&file).await?;
        io.rename(&partial, &self.root.join(NEXT_LIST)).await?;
        self.put_in_place(list).await
    }

    /// Finishes a backup that was interrupted after its commit.
    pub async fn finish_commit(self) -> Result<()> {
        match self.read_list(NEXT_LIST).await? {
            Some(list) => self.put_in_place(&list).await,
            None => Ok(()),
        }
    }

    /// Deletes the copies of a backup that was interrupted before its commit.
    pub async fn abandon(self) -> Result<()> {
        if self.io.list(self.root).await?.iter().any(|name| name == PARTIAL_LIST) {
            self.delete_staged(|_| true).await?;
            self.sync_folders().await?;
            self.io.remove(&self.root.join(PARTIAL_LIST)).await?;
        }
        Ok(())
    }

    /// Where the files that count are now, if a backup was interrupted after its commit.
    pub async fn committed_files(self) -> Result<Option<Vec<(FileName, PathBuf)>>> {
        let Some(list) = self.read_list(NEXT_LIST).await? else { return Ok(None) };
        let present = BTreeSet::from_iter(self.files().await?);
        let find = |file: &Listed| {
            let staged = Some(file.staged(self.root)).filter(|path| present.contains(path));
            (file.name, staged.unwrap_or_else(|| file.place(self.root)))
        };
        Ok(Some(list.files.iter().map(find).collect()))
    }

    /// Deletes the copies that are incomplete, and the staged ones that are `unwanted`.
    pub async fn delete_staged(self, unwanted: impl Fn(Listed) -> bool) -> Result<()> {
        for path in self.files().await? {
            let is_unwanted = match name_of(&path).strip_suffix(PARTIAL) {
                Some(name) => Listed::parse(name).is_some(),
                None => Listed::parse(name_of(&path)).is_some_and(&unwanted),
            };
            if is_unwanted {
                self.io.remove(&path).await?;
            }
        }
        Ok(())
    }

    /// `None` if there is no list of this name.
    pub async fn read_list(self, name: &str) -> Result<Option<FileList>> {
        let (io, path) = (self.io, self.root.join(name));
        if !io.list(self.root).await?.iter().any(|it| it == name) {
            return Ok(None);
        }
        let file = io.open(&path, OpenMode { create: false, direct: false }).await?;
        let (len, mut last) = (io.len(&file).await? as usize, None);
        // It is damaged only if two reads agree.
        for _ in 0..4 {
            let (buffer, count) = io.read(&file, 0, self.buffers.take(len)?).await?;
            if let Some(list) = FileList::decode(&buffer[..count]) {
                return Ok(Some(list));
            } else if last.as_deref() == Some(&buffer[..count]) {
                let message =
                    "the list of the backup's files is damaged; back up to an empty directory";
                return Err(Error::corrupt(message, &path));
            }
            last = Some(buffer[..count].to_vec());
        }
        Err(Error::new(ErrorKind::Io, "the device gives other bytes at each read").at(&path))
    }

    async fn put_in_place(self, list: &FileList) -> Result<()> {
        let Self { io, root, .. } = self;
        // The old backup's files may go only once the new list is durable.
        io.sync_dir(root).await?;
        let places = BTreeSet::from_iter(list.files.iter().map(|file| file.place(root)));
        for path in self.files().await? {
            let name = name_of(&path);
            if let Some(file) = Listed::parse(name).filter(|file| list.files.contains(file)) {
                io.rename(&path, &file.place(root)).await?;
            } else if FileName::parse(name).is_some() && !places.contains(&path) {
                io.remove(&path).await?;
            }
        }
        self.replace_markers(list).await?;
        self.sync_folders().await?;
        io.rename(&root.join(NEXT_LIST), &root.join(LAST_LIST)).await?;
        io.sync_dir(root).await
    }

    async fn replace_markers(self, list: &FileList) -> Result<()> {
        let (io, folder) = (self.io, self.root.join(INVENTORY));
        let mut missing = BTreeSet::from_iter(list.files.iter().filter_map(|it| match it.name {
            FileName::Segment(name) => Some(MarkerState::Sealed.entry(name)),
            FileName::Blob(_) => None,
        }));
        io.create_dir(&folder).await?;
        for marker in io.list(&folder).await? {
            if !missing.remove(&marker) && MarkerState::parse_entry(&marker).is_some() {
                io.remove(&folder.join(marker)).await?;
            }
        }
        for marker in missing {
            io.open(&folder.join(marker), CREATE).await?;
        }
        io.sync_dir(&folder).await
    }

    /// Every file in the folders of segments and blob files.
    pub async fn files(self) -> Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for folder in self.folders().await? {
            files.extend(self.io.list(&folder).await?.iter().map(|name| folder.join(name)));
        }
        Ok(files)
    }

    async fn sync_folders(self) -> Result<()> {
        for folder in self.folders().await? {
            self.io.sync_dir(&folder).await?;
        }
        self.io.sync_dir(self.root).await
    }

    async fn folders(self) -> Result<Vec<PathBuf>> {
        let names = self.io.list(self.root).await?.into_iter();
        let ours = names.filter(|name| name == SEGMENTS || Slot::is_folder_name(name));
        Ok(ours.map(|name| self.root.join(name)).collect())
    }
}

pub(in crate::disk) fn name_of(path: &Path) -> &str {
    path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
}
