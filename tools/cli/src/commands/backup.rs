use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressFinish};

use crate::store::StoreArgs;
use crate::{output, size};

/// Copy the store to another directory, or bring that copy up to date
///
/// The backup is a store: give it to any command as --dir. Only new files are copied, each checked
/// on the way, and an interrupted backup leaves the last one. It changes nothing in the store, which
/// may be on a read-only mount. A program that is writing the store must call Engine::backup itself.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard backup --dir store /mnt/backup/store
  blockyard backup --dir /mnt/a --dir /mnt/b /mnt/backup/store")]
pub struct Args {
    /// The directory of the backup, which is created if need be
    dest: PathBuf,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { dest, store }: Args) -> Result<()> {
    let backup = store.read(|engine| {
        let spinner = ProgressBar::new_spinner().with_finish(ProgressFinish::AndClear);
        spinner.set_message("backup");
        spinner.enable_steady_tick(Duration::from_millis(100));
        engine.backup(&dest).context("the backup failed")
    })?;
    let [copied, total] = [backup.copied_bytes, backup.total_bytes].map(size::show);
    Ok(output::print(format!("{copied} copied, {total} in the backup"))?)
}
