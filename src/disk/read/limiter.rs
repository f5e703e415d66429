//! How much a shard reads at once.
//!
//! Shards that share a device get its time in proportion to what they have in flight. Under one
//! fixed limit, callers of the shard with the longer backlog would wait twice as long as the mean.
//! So the limit follows the backlog.

use std::cell::Cell;

use tokio::sync::{Semaphore, SemaphorePermit};

use crate::arena::PAGE;
use crate::limits::shard_share;

/// A quarter of the backlog may be on its way from the device, and at least a quarter of the most.
const BACKLOG_FRACTION: usize = 4;
const LEAST_FRACTION: usize = 4;
const MOST_PAGES: usize = (16 << 20) / PAGE;

pub(in crate::disk) struct ReadLimiter {
    permits: Semaphore,
    /// This shard's share of [`MOST_PAGES`].
    most: usize,
    /// The pages of the reads that wait or are under way.
    backlog: Cell<usize>,
}

/// One read's share of the limit.
pub(in crate::disk) struct Place<'a> {
    room: &'a ReadLimiter,
    pages: usize,
    _permit: Option<SemaphorePermit<'a>>,
}

impl ReadLimiter {
    pub fn new(shards: usize) -> Self {
        let most = shard_share(MOST_PAGES, shards);
        Self { permits: Semaphore::new(most), most, backlog: 0.into() }
    }

    /// Waits until a read of this many pages may start. Reads start in the order that they arrived.
    pub async fn enter(&self, pages: usize) -> Place<'_> {
        self.backlog.update(|backlog| backlog + pages);
        let mut place = Place { room: self, pages, _permit: None };
        let most = self.most;
        let limit = (self.backlog.get() / BACKLOG_FRACTION).clamp(most / LEAST_FRACTION, most);
        // The semaphore's size is fixed, so a lower limit is enforced by taking more permits per
        // page. Where it can, a read takes at most half, so that two overlap.
        let price = (pages * most / limit).min(most / 2).max(pages).min(most);
        place._permit = self.permits.acquire_many(price as u32).await.ok();
        place
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.room.backlog.update(|backlog| backlog - self.pages);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;
    use std::task::{Context, Poll, Waker};

    use futures_util::FutureExt;

    use super::*;

    /// How many reads are under way once `callers` have each kept reading for a while.
    fn steady_depth(callers: usize, mebibytes: usize) -> usize {
        let (room, cx) = (ReadLimiter::new(1), &mut Context::from_waker(Waker::noop()));
        let (mut waiting, mut reading) = (VecDeque::new(), VecDeque::new());
        for _ in 0..4 * callers {
            reading.pop_front();
            while waiting.len() + reading.len() < callers {
                waiting.push_back(room.enter((mebibytes << 20) / PAGE).boxed_local());
            }
            waiting.retain_mut(|entry| match entry.poll_unpin(cx) {
                Poll::Ready(place) => {
                    reading.push_back(place);
                    false
                }
                Poll::Pending => true,
            });
        }
        let depth = reading.len();
        drop((waiting, reading));
        assert_eq!(room.backlog.get(), 0);
        depth
    }

    #[test]
    fn the_depth_follows_the_backlog_within_bounds() {
        assert_eq!([2, 8, 32, 64, 200].map(|callers| steady_depth(callers, 1)), [2, 4, 8, 16, 16]);
        assert_eq!([4, 20].map(|mebibytes| steady_depth(3, mebibytes)), [2, 1]);
    }
}
