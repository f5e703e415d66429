//! The io_uring back end.
//!
//! tokio-uring submits only when its thread parks or its queue overflows, so a busy shard would
//! leave its I/O unsent, and it panics if the kernel refuses a submission. Operations therefore go
//! through a ring that the shard submits and reaps itself, in batches. What no ring can do (list,
//! truncate) goes to the blocking back end.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::task::Context;
use std::time::Duration;
use std::{fs, io, mem};

use io_uring::types::{Fd, FsyncFlags, SubmitArgs, Timespec};
use io_uring::{IoUring, Probe, cqueue, opcode, squeue};
use slab::Slab;

use super::blocking::Blocking;
use super::op::{Backend, Completion, File, Handle, Op, Outcome, was_not_tried};
use super::queue::{KernelQueue, Watched};
use crate::pool::Pool;

/// The most operations in flight. It is small enough for a 64 KiB memlock limit.
const DATA_DEPTH: u32 = 128;

/// The completions that tokio-uring's own ring holds, for callers' tasks on the shard.
const RUNTIME_DEPTH: u32 = 64;

/// Creates a ring for a shard or a caller's thread. It doubles as the test of whether the host allows io_uring.
///
/// No buffers are registered with it, because pinning pages for each operation takes under 2% of
/// the CPU.
pub(super) fn data_ring() -> io::Result<IoUring> {
    let mut builder = IoUring::builder();
    builder.dontfork();
    // From Linux 5.19, a completion can wait for a busy shard instead of interrupting its CPU.
    let cooperative = builder.clone().setup_coop_taskrun().setup_taskrun_flag().build(DATA_DEPTH);
    let ring = cooperative.or_else(|_| builder.build(DATA_DEPTH))?;
    let mut probe = Probe::new();
    ring.submitter().register_probe(&mut probe)?;
    // The youngest operation that we use.
    if !probe.is_supported(opcode::MkDirAt::CODE) {
        return Err(io::Error::from_raw_os_error(libc::ENOSYS));
    }
    // A sandbox may allow the set-up and deny the rest.
    ring.submit()?;
    Ok(ring)
}

pub(super) fn runtime() -> io::Result<tokio_uring::Runtime> {
    let mut ring = tokio_uring::uring_builder();
    ring.dontfork().setup_cqsize(RUNTIME_DEPTH);
    tokio_uring::Runtime::new(tokio_uring::builder().entries(1).uring_builder(&ring))
}

pub(super) struct Uring {
    data: Watched<DataRing>,

    rest: Blocking,
}

impl Uring {
    /// Must be called, and the result used, inside [`runtime`].
    pub fn new(ring: IoUring, pool: Arc<Pool>) -> io::Result<Self> {
        Ok(Self { data: Watched::new(DataRing::new(ring))?, rest: Blocking::beside_a_ring(pool) })
    }
}

impl Backend for Uring {
    fn start(&mut self, ticket: usize, op: Op) {
        match op {
            Op::SetLen { .. } | Op::Len { .. } | Op::SyncDir { .. } | Op::List { .. } => {
                self.rest.start(ticket, op);
            }
            _ => self.data.queue.push(ticket, op),
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>, completed: &mut Vec<Completion>) -> io::Result<()> {
        let known = completed.len();
        self.data.poll(cx, completed)?;

        // The ring would refuse these again for as long as the host refuses it a worker.
        let is_refused = |it: &mut Completion| it.result.as_ref().is_err_and(was_not_tried);
        for Completion { ticket, op, .. } in completed.extract_if(known.., is_refused) {
            self.rest.start(ticket, op);
        }
        self.rest.poll(cx, completed)
    }
}

/// An operation, and the paths that its submission points to. Moving it moves none of the bytes
/// that the kernel reads or writes.
struct Prepared {
    ticket: usize,
    op: Op,
    _paths: Vec<CString>,
}

/// Builds an operation's submission, which is valid for as long as the [`Prepared`] lives.
fn prepare(ticket: usize, mut op: Op) -> Result<(Prepared, squeue::Entry), Completion> {
    let mut paths = Vec::new();
    match submission(&mut op, &mut paths) {
        Ok(entry) => Ok((Prepared { ticket, op, _paths: paths }, entry)),
        Err(cause) => Err(Completion { ticket, op, result: Err(cause) }),
    }
}

fn submission(op: &mut Op, paths: &mut Vec<CString>) -> io::Result<squeue::Entry> {
    let fd = |file: &File| file.os().map(|file| Fd(file.as_raw_fd()));
    let len = |bytes: &[u8]| u32::try_from(bytes.len()).map_err(io::Error::other);
    let mut name = |path: &Path| -> io::Result<*const libc::c_char> {
        paths.push(CString::new(path.as_os_str().as_bytes())?);
        Ok(paths[paths.len() - 1].as_ptr())
    };
    let cwd = Fd(libc::AT_FDCWD);
    Ok(match op {
        Op::Read { file, offset, buffer, filled } => {
            let rest = &mut buffer[*filled..];
            let count = len(rest)?;
            opcode::Read::new(fd(file)?, rest.as_mut_ptr(), count)
                .offset(*offset + *filled as u64)
                .build()
        }
        Op::Write { file, offset, data } => {
            opcode::Write::new(fd(file)?, data.as_ptr(), len(data)?).offset(*offset).build()
        }
        Op::Sync { file } => opcode::Fsync::new(fd(file)?).flags(FsyncFlags::DATASYNC).build(),
        Op::Allocate { file, len } => opcode::Fallocate::new(fd(file)?, *len).build(),
        Op::Open { path, mode, access } => opcode::OpenAt::new(cwd, name(path)?)
            .flags(mode.flags(*access))
            .mode(access.file_mode())
            .build(),
        Op::Rename { from, to } => opcode::RenameAt::new(cwd, name(from)?, cwd, name(to)?).build(),
        Op::Remove { path } => opcode::UnlinkAt::new(cwd, name(path)?).build(),
        Op::CreateDir { path, access } => {
            opcode::MkDirAt::new(cwd, name(path)?).mode(access.folder_mode()).build()
        }
        Op::SetLen { .. } | Op::Len { .. } | Op::SyncDir { .. } | Op::List { .. } => {
            return Err(io::ErrorKind::Unsupported.into());
        }
    })
}

impl Prepared {
    fn complete(self, entry: &cqueue::Entry) -> Completion {
        let result = match (&self.op, entry.result()) {
            (_, code @ ..0) => Err(io::Error::from_raw_os_error(-code)),
            (Op::Open { .. }, fd) => {
                // SAFETY: a successful open gives a new descriptor, which nothing else owns.
                Ok(Outcome::Opened(Handle::Os(unsafe { fs::File::from_raw_fd(fd) })))
            }
            (_, count) => Ok(Outcome::Count(count as u64)),
        };
        Completion { ticket: self.ticket, op: self.op, result }
    }
}

pub(super) struct DataRing {
    ring: IoUring,
    queue: VecDeque<(usize, Op)>,
    /// Never more than the submission queue holds, so neither queue can overflow.
    in_flight: Slab<Prepared>,
}

impl KernelQueue for DataRing {
    fn push(&mut self, ticket: usize, op: Op) {
        self.queue.push_back((ticket, op));
    }

    fn exchange(&mut self, completed: &mut Vec<Completion>) -> io::Result<bool> {
        self.submit(completed)?;
        self.reap(completed);
        let has_room = self.in_flight.len() < DATA_DEPTH as usize;
        Ok(!self.ring.submission().is_empty() || (has_room && !self.queue.is_empty()))
    }

    fn wait(&mut self, timeout: Duration) {
        let timeout = Timespec::new().sec(timeout.as_secs()).nsec(timeout.subsec_nanos());
        let _ = self.ring.submitter().submit_with_args(1, &SubmitArgs::new().timespec(&timeout));
    }

    fn is_empty(&self) -> bool {
        self.in_flight.is_empty() && self.queue.is_empty()
    }
}

impl AsRawFd for DataRing {
    fn as_raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }
}

impl DataRing {
    pub fn new(ring: IoUring) -> Self {
        Self { ring, queue: VecDeque::new(), in_flight: Slab::new() }
    }

    fn submit(&mut self, completed: &mut Vec<Completion>) -> io::Result<()> {
        let mut submissions = self.ring.submission();
        while self.in_flight.len() < DATA_DEPTH as usize
            && let Some((ticket, op)) = self.queue.pop_front()
        {
            match prepare(ticket, op) {
                Ok((prepared, entry)) => {
                    let slot = self.in_flight.vacant_entry();
                    let entry = entry.user_data(slot.key() as u64);
                    // SAFETY: `prepared` owns the file and buffer that the entry names, and stays
                    // in `in_flight` until its completion is reaped, even when the ring is dropped.
                    unsafe { submissions.push(&entry) }.map_err(io::Error::other)?;
                    slot.insert(prepared);
                }
                Err(refused) => completed.push(refused),
            }
        }
        drop(submissions);
        // Any system call makes the kernel post the completions that it is holding back.
        if !self.ring.submission().is_empty() || self.ring.submission().taskrun() {
            self.ring.submit().or_else(pass_if_transient)?;
        }
        Ok(())
    }

    fn reap(&mut self, completed: &mut Vec<Completion>) {
        for entry in self.ring.completion() {
            let prepared = self.in_flight.remove(entry.user_data() as usize);

            completed.push(prepared.complete(&entry));
        }
    }
}

impl Drop for DataRing {
    /// Disk I/O cannot be cancelled, so its buffers must outlive it.
    fn drop(&mut self) {
        while !self.in_flight.is_empty() {
            if self.ring.submit_and_wait(1).or_else(pass_if_transient).is_err() {
                return mem::forget(mem::take(&mut self.in_flight));
            }
            self.reap(&mut Vec::new());
        }
    }
}

fn pass_if_transient(cause: io::Error) -> io::Result<usize> {
    match cause.raw_os_error() {
        Some(libc::EINTR | libc::EAGAIN | libc::EBUSY | libc::ENOMEM) => Ok(0),
        _ => Err(cause),
    }
}
