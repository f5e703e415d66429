//! A memory hit beside quick_cache, on the same string keys in the same order. With
//! `--features metrics`, the engine publishes meanwhile.

mod support;

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use blockyard::{Bytes, Config, PutOptions, StorageLevel, blocking::Engine};
use futures_lite::future::block_on;

const KEYS: usize = 100_000;
const VALUE_BYTES: usize = 1024;
const GETS: usize = 2_000_000;

fn main() -> blockyard::Result<()> {
    let config =
        Config::new().scratch().dir(env!("CARGO_TARGET_TMPDIR")).shards(2).memory(512 << 20);
    #[cfg(feature = "metrics")]
    let config = config.metrics("bench");
    let engine = Engine::open(config)?;
    let cache = quick_cache::sync::Cache::<String, Bytes>::new(2 * KEYS);
    let keys: Vec<_> = (0..KEYS).map(|key| format!("rdd_{}_{key}", key % 7)).collect();
    keys.iter().for_each(|key| cache.insert(key.clone(), vec![1; VALUE_BYTES].into()));
    let lasting = PutOptions::new(StorageLevel::MemoryOnly);
    let expiring = lasting.clone().ttl(Duration::from_secs(3600));
    for (name, options) in [("memory hit", lasting), ("hit with a ttl", expiring)] {
        for key in &keys {
            engine.put(key, vec![1; VALUE_BYTES], options.clone())?;
        }
        let engine = engine.as_async();
        for threads in [1, 2] {
            let ours = || {
                nanos_per_get(threads, &keys, async |key| {
                    engine.get(key).await.expect("a hit cannot fail").map(|block| block.len())
                })
            };
            let peer =
                || nanos_per_get(threads, &keys, async |key| cache.get(key).map(|it| it.len()));
            support::compare(
                &format!("{name}, {threads} thread(s)"),
                "ns",
                ours,
                ("quick_cache", peer),
            );
        }
    }
    Ok(())
}

fn nanos_per_get(
    threads: u64,
    keys: &[String],
    get: impl AsyncFn(&str) -> Option<usize> + Sync,
) -> f64 {
    let read = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        block_on(async {
            for _ in 0..GETS {
                assert_eq!(black_box(get(&keys[random.usize(..KEYS)]).await), Some(VALUE_BYTES));
            }
        });
    };
    let started = Instant::now();
    thread::scope(|scope| (0..threads).for_each(|seed| drop(scope.spawn(move || read(seed)))));
    started.elapsed().as_nanos() as f64 / GETS as f64
}
