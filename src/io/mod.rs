//! The only code that touches a store's files.
//!
//! [`Io`] owns a back end, and turns its submissions and completions into futures. An operation
//! starts when its future is made, and runs to its end even if the future is dropped, because the
//! back end owns its buffer. No caller sees a partial transfer.
//!
//! Each shard has its own `Io`, and drives it after every tick. Callers read through [`CallerIo`]. The engine uses `Claim` to lock the
//! store's folders before the shards start.

mod aio;
mod blocking;
mod buffers;
mod caller_ring;
mod callers;
mod claim;
mod lock;
mod op;
pub(crate) mod outside;
mod permissions;
mod queue;
mod runtime;
mod scratch;
#[cfg(any(test, fuzzing))]
#[cfg_attr(fuzzing, allow(dead_code, reason = "the fuzzer needs a part of it"))]
pub(crate) mod sim;
#[cfg(test)]
mod tests;
mod uring;

use std::cell::RefCell;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::future::LocalBoxFuture;
use slab::Slab;

pub(crate) use self::buffers::Buffers;
#[cfg(any(test, fuzzing))]
pub(crate) use self::callers::SimulatedRead;
pub(crate) use self::callers::{CallerIo, CallerRings};
pub(crate) use self::claim::{Claim, ClaimKind, Root, STORE_FOLDER};
pub(crate) use self::op::{Access, File, OpenMode, WeakFile};
use self::op::{Backend, Completion, Op, Outcome, was_not_tried};
pub(crate) use self::runtime::Runtime;
pub(crate) use self::scratch::PREFIX as SCRATCH_PREFIX;
use crate::arena::{PAGE, Piece};
use crate::{Error, Result};

/// Each tick delivers at most this many bytes of completed reads. Their callers' next requests then
/// reach the device while the shard verifies the rest.
const ROUND_READ_BYTES: usize = 16 << 10;

/// With this much free, a filesystem is unlikely to fill up before a new file has been written.
const AMPLE_FREE_BYTES: u64 = 1 << 30;
const ZEROS_BYTES: usize = 1 << 20;

/// After this many refusals in a row, an operation fails and is not repeated.
const MAX_REFUSALS: u32 = 1000;

/// A shard's only source of time.
pub(crate) trait Clock {
    /// The time since some fixed moment.
    fn now(&self) -> Duration;
    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()>;
}

#[derive(Clone)]
pub(crate) struct Io {
    driver: Rc<RefCell<Driver>>,
    access: Access,
}

struct Driver {
    backend: Box<dyn Backend>,
    tickets: Slab<Ticket>,
    in_flight: usize,
    /// How many completions in a row the kernel has refused without trying them.
    refusals: u32,
    completed: Vec<Completion>,
}

enum Ticket {
    Waiting(Option<Waker>),
    Abandoned,
    Done(Result<Output>),
}

enum Output {
    Count(u64),
    File(File),
    Names(Vec<String>),
    Filled(Piece, usize),
}

impl Io {
    fn new(backend: impl Backend + 'static) -> Self {
        let backend = Box::new(backend);
        let driver = Rc::new(RefCell::new(Driver {
            backend,
            tickets: Slab::new(),
            in_flight: 0,

            refusals: 0,
            completed: Vec::new(),
        }));
        Self { driver, access: Access::Private }
    }

    /// Submits operations and delivers completions. Nothing moves unless the shard calls this.
    pub fn drive(&self, cx: &mut Context<'_>) -> Result<()> {
        let Driver { backend, tickets, in_flight, completed, refusals, .. } =
            &mut *self.driver.borrow_mut();
        backend.poll(cx, completed).map_err(|cause| Error::io("submit I/O", cause))?;
        let mut read_bytes = 0;
        let round = completed.iter().take_while(|completion| {
            let has_room = read_bytes < ROUND_READ_BYTES;
            read_bytes += completion.op.read_bytes();
            has_room
        });
        let round = round.count();
        if round < completed.len() {
            cx.waker().wake_by_ref();
        }
        for Completion { ticket, op, result } in completed.drain(..round) {
            let is_refused = result.as_ref().is_err_and(was_not_tried);
            *refusals = if is_refused { refusals.wrapping_add(1) } else { 0 };
            let progress = match is_refused && *refusals % MAX_REFUSALS != 0 {
                true => Progress::Again(op),
                false => conclude(op, result),
            };
            let output = match progress {
                Progress::Done(output) => output,
                Progress::Again(rest) => {
                    backend.start(ticket, rest);
                    cx.waker().wake_by_ref();
                    continue;
                }
            };
            *in_flight -= 1;
            match std::mem::replace(&mut tickets[ticket], Ticket::Done(output)) {
                Ticket::Waiting(waker) => waker.into_iter().for_each(Waker::wake),
                Ticket::Abandoned | Ticket::Done(_) => drop(tickets.remove(ticket)),
            }
        }
        Ok(())
    }

    /// A handle to the same back end, which opens and creates files with `access`.
    pub fn with_access(&self, access: Access) -> Self {
        Self { driver: self.driver.clone(), access }
    }

    pub fn is_idle(&self) -> bool {
        self.driver.borrow().in_flight == 0
    }

    pub async fn open(&self, path: &Path, mode: OpenMode) -> Result<File> {
        let access = self.access;
        match self.start(Op::Open { path: path.to_owned(), mode, access }).await? {
            Output::File(file) => Ok(file),
            _ => unreachable!("an open gives a file"),
        }
    }

    /// Fills `buffer` from a page-aligned `offset`. The count is short only at the end of the file.
    pub async fn read(&self, file: &File, offset: u64, buffer: Piece) -> Result<(Piece, usize)> {
        match self.start(Op::Read { file: file.clone(), offset, buffer, filled: 0 }).await? {
            Output::Filled(buffer, count) => Ok((buffer, count)),
            _ => unreachable!("a read gives its buffer"),
        }
    }

    /// Starts writing all of `data` now, whether or not the result is awaited.
    pub fn write(&self, file: &File, offset: u64, data: Bytes) -> Written {
        Written(self.start(Op::Write { file: file.clone(), offset, data }))
    }

    /// Writes a few bytes to a file that uses the page cache. That takes less time than handing the
    /// write to a back end, so this thread does it.
    pub async fn write_cached(&self, file: &File, offset: u64, data: Bytes) -> Result<()> {
        match file.os() {
            Ok(real) => real
                .write_all_at(&data, offset)
                .map_err(|cause| Error::io("write", cause).at(file.path())),
            Err(_) => self.write(file, offset, data).await,
        }
    }

    pub async fn sync(&self, file: &File) -> Result<()> {
        self.start(Op::Sync { file: file.clone() }).await.map(drop)
    }

    /// Makes the file at least `len` long, with its space reserved. Without `fallocate` that means
    /// writing it, which is done only if the filesystem is close to full.
    pub async fn allocate(&self, file: &File, len: u64) -> Result<()> {
        match self.preallocate(file, len).await {
            Err(error) if error.is_os(io::ErrorKind::Unsupported) => {}
            outcome => return outcome,
        }
        let old_len = self.len(file).await?;
        if file.free_space().unwrap_or(0) < len + AMPLE_FREE_BYTES {
            let zeros =
                Piece::standalone(ZEROS_BYTES).map_err(|cause| Error::io("map memory", cause))?;
            let [start, end] = [old_len, len].map(|it| it.next_multiple_of(PAGE as u64));
            self.fill(file, start..end, Bytes::from_owner(zeros)).await?;
        }
        self.set_len(file, len.max(old_len)).await
    }

    /// Repeats `pattern` all over `range`.
    pub async fn fill(&self, file: &File, range: Range<u64>, pattern: Bytes) -> Result<()> {
        for offset in range.clone().step_by(pattern.len()) {
            let len = pattern.len().min((range.end - offset) as usize);
            self.write(file, offset, pattern.slice(..len)).await?;
        }
        Ok(())
    }

    /// Reserves space for the file to be `len` long. It fails where there is no `fallocate`.
    pub async fn preallocate(&self, file: &File, len: u64) -> Result<()> {
        self.start(Op::Allocate { file: file.clone(), len }).await.map(drop)
    }

    pub async fn set_len(&self, file: &File, len: u64) -> Result<()> {
        self.start(Op::SetLen { file: file.clone(), len }).await.map(drop)
    }

    pub async fn len(&self, file: &File) -> Result<u64> {
        match self.start(Op::Len { file: file.clone() }).await? {
            Output::Count(len) => Ok(len),
            _ => unreachable!("a length is a count"),
        }
    }

    pub async fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.start(Op::Rename { from: from.to_owned(), to: to.to_owned() }).await.map(drop)
    }

    /// Deletes a file, if it exists.
    pub async fn remove(&self, path: &Path) -> Result<()> {
        excusing(io::ErrorKind::NotFound, self.start(Op::Remove { path: path.to_owned() }).await)
    }

    /// Creates a directory, unless it exists.
    pub async fn create_dir(&self, path: &Path) -> Result<()> {
        let create = Op::CreateDir { path: path.to_owned(), access: self.access };
        excusing(io::ErrorKind::AlreadyExists, self.start(create).await)
    }

    /// Makes the creation, renaming and removal of a directory's entries durable.
    pub async fn sync_dir(&self, path: &Path) -> Result<()> {
        self.start(Op::SyncDir { path: path.to_owned() }).await.map(drop)
    }

    /// The sorted names in a directory. Any that is not UTF-8 cannot be ours, and is left out.
    pub async fn list(&self, path: &Path) -> Result<Vec<String>> {
        match self.start(Op::List { path: path.to_owned() }).await? {
            Output::Names(mut names) => {
                names.sort_unstable();
                Ok(names)
            }
            _ => unreachable!("a listing gives names"),
        }
    }

    /// The same, with no names for a directory that does not exist.
    pub async fn list_if_there(&self, path: &Path) -> Result<Vec<String>> {
        match self.list(path).await {
            Err(error) if error.is_os(io::ErrorKind::NotFound) => Ok(Vec::new()),
            listed => listed,
        }
    }

    fn start(&self, op: Op) -> Pending {
        let mut driver = self.driver.borrow_mut();
        let ticket = driver.tickets.insert(Ticket::Waiting(None));
        driver.in_flight += 1;
        driver.backend.start(ticket, op);
        Pending { io: self.clone(), ticket: Some(ticket) }
    }
}

fn excusing(harmless: io::ErrorKind, outcome: Result<Output>) -> Result<()> {
    match outcome {
        Err(error) if !error.is_os(harmless) => Err(error),
        _ => Ok(()),
    }
}

enum Progress {
    Done(Result<Output>),
    Again(Op),
}

/// Decides whether an operation is over, so that no caller ever sees a partial transfer.
fn conclude(op: Op, result: io::Result<Outcome>) -> Progress {
    let output = match (op, result) {
        (op, Err(cause)) => Err(op.failure(cause)),
        (Op::Read { file, offset, buffer, filled }, Ok(Outcome::Count(count))) => {
            let filled = filled + count as usize;
            // A read that ends inside a page has met the end of the file.
            if count > 0 && filled < buffer.len() && filled.is_multiple_of(PAGE) {
                return Progress::Again(Op::Read { file, offset, buffer, filled });
            }
            Ok(Output::Filled(buffer, filled))
        }
        (op @ Op::Write { .. }, Ok(Outcome::Count(0))) => {
            Err(op.failure(io::ErrorKind::WriteZero.into()))
        }
        (Op::Write { file, offset, mut data }, Ok(Outcome::Count(count)))
            if (count as usize) < data.len() =>
        {
            data.advance(count as usize);
            return Progress::Again(Op::Write { file, offset: offset + count, data });
        }
        (op, Ok(Outcome::Opened(handle))) => {
            Ok(Output::File(File::new(handle, op.describe().1.to_owned())))
        }
        (_, Ok(Outcome::Listed(names))) => Ok(Output::Names(names)),
        (_, Ok(Outcome::Count(count))) => Ok(Output::Count(count)),
    };
    Progress::Done(output)
}

struct Pending {
    io: Io,
    ticket: Option<usize>,
}

impl Future for Pending {
    type Output = Result<Output>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { io, ticket } = self.get_mut();
        let tickets = &mut io.driver.borrow_mut().tickets;
        if let Some(Ticket::Waiting(waker)) = ticket.map(|ticket| &mut tickets[ticket]) {
            *waker = Some(cx.waker().clone());
            return Poll::Pending;
        }
        match ticket.take().map(|ticket| tickets.remove(ticket)) {
            Some(Ticket::Done(output)) => Poll::Ready(output),
            _ => unreachable!("an operation is not polled after its end"),
        }
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket else { return };
        let tickets = &mut self.io.driver.borrow_mut().tickets;
        if let Ticket::Done(_) = std::mem::replace(&mut tickets[ticket], Ticket::Abandoned) {
            tickets.remove(ticket);
        }
    }
}

/// A write that is under way.
pub(crate) struct Written(Pending);

impl Future for Written {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map_ok(drop)
    }
}
