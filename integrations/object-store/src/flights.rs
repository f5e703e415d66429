//! Requests to the origin that are made once, however many callers want them meanwhile.

use std::collections::HashMap;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;

/// Any caller that waits drives the work, so it goes on if the first is cancelled.
pub struct Flights<T>(Mutex<HashMap<String, WeakShared<BoxFuture<'static, T>>>>);

/// A caller's share of a flight. The last to leave takes the flight out of the table.
struct Waiter<'a, T: Clone> {
    flights: &'a Flights<T>,
    key: &'a str,
    flight: Option<Shared<BoxFuture<'static, T>>>,
}

impl<T: Clone> Flights<T> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    /// The result of the work under way for `key`, or else of `work`.
    pub async fn join(&self, key: &str, work: impl Future<Output = T> + Send + 'static) -> T {
        let mut waiter = Waiter { flights: self, key, flight: None };
        let flight = {
            let mut table = self.0.lock();
            // One that has ended lingers until each of its callers has been polled.
            let under_way = table.get(key).and_then(WeakShared::upgrade);
            under_way.filter(|flight| flight.peek().is_none()).unwrap_or_else(|| {
                let flight = work.boxed().shared();
                table.extend(flight.downgrade().map(|weak| (key.to_owned(), weak)));
                flight
            })
        };
        waiter.flight.insert(flight).await
    }
}

impl<T: Clone> Drop for Waiter<'_, T> {
    fn drop(&mut self) {
        self.flight = None;
        let mut table = self.flights.0.lock();
        if table.get(self.key).is_some_and(|flight| flight.upgrade().is_none()) {
            table.remove(self.key);
        }
    }
}
