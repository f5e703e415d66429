//! A [`Config`] from a file, in any self-describing format that serde reads.

use std::fmt;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use serde::de::value::SeqAccessDeserializer;
use serde::de::{self, Deserializer, SeqAccess, Unexpected, Visitor};

use super::builder::{Config, IoMode, Pinning, SyncMode};
use crate::{Compression, parse_size};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a table of settings")]
struct Settings {
    #[serde(default)]
    dirs: Vec<Typed<Dir>>,
    persistent: Option<Typed<Option<SyncMode>>>,
    cache: Option<Typed<Size>>,
    write_budget: Option<Typed<Size>>,
    create_if_missing: Option<bool>,
    shared: Option<bool>,
    read_only: Option<bool>,
    lock_timeout: Option<Typed<Duration>>,
    shards: Option<usize>,
    pinning: Option<Typed<Pinning>>,
    busy_poll: Option<Typed<Duration>>,
    index_memory: Option<Typed<Size>>,
    memory: Option<Typed<Size>>,
    disk_quota: Option<Typed<Size>>,
    #[serde(default)]
    retire_dirs: Vec<Typed<Dir>>,
    io: Option<Typed<IoMode>>,
    direct_io: Option<bool>,
    compression: Option<Typed<Compression>>,
    sub_dirs: Option<usize>,
    pack_below: Option<Typed<Size>>,
    segment_size: Option<Typed<Size>>,
    max_get_size: Option<Typed<Size>>,
    metrics: Option<String>,
}

/// The keys are the names of the builder's methods, with `dirs` and `retire_dirs` as lists. Each may be
/// left out, and any other is an error. Sizes are bytes or what [`parse_size`] reads, and times have a
/// unit.
///
/// ```
/// let config: blockyard::Config = toml::from_str(r#"
///     dirs = ["/mnt/nvme0/blocks", "/mnt/nvme1/blocks"]
///     persistent = "500ms"    # or "always", "on_flush", true, false
///     memory = "4GiB"
///     pinning = [2, 3]        # or "auto", "off"
/// "#)?;
/// assert!(toml::from_str::<blockyard::Config>("memroy = '4GiB'").is_err());
/// # Ok::<(), toml::de::Error>(())
/// ```
impl<'de> Deserialize<'de> for Config {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Settings::deserialize(deserializer)?.into_config().map_err(de::Error::custom)
    }
}

impl Settings {
    fn into_config(self) -> Result<Config, &'static str> {
        if self.cache.is_some() && self.disk_quota.is_some() {
            return Err("`cache` is itself the disk quota; leave out `disk_quota`");
        }
        if self.cache.is_some() && matches!(self.persistent, Some(Typed(None))) {
            return Err("a cache is persistent; leave out `persistent = false`");
        }
        let path = |Typed(Dir(path))| path;
        let bytes = |size: Option<Typed<Size>>| size.map(|Typed(Size(bytes))| bytes);
        let config = Config::new()
            .dirs(self.dirs.into_iter().map(path))
            .with(self.persistent, |config, Typed(sync)| match sync {
                Some(sync) => config.persistent(sync),
                None => config.scratch(),
            })
            .with(bytes(self.cache), Config::cache)
            .with(bytes(self.write_budget), Config::write_budget)
            .with(self.create_if_missing, Config::create_if_missing)
            .with(self.shared, Config::shared)
            .with(self.read_only, Config::read_only)
            .with(self.lock_timeout.map(|it| it.0), Config::lock_timeout)
            .with(self.shards, Config::shards)
            .with(self.pinning.map(|it| it.0), Config::pinning)
            .with(self.busy_poll.map(|it| it.0), Config::busy_poll)
            .with(bytes(self.index_memory), Config::index_memory)
            .with(bytes(self.memory), Config::memory)
            .with(bytes(self.disk_quota), Config::disk_quota)
            .with(self.retire_dirs.into_iter().map(path), Config::retire_dir)
            .with(self.io.map(|it| it.0), Config::io)
            .with(self.direct_io, Config::direct_io)
            .with(self.compression.map(|it| it.0), Config::compression)
            .with(self.sub_dirs, Config::sub_dirs)
            .with(bytes(self.pack_below), Config::pack_below)
            .with(bytes(self.segment_size), Config::segment_size)
            .with(bytes(self.max_get_size), Config::max_get_size);
        match self.metrics {
            None => Ok(config),
            #[cfg(feature = "metrics")]
            Some(name) => Ok(config.metrics(name)),
            #[cfg(not(feature = "metrics"))]
            Some(_) => Err("`metrics` needs blockyard's cargo feature of that name"),
        }
    }
}

impl Config {
    fn with<T>(self, values: impl IntoIterator<Item = T>, set: fn(Self, T) -> Self) -> Self {
        values.into_iter().fold(self, set)
    }
}

/// A value that people type as text, and perhaps in one other form.
trait Spelling: Sized {
    const EXPECTED: &str;

    fn from_text(text: &str) -> Option<Self>;

    fn from_number(_: u64) -> Option<Self> {
        None
    }

    fn from_flag(_: bool) -> Option<Self> {
        None
    }

    fn from_list(_: Vec<usize>) -> Option<Self> {
        None
    }
}

struct Size(u64);

impl Spelling for Size {
    const EXPECTED: &str = r#"a size, such as 4096, "64MiB" or "1.5GB""#;

    fn from_text(text: &str) -> Option<Self> {
        parse_size(text).ok().map(Self)
    }

    fn from_number(bytes: u64) -> Option<Self> {
        Some(Self(bytes))
    }
}

struct Dir(PathBuf);

impl Spelling for Dir {
    const EXPECTED: &str = "a directory's path in full, as `~` and `$NAME` are not expanded";

    fn from_text(text: &str) -> Option<Self> {
        (!text.is_empty() && !text.starts_with(['~', '$'])).then(|| Self(text.into()))
    }
}

impl Spelling for Duration {
    const EXPECTED: &str = r#"a time with a unit, such as "500ms" or "30s""#;

    fn from_text(text: &str) -> Option<Self> {
        /// More could spell a sum that makes the parser panic.
        const MAX_DIGITS: usize = 18;
        let digits = text.bytes().filter(u8::is_ascii_digit).count();
        // "1M" is a month to the parser, and a minute to anyone who types it here.
        (digits <= MAX_DIGITS).then(|| humantime::parse_duration(&word(text)).ok())?
    }
}

impl Spelling for Option<SyncMode> {
    const EXPECTED: &str = r#"true, false, "always", "on_flush" or a time such as "1s""#;

    fn from_text(text: &str) -> Option<Self> {
        match &*word(text) {
            // Formats such as the environment have only text.
            flag @ ("true" | "false") => Self::from_flag(flag == "true"),
            "always" => Some(Some(SyncMode::Always)),
            "on_flush" | "on-flush" | "onflush" => Some(Some(SyncMode::OnFlush)),
            _ => Duration::from_text(text).map(|interval| Some(SyncMode::Interval(interval))),
        }
    }

    fn from_flag(is_persistent: bool) -> Option<Self> {
        Some(is_persistent.then(SyncMode::default))
    }
}

impl Spelling for Pinning {
    const EXPECTED: &str = r#""auto", "off" or a list of CPUs such as [2, 3]"#;

    fn from_text(text: &str) -> Option<Self> {
        match &*word(text) {
            "auto" => Some(Self::Auto),
            "off" => Some(Self::Off),
            _ => None,
        }
    }

    fn from_list(cpus: Vec<usize>) -> Option<Self> {
        Some(Self::Cpus(cpus))
    }
}

impl Spelling for IoMode {
    const EXPECTED: &str = r#""auto", "uring" or "blocking""#;

    fn from_text(text: &str) -> Option<Self> {
        match &*word(text) {
            "auto" => Some(Self::Auto),
            "uring" | "io_uring" => Some(Self::Uring),
            "blocking" => Some(Self::Blocking),
            _ => None,
        }
    }
}

impl Spelling for Compression {
    const EXPECTED: &str = r#""none", "lz4" or "zstd""#;

    fn from_text(text: &str) -> Option<Self> {
        match &*word(text) {
            "none" => Some(Self::None),
            "lz4" => Some(Self::Lz4),
            "zstd" | "zstandard" => Some(Self::Zstd),
            _ => None,
        }
    }
}

fn word(text: &str) -> String {
    text.trim().to_ascii_lowercase()
}

/// Reads a [`Spelling`], with an error that says what is expected.
struct Typed<T>(T);

impl<'de, T: Spelling> Deserialize<'de> for Typed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Forms(PhantomData)).map(Self)
    }
}

struct Forms<T>(PhantomData<T>);

impl<'de, T: Spelling> Visitor<'de> for Forms<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(T::EXPECTED)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<T, E> {
        T::from_text(text).ok_or_else(|| E::invalid_value(Unexpected::Str(text), &self))
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<T, E> {
        T::from_number(number).ok_or_else(|| E::invalid_type(Unexpected::Unsigned(number), &self))
    }

    fn visit_i64<E: de::Error>(self, number: i64) -> Result<T, E> {
        match number.try_into() {
            Ok(number) => self.visit_u64(number),
            Err(_) => Err(E::invalid_value(Unexpected::Signed(number), &self)),
        }
    }

    fn visit_bool<E: de::Error>(self, flag: bool) -> Result<T, E> {
        T::from_flag(flag).ok_or_else(|| E::invalid_type(Unexpected::Bool(flag), &self))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<T, A::Error> {
        let list = Vec::deserialize(SeqAccessDeserializer::new(list)).ok();
        list.and_then(T::from_list).ok_or_else(|| de::Error::invalid_value(Unexpected::Seq, &self))
    }
}
