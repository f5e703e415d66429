use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use blockyard::BlockId;
use indicatif::ProgressBar;

use crate::store::StoreArgs;
use crate::{copy, progress};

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

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { id, file, store }: Args) -> Result<()> {
    let (name, source) = match file.to_str() {
        Some("-") => ("stdin".to_owned(), io::stdin().as_fd().try_clone_to_owned().map(File::from)),
        _ => (format!("{file:?}"), File::open(&file)),
    };
    let source = source.with_context(|| format!("cannot open {name}"))?;
    let metadata = source.metadata()?;
    ensure!(!metadata.is_dir(), "{name} is a directory; use `blockyard import` for a tree");
    store.open_or_create(|engine| {
        let bar = match source.is_terminal() {
            true => ProgressBar::hidden(),
            false => progress::bytes("put", metadata.is_file().then_some(metadata.len())),
        };
        copy::into_block(engine, &id, (&source, &metadata), &[], &bar)
            .with_context(|| format!("cannot store {name}"))?;
        Ok(())
    })
}
