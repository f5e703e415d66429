//! Reading the state that earlier streams left in the store, without changing it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use smol_str::SmolStr;

use super::outbox::Allocation;
use super::state::{Head, Name, PREFIX, Report, State, too_new};
use crate::stream::BlockInfo;
use crate::stream::backlog::Backlog;
use crate::stream::context::READ_TRIES;
use crate::stream::position::PositionKey;
use crate::stream::store::Store;
use crate::{BlockId, Error, Result};

#[derive(Default)]
pub(super) struct Stored {
    /// With every report and batch noted.
    pub head: Head,
    pub reports: BTreeMap<u64, Report>,
    pub batches: BTreeMap<u64, Range<u64>>,
    /// As of the last report.
    pub positions: BTreeMap<PositionKey, Bytes>,
    /// What cannot be read, and may be given up.
    pub damaged: Vec<(Name, Error)>,
}

/// The blocks that are still to be acknowledged.
pub(super) struct Pending {
    pub batches: Vec<Allocation>,
    /// Reported, and in no batch yet.
    pub unbatched: Vec<BlockInfo>,
}

impl Stored {
    /// Refuses a newer format, and state that cannot be read unless it is among `discarded`.
    pub async fn load(store: &dyn Store, discarded: &[String]) -> Result<Self> {
        let (mut stored, mut refusals) = (Self::default(), Vec::new());
        for (id, bytes) in read_states(store).await? {
            let name = Name::parse(id.as_str()).ok_or_else(|| too_new(id.as_str()))?;
            match bytes.and_then(|bytes| State::decode(&name, &bytes)) {
                Ok(state) => stored.insert(name, state),
                Err(error) if !error.is_damage() => return Err(error),
                Err(error) if discarded.contains(&name.print()) => {
                    stored.damaged.push((name, error))
                }
                Err(error) => refusals.push((id, error)),
            }
        }
        if let Some((_, cause)) = refusals.first() {
            let names: Vec<_> = refusals.iter().map(|(id, _)| id).collect();
            let message =
                format!("cannot read the streams' state {names:?}, which is left as it is");
            return Err(Error::new(cause.kind(), message).caused_by(cause.clone()));
        }
        stored.catch_up();
        Ok(stored)
    }

    /// The streams that have metadata or positions.
    pub fn stateful_streams(&self) -> BTreeSet<&SmolStr> {
        self.head.metadata.keys().chain(self.positions.keys().map(|it| &it.stream)).collect()
    }

    /// Whether a report is missing. A repair of the store can have removed some.
    pub fn lacks_reports(&self) -> bool {
        let unbatched = self.head.first_unbatched..self.head.next_report;
        let count = |range: &Range<u64>| self.reports.range(range.clone()).count() as u64;
        self.batches.values().chain([&unbatched]).any(|it| count(it) < it.end - it.start)
    }

    /// Leaves only the reports and batches that are garbage. `now` is on the monotonic clock.
    pub fn take_pending(&mut self, now: Duration) -> Pending {
        let (reports, mut batches) = (&mut self.reports, Vec::new());
        self.batches.retain(|&time_ms, range| {
            let sequences: Vec<_> = reports.range(range.clone()).map(|(&it, _)| it).collect();
            if sequences.iter().all(|it| reports[it].blocks.is_empty()) {
                return true;
            }
            let blocks =
                sequences.iter().filter_map(|it| reports.remove(it)).flat_map(|it| it.blocks);
            batches.push(Allocation::new(time_ms, range.clone(), blocks.collect(), now));
            false
        });
        let unbatched = reports.split_off(&self.head.first_unbatched).into_values();
        Pending { batches, unbatched: unbatched.flat_map(|report| report.blocks).collect() }
    }

    fn insert(&mut self, name: Name, state: State) {
        match (name, state) {
            (_, State::Head(head)) => self.head = head,
            (Name::Report(sequence), State::Report(it)) => drop(self.reports.insert(sequence, it)),
            (Name::Batch(time_ms), State::Batch(it)) => drop(self.batches.insert(time_ms, it)),
            (Name::Position(key), State::Position(it)) => drop(self.positions.insert(key, it)),
            _ => debug_assert!(false, "state is decoded as the kind that its name has"),
        }
    }

    /// Applies what has happened since the head was saved.
    fn catch_up(&mut self) {
        let Self { head, reports, batches, positions, damaged } = self;
        reports.iter().for_each(|(&sequence, report)| head.note_report(sequence, report));
        batches.iter().for_each(|(&time_ms, reports)| head.note_batch(time_ms, reports));
        for (name, _) in damaged {
            match name {
                Name::Head => {}
                Name::Report(sequence) => head.note_report(*sequence, &Report::default()),
                Name::Batch(time_ms) => head.note_batch(*time_ms, &(0..0)),
                Name::Position(key) => drop(head.unsaved.entry(key.clone()).or_insert(None)),
            }
        }
        head.next_report = head.next_report.max(head.first_unbatched);
        for (key, value) in head.unsaved.clone() {
            match value {
                Some(value) => positions.insert(key, value),
                None => positions.remove(&key),
            };
        }
    }
}

impl Pending {
    pub fn blocks(&self) -> impl Iterator<Item = &BlockInfo> {
        self.batches.iter().flat_map(|batch| &batch.blocks).chain(&self.unbatched)
    }

    pub fn count_in(&self, backlog: &Backlog, wall: Duration) {
        backlog.add(self.blocks().map(BlockInfo::weight).sum());
        for batch in &self.batches {
            backlog.note_report(&batch.blocks, Duration::from_millis(batch.time_ms));
            backlog.note_batch(batch.time_ms);
        }
        backlog.note_report(&self.unbatched, wall);
    }

    /// Gives each block the number that its stream has among `names`, or else a higher one.
    pub fn renumber(&mut self, names: &[SmolStr]) {
        let mut numbers: BTreeMap<_, _> = names.iter().cloned().zip(0..).collect();
        let batched = self.batches.iter_mut().map(|batch| &mut batch.blocks);
        for blocks in batched.chain([&mut self.unbatched]) {
            for block in blocks.iter_mut() {
                let beyond = block.stream.saturating_add(names.len() as u32);
                block.stream = *numbers.entry(block.stream_name.clone()).or_insert(beyond);
            }
            blocks.sort_by_key(|block| (block.stream, block.number));
        }
    }
}

/// Each piece of state, from any attempt that could read it.
async fn read_states(store: &dyn Store) -> Result<BTreeMap<BlockId, Result<Bytes>>> {
    let mut states = BTreeMap::from_iter(store.load_states(PREFIX).await?);
    for _ in 1..READ_TRIES {
        if states.values().any(Result::is_err) {
            let again = store.load_states(PREFIX).await?;
            states.extend(again.into_iter().filter(|(_, bytes)| bytes.is_ok()));
        }
    }
    Ok(states)
}
