//! Sharing the device among reads, puts and compaction.
//!
//! The **need** for compaction is 0 where it becomes due, and 1 where the store can take no more.
//! While it is low, compaction pauses for reads. Past a third, compaction runs flat out, and puts are
//! held to a rate that falls as the need grows. At a half, that rate is what compaction frees, so a
//! steady load settles there.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use tokio::sync::{Mutex, Notify};

use super::context::Context;

const SLOW_PUTS_FROM_NEED: f64 = 1.0 / 3.0;
const BALANCED_NEED: f64 = 0.5;
/// How often the puts' rate halves between a need of 0 and one of 1.
const HALVINGS: f64 = 4.0;
/// With no need at all, compaction pauses for this many times as long as it works.
const PAUSE_FACTOR: f64 = 3.0;
/// One stall of the device must not become a long wait here.
const MAX_WAIT: Duration = Duration::from_millis(100);
/// Timers ring late, so puts may catch up by this much.
const MAX_BURST: Duration = Duration::from_millis(3);
/// The weight of the earlier segments in compaction's measured speed.
const DECAY: f64 = 0.8;

/// Paces one shard. It holds nothing back unless compaction is running.
pub(super) struct Pacer {
    ctx: Rc<Context>,
    /// The need that this shard's garbage causes. `None` while compaction is not running.
    garbage_need: Cell<Option<f64>>,
    /// The greater of that and the store's shortage of space.
    need: Cell<f64>,
    /// The bytes that compaction has lately freed, and the seconds that it worked for them.
    progress: Cell<(f64, f64)>,
    /// When the work on this segment began, not counting pauses, and when its last step did.
    began: Cell<(Duration, Duration)>,
    /// Puts that are slowed pass this in the order that they came.
    queue: Mutex<()>,
    next_put: Cell<Duration>,
    eased: Notify,
}

impl Pacer {
    pub fn new(ctx: Rc<Context>) -> Self {
        let (garbage_need, need, progress, began, queue, next_put, eased) = Default::default();
        Self { ctx, garbage_need, need, progress, began, queue, next_put, eased }
    }

    #[inline]
    pub fn slows_puts(&self) -> bool {
        self.need.get() > SLOW_PUTS_FROM_NEED
    }

    /// Takes in the space that has been allocated or freed since the last call.
    pub fn refresh(&self) {
        let need = self.garbage_need.get().map(|need| need.max(self.ctx.dirs.space.shortage()));
        self.need.set(need.unwrap_or(0.0));
    }

    /// Waits until a put of this size may go on.
    pub async fn admit(&self, bytes: u64) {
        let _first = self.queue.lock().await;
        while self.garbage_need.get() >= Some(1.0) {
            self.eased.notified().await;
        }
        let (freed, seconds) = self.progress.get();
        if !self.slows_puts() || freed == 0.0 {
            return;
        }
        let slowness = (HALVINGS * (self.need.get() - BALANCED_NEED)).exp2();
        let now = self.ctx.clock.now();
        let start = self.next_put.get().max(now.saturating_sub(MAX_BURST));
        self.next_put.set(start + bounded(bytes as f64 / freed * seconds * slowness));
        if start > now {
            self.ctx.clock.sleep(start - now).await;
        }
    }

    pub fn begin_segment(&self, garbage_need: f64) {
        let now = self.ctx.clock.now();
        self.began.set((now, now));
        self.set_garbage_need(Some(garbage_need));
    }

    /// Ends one step of the work on a segment in `dir`, and pauses if that has had reads meanwhile.
    pub async fn yield_to_reads(&self, dir: usize) {
        self.refresh();
        let ((segment_began, step_began), now) = (self.began.get(), self.ctx.clock.now());
        let slack = 1.0 - self.need.get() / SLOW_PUTS_FROM_NEED;
        let pause = bounded((now - step_began).as_secs_f64() * PAUSE_FACTOR * slack);
        if self.garbage_need.get().is_some() && !pause.is_zero() && self.ctx.dirs.reads[dir].take()
        {
            self.ctx.clock.sleep(pause).await;
        }
        let resumed = self.ctx.clock.now();
        self.began.set((segment_began + (resumed - now), resumed));
    }

    pub fn end_segment(&self, freed_bytes: u64) {
        let worked = (self.ctx.clock.now() - self.began.get().0).as_secs_f64();
        self.progress.update(|(freed, seconds)| {
            (DECAY * freed + freed_bytes as f64, DECAY * seconds + worked)
        });
    }

    /// Lets puts go at full speed, because compaction has stopped.
    pub fn release(&self) {
        self.set_garbage_need(None);
    }

    fn set_garbage_need(&self, need: Option<f64>) {
        self.garbage_need.set(need);
        self.refresh();
        self.eased.notify_waiters();
    }
}

/// A wait of about this many seconds. It is zero if they are negative.
fn bounded(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(MAX_WAIT.as_secs_f64())).unwrap_or_default()
}
