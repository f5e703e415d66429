//! Starting a cache without the directories that cannot be used.

use std::thread;

use tokio::sync::oneshot;

use super::Config;
use super::host::Host;
use super::launcher::cannot_spawn;
use super::plan::Plan;
use crate::Result;
use crate::io::Claim;
use crate::shard::shard_panicked;
use crate::stats::{Finding, FindingKind};

/// The plan for `config`, and a finding for each directory that it leaves out. Only a cache leaves
/// any out, and never all: then the open fails, and says why.
pub(super) async fn plan_around(mut config: Config, host: &Host) -> Result<(Plan, Vec<Finding>)> {
    let plan = Plan::new(config.clone(), host)?;
    if !config.cache || plan.dirs.len() == 1 {
        return Ok((plan, Vec::new()));
    }
    let (dirs, tenure, (report, faults)) = (plan.dirs.clone(), plan.tenure(), oneshot::channel());
    // A dying disk can take long to answer, which must not hold up the caller's executor.
    let probe =
        move || report.send(Vec::from_iter(dirs.iter().map(|it| Claim::fault_of(it, tenure))));
    thread::Builder::new().name("blockyard".to_owned()).spawn(probe).map_err(cannot_spawn)?;
    let faults = faults.await.map_err(|_| shard_panicked())?;
    if faults.iter().all(Option::is_some) {
        return Ok((plan, Vec::new()));
    }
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
    Ok((Plan::new(config, host)?, lost))
}
