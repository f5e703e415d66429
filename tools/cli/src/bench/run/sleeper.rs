//! Sleeps that are too short for tokio's timers, which count whole milliseconds.
//!
//! `spawn_blocking` would panic where the host refuses a thread.

use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result};
use tokio::sync::oneshot;

/// A thread that sleeps for one task, and ends when this is dropped.
pub struct Sleeper(mpsc::Sender<(Instant, oneshot::Sender<()>)>);

impl Sleeper {
    pub fn start(block_until: impl Fn(Instant) + Send + 'static) -> Result<Self> {
        let (sender, requests) = mpsc::channel::<(_, oneshot::Sender<()>)>();
        let serve = move || {
            for (time, woken) in requests {
                block_until(time);
                let _ = woken.send(());
            }
        };
        thread::Builder::new().spawn(serve).context("cannot start a thread for thinktime")?;
        Ok(Self(sender))
    }

    pub async fn sleep_until(&self, time: Instant) {
        let (woken, wake) = oneshot::channel();
        let _ = self.0.send((time, woken));
        let _ = wake.await;
    }
}
