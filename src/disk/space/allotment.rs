//! One file's share of the disk quota.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// The part of the quota that one file takes. It is given back when dropped.
pub(in crate::disk) struct Allotment {
    used: Arc<AtomicU64>,
    bytes: AtomicU64,
}

impl Allotment {
    pub(super) fn empty(used: Arc<AtomicU64>) -> Self {
        Self { used, bytes: 0.into() }
    }

    /// Takes on `bytes` that the caller has already added to the quota's total.
    pub(super) fn add_charged(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Relaxed);
    }

    /// Moves `bytes` to `other` and leaves the total alone, so that nobody else can take them.
    pub(super) fn transfer(&self, other: &Self, bytes: u64) {
        self.bytes.fetch_sub(bytes, Relaxed);
        other.add_charged(bytes);
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    /// Records what the file takes, whatever the quota says.
    pub fn set(&self, bytes: u64) {
        self.used.fetch_add(bytes.wrapping_sub(self.bytes.swap(bytes, Relaxed)), Relaxed);
    }

    /// Leaves its bytes charged for good, because the file outlives it.
    pub fn abandon(&self) {
        self.bytes.store(0, Relaxed);
    }

    /// Moves its bytes to a new allotment.
    pub fn take(&self) -> Self {
        Self { used: self.used.clone(), bytes: self.bytes.swap(0, Relaxed).into() }
    }
}

impl Drop for Allotment {
    fn drop(&mut self) {
        self.set(0);
    }
}
