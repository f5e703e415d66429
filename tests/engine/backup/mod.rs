//! Backups of a running store.

mod places;
mod under_load;

use std::path::Path;

use blockyard::blocking::Engine;
use blockyard::{Config, SyncMode};

use crate::support::{open, small};

fn store_in(dir: &Path) -> Config {
    small().dir(dir).persistent(SyncMode::OnFlush).pack_below(100_000)
}

#[track_caller]
fn open_verified(config: Config) -> Engine {
    let engine = open(config.create_if_missing(false));
    let report = engine.verify(|_| ()).unwrap();
    assert!(report.damaged.is_empty() && report.findings.is_empty(), "{report:?}");
    engine
}
