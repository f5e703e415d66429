//! Ending versions of blocks that no caller has removed: evicted, expired and stale ones.

use futures_lite::future::yield_now;

use super::DiskStore;
use super::format::Serial;
use super::format::record::{Namespace, Record};
use super::key::Name;
use super::segment::Hold;
use super::space::Right;
use super::write::Staged;
use crate::Result;

/// Tombstones written or applied before the shard's other work gets a turn.
const BATCH: usize = 1024;

impl DiskStore {
    /// Removes those of `blocks` that are still current, and gives `buried` the place of each among
    /// them. It asks no shard for space, so compaction itself may call it.
    ///
    /// It needs no turn: a tombstone has its put's own version, so it cannot hide a put that is
    /// under way.
    pub(super) async fn bury<'a>(
        &self,
        blocks: impl Iterator<Item = (&'a str, Serial)>,
        right: Right,
        mut buried: impl FnMut(usize),
    ) -> Result<()> {
        let (mut burials, mut outcome) = (Vec::new(), Ok(()));
        for (place, (id, version)) in blocks.enumerate() {
            match self.stage_burial(tombstone(id, version), right).await {
                Ok(burial) => burials.extend(burial.map(|burial| (place, burial))),
                Err(error) => {
                    outcome = Err(error);
                    break;
                }
            }
            pause(place).await;
        }
        // A remove that finds nothing writes nothing, so what it saw must be durable already.
        let durable = if burials.is_empty() { Ok(()) } else { self.make_durable().await };
        for (place, burial) in burials {
            let sound = burial.dir().map_or(Ok(()), |dir| self.site.store.check_writable(dir));
            if durable.is_ok() && sound.is_ok() && self.is_about_current(&burial.record) {
                self.apply(burial);
                buried(place);
            } else if let Some(hold) = &burial.hold {
                hold.segment.note_tombstone(burial.record.version, burial.record.footprint());
            }
            outcome = outcome.and(sound);
            pause(place).await;
        }
        outcome.and(durable)
    }

    /// Takes a version out of the index, if it is current, and writes nothing.
    pub(super) fn forget(&self, id: &str, version: Serial) {
        let record = tombstone(id, version);
        if self.is_about_current(&record) {
            self.apply(Staged::of(record, None));
        }
    }

    async fn stage_burial<'a>(
        &self,
        mut record: Record<'a>,
        right: Right,
    ) -> Result<Option<Staged<'a>>> {
        if !self.is_about_current(&record) {
            return Ok(None);
        }
        if !self.site.is_persistent() {
            self.vacate_sparks_path(Name { namespace: record.namespace, id: record.id }).await?;
            return Ok(Some(Staged::of(record, None)));
        }
        let lane = self.lane_with_room(&record, right).await?;
        if !self.is_about_current(&record) {
            return Ok(None);
        }
        let hold = Hold::for_staging(lane.push(&mut record, |_, _| ()));
        Ok(Some(Staged::of(record, Some(hold))))
    }

    fn is_about_current(&self, record: &Record<'_>) -> bool {
        let name = Name { namespace: record.namespace, id: record.id };
        self.locate(name).is_some_and(|location| location.version() == record.version)
    }
}

fn tombstone(id: &str, version: Serial) -> Record<'_> {
    Record { id, namespace: Namespace::User, version, put: None }
}

async fn pause(place: usize) {
    if place % BATCH == BATCH - 1 {
        yield_now().await;
    }
}
