//! Which segments a directory should have, so that an open notices a missing one.
//!
//! Each segment has a marker file in the folder `census`. The marker is created after the segment
//! is durable, and deleted before the segment is. No crash therefore leaves a marker without its
//! segment, and deleting one needs no free space.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Buf;

use crate::disk::format::names::{INVENTORY, MarkerState, SEGMENTS, SegmentName};
use crate::disk::format::{Seed, Serial};
use crate::io::{Buffers, File, Io, OpenMode};
use crate::stats::{Finding, FindingKind};
use crate::{Error, Result};

/// No page of a segment has this number.
const NOTE_POSITION: u64 = u64::MAX;

/// One segment's marker file.
pub(in crate::disk) struct Marker {
    folder: PathBuf,
    name: SegmentName,
}

/// The segments that a directory's markers named at open.
pub(in crate::disk) struct Inventory {
    folder: PathBuf,
    /// The segments that have not been found yet.
    expected: BTreeMap<SegmentName, MarkerState>,
    /// The segments in which an earlier open found records lost.
    lost: Vec<SegmentName>,
}

/// The error with which a persistent store refuses to open after `loss`.
pub(in crate::disk) fn refusal(loss: &Finding) -> Error {
    let message = format!(
        "{}. Removed or replaced values could come back, so restore it, or accept the loss \
             with `blockyard repair`, or with Config::allow_lost_records and Engine::repair",
        loss.detail
    );
    Error::corrupt(message, &loss.path)
}

impl Inventory {
    pub async fn read(io: &Io, root: &Path) -> Result<Self> {
        let mut inventory =
            Self { folder: root.join(INVENTORY), expected: BTreeMap::new(), lost: Vec::new() };
        // Names are sorted, so a segment that has both markers ends up as sealed.
        for entry in io.list_if_there(&inventory.folder).await? {
            match MarkerState::parse_entry(&entry) {
                Some((name, MarkerState::Lost)) => inventory.lost.push(name),
                other => inventory.expected.extend(other),
            }
        }
        Ok(inventory)
    }

    /// Notes that a segment exists, and returns the state of its marker.
    pub fn find(&mut self, name: SegmentName) -> Option<MarkerState> {
        self.expected.remove(&name)
    }

    /// The losses. Each is reported at every open, until it is accepted.
    pub fn into_findings(self, segments: &Path) -> impl Iterator<Item = Finding> {
        self.losses().map(move |(name, marker_state)| {
            let detail = match marker_state {
                MarkerState::Lost => "records were lost here",
                MarkerState::Open | MarkerState::Sealed => "the segment is missing",
            };

            Finding::new(
                FindingKind::LostRecords,
                &segments.join(name.to_string()),
                detail.to_owned(),
            )
        })
    }

    /// Records a loss that belongs to no single segment, under a name that no segment can have.
    pub async fn record_loss(io: &Io, root: &Path, epoch: u32) -> Result<()> {
        let name =
            SegmentName { serial: Serial { epoch, counter: 0 }, slots: 0, shard: 0, shards: 1 };
        io.create_dir(&root.join(INVENTORY)).await?;
        Marker::new(root, name).record(io, MarkerState::Lost).await
    }

    /// Deletes the markers that report losses in the directory at `root`.
    pub async fn accept_losses(io: &Io, root: &Path) -> Result<()> {
        // The markers are read first, so a segment that is created meanwhile does not look missing.
        let mut inventory = Self::read(io, root).await?;
        for name in io.list(&root.join(SEGMENTS)).await? {
            SegmentName::parse(&name).and_then(|name| inventory.find(name));
        }
        for (name, marker_state) in inventory.losses() {
            let entry = Marker::new(root, name);
            match marker_state {
                MarkerState::Lost => io.remove(&entry.path(marker_state)).await?,
                MarkerState::Open | MarkerState::Sealed => entry.delete(io).await?,
            }
        }
        io.sync_dir(&root.join(INVENTORY)).await
    }

    fn losses(self) -> impl Iterator<Item = (SegmentName, MarkerState)> {
        self.expected.into_iter().chain(self.lost.into_iter().map(|name| (name, MarkerState::Lost)))
    }
}

impl Marker {
    pub fn new(root: &Path, name: SegmentName) -> Self {
        Self { folder: root.join(INVENTORY), name }
    }

    /// Creates the marker. Failing to is only a warning, because the next open adds a missing
    /// marker. A loss is the exception, since no later open could detect it again.
    pub async fn record(&self, io: &Io, marker_state: MarkerState) -> Result<()> {
        let entered = async {
            io.open(&self.path(marker_state), OpenMode { create: true, direct: false }).await?;
            match marker_state {
                MarkerState::Sealed => io.remove(&self.path(MarkerState::Open)).await,
                MarkerState::Open | MarkerState::Lost => Ok(()),
            }
        };
        match entered.await {
            Err(error) if marker_state == MarkerState::Lost => return Err(error),
            Err(error) => {
                tracing::warn!(%error, "the inventory is out of date until the next open")
            }
            Ok(()) => {}
        }
        self.sync(io).await
    }

    /// Opens the marker of a segment that is being written, for
    /// [`note_durable`](Self::note_durable).
    pub async fn open(&self, io: &Io) -> Result<File> {
        io.open(&self.path(MarkerState::Open), OpenMode { create: false, direct: false }).await
    }

    /// Writes into the marker that this many pages of its segment are durable. The segment alone
    /// cannot show that whole commits are gone from its end. An older count is still true, so this
    /// needs no sync.
    pub async fn note_durable(io: &Io, entry: &File, pages: u32, seed: Seed) -> Result<()> {
        let note = [pages, seed.checksum(NOTE_POSITION, &pages.to_le_bytes())];
        io.write_cached(entry, 0, note.map(u32::to_le_bytes).concat().into()).await
    }

    /// The page count that [`note_durable`](Self::note_durable) last wrote, if it has survived.
    pub async fn durable_pages(
        &self,
        io: &Io,
        buffers: &Buffers,
        seed: Seed,
    ) -> Result<Option<u32>> {
        let read = async { io.read(&self.open(io).await?, 0, buffers.take(1)?).await };
        let note = match read.await {
            Ok((note, 8..)) => note,
            Err(error) if !error.is_device_fault() => return Err(error),
            _ => return Ok(None),
        };
        let [pages, checksum] = [0, 4].map(|at| (&note[at..]).get_u32_le());
        Ok((checksum == seed.checksum(NOTE_POSITION, &note[..4])).then_some(pages))
    }

    /// Deletes the marker. The segment may be deleted once this has been [synced](Self::sync).
    pub async fn delete(&self, io: &Io) -> Result<()> {
        io.remove(&self.path(MarkerState::Open)).await?;
        io.remove(&self.path(MarkerState::Sealed)).await
    }

    pub async fn sync(&self, io: &Io) -> Result<()> {
        io.sync_dir(&self.folder).await
    }

    fn path(&self, marker_state: MarkerState) -> PathBuf {
        self.folder.join(marker_state.entry(self.name))
    }
}
