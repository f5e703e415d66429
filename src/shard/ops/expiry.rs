//! Reclaiming blocks whose time to live has ended. Reads check for themselves.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_lite::future::yield_now;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use crate::io::Clock;
use crate::shard::budget::Spiller;
use crate::shard::request::Target;
use crate::shard::state::Shard;
use crate::{BlockId, Error};

/// Blocks are reclaimed in batches this far apart at least.
const SHORTEST_WAIT_MILLIS: u64 = 1000;
/// The time of day can jump, and timers do not follow it.
const LONGEST_WAIT_MILLIS: u64 = 60_000;
/// Expiry yields to the shard's other work after this many blocks.
const BATCH: usize = 256;

/// Says when to reclaim. A shard with no block that expires has no timer.
#[derive(Default)]
pub(in crate::shard) struct Alarm(Option<Setting>);

struct Setting {
    /// The earliest expiry that it has been told of, and the time of day when it rings.
    expiry: u64,
    rings_at: u64,
    sleep: LocalBoxFuture<'static, ()>,
}

impl Alarm {
    pub fn poll(&mut self, shard: &Shard, clock: &dyn Clock, cx: &mut Context<'_>) -> Poll<()> {
        let is_writable = !shard.settings.disk.is_read_only;
        let on_disk = shard.disk.index.next_expiry().filter(|_| is_writable);
        let Some(expiry) = on_disk.into_iter().chain(shard.memory.borrow().next_expiry()).min()
        else {
            self.0 = None;
            return Poll::Pending;
        };
        let setting = match &mut self.0 {
            Some(setting) if setting.expiry <= expiry => setting,
            setting => {
                let now = shard.shared.calendar.now();
                let wait =
                    expiry.saturating_sub(now).clamp(SHORTEST_WAIT_MILLIS, LONGEST_WAIT_MILLIS);
                let (rings_at, sleep) = match setting.take() {
                    Some(old) if old.rings_at <= now + wait => (old.rings_at, old.sleep),
                    _ => (now + wait, clock.sleep(Duration::from_millis(wait))),
                };
                setting.insert(Setting { expiry, rings_at, sleep })
            }
        };
        ready!(setting.sleep.poll_unpin(cx));
        self.0 = None;
        Poll::Ready(())
    }
}

/// Removes one shard's expired blocks.
#[derive(Clone, Copy)]
pub(in crate::shard) struct Expirer<'s> {
    pub shard: &'s Shard,
    pub spiller: &'s Spiller<'s>,
}

impl Expirer<'_> {
    /// Removes the blocks that have expired by now.
    pub async fn expire(&self) {
        let now = self.shard.shared.calendar.now();
        self.expire_on_disk(now).await;
        self.expire_in_memory(now).await;
        self.spiller.dispose().await;
    }

    pub async fn expire_on_disk(&self, now: u64) {
        if self.shard.settings.disk.is_read_only {
            return;
        }

        loop {
            match self.shard.disk.writer.expire_some(now, |id| self.note_expired(id)).await {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return self.note_not_expired(&error),
            }
        }
    }

    /// Removes the block if it has expired, before a caller learns that it is absent. It then stays
    /// absent after a restart, whatever the clock says. The caller holds the key lock.
    pub async fn remove_if_expired(&self, target: &Target) {
        if self.shard.disk.index.holds_expired(&target.id)
            && self.shard.disk.is_persistent()
            && !self.shard.settings.disk.is_read_only
        {
            match Box::pin(self.shard.disk.writer.remove_expired(&target.id)).await {
                Ok(true) => self.note_expired(&target.id),
                Ok(false) => {}
                Err(error) => self.note_not_expired(&error),
            }
        }
    }

    fn note_expired(&self, id: &BlockId) {
        self.shard.remove_from_memory(self.shard.shared.hash(id.as_str()), id);
        self.shard.count(|stats| stats.expirations += 1);
    }

    fn note_not_expired(&self, error: &Error) {
        tracing::warn!(%error, "expired blocks stay on disk for now");
        self.shard.disk.count_error(error);
    }

    async fn expire_in_memory(&self, now: u64) {
        for number in 1.. {
            let Some(id) = self.shard.memory.borrow().first_expired(now) else { break };
            // The block may be on its way to the disk.
            let hash = self.shard.shared.hash(id.as_str());
            let _guard = self.shard.locks.lock(hash).await;
            let expiry = self.shard.shared.hits.inspect(hash, id.as_str(), |it| it.expires_at());
            if expiry.flatten().is_some_and(|expiry| expiry <= now) {
                self.shard.remove_from_memory(hash, &id);
                let was_last_copy = self.shard.disk.index.version_of(&id).is_none();
                self.shard.count(|stats| stats.expirations += u64::from(was_last_copy));
            }
            if number % BATCH == 0 {
                yield_now().await;
            }
        }
    }
}
