use std::path::PathBuf;

use anyhow::{Result, ensure};
use blockyard::stats::FindingKind;
use blockyard::{Config, ErrorKind};

use crate::output::{self, count};
use crate::progress;
use crate::store::{StoreArgs, with_engine};

/// Remove the blocks that are corrupt, and mend the store's own records
///
/// It prints a line for each loss and each mended fault, and accepts records that are lost, so that
/// the store opens again. A block that the device cannot read may be intact, so it stays and fails
/// the command, until `rm` gives it up.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard repair --dir store
  blockyard repair --dir /mnt/a --dir /mnt/c --retire /mnt/b")]
pub struct Args {
    /// Give up a dead directory for good, named by the path that it had. Its blocks are lost, and so
    /// are its removals, which can bring back older versions from the other directories
    #[arg(long, value_name = "DIR")]
    retire: Vec<PathBuf>,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { retire, store }: Args) -> Result<()> {
    let config = retire.iter().fold(store.existing()?.allow_lost_records(true), Config::retire_dir);
    with_engine(config, |engine| {
        let bar = progress::steps("repair", engine.stats()?.blocks());
        let report = engine.repair(|so_far| bar.set_position(so_far.blocks))?;
        drop(bar);
        let (unreadable, removed): (Vec<_>, Vec<_>) =
            report.damaged.iter().partition(|it| it.kind() == ErrorKind::Lost);
        let mut lines: Vec<_> = removed.iter().map(|it| format!("lost: {it}")).collect();
        lines.extend(unreadable.iter().map(|it| format!("unreadable: {it}")));
        lines.extend(report.findings.iter().map(|finding| match finding.kind {
            FindingKind::LostRecords => format!("lost: {finding}"),
            _ => format!("mended: {finding}"),
        }));
        let removed = removed.len() as u64;
        lines.push(format!("{} kept, {removed} removed", count(report.blocks - removed, "block")));
        let printed = output::print(lines.join("\n"));
        ensure!(
            unreadable.is_empty(),
            "the device cannot read {}; try again, or give each up with `blockyard rm`",
            count(unreadable.len() as u64, "block")
        );
        Ok(printed?)
    })
}
