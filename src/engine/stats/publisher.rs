//! Publishing an engine's statistics through the `metrics` facade.
//!
//! Shards only count in their own memory. The recorder is the application's code, so it runs on the
//! engine's supervising thread, and never on the way of a request.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use futures_lite::future::block_on;
use metrics::{Label, Unit};

use super::gather::{assemble, gather};
use crate::Stats;
use crate::shard::Shared;
use crate::stats::{DirStats, InputStats, Latency, ShardStats, StreamStats, WaitReason};

const PERIOD: Duration = Duration::from_secs(1);

/// Most recorders keep every sample for a while, so a histogram gets at most this many per period.
const MAX_SAMPLES: u64 = 4096;

/// A metric's name, its description, and where its value is in a `T`.
struct Metric<T>(&'static str, &'static str, Source<T>);

enum Source<T> {
    Counter(fn(&T) -> u64),
    Gauge(fn(&T) -> u64),
    Histogram(fn(&T) -> &Latency),
}

use Source::{Counter, Gauge, Histogram};

#[rustfmt::skip]
const OF_STORE: &[Metric<Stats>] = &[
    Metric("blockyard_memory_budget_bytes", "The memory budget", Gauge(|it| it.memory_budget)),
    Metric("blockyard_memory_used_bytes", "The part of the budget in use", Gauge(|it| it.memory_used)),
    Metric("blockyard_writer_bytes", "What open writers have buffered", Gauge(|it| it.writer_bytes)),
    Metric("blockyard_disk_quota_bytes", "The disk quota, or 0", Gauge(|it| it.disk_quota.unwrap_or(0))),
    Metric("blockyard_disk_used_bytes", "What the store's files take", Gauge(|it| it.disk_used)),
    Metric("blockyard_findings", "Faults and lost directories found at open", Gauge(|it| it.findings.len() as u64)),
];

#[rustfmt::skip]
const OF_SHARD: &[Metric<ShardStats>] = &[
    Metric("blockyard_blocks", "Blocks", Gauge(|it| it.blocks)),
    Metric("blockyard_memory_blocks", "Blocks in memory", Gauge(|it| it.memory_blocks)),
    Metric("blockyard_memory_bytes", "The size of the blocks in memory", Gauge(|it| it.memory_bytes)),
    Metric("blockyard_disk_blocks", "Blocks on disk", Gauge(|it| it.disk_blocks)),
    Metric("blockyard_disk_bytes", "The size of the blocks on disk", Gauge(|it| it.disk_bytes)),
    Metric("blockyard_queue_depth", "Requests under way", Gauge(|it| it.queue_depth)),
    Metric("blockyard_waiting", "Requests that wait for room in the queue", Gauge(|it| it.waiting)),
    Metric("blockyard_memory_hits_total", "Reads answered from memory", Counter(|it| it.memory_hits)),
    Metric("blockyard_disk_hits_total", "Reads answered from disk", Counter(|it| it.disk_hits)),
    Metric("blockyard_misses_total", "Reads of absent blocks", Counter(|it| it.misses)),
    Metric("blockyard_puts_total", "Blocks stored", Counter(|it| it.puts)),
    Metric("blockyard_removes_total", "Blocks removed", Counter(|it| it.removes)),
    Metric("blockyard_memory_evictions_total", "Blocks evicted from memory", Counter(|it| it.memory_evictions)),
    Metric("blockyard_disk_evictions_total", "Blocks evicted from a cache", Counter(|it| it.disk_evictions)),
    Metric("blockyard_expirations_total", "Expired blocks reclaimed", Counter(|it| it.expirations)),
    Metric("blockyard_spills_total", "Blocks written to disk to leave memory", Counter(|it| it.spills)),
    Metric("blockyard_promotions_total", "Blocks read back into memory", Counter(|it| it.promotions)),
    Metric("blockyard_compactions_total", "Segments reclaimed", Counter(|it| it.compactions)),
    Metric("blockyard_errors_total", "Requests that failed", Counter(|it| it.errors)),
    Metric("blockyard_get_seconds", "Reads other than memory hits and misses", Histogram(|it| &it.get_latency)),
    Metric("blockyard_put_seconds", "Puts and commits", Histogram(|it| &it.put_latency)),
    Metric("blockyard_remove_seconds", "Removes", Histogram(|it| &it.remove_latency)),
];

#[rustfmt::skip]
const OF_DIR: &[Metric<DirStats>] = &[
    Metric("blockyard_dir_live_bytes", "What current blocks take", Gauge(|it| it.usage.live_bytes)),
    Metric("blockyard_dir_allocated_bytes", "What the files take", Gauge(|it| it.usage.allocated_bytes)),
    Metric("blockyard_dir_failed", "1 if writes there have stopped", Gauge(|it| it.failure.is_some().into())),
    Metric("blockyard_dir_hits_total", "Reads answered from there", Counter(|it| it.read_latency.count())),
    Metric("blockyard_dir_read_bytes_total", "Bytes read", Counter(|it| it.usage.read_bytes)),
    Metric("blockyard_dir_written_bytes_total", "Bytes written", Counter(|it| it.usage.written_bytes)),
    Metric("blockyard_dir_syncs_total", "Group commits", Counter(|it| it.usage.syncs)),
    Metric("blockyard_dir_evictions_total", "Blocks evicted from a cache", Counter(|it| it.usage.evictions)),
    Metric("blockyard_dir_compactions_total", "Segments reclaimed", Counter(|it| it.usage.compactions)),
    Metric("blockyard_dir_moved_bytes_total", "Bytes that compaction moved", Counter(|it| it.usage.moved_bytes)),
    Metric("blockyard_dir_errors_total", "Failures that name a file there", Counter(|it| it.usage.errors)),
    Metric("blockyard_dir_read_seconds", "Reads of blocks", Histogram(|it| &it.read_latency)),
    Metric("blockyard_dir_sync_seconds", "Syncs of files and folders", Histogram(|it| &it.sync_latency)),
];

#[rustfmt::skip]
const OF_STREAMS: &[Metric<StreamStats>] = &[
    Metric("blockyard_stream_backlog_bytes", "Received and not acknowledged", Gauge(|it| it.backlog_bytes)),
    Metric("blockyard_stream_max_backlog_bytes", "The backlog's limit", Gauge(|it| it.max_backlog_bytes)),
    Metric("blockyard_stream_backlog_batches", "Batches not acknowledged", Gauge(|it| it.backlog_batches)),
    Metric("blockyard_stream_backlog_age_ms", "The age of the oldest block", Gauge(|it| it.backlog_age.map_or(0, |it| it.as_millis() as u64))),
    Metric("blockyard_stream_stalled", "Receivers that wait for the backlog or for disk space", Gauge(|it| it.inputs.iter().filter(is_stalled).count() as u64)),
];

fn is_stalled(input: &&InputStats) -> bool {
    matches!(input.waits_for, Some(WaitReason::Backlog | WaitReason::DiskSpace))
}

pub(crate) struct Publisher<'a> {
    store: Label,
    shared: &'a Shared,
    /// Counters get the difference from this, so that they go on growing when a store is reopened.
    last: Option<Stats>,
}

impl<'a> Publisher<'a> {
    pub fn start(name: &str, shared: &'a Shared) -> Self {
        describe(OF_STORE);
        describe(OF_SHARD);
        describe(OF_DIR);
        describe(OF_STREAMS);
        let store = Label::new("store", label_text(name));
        let mut publisher = Self { store, shared, last: None };
        publisher.ask_and_publish();
        publisher
    }

    /// Publishes until every shard has dropped its end of `running`, and then once more.
    pub fn run(mut self, running: &Receiver<()>) {
        while running.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
            self.ask_and_publish();
        }
        if let Some(reports) = self.shared.take_last_reports() {
            self.publish(assemble(self.shared, reports));
        }
    }

    fn ask_and_publish(&mut self) {
        if let Ok(stats) = block_on(gather(self.shared)) {
            self.publish(stats);
        }
    }

    fn publish(&mut self, stats: Stats) {
        let last = self.last.as_ref();
        let with = |key, value| [self.store.clone(), Label::new(key, value)];
        record(OF_STORE, std::slice::from_ref(&self.store), &stats, last);
        for (index, shard) in stats.shards.iter().enumerate() {
            let labels = with("shard", index.to_string());
            record(OF_SHARD, &labels, shard, last.map(|last| &last.shards[index]));
        }
        for (index, dir) in stats.dirs.iter().enumerate() {
            // A scratch store's own folder has a new name each time.
            let path = dir.path.parent().unwrap_or(&dir.path);
            let labels = with("dir", label_text(&path.to_string_lossy()));
            record(OF_DIR, &labels, dir, last.map(|last| &last.dirs[index]));
        }
        // They fall to zero when the streams end, and are absent from a store that never had any.
        if stats.streams.is_some() || last.is_some_and(|last| last.streams.is_some()) {
            let streams = stats.streams.clone().unwrap_or_default();
            record(OF_STREAMS, std::slice::from_ref(&self.store), &streams, None);
        }
        self.last = Some(stats);
    }
}

/// Not every exporter escapes labels.
fn label_text(text: &str) -> String {
    text.replace(|it: char| it.is_control() || "\"\\|,".contains(it), "_")
}

fn describe<T>(metrics: &[Metric<T>]) {
    for &Metric(name, description, ref source) in metrics {
        let unit = if name.contains("_bytes") { Unit::Bytes } else { Unit::Count };
        match source {
            Counter(_) => metrics::describe_counter!(name, unit, description),
            Gauge(_) => metrics::describe_gauge!(name, unit, description),
            Histogram(_) => metrics::describe_histogram!(name, Unit::Seconds, description),
        }
    }
}

fn record<T>(metrics: &[Metric<T>], labels: &[Label], now: &T, last: Option<&T>) {
    for &Metric(name, _, ref source) in metrics {
        let labels = labels.to_vec();
        match *source {
            Counter(of) => metrics::counter!(name, labels).increment(of(now) - last.map_or(0, of)),
            Gauge(of) => metrics::gauge!(name, labels).set(of(now) as f64),
            Histogram(of) => {
                let histogram = metrics::histogram!(name, labels);
                for (duration, count) in thinned(of(now).since(last.map(of)).collect()) {
                    histogram.record_many(duration, count as usize);
                }
            }
        }
    }
}

/// The same distribution in at most [`MAX_SAMPLES`].
fn thinned(buckets: Vec<(Duration, u64)>) -> impl Iterator<Item = (Duration, u64)> {
    let total = buckets.iter().map(|(_, count)| count).sum::<u64>().max(MAX_SAMPLES);
    let (mut seen, mut given) = (0, 0);
    buckets.into_iter().filter_map(move |(duration, count)| {
        seen += count;
        let count = seen * MAX_SAMPLES / total - given;
        given += count;
        (count > 0).then_some((duration, count))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_proportions_and_the_slowest() {
        let thin = |counts: [u64; 3]| {
            let buckets = (1..).map(Duration::from_secs).zip(counts).collect();
            Vec::from_iter(thinned(buckets).map(|(duration, count)| (duration.as_secs(), count)))
        };
        assert_eq!(thin([7, 0, 1]), [(1, 7), (3, 1)]);
        assert_eq!(thin([750_000, 249_999, 1]), [(1, 3072), (2, 1023), (3, 1)]);
    }

    #[test]
    fn the_manual_lists_every_metric() {
        let names = OF_STORE.iter().map(|it| it.0).chain(OF_SHARD.iter().map(|it| it.0));
        let names = names.chain(OF_DIR.iter().map(|it| it.0));
        for name in names.chain(OF_STREAMS.iter().map(|it| it.0)) {
            let short = format!("`{}`", name.trim_start_matches("blockyard_"));
            assert!(include_str!("../../../docs/metrics.md").contains(&short), "{name}");
        }
    }
}
