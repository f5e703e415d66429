//! Which operation an instance starts next, and when.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rand::RngExt;

use super::pattern::{Operation, Pattern};
use crate::bench::job::{Instance, Job, READ, WRITE};

pub struct Schedule {
    job: Arc<Job>,
    pattern: Pattern,
    pub start: Instant,
    pub deadline: Option<Instant>,
    /// When each direction's rate allows its next operation, in seconds from the start.
    due: [f64; 2],
    /// Whether something must happen between passes, with nothing in flight.
    pub pauses_between_passes: bool,
    has_pass_ended: bool,
    is_over: bool,
    issued: u64,
    writes: u64,
    /// When the latest `thinktime` that `thinktime_iotime` brought about ends.
    thought_until: Instant,
    /// What is still to be read back, and how much of it is due now.
    written: VecDeque<Operation>,
    reads_due: u64,
    bytes_read_back: u64,
}

pub struct Turn {
    pub operation: Operation,
    pub not_before: Option<Instant>,
    pub then_syncs: bool,
}

impl Schedule {
    pub fn new(instance: &Instance) -> Self {
        let job = instance.job.clone();
        Self {
            pattern: Pattern::new(instance),
            start: Instant::now(),
            deadline: None,
            due: [0.0; 2],
            pauses_between_passes: job.reads_back() || (job.end_fsync && !job.time_based),
            has_pass_ended: false,
            is_over: false,
            issued: 0,
            writes: 0,
            thought_until: Instant::now(),
            written: VecDeque::new(),
            reads_due: 0,
            bytes_read_back: 0,
            job,
        }
    }

    /// The instance starts its delay at `now`.
    pub fn begin(&mut self, now: Instant) {
        let (least, most) = self.job.startdelay;
        self.start = now + least + (most - least).mul_f64(self.pattern.rng.random());
        self.thought_until = self.start;
        let runtime = self.job.runtime.filter(|_| self.job.ramp_size.is_none());
        self.deadline = runtime.map(|runtime| self.start + self.job.ramp_time + runtime);
    }

    pub fn end_ramp(&mut self, at: Instant) {
        self.deadline = self.job.runtime.map(|runtime| at + runtime);
        self.pattern.end_ramp();
    }

    /// `None` once the pass or the reading back has ended, or the time has.
    pub fn next(&mut self, now: Instant) -> Option<Turn> {
        if self.is_too_late(now) {
            return None;
        }
        if self.reads_due > 0 {
            self.reads_due -= 1;
            let operation = Operation { direction: READ, ..self.written.pop_front()? };
            self.bytes_read_back += operation.len;
            return Some(Turn { operation, not_before: None, then_syncs: false });
        }
        if self.has_pass_ended {
            return None;
        }
        let is_paced = self.job.rate != [0; 2] || self.job.rate_iops != [0; 2];
        let mut direction = self.pattern.direction();
        // As in fio, the rates of a mixed job outrank its mix.
        if is_paced
            && self.job.directions == [true; 2]
            && (1..100).contains(&self.job.read_share)
            && self.due_time(direction) > now.max(self.due_time(1 - direction))
        {
            direction = 1 - direction;
        }
        let operation = self.next_operation(direction)?;
        let thought = self.think(now);
        let due = if is_paced { self.pace(operation, thought.is_some()) } else { None };
        let not_before = due.max(thought).filter(|&time| time > now);

        self.issued += 1;
        let mut then_syncs = false;
        if direction == WRITE {
            self.writes += 1;
            let is_due = |every: u64| every > 0 && self.writes.is_multiple_of(every);
            // fio leaves the last write to end_fsync. Here a sync always ends the job.
            then_syncs =
                (is_due(self.job.fsync) || is_due(self.job.fdatasync)) && !self.pattern.is_spent();
            if self.job.reads_back() {
                self.written.push_back(operation);
                let behind = self.written.len() as u64;
                if let Some(backlog) = self.job.verify_backlog.filter(|&it| behind >= it) {
                    self.reads_due = self.job.verify_backlog_batch.unwrap_or(backlog).min(behind);
                }
            }
        }
        Some(Turn { operation, not_before, then_syncs })
    }

    /// Turns to reading back what the pass wrote, if there is any.
    pub fn start_reading_back(&mut self) -> bool {
        if self.job.revisits() {
            // As in fio, what was written twice is read once.
            let mut written = Vec::from(std::mem::take(&mut self.written));
            written.sort_by_key(|write| (write.file, write.offset));
            written.dedup();
            self.written = written.into();
        }
        self.reads_due = self.written.len() as u64;
        !self.is_over && self.reads_due > 0
    }

    pub fn start_pass(&mut self) -> bool {
        self.has_pass_ended = self.is_over || !self.pattern.start_pass(self.bytes_read_back);
        self.is_over = self.has_pass_ended;
        !self.has_pass_ended
    }

    pub fn is_too_late(&mut self, now: Instant) -> bool {
        self.is_over |= self.deadline.is_some_and(|deadline| now >= deadline);
        self.is_over
    }

    fn next_operation(&mut self, direction: usize) -> Option<Operation> {
        loop {
            if let Some(operation) = self.pattern.next(direction) {
                return Some(operation);
            }
            self.has_pass_ended = true;
            if self.pauses_between_passes || !self.pattern.start_pass(0) {
                return None;
            }
            self.has_pass_ended = false;
        }
    }

    fn due_time(&self, direction: usize) -> Instant {
        self.start + Duration::from_secs_f64(self.due[direction])
    }

    /// To fio, `rate_iops` is a rate of bytes, in operations of the least size. Only a Poisson
    /// process counts operations, again as if each had that size.
    fn pace(
        &mut self,
        Operation { direction, len, .. }: Operation,
        thinks: bool,
    ) -> Option<Instant> {
        let (job, least) = (&self.job, self.job.sizes[direction].least as f64);
        let rate = (job.rate[direction] as f64).max(job.rate_iops[direction] as f64 * least);
        if rate == 0.0 {
            return None;
        }
        let bytes = match job.is_poisson {
            true => least * -(1.0 - self.pattern.rng.random::<f64>()).ln(),
            false => len as f64,
        };
        if thinks && job.rate_ignore_thinktime {
            let excused = job.thinktime.as_secs_f64() - least / rate;
            self.due[direction] += excused.max(0.0) / job.depth() as f64;
        }
        let due = self.due_time(direction);
        self.due[direction] += bytes / rate;
        Some(due)
    }

    /// After every `thinktime_blocks` operations, each caller thinks before its next. After every
    /// `thinktime_iotime`, all think at once.
    fn think(&mut self, now: Instant) -> Option<Instant> {
        let job = &self.job;
        if job.thinktime_iotime.is_some_and(|time| now >= self.thought_until + time) {
            self.thought_until = now + job.thinktime;
        }
        let is_due = |every: u64| self.issued >= every && self.issued % every < job.depth();
        let until = job.thinks_every().is_some_and(is_due).then(|| now + job.thinktime);
        until.or((now < self.thought_until).then_some(self.thought_until))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::load::plan_of;

    /// The direction of each operation and the millisecond that it starts in, if each takes no time.
    fn starts(options: &str) -> Vec<(usize, u128)> {
        let (mut schedule, zero) =
            (Schedule::new(&plan_of(options).stages[0].instances[0]), Instant::now());
        schedule.begin(zero);
        let (mut now, mut starts) = (schedule.start, Vec::new());
        while let Some(turn) = schedule.next(now) {
            now = turn.not_before.unwrap_or(now);
            if !schedule.is_too_late(now) {
                starts.push((turn.operation.direction, ((now - zero).as_micros() + 500) / 1000));
            }
        }
        starts
    }

    #[test]
    fn delays_rates_thinking_and_runtimes_set_the_times() {
        let times = |options: &str| Vec::from_iter(starts(options).iter().map(|start| start.1));
        assert_eq!(times("size=12k rate=40k startdelay=2"), [2000, 2100, 2200]);
        assert_eq!(times("size=20k thinktime=3ms thinktime_blocks=2"), [0, 0, 3, 3, 6]);
        assert_eq!(
            times("size=4k rate_iops=4 time_based ramp_time=250ms runtime=750ms"),
            [0, 250, 500, 750]
        );
        assert_eq!(times("size=8k rate_iops=4 runtime=1"), [0, 250]);
        let paced = "size=24k rate_iops=10 thinktime=1s";
        assert_eq!(
            times(&format!("{paced} thinktime_iotime=200ms")),
            [0, 100, 200, 1200, 1200, 1200]
        );
        assert_eq!(
            times(&format!("{paced} thinktime_blocks=3 rate_ignore_thinktime=1")),
            [0, 100, 200, 1200, 1300, 1400]
        );
        for sizes in ["bsrange=4k-64k", "bssplit=4k/50:64k/50"] {
            let count =
                times(&format!("size=1g {sizes} rate_iops=1000 time_based runtime=100")).len();
            assert!((11_400..12_200).contains(&count), "{sizes}: {count}");
        }
        let poisson = times("size=4k rate_iops=1000 rate_process=poisson time_based runtime=10");
        assert!(
            (9700..10_300).contains(&poisson.len())
                && poisson.windows(2).any(|it| it[1] > it[0] + 4)
        );
    }

    #[test]
    fn a_backlog_is_read_back_between_the_writes() {
        let starts = starts("size=20k rw=write verify=md5 verify_backlog=2");
        assert_eq!(Vec::from_iter(starts.iter().map(|it| it.0)), [1, 1, 0, 0, 1, 1, 0, 0, 1]);
    }

    #[test]
    fn each_direction_of_a_mix_gets_its_own_rate() {
        let starts = starts("size=1m rw=randrw rate_iops=128,16 time_based runtime=2");
        let count = |direction| starts.iter().filter(|start| start.0 == direction).count();
        assert_eq!((count(READ), count(WRITE)), (256, 32));
    }
}
