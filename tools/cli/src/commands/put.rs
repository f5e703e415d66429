use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use blockyard::{BlockId, PutOptions, StorageLevel};
use indicatif::ProgressBar;

use crate::modes::Modes;
use crate::store::StoreArgs;
use crate::{copy, progress, time};

/// Store a file, or stdin, as one block
///
/// It replaces any block with that id atomically, and creates the store if there is none. The block
/// is durable once the command succeeds. A file that changes while it is read is not stored.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard put --dir store report report.pdf
  tar -c photos | blockyard put --dir store photos.tar")]
pub struct Args {
    /// The block's id: any text of 1 to 1,024 bytes
    id: BlockId,

    /// The file to store; - is stdin
    #[arg(default_value = "-")]
    file: PathBuf,

    /// Have the block expire after this time, such as 90s, 12h or 30days
    #[arg(long, value_name = "TIME", value_parser = parse_ttl)]
    ttl: Option<Duration>,

    #[command(flatten)]
    store: StoreArgs,
}

fn parse_ttl(text: &str) -> Result<Duration, &'static str> {
    time::parse(text)
        .filter(|ttl| !ttl.is_zero())
        .ok_or("it must be a time above 0 with a unit, such as 90s")
}

pub fn run(Args { id, file, ttl, store }: Args) -> Result<()> {
    let (name, source) = match file.to_str() {
        Some("-") => ("stdin".to_owned(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        _ => (format!("{file:?}"), File::open(&file)),
    };
    let source = source.with_context(|| format!("cannot open {name}"))?;
    let metadata = source.metadata()?;
    ensure!(!metadata.is_dir(), "{name} is a directory; use `blockyard import` for a tree");
    let mut options =
        ttl.into_iter().fold(PutOptions::new(StorageLevel::DiskOnly), PutOptions::ttl);
    if metadata.is_file() {
        options = options.metadata(Modes::new(metadata.mode(), &[]).to_string());
    }
    store.open_or_create(|engine| {
        let bar = match source.is_terminal() {
            true => ProgressBar::hidden(),
            false => progress::bytes("put", metadata.is_file().then_some(metadata.len())),
        };
        copy::into_block(engine, &id, (&source, &metadata), options, &bar)
            .with_context(|| format!("cannot store {name}"))?;
        Ok(())
    })
}
