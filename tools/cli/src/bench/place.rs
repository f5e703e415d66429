//! The directories in which a benchmark makes its temporary folders.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

use super::job::syntax::Location;
use super::job::{Plan, Stage};
use crate::output::printable_path;

/// As many links in a row as the kernel follows.
const MAX_LINKS: usize = 40;

/// The directories given on the command line. They outrank the places of the jobs' files.
pub struct Place(pub Vec<PathBuf>);

impl Place {
    /// Where fio would put a file, through any links. It is looked at, and not opened.
    pub fn locate(&self, name: &Path) -> Result<Location> {
        let cannot = || format!("cannot use {name:?}");
        ensure!(name != "-", "the file - is a pipe, and a store needs a filesystem");
        let mut path = std::path::absolute(name).with_context(cannot)?;
        for _ in 0..MAX_LINKS {
            let Ok(target) = path.read_link() else { break };
            path.pop();
            path.push(target);
        }
        let file = match path.metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => None,
            found => Some(found.with_context(cannot)?),
        };
        let above = path.ancestors().skip(1).find(|it| it.exists()).unwrap_or("/".as_ref());
        let folder = above.canonicalize().with_context(cannot)?;
        let kind = file.as_ref().map(fs::Metadata::file_type);
        if kind
            .map_or(folder == Path::new("/dev"), |it| it.is_block_device() || it.is_char_device())
        {
            bail!(
                "{name:?} is a raw device, and a store needs a filesystem; mount one, and name a \
                 file on it"
            );
        }
        ensure!(kind.is_none_or(|it| it.is_file()), "{name:?} is not a regular file");
        let size = file.as_ref().map_or(0, fs::Metadata::len);
        let (path, filesystem) = (folder.join(path.strip_prefix(above)?), folder.metadata()?.dev());
        if let Some(given) = self.0.first() {
            return Ok(Location { path, size, folder: given.clone(), filesystem: 0 });
        }
        ensure!(
            !is_mount_point(&path),
            "{name:?} is mounted by itself, so no store can lie beside it; give --dir a directory \
             on its filesystem"
        );
        Ok(Location { path, size, folder, filesystem })
    }

    pub fn create_dirs(&self) -> Result<()> {
        let create =
            |dir| fs::create_dir_all(dir).with_context(|| format!("cannot create {dir:?}"));
        self.0.iter().try_for_each(create)
    }

    /// Makes the given directories, or checks those of the jobs. Returns what a user of fio would
    /// not expect.
    pub fn prepare(&self, plan: &Plan) -> Result<Option<String>> {
        self.create_dirs()?;
        if !self.0.is_empty() {
            let names_any = plan.jobs().any(|it| it.directories.len() + it.filenames.len() > 0);
            return Ok(names_any.then(|| "the stores are in --dir, wherever the files are".into()));
        }
        for dir in plan.jobs().flat_map(|job| &job.directories) {
            ensure!(dir.is_dir(), "directory {dir:?} does not exist; create it, or give --dir");
        }
        Ok(None)
    }

    /// The directories of the store in one of a stage's places.
    pub fn dirs<'a>(&'a self, place: &'a PathBuf) -> &'a [PathBuf] {
        if self.0.is_empty() { std::slice::from_ref(place) } else { &self.0 }
    }

    pub fn all_dirs(&self, stages: &[Stage]) -> Vec<PathBuf> {
        let dirs = stages.iter().flat_map(|it| &it.places).flat_map(|it| self.dirs(it));
        let absolute = dirs.map(|dir| std::path::absolute(dir).unwrap_or(dir.clone()));
        BTreeSet::from_iter(absolute).into_iter().collect()
    }

    pub fn describe(&self, stages: &[Stage]) -> String {
        let dirs = self.all_dirs(stages);
        Vec::from_iter(dirs.iter().map(|dir| printable_path(dir))).join(", ")
    }

    /// One in each directory, apart from any real store or file. Dropping them deletes them.
    pub fn fresh_folders(&self, place: &PathBuf) -> Result<Vec<TempDir>> {
        let make = |dir: &PathBuf| {
            let folder = tempfile::Builder::new().prefix("blockyard-bench-").tempdir_in(dir);
            folder.with_context(|| format!("cannot make a temporary folder in {dir:?}"))
        };
        self.dirs(place).iter().map(make).collect()
    }

    pub fn free_bytes(&self, place: &PathBuf) -> Result<u64> {
        let free = |dir: &PathBuf| {
            let space = rustix::fs::statvfs(dir).with_context(|| format!("cannot use {dir:?}"))?;
            Ok(space.f_bavail * space.f_frsize)
        };
        self.dirs(place).iter().map(free).sum()
    }
}

/// Device numbers cannot tell, since a file on overlayfs has another than its directory.
fn is_mount_point(path: &Path) -> bool {
    use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags, statx};
    let found = statx(CWD, path, AtFlags::empty(), StatxFlags::empty());
    found.is_ok_and(|it| it.stx_attributes.contains(StatxAttributes::MOUNT_ROOT))
}
