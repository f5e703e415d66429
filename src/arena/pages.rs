//! An allocator for large collections, whose memory returns to the kernel when they shrink.
//!
//! The C allocator keeps what is freed, and only trimming the whole process's heap would get it back.

#![allow(unsafe_code)]

use std::alloc::Layout;
use std::ptr::{self, NonNull};

use allocator_api2::alloc::{AllocError, Allocator, Global};

/// A smaller allocation would waste much of a page, so it comes from the heap.
const LEAST_MAPPED_BYTES: usize = 4096;

/// Gives each large allocation a mapping of its own. Capacity that is never touched takes no memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Pages;

pub(crate) type PagedVec<T> = allocator_api2::vec::Vec<T, Pages>;

fn is_mapped(layout: Layout) -> bool {
    layout.size() >= LEAST_MAPPED_BYTES && layout.align() <= LEAST_MAPPED_BYTES
}

// SAFETY: a mapping is page-aligned and stays valid until it is unmapped. The layout alone decides
// between a mapping and the heap, and exactly the size asked for is reported, so each allocation is
// freed the way that it was made.
unsafe impl Allocator for Pages {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if !is_mapped(layout) {
            return Global.allocate(layout);
        }
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: a new anonymous mapping at an address that the kernel picks aliases nothing.
        let start = unsafe { libc::mmap(ptr::null_mut(), layout.size(), protection, flags, -1, 0) };
        let start = NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED);
        Ok(NonNull::slice_from_raw_parts(start.ok_or(AllocError)?, layout.size()))
    }

    unsafe fn deallocate(&self, start: NonNull<u8>, layout: Layout) {
        // SAFETY: the caller vouches that `allocate` gave this for the same layout, and is done with it.
        unsafe {
            match is_mapped(layout) {
                true => _ = libc::munmap(start.as_ptr().cast(), layout.size()),
                false => Global.deallocate(start, layout),
            }
        }
    }
}
