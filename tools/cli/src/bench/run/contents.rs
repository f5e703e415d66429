//! What each block of a benchmark holds, known without storing or computing it.

use anyhow::{Context, Result};
use parking_lot::Mutex;

/// The number of different blocks of one size.
const OFFSETS: u64 = 1 << 20;

/// Odd, so that consecutive blocks visit every offset before one repeats.
const STRIDE: u64 = 1_000_003;

/// Each block is its own window on one run of random bytes, so a write generates nothing and checking
/// a read is a comparison. The run is never freed, so that a put counts no reference to it.
#[derive(Clone, Copy)]
pub struct Contents(&'static [u8]);

impl Contents {
    /// A block's contents do not depend on `largest_block`.
    pub fn new(largest_block: u64) -> Result<Self> {
        static RANDOM: Mutex<&[u8]> = Mutex::new(&[]);
        let mut random = RANDOM.lock();
        let needed = (OFFSETS + largest_block).next_multiple_of(8) as usize;
        if random.len() < needed {
            let mut longer = Vec::new();
            longer.try_reserve_exact(needed).context("no memory for the blocks' contents")?;
            longer.resize(needed, 0);
            fastrand::Rng::with_seed(0).fill(&mut longer);
            *random = longer.leak();
        }
        Ok(Self(*random))
    }

    pub fn of(self, file: usize, block: u64, size: u64) -> &'static [u8] {
        let index = block.wrapping_add(file as u64 * (STRIDE / 3));
        &self.0[(index.wrapping_mul(STRIDE) % OFFSETS) as usize..][..size as usize]
    }
}
