//! A lock for each id, granted in the order of arrival.

use std::cell::RefCell;
use std::collections::VecDeque;

use futures_util::future::join_all;
use hashbrown::HashTable;
use tokio::sync::oneshot;

/// The locked ids, by keyed hash, and who waits for each. A collision only makes two ids wait for
/// each other.
#[derive(Default)]
pub(super) struct KeyLocks(RefCell<HashTable<(u64, VecDeque<oneshot::Sender<()>>)>>);

#[must_use]
pub(super) struct KeyGuard<'a> {
    locks: &'a KeyLocks,
    hash: u64,
}

impl KeyLocks {
    pub fn is_locked(&self, hash: u64) -> bool {
        self.0.borrow().find(hash, |(taken, _)| *taken == hash).is_some()
    }

    pub fn try_lock(&self, hash: u64) -> Option<KeyGuard<'_>> {
        self.join(hash, |_| ()).is_none().then(|| KeyGuard { locks: self, hash })
    }

    /// A shard runs every request to its end, so a waiter is never dropped after it has been
    /// granted the lock.
    pub async fn lock(&self, hash: u64) -> KeyGuard<'_> {
        let queued = self.join(hash, |waiters| {
            let (sender, receiver) = oneshot::channel();
            waiters.push_back(sender);
            receiver
        });
        if let Some(handover) = queued {
            let _ = handover.await;
        }
        KeyGuard { locks: self, hash }
    }

    /// Waits for every operation that has arrived so far. For each locked id it returns the hash,
    /// and what `note` returned between those operations and any later one.
    pub async fn wait_for_all<T>(&self, note: impl Fn() -> T) -> Vec<(u64, T)> {
        let taken: Vec<_> = self.0.borrow().iter().map(|(hash, _)| *hash).collect();
        let wait = async |hash| {
            let _guard = self.lock(hash).await;
            (hash, note())
        };
        join_all(taken.into_iter().map(&wait)).await
    }

    /// Takes the lock if it is free, and otherwise calls `wait` with its queue.
    fn join<T>(
        &self,
        hash: u64,
        wait: impl FnOnce(&mut VecDeque<oneshot::Sender<()>>) -> T,
    ) -> Option<T> {
        let mut table = self.0.borrow_mut();
        if let Some((_, waiters)) = table.find_mut(hash, |(taken, _)| *taken == hash) {
            return Some(wait(waiters));
        }
        table.insert_unique(hash, (hash, VecDeque::new()), |(hash, _)| *hash);
        None
    }
}

impl Drop for KeyGuard<'_> {
    fn drop(&mut self) {
        let mut table = self.locks.0.borrow_mut();
        if let Ok(mut entry) = table.find_entry(self.hash, |(taken, _)| *taken == self.hash) {
            match entry.get_mut().1.pop_front() {
                Some(next) => drop(next.send(())),
                None => drop(entry.remove()),
            }
        }
    }
}
