//! Values by number, like `Slab`, in memory that returns to the kernel.

use std::ops::{Index, IndexMut};

use crate::arena::{PagedVec, Pages};

pub(super) struct Slots<T> {
    values: PagedVec<Option<T>>,
    /// The number that was freed last is used first.
    free: PagedVec<u32>,
}

impl<T> Slots<T> {
    pub fn new() -> Self {
        Self { values: PagedVec::new_in(Pages), free: PagedVec::new_in(Pages) }
    }

    pub fn len(&self) -> usize {
        self.values.len() - self.free.len()
    }

    /// Every number in use is below this.
    pub fn end(&self) -> usize {
        self.values.len()
    }

    pub fn get(&self, slot: usize) -> Option<&T> {
        self.values.get(slot)?.as_ref()
    }

    pub fn insert(&mut self, value: T) -> usize {
        let slot = self.free.pop().map_or(self.values.len(), |slot| slot as usize);
        self.values.resize_with(self.values.len().max(slot + 1), || None);
        self.values[slot] = Some(value);
        slot
    }

    pub fn remove(&mut self, slot: usize) -> T {
        self.free.push(slot as u32);
        self.values[slot].take().expect("the slot is in use")
    }

    /// Takes every value out.
    pub fn drain(&mut self) -> impl Iterator<Item = T> + use<T> {
        std::mem::replace(self, Self::new()).values.into_iter().flatten()
    }
}

impl<T> Index<usize> for Slots<T> {
    type Output = T;

    fn index(&self, slot: usize) -> &T {
        self.get(slot).expect("the slot is in use")
    }
}

impl<T> IndexMut<usize> for Slots<T> {
    fn index_mut(&mut self, slot: usize) -> &mut T {
        self.values[slot].as_mut().expect("the slot is in use")
    }
}
