//! Anonymous memory outside the heap, and owned pieces of it.

#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::task::Waker;
use std::{io, slice};

use crossbeam_queue::SegQueue;

use super::{PAGE, checker, copy_uncached};

const HUGE_PAGE: usize = 2 << 20;

/// Below this, the system calls cost more than they save.
const POPULATE_FROM_BYTES: usize = 128 << 10;

/// A block this long would not stay in a core's own cache anyway.
const UNCACHED_FROM_BYTES: usize = 512 << 10;

/// A range of address space. It stays mapped until its arenas and every piece are gone.
pub(super) struct Mapping {
    start: NonNull<libc::c_void>,
    mapped_len: usize,
    /// The first usable byte: the first huge-page boundary.
    base: NonNull<u8>,
    len: usize,
    is_for_io: bool,
}

// SAFETY: the pointers name a mapping that any thread may use, and its bytes are reached only
// through pieces, which never overlap.
unsafe impl Send for Mapping {}
// SAFETY: as for `Send`.
unsafe impl Sync for Mapping {}

/// The state that one arena's pieces share. Each arena has its own, so that shards do not contend
/// for the mapping's reference count.
pub(super) struct Region {
    pub mapping: Arc<Mapping>,
    /// The ranges of dropped pieces, which only the owning shard makes free again.
    pub returned: SegQueue<Range<usize>>,
    /// It is woken when a piece comes back.
    owner: Option<Waker>,
}

impl Region {
    pub fn new(mapping: Arc<Mapping>, owner: Option<Waker>) -> Arc<Self> {
        Arc::new(Self { mapping, returned: SegQueue::new(), owner })
    }
}

impl Mapping {
    /// Reserves `len` bytes, which take memory only once touched. If it `is_for_io`, it is in huge
    /// pages.
    pub fn new(len: usize, is_for_io: bool) -> io::Result<Arc<Self>> {
        let mapped_len = len + HUGE_PAGE;
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: a new anonymous mapping at an address that the kernel picks aliases nothing.
        let address = unsafe { libc::mmap(ptr::null_mut(), mapped_len, protection, flags, -1, 0) };
        let start = NonNull::new(address)
            .filter(|_| address != libc::MAP_FAILED)
            .ok_or_else(io::Error::last_os_error)?;

        let page_size = if is_for_io { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
        // Direct I/O into memory that a fork has just made copy-on-write can be lost.
        for advice in [libc::MADV_DONTFORK, page_size] {
            // SAFETY: the range is the new mapping, and neither advice changes its contents.
            unsafe { libc::madvise(address, mapped_len, advice) };
        }
        let skipped = address.addr().next_multiple_of(HUGE_PAGE) - address.addr();
        // SAFETY: `skipped` is below the HUGE_PAGE bytes mapped beyond `len`.
        let base = unsafe { start.cast::<u8>().add(skipped) };
        checker::forbid(address.addr(), mapped_len);
        Ok(Arc::new(Self { start, mapped_len, base, len, is_for_io }))
    }

    /// Gives the memory behind `range` back to the kernel, whole pages of the host only.
    ///
    /// # Safety
    /// No live piece may overlap `range`.
    pub unsafe fn release(&self, range: Range<usize>) {
        // SAFETY: it only returns a number. rustix's way to the same one crashes under valgrind.
        let host_page = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        // The kernel rounds a length up, which on a host with large pages would wipe neighbours.
        let start = range.start.next_multiple_of(host_page);
        let end = range.end.min(self.len) / host_page * host_page;
        if start < end {
            // SAFETY: the range lies in the mapping, and the caller vouches that nobody reads it.
            unsafe {
                let address = self.base.add(start).as_ptr().cast();
                libc::madvise(address, end - start, libc::MADV_DONTNEED)
            };
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: every piece holds the mapping, so none is left to point into it.
        unsafe { libc::munmap(self.start.as_ptr(), self.mapped_len) };
    }
}

/// Sole ownership of some bytes of a region. They never move, and any thread may drop them.
pub(crate) struct Piece {
    region: Arc<Region>,
    offset: usize,
    len: usize,
    /// The length that is returned to the arena, which tells from it whether this was a cell or a
    /// run of pages.
    held: usize,
}

impl Piece {
    /// # Safety
    /// No other live piece may overlap `offset..offset + len`.
    pub(super) unsafe fn claim(region: &Arc<Region>, offset: usize, len: usize) -> Self {
        assert!(offset + len <= region.mapping.len, "a piece lies within its mapping");
        let piece = Self { region: region.clone(), offset, len, held: len };
        // The checker does not see io_uring fill a buffer.
        checker::allocated(piece.address(), len, region.mapping.is_for_io);
        piece
    }

    /// A page-aligned piece that is a whole mapping, unmapped when it is dropped.
    pub fn standalone(len: usize) -> io::Result<Self> {
        let region = Region::new(Mapping::new(len, true)?, None);
        // SAFETY: the region is new.
        Ok(unsafe { Self::claim(&region, 0, len) })
    }

    /// Has the kernel back `part` with memory in one call, which is cheaper than a fault per page.
    pub fn populate(&mut self, part: Range<usize>) {
        if part.len() < POPULATE_FROM_BYTES {
            return;
        }
        let bytes = &mut self[part];
        let skipped = bytes.as_ptr().align_offset(PAGE).min(bytes.len());
        let pages = &mut bytes[skipped..];
        // Populating pages that are resident still walks them all, so one is asked about first.
        let (middle, mut residence) = (pages.len() / 2 / PAGE * PAGE, 0_u8);
        // SAFETY: it only writes a byte for the one page, which is ours.
        unsafe { libc::mincore(pages[middle..].as_mut_ptr().cast(), 1, &raw mut residence) };
        if residence & 1 == 1 {
            return;
        }
        // SAFETY: the range is ours, and this advice leaves its contents as they are. If the kernel
        // refuses it, the pages fault as usual.
        unsafe { libc::madvise(pages.as_mut_ptr().cast(), pages.len(), libc::MADV_POPULATE_WRITE) };
    }

    /// Copies `bytes` to `offset`.
    pub fn write(&mut self, offset: usize, bytes: &[u8]) {
        let target = &mut self[offset..][..bytes.len()];
        match bytes.len() {
            UNCACHED_FROM_BYTES.. => copy_uncached(target, bytes),
            _ => target.copy_from_slice(bytes),
        }
    }

    /// Shortens the piece, and gives back the whole pages that it no longer needs.
    pub fn truncate(&mut self, len: usize) {
        checker::shrunk(self.address(), self.len, self.len.min(len));
        self.len = self.len.min(len);
        let kept = self.len.max(1).next_multiple_of(PAGE);
        if kept < self.held {
            self.give_back(kept..self.held.next_multiple_of(PAGE));
            self.held = kept;
        }
    }

    /// Its offset in its arena, and the length that it takes there.
    pub fn place(&self) -> (usize, usize) {
        (self.offset, self.held)
    }

    /// A pointer that is valid for all of its bytes, for as long as it lives.
    pub(super) fn start(&mut self) -> NonNull<u8> {
        // SAFETY: a piece lies within its mapping.
        unsafe { self.region.mapping.base.add(self.offset) }
    }

    fn address(&self) -> usize {
        self.region.mapping.base.addr().get() + self.offset
    }

    fn give_back(&self, part: Range<usize>) {
        self.region.returned.push(self.offset + part.start..self.offset + part.end);
        if let Some(owner) = &self.region.owner {
            owner.wake_by_ref();
        }
    }
}

impl Deref for Piece {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped, initialised (the kernel zeroes it) and ours alone.
        unsafe {
            slice::from_raw_parts(self.region.mapping.base.add(self.offset).as_ptr(), self.len)
        }
    }
}

impl DerefMut for Piece {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `&mut self` rules out any other borrow.
        unsafe {
            slice::from_raw_parts_mut(self.region.mapping.base.add(self.offset).as_ptr(), self.len)
        }
    }
}

impl AsRef<[u8]> for Piece {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Drop for Piece {
    fn drop(&mut self) {
        checker::freed(self.address());
        self.give_back(0..self.held);
    }
}
