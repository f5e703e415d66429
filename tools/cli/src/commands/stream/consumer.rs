//! Writing each batch, and only then acknowledging it.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use blockyard::blocking::{Engine, wait};
use blockyard::stream::{Batch, Batches, ReceiverTracker, StreamStats};

use super::files::Files;
use super::lines::Lines;
use super::stdout::Stdout;
use crate::output::{self, count};
use crate::size;

pub struct Consumer {
    sink: Sink,
    batch_interval: Duration,
    last_time: SystemTime,
    is_kept: bool,
    records: u64,
    bytes: u64,
    pub lost_lines: u64,
}

enum Sink {
    Stdout(Stdout),
    Files(Files),
}

impl Consumer {
    pub fn new(out: Option<&Path>, batch_interval: Duration, is_kept: bool) -> Result<Self> {
        let sink = match out {
            Some(dir) => Sink::Files(Files::new(dir)?),
            None => Sink::Stdout(Stdout::new()?),
        };
        Ok(Self {
            sink,
            batch_interval,
            last_time: UNIX_EPOCH,
            is_kept,
            records: 0,
            bytes: 0,
            lost_lines: 0,
        })
    }

    /// Runs until the streams have ended, however they do.
    pub fn consume(
        &mut self,
        engine: &Engine,
        tracker: &ReceiverTracker,
        batches: Batches,
    ) -> Result<()> {
        // Without receivers there is only what an earlier run left.
        let is_replay = tracker.stats().inputs.is_empty();
        let outcome = batches.blocking().try_for_each(|batch| self.take(engine, batch?, is_replay));
        // After a failed write, what was received must still reach the store.
        let finished = wait(tracker.finished());
        outcome?;
        Ok(finished?)
    }

    pub fn summary(&self, stats: &StreamStats) -> String {
        let (records, bytes) = (count(self.records, "record"), size::show(self.bytes));
        let mut summary = format!("{records} in all, {bytes}");
        for input in &stats.inputs {
            let faults = [
                ("skipped", input.oversized_records, "over-long line"),
                ("dropped", input.cut_off_records, "incomplete line"),
            ];
            for (verb, number, noun) in faults.into_iter().filter(|fault| fault.1 > 0) {
                summary += &format!("; {verb} {}", count(number, noun));
            }
        }
        summary
    }

    fn take(&mut self, engine: &Engine, batch: Batch, is_replay: bool) -> Result<()> {
        let lines = Lines { batch: &batch, engine, is_kept: self.is_kept };
        self.lost_lines += match &mut self.sink {
            Sink::Stdout(stdout) => stdout.write(&lines, is_replay)?,
            Sink::Files(files) => files.write(&lines)?,
        };
        // A batch that reached the size limit took less than an interval.
        let since_last = batch.time().duration_since(self.last_time).unwrap_or(Duration::MAX);
        let line = describe(&batch, self.batch_interval.min(since_last));
        self.last_time = batch.time();
        (self.records, self.bytes) = (self.records + batch.records(), self.bytes + batch.size());
        batch.blocking_ack()?;
        output::tell(line);
        Ok(())
    }
}

/// The delay runs from the end of the batch's interval until now, when it has been written.
fn describe(batch: &Batch, interval: Duration) -> String {
    format!(
        "batch {}: {}, {}, delay {} ms, {:.0} records/s",
        humantime::format_rfc3339_millis(batch.time()),
        count(batch.records(), "record"),
        size::show(batch.size()),
        batch.time().elapsed().unwrap_or_default().as_millis(),
        batch.records() as f64 / interval.as_secs_f64(),
    )
}
