//! The one memory budget that all shards draw on.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

pub(crate) struct Ledger {
    budget: AtomicU64,
    used: AtomicU64,
    /// Freed memory that shards keep resident, in the part of the budget that is not used.
    spare: AtomicU64,
    /// What each shard's blocks take, as it last published. Only fairness depends on these.
    holdings: Box<[CachePadded<AtomicU64>]>,
}

impl Ledger {
    pub fn new(budget: u64, shards: usize) -> Arc<Self> {
        let holdings = (0..shards).map(|_| CachePadded::default()).collect();
        Arc::new(Self { budget: budget.into(), used: 0.into(), spare: 0.into(), holdings })
    }

    pub fn budget(&self) -> u64 {
        self.budget.load(Relaxed)
    }

    /// What is in use stays so, until the shards evict the [`excess`](Self::excess).
    pub fn set_budget(&self, bytes: u64) {
        self.budget.store(bytes, Relaxed);
    }

    pub fn excess(&self) -> u64 {
        self.used().saturating_sub(self.budget())
    }

    fn free(&self) -> u64 {
        self.budget().saturating_sub(self.used())
    }

    pub fn holding(&self, shard: usize) -> u64 {
        self.holdings[shard].load(Relaxed)
    }

    pub fn used(&self) -> u64 {
        self.used.load(Relaxed)
    }

    pub fn shards(&self) -> usize {
        self.holdings.len()
    }

    pub fn fair_share(&self) -> u64 {
        self.budget() / self.shards() as u64
    }

    /// The most spare memory that one shard may keep.
    pub(super) fn spare_share(&self) -> u64 {
        self.free() / self.shards() as u64
    }

    pub(super) fn change_spare(&self, from: u64, to: u64) {
        if from != to {
            self.spare.fetch_add(to.wrapping_sub(from), Relaxed);
        }
    }

    /// Whether blocks and the shards' spare memory together exceed the budget, so that shards must
    /// release some.
    pub fn has_too_much_spare(&self) -> bool {
        self.spare.load(Relaxed) > self.free()
    }

    pub(super) fn publish(&self, shard: usize, bytes: u64) {
        self.holdings[shard].store(bytes, Relaxed);
    }

    /// The shard that should evict for `shard`, if `shard` is within its share and another is well
    /// over. The margin keeps evenly loaded shards from asking each other at every put.
    pub fn overdrawn_peer(&self, shard: usize) -> Option<usize> {
        let share = self.fair_share();
        if self.holding(shard) >= share {
            return None;
        }
        let richest = (0..self.holdings.len()).max_by_key(|&peer| self.holding(peer))?;
        (self.holding(richest) > share + share / 8).then_some(richest)
    }
}

/// A part of the budget, given back when dropped.
pub(crate) struct Charge {
    ledger: Arc<Ledger>,
    bytes: u64,
}

impl Charge {
    pub fn empty(ledger: &Arc<Ledger>) -> Self {
        Self { ledger: ledger.clone(), bytes: 0 }
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Grows towards `target` as far as the budget allows, and returns what is still missing.
    pub fn top_up(&mut self, target: u64) -> u64 {
        let (wanted, budget) = (target.saturating_sub(self.bytes), self.ledger.budget());
        let grant = |used: u64| wanted.min(budget.saturating_sub(used));
        let grown = |used| Some(used + grant(used)).filter(|&grown| grown > used);
        self.bytes += self.ledger.used.fetch_update(Relaxed, Relaxed, grown).map_or(0, grant);
        target.saturating_sub(self.bytes)
    }

    /// Moves up to `bytes` here from `other`, without anyone else being able to take them.
    pub fn take_from(&mut self, other: &mut Self, bytes: u64) {
        let moved = bytes.min(other.bytes);
        other.bytes -= moved;
        self.bytes += moved;
    }

    pub fn split_off(&mut self, bytes: u64) -> Self {
        let mut part = Self::empty(&self.ledger);
        part.take_from(self, bytes);
        part
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.take_from(&mut other, u64::MAX);
    }

    pub fn shrink_to(&mut self, bytes: u64) {
        if bytes < self.bytes {
            self.ledger.used.fetch_sub(self.bytes - bytes, Relaxed);
            self.bytes = bytes;
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
