use std::io;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result};
use blockyard::BlockId;
use blockyard::blocking::Engine;

use indicatif::ProgressBar;

use crate::modes::Modes;
use crate::store::{StoreArgs, block_bytes};
use crate::tree::StoreFolders;
use crate::tree::target::{SafePath, Target};
use crate::tree::transfer::{self, Copied, Transfer};
use crate::{copy, progress};

/// Write each block to a file whose path is the block's id
///
/// Nothing is ever written outside OUT. A file appears whole or not at all, and replaces any file of
/// that name. Files and directories get the permissions that they were imported with, less the umask.
/// Blocks that are damaged, or whose ids are not plain relative paths, are reported and fail the
/// command; the rest is still exported.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard export --dir store restored
  blockyard export --dir /mnt/a --dir /mnt/b --memory 64MiB restored")]
pub struct Args {
    /// The directory to write to, which is created if need be
    out: PathBuf,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { out, store }: Args) -> Result<()> {
    let started = Instant::now();
    let (summary, finished) = store.read(|engine| {
        let (stats, ids) = (engine.stats()?, engine.list("")?);
        let folders = StoreFolders::of(&stats)?;
        folders.ensure_outside(&out)?;
        let first = ids.iter().find_map(|id| engine.metadata(id).ok().flatten());
        let target = Target::create(&out, &Modes::of_metadata(&first.unwrap_or_default()), folders)
            .with_context(|| format!("cannot export to {out:?}"))?;
        let bar = progress::bytes("export", Some(block_bytes(&stats)));
        let export = Export { engine, ids: &ids, target, bar };
        let summary = transfer::run(&export, ids.iter(), &stats, &export.bar);
        let finished = export.target.finish().with_context(|| format!("cannot finish {out:?}"));
        Ok((summary?, finished))
    })?;
    finished?;
    summary.report("export", started)
}

struct Export<'a> {
    engine: &'a Engine,
    /// Every id, sorted.
    ids: &'a [BlockId],
    target: Target,
    bar: ProgressBar,
}

impl Export<'_> {
    /// A block whose path lies under `id`. Such blocks win, whichever is copied first.
    fn block_under(&self, id: &BlockId) -> Option<&BlockId> {
        let prefix = format!("{id}/");
        let from = self.ids.partition_point(|other| other.as_str() < prefix.as_str());
        let mut under = self.ids[from..].iter().take_while(|it| it.as_str().starts_with(&prefix));
        under.find(|other| SafePath::new(other.as_str()).is_ok())
    }
}

impl<'a> Transfer for Export<'a> {
    type Item = &'a BlockId;

    fn size(&self, id: &&BlockId) -> io::Result<u64> {
        Ok(self.engine.size(id)?.ok_or(io::ErrorKind::NotFound)?)
    }

    fn copy(&self, id: &&BlockId) -> io::Result<Copied> {
        let path = SafePath::new(id.as_str())?;
        let mut reader = self.engine.reader(id)?.ok_or(io::ErrorKind::NotFound)?;
        let (size, modes) = (reader.size(), Modes::of_metadata(reader.metadata()));
        if path.is_dir() {
            if size > 0 {
                return Err(io::Error::other("its id ends in a slash, but it is not empty"));
            }
            return self.target.create_dir(path, &modes).map(|()| Copied::EmptyDir);
        }
        if let Some(other) = self.block_under(id) {
            return Err(io::Error::other(format!("block {other:?} needs a directory there")));
        }
        self.target.write_file(path, &modes, |file| {
            copy::out_of_block(&mut reader, size, file, &self.bar)
        })?;
        Ok(Copied::File(size))
    }
}
