//! What all the tasks and handles of one run of the streams share.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;

use super::backlog::Backlog;
use super::input::Input;
use super::names::Names;
use super::partial_usage::Partials;
use super::runtime::Runtime;
use super::settings::Settings;
use super::signal::Signal;
use super::store::{Step, Store};
use super::{BlockInfo, StreamStats};
use crate::{Error, ErrorKind, Result};

/// How often a failed write is tried again. The delays double, and add up to about two seconds.
const RETRIES: u32 = 8;
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(10);
const LONGEST_RETRY_DELAY: Duration = Duration::from_secs(1);

/// How often a read must fail before its data counts as unreadable. One bad read may be the cable's
/// fault.
pub(super) const READ_TRIES: u32 = 3;

const DEFAULT_MAX_RECORD_BYTES: u64 = 16 << 20;

/// Blocks are kept small enough for the disk quota to hold this many.
const BLOCKS_PER_QUOTA: u64 = 8;

const DEFAULT_MAX_BATCH_BYTES: u64 = 64 << 20;

/// By default the backlog holds at least this many batches, so that receivers go on while the
/// consumer works.
const BATCHES_PER_BACKLOG: u64 = 4;

/// Each block in the backlog takes some memory outside the budget, however small it is. So there may
/// be one for this many bytes of the budget, or else the minimum.
const BUDGET_PER_BLOCK: u64 = 2 << 10;
const MIN_BACKLOG_BLOCKS: u64 = 16 << 10;

pub(super) struct Context {
    pub settings: Settings,
    pub max_record_bytes: usize,
    pub store: Arc<dyn Store>,
    pub runtime: Arc<dyn Runtime>,
    pub inputs: Vec<Input>,
    pub backlog: Backlog,
    pub partials: Partials,
    pub next_block: AtomicU64,
    pub redeliveries: AtomicU64,
    /// Times that a receiver has found the backlog full.
    pub stalls: AtomicU64,
    /// Records that were over the limit since the last batch was made.
    pub skipped: AtomicU64,
    /// Raised when the receivers are to end.
    pub stopping: Signal,
    /// Raised when the consumer can no longer be counted on to make room.
    pub abandoned: Signal,
    /// Raised when every task has ended, and let go of the engine.
    pub finished: Arc<Signal>,
    /// How many there have been, and the latest.
    pub store_errors: Mutex<(u64, Option<Error>)>,
    failure: OnceLock<Error>,
    loss: OnceLock<Error>,
}

/// Fails the streams if a task is dropped unfinished, so that nobody waits for it for ever.
pub(super) struct Unfinished(Option<Arc<Context>>);

impl Context {
    pub fn new(
        mut settings: Settings,
        store: Arc<dyn Store>,
        runtime: Arc<dyn Runtime>,
        names: &Names,
    ) -> Self {
        let inputs: Vec<_> = names.all.iter().cloned().map(Input::new).collect();
        inputs.iter().for_each(|input| input.limiter.set_max_rate(settings.max_rate));
        let block_bytes =
            (settings.max_block_bytes as u64).min(store.disk_quota() / BLOCKS_PER_QUOTA);
        settings.max_block_bytes = block_bytes as usize;
        let record_bytes = DEFAULT_MAX_RECORD_BYTES.min(store.largest_block()) as usize;
        Self {
            max_record_bytes: settings.max_record_bytes.unwrap_or(record_bytes),
            backlog: Backlog::default(),
            settings,
            store,
            runtime,
            inputs,
            partials: Partials::default(),
            next_block: AtomicU64::new(0),
            redeliveries: AtomicU64::new(0),
            stalls: AtomicU64::new(0),
            skipped: AtomicU64::new(0),
            stopping: Signal::default(),
            abandoned: Signal::default(),
            finished: Arc::default(),
            store_errors: Mutex::default(),
            failure: OnceLock::new(),
            loss: OnceLock::new(),
        }
    }

    pub fn input(&self, stream: u32) -> &Input {
        &self.inputs[stream as usize]
    }

    /// Call it once the backlog has what earlier streams left, because that is no longer free space.
    pub fn limit_backlog(&self) {
        let (store, budget) = (&self.store, self.store.memory_budget());
        let room = store.disk_quota().min(store.free_space().saturating_add(self.backlog.bytes()));
        // The rest is for compaction, and for a consumer that writes to the same disk.
        let default =
            (room / 4 * 3).saturating_add(if store.is_persistent() { 0 } else { budget / 2 });
        let bytes = self.settings.max_backlog_bytes.unwrap_or(default.max(1));
        self.backlog.set_limits(bytes, MIN_BACKLOG_BLOCKS.max(budget / BUDGET_PER_BLOCK));
    }

    pub fn max_batch_bytes(&self) -> u64 {
        let default = DEFAULT_MAX_BATCH_BYTES.min(self.backlog.max_bytes() / BATCHES_PER_BACKLOG);
        self.settings.max_batch_bytes.unwrap_or(default)
    }

    pub fn stats(&self) -> StreamStats {
        let (store_errors, last_store_error) = self.store_errors.lock().clone();
        StreamStats {
            redeliveries: self.redeliveries.load(Relaxed),
            store_errors,
            last_store_error,
            inputs: self.inputs.iter().map(Input::snapshot).collect(),
            ..self.backlog.stats(self.runtime.wall())
        }
    }

    pub fn stop(&self) {
        self.stopping.raise();
        self.inputs.iter().for_each(|input| input.limiter.lift());
    }

    /// Stops without counting on the consumer to make room.
    pub fn abandon(&self) {
        self.stop();
        self.abandoned.raise();
        self.backlog.lift_limits();
    }

    /// Stops. The consumer gets the first such error after the batches that can still be made.
    pub fn fail(&self, error: Error) {
        if self.failure.set(error.clone()).is_ok() {
            tracing::debug!(%error, "the streams have failed");
        }
        self.abandon();
    }

    /// Goes on without some input. The consumer gets the first such error after the last batch.
    pub fn lose(&self, error: Error) {
        self.loss.get_or_init(|| error);
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    pub fn outcome(&self) -> Result<()> {
        self.failure.get().or(self.loss.get()).cloned().map_or(Ok(()), Err)
    }

    /// Why a task did not answer.
    pub fn why_stopped(&self) -> Error {
        self.failure.get().cloned().unwrap_or_else(cancelled)
    }

    pub fn note_store_error(&self, error: &Error) {
        let mut errors = self.store_errors.lock();
        *errors = (errors.0 + 1, Some(error.clone()));
        if is_worth_a_warning(errors.0) {
            tracing::warn!(count = errors.0, "{error}");
        }
    }

    /// The bytes of a block that was stored.
    pub async fn read(&self, block: &BlockInfo) -> Result<Bytes> {
        match reread(|| self.store.get_block(&block.id)).await? {
            Some(bytes) if bytes.len() as u64 == block.size => Ok(bytes),
            _ => {
                let message = "it was removed or replaced before its batch was acknowledged";
                Err(Error::new(ErrorKind::Corrupt, message).during("get", &block.id))
            }
        }
    }

    /// Repeats a write that is safe to repeat. A full disk is waited out until a stop is asked for,
    /// because acknowledgements free space.
    pub async fn retry<F>(&self, write: impl FnMut() -> F) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        self.retry_while(|| !self.stopping.is_raised(), write).await
    }

    /// [`retry`](Self::retry), with a full disk waited out for as long as `expects_room`.
    pub async fn retry_while<F>(
        &self,
        expects_room: impl Fn() -> bool,
        mut write: impl FnMut() -> F,
    ) -> Result<()>
    where
        F: Future<Output = Result<()>>,
    {
        let (mut retries, mut delay) = (0, FIRST_RETRY_DELAY);
        while let Err(error) = write().await {
            self.note_store_error(&error);
            match error.kind() {
                ErrorKind::DiskFull if expects_room() => {}
                ErrorKind::DiskFull | ErrorKind::Io if retries < RETRIES => retries += 1,
                _ => return Err(error),
            }
            self.runtime.sleep(delay).await;
            delay = LONGEST_RETRY_DELAY.min(delay * 2);
        }
        Ok(())
    }
}

/// Repeats a read that fails, at once: the caller's executor may have no timers.
pub(super) async fn reread<'a, T>(read: impl Fn() -> Step<'a, T>) -> Result<T> {
    for _ in 1..READ_TRIES {
        if let Ok(value) = read().await {
            return Ok(value);
        }
    }
    read().await
}

/// Whether to log the event with this count. The first few are logged, and then ever fewer, so that
/// a peer cannot flood the log.
pub(super) fn is_worth_a_warning(count: u64) -> bool {
    count <= 8 || count.is_power_of_two()
}

fn cancelled() -> Error {
    Error::new(ErrorKind::Stopped, "the engine stopped before its streams had")
}

impl Unfinished {
    pub fn new(context: &Arc<Context>) -> Self {
        Self(Some(context.clone()))
    }

    pub fn finish(&mut self) {
        self.0 = None;
    }
}

impl Drop for Unfinished {
    fn drop(&mut self) {
        if let Some(context) = &self.0 {
            context.fail(match std::thread::panicking() {
                true => Error::new(ErrorKind::Panicked, "a task of the streams panicked"),
                false => cancelled(),
            });
        }
    }
}
