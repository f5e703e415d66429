//! The rows of the comparison, who takes part in each, and the trials that measure them.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
/// blockyard's shards, fio's jobs, and the CPUs that every contender is confined to.
pub const CORES: usize = 2;
pub const IN_FLIGHT: usize = 64;
/// The values in the rows of memory hits.
pub const HIT_KEYS: usize = 100_000;
/// Puts go on past the set until their time is up, but to no more than this many sets in all.
pub const MOST_SETS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Row {
    #[value(name = "get-4k")]
    Get4k,
    #[value(name = "get-64k")]
    Get64k,
    #[value(name = "get-1m")]
    Get1m,
    GetOne,
    #[value(name = "put-4k")]
    Put4k,
    #[value(name = "put-64k")]
    Put64k,
    #[value(name = "put-1m")]
    Put1m,
    PutOne,
    Durable,
    #[value(name = "hit-1")]
    Hit1,
    #[value(name = "hit-2")]
    Hit2,
    Miss,
    MemoryPut,
    Mixed,
    Steady,
    Bulk,
    Shards,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
pub enum Contender {
    Blockyard,
    ShardLocal,
    Blocking,
    Buffered,
    NearlyFull,
    OneShard,
    #[value(name = "fio-1")]
    Fio1,

    #[value(name = "fio-64")]
    Fio64,
    #[value(name = "fio-128")]
    Fio128,
    FioVerify,
    FoyerUring,
    FoyerPsync,
    FoyerMemory,
    Fjall,
    Rocksdb,
    Files,
    QuickCache,
    Moka,
}

/// Rows that one process measures together, because they share a filled store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Workload {
    PutThenGet { block_bytes: usize, put: Row, get: Row },
    LonePuts,
    Durable,
    Hits,
    Mixed,
    Steady,
    Bulk,
    Shards,
}

/// One contender's turn at one workload.
#[derive(Debug, Serialize, Deserialize)]
pub struct Trial {
    pub workload: Workload,
    pub contender: Contender,
    pub rows: Vec<Row>,
    pub scale: Scale,
    pub dir: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Scale {
    pub set_bytes: usize,
    pub time_box: Duration,
    pub values: Values,
    pub codec: Codec,
}

/// What the rows of puts and cold gets store. The others store random bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Values {
    Random,
    Json,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Codec {
    None,
    Lz4,
    Zstd,
}

impl Scale {
    pub const fn new(set_bytes: usize, time_box: Duration) -> Self {
        Self { set_bytes, time_box, values: Values::Random, codec: Codec::None }
    }

    /// Every store's cache. The mixed row's set, which is half the size, is still four times this.
    pub fn memory_bytes(self) -> usize {
        self.set_bytes / 8
    }

    /// The data of the rows that overwrite it several times.
    pub fn overwritten_bytes(self) -> usize {
        self.set_bytes / 2
    }
}

impl Row {
    pub fn title(self) -> &'static str {
        match self {
            Self::Get4k => "Cold get, 4 KiB",
            Self::Get64k => "Cold get, 64 KiB",
            Self::Get1m => "Cold get, 1 MiB",
            Self::GetOne => "One cold get at a time",
            Self::Put4k => "Put until flushed, 4 KiB",
            Self::Put64k => "Put until flushed, 64 KiB",
            Self::Put1m => "Put until flushed, 1 MiB",
            Self::PutOne => "One caller's puts, 4 KiB",
            Self::Durable => "Durable put, 4 KiB",
            Self::Miss => "Miss",
            Self::MemoryPut => "Memory put, 1 KiB",
            Self::Bulk => "Gets during bulk calls",
            Self::Hit1 => "Memory hit, one thread",
            Self::Hit2 => "Memory hit, two threads",
            Self::Mixed => "70% get, 30% put",
            Self::Steady => "Steady state",
            Self::Shards => "Two shards against one",
        }
    }

    /// The first is the one that the others are compared with.
    pub fn contenders(self) -> Vec<Contender> {
        use Contender::*;
        let (fio, peers) = (Contender::FIO_DEPTHS, Contender::DISK_PEERS);
        match self {
            Self::Get4k => [&[Blockyard, Blocking], fio, peers].concat(),
            Self::Get64k | Self::Get1m => [&[Blockyard], fio, &[FioVerify], peers].concat(),
            Self::GetOne => [&[Blockyard, Blocking, Fio1], peers].concat(),
            Self::Put4k => [&[Blockyard, ShardLocal], fio, peers].concat(),
            Self::Put64k | Self::Put1m => [&[Blockyard], fio, peers].concat(),
            Self::PutOne => [&[Blockyard, ShardLocal], peers].concat(),
            // foyer cannot sync.
            Self::Durable => vec![Blockyard, Fio1, Fjall, Rocksdb, Files],
            Self::Hit1 | Self::Hit2 | Self::Miss => vec![Blockyard, QuickCache, FoyerMemory, Moka],
            Self::MemoryPut => vec![Blockyard, ShardLocal, QuickCache, FoyerMemory, Moka],
            Self::Mixed => [&[Blockyard, Buffered], peers].concat(),
            Self::Steady => vec![Blockyard, NearlyFull, FoyerUring, FoyerPsync, Fjall, Rocksdb],
            Self::Bulk => vec![Blockyard],
            Self::Shards => vec![ShardLocal, OneShard],
        }
    }

    fn workload(self) -> Workload {
        let pair = |block_bytes, put, get| Workload::PutThenGet { block_bytes, put, get };
        match self {
            Self::Get4k | Self::Put4k | Self::GetOne => pair(4 * KIB, Self::Put4k, Self::Get4k),
            Self::Get64k | Self::Put64k => pair(64 * KIB, Self::Put64k, Self::Get64k),
            Self::Get1m | Self::Put1m => pair(MIB, Self::Put1m, Self::Get1m),
            Self::Durable => Workload::Durable,
            Self::PutOne => Workload::LonePuts,
            Self::Hit1 | Self::Hit2 | Self::Miss | Self::MemoryPut => Workload::Hits,
            Self::Bulk => Workload::Bulk,
            Self::Mixed => Workload::Mixed,
            Self::Steady => Workload::Steady,
            Self::Shards => Workload::Shards,
        }
    }
}

impl Contender {
    pub const FIO_DEPTHS: &[Self] = &[Self::Fio64, Self::Fio128];
    pub const DISK_PEERS: &[Self] =
        &[Self::FoyerUring, Self::FoyerPsync, Self::Fjall, Self::Rocksdb, Self::Files];

    pub fn title(self) -> &'static str {
        match self {
            Self::Blockyard => "blockyard",
            Self::ShardLocal => "blockyard (shard-local)",
            Self::Blocking => "blockyard (blocking I/O)",
            Self::Buffered => "blockyard (page cache)",
            Self::NearlyFull => "blockyard (80% of a quota)",
            Self::OneShard => "one shard",
            Self::Fio1 => "fio (depth 1)",

            Self::Fio64 => "fio (depth 64)",
            Self::Fio128 => "fio (depth 128)",
            Self::FioVerify => "fio (`verify=crc32c`)",
            Self::FoyerUring => "foyer (io_uring)",
            Self::FoyerPsync => "foyer (psync)",
            Self::FoyerMemory => "foyer",
            Self::Fjall => "fjall",
            Self::Rocksdb => "RocksDB",
            Self::Files => "plain files",
            Self::QuickCache => "quick_cache",
            Self::Moka => "moka",
        }
    }

    /// For fio, the operations in flight across all its jobs.
    pub fn fio_depth(self) -> Option<usize> {
        match self {
            Self::Fio1 => Some(1),

            Self::Fio64 | Self::FioVerify => Some(64),
            Self::Fio128 => Some(128),
            _ => None,
        }
    }
}

/// One round's trials. Odd rounds reverse each workload's order, so that drift favours nobody.
pub fn round(
    number: usize,
    rows: &[Row],
    contenders: &[Contender],
) -> Vec<(Workload, Contender, Vec<Row>)> {
    let mut workloads = Vec::new();
    for workload in rows.iter().map(|row| row.workload()) {
        if !workloads.contains(&workload) {
            workloads.push(workload);
        }
    }
    let mut order = contenders.to_vec();
    if number % 2 == 1 {
        order.reverse();
    }
    let mut trials = Vec::new();
    for workload in workloads {
        for &contender in &order {
            let applies =
                |row: &&Row| row.workload() == workload && row.contenders().contains(&contender);
            trials.push((workload, contender, rows.iter().filter(applies).copied().collect()));
        }
    }
    trials.retain(|(.., rows): &(_, _, Vec<_>)| !rows.is_empty());
    trials
}

/// What `wanted` names, or everything if it is empty. A name's first word stands for its family.
pub fn choose<T: ValueEnum>(wanted: &[String]) -> Result<Vec<T>> {
    let is_named = |item: &T, wanted: &String| {
        let (name, wanted) = (name(item), wanted.trim().to_lowercase().replace('_', "-"));
        name == wanted || name.split('-').next() == Some(&wanted)
    };
    let all = T::value_variants();
    for wanted in wanted {
        let known = all.iter().any(|item| is_named(item, wanted));
        ensure!(known, "{wanted:?} is not one of {}", names::<T>());
    }
    let is_chosen = |item: &&T| wanted.is_empty() || wanted.iter().any(|it| is_named(item, it));
    Ok(all.iter().filter(is_chosen).cloned().collect())
}

pub fn name(item: &impl ValueEnum) -> String {
    item.to_possible_value().expect("no variant is hidden").get_name().to_owned()
}

pub fn names<T: ValueEnum>() -> String {
    T::value_variants().iter().map(name).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use super::Contender::*;
    use super::*;

    #[test]
    fn a_first_word_chooses_a_family_and_a_typo_is_refused() {
        let chosen = choose::<Contender>(&["Foyer".into(), "quick_cache".into()]).unwrap();
        assert_eq!(chosen, [FoyerUring, FoyerPsync, FoyerMemory, QuickCache]);
        let refusal = choose::<Row>(&["get-8k".into()]).unwrap_err().to_string();
        assert!(refusal.contains("get-8k") && refusal.contains("get-64k"), "{refusal}");
    }

    #[test]
    fn rows_share_a_trial_and_rounds_alternate() {
        let trials = |number| {
            let all = round(number, &[Row::Get4k, Row::GetOne], &[Blockyard, Fio1, Moka]);
            all.into_iter().map(|(_, contender, rows)| (contender, rows.len())).collect::<Vec<_>>()
        };
        assert_eq!(trials(0), [(Blockyard, 2), (Fio1, 1)]);
        assert_eq!(trials(1), [(Fio1, 1), (Blockyard, 2)]);
    }
}
