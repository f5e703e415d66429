//! A store's ids in order, which it keeps only while callers list it in pages.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};

use smol_str::SmolStr;

/// Until it is [started](Self::start), it holds nothing and ignores every change.
#[derive(Default)]
pub(crate) struct SortedIds(Option<BTreeSet<SmolStr>>);

impl SortedIds {
    /// The store must then insert the ids that it has.
    pub fn start(&mut self) {
        self.0.get_or_insert_default();
    }

    #[inline]
    pub fn insert(&mut self, id: &str) {
        self.0.as_mut().map(|ids| ids.insert(id.into()));
    }

    #[inline]
    pub fn remove(&mut self, id: &str) {
        self.0.as_mut().map(|ids| ids.remove(id));
    }

    /// The ids from `first` on.
    pub fn from(&self, first: &str) -> impl Iterator<Item = &SmolStr> {
        self.0.iter().flat_map(move |ids| ids.range::<str, _>((Included(first), Unbounded)))
    }
}
