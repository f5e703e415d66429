//! Space in a log's open segment that callers may claim for puts that do not wait for the shard.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crossbeam_utils::CachePadded;
use tokio::sync::Notify;

use super::batch::lone_frame_len;
use crate::arena::PAGE;
use crate::limits::shard_share;

/// The most that is promised at once, which bounds the memory of the puts that have claimed it.
const MAX_PROMISED_BYTES: usize = 8 << 20;

/// The callers' side of a grant.
#[derive(Clone, Default)]
pub(in crate::disk) struct Allowance(Arc<CachePadded<AtomicU64>>);

/// The log writer's side. The log writer keeps all that is promised free in its open segment, so
/// appending a put that has claimed some cannot fail.
pub(super) struct Grant {
    most: u64,
    pub allowance: Allowance,
    /// What is still allowed, and what has been claimed and not yet appended.
    promised: Cell<u64>,
    /// It is not renewed meanwhile, and tells `redeemed` of each claim that is appended.
    is_suspended: Cell<bool>,
    redeemed: Notify,
}

/// The most that a body can take: a frame of its own, and a page of the segment's index.
pub(in crate::disk) fn worst_case(body_len: usize) -> u64 {
    (lone_frame_len(body_len) + PAGE) as u64
}

impl Allowance {
    pub fn claim(&self, bytes: u64) -> bool {
        self.0.fetch_update(AcqRel, Relaxed, |allowed| allowed.checked_sub(bytes)).is_ok()
    }
}

impl Grant {
    pub fn new(shards: usize) -> Self {
        let most = shard_share(MAX_PROMISED_BYTES, shards) as u64;
        let (allowance, promised, is_suspended, redeemed) = Default::default();
        Self { most, allowance, promised, is_suspended, redeemed }
    }

    pub fn promised(&self) -> u64 {
        self.promised.get()
    }

    /// Whether so much has been used that it is worth renewing. Each renewal takes the callers' cache line.
    pub fn is_low(&self) -> bool {
        self.promised.get() < self.most / 8 * 7 && !self.is_suspended.get()
    }

    /// Promises up to `free` bytes in all.
    pub fn renew(&self, free: u64) {
        let more = free.min(self.most).saturating_sub(self.promised.get());
        self.promised.update(|promised| promised + more);
        self.allowance.0.fetch_add(more, AcqRel);
    }

    /// Takes back what has not been claimed.
    pub fn revoke(&self) {
        self.promised.update(|promised| promised - self.allowance.0.swap(0, AcqRel));
    }

    pub fn redeem(&self, bytes: u64) {
        self.promised.update(|promised| promised - bytes);
        if self.is_suspended.get() {
            self.redeemed.notify_one();
        }
    }

    pub fn suspend(&self) {
        self.is_suspended.set(true);
        self.revoke();
    }

    /// Waits until every claim on a suspended grant has been appended.
    pub async fn wait_until_redeemed(&self) {
        while self.promised() > 0 {
            self.redeemed.notified().await;
        }
    }

    pub fn resume(&self) {
        self.is_suspended.set(false);
    }
}
