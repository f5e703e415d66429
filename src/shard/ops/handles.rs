//! The shard's end of streaming readers and writers.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use bytes::Bytes;
use slab::Slab;

use super::get::{ReadOps, Source};
use super::put::WriteOps;
use crate::disk::{FileWriter, Lease};
use crate::memory::{Demand, Reservation};
use crate::shard::budget::{Budget, Spiller};
use crate::shard::mailbox::Credits;
use crate::shard::request::{Handle, Opened, Put, Request, Target};
use crate::shard::state::{Shard, attributes};
use crate::{Block, BlockId, Compression, Error, Result, StorageLevel};

/// What a [`Handle`] names.
pub(in crate::shard) enum Held {
    Lease(Rc<(BlockId, Lease)>),
    /// `None` while a request has it, and after one has failed.
    Upload(Option<Box<Upload>>),
}

pub(in crate::shard) struct Upload {
    id: BlockId,
    level: StorageLevel,
    compression: Option<Compression>,
    sink: Sink,
}

/// An upload grows in memory if its level starts there, and moves to a file when it no longer can.
enum Sink {
    Memory(Reservation),
    File(Box<FileWriter>),
}

fn not_open() -> Error {
    Error::invalid_input("the reader or writer is no longer open")
}

/// Keeps what one shard's open readers and writers need.
pub(in crate::shard) struct Handles<'s> {
    pub shard: &'s Shard,
    pub spiller: &'s Spiller<'s>,
    pub budget: Budget<'s>,
    pub reads: ReadOps<'s>,
    pub writes: WriteOps<'s>,
    pub held: RefCell<Slab<Held>>,
}

impl Handles<'_> {
    pub fn release(&self, key: usize) {
        self.held.borrow_mut().try_remove(key);
    }

    pub fn release_all(&self) {
        self.held.borrow_mut().clear();
    }

    pub async fn open_reader(&self, target: &Target) -> Result<Option<Opened>> {
        let found = match self.reads.look_up(target).await {
            None => return Ok(None),
            Some(Source::Memory(entry)) => {
                return Ok(Some(Opened::Whole(self.spiller.bytes_of(entry).await?)));
            }
            Some(Source::Disk(found)) => found,
        };
        let (size, began) = (found.size(), self.shard.tick_began.get());
        Ok(Some(match self.shard.disk.reader.lease(&found).await? {
            Some(lease) => {
                self.shard.time_read(&found, began);
                let head = Block::from_disk(lease.head.clone());
                let handle = self.hold(Held::Lease(Rc::new((target.id.clone(), lease))));
                Opened::File { size, head, handle }
            }
            // A reader that stalled in a segment would keep compaction from freeing all of it.
            None => Opened::Whole(self.reads.load(target, found, 0..size).await?),
        }))
    }

    pub async fn read_opened(&self, handle: &Handle, range: Range<u64>) -> Result<Block> {
        let held = match self.held.borrow().get(handle.key) {
            Some(Held::Lease(held)) => held.clone(),
            _ => return Err(not_open()),
        };
        let (id, lease) = &*held;
        let loaded = self.shard.disk.reader.read_leased(lease, range).await;
        loaded.map(Block::from_disk).map_err(|error| error.during("get", id))
    }

    pub async fn begin_upload(
        &self,
        target: &Target,
        level: StorageLevel,
        compression: Option<Compression>,
    ) -> Result<Arc<Handle>> {
        let sink = match self.shard.settings.starts_in_memory(level) {
            true => Sink::Memory(Reservation::empty(&self.shard.shared.ledger)),
            false => Sink::File(
                self.shard.disk.writer.create_file(&target.id, compression).await?.into(),
            ),
        };
        let upload = Upload { id: target.id.clone(), level, compression, sink };
        Ok(self.hold(Held::Upload(Some(Box::new(upload)))))
    }

    pub async fn append(&self, handle: &Handle, data: Bytes) -> Result<()> {
        let mut upload = self.take_upload(handle)?;
        let demand = Demand { payload: data.len(), overhead: 0, rdd: upload.id.rdd() };
        self.grow(&mut upload, demand, data)
            .await
            .map_err(|error| error.during("put", &upload.id))?;
        self.held.borrow_mut()[handle.key] = Held::Upload(Some(upload));
        Ok(())
    }

    pub async fn commit_upload(&self, handle: &Handle, put: &Put) -> Result<bool> {
        let mut upload = self.take_upload(handle)?;
        let (_guard, label) = (self.shard.locks.lock(put.target.hash).await, self.shard.label(put));
        if self.writes.loses(put)? {
            return Ok(false);
        }
        self.grow(&mut upload, Demand::for_block(label, 0), Bytes::new()).await?;
        match upload.sink {
            Sink::Memory(contents) => self.writes.commit_to_memory(label, contents.into()).await?,
            Sink::File(writer) => {
                let staged =
                    self.shard.disk.writer.stage_file(label.id, attributes(label), *writer).await?;
                self.writes.commit_to_disk(label, staged);
            }
        }
        Ok(true)
    }

    async fn grow(&self, upload: &mut Upload, demand: Demand, data: Bytes) -> Result<()> {
        match &mut upload.sink {
            Sink::File(writer) => writer.append(data).await,
            Sink::Memory(contents) => {
                if let Some(mut more) = self.budget.reserve_for(upload.level, demand, None).await? {
                    more.fill(data).await;
                    contents.append(more);
                    return Ok(());
                }
                let mut writer =
                    self.shard.disk.writer.create_file(&upload.id, upload.compression).await?;
                for piece in contents.pieces().chain([&data[..]]) {
                    writer.append(piece).await?;
                }
                upload.sink = Sink::File(writer.into());
                Ok(())
            }
        }
    }

    fn hold(&self, held: Held) -> Arc<Handle> {
        let key = self.held.borrow_mut().insert(held);
        let mailbox = self.shard.shared.mailboxes()[self.shard.index].clone();
        let release = move || mailbox.inbox.send((Request::Release(key), Credits::default()));
        Arc::new(Handle { key, release: Box::new(release) })
    }

    fn take_upload(&self, handle: &Handle) -> Result<Box<Upload>> {
        match self.held.borrow_mut().get_mut(handle.key) {
            Some(Held::Upload(upload)) => upload.take().ok_or_else(not_open),
            _ => Err(not_open()),
        }
    }
}
