//! Which of the blocks that a cache has loaded are worth a write to its disk.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use super::context::Context;
use super::index::{BlockIndex, Staged};

/// Admits one shard's blocks, within its share of the write budget.
pub(crate) struct Admission {
    ctx: Rc<Context>,
    index: Rc<BlockIndex>,
    /// A token bucket that holds one second of the budget. Every write to the device draws on it, so puts
    /// and compaction can leave it in debt.
    balance: Cell<f64>,
    /// The time and the shard's written bytes when the balance was last brought up to date.
    settled: Cell<(Duration, u64)>,
    /// Admitted bytes that the device has not seen yet. They are paid for at once, or a whole buffer of
    /// them would get in first.
    prepaid: Cell<u64>,
}

impl Admission {
    pub(super) fn new(ctx: Rc<Context>, index: Rc<BlockIndex>) -> Self {
        let settled = (ctx.clock.now(), 0).into();
        Self { ctx, index, balance: f64::INFINITY.into(), settled, prepaid: 0.into() }
    }

    /// Whether to write a block. One that has not `earned` that otherwise does so by coming back soon.
    pub fn admit(&self, id: &str, size: u64, has_earned: bool) -> bool {
        let is_admitted = !self.ctx.settings.is_read_only
            && (has_earned || self.index.queues.has_returned_soon(id))
            && self.pay(size);
        if !is_admitted {
            self.index.queues.note_turned_away(id, size);
        }
        is_admitted
    }

    /// Gives back what compression has saved on a block that was admitted, and paid for in full.
    pub fn refund(&self, staged: &Staged<'_>) {
        let saved = staged.record.put.map_or(0, |put| put.block_size().saturating_sub(put.size));
        let refund = saved.min(self.prepaid.get());
        self.prepaid.update(|bytes| bytes - refund);
        self.balance.update(|balance| balance + refund as f64);
    }

    fn pay(&self, size: u64) -> bool {
        let Some(budget) = self.ctx.settings.write_budget else { return true };
        let rate = budget as f64 / self.ctx.settings.placement.shards as f64;
        let written = self.ctx.traffic.borrow().iter().map(|usage| usage.written_bytes).sum();
        let now = self.ctx.clock.now();
        let (then, written_then) = self.settled.replace((now, written));
        let unpaid = (written - written_then).saturating_sub(self.prepaid.get());
        self.prepaid.update(|bytes| bytes.saturating_sub(written - written_then));
        let income = rate * (now - then).as_secs_f64();
        let balance = (self.balance.get().min(rate) + income - unpaid as f64).min(rate);
        let paid = if balance > 0.0 { size } else { 0 };
        self.balance.set(balance - paid as f64);
        self.prepaid.update(|bytes| bytes + paid);
        balance > 0.0
    }
}
