use anyhow::Result;
use blockyard::blocking::Engine;

use crate::store::StoreArgs;
use crate::{output, size};

/// Free the disk space of removed and replaced blocks
///
/// A store frees most of it by itself. This rewrites every segment that is a sixteenth garbage or
/// more, merges small ones, and prints the store's size before and after.
#[derive(clap::Args)]
#[command(after_help = "\
Example:
  blockyard compact --dir store")]
pub struct Args {
    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { store }: Args) -> Result<()> {
    let used = |engine: &Engine| engine.stats().map(|stats| size::show(stats.disk_used));
    let (before, after) = store.open(|engine| {
        let before = used(engine)?;
        engine.compact()?;
        Ok((before, used(engine)?))
    })?;
    Ok(output::print(format!("{before} before, {after} after"))?)
}
