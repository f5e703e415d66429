//! What each option sets in a job.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::names::{self, HINTS, PRIORITIES, is_among};
use super::syntax::Surroundings;
use super::values::{MAX_NUMBER, Value};
use super::{
    Amount, Callers, Distribution, ExitWhat, FileOrder, IoEngine, Job, Level, Sizes, buffers,
};

/// The most that one get returns.
const MAX_SIZE: u64 = 256 << 20;
const MAX_IODEPTH: u64 = 1 << 16;
const MAX_CPU: u64 = 1023;
const MAX_PERCENTILES: usize = 20;
pub(super) const MAX_INSTANCES: u64 = 4096;
pub const MAX_FILES: u64 = 1 << 18;

const SECONDS: Duration = Duration::from_secs(1);
const MICROSECONDS: Duration = Duration::from_micros(1);

/// Applied options whose values hold nothing but numbers and fio's own words.
const VERBATIM: &str = "rw rw_sequencer percentage_random random_distribution random_generator \
    file_service_type openfiles create_only pre_read ramp_size steadystate steadystate_duration \
    steadystate_ramp_time steadystate_check_interval thinktime_blocks thinktime_iotime \
    rate_ignore_thinktime verify_backlog verify_backlog_batch zero_buffers \
    buffer_compress_percentage buffer_compress_chunk dedupe_percentage kb_base";

/// Returns the reason if the option has no effect.
pub(super) fn apply(
    job: &mut Job,
    name: &str,
    value: Value,
    surroundings: &dyn Surroundings,
) -> Result<Option<&'static str>> {
    // Any other hint, such as mem=mmap:FILE, could make fio leave its folder.
    let is_word = value.text.bytes().all(|it| it.is_ascii_alphanumeric());
    if is_among(name, VERBATIM) || (is_among(name, HINTS) && is_word) {
        job.verbatim.retain(|earlier| earlier.0 != name);
        let text = value.text.replace(char::is_whitespace, "").to_ascii_lowercase();
        job.verbatim.push((name.to_owned(), text));
    }
    if is_among(name, PRIORITIES) {
        job.priorities.insert(name.to_owned(), value.text.to_owned());
        job.priorities.retain(|_, value| value != "0");
    }
    let text = || -> Result<String> {
        ensure!(!value.text.is_empty(), "it needs a value");
        Ok(value.text.to_owned())
    };
    let count = |value: Value| value.within(1..=MAX_NUMBER);
    let size = |value: Value| value.within(1..=MAX_SIZE);
    let seconds = |value: Value| value.time(SECONDS);
    let percent = |value: Value| value.within(0..=100);
    let millis = || count(value).map(Duration::from_millis);
    let unless_zero = |time: Duration| Some(time).filter(|time| !time.is_zero());
    let log = || Some(value.text.to_owned());
    match name {
        "name" => job.name = text()?,
        "description" => job.description = Some(value.text.to_owned()),
        "rw" => {
            let (rw, modifier) = value.kind("read write randread randwrite rw readwrite randrw")?;
            let kind = rw.trim_start_matches("rand");
            (job.is_random, job.directions) = (kind != rw, [kind != "write", kind != "read"]);
            (job.run_length, job.stride) = match modifier {
                None => (1, 0),
                Some(length) if job.is_random => (count(length)?, 0),
                Some(stride) => (1, stride.signed()?),
            };
        }
        "rw_sequencer" => job.repeats_offset = value.word("sequential identical")? == "identical",
        "percentage_random" => value.per_direction(&mut job.random_share, |it, _| percent(it))?,
        "rwmixread" => job.read_share = percent(value)?,
        "rwmixwrite" => job.read_share = 100 - percent(value)?,
        "bs" => value.per_direction(&mut job.sizes, |part, old| {
            let fixed = Sizes::fixed(size(part)?);
            Ok(if old.outranks_bs { old.clone() } else { fixed })
        })?,
        "bsrange" => value.per_direction_list(&mut job.sizes, |part, _| {
            let (least, most) = part.range(size)?;
            Ok(Sizes { least, most, split: Vec::new(), outranks_bs: true })
        })?,
        "bssplit" => value
            .per_direction_list(&mut job.sizes, |part, _| part.split(size).map(sizes_of_split))?,
        "ba" => value.per_direction(&mut job.alignment, |part, _| size(part).map(Some))?,
        "random_distribution" => {
            job.distribution = distribution(value, "random zipf pareto normal zoned zoned_abs")?
        }
        "random_generator" => job.is_lfsr = value.word("tausworthe tausworthe64 lfsr")? == "lfsr",
        "norandommap" => job.random_map = !value.flag()?,
        "randseed" => job.seed = Some(value.text.parse().or_else(|_| value.number())?),
        "randrepeat" => job.is_repeatable = value.flag()?,

        "directory" => job.directories = paths(&text()?).map(Into::into).collect(),
        "filename" => {
            // As in fio, each adds files, and the directory goes even before an absolute name.
            let directory = job.directories.first();
            job.filenames.extend(paths(&text()?).map(|name| in_directory(directory, &name)));
            ensure!(job.filenames.len() as u64 <= MAX_FILES, "there are over {MAX_FILES} files");
        }
        "opendir" => job.opendir = Some(text()?.into()),
        "openfiles" => job.openfiles = value.unless_zero()?,
        "filename_format" => job.filename_format = text()?,
        "nrfiles" => job.nrfiles = Some(value.within(1..=MAX_FILES)?),
        "file_service_type" => {
            let kinds = "roundrobin sequential random zipf pareto normal gauss";
            let (kind, modifier) = value.kind(kinds)?;
            let run_length = || modifier.map_or(Ok(1), count);
            (job.file_order, job.file_run_length) = match kind {
                "roundrobin" => (FileOrder::RoundRobin, run_length()?),
                "sequential" => (FileOrder::Sequential, run_length()?),
                "random" => (FileOrder::Drawn(Distribution::Uniform), run_length()?),
                _ => (FileOrder::Drawn(distribution(value, kinds)?), 1),
            }
        }
        "size" => job.size = value.amount()?,
        "filesize" => job.filesize = Some(value.range(Value::number)?).filter(|it| it.0 > 0),
        "offset" => job.offset = value.amount()?,
        "offset_increment" => job.offset_increment = value.amount()?,
        "offset_align" => job.offset_align = value.unless_zero()?,
        "file_append" => job.file_append = value.flag()?,
        "io_size" => job.io_size = value.amount()?,
        "number_ios" => job.number_ios = value.unless_zero()?,
        "loops" => job.loops = value.number()?.max(1),
        "overwrite" => job.overwrite = value.flag()?,
        "create_only" => job.create_only = value.flag()?,
        "pre_read" => job.pre_read = value.flag()?,

        "ioengine" => {
            job.ioengine = match value.word(names::ENGINES)? {
                "null" => IoEngine::Null,
                "stream" => IoEngine::Stream,
                name if name == "io_uring" || name.ends_with("aio") => IoEngine::Queued(name),
                name => IoEngine::Blocking(name),
            }
        }
        "iodepth" => job.iodepth = value.within(1..=MAX_IODEPTH)?,
        "numjobs" => job.numjobs = value.within(1..=MAX_INSTANCES)?,
        "stonewall" => job.stonewall = value.flag()?,
        "wait_for" => job.wait_for = Some(text()?),
        "new_group" => job.new_group = value.flag()?,
        "group_reporting" => job.group_reporting = value.flag()?,
        "exitall" => job.exitall = value.flag()?,
        "exit_what" => {
            job.exit_what = match value.word("group stonewall all")? {
                "group" => ExitWhat::Group,
                "stonewall" => ExitWhat::Stage,
                _ => ExitWhat::All,
            }
        }
        "cpus_allowed" => job.cpus = cpus(value)?,
        "cpumask" => {
            let mask = count(value)?;
            job.cpus = (0..64).filter(|cpu| mask >> cpu & 1 == 1).collect();
        }
        "cpus_allowed_policy" => job.splits_cpus = value.word("shared split")? == "split",

        "runtime" => job.runtime = unless_zero(seconds(value)?),
        "time_based" => job.time_based = value.flag()?,
        "ramp_time" => job.ramp_time = seconds(value)?,
        "ramp_size" => job.ramp_size = value.unless_zero()?,
        "steadystate" => job.steady_state.set_criterion(value)?,
        "steadystate_duration" => job.steady_state.duration = seconds(value)?,
        "steadystate_ramp_time" => job.steady_state.ramp = seconds(value)?,
        "steadystate_check_interval" => job.steady_state.interval = seconds(value)?,
        "startdelay" => job.startdelay = value.range(seconds)?,
        "rate" => value.per_direction(&mut job.rate, |part, _| part.number())?,
        "rate_iops" => value.per_direction(&mut job.rate_iops, |part, _| part.number())?,
        "rate_process" => job.is_poisson = value.word("linear poisson")? == "poisson",
        "thinktime" => job.thinktime = value.time(MICROSECONDS)?,
        "thinktime_blocks" => job.thinktime_blocks = Some(value.number()?.max(1)),
        "thinktime_iotime" => job.thinktime_iotime = unless_zero(seconds(value)?),
        "rate_ignore_thinktime" => job.rate_ignore_thinktime = value.flag()?,
        "rate_min" => value.per_direction(&mut job.rate_min, |part, _| part.number())?,
        "rate_iops_min" => value.per_direction(&mut job.rate_iops_min, |part, _| part.number())?,
        "rate_cycle" => job.rate_cycle = millis()?,
        "max_latency" => value.per_direction(&mut job.max_latency, |part, _| {
            part.time(MICROSECONDS).map(unless_zero)
        })?,

        "direct" => job.direct = value.flag()?,
        "buffered" => job.direct = !value.flag()?,
        "invalidate" => job.invalidate = value.flag()?,
        "fsync" => job.fsync = value.number()?,
        "fdatasync" => job.fdatasync = value.number()?,
        "sync" => {
            job.sync = match value.word("0 1 none sync dsync")? {
                "0" | "none" => None,
                kind => Some(kind),
            }
        }
        "end_fsync" => job.end_fsync = value.flag()?,
        "fsync_on_close" | "end_syncfs" => job.syncs_on_close = value.flag()?,
        "verify" => {
            let kinds = "0 md5 crc64 crc32 crc32c crc32c-intel crc16 crc7 xxhash sha1 sha256 sha512 \
                sha3-224 sha3-256 sha3-384 sha3-512 meta pattern pattern_hdr null";
            job.verify = Some(value.word(kinds)?).filter(|&kind| kind != "0");
        }
        "do_verify" => job.do_verify = value.flag()?,
        "verify_backlog" => job.verify_backlog = value.unless_zero()?,
        "verify_backlog_batch" => job.verify_backlog_batch = value.unless_zero()?,
        "verify_pattern" => {
            job.buffers.pattern = buffers::pattern(value.text, surroundings)?;
            job.verify = job.verify.or(Some("pattern"));
        }
        "buffer_pattern" => job.buffers.pattern = buffers::pattern(value.text, surroundings)?,
        "zero_buffers" => job.buffers.are_zero = value.flag()?,
        "buffer_compress_percentage" => job.buffers.compressible = percent(value)?,
        "buffer_compress_chunk" => job.buffers.chunk = Some(value.number()?),
        "dedupe_percentage" => job.buffers.duplicates = percent(value)?,

        "percentile_list" => job.percentiles = percentiles(value)?,
        "clat_percentiles" => job.clat_percentiles = value.flag()?,
        "lat_percentiles" => job.lat_percentiles = value.flag()?,
        "stats" => job.stats = value.flag()?,
        "disk_util" => job.disk_util = value.flag()?,
        "unified_rw_reporting" => {
            let kind = value.word("none 0 mixed 1 both 2")?;
            job.shows_directions = !is_among(kind, "mixed 1");
            job.shows_sum = !is_among(kind, "none 0");
        }
        "continue_on_error" => {
            job.shows_errors =
                !is_among(value.word("none 0 read write io verify all 1")?, "none 0");
            return Ok(job.shows_errors.then_some("any error or wrong byte ends the run"));
        }
        "bwavgtime" => job.sample_times[0] = millis()?,
        "iopsavgtime" => job.sample_times[1] = millis()?,
        "write_bw_log" => job.logs.bandwidth = log(),
        "write_iops_log" => job.logs.iops = log(),
        "write_lat_log" => job.logs.latency = log(),
        "write_hist_log" => job.logs.histogram = log(),
        "log_avg_msec" => job.logs.interval = value.unless_zero()?.map(Duration::from_millis),
        "log_hist_msec" => {
            job.logs.histogram_interval = value.unless_zero()?.map(Duration::from_millis)
        }
        "log_hist_coarseness" => job.logs.histogram_coarseness = value.within(0..=6)?,
        "per_job_logs" => job.logs.are_shared = !value.flag()?,
        "log_window_value" => {
            let kind = value.word("avg 0 max 1 both")?;
            job.logs.omit_mean = is_among(kind, "max 1");
            job.logs.have_max = !is_among(kind, "avg 0");
        }
        "log_offset" => job.logs.have_offset = value.flag()?,
        "log_prio" => job.logs.have_priority = value.flag()?,
        "log_issue_time" => job.logs.have_issue_time = value.flag()?,
        "log_alternate_epoch" => job.logs.have_unix_time = value.flag()?,
        // It is read before the rest of its section.
        "kb_base" => drop(value.word("1000 1024")?),

        "level" => {
            job.level = Some(match value.word("memory_only memory_and_disk disk_only")? {
                "memory_only" => Level::MemoryOnly,
                "memory_and_disk" => Level::MemoryAndDisk,
                _ => Level::DiskOnly,
            })
        }
        "persistent" => job.persistent = value.flag()?,
        "callers" => {
            job.callers = Some(match value.word("tasks threads shards")? {
                "tasks" => Callers::Tasks,
                "threads" => Callers::Threads,
                _ => Callers::Shards,
            })
        }
        "batch_interval" => job.batch_interval = Some(seconds(value)?),
        "block_interval" => job.block_interval = Some(seconds(value)?),
        _ => return names::judge(name, value.text),
    }
    Ok(None)
}

pub(super) fn in_directory(directory: Option<&PathBuf>, name: &str) -> PathBuf {
    directory.map_or(name.into(), |directory| directory.join(name.trim_start_matches('/')))
}

/// Colons separate paths, unless a backslash comes first.
fn paths(list: &str) -> impl Iterator<Item = String> + use<> {
    let protected = list.replace("\\:", "\0");
    let paths = protected.split(':').map(str::trim).filter(|path| !path.is_empty());
    Vec::from_iter(paths.map(|path| path.replace('\0', ":"))).into_iter()
}

fn sizes_of_split(split: Vec<(u64, u64)>) -> Sizes {
    let sizes = || split.iter().map(|entry| entry.0);
    let (least, most) = (sizes().min().unwrap_or(1), sizes().max().unwrap_or(1));
    Sizes { least, most, split, outranks_bs: true }
}

fn distribution(value: Value, kinds: &'static str) -> Result<Distribution> {
    let (kind, rest) = value.kind(kinds)?;
    let rest = rest.unwrap_or(Value { text: "", ..value });
    if kind.starts_with("zoned") {
        return zones(rest, kind == "zoned").map(Distribution::Zoned);
    }
    let numbers = rest.parts(&[':']).filter(|_| !rest.text.is_empty()).map(Value::fraction);
    let (parameter, centre) = match numbers.collect::<Result<Vec<_>>>()?[..] {
        [] => (None, None),
        [parameter] => (Some(parameter), None),
        [parameter, centre @ 0.0..=1.0] => (Some(parameter), Some(centre)),
        _ => bail!("it takes a parameter, and then a centre from 0 to 1"),
    };
    Ok(match kind {
        "zipf" => match parameter.unwrap_or(1.1) {
            theta @ 0.0..=100.0 if theta != 1.0 => Distribution::Zipf(theta, centre),
            _ => bail!("theta must be from 0 to 100, and not 1"),
        },
        "pareto" => match parameter.unwrap_or(0.2) {
            power @ 0.0..1.0 if power > 0.0 => Distribution::Pareto(power, centre),
            _ => bail!("the power must be between 0 and 1"),
        },
        "normal" | "gauss" => match parameter.unwrap_or(0.0) {
            deviation @ 0.0..100.0 => Distribution::Normal(deviation, centre),
            _ => bail!("the deviation must be a percentage below 100"),
        },
        _ => Distribution::Uniform,
    })
}

/// `PERCENT/PART:PERCENT/PART...`, where a part of the file is a percentage or bytes.
fn zones(value: Value, are_percent: bool) -> Result<Vec<(u64, Amount)>> {
    ensure!(!value.text.contains(','), "reads and writes have the same zones");
    let share = |value: Value| value.within(0..=100);
    let zones = if are_percent {
        Vec::from_iter(value.split(share)?.into_iter().map(|it| (it.0, Amount::Percent(it.1))))
    } else {
        let zone = |zone: Value| match Vec::from_iter(zone.parts(&['/']))[..] {
            [percent, bytes] => Ok((share(percent)?, Amount::Bytes(bytes.number()?))),
            _ => bail!("{:?} is not PERCENT/SIZE", zone.text),
        };
        value.parts(&[':']).map(zone).collect::<Result<_>>()?
    };
    let total: u64 = zones.iter().map(|zone| zone.0).sum();
    ensure!(total == 100, "the zones' shares of the I/O add up to {total}, not 100");
    Ok(zones)
}

fn cpus(value: Value) -> Result<Vec<usize>> {
    let mut cpus = std::collections::BTreeSet::new();
    for part in value.parts(&[',']) {
        let (first, last) = part.range(|cpu| cpu.within(0..=MAX_CPU))?;
        cpus.extend(first as usize..=last as usize);
    }
    Ok(cpus.into_iter().collect())
}

fn percentiles(value: Value) -> Result<Vec<f64>> {
    let mut list = value.parts(&[':']).map(Value::fraction).collect::<Result<Vec<_>>>()?;
    ensure!(
        list.iter().all(|&it| it > 0.0 && it <= 100.0),
        "each must be above 0, and at most 100"
    );
    ensure!(list.len() <= MAX_PERCENTILES, "it takes at most {MAX_PERCENTILES} percentiles");
    list.sort_by(f64::total_cmp);
    Ok(list)
}
