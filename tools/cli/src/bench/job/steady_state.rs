//! When a job has settled, and so may end early.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::values::Value;

/// A report lists them all.
const MAX_SAMPLES: u128 = 1 << 16;

#[derive(Clone, Debug, PartialEq)]
pub struct SteadyState {
    pub metric: Metric,
    /// Whether the limit is on the samples' slope, and not on their distance from their mean.
    pub is_slope: bool,
    /// Operations a second, bytes a second or nanoseconds, or else a percentage of the mean.
    pub limit: f64,
    pub is_percent: bool,
    /// The time that the samples span. With 0, the job never looks at them.
    pub duration: Duration,
    pub interval: Duration,
    pub ramp: Duration,
}

/// It is also an index into a sample.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Metric {
    Iops,
    Bandwidth,
    Latency,
}

impl Default for SteadyState {
    fn default() -> Self {
        Self {
            metric: Metric::Iops,
            is_slope: true,
            limit: 0.01,
            is_percent: true,
            duration: Duration::ZERO,
            interval: Duration::from_secs(1),
            ramp: Duration::ZERO,
        }
    }
}

impl Metric {
    pub fn name(self) -> &'static str {
        ["iops", "bw", "lat"][self as usize]
    }
}

impl SteadyState {
    pub fn is_on(&self) -> bool {
        !self.duration.is_zero()
    }

    pub fn samples(&self) -> usize {
        (self.duration.as_micros() / self.interval.as_micros()) as usize
    }

    /// Such as `iops:100` or `bw_slope:0.3%`.
    pub(super) fn set_criterion(&mut self, value: Value) -> Result<()> {
        let (kind, limit) = value.kind("iops iops_slope bw bw_slope lat lat_slope")?;
        let limit = limit.context("it needs a limit, as in iops:2%")?;
        let mut metrics = [Metric::Bandwidth, Metric::Latency].into_iter();
        self.metric = metrics.find(|it| kind.starts_with(it.name())).unwrap_or(Metric::Iops);
        let percent = limit.percentage();
        (self.is_slope, self.is_percent) = (kind.ends_with("_slope"), percent.is_some());
        self.limit = match (percent, self.metric) {
            (Some(percent), _) => percent.fraction()?,
            (None, Metric::Iops) => limit.fraction()?,
            (None, Metric::Bandwidth) => limit.number()? as f64,
            (None, Metric::Latency) => limit.time(Duration::from_micros(1))?.as_nanos() as f64,
        };
        Ok(())
    }

    pub(super) fn check(&self) -> Result<()> {
        let (duration, interval) = (self.duration.as_micros(), self.interval.as_micros());
        let fits = interval >= 1000
            && duration.is_multiple_of(interval)
            && (2..=MAX_SAMPLES).contains(&(duration / interval));
        ensure!(
            !self.is_on() || fits,
            "ss_dur must be from 2 to {MAX_SAMPLES} times ss_interval, which is at least 1ms"
        );
        Ok(())
    }
}
