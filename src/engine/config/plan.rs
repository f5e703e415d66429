//! A configuration checked against the host, with every default filled in.

use std::path::PathBuf;
use std::time::Duration;

use super::builder::{Config, IoMode, Pinning, SyncMode};
use super::host::Host;
use crate::disk::{DiskSettings, Durability, MIN_QUOTA_BYTES_PER_LOG_WRITER, Placement};
use crate::io::{Access, ClaimKind, outside};
use crate::limits::{MAX_DIRS, MAX_SHARDS, MIN_MEMORY_BYTES, within};
use crate::shard::ShardSettings;
use crate::{Error, Result};

/// By default there are only as many shards as can each have this much of the process's limits.
const DESCRIPTORS_PER_SHARD: u64 = 32;
const ADDRESS_BYTES_PER_SHARD: u64 = 256 << 20;
/// Each log writer's open segments take room from a cache's blocks, so it gets this much of the quota.
const CACHE_BYTES_PER_LOG_WRITER: u64 = 16 << 20;
/// Callers' threads get this many rings for each CPU, but at most one for this many descriptors.
const RINGS_PER_CPU: usize = 4;
const DESCRIPTORS_PER_RING: u64 = 16;
const MIN_SEGMENT_BYTES: u64 = 64 << 10;
const MAX_POLL: Duration = Duration::from_secs(1);

pub(crate) struct Plan {
    pub dirs: Vec<PathBuf>,
    /// As real paths, which is how the store remembers its directories.
    pub retired: Vec<PathBuf>,
    /// One element per shard: the CPU to pin it to.
    pub cpus: Vec<Option<usize>>,
    pub io: IoMode,
    pub direct_io: bool,
    pub lock_timeout: Duration,
    #[cfg(feature = "metrics")]
    pub metrics: Option<String>,
    pub settings: ShardSettings,
}

impl Plan {
    /// `remembered_quota` is that of the cache which the directories hold, if they do.
    pub fn new(mut config: Config, host: &Host, remembered_quota: Option<u64>) -> Result<Self> {
        let may_lose_dirs = config.cache;
        config.cache |= remembered_quota.is_some();
        config.disk_quota = config.disk_quota.or(remembered_quota);
        if config.dirs.is_empty() && !config.is_for_cache_handle {
            return Err(Error::invalid_config(
                "no directory was given; a store needs at least one",
            ));
        }
        within("the number of directories", config.dirs.len() as u64, 0..=MAX_DIRS as u64)?;
        // Without a directory, ids are shared out as if there were one.
        let dirs = config.dirs.len().max(1);
        let cpus = assign_cpus(&config, dirs, host)?;
        let shards = cpus.len();

        let default_memory = (host.usable_memory / 4).max(MIN_MEMORY_BYTES);
        let memory_budget = config.memory.unwrap_or(default_memory);
        if !(MIN_MEMORY_BYTES..=host.memory).contains(&memory_budget) {
            return Err(Error::invalid_config(format!(
                "the memory budget is {memory_budget} bytes; it must be at least {MIN_MEMORY_BYTES}, \
                 and at most the {} that this process may use",
                host.memory
            )));
        }

        let sub_dirs = config.sub_dirs.unwrap_or(match shards {
            0..=16 => 64,
            17..=32 => 251,
            33..=64 => 509,
            _ => 1021,
        });
        within("sub_dirs", sub_dirs as u64, 1..=4096)?;
        if sub_dirs * dirs < shards {
            return Err(Error::invalid_config(format!(
                "{sub_dirs} sub-directories leave some of the {shards} shards without a slot"
            )));
        }
        within("pack_below", config.pack_below, 0..=16 << 20)?;
        within("segment_size", config.segment_size, MIN_SEGMENT_BYTES..=1 << 30)?;
        within("max_get_size", config.max_get_size, 1..=u64::MAX)?;
        within("busy_poll", config.busy_poll, Duration::ZERO..=MAX_POLL)?;
        let index_memory = config.index_memory.unwrap_or(default_memory);
        within("index_memory", index_memory, MIN_MEMORY_BYTES..=u64::MAX)?;
        if config.write_budget.is_some() && !config.cache {
            return Err(Error::invalid_config("only a cache on disk has a write_budget"));
        }
        // The reserve is one file, and somewhat larger than a segment.
        let largest_segment = (host.file_size / 2).max(MIN_SEGMENT_BYTES);

        let durability = match config.persistence {
            None if config.scratch => Durability::Scratch,
            None => {
                return Err(Error::invalid_config(
                    "the kind of store was not chosen; call scratch() for one that is deleted at \
                     stop, persistent(..) for one that keeps its blocks, or cache(..) for one that \
                     evicts them (in a file: persistent = false, persistent = true, or cache = SIZE)",
                ));
            }
            Some(SyncMode::Always) => Durability::Always,
            Some(SyncMode::OnFlush) => Durability::OnFlush,
            Some(SyncMode::Interval(interval)) if interval.is_zero() => {
                return Err(Error::invalid_config("the sync interval is 0; use SyncMode::Always"));
            }
            Some(SyncMode::Interval(interval)) => Durability::Interval(interval),
        };
        if config.read_only && durability == Durability::Scratch {
            return Err(Error::invalid_config("a scratch store cannot be read-only"));
        }
        let access = match (config.read_only, config.shared) {
            (true, _) => Access::ReadOnly,
            (false, true) => Access::Shared,
            (false, false) => Access::Private,
        };
        let mut disk = DiskSettings {
            durability,
            create_if_missing: config.create_if_missing && !config.read_only,
            placement: Placement { dirs, sub_dirs, shards },
            pack_below: config.pack_below,
            compression: config.compression,
            max_file_size: host.file_size,
            segment_size: config.segment_size,
            max_segment_size: config.segment_size.min(largest_segment),
            write_budget: config.write_budget,
            quota: config.disk_quota,
            index_memory,
            is_cache: config.cache,
            may_lose_dirs,
            lost_dirs_epoch: 0,
            allows_lost_records: config.allow_lost_records,
            is_read_only: config.read_only,
            // A quarter of the limit leaves the rest to the program that embeds us.
            descriptors: (host.descriptors / 4 / shards as u64).clamp(8, 1 << 16) as usize,
        };
        let quota = config.disk_quota.unwrap_or(u64::MAX);
        within("the disk quota", quota, disk.least_quota()..=u64::MAX)?;
        disk.segment_size = disk.segment_size_at(quota);
        // A larger block would make a larger segment, and the reserve grows to match for good.
        disk.pack_below =
            disk.pack_below.min(if config.cache { disk.segment_size } else { largest_segment } / 2);
        // The arenas take twice their largest budget in address space.
        let room_to_grow =
            if config.is_for_cache_handle { host.memory.min(host.address_space / 8) } else { 0 };
        Ok(Self {
            retired: config.retired.iter().map(|dir| outside::real_path(dir)).collect(),
            dirs: config.dirs,
            cpus,
            io: config.io,
            direct_io: config.direct_io,
            lock_timeout: config.lock_timeout.unwrap_or_default(),
            #[cfg(feature = "metrics")]
            metrics: config.metrics,
            settings: ShardSettings {
                memory_budget,
                max_memory_budget: memory_budget.max(room_to_grow),
                is_cache: config.cache || config.is_for_cache_handle,
                max_get_size: config.max_get_size,
                busy_poll: config.busy_poll,
                caller_rings: (RINGS_PER_CPU * host.parallelism)
                    .min((host.descriptors / DESCRIPTORS_PER_RING) as usize),
                access,
                disk,
            },
        })
    }

    pub fn claim_kind(&self) -> ClaimKind {
        match self.settings.disk {
            disk if disk.durability == Durability::Scratch => ClaimKind::Scratch,
            disk if disk.create_if_missing => ClaimKind::OpenOrCreate,
            _ => ClaimKind::OpenExisting,
        }
    }
}

fn assign_cpus(config: &Config, dirs: usize, host: &Host) -> Result<Vec<Option<usize>>> {
    let each =
        if config.cache { CACHE_BYTES_PER_LOG_WRITER } else { MIN_QUOTA_BYTES_PER_LOG_WRITER };
    let log_writers = config.disk_quota.map_or(u64::MAX, |quota| quota / each);
    let affordable = (log_writers / dirs as u64)
        .min(host.descriptors / DESCRIPTORS_PER_SHARD)
        .min(host.address_space / ADDRESS_BYTES_PER_SHARD)
        .clamp(1, MAX_SHARDS as u64);
    let shards = config.shards.unwrap_or(match &config.pinning {
        Pinning::Cpus(cpus) => cpus.len(),
        _ => host.parallelism.min(affordable as usize),
    });
    within("the number of shards", shards as u64, 1..=MAX_SHARDS as u64)?;
    let cpus = match &config.pinning {
        // Engines that pinned a part of a shared mask would all crowd onto its first CPUs.
        Pinning::Auto if shards == host.cpus.len() => &host.cpus,
        Pinning::Auto | Pinning::Off => return Ok(vec![None; shards]),
        Pinning::Cpus(cpus) => cpus,
    };
    if cpus.len() != shards {
        let message = format!("{} CPUs were named for {shards} shards", cpus.len());
        return Err(Error::invalid_config(message));
    }
    for (index, cpu) in cpus.iter().enumerate() {
        if !host.cpus.contains(cpu) {
            let message = format!("CPU {cpu} is not among those allowed, {:?}", host.cpus);
            return Err(Error::invalid_config(message));
        }
        if cpus[..index].contains(cpu) {
            return Err(Error::invalid_config(format!("CPU {cpu} was named twice")));
        }
    }
    Ok(cpus.iter().copied().map(Some).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpus(config: Config, allowed: &[usize], parallelism: usize) -> Result<Vec<Option<usize>>> {
        let host = Host { cpus: allowed.to_vec(), parallelism, ..Host::simulated() };
        Plan::new(config.dir("d").scratch(), &host, None).map(|plan| plan.cpus)
    }

    #[test]
    fn shards_are_pinned_only_when_they_cover_the_mask() {
        assert_eq!(cpus(Config::new(), &[4, 9], 2).unwrap(), [Some(4), Some(9)]);
        assert_eq!(cpus(Config::new(), &[0, 1, 2, 3], 2).unwrap(), [None, None], "a quota");
        assert_eq!(cpus(Config::new().shards(3), &[0, 1], 2).unwrap(), [None; 3]);
        assert_eq!(cpus(Config::new().pinning(Pinning::Off), &[0, 1], 2).unwrap(), [None; 2]);
    }

    #[test]
    fn the_defaults_fit_the_limits_of_the_process() {
        let plan = |host| Plan::new(Config::new().dir("d").scratch(), &host, None).unwrap();
        let large = || Host { parallelism: 64, ..Host::simulated() };
        assert_eq!(plan(Host { descriptors: 1024, ..large() }).cpus.len(), 32);
        assert_eq!(plan(Host { address_space: 1 << 30, ..large() }).cpus.len(), 4);
        assert_eq!(
            plan(Host { usable_memory: 4 << 20, ..large() }).settings.memory_budget,
            1 << 20
        );
    }

    #[test]
    fn named_cpus_must_be_allowed_and_distinct() {
        let named =
            |list: &[usize]| cpus(Config::new().pinning(Pinning::Cpus(list.into())), &[4, 9], 2);
        assert_eq!(named(&[9]).unwrap(), [Some(9)]);
        assert!(named(&[0]).unwrap_err().to_string().contains("CPU 0 is not among"));
        assert!(named(&[4, 4]).unwrap_err().to_string().contains("twice"));
    }
}
