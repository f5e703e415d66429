//! What a shard knows about a segment: how much of it is alive, and who is using it.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use tokio::sync::Notify;

use super::census::Entry;
use super::format::Serial;
use super::format::names::{SEGMENTS, SegmentName, Standing};
use super::placement::Placement;
use super::space::Allotment;
use super::store::Store;
use crate::arena::PAGE;

/// A segment's file. One written under another layout holds ids of every shard, so all share it.
pub(super) struct SegmentFile {
    pub serial: Serial,
    pub dir: usize,
    pub path: PathBuf,
    pub census: Entry,
    /// What the census said of it at open.
    pub standing: Option<Standing>,
    /// `None` if it is shared.
    pub owner: Option<usize>,
    /// The shards that still need it. The last to let go deletes it.
    pub holders: AtomicUsize,
    /// One holder has moved out, so the others should too: its space comes back only when all have.
    pub draining: AtomicBool,
    /// It has been deleted, durably.
    pub gone: AtomicBool,
    pub allotment: Allotment,
}

impl SegmentFile {
    pub fn new(name: SegmentName, dir: usize, store: &Store, placement: Placement) -> Self {
        let root = &store.roots[dir].path;
        let owner = ((name.slots, name.shards) == (placement.slots(), placement.shards))
            .then_some(name.shard);
        let holders = AtomicUsize::new(if owner.is_some() { 1 } else { placement.shards });
        Self {
            serial: name.serial,
            dir,
            path: root.join(SEGMENTS).join(name.to_string()),
            census: Entry::new(root, name),
            standing: None,
            owner,
            holders,
            draining: false.into(),
            gone: false.into(),
            allotment: store.space.allotment(),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    /// Being written. Its last records may be in the lane's buffers only.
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
    /// Its place in the queue for eviction: when it was made, or last swept.
    pub swept: Cell<Serial>,
    /// Records that have been appended, but are not in the index yet.
    pub staged: Users,
    pub readers: Users,
}

impl Segment {
    pub fn new(key: u32, file: Arc<SegmentFile>, phase: Phase, len: u64) -> Self {
        Self {
            key,
            swept: file.serial.into(),
            file,
            phase: phase.into(),
            len: len.into(),
            durable_pages: 0.into(),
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

    /// What compacting it would free, if `kept` bytes of records must be moved. Of the padding among
    /// records that compaction itself wrote, only the frames of its commits would not be written again.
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

/// A count of users that compaction can wait out.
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

/// Keeps compaction from taking a segment away.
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
