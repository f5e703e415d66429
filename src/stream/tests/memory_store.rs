//! A store that reorders its work, fails on request, and forgets what was not synced.

use std::collections::BTreeMap;
use std::future::pending;
use std::sync::{Mutex, MutexGuard};

use bytes::Bytes;
use futures_lite::future::yield_now;

use crate::stats::StreamStatsSource;
use crate::stream::store::{Step, Store};
use crate::{BlockId, Error, ErrorKind, Result, StorageLevel};

/// Blocks and state by name, with their labels.
type Contents = BTreeMap<String, (Bytes, Bytes)>;

pub struct MemoryStore(Mutex<Disk>);

pub struct Disk {
    pub contents: Contents,
    pub random: fastrand::Rng,
    /// The changes and syncs that remain before the power fails.
    pub steps_left: Option<usize>,
    /// The next so many changes to names that start like this fail.
    pub fault: Option<(&'static str, ErrorKind, usize)>,
    /// The next so many reads of names that start like this fail.
    pub read_fault: Option<(String, ErrorKind, usize)>,
    /// The most bytes of blocks that it holds.
    pub quota: u64,
    durable: Contents,
    unsynced: Vec<(String, Option<(Bytes, Bytes)>)>,
}

impl MemoryStore {
    pub fn new(seed: u64) -> Self {
        let (contents, durable, unsynced) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        Self(Mutex::new(Disk {
            contents,
            random,
            steps_left: None,
            fault: None,
            read_fault: None,
            quota: u64::MAX,
            durable,
            unsynced,
        }))
    }

    pub fn disk(&self) -> MutexGuard<'_, Disk> {
        self.0.lock().unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        self.disk().contents.keys().cloned().collect()
    }

    /// Keeps a random part of the unsynced changes.
    pub fn lose_power(&self) {
        let disk = &mut *self.disk();
        disk.unsynced.retain(|_| disk.random.bool());
        disk.sync();
        (disk.contents, disk.steps_left) = (disk.durable.clone(), None);
    }

    async fn step(&self) {
        let turns = self.disk().random.usize(..4);
        for _ in 0..turns {
            yield_now().await;
        }
        let has_power = {
            let steps_left = &mut self.disk().steps_left;
            *steps_left = steps_left.map(|steps| steps.saturating_sub(1));
            *steps_left != Some(0)
        };
        if !has_power {
            pending().await
        }
    }

    fn change<'a>(&'a self, name: &'a str, value: Option<(Bytes, Bytes)>) -> Step<'a> {
        Box::pin(async move {
            self.step().await;
            let disk = &mut *self.disk();
            let mut outcome = Ok(());
            if let Some((prefix, kind, times @ 1..)) = &mut disk.fault
                && name.starts_with(*prefix)
                && (value.is_some() || *kind != ErrorKind::DiskFull)
            {
                *times -= 1;
                outcome = Err(Error::new(*kind, format!("injected fault in {name}")));
            }
            let is_block = |name: &str| name.starts_with("input-");
            let blocks = disk.contents.iter().filter(|it| is_block(it.0)).map(|it| it.1);
            let bytes: usize = blocks.chain(&value).map(|(data, _)| data.len()).sum();
            if is_block(name) && value.is_some() && bytes as u64 > disk.quota {
                outcome = Err(Error::new(ErrorKind::DiskFull, "the quota is used up"));
            }
            // A write that reports an I/O error may have happened.
            let is_unsure = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::Io);
            if outcome.is_ok() || (is_unsure && disk.random.bool()) {
                apply(&mut disk.contents, name.to_owned(), value.clone());
                disk.unsynced.push((name.to_owned(), value));
            }
            outcome
        })
    }

    fn check_read(&self, name: &str) -> Result<()> {
        match &mut self.disk().read_fault {
            Some((prefix, kind, times @ 1..)) if name.starts_with(&**prefix) => {
                *times -= 1;
                Err(Error::new(*kind, format!("injected fault in {name}")))
            }
            _ => Ok(()),
        }
    }

    fn find<T>(&self, prefix: &str, show: impl Fn(BlockId, &(Bytes, Bytes)) -> T) -> Vec<T> {
        let contents = self.disk().contents.clone();
        let found = contents.iter().filter(|(name, _)| name.starts_with(prefix));
        found.map(|(name, value)| show(name.parse().unwrap(), value)).collect()
    }
}

impl Disk {
    /// Replaces something behind the streams' back.
    pub fn plant(&mut self, name: &str, data: &'static [u8]) {
        self.unsynced.push((name.to_owned(), Some((data.into(), Bytes::new()))));
        self.sync();
        self.contents = self.durable.clone();
    }

    fn sync(&mut self) {
        self.unsynced.drain(..).for_each(|(name, value)| apply(&mut self.durable, name, value));
    }
}

fn apply(contents: &mut Contents, name: String, value: Option<(Bytes, Bytes)>) {
    match value {
        Some(value) => contents.insert(name, value),
        None => contents.remove(&name),
    };
}

fn ready<'a, T: Send + 'a>(value: T) -> Step<'a, T> {
    Box::pin(async { Ok(value) })
}

impl Store for MemoryStore {
    fn claim(&self, _: StreamStatsSource) -> Option<Box<dyn Send>> {
        Some(Box::new(()))
    }

    fn put_block<'a>(
        &'a self,
        id: &'a BlockId,
        data: Bytes,
        label: Bytes,
        _: StorageLevel,
    ) -> Step<'a> {
        self.change(id.as_str(), Some((data, label)))
    }

    fn get_block<'a>(&'a self, id: &'a BlockId) -> Step<'a, Option<Bytes>> {
        let data = self.disk().contents.get(id.as_str()).map(|(data, _)| data.clone());
        Box::pin(async move { self.check_read(id.as_str()).map(|()| data) })
    }

    fn describe_block<'a>(&'a self, id: &'a BlockId) -> Step<'a, Option<(Bytes, u64)>> {
        let describe = |(data, label): &(Bytes, Bytes)| (label.clone(), data.len() as u64);
        let found = self.disk().contents.get(id.as_str()).map(describe);
        Box::pin(async move { self.check_read(id.as_str()).map(|()| found) })
    }

    fn remove_block<'a>(&'a self, id: &'a BlockId) -> Step<'a> {
        self.change(id.as_str(), None)
    }

    fn list_blocks<'a>(&'a self, prefix: &'a str) -> Step<'a, Vec<BlockId>> {
        ready(self.find(prefix, |id, _| id))
    }

    fn put_state<'a>(&'a self, name: &'a str, data: Bytes) -> Step<'a> {
        self.change(name, Some((data, Bytes::new())))
    }

    fn remove_state<'a>(&'a self, name: &'a str) -> Step<'a> {
        self.change(name, None)
    }

    fn load_states<'a>(&'a self, prefix: &'a str) -> Step<'a, Vec<(BlockId, Result<Bytes>)>> {
        ready(self.find(prefix, |id, (data, _)| {
            (id.clone(), self.check_read(id.as_str()).map(|()| data.clone()))
        }))
    }

    fn sync(&self) -> Step<'_> {
        Box::pin(async {
            self.step().await;
            self.disk().sync();
            Ok(())
        })
    }

    fn is_persistent(&self) -> bool {
        true
    }

    fn free_space(&self) -> u64 {
        u64::MAX
    }

    fn memory_budget(&self) -> u64 {
        1 << 30
    }

    fn disk_quota(&self) -> u64 {
        self.disk().quota
    }

    fn largest_block(&self) -> u64 {
        self.disk_quota()
    }
}
