//! A cheap clock for recency. A shared counter would make readers fight over its cache line.

#![allow(unsafe_code)]

/// A multiple of four that grows with time. Skew between cores can only blur the order of eviction.
#[inline]
pub(super) fn now() -> u64 {
    ticks() << 2
}

#[cfg(all(target_arch = "x86_64", not(test)))]
#[inline]
fn ticks() -> u64 {
    // SAFETY: every x86-64 processor has this instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

#[cfg(not(any(target_arch = "x86_64", test)))]
fn ticks() -> u64 {
    use std::sync::LazyLock;
    use std::time::Instant;

    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    START.elapsed().as_nanos() as u64
}

/// A simulation must evict the same blocks whenever it is replayed.
#[cfg(test)]
fn ticks() -> u64 {
    use std::sync::atomic::{AtomicU64, Ordering};

    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}
