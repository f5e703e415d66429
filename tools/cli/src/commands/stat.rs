use anyhow::{Context, Result};
use blockyard::BlockId;

use crate::output::{self, printable, printable_json};
use crate::store::StoreArgs;
use crate::{describe, size};

/// Show a block's size, level, expiry and metadata
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard stat --dir store report
  blockyard stat --dir store report --json | jq .size")]
pub struct Args {
    /// The block's id
    id: BlockId,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { id, json, store }: Args) -> Result<()> {
    let found = store.read(|engine| Ok(engine.status(&id)?.zip(engine.metadata(&id)?)))?;
    let (status, metadata) = found.with_context(|| format!("there is no block {id:?}"))?;
    let text = str::from_utf8(&metadata).ok();
    let hex = String::from_iter(metadata.iter().map(|byte| format!("{byte:02x}")));
    if json {
        let mut fields = describe::as_json(&id, &status);
        (fields["metadata"], fields["metadata_hex"]) = (text.into(), hex.into());
        return Ok(output::print(printable_json(format_args!("{fields:#}")))?);
    }
    let lines = [
        format!("id        {}", printable(id.as_str())),
        format!("size      {} ({})", status.size, size::show(status.size)),
        format!("level     {}", describe::level(&status)),
        format!("expires   {}", describe::expiry(&status).as_deref().unwrap_or("never")),
        format!("metadata  {}", text.map_or(format!("0x{hex}").into(), printable)),
    ];
    Ok(output::print(lines.join("\n").trim_end())?)
}
