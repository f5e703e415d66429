//! A lock for each id, granted in the order of arrival.

use std::cell::RefCell;
use std::collections::VecDeque;

use futures_util::future::join_all;
use hashbrown::HashTable;
use tokio::sync::oneshot;

/// The locked ids, by keyed hash. A collision only makes two ids wait for each other.
#[derive(Default)]
pub(super) struct KeyLocks(RefCell<HashTable<Lock>>);

struct Lock {
    hash: u64,
    /// One holder at most keeps everyone else out. The others are puts that only wait for their sync.
    holders: usize,
    is_exclusive: bool,
    /// Each says whether it may overlap with such puts.
    waiters: VecDeque<(bool, oneshot::Sender<()>)>,
}

#[must_use]
pub(super) struct KeyGuard<'a> {
    locks: &'a KeyLocks,
    hash: u64,
    is_exclusive: bool,
}

impl KeyLocks {
    pub fn is_locked(&self, hash: u64) -> bool {
        self.0.borrow().find(hash, |lock| lock.hash == hash).is_some()
    }

    pub fn try_lock(&self, hash: u64) -> Option<KeyGuard<'_>> {
        (!self.is_locked(hash)).then(|| {
            self.join(hash, false);
            KeyGuard { locks: self, hash, is_exclusive: true }
        })
    }

    pub async fn lock(&self, hash: u64) -> KeyGuard<'_> {
        self.acquire(hash, false).await
    }

    /// With `overlaps`, it does not wait for holders that have [shared](KeyGuard::share) the lock.
    ///
    /// A shard runs every request to its end, so a waiter is never dropped after it has been granted
    /// the lock.
    pub async fn acquire(&self, hash: u64, overlaps: bool) -> KeyGuard<'_> {
        if let Some(handover) = self.join(hash, overlaps) {
            let _ = handover.await;
        }
        KeyGuard { locks: self, hash, is_exclusive: true }
    }

    /// Waits for every operation that has arrived so far. For each locked id it returns the hash,
    /// and what `note` returned between those operations and any later one.
    pub async fn wait_for_all<T>(&self, note: impl Fn() -> T) -> Vec<(u64, T)> {
        let taken: Vec<_> = self.0.borrow().iter().map(|lock| lock.hash).collect();
        let wait = async |hash| {
            let _guard = self.lock(hash).await;
            (hash, note())
        };
        join_all(taken.into_iter().map(&wait)).await
    }

    /// Takes the lock, or else queues for it.
    fn join(&self, hash: u64, overlaps: bool) -> Option<oneshot::Receiver<()>> {
        let mut table = self.0.borrow_mut();
        let free = Lock { hash, holders: 0, is_exclusive: false, waiters: VecDeque::new() };
        let lock = table.entry(hash, |it| it.hash == hash, |it| it.hash).or_insert(free).into_mut();
        if lock.waiters.is_empty() && lock.try_take(overlaps) {
            return None;
        }
        let (sender, receiver) = oneshot::channel();
        lock.waiters.push_back((overlaps, sender));
        Some(receiver)
    }
}

impl Lock {
    fn try_take(&mut self, overlaps: bool) -> bool {
        let is_free = self.holders == 0 || (overlaps && !self.is_exclusive);
        if is_free {
            (self.holders, self.is_exclusive) = (self.holders + 1, true);
        }
        is_free
    }
}

impl KeyGuard<'_> {
    /// Lets the next put of the id append while this one waits for its sync, so that they share it.
    pub fn share(&mut self) {
        self.release(0);
    }

    fn release(&mut self, holders: usize) {
        let mut table = self.locks.0.borrow_mut();
        let Ok(mut entry) = table.find_entry(self.hash, |it| it.hash == self.hash) else { return };
        let lock = entry.get_mut();
        lock.holders -= holders;
        lock.is_exclusive &= !std::mem::take(&mut self.is_exclusive);
        if let Some(&(overlaps, _)) = lock.waiters.front()
            && lock.try_take(overlaps)
        {
            lock.waiters.pop_front().map(|(_, next)| next.send(()));
        } else if lock.holders == 0 {
            entry.remove();
        }
    }
}

impl Drop for KeyGuard<'_> {
    fn drop(&mut self) {
        self.release(1);
    }
}
