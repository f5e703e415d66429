//! Looking at a store's directories before the engine is planned: whether they hold a cache, and
//! which of them it must start without.

use std::path::PathBuf;
use std::thread;

use tokio::sync::oneshot;

use super::launcher::cannot_spawn;
use crate::Result;
use crate::disk::remembered_quota;
use crate::engine::Config;
use crate::engine::config::host::{self, Host};
use crate::engine::config::plan::Plan;
use crate::io::{Claim, ClaimKind, STORE_FOLDER, outside};
use crate::shard::shard_panicked;
use crate::stats::{Finding, FindingKind};

/// The plan for `config`, and a finding for each directory that it leaves out. Only a cache leaves
/// any out, and never all: then the open fails, and says why.
pub(crate) async fn plan(mut config: Config, host: &Host) -> Result<(Plan, Vec<Finding>)> {
    let plan = Plan::new(config.clone(), host, None)?;
    let (dirs, kind, access) = (plan.dirs.clone(), plan.claim_kind(), plan.settings.access);
    if kind == ClaimKind::Scratch {
        return Ok((plan, Vec::new()));
    }
    let (may_lose_dirs, (report, probed)) = (config.cache && dirs.len() > 1, oneshot::channel());
    // A dying disk can take long to answer, which must not hold up the caller's executor.
    let probe = move || {
        host::survive_file_size_limit();
        let quota_in =
            |dir: &PathBuf| remembered_quota(&dir.join(STORE_FOLDER), outside::read_start);
        let fault_of = |dir: &PathBuf| may_lose_dirs.then(|| Claim::fault_of(dir, kind, access))?;
        let _ = report.send((
            Vec::from_iter(dirs.iter().map(quota_in)),
            Vec::from_iter(dirs.iter().map(fault_of)),
        ));
    };
    let prober =
        thread::Builder::new().name("blockyard".to_owned()).spawn(probe).map_err(cannot_spawn)?;
    let (remembered, faults) = probed.await.map_err(|_| shard_panicked())?;
    // It has ended, and must not count against a limit on threads.
    let _ = prober.join();
    if faults.iter().all(Option::is_some) {
        return Ok((plan, Vec::new()));
    }
    let quota = remembered.iter().flatten().max().map(|&(_, quota)| quota);
    let of_lost_dirs = remembered.iter().zip(&faults).filter(|(_, fault)| fault.is_some());
    let lost_dirs_epoch = of_lost_dirs.filter_map(|(it, _)| it.map(|(epoch, _)| epoch)).max();
    let mut lost = Vec::new();
    config.dirs.clear();
    for (dir, fault) in plan.dirs.into_iter().zip(faults) {
        let Some(fault) = fault else {
            config.dirs.push(dir);
            continue;
        };
        let detail = format!("{}; the cache has started without it", fault.reason());
        let finding = Finding::new(FindingKind::LostDirectory, &dir, detail);
        tracing::warn!(%finding, "a directory is lost");
        lost.push(finding);
    }
    let mut plan = Plan::new(config, host, quota)?;
    plan.settings.disk.lost_dirs_epoch = lost_dirs_epoch.unwrap_or(0);
    Ok((plan, lost))
}
