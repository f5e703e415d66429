//! Reads that callers make on their own threads.

use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use thread_local::ThreadLocal;
use tokio::sync::Notify;

use super::aio::AioReads;
use super::caller_ring::{Filled, Ring};
use super::op::{File, Op};
use super::queue::KernelQueue;
use super::uring::{self, DataRing};
use crate::arena::Piece;
use crate::stats::IoPath;

/// How often the watchdog looks at the rings while any is in use.
const WATCH_PERIOD: Duration = Duration::from_millis(2);

/// How a caller reads.
#[derive(Clone, Copy)]
pub(crate) enum CallerIo<'a> {
    /// With `pread`, which blocks its thread.
    Blocking,
    Ring(&'a CallerRings),
}

/// An engine's rings for callers: one for each thread that has read, up to a limit. A new thread
/// takes over the ring of one that has ended.
#[derive(Default)]
pub(crate) struct CallerRings {
    rings: ThreadLocal<Arc<Ring>>,
    /// The kind of queue that the host allows. It is set once the watchdog runs.
    path: OnceLock<IoPath>,
    /// How many more queues may be made. Each takes a descriptor.
    spare_queues: AtomicUsize,
    is_closed: AtomicBool,
    is_watching: AtomicBool,
    has_reads: Notify,
    #[cfg(any(test, fuzzing))]
    pub simulated: OnceLock<tokio::sync::mpsc::UnboundedSender<SimulatedRead>>,
}

#[cfg(any(test, fuzzing))]
pub(crate) type SimulatedRead = (File, u64, Piece, tokio::sync::oneshot::Sender<Filled>);

impl CallerIo<'_> {
    /// Reads into `buffer` from a page-aligned `offset`. It may stop short, and gives `None` if it
    /// cannot be done here, or fails. Dropping the future is safe, because the ring owns the buffer.
    pub async fn read(self, file: File, offset: u64, mut buffer: Piece) -> Option<Filled> {
        let Self::Ring(rings) = self else {
            let count = file.os().ok()?.read_at(&mut buffer, offset).ok()?;
            return Some((buffer, count));
        };
        #[cfg(any(test, fuzzing))]
        if let Some(machine) = rings.simulated.get() {
            let (reply, filled) = tokio::sync::oneshot::channel();
            machine.send((file, offset, buffer, reply)).ok()?;
            return filled.await.ok();
        }
        let read = Op::Read { file, offset, buffer, filled: 0 };
        rings.own_ring()?.read(read, || rings.alert_watchdog()).await
    }

    /// Whether this thread has no other read under way.
    pub fn is_alone(self) -> bool {
        match self {
            Self::Blocking => true,
            Self::Ring(rings) => rings.rings.get().is_none_or(|ring| ring.is_idle()),
        }
    }
}

impl CallerRings {
    /// Lets up to `threads` have a ring. [`watch`](Self::watch) must then run until the close.
    pub fn open(&self, path: IoPath, threads: usize) {
        self.spare_queues.store(threads, SeqCst);
        self.path.get_or_init(|| path);
    }

    /// Collects the completions that no driver does. It sets no timer while nobody reads.
    pub async fn watch(&self) {
        let any_in_use = || self.rings.iter().filter(|ring| ring.watch()).count() > 0;
        loop {
            if !any_in_use() {
                // A read that starts from here on alerts it, and a second look finds any other.
                self.is_watching.store(false, SeqCst);
                if !any_in_use() {
                    self.has_reads.notified().await;
                }
            }
            tokio::time::sleep(WATCH_PERIOD).await;
        }
    }

    /// Finishes the reads under way, and closes every ring.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
        std::sync::atomic::fence(SeqCst);
        self.rings.iter().for_each(|ring| ring.close());
    }

    fn own_ring(&self) -> Option<&Arc<Ring>> {
        let path = *self.path.get()?;
        let ring = self.rings.get().unwrap_or_else(|| {
            let ring = self.rings.get_or(|| Ring::new(self.new_queue(path)));
            // A close that has missed the new ring has set its flag by now.
            std::sync::atomic::fence(SeqCst);
            if self.is_closed.load(SeqCst) {
                ring.close();
            }
            ring
        });
        Some(ring).filter(|_| !self.is_closed.load(SeqCst))
    }

    fn new_queue(&self, path: IoPath) -> Option<Box<dyn KernelQueue>> {
        self.spare_queues.fetch_update(SeqCst, SeqCst, |spare| spare.checked_sub(1)).ok()?;
        // A ring can be refused for want of locked memory, where AIO still works.
        match (path == IoPath::Uring).then(uring::data_ring) {
            Some(Ok(ring)) => Some(Box::new(DataRing::new(ring))),
            _ => Some(Box::new(AioReads::new().ok()?)),
        }
    }

    fn alert_watchdog(&self) {
        if !self.is_watching.load(SeqCst) && !self.is_watching.swap(true, SeqCst) {
            self.has_reads.notify_one();
        }
    }
}
