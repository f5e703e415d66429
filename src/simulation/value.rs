//! The values that the workload puts.

use std::cmp::Ordering;
use std::sync::LazyLock;
use std::time::Duration;

use bytes::Bytes;

use crate::{Compression, PutOptions, StorageLevel};

/// Every payload is a part of this, so making one costs nothing.
static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut noise = vec![0; 4 << 20];
    fastrand::Rng::with_seed(0).fill(&mut noise);
    noise.into()
});

/// The same, where stretches that shrink take turns with some that do not.
static TEXT: LazyLock<Bytes> = LazyLock::new(|| {
    let shrinks = |at: usize| at / 70_000 % 4 != 1 && at % 16 >= 6;
    NOISE.iter().enumerate().map(|(at, &byte)| if shrinks(at) { b' ' } else { byte }).collect()
});

/// What one put stores. No two have the same number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Value {
    pub number: usize,
    pub len: usize,
    pub metadata_len: usize,
    pub level: StorageLevel,
    pub ttl: Option<Duration>,
    /// It may expire or be evicted at any time.
    pub is_mortal: bool,
    pub is_protected: bool,
    pub shape_len: usize,
    pub is_text: bool,
    pub compression: Option<Compression>,
}

impl Value {
    pub fn bytes(self) -> Bytes {
        // Text starts with bytes of the noise, so that short values still differ.
        let (source, step) = if self.is_text { (&TEXT, 16 * 1009) } else { (&NOISE, 61) };
        source.slice(self.number * step % (1 << 20)..).slice(..self.len)
    }

    pub fn options(self) -> PutOptions {
        let mut options = PutOptions::new(self.level).metadata(self.metadata()).shape(self.shape());
        (options.is_protected, options.compression) = (self.is_protected, self.compression);
        self.ttl.into_iter().fold(options, PutOptions::ttl)
    }

    pub fn shape(self) -> Bytes {
        NOISE.slice(self.number + 1..).slice(..self.shape_len)
    }

    pub fn metadata(self) -> Bytes {
        NOISE.slice(self.number..).slice(..self.metadata_len)
    }
}

impl Ord for Value {
    fn cmp(&self, other: &Self) -> Ordering {
        self.number.cmp(&other.number)
    }
}

impl PartialOrd for Value {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}
