//! What each block of a benchmark holds, known without storing or computing it.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use parking_lot::Mutex;

use crate::bench::job::Buffers;

/// The number of different blocks of one size.
const OFFSETS: u64 = 1 << 20;

/// Odd, so that consecutive blocks visit every offset before one repeats.
const STRIDE: u64 = 1_000_003;

/// Each block is its own window on one run of bytes, so a write generates nothing and checking a
/// read is a comparison. The run is never freed, so that a put counts no reference to it.
#[derive(Clone, Copy)]
pub struct Contents {
    run: &'static [u8],
    block_size: usize,
    /// The percentage of the blocks that differ from the one before.
    distinct: u64,
}

impl Contents {
    pub fn new(buffers: &Buffers, block_size: u64) -> Result<Self> {
        /// By the size of a chunk, the random bytes that it starts with, and what fills its rest.
        type Runs = BTreeMap<(usize, usize, Vec<u8>), &'static [u8]>;
        static RUNS: Mutex<Runs> = Mutex::new(BTreeMap::new());

        let block_size = block_size as usize;
        let needed = OFFSETS as usize + block_size.next_power_of_two();
        let is_filled = buffers.are_zero || !buffers.pattern.is_empty();
        let (chunk, random) = match (buffers.compressible as usize, buffers.chunk.unwrap_or(512)) {
            (0, _) => (needed, if is_filled { 0 } else { needed }),
            (percent, chunk) => {
                let chunk = if chunk == 0 { block_size } else { block_size.min(chunk as usize) };
                (chunk, chunk * (100 - percent) / 100)
            }
        };
        let mut runs = RUNS.lock();
        let run = runs.entry((chunk, random, buffers.pattern.clone())).or_default();
        if run.len() < needed {
            let (mut longer, mut rng) = (Vec::new(), fastrand::Rng::with_seed(0));
            longer.try_reserve_exact(needed).context("no memory for the blocks' contents")?;
            longer.resize(needed, 0);
            for chunk in longer.chunks_mut(chunk) {
                let (start, rest) = chunk.split_at_mut(random.min(chunk.len()));
                rng.fill(start);
                rest.iter_mut().zip(buffers.pattern.iter().cycle()).for_each(|it| *it.0 = *it.1);
            }
            *run = longer.leak();
        }
        Ok(Self {
            run,
            block_size,
            distinct: if random == 0 { 0 } else { 100 - buffers.duplicates },
        })
    }

    pub fn of(self, file: usize, block: u64) -> &'static [u8] {
        let first = if self.distinct == 0 { 0 } else { file as u64 * (STRIDE / 3) };
        let index = first + block * self.distinct / 100;
        &self.run[(index.wrapping_mul(STRIDE) % OFFSETS) as usize..][..self.block_size]
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;
    use crate::bench::load::plan_of;

    fn blocks(options: &str) -> Vec<&'static [u8]> {
        let plan = plan_of(&format!("rw=write size=400k {options}"));
        let contents = Contents::new(&plan.stages[0].files[0].buffers, 4096).unwrap();
        (0..100).map(|block| contents.of(1, block)).collect()
    }

    #[test]
    fn blocks_hold_what_the_job_asks_for() {
        let distinct = |options| HashSet::<_>::from_iter(blocks(options)).len();
        let options =
            ["refill_buffers", "dedupe_percentage=30", "verify_pattern=%o", "zero_buffers"];
        assert_eq!(options.map(distinct), [100, 70, 100, 1]);
        let zeros = |options| blocks(options)[7].iter().filter(|&&it| it == 0).count() * 100 / 4096;
        let options = ["zero_buffers=0", "buffer_compress_percentage=75", "zero_buffers=1"];
        assert_eq!(options.map(zeros), [0, 75, 100]);
        assert!(blocks("buffer_pattern=0xdead\"ab\"258")[7].starts_with(b"\xde\xadab\x02\x01\xde"));
    }
}
