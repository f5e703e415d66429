//! What a shard knows about a segment: how much of it is alive, and who is using it.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use super::dirs::Directories;
use super::dirs::inventory::Marker;
use super::format::Serial;
use super::format::names::{MarkerState, SEGMENTS, SegmentName};
use super::placement::Placement;
use super::space::Allotment;
use crate::arena::PAGE;

/// A segment's file. One written under another layout holds ids of every shard, so all share it.
pub(super) struct SegmentFile {
    pub name: SegmentName,
    pub serial: Serial,
    pub dir: usize,
    pub path: PathBuf,
    pub marker: Marker,
    /// The state of its marker at open.
    pub marker_state: Option<MarkerState>,
    /// `None` if it is shared.
    pub owner: Option<usize>,
    /// The shards that still need it. The last to let go deletes it.
    pub holders: AtomicUsize,
    /// One shard has moved its records out. The others should follow, because the space is freed
    /// only when all have.
    pub draining: AtomicBool,
    /// It has been deleted, durably.
    pub gone: AtomicBool,
    pub allotment: Allotment,
    /// Its fingerprint and its number of records, once a backup has read them.
    pub summary: OnceLock<(u32, usize)>,
}

impl SegmentFile {
    pub fn new(name: SegmentName, dir: usize, dirs: &Directories, placement: Placement) -> Self {
        let root = &dirs.roots[dir].path;
        let owner = ((name.slots, name.shards) == (placement.slots(), placement.shards))
            .then_some(name.shard);
        let holders = AtomicUsize::new(if owner.is_some() { 1 } else { placement.shards });
        Self {
            name,
            serial: name.serial,
            dir,
            path: root.join(SEGMENTS).join(name.to_string()),
            marker: Marker::new(root, name),
            marker_state: None,
            owner,
            holders,
            draining: false.into(),
            gone: false.into(),
            allotment: dirs.space.allotment(),
            summary: OnceLock::new(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// It is being written. Its last records may be only in the log writer's buffers.
    Open,
    Sealed,
    /// Compaction could not read it, and leaves it alone for a while.
    Stuck,
    /// Every shard has moved out, and this one has yet to delete it.
    Undeleted,
    /// This shard has moved out, but the file and its dead records are still there.
    Released,
}

pub(super) struct Segment {
    /// Its place in the shard's table.
    pub key: u32,
    pub file: Arc<SegmentFile>,
    pub phase: Cell<Phase>,
    /// The file's length, or this shard's part of a shared one.
    pub len: Cell<u64>,
    pub durable_pages: Cell<u32>,
    /// A new segment gets its marker at its first commit.
    pub has_marker: Cell<bool>,
    /// The footprint of all this shard's records here.
    pub written_bytes: Cell<u64>,
    /// The part of that which compaction wrote.
    pub moved_bytes: Cell<u64>,
    /// How many writes have filled it since the open. Each ends a frame.
    pub batches: Cell<u64>,
    pub live_bytes: Cell<u64>,
    pub tombstone_bytes: Cell<u64>,
    pub newest_tombstone: Cell<Serial>,
    /// The oldest put here that is no longer current. Any later tombstone may be what hides it.
    pub oldest_dead: Cell<Option<Serial>>,
    /// In a cache, the bytes of its packed blocks in each queue, and when the newest was queued.
    pub queued_bytes: [Cell<u64>; 2],
    pub queued_at: Cell<u64>,
    /// Records that have been appended, but are not in the index yet.
    pub staged: Users,
    pub readers: Users,
}

impl Segment {
    pub fn new(key: u32, file: Arc<SegmentFile>, phase: Phase, len: u64) -> Self {
        Self {
            key,
            queued_bytes: Default::default(),
            queued_at: 0.into(),
            file,
            phase: phase.into(),
            len: len.into(),
            durable_pages: 0.into(),
            has_marker: (phase != Phase::Open).into(),
            written_bytes: 0.into(),
            moved_bytes: 0.into(),
            batches: 0.into(),
            live_bytes: 0.into(),
            tombstone_bytes: 0.into(),
            newest_tombstone: Cell::default(),
            oldest_dead: None.into(),
            staged: Users::default(),
            readers: Users::default(),
        }
    }

    /// The footprint of the puts that are no longer current.
    pub fn dead_bytes(&self) -> u64 {
        self.written_bytes.get().saturating_sub(self.live_bytes.get() + self.tombstone_bytes.get())
    }

    /// Estimates what compaction would free if `kept` bytes of records must be moved. Padding
    /// between records that compaction wrote would mostly be written again, so only the header
    /// pages of each write count there.
    pub fn gain(&self, kept: u64) -> u64 {
        const FRAME_BYTES: u64 = 2 * PAGE as u64;
        let (written, moved) = (self.written_bytes.get().max(1), self.moved_bytes.get());
        let padding = self.len.get().saturating_sub(written + FRAME_BYTES + PAGE as u64);
        let of_puts = padding * written.saturating_sub(moved) / written;
        let of_commits = self.batches.get().saturating_sub(1) * FRAME_BYTES;
        written.saturating_sub(kept) + padding.min(of_puts + of_commits)
    }

    pub fn note_dead(&self, version: Serial) {
        self.oldest_dead
            .update(|oldest| Some(oldest.map_or(version, |oldest| oldest.min(version))));
    }

    pub fn note_tombstone(&self, version: Serial, footprint: u64) {
        self.tombstone_bytes.update(|bytes| bytes + footprint);
        self.newest_tombstone.update(|newest| newest.max(version));
    }
}

/// Counts a segment's users, so that compaction can wait until there are none.
#[derive(Default)]
pub(super) struct Users {
    count: Cell<usize>,
    all_gone: Notify,
}

impl Users {
    pub async fn wait_for_none(&self) {
        while self.count.get() > 0 {
            self.all_gone.notified().await;
        }
    }
}

/// Keeps compaction from deleting a segment.
pub(super) struct Hold {
    pub segment: Rc<Segment>,
    role: fn(&Segment) -> &Users,
}

impl Hold {
    pub fn for_reading(segment: Rc<Segment>) -> Self {
        Self::new(segment, |segment| &segment.readers)
    }

    pub fn for_staging(segment: Rc<Segment>) -> Self {
        Self::new(segment, |segment| &segment.staged)
    }

    fn new(segment: Rc<Segment>, role: fn(&Segment) -> &Users) -> Self {
        role(&segment).count.update(|count| count + 1);
        Self { segment, role }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let users = (self.role)(&self.segment);
        users.count.update(|count| count - 1);
        if users.count.get() == 0 {
            users.all_gone.notify_one();
        }
    }
}
