//! Gets, misses and questions about a block.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use crate::disk::Located;
use crate::io::CallerIo;
use crate::limits::MAX_ID_BYTES;
use crate::memory::{Accepted, Entry, Held};
use crate::shard::per_thread::{Answered, Row};
use crate::shard::request::{Extent, Promotion, Request, Target};
use crate::shard::shared::{ShardView, Shared, summary};
use crate::{Block, BlockId, BlockStatus};

/// A longer read gains nothing here, and checking it would keep the caller's thread for long.
const MAX_READ_BYTES: u64 = 4 << 20;

#[derive(Clone, Copy)]
pub(crate) struct DirectReads<'a>(pub &'a Shared);

/// What a caller can tell by itself about a block.
pub(crate) enum Lookup {
    /// The whole block, from memory.
    Found(Block),
    Absent,
    OnDisk(Box<ColdRead>),
    AskShard,
}

/// A block that the caller may read from the disk.
pub(crate) struct ColdRead {
    pub block: Located,
    shard: usize,
    hash: u64,
}

impl DirectReads<'_> {
    /// Finds a block, and counts that as a use of it.
    #[inline]
    pub fn look_up(self, name: &str) -> Lookup {
        let (hash, row) = (self.0.hash(name), self.0.per_thread.row());
        self.0.hits.look(hash, name, |held| match held {
            Held::Entry(entry) if entry.values().is_none() => self
                .lend(entry, row)
                .map_or(Lookup::AskShard, |it| Lookup::Found(Block::in_memory(it))),
            held => self.look_further(held, hash, name, row).unwrap_or(Lookup::AskShard),
        })
    }

    /// Pins a block that is in memory, if it is `wanted`. `None` says nothing about the block.
    pub fn pin(self, name: &str, wanted: impl FnOnce(&Entry) -> bool) -> Option<Entry> {
        self.0.hits.look(self.0.hash(name), name, |held| match held {
            Held::Entry(entry) if wanted(entry) => self.lend(entry, self.0.per_thread.row()),
            _ => None,
        })
    }

    /// The outer `None` means that only the shard knows.
    pub fn status(self, name: &str) -> Option<Option<BlockStatus>> {
        let (hash, shard) = (self.0.hash(name), self.shard_of(name)?);
        let status = self.0.hits.look(hash, name, |held| {
            let view = self.0.view(shard).filter(|_| !self.0.per_thread.row().is_fenced())?;
            let (entry, block) = match held {
                Held::Nothing => (None, view.disk.peek(hash, name)),
                Held::Entry(entry) => (Some(entry), view.disk.peek(hash, name)),
                Held::Accepted(_) | Held::Unknown => return None,
            };
            // In the middle of a change, the two copies differ.
            if entry
                .zip(block.as_ref())
                .is_some_and(|(entry, block)| entry.version() != block.version())
            {
                return None;
            }
            let on_disk = block.map(|it| (it.size(), it.level(), it.expires_at(), it.version()));
            Some((entry.map(summary), on_disk))
        });
        match status? {
            // A shard that has ended meanwhile has emptied its index.
            (None, None) => self.0.view(shard).map(|_| None),
            // The shard must remove a block that has expired before anyone learns that it is absent.
            (in_memory, on_disk) => self.0.status(in_memory, on_disk).map(Some),
        }
    }

    /// Reads and checks a range of a block. `None` leaves that to the shard.
    pub async fn read(
        self,
        name: &str,
        cold: &ColdRead,
        extent: Extent,
        io: CallerIo<'_>,
    ) -> Option<Block> {
        let (ColdRead { block, shard, .. }, began) = (cold, Instant::now());
        let most = self.0.settings().max_get_size.min(MAX_READ_BYTES);
        let range = extent.resolve(block.size(), most).ok()?;
        let promotes = block.level().uses_memory() && range == (0..block.size());
        let (loaded, dir, bytes) = self.0.view(*shard)?.disk.read(block, range, io).await?;
        self.0.per_thread.row().count_disk_read(*shard, dir, bytes, began.elapsed());
        let block = Block::from_disk(loaded);
        if promotes {
            self.promote(name, cold, &block, io.is_alone());
        }
        Some(block)
    }

    /// Asks the shard to copy a block into memory, unless its queue is full.
    fn promote(self, name: &str, cold: &ColdRead, block: &Block, is_alone: bool) -> Option<()> {
        let mailbox = &self.0.mailboxes()[cold.shard];
        let promotion = Promotion {
            target: Target { id: BlockId::new(name).ok()?, hash: cold.hash },
            version: cold.block.version(),
            expires_at: cold.block.expires_at(),
            is_protected: cold.block.is_protected(name),
            block: block.clone(),
            _fence: is_alone.then(|| self.0.per_thread.row().fence()),
        };
        mailbox.try_admit(block.len())?.queue(Request::Promote(Box::new(promotion)));
        // This task's next call may wait for it.
        is_alone.then(|| _ = mailbox.inbox.ring())
    }

    #[inline]
    fn lend(self, entry: &Entry, row: &Row) -> Option<Entry> {
        (self.0.is_alive(entry) && !row.is_fenced()).then(|| {
            let entry = entry.clone();
            row.count(entry.shard(), Answered::Memory);
            entry.touch();
            entry
        })
    }

    /// It is not inlined, which keeps the code of a hit short.
    #[inline(never)]
    fn look_further(self, held: Held<'_>, hash: u64, name: &str, row: &Row) -> Option<Lookup> {
        let shard = self.shard_of(name)?;
        let ShardView { disk, .. } = self.0.view(shard)?;
        let is_alive = |expiry| (!self.0.calendar.has_passed(expiry)).then_some(());
        Some(match held {
            Held::Nothing => match disk.look_up(hash, name) {
                Some(block) => {
                    is_alive(block.expires_at())?;
                    Lookup::OnDisk(Box::new(ColdRead { block, shard, hash }))
                }
                None => {
                    // A shard that has ended meanwhile has emptied its index.
                    self.0.view(shard)?;
                    row.count(shard, Answered::Nowhere);
                    Lookup::Absent
                }
            },
            Held::Accepted(Accepted::Entry(entry)) => {
                Lookup::Found(Block::in_memory(self.lend(entry, row)?))
            }
            Held::Accepted(Accepted::Write(write)) => {
                is_alive(write.expires_at)?;
                write.was_read.store(true, Relaxed);
                let label = write.label();
                row.count(
                    shard,
                    if label.level.uses_memory() { Answered::Memory } else { Answered::Disk },
                );
                Lookup::Found(Block::from_bytes(write.data.clone(), label.metadata, label.shape))
            }
            Held::Entry(_) | Held::Unknown => return None,
        })
    }

    /// `None` for a name that is no id.
    fn shard_of(self, name: &str) -> Option<usize> {
        (1..=MAX_ID_BYTES).contains(&name.len()).then(|| self.0.shard_of(name))
    }
}
