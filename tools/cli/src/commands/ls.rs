use std::io::Write;

use anyhow::{Result, ensure};
use blockyard::{BlockId, BlockStatus};

use crate::describe;
use crate::output::{self, count, printable, printable_json};
use crate::store::StoreArgs;

/// List block ids, sorted, one a line
///
/// An id that holds a control character or starts with a double quote is printed in double quotes,
/// with backslash escapes.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard ls --dir store -l logs/
  blockyard ls --dir store --null rdd_7_ | xargs -0 -n1 blockyard get --dir store --")]
pub struct Args {
    /// Only the ids that start with this
    prefix: Option<String>,

    /// Print ids exactly, each ended by a NUL byte
    #[arg(short = '0', long)]
    null: bool,

    /// Put each block's size in bytes and its expiry before its id
    #[arg(short, long, conflicts_with_all = ["null", "json"])]
    long: bool,

    /// Print a JSON object for each block, one a line
    #[arg(long, conflicts_with = "null")]
    json: bool,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { prefix, null, long, json, store }: Args) -> Result<()> {
    // The store is closed before anything is printed, so the next command in a pipe can open it.
    let prefix = prefix.unwrap_or_default();
    match long || json {
        true => print_blocks(
            &store.read(|engine| {
                Ok(engine.list_from(&prefix, "").collect::<Result<Vec<_>, _>>()?)
            })?,
            json,
        ),
        false => print_ids(&store.read(|engine| Ok(engine.list(&prefix)?))?, null),
    }
}

fn print_blocks(blocks: &[(BlockId, BlockStatus)], json: bool) -> Result<()> {
    let width = blocks.iter().map(|(_, status)| status.size).max().unwrap_or(0).to_string().len();
    let mut out = output::stdout();
    for (id, status) in blocks {
        if json {
            writeln!(out, "{}", printable_json(describe::as_json(id, status)))?;
        } else {
            let expiry = describe::expiry(status).unwrap_or("-".to_owned());
            writeln!(out, "{:width$}  {expiry:20}  {}", status.size, printable(id.as_str()))?;
        }
    }
    Ok(out.flush()?)
}

fn print_ids(ids: &[BlockId], null: bool) -> Result<()> {
    let (mut out, mut left_out) = (output::stdout(), 0);
    for id in ids {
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
