//! Every interleaving of the inbox, its gate and the hit index, compiled from the library's own source.

// Each model uses only a part of these modules.
#![allow(dead_code)]

#[path = "../src/shard/mailbox/admission.rs"]
mod admission;
#[path = "../src/memory/hit_index.rs"]
mod hit_index;
#[path = "../src/shard/mailbox/inbox.rs"]
mod inbox;
#[path = "../src/memory/prefetch.rs"]
mod prefetch;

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

use hit_index::{HitIndex, Named};
use inbox::Inbox;
use loom::thread;
use sync::{Arc, AtomicU32, Ordering};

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

const HASH: u64 = 7;

struct Version(u32);

impl Named for Version {
    fn name(&self) -> &str {
        "block"
    }

    fn hash(&self) -> u64 {
        HASH
    }

    fn contents_address(&self) -> usize {
        0
    }
}

/// An index that holds one entry, and the owner's reference to it.
fn index_of_one() -> (Arc<HitIndex<Version>>, Arc<Version>) {
    let (index, entry) = (Arc::new(HitIndex::new(1)), Arc::new(Version(1)));
    index.insert(entry.clone());
    (index, entry)
}

#[test]
fn a_hit_and_an_eviction_never_both_succeed() {
    model(|| {
        let (index, entry) = index_of_one();
        let readers_index = index.clone();
        let reader = thread::spawn(move || readers_index.pin_if(HASH, "block", |_| true));
        let evicted = index.remove(&entry, true);
        let pinned = reader.join().unwrap();
        assert_ne!(evicted, pinned.is_some());
        assert_eq!(index.inspect(HASH, "block", |_| ()).is_none(), evicted);
    });
}

#[test]
fn a_hit_during_a_replacement_finds_a_version_and_never_goes_back() {
    model(|| {
        let (index, _entry) = index_of_one();
        let reader = spawn_with(&index, |index| {
            let [first, second] =
                [(); 2].map(|()| index.pin_if(HASH, "block", |_| true).unwrap().0);
            assert!(first <= second);
        });
        assert_eq!(index.insert(Arc::new(Version(2))).unwrap().0, 1);
        reader.join().unwrap();
    });
}

#[test]
fn a_settled_stripe_shows_the_put_that_was_accepted() {
    model(|| {
        let (index, _entry) = index_of_one();
        index.unsettle(HASH);
        let owner = spawn_with(&index, |index| {
            index.insert(Arc::new(Version(2)));
            index.settle(HASH);
        });
        if index.is_settled(HASH) {
            assert_eq!(index.pin_if(HASH, "block", |_| true).unwrap().0, 2);
        }
        owner.join().unwrap();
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
