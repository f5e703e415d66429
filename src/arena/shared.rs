//! A reference-counted value in an arena, with some bytes beside it. The standard `Arc` can only
//! use the heap, which keeps small allocations resident after they are freed.

#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering, fence};
use std::{process, slice};

use super::Piece;

/// Works as `Arc<T>` does, with no weak references.
pub(crate) struct ArenaArc<T>(NonNull<Inner<T>>);

/// It follows the bytes in its piece, so that the last of them share a cache line with the count.
#[repr(C)]
struct Inner<T> {
    references: AtomicUsize,
    bytes_len: usize,
    value: T,
    /// The memory that this lies in.
    piece: Piece,
}

// SAFETY: as for `Arc`. The bytes never change, and any thread may drop a piece.
unsafe impl<T: Send + Sync> Send for ArenaArc<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send + Sync> Sync for ArenaArc<T> {}

impl<T> ArenaArc<T> {
    /// The length of the piece for a value with this many bytes.
    pub fn piece_len(bytes_len: usize) -> usize {
        bytes_len.next_multiple_of(align_of::<Inner<T>>()) + size_of::<Inner<T>>()
    }

    /// Its bytes are `parts`, end to end. `piece` must be [that long](Self::piece_len).
    pub fn new(value: T, parts: &[&[u8]], mut piece: Piece) -> Self {
        let bytes_len = parts.iter().map(|part| part.len()).sum();
        assert_eq!(piece.len(), Self::piece_len(bytes_len));
        let offset = piece.len() - size_of::<Inner<T>>();
        let mut start = offset - bytes_len;
        for part in parts {
            piece[start..][..part.len()].copy_from_slice(part);
            start += part.len();
        }
        // SAFETY: the offset lies in the piece.
        let inner = unsafe { piece.start().add(offset) }.cast::<Inner<T>>();
        assert!(inner.is_aligned(), "a piece is aligned to 16 bytes");
        // SAFETY: the place is aligned, large enough and ours alone. A piece's bytes do not move with it.
        unsafe { inner.write(Inner { references: 1.into(), bytes_len, value, piece }) };
        Self(inner)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let len = self.inner().bytes_len;
        // SAFETY: `new` wrote them just before `Inner` in the same piece, and nothing writes them again.
        unsafe { slice::from_raw_parts(self.0.cast::<u8>().sub(len).as_ptr(), len) }
    }

    pub fn references(&self) -> usize {
        self.inner().references.load(Ordering::Acquire)
    }

    pub fn is(&self, other: &Self) -> bool {
        self.0 == other.0
    }

    /// Where it lies in its arena, and the length of its piece.
    pub fn place(&self) -> (usize, usize) {
        self.inner().piece.place()
    }

    /// Gives up this reference, and returns the value if it was the last.
    pub fn into_inner(self) -> Option<T> {
        // SAFETY: it is not dropped, so its reference is given up only here.
        unsafe { ManuallyDrop::new(self).release() }
    }

    #[inline]
    fn inner(&self) -> &Inner<T> {
        // SAFETY: this reference keeps it alive, and nobody has it mutably.
        unsafe { self.0.as_ref() }
    }

    /// # Safety
    /// `self` must not be used again.
    #[inline]
    unsafe fn release(&self) -> Option<T> {
        if self.inner().references.fetch_sub(1, Ordering::Release) != 1 {
            return None;
        }
        fence(Ordering::Acquire);
        // SAFETY: that was the last reference. Everything is moved out before the piece is dropped.
        let Inner { value, .. } = unsafe { self.0.read() };
        Some(value)
    }
}

impl<T> Clone for ArenaArc<T> {
    #[inline]
    fn clone(&self) -> Self {
        // Only leaking references could get this far, and an overflow would free a value in use.
        if self.inner().references.fetch_add(1, Ordering::Relaxed) > isize::MAX as usize {
            process::abort();
        }
        Self(self.0)
    }
}

impl<T> Deref for ArenaArc<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.inner().value
    }
}

impl<T> Drop for ArenaArc<T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it is being dropped.
        drop(unsafe { self.release() });
    }
}
