use std::time::Duration;

use anyhow::Result;
use blockyard::Stats;
use blockyard::blocking::{Engine, wait};
use blockyard::stats::{DirStats, DiskUsage, InputStats, Latency, ShardStats, StreamStats};
use blockyard::stream::ReceiverTracker;
use serde_json::{Value, json};

use crate::output::{self, count, printable_path, table};
use crate::size::show;
use crate::store::{StoreArgs, block_bytes, io_path};

/// Show how much the store holds, per shard and per directory
///
/// Block bytes are the blocks' own sizes. Live bytes add headers, checksums and padding. Allocated
/// bytes add garbage and preallocated room, and with the reserve that lets a full disk be
/// emptied are what the files take.
///
/// If another process has the store open, its engine is asked, and its work so far is shown too.
/// Streams show their backlog and its age, and while they run, what each receiver waits for.
#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  blockyard stats --dir store
  blockyard stats --dir store --json | jq .allocated_bytes")]
pub struct Args {
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    store: StoreArgs,
}

pub fn run(Args { json, store }: Args) -> Result<()> {
    let dirs = if store.has_dirs() { store.dirs_or_temp() } else { Vec::new() };
    let running = dirs.iter().find_map(|dir| Stats::of_running(dir).transpose()).transpose()?;
    let (in_use, stats) = match running {
        Some(stats) => {
            stats.findings.iter().for_each(|it| output::tell(format_args!("warning: {it}")));
            (true, stats)
        }
        None => (false, store.read(stats_at_rest)?),
    };
    Ok(output::print(match (json, in_use) {
        (true, _) => format!("{:#}", as_json(&stats, in_use)),
        (false, true) => format!("{}\n\n{}", as_text(&stats), work_as_text(&stats)),
        (false, false) => as_text(&stats),
    })?)
}

/// With the backlog that streams have left, if there is one.
fn stats_at_rest(engine: &Engine) -> Result<Stats> {
    let mut stats = engine.stats()?;
    match wait(ReceiverTracker::stored_backlog(engine.as_async())) {
        Ok(streams) => stats.streams = Some(streams).filter(|it| it.backlog_blocks > 0),
        Err(error) => output::tell(format_args!("warning: {error}")),
    }
    Ok(stats)
}

/// Live and allocated bytes.
fn total<'a>(parts: impl IntoIterator<Item = &'a DiskUsage>) -> (u64, u64) {
    parts.into_iter().fold((0, 0), |(live, allocated), part| {
        (live + part.live_bytes, allocated + part.allocated_bytes)
    })
}

/// Scripts depend on these fields: add to them, but never rename or remove one.
fn as_json(stats: &Stats, in_use: bool) -> Value {
    // The work of an engine that was opened only to be asked says nothing.
    let with = |mut usage: Value, work: Value| {
        if let (true, Some(usage), Value::Object(work)) = (in_use, usage.as_object_mut(), work) {
            usage.extend(work);
        }
        usage
    };
    let shard = |(index, shard): (usize, &ShardStats)| {
        let (live, allocated) = total(&shard.dirs);
        let usage = json!({
            "index": index,
            "blocks": shard.blocks,
            "block_bytes": shard.disk_bytes,
            "live_bytes": live,
            "allocated_bytes": allocated,
        });
        with(usage, shard_work(shard))
    };
    let dir = |dir: &DirStats| {
        let usage = json!({
            "path": dir.path.to_string_lossy(),
            "direct_io": dir.direct_io,
            "live_bytes": dir.usage.live_bytes,
            "allocated_bytes": dir.usage.allocated_bytes,
            "reserve_bytes": dir.reserve_bytes,
            "failure": dir.failure,
        });
        with(usage, dir_work(dir))
    };
    let streams = |streams: &StreamStats| {
        let backlog = json!({
            "backlog_bytes": streams.backlog_bytes,
            "backlog_blocks": streams.backlog_blocks,
            "backlog_batches": streams.backlog_batches,
            "backlog_age_ms": streams.backlog_age.map(|age| age.as_millis() as u64),
        });
        let work = json!({
            "max_backlog_bytes": streams.max_backlog_bytes,
            "redeliveries": streams.redeliveries,
            "store_errors": streams.store_errors,
            "inputs": streams.inputs,
        });
        with(backlog, work)
    };
    let (live, allocated) = total(stats.dirs.iter().map(|dir| &dir.usage));
    let usage = json!({
        "blocks": stats.blocks(),
        "block_bytes": block_bytes(stats),
        "live_bytes": live,
        "allocated_bytes": allocated,
        "io": stats.io.to_string(),
        "io_fallback": stats.io_fallback,
        "findings": Value::from_iter(stats.findings.iter().map(ToString::to_string)),
        "in_use": in_use,
        "shards": Value::from_iter(stats.shards.iter().enumerate().map(shard)),
        "dirs": Value::from_iter(stats.dirs.iter().map(dir)),
        "streams": stats.streams.as_ref().map(streams),
    });
    let limits = json!({
        "memory_budget": stats.memory_budget,
        "memory_used": stats.memory_used,
        "writer_bytes": stats.writer_bytes,
        "disk_quota": stats.disk_quota,
        "disk_used": stats.disk_used,
        "hit_ratio": stats.hit_ratio(),
    });
    with(usage, limits)
}

fn shard_work(shard: &ShardStats) -> Value {
    json!({
        "memory_hits": shard.memory_hits,
        "disk_hits": shard.disk_hits,
        "misses": shard.misses,
        "puts": shard.puts,
        "removes": shard.removes,
        "memory_evictions": shard.memory_evictions,
        "disk_evictions": shard.disk_evictions,
        "expirations": shard.expirations,
        "spills": shard.spills,
        "compactions": shard.compactions,
        "errors": shard.errors,
        "queue_depth": shard.queue_depth,
        "waiting": shard.waiting,
        "get_latency": latency(&shard.get_latency),
        "put_latency": latency(&shard.put_latency),
        "remove_latency": latency(&shard.remove_latency),
    })
}

fn dir_work(dir: &DirStats) -> Value {
    json!({
        "read_bytes": dir.usage.read_bytes,
        "written_bytes": dir.usage.written_bytes,
        "evictions": dir.usage.evictions,
        "compactions": dir.usage.compactions,
        "errors": dir.usage.errors,
        "read_latency": latency(&dir.read_latency),
        "sync_latency": latency(&dir.sync_latency),
    })
}

fn latency(latency: &Latency) -> Value {
    let [p50, p99, max] =
        [0.5, 0.99, 1.0].map(|it| latency.quantile(it).map(|it| it.as_nanos() as u64));
    json!({ "count": latency.count(), "p50_ns": p50, "p99_ns": p99, "max_ns": max })
}

fn as_text(stats: &Stats) -> String {
    let (_, allocated) = total(stats.dirs.iter().map(|dir| &dir.usage));
    let mut lines = vec![
        format!(
            "{}, {}; {} allocated",
            count(stats.blocks(), "block"),
            show(block_bytes(stats)),
            show(allocated)
        ),
        format!("I/O path: {}", io_path(stats)),
    ];
    lines.extend(stats.io_fallback.clone());
    lines.extend(stats.dirs.iter().filter_map(|dir| dir.failure.clone()));
    let shards = stats.shards.iter().enumerate().map(|(index, shard)| {
        let (live, allocated) = total(&shard.dirs);
        let blocks = shard.blocks.to_string();
        [index.to_string(), blocks, show(shard.disk_bytes), show(live), show(allocated)]
    });
    let dirs = stats.dirs.iter().map(|dir| {
        [
            printable_path(&dir.path).into_owned(),
            show(dir.usage.live_bytes),
            show(dir.usage.allocated_bytes),
            show(dir.reserve_bytes),
            if dir.direct_io { "yes" } else { "no" }.to_owned(),
        ]
    });
    let sections = [
        lines.join("\n"),
        table(["shard", "blocks", "block bytes", "live", "allocated"], shards),
        table(["directory", "live", "allocated", "reserve", "O_DIRECT"], dirs),
    ];
    let streams = stats.streams.iter().flat_map(streams_as_text);
    Vec::from_iter(sections.into_iter().chain(streams)).join("\n\n")
}

/// The backlog, and the receivers if any run.
fn streams_as_text(streams: &StreamStats) -> Vec<String> {
    let mut backlog = format!("Backlog of the streams: {}", show(streams.backlog_bytes));
    if streams.max_backlog_bytes > 0 {
        backlog += &format!(" of at most {}", show(streams.max_backlog_bytes));
    }
    let (blocks, batches) = (streams.backlog_blocks, streams.backlog_batches);
    backlog += &format!("; blocks: {blocks}, batches: {batches}");
    if let Some(age) = streams.backlog_age {
        backlog +=
            &format!(", age: {}", humantime::format_duration(Duration::from_secs(age.as_secs())));
    }
    let row = |it: &InputStats| {
        let reason = it.waits_for.map_or("-".to_owned(), |reason| reason.to_string());
        let [records, skipped, restarts] =
            [it.records, it.oversized_records, it.restarts].map(|it| it.to_string());
        [it.name.escape_debug().to_string(), records, show(it.bytes), skipped, restarts, reason]
    };
    let header = ["stream", "records", "bytes", "skipped", "restarts", "waits for"];
    let inputs =
        (!streams.inputs.is_empty()).then(|| table(header, streams.inputs.iter().map(row)));
    [backlog].into_iter().chain(inputs).collect()
}

/// What a running engine has done since it opened.
fn work_as_text(stats: &Stats) -> String {
    let p99 =
        |it: &Latency| it.quantile(0.99).map_or("-".to_owned(), |it: Duration| format!("{it:.1?}"));
    let reads = stats.shards.iter().enumerate().map(|(index, it)| {
        let [index, memory, disk, misses, puts, queue] = [
            index as u64,
            it.memory_hits,
            it.disk_hits,
            it.misses,
            it.puts,
            it.queue_depth + it.waiting,
        ]
        .map(|number| number.to_string());
        [index, memory, disk, misses, puts, queue, p99(&it.get_latency), p99(&it.put_latency)]
    });
    let upkeep = stats.shards.iter().enumerate().map(|(index, it)| {
        [
            index as u64,
            it.memory_evictions,
            it.spills,
            it.disk_evictions,
            it.expirations,
            it.compactions,
            it.errors,
        ]
        .map(|number| number.to_string())
    });
    let dirs = stats.dirs.iter().map(|dir| {
        [
            printable_path(&dir.path).into_owned(),
            show(dir.usage.read_bytes),
            show(dir.usage.written_bytes),
            dir.usage.errors.to_string(),
            p99(&dir.read_latency),
            p99(&dir.sync_latency),
        ]
    });
    let quota = stats.disk_quota.map_or("no quota".to_owned(), |it| format!("quota {}", show(it)));
    let (used, budget) = (show(stats.memory_used), show(stats.memory_budget));
    let hit_ratio = stats.hit_ratio().map_or("-".to_owned(), |it| format!("{:.1}%", 100.0 * it));
    let sections = [
        format!(
            "In use by another process: {used} of {budget} in memory, {quota}. Since it opened:"
        ),
        format!("Hit ratio: {hit_ratio}"),
        table(
            ["shard", "memory hits", "disk hits", "misses", "puts", "queued", "get p99", "put p99"],
            reads,
        ),
        table(
            ["shard", "left memory", "spilled", "evicted", "expired", "compactions", "errors"],
            upkeep,
        ),
        table(["directory", "read", "written", "errors", "read p99", "sync p99"], dirs),
    ];
    sections.join("\n\n")
}
