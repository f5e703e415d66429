use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Instant, UNIX_EPOCH};

use anyhow::{Context, Result};
use blockyard::blocking::Engine;
use blockyard::{BlockId, PutOptions, StorageLevel};
use indicatif::ProgressBar;
use rustix::fs::{Mode, OFlags};

use crate::modes::Modes;
use crate::store::StoreArgs;
use crate::tree::imported::Imported;
use crate::tree::source::{self, Entry};
use crate::tree::transfer::{self, Copied, Transfer};
use crate::tree::{StoreFolders, parse_prefix};
use crate::{copy, output, progress};

/// Store each file of a tree as a block named by its relative path
///
/// It keeps permission bits, modification times and symbolic links, and an empty directory as an empty
/// block whose id ends in a slash. Special files, unreadable files, files that change while they are read
/// and names that cannot be ids are reported and fail the command; the rest is still imported. It creates
/// the store if there is none.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard import --dir store photos
  blockyard import --dir /mnt/a --dir /mnt/b --memory 64MiB \"$(rustc --print sysroot)\"")]
pub struct Args {
    /// The directory to import
    tree: PathBuf,

    /// Store the tree under this folder, such as builds/7
    #[arg(long, value_name = "FOLDER", value_parser = parse_prefix)]
    prefix: Option<String>,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { tree, prefix, store }: Args) -> Result<()> {
    let started = Instant::now();
    tree.read_dir().with_context(|| format!("cannot import {tree:?}"))?;
    let summary = store.open_or_create(|engine| {
        let stats = engine.stats()?;
        let folders = StoreFolders::of(&stats)?;
        folders.ensure_outside(&tree)?;
        for folder in folders.inside(&tree)? {
            output::tell(format_args!("leaving out {folder:?}: it is the store itself"));
        }
        let entries = || source::walk(&tree, &folders);
        let (prefix, began) = (prefix.unwrap_or_default(), UNIX_EPOCH.elapsed()?.as_nanos() as u64);
        let import =
            Import { engine, tree: &tree, prefix, began, bar: progress::bytes("import", Some(0)) };
        if !import.bar.is_hidden() {
            entries()?.for_each(|entry| import.bar.inc_length(import.size(&entry).unwrap_or(0)));
        }
        transfer::run(&import, entries()?, &stats, &import.bar)
    })?;
    summary.report("import", started)
}

struct Import<'a> {
    engine: &'a Engine,
    tree: &'a Path,
    prefix: String,
    /// In nanoseconds since 1970.
    began: u64,
    bar: ProgressBar,
}

impl Import<'_> {
    fn id_of(&self, path: &Path, suffix: &str) -> io::Result<BlockId> {
        let relative = path.strip_prefix(self.tree).map_err(io::Error::other)?;
        let name = relative.to_str().ok_or_else(|| io::Error::other("its path is not UTF-8"))?;
        Ok(BlockId::new(format!("{}{name}{suffix}", self.prefix))?)
    }

    fn options(&self, file: &Metadata, dirs: &[u32]) -> PutOptions {
        let modes = Modes::new(file.mode(), dirs).nested(self.prefix.matches('/').count());
        PutOptions::new(StorageLevel::DiskOnly)
            .metadata(Imported::new(file, modes, self.began).to_string())
    }

    fn store_link(&self, Entry { path, dirs, .. }: &Entry) -> io::Result<()> {
        let (link, target) = (path.symlink_metadata()?, path.read_link()?);
        if !link.is_symlink() {
            return Err(io::Error::other("it changed while it was being read"));
        }
        let target = target.into_os_string().into_encoded_bytes();
        Ok(self.engine.put(self.id_of(path, "")?, target, self.options(&link, dirs))?)
    }

    fn store_file(&self, Entry { path, dirs, .. }: &Entry) -> io::Result<u64> {
        let id = self.id_of(path, "")?;
        // Since the walk saw it, it may have become a link, or a pipe that would never open.
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("it is no longer a regular file"));
        }
        copy::into_block(
            self.engine,
            &id,
            (&file, &metadata),
            self.options(&metadata, dirs),
            &self.bar,
        )
    }
}

impl Transfer for Import<'_> {
    type Item = Entry;

    fn size(&self, entry: &Entry) -> io::Result<u64> {
        match entry.kind {
            source::Kind::File => Ok(entry.path.symlink_metadata()?.len()),
            _ => Ok(0),
        }
    }

    fn copy(&self, entry: &Entry) -> io::Result<Copied> {
        match &entry.kind {
            source::Kind::File => self.store_file(entry).map(Copied::File),
            source::Kind::Link => self.store_link(entry).map(|()| Copied::Link),
            source::Kind::EmptyDir => {
                let options = self.options(&entry.path.metadata()?, &entry.dirs);
                self.engine.put(self.id_of(&entry.path, "/")?, "", options)?;
                Ok(Copied::EmptyDir)
            }
            source::Kind::Unusable(reason) => Err(io::Error::other(reason.clone())),
        }
    }
}
