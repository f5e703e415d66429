//! A store that is rewritten over and over, close to its quota.

use std::time::{Duration, Instant};
use std::{env, fs, thread};

use blockyard::StorageLevel::DiskOnly;
use blockyard::SyncMode;

use crate::support::*;

const QUOTA: usize = 512 * MIB;
const SIZES: [usize; 4] = [700, 4 * KIB, 20_000, 64 * KIB];
const BLOCKS: usize = QUOTA * 8 / 10 / (700 + 4 * KIB + 20_000 + 64 * KIB) * SIZES.len();
const WRITERS: u64 = 4;

fn contents(number: usize) -> blockyard::Bytes {
    payload(number, SIZES[number % SIZES.len()])
}

/// Resident bytes and open descriptors.
fn resources() -> (usize, usize) {
    (memory_figure("VmRSS"), fs::read_dir("/proc/self/fd").unwrap().count())
}

#[test]
#[ignore = "runs for BLOCKYARD_CHURN_SECONDS, 600 by default, and must run alone"]
fn churn_at_four_fifths_of_the_quota_stays_level() {
    let seconds = env::var("BLOCKYARD_CHURN_SECONDS").map_or(600, |text| text.parse().unwrap());
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let config = small().dir(dir.path()).segment_size(64 << 20).disk_quota(QUOTA as u64);
    let engine = open(config.persistent(SyncMode::Interval(Duration::from_secs(1))));
    (0..BLOCKS)
        .for_each(|number| engine.put(block_id(number), contents(number), DiskOnly).unwrap());

    let mut samples = Vec::new();
    for round in 0..10 {
        let end = Instant::now() + Duration::from_secs(seconds) / 10;
        let churn = |writer| {
            let mut random = fastrand::Rng::with_seed(round * WRITERS + writer);
            while Instant::now() < end {
                let number = random.usize(..BLOCKS);
                if random.bool() {
                    engine.remove(block_id(number)).unwrap();
                }
                engine.put(block_id(number), contents(number), DiskOnly).unwrap();
            }
        };
        thread::scope(|scope| (0..WRITERS).for_each(|it| drop(scope.spawn(move || churn(it)))));
        let (used, puts) = (engine.stats().unwrap().disk_used, total(&engine, |shard| shard.puts));
        let (resident, descriptors) = resources();
        println!(
            "{puts} puts, {used} bytes on disk, {resident} resident, {descriptors} descriptors"
        );
        assert!(used <= QUOTA as u64);
        samples.push((resident, descriptors));
    }
    let (settled, last) = (samples[2], samples[9]);
    assert!(last.0 <= settled.0 + 16 * MIB && last.1 <= settled.1 + 32, "{samples:?}");
    (0..BLOCKS).for_each(|number| assert_holds(&engine, &block_id(number), &contents(number)));
}
