use anyhow::{Result, ensure};
use blockyard::BlockId;
use clap::builder::NonEmptyStringValueParser;

use crate::output::{self, count};
use crate::store::StoreArgs;

/// Remove blocks
///
/// An id that names no block is reported and fails the command. The others are still removed.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard rm --dir store report photos.tar
  blockyard rm --dir store --prefix logs/")]
pub struct Args {
    /// The blocks' ids
    #[arg(value_name = "ID", required_unless_present = "prefix")]
    ids: Vec<BlockId>,

    /// Remove every block whose id starts with this, in place of named ones
    #[arg(long, conflicts_with = "ids", value_parser = NonEmptyStringValueParser::new())]
    prefix: Option<String>,

    /// Ignore ids, or a prefix, that name no block
    #[arg(short, long)]
    force: bool,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { mut ids, prefix, force, store }: Args) -> Result<()> {
    if let Some(prefix) = prefix {
        let removed = store.open(|engine| Ok(engine.remove_prefix(&prefix)?))?;
        ensure!(removed > 0 || force, "no block's id starts with {prefix:?}");
        output::tell(format_args!("removed {}", count(removed, "block")));
        return Ok(());
    }
    ids.sort_unstable();
    ids.dedup();
    store.open(|engine| {
        let mut missing = 0;
        for id in &ids {
            if !engine.remove(id)? && !force {
                output::tell(format_args!("there is no block {id:?}"));
                missing += 1;
            }
        }
        ensure!(missing == 0, "could not remove {}", count(missing, "block"));
        Ok(())
    })
}
