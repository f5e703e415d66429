//! A set of free pages, kept as maximal runs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

#[derive(Default)]
pub(super) struct FreeRuns {
    /// First page to length.
    by_start: BTreeMap<usize, usize>,
    /// Length and first page.
    by_len: BTreeSet<(usize, usize)>,
    pages: usize,
}

impl FreeRuns {
    pub fn pages(&self) -> usize {
        self.pages
    }

    pub fn runs(&self) -> impl Iterator<Item = Range<usize>> {
        self.by_start.iter().map(|(&start, &len)| start..start + len)
    }

    /// Adds pages that are not in the set.
    pub fn insert(&mut self, mut run: Range<usize>) {
        if let Some((&start, &len)) = self.by_start.range(..run.start).next_back()
            && start + len == run.start
        {
            run.start = self.unlink(start, len).start;
        }
        if let Some(&len) = self.by_start.get(&run.end) {
            run.end = self.unlink(run.end, len).end;
        }
        self.link(run);
    }

    /// Takes `pages` from the shortest run that has them, which spares the long ones.
    pub fn take_best_fit(&mut self, pages: usize) -> Option<Range<usize>> {
        let &(len, start) = self.by_len.range((pages, 0)..).next()?;
        self.unlink(start, len);
        if len > pages {
            self.link(start + pages..start + len);
        }
        Some(start..start + pages)
    }

    pub fn take_longest(&mut self) -> Option<Range<usize>> {
        let &(len, start) = self.by_len.last()?;
        Some(self.unlink(start, len))
    }

    fn link(&mut self, run: Range<usize>) {
        self.by_start.insert(run.start, run.len());
        self.by_len.insert((run.len(), run.start));
        self.pages += run.len();
    }

    fn unlink(&mut self, start: usize, len: usize) -> Range<usize> {
        self.by_start.remove(&start);
        self.by_len.remove(&(len, start));
        self.pages -= len;
        start..start + len
    }
}
