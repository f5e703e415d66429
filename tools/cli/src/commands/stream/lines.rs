//! A batch's lines, and what becomes of a block that cannot be read.

use std::time::Duration;
use std::{io, thread};

use anyhow::{Result, bail};
use blockyard::ErrorKind;
use blockyard::blocking::Engine;
use blockyard::stream::{Batch, BlockInfo, Records};

use crate::output;

/// The rests between attempts to read a block.
const RETRY_DELAYS_MS: [u64; 4] = [10, 100, 400, 1000];

pub struct Lines<'a> {
    pub batch: &'a Batch,
    pub engine: &'a Engine,
    /// Whether the store outlives this run, so that the next can try a block again.
    pub is_kept: bool,
}

impl Lines<'_> {
    /// Gives the number of lines whose blocks are gone.
    pub fn for_each(&self, mut visit: impl FnMut(&[u8]) -> io::Result<()>) -> Result<u64> {
        let mut lost = 0;
        for block in self.batch.blocks() {
            let error = match self.read(block) {
                Ok(lines) => {
                    lines.iter().try_for_each(&mut visit)?;
                    continue;
                }
                Err(error) => error,
            };
            let id = block.id();
            if !matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Lost) {
                return Err(error.into());
            }
            if self.is_kept && self.engine.contains(id)? {
                bail!(
                    "{error}; its batch is kept for the next run, and if the block is lost for \
                     good, `blockyard rm {id}` on this store gives it up"
                );
            }
            output::tell(format_args!("warning: {error}"));
            lost += block.records();
        }
        Ok(lost)
    }

    fn read(&self, block: &BlockInfo) -> blockyard::Result<Records> {
        for delay in RETRY_DELAYS_MS {
            match self.batch.blocking_read(block) {
                Err(_) if self.engine.contains(block.id())? => {
                    thread::sleep(Duration::from_millis(delay));
                }
                read => return read,
            }
        }
        self.batch.blocking_read(block)
    }
}
