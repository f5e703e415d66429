//! Putting the shards' reports together.

use crate::engine::Engine;
use crate::shard::{Answer, Report, Request, Shared, Weight};
use crate::stats::{DirStats, DiskUsage, Finding, IoPath, Latency};
use crate::{Error, Result, Stats};

impl Engine {
    /// Usage, counters and latency for the engine, each shard and each directory. It is cheap enough
    /// to ask every second, and does not wait in a full queue.
    pub async fn stats(&self) -> Result<Stats> {
        self.shared().pass_fences().await;
        gather(self.shared()).await
    }
}

pub(crate) async fn gather(shared: &Shared) -> Result<Stats> {
    let mut answers = Vec::new();
    for mailbox in shared.mailboxes() {
        answers.push(mailbox.send(Weight::Exempt, Request::Stats).await);
    }
    let reports = Answer::all(answers).await.into_iter().collect::<Result<_>>()?;
    Ok(assemble(shared, reports))
}

/// `reports` has one for each shard, in order.
pub(crate) fn assemble(shared: &Shared, reports: Vec<Report>) -> Stats {
    let store = shared.opened();
    let dirs = shared.roots().iter().enumerate().map(|(dir, root)| {
        let usage = reports.iter().map(|report| report.stats.dirs[dir]);
        let [read_latency, sync_latency] = std::array::from_fn(|kind| {
            Latency::merged(reports.iter().map(|report| &report.dir_latency[dir][kind]))
        });
        DirStats {
            path: root.path.clone(),
            direct_io: root.direct_io,
            usage: usage.fold(DiskUsage::default(), DiskUsage::plus),
            reserve_bytes: store.map_or(0, |store| store.dirs.reserve_bytes(dir)),
            failure: store.and_then(|store| store.dirs.failure(dir)).map(Error::to_string),
            read_latency,
            sync_latency,
        }
    });
    let all_rings = reports.iter().all(|report| report.info.io == IoPath::Uring);
    let findings = reports.iter().map(|report| report.findings.clone());
    let mut stats = Stats {
        io: if all_rings { IoPath::Uring } else { IoPath::Blocking },
        io_fallback: reports.iter().find_map(|report| report.info.io_fallback.clone()),
        memory_budget: shared.ledger.budget(),
        memory_used: shared.ledger.used(),
        writer_bytes: shared.writer_buffers.used(),
        memory_hits: reports.iter().map(|report| report.stats.memory_hits).sum(),
        disk_quota: shared
            .settings()
            .disk
            .quota
            .map(|at_open| store.map_or(at_open, |it| it.dirs.quota())),
        disk_used: store.map_or(0, |store| store.dirs.used_bytes()),
        dirs: dirs.collect(),
        findings: merge(findings.chain([shared.lost_dirs.clone()])),
        streams: shared.tracking.lock().as_ref().map(|stats| stats()),
        shards: reports.into_iter().map(|report| report.stats).collect(),
    };
    for (shard, mailbox) in stats.shards.iter_mut().zip(shared.mailboxes()) {
        shard.waiting = mailbox.waiting() as u64;
    }
    stats
}

/// Shards that share a file report the same findings about it.
pub(crate) fn merge(per_shard: impl IntoIterator<Item = Vec<Finding>>) -> Vec<Finding> {
    let mut findings: Vec<_> = per_shard.into_iter().flatten().collect();
    findings.sort_by(|a, b| (&a.path, &a.detail).cmp(&(&b.path, &b.detail)));
    findings.dedup();
    findings
}
