use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fmt, io};

use anyhow::{Context, Result, ensure};
use blockyard::{Config, Stats};
use rustix::fs::FsWord;
use rustix::process::{Resource, getrlimit};

use crate::output::{self, count, printable_path};
use crate::size::show;
use crate::store::{StoreArgs, io_path, with_engine};

/// The engine keeps a quarter of the limit open, so below this it reopens files often.
const COMFORTABLE_DESCRIPTORS: u64 = 1024;

/// The default memory budget is the process's limit divided by this.
const LIMIT_PER_DEFAULT_BUDGET: u64 = 4;

const ZFS_SUPER_MAGIC: FsWord = 0x2fc1_2fc1;

/// Show what this host supports, and how to fix what it lacks
///
/// It tries each directory, or the system's temporary one, with a throwaway store, and leaves
/// nothing behind. It fails only if a store could not open with these options. Of a store that
/// another process has open, it also reports the health.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard doctor
  blockyard doctor --dir /mnt/a --dir /mnt/b --io uring")]
pub struct Args {
    #[command(flatten)]
    store: StoreArgs,
}

struct Check<'a> {
    topic: &'static str,
    found: String,
    verdict: Verdict<'a>,
}

enum Verdict<'a> {
    Good,
    /// A store works, but would work better after this fix.
    Lacking(&'a str),
    Broken(&'a str),
}

pub fn run(Args { store }: Args) -> Result<()> {
    let dirs = store.dirs_or_temp();
    let probes: Vec<_> =
        dirs.iter().map(|dir| (dir.clone(), probe(Config::new().scratch(), dir))).collect();
    let usable = probes.iter().find_map(|(dir, it)| Some((dir.clone(), it.as_ref().ok()?.clone())));
    let usable = usable.or_else(|| {
        let temp = std::env::temp_dir();
        probe(Config::new().scratch(), &temp).ok().map(|stats| (temp, stats))
    });

    let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut checks = vec![Check::good("kernel", format!("Linux {kernel}"))];
    if let Some((_, defaults)) = &usable {
        checks.extend([io_uring(defaults), cpus(defaults), memory(defaults)]);
    }
    checks.extend([descriptors(), file_size(), locked_memory()]);
    checks.extend(probes.iter().map(|(dir, probe)| directory(dir, filesystem_of(dir), probe)));
    // Every directory of a store gives the same answer.
    let mut running = Vec::from_iter(dirs.iter().flat_map(|dir| running_store(dir)));
    let mut seen = HashSet::new();
    running.retain(|check| seen.insert(check.found.clone()));
    checks.extend(running);
    if let Some(error) = usable.as_ref().and_then(|(dir, _)| probe(store.config(), dir).err()) {
        let verdict = Verdict::Broken("change or leave out --io, --memory or --shards");
        checks.push(Check { topic: "options", found: format!("{error:#}"), verdict });
    }

    let printed = output::print(Vec::from_iter(checks.iter().map(Check::to_string)).join("\n"));
    let broken = checks.iter().filter(|it| matches!(it.verdict, Verdict::Broken(_))).count();
    ensure!(broken == 0, "{} failed", count(broken as u64, "check"));
    Ok(printed?)
}

/// Asks a real engine, in a folder of its own, so that the answers are the ones a store would get.
fn probe(config: Config, dir: &Path) -> Result<Stats> {
    let existing = nearest_existing(dir)?;
    ensure!(existing.is_dir(), "{existing:?} is not a directory");
    let folder = tempfile::Builder::new().prefix("blockyard-doctor-").tempdir_in(existing);
    let folder = folder.context("cannot write there")?;
    with_engine(config.dir(folder.path()), |engine| Ok(engine.stats()?))
}

/// The directory itself, or the one in which it would be created.
fn nearest_existing(dir: &Path) -> io::Result<PathBuf> {
    let dir = std::path::absolute(dir)?;
    Ok(dir.ancestors().find(|it| it.exists()).unwrap_or(&dir).to_owned())
}

fn filesystem_of(dir: &Path) -> Option<FsWord> {
    Some(rustix::fs::statfs(nearest_existing(dir).ok()?).ok()?.f_type)
}

fn io_uring(defaults: &Stats) -> Check<'_> {
    let Some(reason) = &defaults.io_fallback else { return Check::good("io_uring", "available") };
    // The engine gives the cause, and then its remedy.
    let (cause, remedy) = reason.split_once("; ").unwrap_or((reason, reason));
    let found = format!("{cause}; the blocking back end is used instead");
    Check { topic: "io_uring", found, verdict: Verdict::Lacking(remedy) }
}

fn cpus(defaults: &Stats) -> Check<'static> {
    let allowed = rustix::thread::sched_getaffinity(None).map_or(0, |mask| mask.count() as usize);
    let quota = match std::thread::available_parallelism().map(usize::from) {
        Ok(busy) if busy < allowed => format!("the cgroup's quota covers {busy}"),
        _ => "no quota below that".to_owned(),
    };
    let shards = count(defaults.shards.len() as u64, "shard");
    let pinned = defaults.shards.iter().all(|shard| shard.cpu.is_some());
    let pinning = if pinned { "pinned" } else { "not pinned" };
    Check::good("CPUs", format!("{allowed} allowed, {quota}; by default {shards}, {pinning}"))
}

fn memory(defaults: &Stats) -> Check<'static> {
    let system = rustix::system::sysinfo();
    let installed = system.totalram.saturating_mul(system.mem_unit.into());
    let limit = match defaults.memory_budget {
        budget if budget < installed / LIMIT_PER_DEFAULT_BUDGET => {
            format!("the cgroup allows {}", show(budget * LIMIT_PER_DEFAULT_BUDGET))
        }
        _ => "no cgroup limit below that".to_owned(),
    };
    let (installed, budget) = (show(installed), show(defaults.memory_budget));
    Check::good("memory", format!("{installed} installed, {limit}; default budget {budget}"))
}

fn descriptors() -> Check<'static> {
    let limit = getrlimit(Resource::Nofile).current;
    let verdict = match limit {
        Some(..COMFORTABLE_DESCRIPTORS) => {
            Verdict::Lacking("raise it to 1024 or more, with `ulimit -n` or systemd's LimitNOFILE")
        }
        _ => Verdict::Good,
    };
    let found = limit.map_or("no limit".to_owned(), |limit| format!("up to {limit}"));
    Check { topic: "open files", found, verdict }
}

fn file_size() -> Check<'static> {
    let Some(limit) = getrlimit(Resource::Fsize).current else {
        return Check::good("file size", "no limit");
    };
    let found = format!("up to {}, so a write past that fails", show(limit));
    let verdict = Verdict::Lacking("lift the limit, with `ulimit -f` or systemd's LimitFSIZE");
    Check { topic: "file size", found, verdict }
}

/// A limit that is too low for a ring shows under io_uring, with its remedy.
fn locked_memory() -> Check<'static> {
    let limit = getrlimit(Resource::Memlock).current;
    Check::good("memlock", limit.map_or("no limit".to_owned(), |it| format!("up to {}", show(it))))
}

fn directory(dir: &Path, filesystem: Option<FsWord>, probe: &Result<Stats>) -> Check<'static> {
    let (found, verdict) = match probe {
        // Its O_DIRECT and its fallocate both succeed, so no probe can tell.
        Ok(_) if filesystem == Some(ZFS_SUPER_MAGIC) => (
            "ZFS accepts O_DIRECT, but caches all I/O before OpenZFS 2.3, and writes of partial \
             records since; it cannot reserve space, so removals can fail on a full pool"
                .to_owned(),
            Verdict::Lacking(
                "keep --disk-quota well below a `zfs set refreservation` on the store's own \
                 dataset, and leave memory for the ARC; or use ext4 or XFS",
            ),
        ),
        Ok(stats) if stats.dirs.iter().all(|dir| dir.direct_io) => {
            ("O_DIRECT works".to_owned(), Verdict::Good)
        }
        Ok(_) => (
            "no O_DIRECT, so the page cache is used".to_owned(),
            Verdict::Lacking("choose a directory on a local disk with free space, on ext4 or XFS"),
        ),
        Err(error) => (
            format!("{error:#}"),
            Verdict::Broken(
                "give --dir a directory that you may write to, or raise the limit that this names",
            ),
        ),
    };
    let room = match rustix::fs::statvfs(dir) {
        Ok(space) => format!("; {} free", show(space.f_bavail.saturating_mul(space.f_frsize))),
        Err(_) if probe.is_ok() => "; it does not exist yet".to_owned(),
        Err(_) => String::new(),
    };
    Check { topic: "directory", found: format!("{}: {found}{room}", printable_path(dir)), verdict }
}

/// What the engine that has the store in `dir` open says of itself, if there is one.
fn running_store(dir: &Path) -> Vec<Check<'static>> {
    let warn = |found, fix| Check { topic: "store", found, verdict: Verdict::Lacking(fix) };
    let stats = match Stats::of_running(dir) {
        Ok(Some(stats)) => stats,
        Ok(None) => return Vec::new(),
        Err(error) => {
            return vec![warn(error.to_string(), "run this as root or as the engine's user")];
        }
    };
    let folders = Vec::from_iter(stats.dirs.iter().map(|dir| printable_path(&dir.path))).join(", ");
    let (shards, io) = (count(stats.shards.len() as u64, "shard"), io_path(&stats));
    let mut checks = vec![Check::good("store", format!("{folders}: in use, on {shards} ({io})"))];
    let failures = stats.dirs.iter().filter_map(|dir| dir.failure.clone());
    checks.extend(failures.map(|it| warn(it, "check that device, and restart the process")));
    let findings = stats.findings.iter().map(ToString::to_string);
    checks.extend(findings.map(|it| warn(it, "unless a crash explains it, check that device")));
    if stats.shards.iter().any(|shard| shard.errors > 0) {
        let found = format!("{folders}: some requests have failed");
        checks.push(warn(found, "see `blockyard stats`, and the process's log"));
    }
    checks
}

impl Check<'_> {
    fn good(topic: &'static str, found: impl Into<String>) -> Self {
        Self { topic, found: found.into(), verdict: Verdict::Good }
    }
}

impl fmt::Display for Check<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (label, fix) = match self.verdict {
            Verdict::Good => ("ok", None),
            Verdict::Lacking(fix) => ("warn", Some(fix)),
            Verdict::Broken(fix) => ("FAIL", Some(fix)),
        };
        write!(f, "{label:<6}{:<12}{}", self.topic, self.found)?;
        fix.map_or(Ok(()), |fix| write!(f, "\n{:18}fix: {fix}", ""))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_that_works_on_zfs_is_not_believed() {
        let dir = std::env::temp_dir();
        let probe = probe(Config::new().scratch(), &dir);
        let line = directory(&dir, Some(ZFS_SUPER_MAGIC), &probe).to_string();
        assert!(line.starts_with("warn") && line.contains("cannot reserve space"), "{line}");
        assert!(!line.contains("O_DIRECT works"), "{line}");
        assert_eq!(filesystem_of("/proc/not/yet".as_ref()), Some(rustix::fs::PROC_SUPER_MAGIC));
    }
}
