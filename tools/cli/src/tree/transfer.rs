//! Copying many files at once in little memory, and accounting for each.
//!
//! Small files need numbers to keep a device busy, and large ones need buffers. So many threads copy
//! the small and pass the large to a few, which bounds the bytes in flight. It also confines large
//! buffers to those few threads: malloc keeps what a thread has once used.

use std::fmt::Debug;
use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock, mpsc};
use std::time::Instant;
use std::{iter, thread};

use anyhow::{Result, anyhow, ensure};
use blockyard::Stats;
use indicatif::ProgressBar;
use rustix::process::{Resource, getrlimit};

use crate::output::{self, count};
use crate::{size, store};

const SMALL_BYTES: u64 = 256 << 10;
const SMALL_THREADS: usize = 16;

/// There is one for each shard, within these bounds. Each holds up to 6 MiB.
const MIN_LARGE_THREADS: usize = 2;
const MAX_LARGE_THREADS: usize = 8;

/// There is at most one thread of each kind for this much of each limit, so that the store keeps the
/// rest. malloc reserves 64 MiB of address space for a thread.
const LIMIT_PER_THREAD: [(Resource, u64); 3] =
    [(Resource::Nofile, 32), (Resource::As, 1 << 30), (Resource::Data, 128 << 20)];

/// Large items that may wait, unopened, while the small ones go on.
const LARGE_QUEUE: usize = 1024;

/// One direction between a tree and a store.
pub trait Transfer: Sync {
    /// A file or block. Messages name it by its `Debug`, which must escape it.
    type Item: Debug + Send;

    fn size(&self, item: &Self::Item) -> io::Result<u64>;
    fn copy(&self, item: &Self::Item) -> io::Result<Copied>;
}

pub enum Copied {
    /// A file of this many bytes.
    File(u64),
    Link,
    EmptyDir,
}

#[derive(Default)]
pub struct Summary {
    files: AtomicU64,
    bytes: AtomicU64,
    links: AtomicU64,
    empty_dirs: AtomicU64,
    skipped: AtomicU64,
    io_path: String,
}

/// Copies every item, and names on stderr each one that fails. Only a full disk stops it early.
pub fn run<T: Transfer>(
    transfer: &T,
    items: impl Iterator<Item = T::Item> + Send,
    stats: &Stats,
    bar: &ProgressBar,
) -> Result<Summary> {
    let summary = Summary { io_path: store::io_path(stats), ..Summary::default() };
    let fatal = OnceLock::new();
    let settle = |item: &T::Item, outcome: io::Result<Copied>| match outcome {
        Ok(copied) => summary.add(copied),
        Err(error) if is_full_disk(&error) => {
            fatal.get_or_init(|| anyhow!("stopped at {item:?}: {error}"));
        }
        Err(error) => {
            summary.skipped.fetch_add(1, Relaxed);
            bar.suspend(|| output::tell(format_args!("skipped {item:?}: {error}")));
        }
    };

    let (pass_on, large_items) = mpsc::sync_channel(LARGE_QUEUE);
    let items = Mutex::new(items.take_while(|_| fatal.get().is_none()).fuse());
    let large_items = Mutex::new(large_items.into_iter().filter(|_| fatal.get().is_none()));
    let copy_small = |pass_on: Option<mpsc::SyncSender<T::Item>>| {
        for item in shared(&items) {
            match (transfer.size(&item), &pass_on) {
                (Ok(size), Some(pass_on)) if size > SMALL_BYTES => {
                    pass_on.send(item).expect("the receiver outlives the threads");
                }
                (Ok(_), _) => settle(&item, transfer.copy(&item)),
                (Err(error), _) => settle(&item, Err(error)),
            }
        }
    };
    let copy_large = || shared(&large_items).for_each(|item| settle(&item, transfer.copy(&item)));

    let allowed =
        |&(limit, each): &(Resource, u64)| Some((getrlimit(limit).current? / each) as usize);
    let most = LIMIT_PER_THREAD.iter().filter_map(allowed).min().unwrap_or(usize::MAX);
    let large_threads = stats.shards.len().clamp(MIN_LARGE_THREADS, MAX_LARGE_THREADS).min(most);
    let all_started = OnceLock::new();
    thread::scope(|scope| {
        // Dropping every sender is what ends the threads for large items.
        let small = vec![Some(pass_on); SMALL_THREADS.min(most)];
        let mut roles = small.into_iter().chain(iter::repeat_n(None, large_threads));
        all_started.get_or_init(|| {
            roles.all(|pass_on| {
                let work = || match pass_on {
                    _ if !all_started.wait() => {}
                    Some(pass_on) => copy_small(Some(pass_on)),
                    None => copy_large(),
                };
                thread::Builder::new().spawn_scoped(scope, work).is_ok()
            })
        });
    });
    // If the host is short of threads, the store needs those that there are, and this one does it all.
    copy_small(None);
    drop((items, large_items));
    fatal.into_inner().map_or(Ok(summary), Err)
}

/// One thread's share of `items`. The lock is held only while taking one.
fn shared<I: Iterator>(items: &Mutex<I>) -> impl Iterator<Item = I::Item> {
    iter::from_fn(|| items.lock().ok()?.next())
}

fn is_full_disk(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
}

impl Summary {
    fn add(&self, copied: Copied) {
        match copied {
            Copied::File(size) => {
                self.files.fetch_add(1, Relaxed);
                self.bytes.fetch_add(size, Relaxed);
            }
            Copied::Link => _ = self.links.fetch_add(1, Relaxed),
            Copied::EmptyDir => _ = self.empty_dirs.fetch_add(1, Relaxed),
        }
    }

    /// Says what was done, and fails if anything was skipped. `verb` is "import" or "export".
    pub fn report(self, verb: &str, started: Instant) -> Result<()> {
        let mut copied = count(self.files.into_inner(), "file");
        for (number, noun) in [(self.links, "link"), (self.empty_dirs, "empty folder")] {
            if let number @ 1.. = number.into_inner() {
                copied = format!("{copied} and {}", count(number, noun));
            }
        }
        let (bytes, seconds) =
            (size::show(self.bytes.into_inner()), started.elapsed().as_secs_f64());
        output::tell(format_args!(
            "{verb}ed {copied}, {bytes}, in {seconds:.1} s ({})",
            self.io_path
        ));
        let skipped = self.skipped.into_inner();
        ensure!(skipped == 0, "could not {verb} {}", count(skipped, "item"));
        Ok(())
    }
}
