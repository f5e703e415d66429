//! Time that passes only when a test says so.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use tokio::sync::oneshot;

use crate::expiry::{Calendar, Reading};
use crate::io::Clock;

pub(crate) struct VirtualClock {
    time: Arc<Mutex<Reading>>,
    now: Cell<Duration>,
    sleepers: RefCell<Vec<(Duration, oneshot::Sender<()>)>>,
}

impl VirtualClock {
    pub(super) fn new(time: Arc<Mutex<Reading>>) -> Self {
        Self { time, now: Cell::default(), sleepers: RefCell::default() }
    }

    pub fn calendar(&self) -> Calendar {
        let time = self.time.clone();
        Calendar::new(move || *time.lock().unwrap())
    }

    /// How long it is until the next sleep ends.
    pub fn next_alarm(&self) -> Option<Duration> {
        self.sleepers.borrow().iter().map(|(end, _)| *end - self.now.get()).min()
    }

    pub fn advance(&self, duration: Duration) {
        self.now.update(|now| now + duration);
        let time = &mut *self.time.lock().unwrap();
        (time.time_of_day, time.uptime) = (time.time_of_day + duration, time.uptime + duration);
        let mut sleepers = self.sleepers.borrow_mut();
        for (_, alarm) in sleepers.extract_if(.., |(end, _)| *end <= self.now.get()) {
            let _ = alarm.send(());
        }
    }
}

impl Clock for VirtualClock {
    fn now(&self) -> Duration {
        self.now.get()
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        let (alarm, rung) = oneshot::channel();
        self.sleepers.borrow_mut().push((self.now.get() + duration, alarm));
        rung.map(drop).boxed_local()
    }
}
