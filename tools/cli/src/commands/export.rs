use std::collections::HashSet;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use blockyard::BlockId;
use blockyard::blocking::Engine;

use indicatif::ProgressBar;

use crate::modes::Modes;
use crate::output::{self, count};
use crate::store::{StoreArgs, block_bytes};
use crate::tree::imported::Imported;
use crate::tree::target::{SafePath, Target};
use crate::tree::transfer::{self, Copied, Transfer};
use crate::tree::{StoreFolders, parse_prefix};
use crate::{copy, progress};

/// The kernel refuses a link whose target is this long.
const MAX_LINK_BYTES: u64 = 4096;

/// Write each block to a file whose path is the block's id
///
/// Nothing is ever written outside OUT. A file appears whole or not at all, and replaces any file of
/// that name. Files get the times and the permissions that they were imported with, less the umask.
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

    /// Only the blocks under this folder, which OUT then stands for
    #[arg(long, value_name = "FOLDER", value_parser = parse_prefix)]
    prefix: Option<String>,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { out, prefix, store }: Args) -> Result<()> {
    let started = Instant::now();
    let (summary, finished) = store.read(|engine| {
        let prefix = prefix.as_deref().unwrap_or("");
        let (stats, mut ids) = (engine.stats()?, engine.list(prefix)?);
        ensure!(prefix.is_empty() || !ids.is_empty(), "no block's id starts with {prefix:?}");
        let replaced = replaced_blocks(engine, &ids);
        ids.retain(|id| !replaced.contains(id));
        if !replaced.is_empty() {
            let blocks = count(replaced.len() as u64, "block");
            output::tell(format_args!("leaving out {blocks} that a later import has replaced"));
        }
        let folders = StoreFolders::of(&stats)?;
        folders.ensure_outside(&out)?;
        let first = ids.iter().find_map(|id| engine.metadata(id).ok().flatten());
        let modes =
            Modes::of_metadata(&first.unwrap_or_default()).subtree(prefix.matches('/').count());
        let target = Target::create(&out, &modes, folders)
            .with_context(|| format!("cannot export to {out:?}"))?;
        let bar = progress::bytes("export", prefix.is_empty().then(|| block_bytes(&stats)));
        let export = Export { engine, prefix, ids: &ids, target, bar };
        let summary = transfer::run(&export, ids.iter(), &stats, &export.bar);
        let finished = export.target.finish().with_context(|| format!("cannot finish {out:?}"));
        Ok((summary?, finished))
    })?;
    finished?;
    summary.report("export", started)
}

struct Export<'a> {
    engine: &'a Engine,
    prefix: &'a str,
    /// Every id that is exported, sorted.
    ids: &'a [BlockId],
    target: Target,
    bar: ProgressBar,
}

/// Those of the sorted `ids` whose paths lie under `id`.
fn blocks_under<'a>(
    ids: &'a [BlockId],
    id: &BlockId,
) -> impl Iterator<Item = &'a BlockId> + use<'a> {
    let folder = format!("{id}/");
    let from = ids.partition_point(|other| other.as_str() < folder.as_str());
    let under = ids[from..].iter().take_while(move |it| it.as_str().starts_with(&folder));
    under.filter(|other| SafePath::new(other.as_str()).is_ok())
}

/// Where a file and a folder have one name, the blocks of whichever was imported earlier.
fn replaced_blocks(engine: &Engine, ids: &[BlockId]) -> HashSet<BlockId> {
    let imported_at = |id| {
        engine
            .metadata(id)
            .map(|metadata| Imported::of_metadata(&metadata.unwrap_or_default()).imported_at)
    };
    let mut replaced = HashSet::new();
    for id in ids.iter().filter(|id| blocks_under(ids, id).next().is_some()) {
        let folder = blocks_under(ids, id)
            .try_fold(None, |newest, id| imported_at(id).map(|it| it.max(newest)));
        // A damaged block may be the newest, so then none is left out, and the copy reports it.
        let (Ok(file), Ok(folder)) = (imported_at(id), folder) else { continue };
        match (file, folder) {
            (file, Some(folder)) if file < Some(folder) => _ = replaced.insert(id.clone()),
            (Some(file), folder) if Some(file) > folder => {
                replaced.extend(blocks_under(ids, id).cloned())
            }
            _ => {}
        }
    }
    replaced
}

impl<'a> Transfer for Export<'a> {
    type Item = &'a BlockId;

    fn size(&self, id: &&BlockId) -> io::Result<u64> {
        Ok(self.engine.size(id)?.ok_or(io::ErrorKind::NotFound)?)
    }

    fn copy(&self, id: &&BlockId) -> io::Result<Copied> {
        let path = SafePath::new(&id.as_str()[self.prefix.len()..])?;
        let mut reader = self.engine.reader(id)?.ok_or(io::ErrorKind::NotFound)?;
        let (size, mut imported) = (reader.size(), Imported::of_metadata(reader.metadata()));
        imported.modes = imported.modes.subtree(self.prefix.matches('/').count());
        if path.is_dir() {
            if size > 0 {
                return Err(io::Error::other("its id ends in a slash, but it is not empty"));
            }
            return self.target.create_dir(path, &imported).map(|()| Copied::EmptyDir);
        }
        if let Some(other) = blocks_under(self.ids, id).next() {
            return Err(io::Error::other(format!("block {other:?} needs a directory there")));
        }
        if imported.is_link {
            let mut target = Vec::new();
            reader.take(MAX_LINK_BYTES).read_to_end(&mut target)?;
            return self.target.create_link(path, &imported, &target).map(|()| Copied::Link);
        }
        self.target.write_file(path, &imported, |file| {
            copy::out_of_block(&mut reader, size, file, &self.bar)
        })?;
        Ok(Copied::File(size))
    }
}
