//! One shard's arenas for payloads and entries, with the part of the budget that pays for them.

use std::alloc::{Layout, handle_alloc_error};
use std::sync::Arc;
use std::task::Waker;

use super::entry::{Contents, Demand, Entry, Label, Reservation};
use super::ledger::{Charge, Ledger};
use crate::arena::{AddressSpace, Arena, Piece};
use crate::policy::GHOST_BYTES_PER_BLOCK;

/// The shard allocates here, and so do callers whose puts do not wait for it.
pub(crate) struct Payloads {
    pub(super) arena: Arena,
    /// Pays for the arena's pages in use.
    pages: Charge,
    /// Each entry pays for its own place here.
    pub(super) entries: Arena,
    shard: usize,
    /// Each block of a cache also pays for its part of the ghosts.
    ghost_bytes: usize,
}

impl Payloads {
    /// `owner` is woken when a payload is freed.
    pub(super) fn new(
        shard: usize,
        space: AddressSpace,
        owner: Waker,
        ledger: &Arc<Ledger>,
        is_cache: bool,
    ) -> Self {
        let ghost_bytes = if is_cache { GHOST_BYTES_PER_BLOCK } else { 0 };
        let entries = Arena::elastic(space.clone(), Waker::noop().clone());
        Self {
            arena: Arena::elastic(space, owner),
            pages: Charge::empty(ledger),
            entries,
            shard,
            ghost_bytes,
        }
    }

    /// The piece for an entry, which is then made without this lock.
    pub fn place_entry<'a>(
        &mut self,
        label: Label<'a>,
    ) -> impl FnOnce(Contents) -> Entry + use<'a> {
        let (shard, piece) = (self.shard, self.allocate_entry(label.entry_len()));
        move |contents| Entry::new(label, contents, shard, piece)
    }

    /// The bytes of free cells, in pages that are in use.
    pub(super) fn wasted_bytes(&self) -> u64 {
        (self.arena.wasted_bytes() + self.entries.wasted_bytes()) as u64
    }

    /// New pieces for an entry and perhaps its payload, if moving there would help to empty a page.
    pub(super) fn better_places(&mut self, entry: &Entry) -> Option<(Piece, Option<Piece>)> {
        self.collect();
        let cell = match entry.arena_pieces() {
            // A cell that has been shortened could need another size, and so a new page.
            [cell] if cell.place().1 == cell.len() && self.arena.should_move(cell.place()) => {
                self.arena.allocate_contiguous(cell.len())
            }
            _ => None,
        };
        (cell.is_some() || self.entries.should_move(entry.place()))
            .then(|| (self.allocate_entry(entry.place().1), cell))
    }

    fn allocate_entry(&mut self, len: usize) -> Piece {
        let piece = self.entries.allocate_contiguous(len).or_else(|| Piece::standalone(len).ok());
        // The budget keeps the address space from running out, so this is as rare as the heap failing.
        piece.unwrap_or_else(|| handle_alloc_error(Layout::new::<Entry>()))
    }

    /// Allocates the memory for `demand`, with `funds` and with what the budget has free. Otherwise it
    /// gives the bytes that are missing, and `funds` has what there was.
    pub fn reserve(&mut self, demand: Demand, funds: &mut Charge) -> Result<Reservation, u64> {
        if let missing @ 1.. = self.top_up(demand, funds) {
            return Err(missing);
        }
        let pieces = self.arena.allocate(demand.payload).ok_or(0_u64)?;
        self.pages.take_from(funds, self.arena.used_bytes() as u64 - self.pages.bytes());
        Ok(Reservation { pieces, overhead: funds.split_off(self.overhead(demand)) })
    }

    /// Adds to `funds` what `demand` would cost now, and gives what is missing.
    pub fn top_up(&mut self, demand: Demand, funds: &mut Charge) -> u64 {
        funds.top_up(self.cost(demand))
    }

    pub fn cost(&mut self, demand: Demand) -> u64 {
        self.collect();
        self.arena.cost(demand.payload) as u64 + self.overhead(demand)
    }

    /// A demand without overhead is for more of a block that has paid already.
    fn overhead(&self, demand: Demand) -> u64 {
        if demand.overhead == 0 { 0 } else { (demand.overhead + self.ghost_bytes) as u64 }
    }

    /// Frees the pieces that have been dropped, and gives their pages back to the budget.
    pub(super) fn collect(&mut self) {
        self.entries.collect();
        self.arena.collect();
        self.pages.shrink_to(self.arena.used_bytes() as u64);
    }

    /// The same, but the pages go to `proceeds`, so that nobody else can take them.
    pub(super) fn collect_into(&mut self, proceeds: &mut Charge) {
        self.arena.collect();
        let freed = self.pages.bytes() - self.arena.used_bytes() as u64;
        proceeds.take_from(&mut self.pages, freed);
    }
}
