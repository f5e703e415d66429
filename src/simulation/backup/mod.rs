//! Backups on the simulated machine: `trials` under generated work, and `cases` with exact outcomes.

mod cases;
mod trials;

use std::collections::BTreeMap;

use super::process::Process;
use crate::io::sim::{Crash, Machine};
use crate::io::{Access, Root};
use crate::{Backup, Config, Engine, Result, SyncMode};

const DEST: &str = "/backup";

/// Each block's bytes and metadata.
type Blocks = BTreeMap<String, (Vec<u8>, Vec<u8>)>;

async fn back_up(engine: &Engine, machine: &Machine) -> Result<Backup> {
    machine.mount(DEST.as_ref());
    let root = Root { path: DEST.into(), ..engine.shared().roots()[0].clone() };
    engine.back_up_to(|| Ok((root, Access::Private, None))).await
}

fn backup_config() -> Config {
    let config = Config::new().dir(DEST).shards(2).memory(1 << 20).segment_size(64 << 10);
    config.persistent(SyncMode::OnFlush).create_if_missing(false)
}

/// Opens the backup on a copy of `machine`, verifies it, and reads all of it.
fn restore(machine: &Machine, is_read_only: bool) -> Result<Blocks> {
    let machine = machine.after(Crash::Kill, 0);
    if is_read_only {
        machine.forbid_changes();
    }
    let mut process = Process::start(&machine, backup_config().read_only(is_read_only), 1);
    let (opened, stopped) = (process.opened(), process.stopped());
    let blocks = process.finish_in_no_time(async |engine| {
        opened.await?;
        let mut report = engine.verify(|_| ()).await.unwrap();
        // A crash can tear a copy of the manifest.
        report.findings.retain(|finding| !super::model::is_manifest(&finding.path));
        assert!(report.damaged.is_empty() && report.findings.is_empty(), "{report:?}");
        let mut blocks = Blocks::new();
        for id in engine.list("").await.unwrap() {
            let block = engine.get(&id).await.unwrap().expect("the clock stands still");
            blocks.insert(id.to_string(), (block.to_vec(), block.metadata().to_vec()));
        }
        Ok(blocks)
    })?;
    process.finish(async |_| stopped.await).unwrap();
    Ok(blocks)
}
