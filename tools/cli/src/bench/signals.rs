//! The callers' runtime, on which a signal becomes an error, so that data is deleted on the way out.

use std::cell::RefCell;
use std::{fmt, fs};

use anyhow::{Context, Result};
use futures_util::future::select_all;
use tokio::runtime::{Handle, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Interruptible {
    runtime: Runtime,
    signals: RefCell<Vec<Signal>>,
}

#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("interrupted")
    }
}

impl std::error::Error for Interrupted {}

impl Interruptible {
    pub fn new() -> Result<Self> {
        let runtime = Runtime::new().context("cannot start the callers' threads")?;
        let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate()];
        kinds.extend(Some(SignalKind::hangup()).filter(|&kind| !is_ignored(kind)));
        // It asks for a report, and from here on does not end the process.
        runtime.block_on(async { signal(SignalKind::user_defined1()).map(drop) })?;
        let signals =
            runtime.block_on(async { kinds.into_iter().map(signal).collect::<Result<_, _>>() })?;
        Ok(Self { runtime, signals: RefCell::new(signals) })
    }

    pub fn handle(&self) -> &Handle {
        self.runtime.handle()
    }

    /// A signal that came since the last call counts too.
    pub fn block_on<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let mut signals = self.signals.borrow_mut();
        let any = select_all(signals.iter_mut().map(|signal| Box::pin(signal.recv())));
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                _ = any => Err(Interrupted.into()),
                outcome = work => outcome,
            }
        })
    }
}

/// As a hangup is under `nohup`. Listening for it would undo that.
pub fn is_ignored(kind: SignalKind) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_none_or(|mask| mask & (1 << (kind.as_raw_value() - 1)) != 0)
}
