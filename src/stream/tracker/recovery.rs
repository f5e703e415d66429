//! Taking over what earlier streams left in the store, and sweeping what they no longer need.

use std::collections::BTreeSet;

use super::journal::{remove_all, save, synced};
use super::state::{Head, Name, Report, State, from_label};
use super::stored::{Pending, Stored};
use crate::stream::BlockInfo;
use crate::stream::block::ID_PREFIX;
use crate::stream::context::{Context, reread};
use crate::stream::names::Names;
use crate::stream::store::Store;
use crate::{BlockId, Error, ErrorKind, Result};

/// This exceeds the number of blocks that one run can have stored and not reported.
const UNREPORTED_NUMBERS: u64 = 1 << 20;

pub(super) struct Recovered {
    /// As it is now stored.
    pub head: Head,
    pub pending: Pending,
}

/// Also gives each input stream its metadata and positions.
pub(super) async fn recover(context: &Context, names: &Names) -> Result<Recovered> {
    let store = &*context.store;
    let mut stored = Stored::load(store, &context.settings.discarded_states).await?;
    stored.head.unnamed = Some(count_unnamed(&stored, names)?);
    let lacks_reports = stored.lacks_reports();
    let mut pending = stored.take_pending(context.runtime.now());
    let Stored { mut head, reports, batches, positions, damaged } = stored;
    damaged.iter().for_each(|(_, error)| context.note_store_error(error));
    for input in &context.inputs {
        *input.last_metadata.lock() = head.metadata.get(&input.name).cloned();
        let own = positions.iter().filter(|(it, _)| it.stream == input.name);
        *input.positions.lock() = own.map(|(it, value)| (it.key.clone(), value.clone())).collect();
    }

    let present: BTreeSet<_> = store.list_blocks(ID_PREFIX).await?.into_iter().collect();
    let wanted: BTreeSet<_> = pending.blocks().map(BlockInfo::id).collect();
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
    let (found, orphans): (Vec<_>, Vec<_>) =
        orphans.into_iter().partition(|block| delivers_orphans && block.records > 0);
    if !found.is_empty() {
        let message = "some of the streams' state is lost; records can come again, or out of order";
        context.note_store_error(&Error::new(ErrorKind::Corrupt, message));
        let (sequence, report) = (head.next_report, Report { blocks: found, ..Report::default() });
        let bytes = State::Report(report.clone()).encode();
        synced(store, store.put_state(&Name::Report(sequence).print(), bytes)).await?;
        head.note_report(sequence, &report);
        pending.unbatched.extend(report.blocks);
    }

    let now_micros = context.runtime.wall().as_micros() as u64;
    head.next_block = now_micros.max(head.next_block + UNREPORTED_NUMBERS);
    save(store, &head).await?;
    head.unsaved.clear();

    // Saving has replaced or removed a damaged head or position.
    let damaged = damaged.into_iter().map(|(name, _)| name);
    let garbage = (reports.into_keys().map(Name::Report))
        .chain(batches.into_keys().map(Name::Batch))
        .chain(damaged.filter(|name| matches!(name, Name::Report(_) | Name::Batch(_))));
    let garbage: Vec<_> = garbage.map(|name| name.print()).collect();
    synced(store, remove_all(store, &garbage, &orphans)).await?;
    pending.renumber(&names.all);
    Ok(Recovered { head, pending })
}

/// The number of receivers without a name to keep in the head, unless some have gone.
fn count_unnamed(stored: &Stored, names: &Names) -> Result<u32> {
    let stateful = stored.stateful_streams();
    let places = stateful.iter().filter_map(|name| name.parse::<u32>().ok());
    let at_least = places.max().map_or(0, |last| last.saturating_add(1));
    let before = stored.head.unnamed.unwrap_or(at_least);
    names.check_against(before, &stateful)?;
    Ok(if names.unnamed > 0 { names.unnamed } else { before })
}

/// `None` for a block that is not a stream's.
async fn identify(store: &dyn Store, id: &BlockId) -> Result<Option<BlockInfo>> {
    let described = reread(|| store.describe_block(id)).await?;
    Ok(described.and_then(|(label, size)| from_label(id, &label, size)))
}
