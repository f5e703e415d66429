use anyhow::{Result, ensure};
use blockyard::stats::{Finding, FindingKind};

use crate::output::{self, count};
use crate::store::{StoreArgs, with_engine};
use crate::{progress, size};

/// Read the whole store and check every checksum
///
/// It prints a line for each damaged block and each fault in the store's own records, and fails if
/// there is any. Writes that a crash cut short are noted, but are not damage. It changes nothing.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard verify --dir store
  blockyard verify --dir /mnt/a --dir /mnt/b > damage.txt")]
pub struct Args {
    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { store }: Args) -> Result<()> {
    let config = store.existing()?.read_only(true).allow_lost_records(true);
    let report = with_engine(config, |engine| {
        let bar = progress::steps("verify", engine.stats()?.blocks());
        Ok(engine.verify(|so_far| bar.set_position(so_far.blocks))?)
    })?;
    let is_fault = |finding: &&Finding| finding.kind != FindingKind::TornTail;
    let mut lines: Vec<_> = report.damaged.iter().map(|it| format!("damaged: {it}")).collect();
    lines.extend(report.findings.iter().map(|finding| {
        format!("{}: {finding}", if is_fault(&finding) { "fault" } else { "note" })
    }));
    let damaged = report.damaged.len() as u64;
    lines.push(format!(
        "{} intact, {}",
        count(report.blocks - damaged, "block"),
        size::show(report.bytes)
    ));
    // Damage fails the command even if the reader of stdout has gone.
    let printed = output::print(lines.join("\n"));
    let faults = report.findings.iter().filter(is_fault).count() as u64;
    ensure!(
        damaged + faults == 0,
        "found {} and {} in the store's records",
        count(damaged, "damaged block"),
        count(faults, "fault")
    );
    Ok(printed?)
}
