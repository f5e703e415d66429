//! Operations on the store as a whole.

use futures_util::{StreamExt, stream};
use tracing::{Instrument, debug_span};

use crate::engine::Engine;
use crate::engine::stats::gather::merge;
use crate::shard::{Request, Weight};
use crate::stats::Finding;
use crate::{Error, Result};

/// Blocks checked at once: enough to keep a device's queue full.
const VERIFY_DEPTH: usize = 64;

/// What [`Engine::verify`] has checked and found.
///
/// ```
/// # use blockyard::{Config, Engine, StorageLevel};
/// # #[tokio::main] async fn main() -> blockyard::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// engine.put("a", "bytes", StorageLevel::DiskOnly).await?;
/// let report = engine.verify(|so_far| println!("{} blocks", so_far.blocks)).await?;
/// assert!(report.damaged.is_empty() && report.bytes == 5);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    /// Blocks checked, damaged ones included.
    pub blocks: u64,
    /// The total size of the intact ones.
    pub bytes: u64,
    /// An error for each block that cannot be read. [`Error::block`] names it.
    pub damaged: Vec<Error>,
    /// Faults in the store's own bookkeeping, with those found at open.
    pub findings: Vec<Finding>,
}

impl Engine {
    /// Waits until earlier puts and removes have reached the device, and on a persistent store
    /// until they are durable. It reports any write that has failed.
    pub async fn flush(&self) -> Result<()> {
        self.ask_all(Request::Flush).instrument(debug_span!("flush")).await.map(drop)
    }

    /// Frees all disk space that is worth it: it compacts every segment that is a sixteenth garbage,
    /// and merges small ones. Compaction also runs by itself, but leaves more.
    pub async fn compact(&self) -> Result<()> {
        self.ask_all(Request::Compact).await.map(drop)
    }

    /// Reads every block on disk and the records that describe them, and checks their checksums.
    /// `progress` is called after each block. Damage is in the result, not an error.
    pub async fn verify(&self, progress: impl FnMut(&Verification)) -> Result<Verification> {
        self.check(false, progress).await
    }

    /// Verifies the store, removes each block that is [`Corrupt`](crate::ErrorKind::Corrupt) in two
    /// reads, rewrites damaged bookkeeping, and accepts [lost records](crate::Config::allow_lost_records).
    /// The result lists what was lost and mended.
    ///
    /// A block that the device cannot read is listed as [`Lost`](crate::ErrorKind::Lost) and stays,
    /// since it may be intact. [`remove`](Self::remove) gives it up.
    ///
    /// It fails if a directory has stopped working: that one must be brought back, or
    /// [retired](crate::Config::retire_dir).
    pub async fn repair(&self, progress: impl FnMut(&Verification)) -> Result<Verification> {
        // A backup would keep the damaged segments from being deleted.
        let _turn = self.shared().backups.lock().await;
        let report = self.check(true, progress).await?;
        self.flush().await.map(|()| report)
    }

    async fn check(
        &self,
        repair: bool,
        mut progress: impl FnMut(&Verification),
    ) -> Result<Verification> {
        let mut report = Verification::default();
        let checks = stream::iter(self.list("").await?).map(|id| {
            let (mailbox, target) = self.shared().route(id);
            mailbox.call(Weight::Read, |reply| Request::Verify { target, repair, reply })
        });
        let mut checks = checks.buffer_unordered(VERIFY_DEPTH);
        while let Some(outcome) = checks.next().await {
            match outcome {
                Ok(None) => continue,
                Ok(Some(size)) => report.bytes += size,
                Err(error) if error.is_damage() => report.damaged.push(error),
                Err(error) => return Err(error),
            }
            report.blocks += 1;
            progress(&report);
        }
        report.damaged.sort_by(|a, b| a.block().cmp(&b.block()));
        // After the blocks, so that a repair has no unreadable one left to move.
        let audit = if repair { Request::Repair } else { Request::Audit };
        report.findings = merge(self.ask_all(audit).await?);
        Ok(report)
    }
}
