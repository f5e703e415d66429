//! Telling valgrind's memcheck which bytes of a mapping are allocated. To it, all of them would be.
//!
//! A request is five instructions that do nothing on a real processor, and only builds with debug
//! assertions on x86-64 have them. That lets `.ci/memcheck` run the ordinary test binaries. The crates
//! for this would make every build need libclang.

#![allow(unsafe_code)]

// The request numbers of `valgrind.h` and `memcheck.h`, which are part of valgrind's ABI.
const MALLOCLIKE_BLOCK: usize = 0x1301;
const FREELIKE_BLOCK: usize = 0x1302;
const RESIZEINPLACE_BLOCK: usize = 0x130b;
const MAKE_MEM_NOACCESS: usize = 0x4d43_0000;

pub(super) fn forbid(address: usize, len: usize) {
    request([MAKE_MEM_NOACCESS, address, len, 0, 0, 0]);
}

/// Unless it `is_initialised`, using a byte that has not been written since is an error.
pub(super) fn allocated(address: usize, len: usize, is_initialised: bool) {
    request([MALLOCLIKE_BLOCK, address, len.max(1), 0, is_initialised.into(), 0]);
}

/// Valgrind refuses to shrink a block to nothing, so an empty one counts as a byte.
pub(super) fn shrunk(address: usize, from: usize, to: usize) {
    request([RESIZEINPLACE_BLOCK, address, from.max(1), to.max(1), 0, 0]);
}

pub(super) fn freed(address: usize) {
    request([FREELIKE_BLOCK, address, 0, 0, 0, 0]);
}

#[cfg(all(debug_assertions, target_arch = "x86_64", not(miri)))]
fn request(words: [usize; 6]) {
    // SAFETY: the rotations add up to two whole turns, and the exchange is of a register with itself.
    // Valgrind takes them as a sign to read `words` and to answer in rdx.
    unsafe {
        std::arch::asm!(
            "rol rdi, 3", "rol rdi, 13", "rol rdi, 61", "rol rdi, 51", "xchg rbx, rbx",
            in("rax") words.as_ptr(),
            out("rdx") _,
            options(nostack),
        );
    }
}

#[cfg(not(all(debug_assertions, target_arch = "x86_64", not(miri))))]
fn request(_: [usize; 6]) {}

/// Deliberate faults. `.ci/memcheck` fails unless valgrind reports each, so it cannot go blind.
#[cfg(test)]
mod faults {
    use std::hint::black_box;
    use std::task::Waker;

    use crate::arena::{AddressSpace, Arena, PAGE, Piece};

    /// Reads the byte at `offset` from a piece of `len` bytes, after `harm` has had the piece.
    fn read(len: usize, offset: usize, harm: impl FnOnce(&mut Option<Piece>)) {
        let mut arena = Arena::elastic(AddressSpace::new(4 * PAGE).unwrap(), Waker::noop().clone());
        let mut piece = arena.allocate_contiguous(len);
        let address = piece.as_ref().unwrap().as_ptr().expose_provenance();
        harm(&mut piece);
        // SAFETY: the byte is in the arena's mapping, and no reference to it is alive.
        let byte = unsafe { ((address + offset) as *const u8).read_volatile() };
        assert_eq!(black_box(byte), 0);
    }

    #[test]
    #[ignore = "for valgrind to catch"]
    fn use_after_free() {
        read(100, 0, |piece| *piece = None);
    }

    #[test]
    #[ignore = "for valgrind to catch"]
    fn use_after_truncation() {
        read(2 * PAGE, PAGE, |piece| piece.as_mut().unwrap().truncate(10));
    }

    #[test]
    #[ignore = "for valgrind to catch"]
    fn overrun() {
        read(100, 100, |_| ());
    }

    #[test]
    #[ignore = "for valgrind to catch"]
    fn use_before_filling() {
        read(100, 0, |_| ());
    }
}
