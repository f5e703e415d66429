//! An ordered set whose memory returns to the kernel as it empties. The nodes of a `BTreeSet` would
//! stay on the heap.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};

use smallvec::SmallVec;

use super::{PagedVec, Pages};

const LEAF_LEN: usize = 64;

type Pair = (u64, u64);

/// A B-tree of two levels, with all of its leaves in one allocation.
pub(crate) struct SortedPairs {
    /// The position of each leaf, by its floor.
    directory: BTreeMap<Pair, usize>,
    leaves: PagedVec<Leaf>,
}

struct Leaf {
    /// It holds the pairs from this one up to the next leaf's floor.
    floor: Pair,
    /// Sorted, and never empty.
    pairs: SmallVec<[Pair; LEAF_LEN]>,
}

impl Default for SortedPairs {
    fn default() -> Self {
        Self { directory: BTreeMap::new(), leaves: PagedVec::new_in(Pages) }
    }
}

impl SortedPairs {
    pub fn is_empty(&self) -> bool {
        self.leaves.is_empty()
    }

    /// The least pair above `last`, or the least of all.
    #[inline]
    pub fn next(&self, last: Option<Pair>) -> Option<Pair> {
        let first_of = |(_, &leaf): (_, &usize)| self.leaves[leaf].pairs[0];
        let Some(last) = last else { return self.directory.first_key_value().map(first_of) };
        let pairs = self.leaf_for(last).map_or(&[][..], |leaf| &self.leaves[leaf].pairs);
        let in_same_leaf = pairs.get(pairs.partition_point(|&pair| pair <= last)).copied();
        in_same_leaf
            .or_else(|| self.directory.range((Excluded(last), Unbounded)).next().map(first_of))
    }

    /// Says whether it is new.
    pub fn insert(&mut self, pair: Pair) -> bool {
        let Some(leaf) = self.leaf_for(pair) else {
            // It is below every floor. A floor of zero keeps later ones from each making a leaf.
            self.add_leaf((0, 0), &[pair]);
            return true;
        };
        let pairs = &mut self.leaves[leaf].pairs;
        let Err(place) = pairs.binary_search(&pair) else { return false };
        if pairs.len() < LEAF_LEN {
            pairs.insert(place, pair);
        } else if place == LEAF_LEN {
            // Pairs that come in order leave full leaves behind.
            self.add_leaf(pair, &[pair]);
        } else {
            let upper = SmallVec::<[Pair; LEAF_LEN]>::from_iter(pairs.drain(LEAF_LEN / 2..));
            self.add_leaf(upper[0], &upper);
            return self.insert(pair);
        }
        true
    }

    /// Says whether it was there.
    pub fn remove(&mut self, pair: Pair) -> bool {
        let Some(leaf) = self.leaf_for(pair) else { return false };
        let Leaf { floor, pairs } = &mut self.leaves[leaf];
        let Ok(place) = pairs.binary_search(&pair) else { return false };
        pairs.remove(place);
        let (floor, len) = (*floor, pairs.len());
        if len == 0 {
            self.take_leaf(leaf);
        } else if len <= LEAF_LEN / 4
            && let Some((&earlier, &it)) = self.directory.range(..floor).next_back()
            && self.leaves[it].pairs.len() + len <= LEAF_LEN
        {
            let pairs = self.take_leaf(leaf).pairs;
            self.leaves[self.directory[&earlier]].pairs.extend(pairs);
        }
        true
    }

    #[inline]
    fn leaf_for(&self, pair: Pair) -> Option<usize> {
        self.directory.range(..=pair).next_back().map(|(_, &leaf)| leaf)
    }

    fn add_leaf(&mut self, floor: Pair, pairs: &[Pair]) {
        self.directory.insert(floor, self.leaves.len());
        self.leaves.push(Leaf { floor, pairs: pairs.into() });
    }

    fn take_leaf(&mut self, position: usize) -> Leaf {
        let leaf = self.leaves.swap_remove(position);
        self.directory.remove(&leaf.floor);
        self.directory.extend(self.leaves.get(position).map(|moved| (moved.floor, position)));
        if self.leaves.capacity() > 4 * self.leaves.len() + 16 {
            self.leaves.shrink_to(2 * self.leaves.len());
        }
        leaf
    }
}

#[test]
fn it_behaves_as_an_ordered_set_and_stays_dense() {
    let (mut random, mut ours) = (fastrand::Rng::with_seed(1), SortedPairs::default());
    let mut model = std::collections::BTreeSet::new();
    for step in 0..60_000 {
        let pair = (random.u64(..2000), random.u64(..2));
        match random.u32(..60_000) > step {
            true => assert_eq!(ours.insert(pair), model.insert(pair)),
            false => assert_eq!(ours.remove(pair), model.remove(&pair)),
        }
        assert_eq!(ours.next(Some(pair)).as_ref(), model.range((Excluded(pair), Unbounded)).next());
        assert_eq!(ours.next(None).as_ref(), model.first());
        assert!(ours.leaves.len() <= 2 + model.len() / 8);
    }
}
