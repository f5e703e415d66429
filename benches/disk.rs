//! Cold gets, puts until flushed, and durable puts, each beside fio on the same filesystem.
//!
//! Callers are tasks on an ordinary multi-thread tokio runtime. `BENCH_DIR` picks the filesystem.

#[path = "support/fio.rs"]
mod fio;
mod support;

use std::path::Path;
use std::time::Instant;
use std::{env, fs};

use blockyard::{BlockId, Bytes, Config, Engine, StorageLevel, SyncMode};
use bytes::Buf;
use tokio::runtime::Runtime;

const SHARDS: usize = 2;
const IN_FLIGHT: usize = 64;
const DATA_BYTES: usize = 1 << 30;
const DURABLE_BYTES: usize = 128 << 20;

fn main() {
    let parent = env::var("BENCH_DIR").unwrap_or(env!("CARGO_TARGET_TMPDIR").to_owned());
    let dir = tempfile::tempdir_in(parent).expect("BENCH_DIR is a writable directory");
    let bench = Bench { runtime: Runtime::new().expect("tokio starts"), dir: dir.path() };
    for (label, size) in [("4 KiB", 4 << 10), ("64 KiB", 64 << 10), ("1 MiB", 1 << 20)] {
        bench.cold_gets(&format!("cold get, {label}"), size);
        bench.scratch_puts(&format!("put until flushed, {label}"), size);
    }
    bench.durable_puts("durable put, 4 KiB", 4 << 10);
}

struct Bench<'a> {
    runtime: Runtime,
    dir: &'a Path,
}

impl Bench<'_> {
    fn cold_gets(&self, row: &str, size: usize) {
        if !support::is_chosen(row) {
            return;
        }
        let (engine, blocks) = (self.open(Config::new().scratch()), Blocks::new(size, DATA_BYTES));
        self.put_all(&engine, blocks);
        let ours = || {
            self.per_second(&engine, blocks.shuffled(), move |engine, number| async move {
                let block = engine.get(&blocks.ids[number]).await.unwrap().expect("it was put");
                // The engine has checked every byte against its checksum.
                assert_eq!(block.len(), size);
                assert_eq!(block.chunk()[..64], blocks.payload(number)[..64]);
            })
        };
        // fio reads holes without touching the device, so its files are written in full first.
        self.fio(1 << 20, DATA_BYTES, &["--rw=write", "--end_fsync=1"]);
        let peer = || self.fio(size, DATA_BYTES, &["--rw=randread"]);
        support::compare(row, "op/s", ours, ("fio", peer));
        self.delete_fio_files();
    }

    fn scratch_puts(&self, row: &str, size: usize) {
        let ours =
            || self.put_all(&self.open(Config::new().scratch()), Blocks::new(size, DATA_BYTES));
        let peer = || self.fio_afresh(size, DATA_BYTES, &["--rw=write"]);
        support::compare(row, "op/s", ours, ("fio", peer));
    }

    fn durable_puts(&self, row: &str, size: usize) {
        let ours = || {
            let engine = self.open(Config::new().scratch().persistent(SyncMode::Always));
            let rate = self.put_all(&engine, Blocks::new(size, DURABLE_BYTES));
            drop(engine);
            fs::remove_dir_all(self.dir.join("engine")).unwrap();
            rate
        };
        let peer = || self.fio_afresh(size, DURABLE_BYTES, &["--rw=write", "--sync=dsync"]);
        support::compare(row, "op/s", ours, ("fio", peer));
    }

    fn open(&self, config: Config) -> Engine {
        let config = config.dir(self.dir.join("engine")).shards(SHARDS).memory(64 << 20);
        self.runtime.block_on(Engine::open(config)).unwrap()
    }

    fn put_all(&self, engine: &Engine, blocks: &'static Blocks) -> f64 {
        self.per_second(engine, blocks.shuffled(), move |engine, number| async move {
            let (id, payload) = (&blocks.ids[number], blocks.payload(number));
            engine.put(id, Bytes::from_static(payload), StorageLevel::DiskOnly).await.unwrap();
        })
    }

    /// Runs `operation` on each of `numbers`, and then flushes.
    fn per_second<F: Future<Output = ()> + Send>(
        &self,
        engine: &Engine,
        numbers: Vec<usize>,
        operation: impl Fn(Engine, usize) -> F + Copy + Send + 'static,
    ) -> f64 {
        let started = Instant::now();
        self.runtime.block_on(async {
            let mut callers = tokio::task::JoinSet::new();
            for share in numbers.chunks(numbers.len() / IN_FLIGHT) {
                let (engine, share) = (engine.clone(), share.to_vec());
                callers.spawn(async move {
                    for number in share {
                        operation(engine.clone(), number).await;
                    }
                });
            }
            callers.join_all().await;
            engine.flush().await.unwrap();
        });
        numbers.len() as f64 / started.elapsed().as_secs_f64()
    }

    /// Writes newly preallocated files, as the engine does.
    fn fio_afresh(&self, size: usize, bytes: usize, options: &[&str]) -> f64 {
        let rate = self.fio(size, bytes, options);
        self.delete_fio_files();
        rate
    }

    fn fio(&self, size: usize, bytes: usize, options: &[&str]) -> f64 {
        fs::create_dir_all(self.dir.join("fio")).unwrap();
        let job = format!(
            "--bs={size} --size={} --numjobs={SHARDS} --iodepth={} {}",
            bytes / SHARDS,
            IN_FLIGHT / SHARDS,
            options.join(" "),
        );
        let report = fio::run(&self.dir.join("fio"), &job);
        ["read", "write"].iter().map(|side| report[side]["iops"].as_f64().unwrap()).sum()
    }

    fn delete_fio_files(&self) {
        fs::remove_dir_all(self.dir.join("fio")).unwrap();
    }
}

/// Ids, and incompressible payloads that differ from block to block.
struct Blocks {
    ids: Vec<BlockId>,
    noise: Vec<u8>,
    size: usize,
}

impl Blocks {
    const OFFSETS: usize = 4099;

    fn new(size: usize, total_bytes: usize) -> &'static Self {
        let id = |number| BlockId::new(format!("rdd_1_{number}")).unwrap();
        let mut noise = vec![0; size + 64 * Self::OFFSETS];
        fastrand::Rng::with_seed(1).fill(&mut noise);
        Box::leak(Box::new(Self { ids: (0..total_bytes / size).map(id).collect(), noise, size }))
    }

    fn payload(&self, number: usize) -> &[u8] {
        &self.noise[number % Self::OFFSETS * 64..][..self.size]
    }

    fn shuffled(&self) -> Vec<usize> {
        let mut numbers: Vec<_> = (0..self.ids.len()).collect();
        fastrand::shuffle(&mut numbers);
        numbers
    }
}
