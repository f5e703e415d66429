//! What the comparison asks of the operating system.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise, syncfs};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, clock_gettime};
use walkdir::os::unix::MetadataExt;

use crate::plan::CORES;

/// Leaves this thread, and all that it starts, as many CPUs as blockyard has shards.
pub fn confine() -> Result<()> {
    let (allowed, mut kept) = (sched_getaffinity(None)?, CpuSet::new());
    (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).take(CORES).for_each(|it| kept.set(it));
    ensure!(kept.count() as usize == CORES, "the comparison needs {CORES} CPUs");
    Ok(sched_setaffinity(None, &kept)?)
}

/// The user and system time of all this process's threads, io_uring's workers included.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().expect("CPU time is not negative")
}

/// The time so far in which a hypervisor kept the CPUs from running, and all time, in ticks.
pub fn stolen_and_all_ticks() -> Result<(u64, u64)> {
    let text = fs::read_to_string("/proc/stat")?;
    // The eighth is stolen time. Those after it count guests' time again.
    let ticks = text.split_whitespace().skip(1).take(8).map(str::parse);
    let ticks: Vec<u64> = ticks.collect::<Result<_, _>>()?;
    Ok((*ticks.get(7).context("/proc/stat has no stolen time")?, ticks.iter().sum()))
}

/// What this process has read from devices. Reads from the page cache do not count.
pub fn device_bytes_read() -> Result<u64> {
    Ok(field("/proc/self/io", "read_bytes")?.parse()?)
}

/// What this process has written to devices, or left in the page cache to be written.
pub fn device_bytes_written() -> Result<u64> {
    Ok(field("/proc/self/io", "write_bytes")?.parse()?)
}

/// The disk space of the files under `dir`.
pub fn allocated_bytes(dir: &Path) -> u64 {
    let entries = walkdir::WalkDir::new(dir).into_iter().flatten();
    entries.flat_map(|entry| entry.metadata()).map(|it| it.blocks() * 512).sum()
}

pub fn peak_resident_mib() -> Result<f64> {
    Ok(kib_field("/proc/self/status", "VmHWM")? / 1024.0)
}

pub fn sync_filesystem(dir: &Path) -> Result<()> {
    Ok(syncfs(File::open(dir)?)?)
}

/// Drops the clean pages of the files under `dir`. Unlike `drop_caches`, this needs no privilege.
pub fn drop_page_cache(dir: &Path) -> Result<()> {
    // A store's background work may delete a file during the walk.
    let paths = walkdir::WalkDir::new(dir).into_iter().flatten();
    for file in paths.flat_map(|entry| File::open(entry.path())) {
        fadvise(file, 0, None, Advice::DontNeed)?;
    }
    Ok(())
}

/// Deletes the directories in `dir` side by side, since each unlink may wait for a discard.
/// Whoever then deletes `dir` itself meets any error.
pub fn delete_sub_dirs(dir: &Path) {
    thread::scope(|scope| {
        let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
        paths.filter(|it| it.is_dir()).for_each(|it| drop(scope.spawn(|| fs::remove_dir_all(it))));
    });
}

/// The machine, and the version of everything compared on it.
pub fn describe(dir: &Path) -> String {
    let unknown = || "unknown".to_owned();
    let output = |command: &mut Command| {
        let output = command.output().ok().filter(|output| output.status.success());
        output.map_or_else(unknown, |it| String::from_utf8_lossy(&it.stdout).trim().to_owned())
    };
    let locked = |name: &str| {
        // The newest is ours: fjall brings an older quick_cache of its own.
        let heading = format!("name = \"{name}\"\n");
        let entry = include_str!("../Cargo.lock").rsplit_once(&heading).map(|(_, entry)| entry);
        format!("{name} {}", entry.and_then(|entry| entry.split('"').nth(1)).unwrap_or("unknown"))
    };
    let huge_pages = fs::read_to_string("/sys/kernel/mm/transparent_hugepage/enabled");
    let huge_pages = huge_pages.ok().and_then(|it| it.split(['[', ']']).nth(1).map(str::to_owned));
    format!(
        "Measured on {} with {CORES} CPUs ({}), {:.0} GiB of memory, Linux {}, transparent huge \
         pages `{}`, and {}. Versions: {}, {}, RocksDB {}.",
        output(Command::new("date").arg("-uI")),
        field("/proc/cpuinfo", "model name").unwrap_or_else(|_| unknown()),
        kib_field("/proc/meminfo", "MemTotal").unwrap_or(f64::NAN) / f64::from(1 << 20),
        rustix::system::uname().release().to_string_lossy(),
        huge_pages.unwrap_or_else(unknown),
        output(Command::new("findmnt").args(["-nrfo", "FSTYPE", "-T"]).arg(dir)),
        ["blockyard", "foyer", "fjall", "quick_cache", "moka"].map(locked).join(", "),
        output(Command::new("fio").arg("--version")).replace('-', " "),
        output(Command::new("pkg-config").args(["--modversion", "rocksdb"])),
    )
}

fn kib_field(path: &str, name: &str) -> Result<f64> {
    Ok(field(path, name)?.trim_end_matches(" kB").parse()?)
}

fn field(path: &str, name: &str) -> Result<String> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    let found = fields.find(|(key, _)| key.trim() == name);
    Ok(found.with_context(|| format!("{path} has no {name}"))?.1.trim().to_owned())
}
