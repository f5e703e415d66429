//! fio's `normal` report. Scripts pick it apart, so its lines keep fio's shape.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Formatter};
use std::time::SystemTime;

use super::{Direction, Entry, Report, millis};
use crate::bench::job::{Job, Metric, READ, WRITE};
use crate::bench::run::StageResult;
use crate::bench::run::meter::{Flow, Latencies};
use crate::output::{count, printable};
use crate::size::show;
use crate::store::io_path;

/// What fio prints before the jobs start.
pub struct Heading<'a>(pub &'a Report<'a>);

pub struct Body<'a>(pub &'a Report<'a>);

impl Display for Heading<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let Report { plan, version, .. } = self.0;
        for instance in plan.instances().filter(|instance| instance.copy == 0) {
            let job = &instance.job;
            let [read, write] = job
                .sizes
                .each_ref()
                .map(|it| format!("{}-{}", binary(it.least as f64), binary(it.most as f64)));
            writeln!(
                f,
                "{}: (g={}): rw={}, bs=(R) {read}, (W) {write}, (T) {write}, ioengine={}, iodepth={}",
                printable(&job.name),
                instance.group,
                job.rw(),
                job.ioengine.name(),
                job.iodepth
            )?;
            f.write_str(if job.numjobs > 1 { "...\n" } else { "" })?;
        }
        write!(f, "{version}\nStarting {}", count(plan.instances().count() as u64, "thread"))
    }
}

impl Display for Body<'_> {
    fn fmt(&self, f: &mut Formatter) -> fmt::Result {
        let (report, entries) = (self.0, self.0.entries());
        writeln!(f)?;
        entries.iter().try_for_each(|entry| write_entry(f, entry))?;
        entries
            .chunk_by(|one, next| one.group == next.group)
            .try_for_each(|it| write_group(f, it))?;
        write_host(f, report)?;
        write_stores(f, report)?;
        report.notes().iter().try_for_each(|note| write!(f, "\n  note: {note}"))
    }
}

fn write_host(f: &mut Formatter, report: &Report) -> fmt::Result {
    for (index, disk) in report.host().disks().enumerate() {
        f.write_str(if index == 0 { "\nDisk stats (read/write):\n" } else { "" })?;
        let [ios, sectors, merges, ticks] =
            [disk.operations, disk.sectors, disk.merges, disk.ticks]
                .map(|[read, write]| format!("{read}/{write}"));
        writeln!(
            f,
            "  {}: ios={ios}, sectors={sectors}, merge={merges}, ticks={ticks}, in_queue={}, util={:.2}%",
            disk.name, disk.in_queue, disk.utilisation
        )?;
    }
    if let Some((all, each)) = report.idleness() {
        writeln!(f, "\nCPU idleness:\n  system: {all:.2}%")?;
        let each = Vec::from_iter(each.iter().map(|(_, idle)| format!("{idle:.2}%")));
        if !each.is_empty() {
            writeln!(f, "  percpu: {}", each.join(", "))?;
        }
    }
    Ok(())
}

fn write_stores(f: &mut Formatter, Report { plan, place, results, .. }: &Report) -> fmt::Result {
    write!(f, "\nStore in {}", place.describe(&plan.stages))?;
    let settings = results.iter().flat_map(|it| &it.stats).map(|stats| {
        let shards = count(stats.shards.len() as u64, "shard");
        format!(" ({}; {shards}; memory {})", io_path(stats), show(stats.memory_budget))
    });
    write!(f, "{}:", String::from_iter(BTreeSet::from_iter(settings)))?;
    let is_spread = plan.stages.iter().any(|stage| stage.places != plan.stages[0].places);
    for (stage, StageResult { hits: [memory, disk], .. }) in plan.stages.iter().zip(*results) {
        let extents =
            stage.instances.iter().filter(|it| it.job.uses_blocks()).flat_map(|it| &it.extents);
        let sizes = BTreeSet::from_iter(extents.map(|it| stage.files[it.file].block_size));
        if !sizes.is_empty() {
            let sizes = Vec::from_iter(sizes.into_iter().map(|it| binary(it as f64))).join(" ");
            let group = stage.instances[0].group;
            write!(
                f,
                "\n  from g={group}: blocks={sizes}, memory hits={memory}, disk hits={disk}"
            )?;
            if is_spread {
                write!(f, ", in {}", place.describe(std::slice::from_ref(stage)))?;
            }
        }
    }
    Ok(())
}

fn write_entry(f: &mut Formatter, entry: &Entry) -> fmt::Result {
    let (job, measured) = (&*entry.job, &entry.measured);
    let (name, pid) = (printable(&job.name), std::process::id());
    let now = humantime::format_rfc3339_seconds(SystemTime::now());
    let (id, jobs) = (entry.group, entry.instances);
    writeln!(f, "{name}: (groupid={id}, jobs={jobs}): err= 0: pid={pid}: {now}")?;
    if let Some(description) = &job.description {
        writeln!(f, "  Description  : [{}]", printable(description))?;
    }
    for Direction { name, flow, bandwidth, iops, share } in &entry.directions {
        if flow.bytes == 0 {
            continue;
        }
        writeln!(
            f,
            "  {name}: IOPS={}, BW={}/s ({}/s)({}/{}msec){}",
            plain(flow.iops()),
            binary(flow.bandwidth()),
            decimal(flow.bandwidth()),
            binary(flow.bytes as f64),
            millis(flow.runtime),
            if *name == "write" { "; 0 zone resets" } else { "" }
        )?;
        write_latency(f, "clat", &flow.latencies, job)?;
        write_latency(f, "lat", &flow.latencies, job)?;
        for (label, is_shown) in [("clat", job.clat_percentiles), ("lat", job.lat_percentiles)] {
            if is_shown {
                write_percentiles(f, label, &flow.latencies, &job.percentiles)?;
            }
        }
        let share = format!(" per={share:.2}%,");
        for (label, it, share) in [("bw (  KiB/s)", bandwidth, &*share), ("iops        ", iops, "")]
        {
            if it.count > 0 {
                writeln!(
                    f,
                    "   {label}: min={:5.0}, max={:5.0},{share} avg={:5.2}, stdev={:5.2}, samples={}",
                    it.least, it.most, it.mean, it.deviation, it.count
                )?;
            }
        }
    }
    for (unit, bands) in ["nsec", "usec", "msec"].into_iter().zip(entry.bands()) {
        let bands = bands.iter().filter(|band| band.1 > 0.0);
        let bands =
            Vec::from_iter(bands.map(|(end, share)| format!("{end}={:.2}%", share.max(0.01))));
        bands
            .chunks(5)
            .try_for_each(|line| writeln!(f, "  lat ({unit})   : {}", line.join(", ")))?;
    }
    if measured.syncs.count() > 0 {
        writeln!(f, "  fsync/fdatasync/sync_file_range:")?;
        write_latency(f, "sync", &measured.syncs, job)?;
        write_percentiles(f, "sync", &measured.syncs, &job.percentiles)?;
    }
    let ([user, system], usage) = (entry.cpu(), measured.usage);
    writeln!(
        f,
        "  cpu          : usr={user:.2}%, sys={system:.2}%, ctx={:.0}, majf={:.0}, minf={:.0}",
        usage.switches, usage.major_faults, usage.minor_faults
    )?;
    let list = |shares: &mut dyn Iterator<Item = (&str, f64)>| {
        Vec::from_iter(shares.map(|(depth, share)| format!("{depth}={share:.1}%"))).join(", ")
    };
    writeln!(f, "  IO depths    : {}", list(&mut entry.depths()))?;
    writeln!(f, "     submit    : {0}\n     complete  : {0}", list(&mut entry.batches()))?;
    let [reads, writes] = [READ, WRITE].map(|it| measured.flows[it].latencies.count());
    let syncs = measured.syncs.count();
    writeln!(
        f,
        "     issued rwts: total={reads},{writes},0,{syncs} short=0,0,0,0 dropped=0,0,0,0"
    )?;
    if job.shows_errors {
        writeln!(f, "     errors    : total=0, first_error=0/<Success>")?;
    }
    writeln!(f, "     latency   : target=0, window=0, percentile=100.00%, depth={}", job.iodepth)?;
    if job.steady_state.is_on() { write_steady_state(f, entry) } else { Ok(()) }
}

fn write_steady_state(f: &mut Formatter, Entry { job, steadiness, .. }: &Entry) -> fmt::Result {
    let rule = &job.steady_state;
    let [iops, bandwidth, latency] = steadiness.means(rule);
    let latency = (rule.metric == Metric::Latency).then(|| format!(", lat={latency:.0}nsec"));
    writeln!(
        f,
        "  steadystate  : attained={}, bw={}/s ({}/s), iops={}{}, {} {}={:.3}{}",
        if steadiness.is_attained { "yes" } else { "no" },
        binary(bandwidth),
        decimal(bandwidth),
        plain(iops),
        latency.unwrap_or_default(),
        rule.metric.name(),
        if rule.is_slope { "slope" } else { "mean dev" },
        steadiness.criterion,
        if rule.is_percent { "%" } else { "" }
    )
}

fn write_latency(f: &mut Formatter, label: &str, latencies: &Latencies, job: &Job) -> fmt::Result {
    // No device answers in nanoseconds, so scripts take a direct job's figures for microseconds.
    let (unit, nanos) =
        Some(unit_of(latencies)).filter(|it| it.1 > 1 || !job.direct).unwrap_or(("usec", 1000));
    writeln!(
        f,
        "    {label:>4} ({unit}): min={}, max={}, avg={:5.2}, stdev={:5.2}",
        latencies.least() / nanos,
        latencies.most / nanos,
        latencies.mean() / nanos as f64,
        latencies.deviation() / nanos as f64
    )
}

fn write_percentiles(f: &mut Formatter, label: &str, of: &Latencies, list: &[f64]) -> fmt::Result {
    let (unit, nanos) = unit_of(of);
    let width = (of.most / nanos).to_string().len().max(5);
    let decimals = list.iter().filter_map(|it| Some(it.to_string().split_once('.')?.1.len()));
    let decimals = decimals.fold(2, usize::max);
    let cell = |&it: &f64| {
        format!("{it:0$.decimals$}th=[{1:width$}]", decimals + 3, of.percentile(it).div_ceil(nanos))
    };
    let cells = Vec::from_iter(list.iter().map(cell));
    let lines = Vec::from_iter(cells.chunks(4).map(|line| format!("     | {}", line.join(", "))));
    writeln!(f, "    {label} percentiles ({unit}):\n{}", lines.join(",\n"))
}

fn write_group(f: &mut Formatter, group: &[Entry]) -> fmt::Result {
    writeln!(f, "\nRun status group {} (all jobs):", group[0].group)?;
    for name in ["read", "write", "mixed"] {
        let named = || group.iter().flat_map(|it| &it.directions).filter(|it| it.name == name);
        let flows = || named().map(|it| &it.flow).filter(|it| it.bytes > 0);
        let mut total = Flow::new();
        flows().for_each(|flow| total.add(flow));
        if total.bytes == 0 {
            continue;
        }
        let rates = || flows().map(|flow| flow.bandwidth());
        let (slowest, fastest) = (rates().fold(f64::MAX, f64::min), rates().fold(0.0, f64::max));
        writeln!(
            f,
            "{:>7}: bw={}/s ({}/s), {}/s-{}/s ({}/s-{}/s), io={} ({}), run={}-{}msec",
            name.to_uppercase(),
            binary(total.bandwidth()),
            decimal(total.bandwidth()),
            binary(slowest),
            binary(fastest),
            decimal(slowest),
            decimal(fastest),
            binary(total.bytes as f64),
            decimal(total.bytes as f64),
            millis(flows().map(|flow| flow.runtime).min().unwrap_or_default()),
            millis(total.runtime)
        )?;
    }
    Ok(())
}

/// The unit that leaves a useful number of digits, and the nanoseconds in it.
fn unit_of(latencies: &Latencies) -> (&'static str, u64) {
    let units = [("msec", 1_000_000), ("usec", 1000)];
    let suits =
        |&(_, nanos): &(_, u64)| latencies.least() > 2 * nanos && latencies.most > 100 * nanos;
    units.into_iter().find(suits).unwrap_or(("nsec", 1))
}

fn plain(number: f64) -> String {
    scaled(number, 1000.0, ["", "k", "M", "G", "T", "P"])
}

fn binary(bytes: f64) -> String {
    scaled(bytes, 1024.0, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"])
}

fn decimal(bytes: f64) -> String {
    scaled(bytes, 1000.0, ["B", "kB", "MB", "GB", "TB", "PB"])
}

/// At most four characters of number, as in `4096B` and `46.9MiB`.
fn scaled(mut number: f64, base: f64, units: [&str; 6]) -> String {
    let mut power = 0;
    while number >= 9999.5 && power + 1 < units.len() {
        (number, power) = (number / base, power + 1);
    }
    let decimals = usize::from(power > 0 && number < 99.95);
    format!("{number:.decimals$}{}", units[power])
}
