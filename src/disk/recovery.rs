//! Rebuilding one shard's index from the segments.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{StreamExt, stream};

use super::DiskStore;

use super::format::Serial;
use super::format::record::{Extension, Record, is_protected};
use super::index::Index;
use super::key::Key;
use super::scan::Contents;
use super::segment::{Phase, Segment, SegmentFile};
use crate::stats::FindingKind;
use crate::{Error, Result};

/// Segments whose indexes are read ahead of the one being entered.
const READ_DEPTH: usize = 2;

/// What recovery remembers beyond the index.
struct Replay {
    tombstones: Index<Serial>,
    /// By version, the own files of the puts that are current so far.
    files: BTreeMap<Serial, (Serial, u64, String)>,
    /// In a cache, the ids that have a protected put which is no longer current.
    superseded: HashSet<Key>,
}

impl DiskStore {
    pub(super) async fn recover(&mut self, hasher: ahash::RandomState) -> Result<()> {
        let site = self.site.clone();
        let mut replay = Replay {
            tombstones: Index::new(hasher),
            files: BTreeMap::new(),
            superseded: HashSet::new(),
        };
        let mut findings = if site.shard == 0 { site.store.findings.clone() } else { Vec::new() };
        let ours = site
            .store
            .segments
            .iter()
            .filter(|file| file.owner.is_none_or(|owner| owner == site.shard));
        let load = async |file: &Arc<SegmentFile>| {
            let descriptor = site.open_segment(file).await?;
            let reader = site.segment_reader(file, &descriptor.file);
            // A shared segment was sealed when the store opened, unless that is read-only.
            let contents = match file.owner.is_some() || site.settings.is_read_only {
                true => reader.recover(file).await?,
                false => reader.contents().await?,
            };
            Ok::<_, Error>((file.clone(), contents))
        };
        let mut loaded = stream::iter(ours.map(&load)).buffered(READ_DEPTH);
        while let Some(next) = loaded.next().await {
            let (file, contents) = next?;
            self.replay_segment(file, &contents, &mut replay).await?;
            findings.extend(contents.findings);
        }

        for (version, (name, size, id)) in replay.files {
            // A file that is missing reads as corrupt, from the place where it should be.
            let place =
                site.store.claim_file(name).unwrap_or_else(|| self.own_files.place(&id, name));
            self.files.get_mut().insert(version, Rc::new(self.own_files.adopt(name, place, size)));
        }
        let records_lost = findings.iter().any(|finding| finding.kind == FindingKind::LostRecords);
        site.store
            .doubts
            .has_lost_changes
            .fetch_or(records_lost && site.settings.is_cache, Relaxed);
        for (name, place) in site.store.finish_recovery(records_lost && !site.settings.is_cache) {
            // An orphan that cannot be measured can still be deleted.
            let measure = async {
                site.io.len(&site.io.open(&place.1, site.store.mode(place.0)).await?).await
            };
            let size = measure.await.unwrap_or(0);
            self.own_files.adopt(name, place, size).doomed.set(true);
        }
        findings.iter().for_each(|finding| tracing::warn!(%finding, "recovery found a fault"));
        tracing::debug!(blocks = self.len(), "recovered");
        self.findings = findings.into();
        self.superseded = replay.superseded.into();
        Ok(())
    }

    async fn replay_segment(
        &self,
        file: Arc<SegmentFile>,
        contents: &Contents,
        replay: &mut Replay,
    ) -> Result<()> {
        file.allotment.set(contents.len);
        self.site.store.space.note_segment(file.dir, contents.len);
        let phase = if contents.is_sealed || !self.site.settings.is_read_only {
            Phase::Sealed
        } else {
            Phase::Open
        };
        let segment = self.site.add_segment(file, phase, contents.len);
        let (mut all_bytes, mut our_bytes) = (0, 0);
        for record in contents.catalog.records() {
            let record = record.ok_or_else(|| {
                Error::corrupt("its index has an invalid record", &segment.file.path)
            })?;
            all_bytes += record.footprint();
            if self.owns(&segment.file, &record) {
                our_bytes += record.footprint();
                self.replay_record(&segment, &record, replay);
            }
        }
        segment.written_bytes.set(our_bytes);
        if our_bytes == 0 {
            return match self.site.settings.is_read_only {
                true => Ok(()),
                false => self.release(&segment).await,
            };
        }
        segment
            .len
            .set((u128::from(contents.len) * u128::from(our_bytes) / u128::from(all_bytes)) as u64);
        Ok(())
    }

    /// The highest version wins. Of two copies that compaction left, the later segment's does.
    /// A tombstone wins over the put whose version it has.
    fn replay_record(&self, segment: &Segment, record: &Record<'_>, replay: &mut Replay) {
        let key = Key::new(record.namespace, record.id);
        let current = self.index.borrow().get(&key).map(|location| location.version());
        let is_superseded = match current {
            Some(current) => current > record.version,
            None => replay.tombstones.get(&key).is_some_and(|&it| it >= record.version),
        };
        let (doubts, settings) = (&self.site.store.doubts, &self.site.settings);
        if settings.is_cache
            && settings.placement.dirs > 1
            && record.version.epoch >= doubts.eras.placed_since
            && settings.placement.slot(record.id).dir != segment.file.dir
        {
            doubts.has_failed_over.store(true, Relaxed);
        }
        let mut note_dead = |extension: Option<Extension>| {
            if settings.is_cache && is_protected(record.id, extension) {
                replay.superseded.insert(key.clone());
            }
        };
        if is_superseded {
            record.put.inspect(|put| note_dead(put.extension));
            return match record.put {
                Some(_) => segment.note_dead(record.version),
                None => segment.note_tombstone(record.version, record.footprint()),
            };
        }
        if let Some(replaced) = self.enter(record, Some(segment)) {
            note_dead(replaced.extension());
            replay.files.remove(&replaced.version());
        }
        match record.put {
            Some(put) => {
                replay.files.extend(
                    put.file
                        .map(|file| (record.version, (file.name, put.size, record.id.to_owned()))),
                );
            }
            None => _ = replay.tombstones.insert(key, record.version),
        }
    }

    pub(super) fn owns(&self, file: &SegmentFile, record: &Record<'_>) -> bool {
        file.owner.is_some() || self.site.settings.placement.shard(record.id) == self.site.shard
    }
}
