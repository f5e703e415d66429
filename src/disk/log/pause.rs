//! Stopping all of a shard's appends for a moment, so that a backup can cut every shard at one instant.

use tokio::sync::MutexGuard;

use super::Log;
use crate::Result;

/// Dropping it lets claims and appends go on.
pub(in crate::disk) struct Pause<'a> {
    log: &'a Log,
    append_locks: Vec<MutexGuard<'a, ()>>,
}

impl Log {
    /// Makes every put wait for the shard, and waits until those that have returned are appended. Appends
    /// must go on meanwhile, since such a put may be queued behind another change of its id.
    pub(in crate::disk) async fn stop_claims(&self) -> Pause<'_> {
        self.changes.iter().for_each(|log_writer| log_writer.grant.suspend());
        let pause = Pause { log: self, append_locks: Vec::new() };
        for log_writer in &self.changes {
            log_writer.grant.wait_until_redeemed().await;
        }
        pause
    }
}

impl Pause<'_> {
    /// Starts to seal every open segment. An append then needs a new one, which waits for the pause to end.
    pub async fn retire_segments(&mut self) -> Result<()> {
        for log_writer in self.log.writers() {
            self.append_locks.push(log_writer.lock_appends().await);
        }
        self.log.writers().try_for_each(|log_writer| log_writer.retire_segment())
    }
}

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.log.changes.iter().for_each(|log_writer| log_writer.grant.resume());
    }
}
