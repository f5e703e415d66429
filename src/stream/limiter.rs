//! One input stream's limit on records per second: a token bucket.

use std::num::NonZeroU64;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::runtime::Runtime;
use super::signal::until;

const REFILL_INTERVAL: Duration = Duration::from_millis(10);

/// How much unused rate is saved up for a burst.
const BURST_SECONDS: f64 = 0.1;

/// Only [`refill`](Self::refill) reads the clock, so records can be pushed from any thread.
#[derive(Default)]
pub(super) struct RateLimiter {
    bucket: Mutex<Bucket>,
    refilled: Notify,
    drawn: Notify,
}

#[derive(Default)]
struct Bucket {
    max_rate: Option<NonZeroU64>,
    estimate: Option<f64>,
    lifted: bool,
    /// Negative after a push that could not be split.
    tokens: f64,
    is_refilling: bool,
}

impl Bucket {
    fn rate(&self) -> Option<f64> {
        let limits = self.max_rate.map(|rate| rate.get() as f64).into_iter().chain(self.estimate);
        limits.reduce(f64::min).filter(|_| !self.lifted)
    }

    /// Returns whether there is room for more.
    fn fill(&mut self, elapsed: Duration) -> bool {
        let Some(rate) = self.rate() else {
            self.tokens = 0.0;
            return false;
        };
        // The bucket holds at least two tokens, or a low rate would lose the fraction of a token
        // that is left over.
        let capacity = (rate * BURST_SECONDS).max(2.0);
        self.tokens = capacity.min(self.tokens + rate * elapsed.as_secs_f64());
        self.tokens < capacity
    }
}

impl RateLimiter {
    pub fn rate(&self) -> Option<f64> {
        self.bucket.lock().rate()
    }

    pub fn set_max_rate(&self, rate: Option<NonZeroU64>) {
        self.adjust(|bucket| bucket.max_rate = rate);
    }

    pub fn set_estimate(&self, rate: f64) {
        self.adjust(|bucket| bucket.estimate = Some(rate));
    }

    /// Ends the limit for good, so that a stop does not wait for it.
    pub fn lift(&self) {
        self.adjust(|bucket| bucket.lifted = true);
    }

    /// Waits until a record may pass, and returns how many may.
    pub async fn allowance(&self) -> u64 {
        until(&self.refilled, || {
            let bucket = self.bucket.lock();
            match bucket.rate() {
                None => Some(u64::MAX),
                Some(_) => (bucket.tokens >= 1.0).then_some(bucket.tokens as u64),
            }
        })
        .await
    }

    pub fn spend(&self, records: u64) {
        let mut bucket = self.bucket.lock();
        if bucket.rate().is_some() {
            bucket.tokens -= records as f64;
            if !bucket.is_refilling {
                self.drawn.notify_one();
            }
        }
    }

    /// Runs for ever, and sets no timer while the bucket is full or there is no limit.
    pub async fn refill(&self, runtime: &dyn Runtime) {
        loop {
            self.drawn.notified().await;
            let mut last = runtime.now();
            while self.fill_since(&mut last, runtime.now()) {
                runtime.sleep(REFILL_INTERVAL).await;
            }
        }
    }

    fn fill_since(&self, last: &mut Duration, now: Duration) -> bool {
        let mut bucket = self.bucket.lock();
        bucket.is_refilling = bucket.fill(now - std::mem::replace(last, now));
        self.refilled.notify_waiters();
        bucket.is_refilling
    }

    fn adjust(&self, change: impl FnOnce(&mut Bucket)) {
        let mut bucket = self.bucket.lock();
        change(&mut bucket);
        bucket.fill(Duration::ZERO);
        self.refilled.notify_waiters();
        self.drawn.notify_one();
    }
}
