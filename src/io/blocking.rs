//! The back end that works everywhere: ordinary system calls on a pool of threads.

use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::{fs, io};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use rustix::fs::{FallocateFlags, OFlags, fallocate};
use tokio::sync::oneshot::Receiver;

use super::aio::AioReads;
use super::op::{Backend, Completion, Handle, Op, Outcome};
use super::queue::{KernelQueue, Watched};
use crate::pool::{MAX_THREADS, Pool};

/// Beside a ring there is little for threads to do, and shards that share a pool need no more.
const THREADS_BESIDE_A_RING: usize = 4;

pub(super) struct Blocking {
    running: FuturesUnordered<Receiver<Completion>>,
    reads: Option<Watched<AioReads>>,
    /// Callers' code has another pool, since it may wait for I/O.
    pool: Arc<Pool>,
    max_threads: usize,
}

impl Blocking {
    pub fn beside_a_ring(pool: Arc<Pool>) -> Self {
        Self {
            running: FuturesUnordered::new(),
            reads: None,
            pool,
            max_threads: THREADS_BESIDE_A_RING,
        }
    }

    /// Spares the pool the reads that the kernel can do by itself, if the host allows that.
    pub fn with_aio(pool: Arc<Pool>) -> Self {
        let reads = AioReads::new()
            .and_then(Watched::new)
            .inspect_err(|cause| tracing::debug!(%cause, "no Linux AIO"));
        Self { running: FuturesUnordered::new(), reads: reads.ok(), pool, max_threads: MAX_THREADS }
    }

    fn start_on_pool(&self, ticket: usize, mut op: Op) {
        let work = move || Completion { ticket, result: perform(&mut op), op };
        self.running.push(self.pool.spawn(self.max_threads, work));
    }
}

impl Backend for Blocking {
    fn start(&mut self, ticket: usize, op: Op) {
        match (&mut self.reads, &op) {
            (Some(reads), Op::Read { .. }) => reads.queue.push(ticket, op),
            _ => self.start_on_pool(ticket, op),
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>, completed: &mut Vec<Completion>) -> io::Result<()> {
        if let Some(reads) = &mut self.reads {
            let known = completed.len();
            reads.poll(cx, completed)?;
            for Completion { ticket, op, .. } in
                completed.extract_if(known.., |it| it.result.is_err())
            {
                self.start_on_pool(ticket, op);
            }
        }
        while let Poll::Ready(Some(completion)) = self.running.poll_next_unpin(cx) {
            completed.push(completion.map_err(io::Error::other)?);
        }
        Ok(())
    }
}

fn perform(op: &mut Op) -> io::Result<Outcome> {
    let moved = |count: usize| Outcome::Count(count as u64);
    match op {
        Op::Open { path, mode, access } => {
            let flags = OFlags::from_bits_retain(mode.flags(*access) as u32);
            let file = rustix::fs::open(&*path, flags, access.file_mode().into())?;
            return Ok(Outcome::Opened(Handle::Os(file.into())));
        }
        Op::Read { file, offset, buffer, filled } => {
            return file.os()?.read_at(&mut buffer[*filled..], *offset + *filled as u64).map(moved);
        }
        Op::Write { file, offset, data } => return file.os()?.write_at(data, *offset).map(moved),
        Op::Len { file } => return Ok(Outcome::Count(file.os()?.metadata()?.len())),
        Op::List { path } => {
            let mut names = Vec::new();
            for entry in fs::read_dir(path)? {
                names.extend(entry?.file_name().into_string());
            }
            return Ok(Outcome::Listed(names));
        }
        Op::Sync { file } => file.os()?.sync_data()?,
        Op::Allocate { file, len } => fallocate(file.os()?, FallocateFlags::empty(), 0, *len)?,
        Op::SetLen { file, len } => file.os()?.set_len(*len)?,
        Op::Rename { from, to } => fs::rename(from, to)?,
        Op::Remove { path } => fs::remove_file(path)?,
        Op::CreateDir { path, access } => rustix::fs::mkdir(&*path, access.folder_mode().into())?,
        Op::SyncDir { path } => fs::File::open(path)?.sync_all()?,
    }
    Ok(Outcome::Count(0))
}
