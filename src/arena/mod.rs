//! An allocator of off-heap bytes that belongs to one shard. It backs payloads and I/O buffers.
//!
//! Every page is in exactly one place: the cold set that arenas share, or one arena's warm set, piece
//! or cell table. A range goes back to a set only after its piece has been dropped, so pieces never
//! overlap.

#![allow(unsafe_code)]

mod cells;
mod checker;
mod mapping;
mod pages;
mod runs;
mod shared;
mod sorted;
mod uncached;

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;

use parking_lot::Mutex;
use smallvec::SmallVec;

use self::cells::{Cells, Class};
pub(crate) use self::mapping::Piece;
use self::mapping::{Mapping, Region};
pub(crate) use self::pages::{PagedVec, Pages};
use self::runs::FreeRuns;
pub(crate) use self::shared::ArenaArc;
pub(crate) use self::sorted::SortedPairs;
pub(crate) use self::uncached::copy_uncached;

/// The unit of allocation, of direct I/O and of the on-disk format.
pub(crate) const PAGE: usize = 4096;

pub(crate) type Pieces = SmallVec<[Piece; 1]>;

/// Cold pages are taken this many at a time, so that arenas seldom meet on a lock or a page table.
const BATCH_PAGES: usize = 512;

/// Address space that any number of arenas draw on. Clones share it.
#[derive(Clone)]
pub(crate) struct AddressSpace {
    mapping: Arc<Mapping>,
    /// Free pages that take no memory.
    cold: Arc<Mutex<FreeRuns>>,
}

pub(crate) struct Arena {
    space: AddressSpace,
    region: Arc<Region>,
    /// The pages that it has taken from the cold set.
    pages: usize,
    /// Free pages that may still be resident, and so cost no page fault to reuse.
    warm: FreeRuns,
    cells: Cells,
}

impl AddressSpace {
    pub fn new(len: usize) -> io::Result<Self> {
        let (pages, mut cold) = (len.div_ceil(PAGE), FreeRuns::default());
        cold.insert(0..pages);
        Ok(Self { mapping: Mapping::new(pages * PAGE, false)?, cold: Arc::new(cold.into()) })
    }
}

impl Arena {
    /// An arena whose resident size follows its use. `owner` is woken when a piece comes back.
    pub fn elastic(space: AddressSpace, owner: Waker) -> Self {
        Self::new(space, Some(owner))
    }

    /// An arena that keeps what it has touched, in huge pages, which make direct I/O cheaper.
    pub fn fixed(len: usize) -> io::Result<Self> {
        let pages = len.div_ceil(PAGE);
        let space =
            AddressSpace { mapping: Mapping::new(pages * PAGE, true)?, cold: Arc::default() };
        let mut arena = Self { pages, ..Self::new(space, None) };
        arena.warm.insert(0..pages);
        Ok(arena)
    }

    fn new(space: AddressSpace, owner: Option<Waker>) -> Self {
        let region = Region::new(space.mapping.clone(), owner);
        Self { space, region, pages: 0, warm: FreeRuns::default(), cells: Cells::default() }
    }

    /// The size of the pages that hold at least one piece.
    pub fn used_bytes(&self) -> usize {
        (self.pages - self.warm.pages()) * PAGE
    }

    /// The size of the free pages that may still be resident.
    pub fn warm_bytes(&self) -> usize {
        self.warm.pages() * PAGE
    }

    /// The share of a page, or the pages, that a piece of `len` bytes takes.
    pub fn footprint(len: usize) -> usize {
        Class::of(len).map_or(len.next_multiple_of(PAGE), Class::cell_len)
    }

    /// The size of the free cells in the pages that are in use.
    pub fn wasted_bytes(&self) -> usize {
        self.cells.free_bytes()
    }

    /// Whether the piece at this [place](Piece::place) is a cell that would help to empty its page by moving.
    pub fn should_move(&self, (offset, held): (usize, usize)) -> bool {
        Class::of(held)
            .and_then(|class| self.cells.open_page(class))
            .is_some_and(|page| page < offset / PAGE)
    }

    /// How much allocating `len` bytes now would add to [`used_bytes`](Self::used_bytes).
    pub fn cost(&self, len: usize) -> usize {
        match Class::of(len).and_then(|class| self.cells.open_page(class)) {
            Some(_) => 0,
            None => len.next_multiple_of(PAGE),
        }
    }

    /// One piece of `len` bytes, which is not 0. Above half a page it is page-aligned.
    pub fn allocate_contiguous(&mut self, len: usize) -> Option<Piece> {
        let offset = match Class::of(len) {
            Some(class) => {
                let page = self.cells.open_page(class).or_else(|| Some(self.take_run(1)?.start))?;
                self.cells.take(class, page)
            }
            None => self.take_run(len.div_ceil(PAGE))?.start * PAGE,
        };
        // SAFETY: the cell or run has just been taken from the free ones.
        Some(unsafe { Piece::claim(&self.region, offset, len) })
    }

    /// `len` bytes in as few pieces as the free space allows.
    pub fn allocate(&mut self, mut len: usize) -> Option<Pieces> {
        let mut pieces = Pieces::new();
        while len > 0 {
            if let Some(last) = self.allocate_contiguous(len) {
                pieces.push(last);
                break;
            }
            if self.warm.pages() > 0 {
                // A warm run and a cold run beside it are merged only when both are in the cold
                // set.
                self.trim(0);
                continue;
            }
            let run = {
                let mut cold = self.space.cold.lock();
                // Another arena may have freed a longer run meanwhile.
                cold.take_best_fit(len.div_ceil(PAGE)).or_else(|| cold.take_longest())?
            };
            self.pages += run.len();
            let taken = len.min(run.len() * PAGE);
            if Class::of(taken).is_some() {
                // The rest is short enough for a cell, which the next pass cuts from this run.
                self.warm.insert(run);
                continue;
            }
            // SAFETY: the run has just been taken from the free ones.
            pieces.push(unsafe { Piece::claim(&self.region, run.start * PAGE, taken) });
            len -= taken;
        }
        Some(pieces)
    }

    /// Makes the pieces that have been dropped, on any thread, free again.
    pub fn collect(&mut self) {
        self.collect_down_to(0);
    }

    /// The same, in the order they were dropped, and only while more than `used_bytes` are in use.
    pub fn collect_down_to(&mut self, used_bytes: usize) {
        while self.used_bytes() > used_bytes
            && let Some(range) = self.region.returned.pop()
        {
            if Class::of(range.len()).is_none_or(|class| self.cells.free(class, range.start)) {
                self.warm.insert(range.start / PAGE..range.end.div_ceil(PAGE));
            }
        }
    }

    /// Gives free memory back to the kernel until at most `keep_bytes` of it is resident.
    pub fn trim(&mut self, keep_bytes: usize) {
        while self.warm.pages() * PAGE > keep_bytes
            && let Some(run) = self.warm.take_longest()
        {
            let excess = self.warm.pages() + run.len() - keep_bytes / PAGE;
            let middle = run.end - excess.min(run.len());
            let (kept, run) = (run.start..middle, middle..run.end);
            if !kept.is_empty() {
                self.warm.insert(kept);
            }
            // SAFETY: the run was free, so no piece overlaps it.
            unsafe { self.region.mapping.release(run.start * PAGE..run.end * PAGE) };
            self.pages -= run.len();
            self.space.cold.lock().insert(run);
        }
    }

    /// Gives the memory of all free pages back to the kernel, and keeps the pages.
    pub fn release_free_pages(&mut self) {
        self.collect();
        for run in self.warm.runs() {
            // SAFETY: the run is free, so no piece overlaps it.
            unsafe { self.region.mapping.release(run.start * PAGE..run.end * PAGE) };
        }
    }

    /// Starts working out what dropping some pieces would do for an allocation of `len` bytes.
    pub fn forecast(&self, len: usize) -> Forecast<'_> {
        let wanted_cell = Class::of(len).filter(|_| self.cost(len) > 0);
        let (cell_freed, cells_dropped, pages) = Default::default();
        Forecast { arena: self, wanted_cell, cell_freed, cells_dropped, pages }
    }

    fn take_run(&mut self, pages: usize) -> Option<Range<usize>> {
        self.warm.take_best_fit(pages).or_else(|| {
            let mut cold = self.space.cold.lock();
            let batch = pages * (BATCH_PAGES / pages).max(1);
            let run = cold.take_best_fit(batch).or_else(|| cold.take_best_fit(pages))?;
            self.pages += run.len();
            self.warm.insert(run);
            self.warm.take_best_fit(pages)
        })
    }
}

/// The room that dropping some pieces would make. A cell's page is free only once all its cells are.
pub(crate) struct Forecast<'a> {
    arena: &'a Arena,
    wanted_cell: Option<Class>,
    cell_freed: bool,
    cells_dropped: BTreeMap<usize, u32>,
    pages: usize,
}

impl Forecast<'_> {
    pub fn add(&mut self, piece: &Piece) {
        let (offset, held) = piece.place();
        let Some(class) = Class::of(held) else {
            self.pages += held.div_ceil(PAGE);
            return;
        };
        let page = offset / PAGE;
        let dropped = self.cells_dropped.entry(page).or_default();
        *dropped += 1;
        self.pages += usize::from(*dropped == self.arena.cells.in_use(page));
        self.cell_freed |= self.wanted_cell == Some(class);
    }

    /// The bytes that would be freed. A freed cell of the wanted size counts as a page, since the
    /// allocation then needs no new one.
    pub fn gain_bytes(&self) -> usize {
        self.pages.max(self.cell_freed.into()) * PAGE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn arena(pages: usize) -> Arena {
        Arena::elastic(AddressSpace::new(pages * PAGE).unwrap(), Waker::noop().clone())
    }

    #[test]
    fn random_use_never_overlaps_and_frees_everything() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut arena = arena(600);
        let mut held: Vec<(u8, Pieces)> = Vec::new();
        for _ in 0..20_000 {
            let len = random.usize(..1 << random.clone().u32(1..18));
            let (before, cost) = (arena.used_bytes(), arena.cost(len));
            if before + cost <= 600 * PAGE && random.usize(..5) < 3 {
                let (mut pieces, mark) = (arena.allocate(len).unwrap(), random.u8(1..));
                assert_eq!(pieces.iter().map(|piece| piece.len()).sum::<usize>(), len);
                assert!(arena.used_bytes() <= before + cost);
                if let Some(last) = pieces.last_mut().filter(|_| random.bool()) {
                    last.truncate(random.usize(..=len));
                }
                pieces.iter_mut().for_each(|piece| piece.fill(mark));
                held.push((mark, pieces));
            } else if !held.is_empty() {
                let (mark, pieces) = held.swap_remove(random.usize(..held.len()));
                assert!(pieces.iter().all(|piece| piece.iter().all(|&byte| byte == mark)));
                drop(pieces);
                arena.collect();
                arena.trim(8 * PAGE);
            }
        }
        held.clear();
        arena.collect();
        assert_eq!(arena.used_bytes(), 0);
        assert_eq!(arena.allocate(600 * PAGE).unwrap().len(), 1, "free runs joined again");
    }

    #[test]
    fn arenas_on_one_address_space_never_overlap_and_each_can_take_all_of_it() {
        let space = AddressSpace::new(4000 * PAGE).unwrap();
        let arena = || Arena::elastic(space.clone(), Waker::noop().clone());
        let churn = |mark: u8| {
            let (mut arena, mut random) = (arena(), fastrand::Rng::with_seed(mark.into()));
            let mut held = Vec::from_iter((0..8).map(|_| Pieces::new()));
            for _ in 0..2000 {
                let pieces = &mut held[random.usize(..8)];
                assert!(pieces.iter().all(|it| it.iter().step_by(64).all(|&byte| byte == mark)));
                *pieces = arena.allocate(random.usize(..30 * PAGE)).unwrap();
                pieces.iter_mut().for_each(|piece| piece.fill(mark));
                arena.collect();
                arena.trim(random.usize(..20 * PAGE));
            }
            drop(held);
            arena.collect();
            arena.trim(0);
        };
        std::thread::scope(|scope| (1..=3).for_each(|mark| _ = scope.spawn(move || churn(mark))));
        assert_eq!(arena().allocate(4000 * PAGE).unwrap().len(), 1);
    }

    #[test]
    fn a_long_write_changes_exactly_its_bytes_at_any_alignment() {
        let mut source = vec![0; 600 << 10];
        fastrand::Rng::with_seed(1).fill(&mut source);
        let mut piece = Piece::standalone(source.len() + PAGE).unwrap();
        for (offset, skipped) in [(0, 0), (1, 0), (16, 7), (31, 2)] {
            let mut expected = piece.to_vec();
            expected[offset..][..source.len() - skipped].copy_from_slice(&source[skipped..]);
            piece.write(offset, &source[skipped..]);
            assert!(piece[..] == expected);
        }
    }

    #[test]
    fn a_block_needs_no_contiguous_room() {
        let mut arena = arena(8);
        let mut pages: Vec<_> = (0..8).map(|_| arena.allocate_contiguous(PAGE)).collect();
        pages.iter_mut().step_by(2).for_each(|page| *page = None);
        arena.collect();
        assert_eq!(arena.allocate(3 * PAGE + 1).unwrap().len(), 4);
    }

    #[test]
    fn a_forecast_counts_a_page_only_when_all_its_cells_go() {
        let mut arena = arena(2);
        let cells = [(); 2].map(|()| arena.allocate_contiguous(2000).unwrap());
        let (mut for_page, mut for_cell) = (arena.forecast(PAGE), arena.forecast(1900));
        for_page.add(&cells[0]);
        for_cell.add(&cells[0]);
        assert_eq!((for_page.gain_bytes(), for_cell.gain_bytes()), (0, PAGE));
        for_page.add(&cells[1]);
        assert_eq!(for_page.gain_bytes(), PAGE);
    }
}
