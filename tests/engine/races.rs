//! Threads that race on one id.

use std::collections::HashMap;
use std::sync::Barrier;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use blockyard::StorageLevel::{DiskOnly, MemoryAndDisk};
use blockyard::blocking::Engine;
use blockyard::{Config, SyncMode};

use crate::support::*;

const THREADS: usize = 4;

/// Small enough that spills, promotions and compactions join in the race.
fn cramped_stores(sandbox: &Sandbox) -> [Config; 3] {
    let scratch = sandbox.scratch().memory(192 << 10).segment_size(256 << 10).pack_below(64 << 10);
    [scratch.clone(), scratch.clone().pack_below(0), scratch.persistent(SyncMode::OnFlush)]
}

fn on_each_thread<T: Send>(work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS).map(|index| scope.spawn(move || work(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A put or get of one value, between two ticks of a shared clock.
#[derive(Clone, Copy, Debug)]
pub struct Access {
    pub value: usize,
    pub is_put: bool,
    pub start: usize,
    pub end: usize,
}

/// Gibbons and Korach's test for a register whose writes are all distinct. One value precedes
/// another if any of its accesses ends before one of the other's starts.
pub fn is_linearizable(history: &[Access]) -> bool {
    let puts: HashMap<_, _> =
        history.iter().filter(|it| it.is_put).map(|it| (it.value, it.start)).collect();
    let mut zones = HashMap::new();
    for access in history {
        if puts.get(&access.value).is_none_or(|&put_start| access.end < put_start) {
            return false;
        }
        let (first_end, last_start) = zones.entry(access.value).or_insert((usize::MAX, 0));
        (*first_end, *last_start) = (access.end.min(*first_end), access.start.max(*last_start));
    }
    let zones = Vec::from_iter(zones.into_values());
    let each_precedes_the_other = |a: (usize, usize), b: (usize, usize)| a.0 < b.1 && b.0 < a.1;
    (0..zones.len())
        .all(|at| zones[..at].iter().all(|&other| !each_precedes_the_other(zones[at], other)))
}

#[test]
fn the_checker_tells_a_stale_read_from_a_concurrent_one() {
    let access = |value, is_put, start, end| Access { value, is_put, start, end };
    let history =
        |get_start| [access(1, true, 0, 1), access(2, true, 2, 4), access(1, false, get_start, 6)];
    assert!(is_linearizable(&history(3)));
    assert!(!is_linearizable(&history(5)));
}

fn access_at_random(engine: &Engine, clock: &AtomicUsize, rng: &mut fastrand::Rng) -> Access {
    let level = rng.choice([MemoryAndDisk, MemoryAndDisk, DiskOnly]).unwrap();
    let (choice, start) = (rng.u8(..8), clock.fetch_add(1, SeqCst));
    let mut pending = None;
    let read = match choice {
        0 => engine.put("raced", numbered(start), level).map(|()| None),
        // Its effect is promised from when it returns, not from when it is awaited.
        1 => engine
            .try_put("raced", numbered(start), level)
            .map(|put| pending.replace(put).and(None)),
        _ => engine.get("raced").map(|block| Some(number_of(&block.expect("it is never removed")))),
    };
    let (read, end) = (read.unwrap(), clock.fetch_add(1, SeqCst));
    pending.into_iter().for_each(|put| put.wait().unwrap());
    Access { value: read.unwrap_or(start), is_put: read.is_none(), start, end }
}

#[test]
fn puts_and_gets_of_one_id_are_linearizable() {
    let sandbox = Sandbox::new();
    for config in cramped_stores(&sandbox) {
        let (engine, clock) = (open(config), AtomicUsize::new(2));
        engine.put("raced", numbered(0), DiskOnly).unwrap();
        let evictor = payload(0, 160 * KIB);
        let mut history = on_each_thread(|thread| {
            let mut rng = fastrand::Rng::with_seed(thread as u64);
            let access = |round| {
                if round % 20 == 0 {
                    engine.put(block_id(thread), evictor.clone(), MemoryAndDisk).unwrap();
                }
                access_at_random(&engine, &clock, &mut rng)
            };
            Vec::from_iter((0..1500).map(access))
        });
        history.push(vec![Access { value: 0, is_put: true, start: 0, end: 1 }]);
        assert!(is_linearizable(&history.concat()));
    }
}

#[test]
fn exactly_one_put_if_absent_wins() {
    let sandbox = Sandbox::new();
    for config in cramped_stores(&sandbox) {
        let (engine, start) = (open(config), Barrier::new(THREADS));
        let outcomes = on_each_thread(|thread| {
            let race = |round| {
                let (id, level) = (block_id(round), [MemoryAndDisk, DiskOnly][thread % 2]);
                let value = numbered(round * THREADS + thread);
                start.wait();
                let won = engine.put_if_absent(&id, value, level).unwrap();
                (won, number_of(&engine.get(&id).unwrap().unwrap()))
            };
            Vec::from_iter((0..200).map(race))
        });
        for round in 0..200 {
            let winners: Vec<_> =
                (0..THREADS).filter(|&thread| outcomes[thread][round].0).collect();
            let [winner] = winners[..] else { panic!("round {round} was won by {winners:?}") };
            assert!(outcomes.iter().all(|seen| seen[round].1 == round * THREADS + winner));
        }
    }
}

#[test]
fn put_if_absent_and_remove_make_a_lock() {
    let sandbox = Sandbox::new();
    for config in cramped_stores(&sandbox) {
        let (engine, holders) = (open(config), AtomicUsize::new(0));
        on_each_thread(|thread| {
            for token in (thread..400).step_by(THREADS) {
                let level = [MemoryAndDisk, DiskOnly][token / THREADS % 2];
                while !engine.put_if_absent("lock", numbered(token), level).unwrap() {}
                assert_eq!(holders.fetch_add(1, SeqCst), 0);
                assert_eq!(number_of(&engine.get("lock").unwrap().unwrap()), token);
                holders.fetch_sub(1, SeqCst);
                assert!(engine.remove("lock").unwrap());
            }
        });
    }
}

/// Each thread has its own ids, so it knows what they hold, while all compete for memory and segments.
#[test]
#[ignore = "slow"]
fn threads_that_share_a_cramped_store_each_see_their_own_writes() {
    let sandbox = Sandbox::new();
    for config in cramped_stores(&sandbox) {
        let engine = open(config.shards(3));
        on_each_thread(|thread| {
            let (mut rng, mut held) = (fastrand::Rng::with_seed(thread as u64), [None; 16]);
            for number in (thread..6000).step_by(THREADS) {
                let slot = rng.usize(..held.len());
                let id = format!("rdd_{thread}_{slot}");
                match rng.u8(..8) {
                    0 => assert_eq!(engine.remove(&id).unwrap(), held[slot].take().is_some()),
                    1..4 => {
                        engine.put(&id, numbered(number), MemoryAndDisk).unwrap();
                        held[slot] = Some(number);
                    }
                    _ => assert_eq!(engine.get(&id).unwrap().as_ref().map(number_of), held[slot]),
                }
            }
        });
        engine.stop().unwrap();
    }
}
