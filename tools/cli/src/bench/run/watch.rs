//! Looking at instances while they run: for a steady state, and for too low a rate.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use tokio::time::{sleep, sleep_until};

use super::callers::Running;
use crate::bench::job::{DIRECTIONS, SteadyState};

/// fio gives a job this long before it minds its rate.
const SETTLING_TIME: Duration = Duration::from_secs(2);

/// Operations, bytes and nanoseconds of latency, in the order of the job's `Metric`.
type Sample = [f64; 3];

/// How near the latest samples are to a steady state.
#[derive(Clone, Default)]
pub struct Steadiness {
    /// Two rates, and the mean latency.
    pub samples: VecDeque<Sample>,
    pub slope: f64,
    pub deviation: f64,
    /// What is compared with the limit.
    pub criterion: f64,
    pub is_attained: bool,
}

/// Stops instances that are reported together once they have settled.
pub async fn steady_state(team: &[Arc<Running>], found: &Mutex<Steadiness>) -> Result<()> {
    let rule = &team[0].instance.job.steady_state;
    if !rule.is_on() {
        return Ok(());
    }
    each_interval(team, rule.ramp, rule.interval, |[read, write], seconds| {
        let [operations, bytes, nanos] = [0, 1, 2].map(|it| read[it] + write[it]);
        let mut found = found.lock();
        found.add([operations / seconds, bytes / seconds, nanos / operations.max(1.0)], rule);
        team.iter().filter(|_| found.is_attained).for_each(|it| it.stop());
        Ok(())
    })
    .await
}

pub async fn least_rate(running: &Arc<Running>) -> Result<()> {
    let job = &running.instance.job;
    if [job.rate_iops_min, job.rate_min] == [[0; 2]; 2] {
        return Ok(());
    }
    each_interval(std::slice::from_ref(running), SETTLING_TIME, job.rate_cycle, |done, seconds| {
        for direction in job.used() {
            let limits = [("rate_iops_min", job.rate_iops_min), ("rate_min", job.rate_min)];
            for ((option, least), amount) in limits.into_iter().zip(done[direction]) {
                let (name, rate, kind) =
                    (&job.name, (amount / seconds) as u64, DIRECTIONS[direction]);
                ensure!(
                    rate >= least[direction],
                    "job {name:?}: its {kind}s fell to {rate} a second, below {option}"
                );
            }
        }
        Ok(())
    })
    .await
}

/// From `delay` after the ramp until the instances end, gives `look` what each direction did in
/// each interval, and the seconds that this really took.
async fn each_interval(
    team: &[Arc<Running>],
    delay: Duration,
    interval: Duration,
    mut look: impl FnMut([Sample; 2], f64) -> Result<()>,
) -> Result<()> {
    let start = || team[0].state().ramp_end + delay;
    // The end of a ramp of some size is known only when it comes.
    while let Some(left) = start().checked_duration_since(Instant::now()) {
        sleep(left.min(interval)).await;
    }
    let totals = || {
        let mut totals = [[0.0; 3]; 2];
        for running in team {
            for (total, flow) in totals.iter_mut().zip(&running.state().meter.measured.flows) {
                total[0] += flow.latencies.count() as f64;
                total[1] += flow.bytes as f64;
                total[2] += flow.latencies.sum;
            }
        }
        (Instant::now(), totals)
    };
    let mut before = totals();
    loop {
        sleep_until((before.0 + interval).into()).await;
        if team.iter().all(|it| it.must_stop()) {
            return Ok(());
        }
        let now = totals();
        let done = [0, 1].map(|way| [0, 1, 2].map(|it| now.1[way][it] - before.1[way][it]));
        look(done, (now.0 - before.0).as_secs_f64())?;
        before = now;
    }
}

impl Steadiness {
    /// Over the time that the rule spans.
    pub fn means(&self, rule: &SteadyState) -> Sample {
        let sum = |index: usize| self.samples.iter().fold(0.0, |sum, it| sum + it[index]);
        [0, 1, 2].map(|index| sum(index) / rule.samples() as f64)
    }

    fn add(&mut self, sample: Sample, rule: &SteadyState) {
        self.samples.push_back(sample);
        if self.samples.len() > rule.samples() {
            self.samples.pop_front();
        }
        if self.samples.len() < rule.samples() {
            return;
        }
        let (count, mean) = (self.samples.len() as f64, self.means(rule)[rule.metric as usize]);
        let distances = self.samples.iter().map(|sample| sample[rule.metric as usize] - mean);
        self.deviation = distances.clone().map(f64::abs).fold(0.0, f64::max);
        // The least-squares line through samples that are one apart.
        let moment: f64 = distances.enumerate().map(|(index, it)| index as f64 * it).sum();
        self.slope = 12.0 * moment / (count.powi(3) - count);
        let scale = if rule.is_percent && mean > 0.0 { 100.0 / mean } else { 1.0 };
        self.criterion = scale * if rule.is_slope { self.slope } else { self.deviation };
        self.is_attained = mean > 0.0 && self.criterion.abs() < rule.limit;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::load::plan_of;

    #[test]
    fn a_state_is_steady_once_the_latest_samples_are_within_the_limit() {
        for (criterion, index, value) in [
            ("iops:5", 5, 3.0),
            ("iops:12%", 4, 100.0 * 10.0 / 100.0),
            ("bw_slope:9k", 4, 9.0 * 1000.0),
            ("lat_slope:2%", 5, 100.0 / 105.0 * 1.5),
        ] {
            let plan = plan_of(&format!("size=1m ss={criterion} ss_dur=3"));
            let (rule, mut found) =
                (&plan.jobs().next().unwrap().steady_state, Steadiness::default());
            let attained = [10.0, 50.0, 90.0, 102.0, 108.0, 105.0].iter().position(|&iops| {
                found.add([iops, iops * 1000.0, iops], rule);
                found.is_attained
            });
            assert_eq!((attained, found.criterion), (Some(index), value), "{criterion}");
        }
    }
}
