//! A cache's eviction policy: S3-FIFO, with a probation queue whose share adapts.
//!
//! A new block waits in the probation queue. If it is read there, it moves to the main queue, which is a
//! CLOCK. A scan therefore passes through probation alone. A block that has left is remembered as a ghost.
//! If it returns sooner than the main queue turns over, it goes straight there, which is the rule of LIRS.
//! If its queue only just lost it, that queue grows, as in ARC.
//!
//! [`Policy`] makes these decisions. Memory and disk each have one for each shard, and keep the queues.

mod ghosts;

use serde::{Deserialize, Serialize};

use self::ghosts::{Ghost, Ghosts};

/// The bounds of the probation queue's share of the bytes. It starts at the least.
const LEAST_SHARE: f64 = 1.0 / 16.0;
const MOST_SHARE: f64 = 0.9;
/// A queue grows if this much more of the cache would have kept a block that has returned.
const NEAR_MISS_SHARE: f64 = 1.0 / 8.0;
const GHOSTS_PER_BLOCK: usize = 3;
/// The memory that the ghosts take for each block that the cache has room for.
pub(crate) const GHOST_BYTES_PER_BLOCK: usize = GHOSTS_PER_BLOCK * size_of::<Ghost>();

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Queue {
    Probation,
    Main,
}

impl Queue {
    pub fn other(self) -> Self {
        if self == Self::Main { Self::Probation } else { Self::Main }
    }
}

/// Its time is in ticks, which count the blocks that have been queued.
pub(crate) struct Policy {
    now: u64,
    /// For each queue, when the last block that reached its front had been queued.
    hands: [u64; 2],
    probation_share: f64,
    /// Whether unread blocks move to the main queue too. It is decided at the first eviction.
    is_filling_main: Option<bool>,
    ghosts: Ghosts,
}

/// What a policy has learnt. It is stored in postcard's format, so its fields are fixed.
#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    now: u64,
    hands: [u64; 2],
    probation_share: f64,
    has_evicted: bool,
    ghosts: Vec<u64>,
}

impl Default for Policy {
    fn default() -> Self {
        let (now, hands, is_filling_main, ghosts) = Default::default();
        Self { now, hands, probation_share: LEAST_SHARE, is_filling_main, ghosts }
    }
}

impl Policy {
    pub fn now(&self) -> u64 {
        self.now
    }

    pub fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    pub fn ghost_bytes(&self) -> u64 {
        self.ghosts.bytes()
    }

    /// The queue for a block that joins `blocks` others. `hash` is that of its id.
    pub fn place(&mut self, hash: u32, blocks: usize) -> Queue {
        let Some(ghost) = self.ghosts.take(hash) else { return Queue::Probation };
        if let Some(queue) = ghost.queue() {
            let step = 1.0 / (blocks + 1) as f64;
            let (share, step) = match queue {
                Queue::Probation => (self.probation_share, step),
                Queue::Main => (1.0 - self.probation_share, -step),
            };
            let near_miss = self.lap(queue) as f64 * (1.0 + NEAR_MISS_SHARE / share);
            if ghost.age(self.now) as f64 <= near_miss {
                self.probation_share = (self.probation_share + step).clamp(LEAST_SHARE, MOST_SHARE);
            }
        }
        if self.is_recent(ghost) { Queue::Main } else { Queue::Probation }
    }

    /// Whether a block would be [placed](Self::place) in the main queue.
    pub fn has_returned_soon(&self, hash: u32) -> bool {
        self.ghosts.find(hash).is_some_and(|ghost| self.is_recent(ghost))
    }

    /// The queue to evict from, when each holds these `bytes`.
    pub fn queue_to_evict(&self, bytes: [u64; 2]) -> Queue {
        let is_due = bytes[0] > 0 && self.is_probation_full(bytes);
        if is_due { Queue::Probation } else { Queue::Main }
    }

    /// A cache that misses have filled starts its main queue with the oldest blocks, or a loop that is
    /// larger than the cache would get no hits for a long time. One that was filled ahead of its readers
    /// evicts them first, because those readers mostly want the newest.
    pub fn begin_eviction(&mut self, blocks: usize, misses: impl FnOnce() -> u64) {
        self.is_filling_main.get_or_insert_with(|| 2 * misses() >= blocks as u64);
    }

    /// Whether a block of `size` moves from probation to the main queue, read or not. Once one does not,
    /// none does again.
    pub fn fills_main(&mut self, [probation, main]: [u64; 2], size: u64) -> bool {
        let fills = self.is_filling_main == Some(true)
            && self.is_probation_full([probation.saturating_sub(size), main + size]);
        *self.is_filling_main.insert(fills)
    }

    pub fn note_front(&mut self, queue: Queue, queued_at: u64) {
        self.hands[queue as usize] = queued_at;
    }

    /// Remembers a block that has left `queue`, or that was turned away. The cache has room for about
    /// `capacity` blocks.
    pub fn remember(&mut self, hash: u32, queue: Option<Queue>, queued_at: u64, capacity: usize) {
        self.ghosts.insert(Ghost::new(hash, queue, queued_at), GHOSTS_PER_BLOCK * capacity);
    }

    /// Drops the ghosts that so few blocks no longer pay for.
    pub fn trim(&mut self, blocks: usize) {
        self.ghosts.trim(GHOSTS_PER_BLOCK * blocks);
    }

    pub fn snapshot(&self, with_ghosts: bool) -> Snapshot {
        let Self { now, hands, probation_share, .. } = *self;
        let ghosts = if with_ghosts { self.ghosts.words().collect() } else { Vec::new() };
        let has_evicted = self.is_filling_main == Some(false);
        Snapshot { now, hands, probation_share, has_evicted, ghosts }
    }

    /// Goes on from `snapshot`, as if no time had passed, with ghosts for at most `capacity` blocks.
    pub fn restore(&mut self, snapshot: Snapshot, capacity: usize) {
        let shift = self.now.wrapping_sub(snapshot.now);
        self.hands = snapshot.hands.map(|hand| hand.wrapping_add(shift));
        if (LEAST_SHARE..=MOST_SHARE).contains(&snapshot.probation_share) {
            self.probation_share = snapshot.probation_share;
        }
        self.is_filling_main = snapshot.has_evicted.then_some(false);
        let kept = snapshot.ghosts.len().min(GHOSTS_PER_BLOCK * capacity);
        self.ghosts = Ghosts::from_words(&snapshot.ghosts[..kept], shift);
    }

    /// How long a block takes to reach the front of `queue`.
    fn lap(&self, queue: Queue) -> u64 {
        self.now.wrapping_sub(self.hands[queue as usize])
    }

    fn is_recent(&self, ghost: Ghost) -> bool {
        ghost.age(self.now) < self.lap(Queue::Main)
    }

    fn is_probation_full(&self, [probation, main]: [u64; 2]) -> bool {
        probation as f64 >= self.probation_share * (probation + main) as f64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each queue takes 100 ticks, and the time is 1000.
    fn running() -> Policy {
        Policy { now: 1000, hands: [900; 2], probation_share: 0.5, ..Policy::default() }
    }

    #[test]
    fn a_block_that_returns_within_a_lap_joins_the_main_queue_also_after_a_restart() {
        let mut before = running();
        before.remember(1, None, 901, 100);
        before.remember(2, None, 900, 100);
        let mut after = Policy { now: 7, ..Policy::default() };
        after.restore(before.snapshot(true), 100);
        for mut policy in [before, after] {
            let queues = [1, 2, 3, 1].map(|hash| policy.place(hash, 100) == Queue::Main);
            assert_eq!(queues, [true, false, false, false]);
        }
    }

    #[test]
    fn only_a_near_miss_makes_its_queue_grow() {
        let share_after = |queue, queued_at| {
            let mut policy = running();
            policy.remember(1, queue, queued_at, 100);
            policy.place(1, 3);
            policy.probation_share
        };
        assert_eq!(share_after(Some(Queue::Probation), 875), 0.75);
        assert_eq!(share_after(Some(Queue::Main), 875), 0.25);
        assert_eq!(share_after(Some(Queue::Probation), 874), 0.5);
        assert_eq!(share_after(None, 999), 0.5);
    }
}
