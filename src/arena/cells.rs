//! Pages cut into equal cells, for payloads of up to half a page.

use std::collections::BTreeSet;
use std::hash::BuildHasherDefault;

use hashbrown::HashMap;

use super::{PAGE, Pages};

const CELL_ALIGN: usize = 16;

/// A size class, named by how many cells it cuts a page into.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Class(usize);

impl Class {
    /// The class for `len` bytes, or `None` if they take whole pages.
    pub fn of(len: usize) -> Option<Self> {
        let cells = PAGE / len.max(1).next_multiple_of(CELL_ALIGN);
        (cells >= 2).then_some(Self(cells.min(u64::BITS as usize)))
    }

    pub fn cell_len(self) -> usize {
        PAGE / self.0 / CELL_ALIGN * CELL_ALIGN
    }
}

#[derive(Default)]
pub(super) struct Cells {
    /// For each cut page, a bit per cell in use.
    used: HashMap<usize, u64, BuildHasherDefault<ahash::AHasher>, Pages>,
    free_bytes: usize,
    /// The pages with a free cell. Filling the lowest first lets the others empty.
    open: BTreeSet<(Class, usize)>,
}

impl Cells {
    pub fn open_page(&self, class: Class) -> Option<usize> {
        self.open.range((class, 0)..=(class, usize::MAX)).next().map(|&(_, page)| page)
    }

    /// Takes a cell in `page`, which is open for `class` or wholly unused, and returns its offset.
    pub fn take(&mut self, class: Class, page: usize) -> usize {
        let used = self.used.entry(page).or_default();
        let cell = used.trailing_ones() as usize;
        self.free_bytes += if *used == 0 { class.0 * class.cell_len() } else { 0 };
        self.free_bytes -= class.cell_len();
        *used |= 1 << cell;
        match used.count_ones() as usize {
            1 => self.open.insert((class, page)),
            count => count == class.0 && self.open.remove(&(class, page)),
        };
        page * PAGE + cell * class.cell_len()
    }

    /// Frees the cell at `offset`, and says whether that emptied its page.
    pub fn free(&mut self, class: Class, offset: usize) -> bool {
        let page = offset / PAGE;
        let used = self.used.entry(page).or_default();
        *used &= !(1 << (offset % PAGE / class.cell_len()));
        let emptied = *used == 0;
        self.free_bytes += class.cell_len();
        if emptied {
            self.free_bytes -= class.0 * class.cell_len();
            self.used.remove(&page);
            if self.used.capacity() > 4 * self.used.len() + 1024 {
                self.used.shrink_to(2 * self.used.len());
            }
            self.open.remove(&(class, page));
        } else {
            self.open.insert((class, page));
        }
        emptied
    }

    pub fn free_bytes(&self) -> usize {
        self.free_bytes
    }

    pub fn in_use(&self, page: usize) -> u32 {
        self.used.get(&page).map_or(0, |used| used.count_ones())
    }
}
