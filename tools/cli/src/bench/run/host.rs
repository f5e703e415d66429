//! What the kernel counts of the disks and CPUs while jobs run.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{major, minor};

#[derive(Clone, Default)]
pub struct HostUse {
    /// The fields of each disk's `stat` in sysfs, and then the milliseconds that they cover.
    disks: Counters<12>,
    /// Idle and total ticks, by the names in `/proc/stat`.
    cpus: Counters<2>,
}

type Counters<const N: usize> = BTreeMap<String, [u64; N]>;

/// Each pair is for reads and for writes. Ticks are milliseconds.
pub struct Disk<'a> {
    pub name: &'a str,
    pub operations: [u64; 2],
    pub merges: [u64; 2],
    pub sectors: [u64; 2],
    pub ticks: [u64; 2],
    pub in_queue: u64,
    /// The percentage of the time that it had something to do.
    pub utilisation: f64,
}

impl HostUse {
    /// The counts so far, `elapsed` into a stage. As in fio, a filesystem with no block device of
    /// its own, such as tmpfs, overlayfs or btrfs, has no disk.
    pub fn read(directories: &[PathBuf], elapsed: Duration) -> Self {
        let disks = directories.iter().filter_map(|it| disk_of(it, elapsed)).collect();
        let cpu = |line: &str| {
            let (name, ticks) = line.strip_prefix("cpu")?.split_once(' ')?;
            let ticks: [u64; 8] = numbers(ticks);
            Some((name.to_owned(), [ticks[3] + ticks[4], ticks.iter().sum()]))
        };
        let stat = fs::read_to_string("/proc/stat").unwrap_or_default();
        Self { disks, cpus: stat.lines().filter_map(cpu).collect() }
    }

    pub fn since(mut self, before: &Self) -> Self {
        combine(&mut self.disks, &before.disks, u64::saturating_sub);
        combine(&mut self.cpus, &before.cpus, u64::saturating_sub);
        self
    }

    pub fn plus(mut self, other: &Self) -> Self {
        combine(&mut self.disks, &other.disks, u64::saturating_add);
        combine(&mut self.cpus, &other.cpus, u64::saturating_add);
        self
    }

    pub fn disks(&self) -> impl Iterator<Item = Disk<'_>> {
        self.disks.iter().map(|(name, counts)| {
            let [operations, merges, sectors, ticks] =
                [0, 1, 2, 3].map(|it| [counts[it], counts[it + 4]]);
            let utilisation = percent(counts[9], counts[11]);
            Disk { name, operations, merges, sectors, ticks, in_queue: counts[10], utilisation }
        })
    }

    /// The percentage of the time that each CPU was idle, after that of all, which has no number.
    pub fn idleness(&self) -> BTreeMap<Option<u32>, f64> {
        let of =
            |(name, &[idle, all]): (&String, &[u64; 2])| (name.parse().ok(), percent(idle, all));
        self.cpus.iter().map(of).collect()
    }
}

fn disk_of(directory: &Path, elapsed: Duration) -> Option<(String, [u64; 12])> {
    let device = directory.metadata().ok()?.dev();
    let link = format!("/sys/dev/block/{}:{}", major(device), minor(device));
    let mut disk = fs::canonicalize(link).ok()?;
    if disk.join("partition").exists() {
        disk.pop();
    }
    let mut counts = numbers(&fs::read_to_string(disk.join("stat")).ok()?);
    counts[11] = elapsed.as_millis() as u64;
    Some((disk.file_name()?.to_str()?.to_owned(), counts))
}

fn numbers<const N: usize>(line: &str) -> [u64; N] {
    let mut numbers = line.split_whitespace().map(|it| it.parse().unwrap_or(0));
    std::array::from_fn(|_| numbers.next().unwrap_or(0))
}

fn combine<const N: usize>(own: &mut Counters<N>, other: &Counters<N>, by: fn(u64, u64) -> u64) {
    for (name, counts) in other {
        let own = own.entry(name.clone()).or_insert([0; N]);
        *own = std::array::from_fn(|index| by(own[index], counts[index]));
    }
}

fn percent(part: u64, whole: u64) -> f64 {
    (100.0 * part as f64 / whole.max(1) as f64).min(100.0)
}
