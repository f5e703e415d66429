use std::io::Write;

use anyhow::{Result, ensure};

use crate::output::{self, count, printable};
use crate::store::StoreArgs;

/// List block ids, sorted, one a line
///
/// An id that holds a control character or starts with a double quote is printed in double quotes,
/// with backslash escapes.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard ls --dir store
  blockyard ls --dir store --null rdd_7_ | xargs -0 -n1 blockyard get --dir store --")]
pub struct Args {
    /// Only the ids that start with this
    prefix: Option<String>,

    /// Print ids exactly, each ended by a NUL byte
    #[arg(short = '0', long)]
    null: bool,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { prefix, null, store }: Args) -> Result<()> {
    // The store is closed before anything is printed, so the next command in a pipe can open it.
    let ids = store.read(|engine| Ok(engine.list(&prefix.unwrap_or_default())?))?;
    let (mut out, mut left_out) = (output::stdout(), 0);
    for id in &ids {
        if !null {
            writeln!(out, "{}", printable(id.as_str()))?;
        } else if id.as_str().contains('\0') {
            output::tell(format_args!("skipped {id:?}: its NUL byte would make it two ids"));
            left_out += 1;
        } else {
            write!(out, "{id}\0")?;
        }
    }
    out.flush()?;
    ensure!(left_out == 0, "could not list {}", count(left_out, "block"));
    Ok(())
}
