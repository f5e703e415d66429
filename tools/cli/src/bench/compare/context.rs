//! What a reader needs in order to judge the figures: the host, and how the two sides differ.

use std::fs;

use super::Comparison;
use super::fio::TUNABLES;
use crate::bench::job::{Callers, Instance, Job, READ, Stage, WRITE};
use crate::bench::load::installed_memory;
use crate::output::{count, printable};
use crate::size::show;
use crate::store::io_path;

impl Comparison<'_> {
    pub(super) fn setting(&self) -> Vec<(&'static str, String)> {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let cpus = std::thread::available_parallelism().map_or(1, usize::from) as u64;
        let cpuinfo = read("/proc/cpuinfo");
        let model =
            cpuinfo.lines().find_map(|line| line.strip_prefix("model name")?.split_once(':'));
        let huge_pages = read("/sys/kernel/mm/transparent_hugepage/enabled");
        let system = rustix::system::uname();
        let host = format!(
            "{} ({}); {} of memory; Linux {}; huge pages: {}",
            count(cpus, "CPU"),
            model.map_or(system.machine().to_string_lossy(), |model| model.1.trim().into()),
            show(installed_memory()),
            system.release().to_string_lossy(),
            huge_pages.split(['[', ']']).nth(1).unwrap_or("unknown"),
        );
        let build = if cfg!(debug_assertions) { ", a debug build, which is slow" } else { "" };
        let mut versions = format!("blockyard {}{build}", env!("CARGO_PKG_VERSION"));
        versions.extend(self.fio_version.map(|fio| format!("; {fio}")));

        let mut setting = vec![("Host", host), ("Versions", versions)];
        if let Some(stats) = &self.stats {
            let (place, shards) =
                (self.place.describe(&self.plan.stages), count(stats.shards.len() as u64, "shard"));
            let on = self.filesystem().map(|it| format!(" ({it})")).unwrap_or_default();
            setting.push((
                "Store",
                format!("{place}{on}; {shards}; memory budget {}", show(stats.memory_budget)),
            ));
            setting.push(("I/O path", io_path(stats)));
        }
        let places = [
            (Callers::Tasks, "tasks on a multi-thread tokio runtime"),
            (Callers::Threads, "threads that block"),
            (Callers::Shards, "tasks on the shards' own threads"),
        ];
        let used =
            places.iter().filter(|place| self.plan.jobs().any(|job| job.callers() == place.0));
        setting.push(("Callers", Vec::from_iter(used.map(|place| place.1)).join("; ")));
        setting
    }

    /// What makes the figures mean something other than they seem to.
    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::from_iter(self.notes.iter().map(|note| format!("Note: {note}.")));
        warnings.extend(self.stats.iter().filter_map(|it| it.io_fallback.clone()));
        if self.stats.iter().flat_map(|stats| &stats.dirs).any(|dir| !dir.direct_io) {
            warnings.push(
                "Without O_DIRECT these figures measure memory, not a disk; give --dir a directory on one."
                    .to_owned(),
            );
        }
        for row in self.rows.values().filter(|row| row.direction == READ && row.job.uses_blocks()) {
            let expected = if row.job.direct { 0 } else { 100 };
            if row.memory_share != expected && (row.job.direct || !row.job.invalidate) {
                let (name, share) = (&row.job.name, row.memory_share);
                warnings
                    .push(format!("While {name:?} ran, {share}% of the gets came from memory."));
            }
        }
        warnings
    }

    /// Those that bear on these jobs. There are none without fio.
    pub(super) fn differences(&self) -> Vec<String> {
        let any = |holds: fn(&Job) -> bool| self.plan.jobs().any(holds);
        let splits_blocks = |Stage { instances, files, .. }: &Stage| {
            instances.iter().any(|Instance { job, extents, .. }| {
                let mut blocks = extents.iter().map(|it| files[it.file].block_size);
                blocks.any(|block| block != job.least_size() || block != job.most_size())
            })
        };
        let tunable = format!(
            "fio ran its jobs as threads, with GLIBC_TUNABLES={TUNABLES}. That gives its buffers \
             huge pages, as the engine's have. Without them its large I/O can be much slower."
        );
        let differences = [
            (
                any(|job| job.directions[WRITE]),
                "Writes, random ones too, become appends, and small ones are merged. Overwriting \
                 leaves garbage to compact. fio writes in place.",
            ),
            (
                any(|job| job.directions[WRITE] && job.sync.is_none()),
                "Without sync, a put returns once it is buffered, so its latency is not the \
                 device's. Its throughput counts the time to drain the buffer.",
            ),
            (
                any(|job| !job.direct),
                "Without direct=1, fio's cache is the page cache, with read-ahead and all free \
                 memory. The engine's is its memory budget. Either may keep writes from the device.",
            ),
            (
                any(|job| job.direct),
                "With direct=1 neither side has a cache, but for what is still being written.",
            ),
            (
                self.plan.stages.iter().any(splits_blocks),
                "Some operations are not the size of a block: a smaller read is a range get, and a \
                 larger operation is a batch.",
            ),
            (
                true,
                "The engine looks up an id and checks a CRC-32C on each disk read. fio does neither.",
            ),
            (
                any(|job| job.verify.is_some()),
                "verify compares bytes here. fio computes checksums, and only in jobs that write.",
            ),
            (
                true,
                "The engine's CPU is that of the whole process. fio's is that of its jobs, without \
                 the kernel's io_uring workers.",
            ),
            (true, &tunable),
        ];
        let holding = differences.iter().filter(|it| it.0 && self.fio_version.is_some());
        holding.map(|it| it.1.to_owned()).collect()
    }

    /// Such as "ext4 on /dev/vda", for the first directory.
    fn filesystem(&self) -> Option<String> {
        let dir = self.place.all_dirs(&self.plan.stages).first()?.canonicalize().ok()?;
        let mounts = fs::read_to_string("/proc/self/mounts").ok()?;
        let mounts = mounts.lines().map(|line| Vec::from_iter(line.split(' ')));
        let holding = mounts.filter(|fields| fields.len() > 2 && dir.starts_with(fields[1]));
        let mount = holding.max_by_key(|fields| fields[1].len())?;
        Some(printable(&format!("{} on {}", mount[2], mount[0])).into_owned())
    }
}
