//! Reads through Linux's older asynchronous interface, which containers allow. A read on a pool
//! thread puts that thread to sleep twice, and costs several times the CPU.
//!
//! This only takes the easy cases. A read that would block fails here, and its owner repeats any
//! read that fails or gives nothing as an ordinary system call.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::time::Duration;
use std::{io, mem};

use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use slab::Slab;

use super::op::{Completion, Op, Outcome};
use super::queue::KernelQueue;

/// The most reads in flight. Each counts against the host's `fs.aio-max-nr`.
const DEPTH: usize = 64;

const COMMAND_READ: u16 = 0;
const FLAG_SIGNAL_EVENTFD: u32 = 1;

/// The kernel's `struct iocb`.
#[repr(C)]
#[derive(Default)]
struct Request {
    slot: u64,
    /// `aio_rw_flags` is the upper half, in either byte order.
    key_and_read_flags: u64,
    command: u16,
    priority: i16,
    file: u32,
    buffer: u64,
    len: u64,
    offset: u64,
    reserved: u64,
    flags: u32,
    eventfd: u32,
}

/// The kernel's `struct io_event`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Event {
    slot: u64,
    request: u64,
    result: i64,
    second_result: i64,
}

pub(super) struct AioReads {
    context: libc::c_ulong,
    /// Signalled at each completion.
    bell: OwnedFd,
    queue: VecDeque<(usize, Op)>,
    in_flight: Slab<(usize, Op)>,
    /// One for each slot of `in_flight`. valgrind looks at a request again when it completes.
    requests: Box<[Request]>,
}

impl AioReads {
    pub fn new() -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let mut context: libc::c_ulong = 0;
        // SAFETY: the kernel writes one word, to `context`.
        checked(unsafe { libc::syscall(libc::SYS_io_setup, DEPTH, &raw mut context) })?;
        let (queue, in_flight) = Default::default();
        let requests = (0..DEPTH).map(|_| Request::default()).collect();
        let reads = Self { context, bell, queue, in_flight, requests };
        // A sandbox may allow the set-up and deny the rest.
        reads.take_events(&mut [Event::default()])?;
        Ok(reads)
    }

    fn submit(&mut self, completed: &mut Vec<Completion>) {
        let mut slots = Vec::new();
        while self.in_flight.len() < DEPTH
            && let Some((ticket, mut op)) = self.queue.pop_front()
        {
            let request = self.request_for(&mut op);
            let slot = self.in_flight.insert((ticket, op));
            match request {
                Some(request) => {
                    self.requests[slot] = Request { slot: slot as u64, ..request };
                    slots.push(slot);
                }
                None => self.complete(slot, None, completed),
            }
        }
        let first = self.requests.as_mut_ptr();
        let pointers = Vec::from_iter(slots.iter().map(|&slot| first.wrapping_add(slot)));
        let mut sent = 0;
        while sent < pointers.len() {
            let rest = &pointers[sent..];
            // SAFETY: each pointer is to a request in `requests`. The file and buffer that
            // each names stay in `in_flight` until its event is taken or the context is destroyed.
            let status = unsafe {
                libc::syscall(libc::SYS_io_submit, self.context, rest.len(), rest.as_ptr())
            };
            match checked(status) {
                Ok(count @ 1..) => sent += count,
                // An error is about the first request, which has not been taken.
                _ => {
                    self.complete(slots[sent], None, completed);
                    sent += 1;
                }
            }
        }
    }

    fn request_for(&self, op: &mut Op) -> Option<Request> {
        let Op::Read { file, offset, buffer, filled } = op else { return None };
        let rest = &mut buffer[*filled..];
        Some(Request {
            key_and_read_flags: (libc::RWF_NOWAIT as u64) << 32,
            command: COMMAND_READ,
            file: file.os().ok()?.as_raw_fd() as u32,
            buffer: rest.as_mut_ptr().expose_provenance() as u64,
            len: rest.len() as u64,
            offset: *offset + *filled as u64,
            flags: FLAG_SIGNAL_EVENTFD,
            eventfd: self.bell.as_raw_fd() as u32,
            ..Request::default()
        })
    }

    /// It does not wait.
    fn take_events(&self, events: &mut [Event]) -> io::Result<usize> {
        let (at_least, no_time) = (0_usize, libc::timespec { tv_sec: 0, tv_nsec: 0 });
        // SAFETY: the kernel writes at most `events.len()` events, and only reads the timeout.
        let taken = checked(unsafe {
            libc::syscall(
                libc::SYS_io_getevents,
                self.context,
                at_least,
                events.len(),
                events.as_mut_ptr(),
                &raw const no_time,
            )
        });
        // A pending signal turns "none" into an error. The bell still rings for the next event.
        taken.or_else(
            |cause| if cause.kind() == io::ErrorKind::Interrupted { Ok(0) } else { Err(cause) },
        )
    }

    /// `count` is `None` for a read that has failed.
    fn complete(&mut self, slot: usize, count: Option<u64>, completed: &mut Vec<Completion>) {
        let (ticket, op) = self.in_flight.remove(slot);
        let result = count.map(Outcome::Count).ok_or(io::ErrorKind::WouldBlock.into());
        completed.push(Completion { ticket, op, result });
    }
}

impl KernelQueue for AioReads {
    fn push(&mut self, ticket: usize, read: Op) {
        self.queue.push_back((ticket, read));
    }

    fn exchange(&mut self, completed: &mut Vec<Completion>) -> io::Result<bool> {
        self.submit(completed);
        let mut events = [Event::default(); DEPTH];
        let count = self.take_events(&mut events)?;
        for event in &events[..count] {
            let count = u64::try_from(event.result).ok().filter(|&count| count > 0);
            self.complete(event.slot as usize, count, completed);
        }
        Ok(self.in_flight.len() < DEPTH && !self.queue.is_empty())
    }

    fn wait(&mut self, timeout: Duration) {
        let bell = &mut [PollFd::new(&self.bell, PollFlags::IN)];
        if poll(bell, timeout.try_into().ok().as_ref()) == Ok(1) {
            let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        }
    }

    fn is_empty(&self) -> bool {
        self.in_flight.is_empty() && self.queue.is_empty()
    }
}

impl AsRawFd for AioReads {
    fn as_raw_fd(&self) -> RawFd {
        self.bell.as_raw_fd()
    }
}

impl Drop for AioReads {
    /// Disk I/O cannot be cancelled, so its buffers must outlive it.
    fn drop(&mut self) {
        // SAFETY: the context is ours, and the call returns once its last read has ended.
        if checked(unsafe { libc::syscall(libc::SYS_io_destroy, self.context) }).is_err() {
            mem::forget(mem::take(&mut self.in_flight));
        }
    }
}

fn checked(status: libc::c_long) -> io::Result<usize> {
    usize::try_from(status).map_err(|_| io::Error::last_os_error())
}
