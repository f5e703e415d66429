//! The signals that stop the streams.

use std::sync::Arc;
use std::{io, process, thread};

use blockyard::stream::ReceiverTracker;
use parking_lot::{Mutex, MutexGuard};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};

use crate::bench::signals::is_ignored;
use crate::output;

const CPU_LIMIT: SignalKind = SignalKind::from_raw(Signal::XCPU.as_raw());
const FILE_SIZE_LIMIT: SignalKind = SignalKind::from_raw(Signal::XFSZ.as_raw());

/// The first signal stops the tracker gracefully. One that comes before there is one is kept for it.
#[derive(Clone, Default)]
pub struct Signals(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    first: Option<SignalKind>,
    tracker: Option<ReceiverTracker>,
}

impl Signals {
    pub fn catch() -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let listen = |kind| runtime.block_on(async { signal(kind) });
        // Once this is caught, a write past the limit is an error like any other.
        drop(listen(FILE_SIZE_LIMIT)?);
        let mut kinds = vec![SignalKind::interrupt(), SignalKind::terminate(), CPU_LIMIT];
        kinds.extend(Some(SignalKind::hangup()).filter(|&kind| !is_ignored(kind)));

        let signals = Self::default();
        for kind in kinds {
            let (mut caught, signals) = (listen(kind)?, signals.clone());
            runtime.spawn(async move {
                while caught.recv().await.is_some() {
                    signals.handle(kind);
                }
            });
        }
        thread::Builder::new().spawn(move || runtime.block_on(std::future::pending::<()>()))?;
        Ok(signals)
    }

    pub fn direct_to(&self, tracker: &ReceiverTracker) {
        let mut state = self.state();
        state.tracker = Some(tracker.clone());
        if state.first.is_some() {
            tracker.stop();
        }
    }

    pub fn ran_out_of_cpu_time(&self) -> bool {
        self.state().first == Some(CPU_LIMIT)
    }

    fn handle(&self, kind: SignalKind) {
        let mut state = self.state();
        if state.first.is_none() {
            state.first = Some(kind);
            state.tracker.iter().for_each(ReceiverTracker::stop);
            drop(state);
            output::tell("stopping once what was received is written; interrupt again to quit now");
        } else if [SignalKind::interrupt(), SignalKind::terminate()].contains(&kind) {
            // The others repeat by themselves: a closed terminal sends two hangups.
            process::exit(1)
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }
}
