//! The CPUs, memory, descriptors and file sizes that this process may use.

use std::fs;
use std::path::Path;

use nix::sys::signal::{SigSet, Signal};
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The host's limits, read before any thread is pinned.
pub(crate) struct Host {
    /// The affinity mask. Empty if it cannot be read, which turns pinning off.
    pub cpus: Vec<usize>,
    /// How many of those the cgroup's quota keeps busy.
    pub parallelism: usize,
    /// Past this much memory, the process is killed.
    pub memory: u64,
    /// Past this much, it is throttled or refused more.
    pub usable_memory: u64,
    /// How much more it may map.
    pub address_space: u64,
    pub descriptors: u64,
    pub file_size: u64,
}

impl Host {
    pub fn inspect() -> Self {
        let mask = sched_getaffinity(None).unwrap_or_default();
        let system = rustix::system::sysinfo();
        let installed = system.totalram.saturating_mul(system.mem_unit.into());
        let (mount, membership) = (Path::new("/sys/fs/cgroup"), read("/proc/self/cgroup"));
        let memory = installed.min(cgroup_memory_limit(mount, &membership, "memory.max"));
        let address_space = free_address_space();
        let high = cgroup_memory_limit(mount, &membership, "memory.high");
        Self {
            cpus: (0..CpuSet::MAX_CPU).filter(|&cpu| mask.is_set(cpu)).collect(),
            parallelism: std::thread::available_parallelism().map_or(1, usize::from),
            memory,
            usable_memory: memory.min(high).min(address_space),
            address_space,
            descriptors: limit(Resource::Nofile),
            file_size: limit(Resource::Fsize),
        }
    }

    /// Two CPUs, a gibibyte, and no other limit.
    #[cfg(any(test, fuzzing))]
    pub fn simulated() -> Self {
        Self {
            cpus: Vec::new(),
            parallelism: 2,
            memory: 1 << 30,
            usable_memory: 1 << 30,
            address_space: u64::MAX,
            descriptors: u64::MAX,
            file_size: u64::MAX,
        }
    }
}

/// Makes a write past the limit on file size an error, and not the end of the process, on the calling
/// thread and those that it starts.
pub(crate) fn survive_file_size_limit() {
    let _ = SigSet::from(Signal::SIGXFSZ).thread_block();
}

/// Binds the calling thread to `cpu`, which comes from [`Host::cpus`].
pub(crate) fn pin_thread(cpu: usize) -> std::io::Result<()> {
    let mut mask = CpuSet::new();
    mask.set(cpu);
    Ok(sched_setaffinity(None, &mask)?)
}

fn limit(resource: Resource) -> u64 {
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

/// The number that follows `name` at the start of a line.
fn figure(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
}

/// What `ulimit -v`, `ulimit -d` and strict overcommit leave.
fn free_address_space() -> u64 {
    let bytes = |text: &str, name| figure(text, name).unwrap_or(0) << 10;
    let (status, host) = (read("/proc/self/status"), read("/proc/meminfo"));
    let uncommitted = match read("/proc/sys/vm/overcommit_memory").trim() {
        "2" => bytes(&host, "CommitLimit:").saturating_sub(bytes(&host, "Committed_AS:")),
        _ => u64::MAX,
    };
    let left = |resource, used| limit(resource).saturating_sub(bytes(&status, used));
    uncommitted.min(left(Resource::As, "VmSize:")).min(left(Resource::Data, "VmData:"))
}

/// The tightest limit on this process's cgroup or any above it: in version 2's `file`, or version 1's.
fn cgroup_memory_limit(mount: &Path, membership: &str, file: &str) -> u64 {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let limit_in = |group: &Path| match controllers {
            "" => figure(&read(mount.join(group).join(file)), ""),
            _ if controllers.split(',').any(|name| name == "memory") => {
                let read = |file| read(mount.join("memory").join(group).join(file));
                // It includes the groups above a container, which are not mounted there.
                let inherited = figure(&read("memory.stat"), "hierarchical_memory_limit");
                inherited.or_else(|| figure(&read("memory.limit_in_bytes"), ""))
            }
            _ => None,
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(limit_in).min()
    };
    membership.lines().filter_map(limit_of).min().unwrap_or(u64::MAX)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_enclosing_cgroup_sets_the_limit() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("pod/memory.max", "1000\n"),
            ("pod/app/memory.max", "max\n"),
            ("pod/app/memory.high", "900\n"),
            ("memory/job/memory.limit_in_bytes", "700\n"),
            ("memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("memory/memory.stat", "cache 5\nhierarchical_memory_limit 800\n"),
        ] {
            let path = mount.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, limit).unwrap();
        }
        let limit = |membership| cgroup_memory_limit(mount.path(), membership, "memory.max");
        assert_eq!(limit("0::/pod/app\n"), 1000);
        assert_eq!(cgroup_memory_limit(mount.path(), "0::/pod/app\n", "memory.high"), 900);
        assert_eq!(limit("4:memory:/job\n1:cpu:/pod\n0::/\n"), 700);
        assert_eq!(limit("4:memory:/docker/not-mounted\n"), 800);
        assert_eq!(limit("0::/elsewhere\n"), u64::MAX);
    }
}
