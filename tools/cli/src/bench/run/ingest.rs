//! A stream job: each instance sends lines to a receiver, and one consumer reads every batch.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use blockyard::stream::{ReaderReceiver, ReceiverTracker};

use super::callers::Running;
use super::pattern::Operation;
use crate::bench::job::WRITE;

/// The lines repeat after about this many bytes.
const PERIOD_BYTES: u64 = 256 << 10;

/// A paced sender sends this many times a second.
const SENDS_PER_SECOND: u64 = 1000;

/// How many lines were sent whole at a time.
type Sent = (u64, Instant);

struct Sender {
    running: Arc<Running>,
    lines: Arc<[u8]>,
    line_size: u64,
    /// In bytes: those sent, those to send, and those a second.
    position: u64,
    limit: u64,
    rate: Option<u64>,
    sent: mpsc::Sender<Sent>,
}

/// What the consumer knows of one sender.
struct Tally {
    sent: mpsc::Receiver<Sent>,
    unseen: VecDeque<Sent>,
    seen: u64,
}

/// An operation is a line. Its latency lasts until the consumer has read it.
pub async fn run(instances: Vec<Arc<Running>>) -> Result<()> {
    let (job, engine) =
        (&instances[0].instance.job, instances[0].blocks.engine_of(&instances[0].instance));
    let line_size = job.least_size();
    let lines = lines(line_size);
    // A sender that outran the consumer would fill the disk, and the job would outlast its time.
    let backlog = engine.stats().await?.memory_budget / 2;
    let mut builder =
        ReceiverTracker::builder().max_record_bytes(line_size as usize).max_backlog_bytes(backlog);
    if let Some(interval) = job.batch_interval {
        builder = builder.batch_interval(interval);
    }
    if let Some(interval) = job.block_interval {
        builder = builder.block_interval(interval);
    }
    let mut tallies = Vec::new();
    for running in &instances {
        let (sent, receiver) = mpsc::channel();
        tallies.push(Tally { sent: receiver, unseen: VecDeque::new(), seen: 0 });
        let size = job.size_bytes().filter(|_| !job.time_based).unwrap_or(u64::MAX);
        let rate = job.rate[WRITE].max(job.rate_iops[WRITE].saturating_mul(line_size));
        builder = builder.receiver(ReaderReceiver::new(Sender {
            running: running.clone(),
            lines: lines.clone(),
            line_size,
            position: 0,
            limit: size / line_size * line_size,
            rate: Some(rate).filter(|&rate| rate > 0),
            sent,
        }));
    }

    let (_tracker, mut batches) = builder.start(engine).await?;
    while let Some(batch) = batches.recv().await? {
        for block in batch.blocks() {
            let (stream, records) = (block.stream() as usize, batch.read(block).await?);
            let (tally, mut count) = (&mut tallies[stream], 0);
            let expected = lines.chunks(line_size as usize).cycle();
            let expected =
                expected.skip((tally.seen * line_size % lines.len() as u64 / line_size) as usize);
            for (record, line) in records.iter().zip(expected) {
                ensure!(record == &line[..line.len() - 1], "a line came back with wrong bytes");
                count += 1;
            }
            tally.see(count, &instances[stream], line_size)?;
        }
        batch.ack().await?;
    }
    for (running, tally) in instances.iter().zip(tallies) {
        running.state().switch_phase(None);
        ensure!(tally.unseen.is_empty() && tally.sent.try_recv().is_err(), "lines were lost");
    }
    Ok(())
}

fn lines(size: u64) -> Arc<[u8]> {
    let mut rng = fastrand::Rng::with_seed(size);
    let byte = |index: u64| if index % size == size - 1 { b'\n' } else { rng.alphanumeric() as u8 };
    (0..PERIOD_BYTES.next_multiple_of(size)).map(byte).collect()
}

impl Tally {
    fn see(&mut self, mut count: u64, running: &Running, line_size: u64) -> Result<()> {
        self.unseen.extend(self.sent.try_iter());
        self.seen += count;
        let (now, mut state) = (Instant::now(), running.state());
        state.end_ramp_if_due(now);
        let line = Operation { direction: WRITE, file: 0, offset: 0, len: line_size };
        while count > 0 {
            let (left, time) = self.unseen.front_mut().context("more lines came than were sent")?;
            let some = count.min(*left);
            state.meter.record(line, some, [*time, now]);
            (*left, count) = (*left - some, count - some);
            if *left == 0 {
                self.unseen.pop_front();
            }
        }
        Ok(())
    }
}

impl Read for Sender {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let start = self.running.state().schedule.start;
        let wait = self.rate.map_or(0.0, |rate| self.position as f64 / rate as f64);
        let deadline = self.running.state().schedule.deadline;
        let due = start + Duration::from_secs_f64(wait);
        if self.position < self.limit {
            self.running.block_until(deadline.map_or(due, |deadline| deadline.min(due)));
        }
        if self.position == 0 {
            self.running.state().switch_phase(Some([false, true]));
        }
        let now = Instant::now();
        self.running.state().end_ramp_if_due(now);
        if self.running.must_stop() || deadline.is_some_and(|deadline| now >= deadline) {
            self.limit = self.position.next_multiple_of(self.line_size);
        }

        let rest = &self.lines[(self.position % self.lines.len() as u64) as usize..];
        let paced =
            self.rate.map_or(u64::MAX, |rate| (rate / SENDS_PER_SECOND).max(self.line_size));
        let len = (rest.len().min(buffer.len()) as u64).min(paced).min(self.limit - self.position);
        buffer[..len as usize].copy_from_slice(&rest[..len as usize]);
        let whole = (self.position + len) / self.line_size - self.position / self.line_size;
        self.position += len;
        if whole > 0 {
            // Nobody listens once the job has failed.
            let _ = self.sent.send((whole, now));
        }
        Ok(len as usize)
    }
}
