//! Per-block ordering: operations on one id take turns, in the order they arrived.

use std::cell::RefCell;
use std::collections::VecDeque;

use futures_util::future::join_all;
use hashbrown::HashTable;
use tokio::sync::oneshot;

/// The ids whose turn is taken, by keyed hash, and who waits for each. A collision only makes two
/// ids wait for each other.
#[derive(Default)]
pub(super) struct Turns(RefCell<HashTable<(u64, VecDeque<oneshot::Sender<()>>)>>);

#[must_use]
pub(super) struct Turn<'a> {
    turns: &'a Turns,
    hash: u64,
}

impl Turns {
    pub fn is_taken(&self, hash: u64) -> bool {
        self.0.borrow().find(hash, |(taken, _)| *taken == hash).is_some()
    }

    pub fn try_take(&self, hash: u64) -> Option<Turn<'_>> {
        self.join(hash, |_| ()).is_none().then(|| Turn { turns: self, hash })
    }

    /// A shard runs every request to its end, so a waiter is never dropped with its turn unused.
    pub async fn take(&self, hash: u64) -> Turn<'_> {
        let queued = self.join(hash, |waiters| {
            let (sender, receiver) = oneshot::channel();
            waiters.push_back(sender);
            receiver
        });
        if let Some(handover) = queued {
            let _ = handover.await;
        }
        Turn { turns: self, hash }
    }

    /// Waits for the operations that have arrived so far, on whatever id. It gives each id's hash, with
    /// what `note` said between those operations and any later one.
    pub async fn wait_for_all<T>(&self, note: impl Fn() -> T) -> Vec<(u64, T)> {
        let taken: Vec<_> = self.0.borrow().iter().map(|(hash, _)| *hash).collect();
        let wait = async |hash| {
            let _turn = self.take(hash).await;
            (hash, note())
        };
        join_all(taken.into_iter().map(&wait)).await
    }

    /// Takes the turn if it is free, and otherwise gives `wait` the queue for it.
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

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let mut table = self.turns.0.borrow_mut();
        if let Ok(mut entry) = table.find_entry(self.hash, |(taken, _)| *taken == self.hash) {
            match entry.get_mut().1.pop_front() {
                Some(next) => drop(next.send(())),
                None => drop(entry.remove()),
            }
        }
    }
}
