//! fio's logs of bandwidth, operations and latency.

use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::unix_millis;
use crate::bench::job::{DIRECTIONS, Instance, Logs, Plan, READ, WRITE};
use crate::bench::run::Outcome;
use crate::bench::run::meter::{BINS, Entry};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Bandwidth,
    Iops,
    Latency,
    /// Empty, as with fio's blocking engines.
    Submission,
    Histogram,
    /// One direction's bandwidth, over all jobs.
    Total(usize),
}

/// `totals` is what the names of the logs over all jobs start with.
fn logs_of(Instance { job, number, .. }: &Instance, totals: Option<&str>) -> Vec<(PathBuf, Kind)> {
    let logs = [
        (&job.logs.bandwidth, "bw", Kind::Bandwidth),
        (&job.logs.iops, "iops", Kind::Iops),
        (&job.logs.latency, "lat", Kind::Latency),
        (&job.logs.latency, "clat", Kind::Latency),
        (&job.logs.latency, "slat", Kind::Submission),
        (&job.logs.histogram, "clat_hist", Kind::Histogram),
    ];
    let own = logs.into_iter().filter_map(|(start, suffix, kind)| {
        let start = match start.as_deref()? {
            "" => job.name.replace('/', "_"),
            start => start.to_owned(),
        };
        let number = if job.logs.are_shared { String::new() } else { format!(".{number}") };
        Some((format!("{start}_{suffix}{number}.log").into(), kind))
    });
    let total = |direction: usize| {
        Some((
            format!("{}-{}_bw.log", totals?, DIRECTIONS[direction]).into(),
            Kind::Total(direction),
        ))
    };
    own.chain([READ, WRITE].into_iter().filter_map(total)).collect()
}

/// A log takes the place of an earlier log, and of nothing else.
pub fn check(plan: &Plan, totals: Option<&str>) -> Result<()> {
    for path in BTreeMap::from_iter(plan.instances().flat_map(|it| logs_of(it, totals))).into_keys()
    {
        let cannot = || format!("cannot write the log {path:?}");
        tempfile::tempfile_in(folder_of(&path)).with_context(cannot)?;
        let is_replaceable = match path.symlink_metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            found => {
                found.with_context(cannot)?.is_file() && holds_log(&path).with_context(cannot)?
            }
        };
        ensure!(is_replaceable, "{}: something other than a log is there", cannot());
    }
    Ok(())
}

fn holds_log(path: &Path) -> io::Result<bool> {
    let mut start = Vec::new();
    File::open(path)?.take(256).read_to_end(&mut start)?;
    let is_numbers =
        |line: &str| line.split(", ").filter(|it| it.parse::<u64>().is_ok()).count() >= 4;
    Ok(String::from_utf8_lossy(&start).lines().next().is_none_or(is_numbers))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|parent| *parent != "").unwrap_or(".".as_ref())
}

pub fn write<'a>(outcomes: impl Iterator<Item = &'a Outcome>, totals: Option<&str>) -> Result<()> {
    let mut logs = BTreeMap::<_, (_, Vec<_>)>::new();
    for outcome in outcomes {
        for (path, kind) in logs_of(&outcome.instance, totals) {
            logs.entry(path).or_insert((kind, Vec::new())).1.push(outcome);
        }
    }
    for (path, (kind, outcomes)) in logs {
        // Renaming into place writes through no link.
        let save = || -> io::Result<File> {
            let mut builder = tempfile::Builder::new();
            let file =
                builder.permissions(Permissions::from_mode(0o666)).tempfile_in(folder_of(&path))?;
            let mut out = BufWriter::new(file);
            match kind {
                Kind::Submission => {}
                Kind::Total(direction) => write_totals(&mut out, &outcomes, direction)?,
                Kind::Histogram => {
                    outcomes.iter().try_for_each(|it| write_histograms(&mut out, it))?
                }
                _ => outcomes.iter().try_for_each(|it| write_series(&mut out, it, kind))?,
            }
            Ok(out.into_inner()?.persist(&path)?)
        };
        save().with_context(|| format!("cannot write the log {path:?}"))?;
    }
    Ok(())
}

/// The milliseconds from which an instance's logs count.
fn epoch(outcome: &Outcome) -> u64 {
    if outcome.instance.job.logs.have_unix_time { unix_millis(outcome.started) } else { 0 }
}

/// A line has the milliseconds, the value or two, the direction, and then [`write_details`].
fn write_series(out: &mut impl Write, outcome: &Outcome, kind: Kind) -> io::Result<()> {
    let (logs, epoch) = (&outcome.instance.job.logs, epoch(outcome));
    if let Some(entries) = &outcome.timeline.entries {
        return entries.iter().try_for_each(
            |&Entry { nanos, latency, offset, bytes, direction }| {
                let (value, issued) = match kind {
                    Kind::Bandwidth => {
                        ((u64::from(bytes) * 1_000_000_000 / latency.max(1)) >> 10, 0)
                    }
                    Kind::Iops => (1, 0),
                    _ => (latency, nanos.saturating_sub(latency)),
                };
                write!(out, "{}, {value}, {direction}", epoch + nanos / 1_000_000)?;
                write_details(out, logs, [bytes.into(), offset, issued])
            },
        );
    }
    let (slots, millis) =
        ([READ, WRITE].map(|it| outcome.whole_slots(it)), outcome.timeline.slot.as_millis() as u64);
    for index in 0..slots[READ].len().max(slots[WRITE].len()) {
        for direction in [READ, WRITE] {
            let values = slots[direction].get(index).and_then(|slot| match kind {
                Kind::Bandwidth => Some([(slot.bytes * 1000 / millis) >> 10; 2]),
                Kind::Iops => Some([slot.operations * 1000 / millis; 2]),
                _ => Some([slot.total_latency.checked_div(slot.operations)?, slot.most_latency]),
            });
            let Some(values) = values else { continue };
            write!(out, "{}", epoch + (index as u64 + 1) * millis)?;
            let shown = &values[usize::from(logs.omit_mean)..=usize::from(logs.have_max)];
            shown.iter().try_for_each(|value| write!(out, ", {value}"))?;
            write!(out, ", {direction}")?;
            write_details(out, logs, [0; 3])?;
        }
    }
    Ok(())
}

/// The size, the offset, the priority and the time of issue, as far as the job asks for them.
fn write_details(
    out: &mut impl Write,
    logs: &Logs,
    [size, offset, issued]: [u64; 3],
) -> io::Result<()> {
    write!(out, ", {size}")?;
    if logs.have_offset {
        write!(out, ", {offset}")?;
    }
    write!(out, ", {}", if logs.have_priority { "0x0000" } else { "0" })?;
    if logs.have_issue_time { writeln!(out, ", {issued}") } else { writeln!(out) }
}

fn write_histograms(out: &mut impl Write, outcome: &Outcome) -> io::Result<()> {
    let Some((span, histograms)) = &outcome.timeline.histograms else { return Ok(()) };
    let width = 1 << outcome.instance.job.logs.histogram_coarseness;
    for (&(index, direction), (size, bins)) in histograms {
        let end =
            ((index + 1) * span.as_millis() as u64).min(super::millis(outcome.measured.runtime));
        write!(out, "{}, {direction}, {size}", epoch(outcome) + end)?;
        for first in (0..BINS).step_by(width.into()) {
            write!(out, ", {}", bins.range(first..first + width).map(|it| it.1).sum::<u64>())?;
        }
        writeln!(out)?;
    }
    Ok(())
}

/// A line for each second, or for each slot if those are longer.
fn write_totals(out: &mut impl Write, outcomes: &[&Outcome], direction: usize) -> io::Result<()> {
    let slot_of = |outcome: &Outcome| outcome.timeline.slot.as_millis() as u64;
    let span = outcomes.iter().map(|it| slot_of(it)).fold(1000, u64::max);
    let first = outcomes.iter().map(|it| unix_millis(it.started)).min().unwrap_or_default();
    let mut totals = BTreeMap::<u64, u64>::new();
    for outcome in outcomes {
        for (index, slot) in (0..).zip(&outcome.timeline.slots[direction]) {
            let start = unix_millis(outcome.started) - first + index * slot_of(outcome);
            *totals.entry((start / span + 1) * span).or_default() += slot.bytes;
        }
    }
    // The last span is cut short.
    totals.pop_last();
    let mut lines = totals.into_iter().map(|(end, bytes)| (end, (bytes * 1000 / span) >> 10));
    lines.try_for_each(|(end, rate)| writeln!(out, "{end}, {rate}, {direction}, 0, 0"))
}
