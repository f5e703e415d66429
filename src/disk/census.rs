//! Which segments a directory should have, so that one that vanishes is missed.
//!
//! Each has a file in the census's folder, made once the segment is durable and deleted
//! before it is. No crash leaves an entry without its segment, and deleting one needs no space.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Buf;

use super::failover::is_device_fault;
use super::format::names::{CENSUS, SEGMENTS, SegmentName, Standing};
use super::format::{Seed, Serial};
use crate::io::{Buffers, File, Io, OpenMode};
use crate::stats::{Finding, FindingKind};
use crate::{Error, Result};

/// No page of a segment has this number.
const NOTE_POSITION: u64 = u64::MAX;

/// One segment's place in the census.
pub(super) struct Entry {
    folder: PathBuf,
    name: SegmentName,
}

/// What a directory's census said at open.
pub(super) struct Census {
    folder: PathBuf,
    /// The segments that have not been found yet.
    expected: BTreeMap<SegmentName, Standing>,
    /// The segments in which an earlier open found records lost.
    lost: Vec<SegmentName>,
}

/// Why a persistent store does not open.
pub(super) fn refusal(loss: &Finding) -> Error {
    let message = format!(
        "{}. Removed or replaced values could come back, so restore it, or accept the loss \
             with `blockyard repair`, or with Config::allow_lost_records and Engine::repair",
        loss.detail
    );
    Error::corrupt(message, &loss.path)
}

impl Census {
    pub async fn read(io: &Io, root: &Path) -> Result<Self> {
        let mut census =
            Self { folder: root.join(CENSUS), expected: BTreeMap::new(), lost: Vec::new() };
        // Names are sorted, so a segment that has both entries ends up as sealed.
        for entry in io.list_if_there(&census.folder).await? {
            match Standing::parse_entry(&entry) {
                Some((name, Standing::Lost)) => census.lost.push(name),
                other => census.expected.extend(other),
            }
        }
        Ok(census)
    }

    /// Ticks off a segment that is there.
    pub fn find(&mut self, name: SegmentName) -> Option<Standing> {
        self.expected.remove(&name)
    }

    /// The losses. Each is reported at every open, until it is accepted.
    pub fn into_findings(self, segments: &Path) -> impl Iterator<Item = Finding> {
        self.losses().map(move |(name, standing)| {
            let detail = match standing {
                Standing::Lost => "records were lost here",
                Standing::Open | Standing::Sealed => "the segment is missing",
            };

            Finding::new(
                FindingKind::LostRecords,
                &segments.join(name.to_string()),
                detail.to_owned(),
            )
        })
    }

    /// Records a loss that is of no one segment, under a name that none has.
    pub async fn record_loss(io: &Io, root: &Path, epoch: u32) -> Result<()> {
        let name =
            SegmentName { serial: Serial { epoch, counter: 0 }, slots: 0, shard: 0, shards: 1 };
        io.create_dir(&root.join(CENSUS)).await?;
        Entry::new(root, name).record(io, Standing::Lost).await
    }

    /// Deletes the entries that report losses in the directory at `root`.
    pub async fn accept_losses(io: &Io, root: &Path) -> Result<()> {
        // In this order, a segment that is made meanwhile is not taken for missing.
        let mut census = Self::read(io, root).await?;
        for name in io.list(&root.join(SEGMENTS)).await? {
            SegmentName::parse(&name).and_then(|name| census.find(name));
        }
        for (name, standing) in census.losses() {
            let entry = Entry::new(root, name);
            match standing {
                Standing::Lost => io.remove(&entry.path(standing)).await?,
                Standing::Open | Standing::Sealed => entry.strike(io).await?,
            }
        }
        io.sync_dir(&root.join(CENSUS)).await
    }

    fn losses(self) -> impl Iterator<Item = (SegmentName, Standing)> {
        self.expected.into_iter().chain(self.lost.into_iter().map(|name| (name, Standing::Lost)))
    }
}

impl Entry {
    pub fn new(root: &Path, name: SegmentName) -> Self {
        Self { folder: root.join(CENSUS), name }
    }

    /// A segment works without an entry, which the next open adds, so a disk too full for one stops
    /// nothing. No later open would add that of a loss.
    pub async fn record(&self, io: &Io, standing: Standing) -> Result<()> {
        let entered = async {
            io.open(&self.path(standing), OpenMode { create: true, direct: false }).await?;
            match standing {
                Standing::Sealed => io.remove(&self.path(Standing::Open)).await,
                Standing::Open | Standing::Lost => Ok(()),
            }
        };
        match entered.await {
            Err(error) if standing == Standing::Lost => return Err(error),
            Err(error) => tracing::warn!(%error, "the census is out of date until the next open"),
            Ok(()) => {}
        }
        self.sync(io).await
    }

    /// The entry of a segment that is being written, for [`note_durable`](Self::note_durable).
    pub async fn open(&self, io: &Io) -> Result<File> {
        io.open(&self.path(Standing::Open), OpenMode { create: false, direct: false }).await
    }

    /// Notes in `entry` that this many pages of its segment are durable. The segment alone cannot
    /// show that whole commits are gone from its end. Any such note is true, so none needs a sync.
    pub async fn note_durable(io: &Io, entry: &File, pages: u32, seed: Seed) -> Result<()> {
        let note = [pages, seed.checksum(NOTE_POSITION, &pages.to_le_bytes())];
        io.write_cached(entry, 0, note.map(u32::to_le_bytes).concat().into()).await
    }

    /// The last such note, if it has survived.
    pub async fn durable_pages(
        &self,
        io: &Io,
        buffers: &Buffers,
        seed: Seed,
    ) -> Result<Option<u32>> {
        let read = async { io.read(&self.open(io).await?, 0, buffers.take(1)?).await };
        let note = match read.await {
            Ok((note, 8..)) => note,
            Err(error) if !is_device_fault(&error) => return Err(error),
            _ => return Ok(None),
        };
        let [pages, checksum] = [0, 4].map(|at| (&note[at..]).get_u32_le());
        Ok((checksum == seed.checksum(NOTE_POSITION, &note[..4])).then_some(pages))
    }

    /// The segment may be deleted once this has been [synced](Self::sync).
    pub async fn strike(&self, io: &Io) -> Result<()> {
        io.remove(&self.path(Standing::Open)).await?;
        io.remove(&self.path(Standing::Sealed)).await
    }

    pub async fn sync(&self, io: &Io) -> Result<()> {
        io.sync_dir(&self.folder).await
    }

    fn path(&self, standing: Standing) -> PathBuf {
        self.folder.join(standing.entry(self.name))
    }
}
