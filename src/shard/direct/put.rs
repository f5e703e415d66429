//! Small puts that return once their room is reserved and their bytes are readable.

use std::sync::Arc;

use bytes::Bytes;

use crate::disk::Durability;
use crate::memory::{Accepted, Charge, Demand, Held, Label, PendingWrite};
use crate::shard::mailbox::Admitted;
use crate::shard::request::{Request, Target, WhenPresent};
use crate::shard::shared::{ShardView, Shared};
use crate::shard::state::attributes_of_put;
use crate::{BlockId, PutOptions};

/// Above these sizes, the wait for the shard is a small part of a put.
const MAX_MEMORY_BYTES: u64 = 256 << 10;
const MAX_DISK_BYTES: usize = 1 << 20;
/// A block cannot be evicted until its shard has seen it, so it may take only this fraction of the budget.
const BUDGET_FRACTION: u64 = 64;

/// One put, and what its caller knows of its shard.
pub(crate) struct DirectPut<'a> {
    shared: &'a Shared,
    view: &'a ShardView,
    shard: usize,
    label: Label<'a>,
    /// Whether it may replace a block.
    replaces: bool,
}

impl DirectPut<'_> {
    /// Whether the put has been stored. If not, nothing has changed, and it must go to the shard.
    pub fn attempt(
        shared: &Shared,
        target: &Target,
        data: &Bytes,
        options: &PutOptions,
        when_present: &WhenPresent,
    ) -> bool {
        let replaces = match when_present {
            WhenPresent::Replace => true,
            WhenPresent::Keep => false,
            WhenPresent::Load(_) | WhenPresent::ReplaceVersion(_) => return false,
        };
        let (shard, dir) = shared.settings().disk.placement.home(target.id.as_str());
        let Some(view) = shared.view(shard) else { return false };
        let expires_at = options.ttl.map(|ttl| shared.calendar.after(ttl));
        let label = Label::new(&target.id, target.hash, options, expires_at);
        let put = DirectPut { shared, view, shard, label, replaces };
        match shared.settings().starts_in_memory(label.level) || label.waits_in_memory() {
            true => put.store_in_memory(data),
            false => put.store_on_disk(&target.id, data, options, dir),
        }
        .is_some()
    }

    fn store_in_memory(&self, data: &[u8]) -> Option<()> {
        let (settings, label) = (self.shared.settings(), self.label);
        let is_small = data.len() as u64
            <= MAX_MEMORY_BYTES.min(self.shared.ledger.budget() / BUDGET_FRACTION);
        // With no packing, replacing a block renames its file, which can fail.
        let mut admitted = self.admit(data.len(), is_small && settings.disk.pack_below > 0)?;
        let demand = Demand { payload: data.len(), overhead: label.overhead(), rdd: None };
        let mut funds = Charge::empty(&self.shared.ledger);
        let (mut reservation, make_entry) = {
            let mut payloads = self.view.payloads.lock();
            (payloads.reserve(demand, &mut funds).ok()?, payloads.place_entry(label))
        };
        reservation.fill_now(data);
        let entry = make_entry(reservation.into());
        // A version that a persistent store has on disk needs its tombstone first.
        let needs_tombstone = settings.disk.durability != Durability::Scratch;
        self.shared
            .hits
            .accept(Accepted::Entry(entry.clone()), |held, is_contested| {
                let may_accept = self.may_accept(held, is_contested, needs_tombstone)
                    && !(label.needs_admission && self.view.claims.may_have_failed_puts());
                may_accept.then(|| admitted.queue(Request::Adopt(entry))).is_some()
            })
            .then_some(())
    }

    fn store_on_disk(
        &self,
        id: &BlockId,
        data: &Bytes,
        options: &PutOptions,
        dir: usize,
    ) -> Option<()> {
        let (disk, Label { hash, expires_at, .. }) = (self.shared.settings().disk, self.label);
        let is_possible = data.len() <= MAX_DISK_BYTES && disk.durability != Durability::Always;
        let mut admitted = self.admit(data.len(), is_possible)?;
        let (id, options, data) = (id.clone(), options.clone(), data.clone());
        let write =
            Arc::new(PendingWrite { id, hash, options, expires_at, data, was_read: false.into() });
        self.shared
            .hits
            .accept(Accepted::Write(write.clone()), |held, is_contested| {
                // A cache must note the old version in its journal first.
                let may_accept = self.may_accept(held, is_contested, disk.is_cache)
                    && self.view.claims.claim(
                        write.id.as_str(),
                        dir,
                        write.data.len() as u64,
                        attributes_of_put(self.label, &write.options),
                    );
                may_accept.then(|| admitted.queue(Request::Write(write, dir))).is_some()
            })
            .then_some(())
    }

    fn admit(&self, size: usize, is_possible: bool) -> Option<Admitted<'_>> {
        is_possible.then(|| self.shared.mailboxes()[self.shard].try_admit(size))?
    }

    /// Whether the put will be stored whatever comes before it in the shard's queue. With
    /// `must_be_new_to_disk`, no version that it replaces may be on disk by then.
    fn may_accept(&self, held: Held<'_>, is_contested: bool, must_be_new_to_disk: bool) -> bool {
        if self.replaces && !must_be_new_to_disk {
            return true;
        }
        let may_replace = match held {
            Held::Nothing => true,
            Held::Entry(entry) | Held::Accepted(Accepted::Entry(entry)) => {
                self.replaces && !entry.level().uses_disk()
            }
            Held::Accepted(Accepted::Write(_)) | Held::Unknown => false,
        };
        may_replace
            && !is_contested
            && self.view.disk.peek(self.label.hash, self.label.id).is_none()
    }
}
