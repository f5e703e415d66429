//! Every interleaving of what callers share with a shard, compiled from the library's own source.

// Each model uses only a part of these modules.
#![allow(dead_code)]

#[path = "../src/shard/mailbox/admission.rs"]
mod admission;
#[path = "../src/arena/pages.rs"]
mod arena;
#[path = "../src/memory/hit_index.rs"]
mod hit_index;
#[path = "../src/shard/mailbox/inbox.rs"]
mod inbox;
#[path = "../src/memory/prefetch.rs"]
mod prefetch;
#[path = "../src/disk/published.rs"]
mod published;
#[path = "../src/serial.rs"]
mod serial;
#[path = "../src/disk/index/table.rs"]
mod table;

/// loom's stand-ins for `src/sync.rs`.
mod sync {
    use std::collections::VecDeque;

    pub use loom::sync::Arc;
    pub use loom::sync::atomic::{AtomicU32, Ordering};

    /// These two have parking_lot's methods, which give no poison error.
    #[derive(Default)]
    pub struct Mutex<T>(loom::sync::Mutex<T>);
    #[derive(Default)]
    pub struct RwLock<T>(loom::sync::RwLock<T>);

    impl<T> Mutex<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::Mutex::new(value))
        }

        pub fn lock(&self) -> loom::sync::MutexGuard<'_, T> {
            self.0.lock().unwrap()
        }
    }

    impl<T> RwLock<T> {
        pub fn new(value: T) -> Self {
            Self(loom::sync::RwLock::new(value))
        }

        pub fn read(&self) -> loom::sync::RwLockReadGuard<'_, T> {
            self.0.read().unwrap()
        }

        pub fn write(&self) -> loom::sync::RwLockWriteGuard<'_, T> {
            self.0.write().unwrap()
        }
    }

    /// A queue that promises no more than a lock-free one must: a pop may miss a push unless
    /// something else orders the two.
    pub struct SegQueue<T> {
        /// loom cannot see this lock, so it orders nothing in the model.
        items: std::sync::Mutex<(VecDeque<T>, u32)>,
        pushes: AtomicU32,
    }

    impl<T> SegQueue<T> {
        pub fn new() -> Self {
            Self { items: Default::default(), pushes: AtomicU32::new(0) }
        }

        pub fn push(&self, item: T) {
            self.items.lock().unwrap().0.push_back(item);
            self.pushes.fetch_add(1, Ordering::Release);
        }

        pub fn pop(&self) -> Option<T> {
            let pushes = self.pushes.load(Ordering::Acquire);
            let (items, pops) = &mut *self.items.lock().unwrap();
            (*pops < pushes).then(|| {
                *pops += 1;
                items.pop_front()
            })?
        }
    }
}

use std::future::poll_fn;
use std::sync::atomic::AtomicUsize;
use std::task::{Poll, Wake, Waker};

use hit_index::{Accepted, Counted, Held, Named, Queued};
use inbox::Inbox;
use loom::thread;
use published::Published;
use serial::Serial;
use sync::{Arc, AtomicU32, Ordering};
use table::Table;

/// Runs rounds as a shard does, until `is_done`. loom reports a deadlock if it sleeps for ever.
fn serve<T>(inbox: &Inbox<T>, mut is_done: impl FnMut() -> bool) {
    loom::future::block_on(poll_fn(|cx| {
        loop {
            inbox.begin_tick();
            if is_done() {
                return Poll::Ready(());
            }
            if inbox.try_sleep(cx.waker()) {
                return Poll::Pending;
            }
        }
    }));
}

fn spawn_with<T: 'static>(
    shared: &Arc<T>,
    work: impl FnOnce(&T) + 'static,
) -> thread::JoinHandle<()> {
    let shared = shared.clone();
    thread::spawn(move || work(&shared))
}

/// Tries every schedule with up to two preemptions, or `LOOM_MAX_PREEMPTIONS`.
fn model(check: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(check);
}

#[test]
#[ignore = "slow"]
fn no_message_or_wake_up_is_lost() {
    model(|| {
        let inbox = Arc::new(Inbox::new());
        let senders = [1, 2].map(|message| spawn_with(&inbox, move |inbox| inbox.send(message)));
        let mut received = Vec::new();
        serve(&inbox, || {
            received.extend(std::iter::from_fn(|| inbox.receive()));
            received.len() >= 2
        });
        senders.into_iter().for_each(|sender| sender.join().unwrap());
        received.sort_unstable();
        assert_eq!((received, inbox.receive()), (vec![1, 2], None));
    });
}

#[test]
fn a_ring_shows_the_shard_what_came_before_it() {
    model(|| {
        let shared = Arc::new((Inbox::<()>::new(), AtomicU32::new(0)));
        let ringer = spawn_with(&shared, |(inbox, news)| {
            for number in 1..=2 {
                news.store(number, Ordering::Relaxed);
                assert!(inbox.ring());
            }
        });
        serve(&shared.0, || shared.1.load(Ordering::Relaxed) == 2);
        ringer.join().unwrap();
    });
}

#[derive(Default)]
struct WakeCount(AtomicUsize);

impl Wake for WakeCount {
    fn wake(self: std::sync::Arc<Self>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn many_senders_wake_a_sleeping_shard_once_and_a_busy_one_never() {
    model(|| {
        let (inbox, wakes) = (Arc::new(Inbox::new()), std::sync::Arc::<WakeCount>::default());
        let senders = [(); 2].map(|()| spawn_with(&inbox, |inbox| inbox.send(())));
        let fell_asleep = inbox.try_sleep(&Waker::from(wakes.clone()));
        senders.into_iter().for_each(|sender| sender.join().unwrap());
        assert_eq!(wakes.0.load(Ordering::Relaxed), usize::from(fell_asleep));
    });
}

#[test]
fn a_message_that_races_the_burial_is_dropped() {
    model(|| {
        let (inbox, reply) = (Arc::new(Inbox::new()), std::sync::Arc::new(()));
        let senders = [reply.clone(), reply.clone()]
            .map(|message| spawn_with(&inbox, |inbox| inbox.send(message)));
        inbox.shut_down();
        senders.into_iter().for_each(|sender| sender.join().unwrap());
        assert_eq!(std::sync::Arc::strong_count(&reply), 1, "a caller would wait for ever");
    });
}

#[test]
fn a_lazy_message_wakes_the_shard_unless_its_timer_will() {
    model(|| {
        let inbox = Arc::new(Inbox::new());
        let sender = spawn_with(&inbox, |inbox| {
            for message in 0..2 {
                inbox.push(message);
                inbox.ring_lazily(1);
            }
        });
        // The timer runs for one tick.
        let (mut received, mut has_timer) = (0, true);
        serve(&inbox, || {
            inbox.take_backlog(has_timer);
            received += std::iter::from_fn(|| inbox.receive()).count();
            std::mem::take(&mut has_timer).then(|| inbox.ring());
            received == 2
        });
        sender.join().unwrap();
    });
}

const HASH: u64 = 7;

struct Version(u32);

type Entry = Arc<Version>;

impl Named for Version {
    fn name(&self) -> &[u8] {
        b"block"
    }

    fn hash(&self) -> u64 {
        HASH
    }
}

impl Named for Entry {
    fn name(&self) -> &[u8] {
        b"block"
    }

    fn hash(&self) -> u64 {
        HASH
    }
}

impl Counted for Entry {
    fn references(&self) -> usize {
        Arc::strong_count(self)
    }

    fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(self, other)
    }

    fn contents_address(&self) -> usize {
        0
    }
}

/// One block's three layers. On disk its value is its version.
struct Store {
    memory: hit_index::HitIndex<Entry, Version>,
    disk: Table,
}

impl Store {
    /// With version 1 in memory, and the owner's reference to that.
    fn new() -> (Arc<Self>, Entry) {
        let (store, entry) = (
            Self { memory: hit_index::HitIndex::new(1), disk: Table::new(1) },
            Arc::new(Version(1)),
        );
        store.memory.insert(entry.clone());
        (Arc::new(store), entry)
    }

    /// As a caller reads. It gives 0 where it would ask the shard, and panics if the block is absent.
    fn get(&self) -> u32 {
        self.memory.look(HASH, "block", |held| match held {
            Held::Entry(entry) | Held::Accepted(Accepted::Entry(entry)) => entry.0,
            Held::Accepted(Accepted::Write(write)) => write.0,
            Held::Nothing => self.disk.find(HASH, |_| true, |item| item.value[0].into()).unwrap(),
            Held::Unknown => 0,
        })
    }

    fn write(&self, version: u8) {
        self.disk.insert(HASH, b"block", &[version], |_| ());
    }

    fn assert_reads_rise_from(&self, least: u32) {
        let versions = [least, self.get(), self.get()];
        assert!(versions.is_sorted(), "{versions:?}");
    }
}

#[test]
fn a_hit_and_an_eviction_never_both_succeed() {
    model(|| {
        let (store, entry) = Store::new();
        let readers = store.clone();
        let reader = thread::spawn(move || readers.memory.inspect(HASH, "block", Entry::clone));
        let evicted = store.memory.remove(&entry, true);
        assert_ne!(evicted, reader.join().unwrap().is_some());
        assert_eq!(store.memory.inspect(HASH, "block", |_| ()).is_none(), evicted);
    });
}

#[test]
fn an_entry_moves_only_if_no_reader_has_it() {
    model(|| {
        let (store, entry) = Store::new();
        let reader = spawn_with(&store, |store| {
            assert!(store.memory.inspect(HASH, "block", Entry::clone).is_some())
        });
        store.memory.relocate(entry, |entry| Arc::new(Arc::try_unwrap(entry).ok().unwrap()));
        reader.join().unwrap();
    });
}

#[test]
fn a_block_that_moves_between_memory_and_disk_is_never_absent_and_never_goes_back() {
    model(|| {
        let (store, entry) = Store::new();
        let reader = spawn_with(&store, |store| store.assert_reads_rise_from(1));
        store.write(2);
        store.memory.remove(&entry, false);
        store.memory.insert(Arc::new(Version(3)));
        store.disk.remove(HASH, b"block", |_| ());
        reader.join().unwrap();
    });
}

#[test]
fn accepted_puts_are_seen_from_their_return_and_in_the_order_of_the_queue() {
    model(|| {
        let ((store, entry), queue) = (Store::new(), Arc::new(sync::Mutex::new(Vec::new())));
        let put = |store: &Store, queue: &sync::Mutex<Vec<Entry>>, version| {
            let write = Arc::new(Version(version));
            assert!(store.memory.accept(Accepted::Write(write.clone()), |_, _| {
                queue.lock().push(write);
                true
            }));
        };
        let other_queue = queue.clone();
        let other = spawn_with(&store, move |store| put(store, &other_queue, 2));
        put(&store, &queue, 3);
        other.join().unwrap();
        let writes = std::mem::take(&mut *queue.lock());
        let last = writes[1].0;
        let reader =
            spawn_with(&store, move |store| assert_eq!([store.get(), store.get()], [last; 2]));
        for write in writes {
            store.write(write.0 as u8);
            store.memory.remove(&entry, false);
            store.memory.settle_write(&write);
        }
        reader.join().unwrap();
    });
}

#[test]
fn nothing_is_read_or_accepted_ahead_of_a_detached_put() {
    model(|| {
        let (store, _entry) = Store::new();
        store.memory.enqueue(HASH, Queued::Detached);
        let owner = spawn_with(&store, |store| {
            store.memory.insert(Arc::new(Version(2)));
            store.memory.dequeue(HASH, Queued::Detached);
        });
        assert_ne!(store.get(), 1);
        store.memory.accept(Accepted::Entry(Arc::new(Version(3))), |held, _| {
            assert!(matches!(held, Held::Entry(entry) if entry.0 == 2));
            true
        });
        owner.join().unwrap();
    });
}

/// Compaction moves a block from segment 0 to 1, and a new file then takes key 0.
#[test]
fn a_reader_gets_the_file_that_its_location_names_and_only_once_it_is_written() {
    model(|| {
        let (shared, name) =
            (Arc::new((Table::new(1), Published::new(), AtomicU32::new(0))), |counter| Serial {
                epoch: 1,
                counter,
            });
        let add = |key, file: u64, written| {
            shared.1.set_segment(key, name(file), 0, written);
            shared.1.open(name(file), file);
        };
        add(0, 0, 10);
        shared.0.insert(HASH, b"block", &[0], |_| ());
        let reader = spawn_with(&shared, |(table, files, written)| {
            let find =
                |item: table::Item<'_>| (item.value[0], files.segment(item.value[0].into(), 10));
            if let (key, Some((file, _))) = table.find(HASH, |_| true, find).unwrap() {
                assert!(u64::from(key) == file && written.load(Ordering::Relaxed) >= key.into());
            }
        });
        add(1, 1, 0);
        shared.0.insert(HASH, b"block", &[1], |_| ());
        shared.2.store(1, Ordering::Relaxed);
        add(1, 1, 10);
        shared.1.close(name(0));
        add(0, 2, 10);
        reader.join().unwrap();
    });
}

#[test]
fn a_parked_message_gets_the_credit_that_comes_back_or_is_withdrawn() {
    for withdraws_first in [false, true] {
        loom::model(move || {
            let (admission, sent) =
                (Arc::new(admission::Admission::new(2)), Arc::new(AtomicU32::new(0)));
            assert!(admission.try_pass(2));
            let (shard_gate, shard_sent) = (admission.clone(), sent.clone());
            let note =
                |sent: &AtomicU32, bit| assert_eq!(sent.fetch_or(bit, Ordering::Relaxed) & bit, 0);
            let shard = thread::spawn(move || shard_gate.refund(1, |bit| note(&shard_sent, bit)));
            let blocker = withdraws_first.then(|| admission.park(2, 1, |bit| note(&sent, bit)));
            admission.park(1, 2, |bit| note(&sent, bit));
            if let Some(ticket) = blocker {
                assert_eq!(admission.withdraw(ticket, |bit| note(&sent, bit)), Some(1));
            }
            shard.join().unwrap();
            assert_eq!(sent.load(Ordering::Relaxed), 2);
            assert!(!admission.try_pass(1), "the credit is used once");
        });
    }
}
