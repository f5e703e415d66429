//! Reading what earlier streams left in the store, and sweeping what they no longer need.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::Bytes;

use super::journal::{remove_all, synced};
use super::outbox::Allocation;
use super::state::{Head, Name, PREFIX, State, from_label, too_new};
use crate::stream::BlockInfo;
use crate::stream::block::ID_PREFIX;
use crate::stream::context::{Context, READ_TRIES, reread};
use crate::stream::store::Store;
use crate::{BlockId, Error, ErrorKind, Result};

/// This exceeds the number of blocks that one run can have stored and not reported.
const UNREPORTED_NUMBERS: u64 = 1 << 20;

pub(super) struct Recovered {
    /// As it is now stored.
    pub head: Head,
    pub batches: Vec<Allocation>,
    /// Reported, and in no batch yet.
    pub unbatched: Vec<BlockInfo>,
}

#[derive(Default)]
struct Stored {
    head: Head,
    reports: BTreeMap<u64, Vec<BlockInfo>>,
    batches: BTreeMap<u64, Range<u64>>,
    damaged: Vec<Name>,
}

pub(super) async fn recover(context: &Context) -> Result<Recovered> {
    let store = &*context.store;
    let Stored { mut head, mut reports, batches, damaged } = load(context).await?;
    let present: BTreeSet<_> = store.list_blocks(ID_PREFIX).await?.into_iter().collect();

    // A repair of the store can have removed reports.
    let unbatched = head.first_unbatched..head.next_report;
    let is_whole = |it: &Range<u64>| reports.range(it.clone()).count() as u64 == it.end - it.start;
    let lacks_reports = !batches.values().chain([&unbatched]).all(is_whole);

    let batches = batches.into_iter().map(|(time_ms, range)| {
        let sequences: Vec<_> = reports.range(range.clone()).map(|(&it, _)| it).collect();
        let blocks = sequences.iter().filter_map(|it| reports.remove(it)).flatten().collect();
        Allocation::new(time_ms, range, blocks, context.runtime.now())
    });
    let (batches, emptied): (Vec<_>, Vec<_>) = batches.partition(|it| !it.blocks.is_empty());
    let mut unbatched: Vec<_> =
        reports.split_off(&head.first_unbatched).into_values().flatten().collect();

    let wanted = batches.iter().flat_map(|batch| &batch.blocks).chain(&unbatched);
    let wanted: BTreeSet<_> = wanted.map(BlockInfo::id).collect();
    // An orphan is a block that no report names. If state was lost it may have named them, and
    // delivering twice is better than losing records.
    let delivers_orphans = lacks_reports || !damaged.is_empty();
    let mut orphans = Vec::new();
    for id in present.iter().filter(|id| !wanted.contains(id)) {
        match identify(store, id).await {
            // The block may be a user's, so it is left alone. If it is a stream's, a later start
            // deletes it.
            Err(error) if error.is_damage() && !delivers_orphans => {}
            identified => orphans.extend(identified?),
        }
    }

    // A block with no records holds a part of a record that never ended.
    let (mut found, orphans): (Vec<_>, Vec<_>) =
        orphans.into_iter().partition(|block| delivers_orphans && block.records > 0);
    if !found.is_empty() {
        let message = "some of the streams' state is lost; records can come again, or out of order";
        context.note_store_error(&Error::new(ErrorKind::Corrupt, message));
        let (sequence, report) = (head.next_report, State::Report(found.clone()));
        synced(store, store.put_state(&Name::Report(sequence).print(), report.encode())).await?;
        head.note_report(sequence, &found);
        unbatched.append(&mut found);
    }

    let now_micros = context.runtime.wall().as_micros() as u64;
    head.next_block = now_micros.max(head.next_block + UNREPORTED_NUMBERS);
    let name = Name::Head.print();
    synced(store, store.put_state(&name, State::Head(head.clone()).encode())).await?;

    let garbage = (reports.into_keys().map(Name::Report))
        .chain(emptied.iter().map(|batch| Name::Batch(batch.time_ms)))
        .chain(damaged.into_iter().filter(|&name| name != Name::Head));
    let garbage: Vec<_> = garbage.map(Name::print).collect();
    synced(store, remove_all(store, &garbage, &orphans)).await?;
    Ok(Recovered { head, batches, unbatched })
}

/// Changes nothing, so a newer format, or state that cannot be read, is refused untouched.
async fn load(context: &Context) -> Result<Stored> {
    let (mut stored, mut refusals) = (Stored::default(), Vec::new());
    for (id, bytes) in read_states(&*context.store).await? {
        let name = Name::parse(id.as_str()).ok_or_else(|| too_new(id.as_str()))?;
        match (name, bytes.and_then(|bytes| State::decode(name, &bytes))) {
            (_, Ok(State::Head(head))) => stored.head = head,
            (Name::Report(sequence), Ok(State::Report(blocks))) => {
                stored.reports.insert(sequence, blocks);
            }
            (Name::Batch(time_ms), Ok(State::Batch(reports))) => {
                stored.batches.insert(time_ms, reports);
            }
            (_, Err(error)) if !error.is_damage() => return Err(error),
            (_, Err(error)) if !context.settings.discarded_states.contains(&name.print()) => {
                refusals.push((id, error));
            }
            (_, damage) => {
                damage.err().inspect(|error| context.note_store_error(error));
                stored.damaged.push(name);
            }
        }
    }
    if let Some((_, cause)) = refusals.first() {
        let names: Vec<_> = refusals.iter().map(|(id, _)| id).collect();
        let message = format!("cannot read the streams' state {names:?}, which is left as it is");
        return Err(Error::new(cause.kind(), message).caused_by(cause.clone()));
    }
    let Stored { head, reports, batches, damaged } = &mut stored;
    reports.iter().for_each(|(&sequence, blocks)| head.note_report(sequence, blocks));
    batches.iter().for_each(|(&time_ms, reports)| head.note_batch(time_ms, reports));
    for name in damaged {
        match *name {
            Name::Head => {}
            Name::Report(sequence) => head.note_report(sequence, &[]),
            Name::Batch(time_ms) => head.note_batch(time_ms, &(0..0)),
        }
    }
    head.next_report = head.next_report.max(head.first_unbatched);
    Ok(stored)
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

/// `None` for a block that is not a stream's.
async fn identify(store: &dyn Store, id: &BlockId) -> Result<Option<BlockInfo>> {
    let described = reread(|| store.describe_block(id)).await?;
    Ok(described.and_then(|(label, size)| from_label(id, &label, size)))
}
