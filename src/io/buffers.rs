//! Page-aligned buffers for direct I/O.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::Clock;
use crate::activity::Activity;
use crate::arena::{Arena, PAGE, Piece};
use crate::{Error, Result};

/// A pool takes memory only as far as it has been filled since it was last idle.
const POOL_BYTES: usize = 32 << 20;

/// A device fills a buffer more slowly while a processor's cache still holds the last contents,
/// which checking them has put there. Buffers therefore take turns, through this much of the pool.
const ROTATION_BYTES: usize = 16 << 20;

/// Smaller reads gain nothing from rotation, so they do not make the pool grow for it.
const ROTATED_READ_BYTES: usize = 32 << 10;

/// A pool that is not used for this long, or at most twice that, returns to the kernel.
const IDLE_LIFE: Duration = Duration::from_secs(2);

/// The buffers of one or more shards. Callers that read their blocks use them too.
pub(crate) struct Buffers {
    pool: Mutex<Pool>,
    activity: Activity,
}

struct Pool {
    arena: Arena,
    /// How much of the pool the buffers rotate through now. It grows with each large direct read.
    rotation_bytes: usize,
}

impl Buffers {
    pub fn new() -> Result<Self> {
        let arena = Arena::fixed(POOL_BYTES).map_err(no_memory)?;
        Ok(Self {
            pool: Mutex::new(Pool { arena, rotation_bytes: 0 }),
            activity: Activity::default(),
        })
    }

    /// A buffer of at least `len` bytes, in whole pages, with arbitrary contents. It never waits: if
    /// the pool has no room, the buffer is mapped by itself.
    pub fn take(&self, len: usize) -> Result<Piece> {
        self.activity.note();
        let len = len.max(1).next_multiple_of(PAGE);
        let buffer = {
            let Pool { arena, rotation_bytes } = &mut *self.pool.lock();
            arena.collect_down_to(rotation_bytes.saturating_sub(len));
            arena.allocate_contiguous(len).or_else(|| {
                arena.collect();
                arena.allocate_contiguous(len)
            })
        };
        buffer.map_or_else(|| Piece::standalone(len).map_err(no_memory), Ok)
    }

    /// A buffer for a direct read. It has not been used for a while, so no processor has it cached.
    pub fn take_rested(&self, len: usize) -> Result<Piece> {
        if len >= ROTATED_READ_BYTES {
            let rotation_bytes = &mut self.pool.lock().rotation_bytes;
            *rotation_bytes = (*rotation_bytes + len).min(ROTATION_BYTES);
        }
        self.take(len)
    }

    /// Returns the buffers that are not in use to the kernel.
    pub fn release(&self) {
        let Pool { arena, rotation_bytes } = &mut *self.pool.lock();
        arena.release_free_pages();
        *rotation_bytes = 0;
    }

    pub async fn release_when_idle(&self, clock: &dyn Clock) {
        loop {
            self.activity.wait_for_lull(|| clock.sleep(IDLE_LIFE)).await;
            self.release();
        }
    }

    /// Hands part of a buffer to a caller, who may keep it for long. It is copied if it would hold
    /// far more than it shows, or if callers already hold so much that I/O would run short.
    pub fn lend(&self, buffer: Piece, part: Range<usize>) -> Bytes {
        if part.len() <= buffer.len() / 4
            || self.pool.lock().arena.used_bytes() > POOL_BYTES / 8 * 7
        {
            Bytes::copy_from_slice(&buffer[part])
        } else {
            Bytes::from_owner(buffer).slice(part)
        }
    }
}

fn no_memory(cause: std::io::Error) -> Error {
    Error::io("map memory for I/O buffers", cause)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn distinct_buffers(count: usize, take: impl Fn() -> Result<Piece>) -> usize {
        BTreeSet::from_iter((0..count).map(|_| take().unwrap().as_ptr())).len()
    }

    #[test]
    fn only_large_direct_reads_make_buffers_take_turns() {
        let (buffers, len) = (Buffers::new().unwrap(), 1 << 20);
        assert_eq!(distinct_buffers(100, || buffers.take(len)), 1);
        assert_eq!(distinct_buffers(10_000, || buffers.take_rested(PAGE)), 1);
        assert_eq!(distinct_buffers(100, || buffers.take_rested(len)), ROTATION_BYTES / len);
    }

    #[test]
    fn resting_buffers_are_given_up_when_the_rest_of_the_pool_is_fragmented() {
        let (buffers, len) = (Buffers::new().unwrap(), 1 << 20);
        let mut held = Vec::from_iter((0..POOL_BYTES / len).map(|_| buffers.take_rested(len).ok()));
        let first = held[0].as_ref().unwrap().as_ptr();
        // Those dropped first leave only runs of five.
        (6..32).filter(|it| it % 6 != 0).chain(0..6).for_each(|number| held[number] = None);
        assert_eq!(buffers.take(6 * len).unwrap().as_ptr(), first);
    }
}
