//! Work that runs once, however many callers ask for it while it runs.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, WeakShared};

use crate::{BlockId, Error, ErrorKind, Result};

type Table<T> = HashMap<BlockId, (Validity, WeakShared<BoxFuture<'static, Result<T>>>)>;

/// The work under way, by id. Whichever callers still wait for it drive it, so it ends early only
/// if all of them go.
pub(crate) struct Flights<T: Clone>(Arc<Shared<T>>);

struct Shared<T: Clone> {
    table: Mutex<Table<T>>,
    /// The flights that have not landed, which spares most changes the lock.
    count: AtomicUsize,
}

/// Tells a flight whether its id has changed since it began.
#[derive(Clone, Default)]
pub(crate) struct Validity(Arc<AtomicBool>);

impl Validity {
    pub fn is_void(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }

    fn void(&self) {
        self.0.store(true, Ordering::SeqCst);
    }
}

/// Takes a flight out of the table when it ends or is dropped.
struct Landing<T: Clone> {
    flights: Flights<T>,
    id: BlockId,
    validity: Validity,
}

impl<T: Clone> Default for Flights<T> {
    fn default() -> Self {
        Self(Arc::new(Shared { table: Mutex::default(), count: 0.into() }))
    }
}

impl<T: Clone> Flights<T> {
    /// Voids the work under way for `id`. Its callers still get its result, and later ones do not.
    #[inline]
    pub fn void(&self, id: &BlockId) {
        if self.0.count.load(Ordering::SeqCst) > 0
            && let Some((validity, _)) = self.lock().remove(id)
        {
            validity.void();
        }
    }

    pub fn void_where(&self, chosen: impl Fn(&BlockId) -> bool) {
        self.lock().extract_if(|id, _| chosen(id)).for_each(|(_, (validity, _))| validity.void());
    }

    fn lock(&self) -> MutexGuard<'_, Table<T>> {
        self.0.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<T: Clone + Send + Sync + 'static> Flights<T> {
    /// The result of the work under way for `id`, or else of what `work` makes, which is then taken.
    ///
    /// Others' work may have read or stored something before this call, and not been polled since. A
    /// caller whose `work` is left must check that the result still holds.
    pub async fn join<F>(
        &self,
        id: &BlockId,
        work: &mut Option<impl FnOnce(Validity) -> F>,
    ) -> Result<T>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let flight = {
            let table = &mut *self.lock();
            table.get(id).and_then(|(_, flight)| flight.upgrade()).unwrap_or_else(|| {
                let work = work.take().expect("a caller stops once its own work has run");
                self.0.count.fetch_add(1, Ordering::SeqCst);
                let (flights, validity) = (Self(self.0.clone()), Validity::default());
                let landing = Landing { flights, id: id.clone(), validity: validity.clone() };
                let flight = landing.after(work(validity.clone())).boxed().shared();
                // The flight that this replaces has no callers left, but may have a put in a shard's queue.
                let left =
                    flight.downgrade().and_then(|weak| table.insert(id.clone(), (validity, weak)));
                left.inspect(|(validity, _)| validity.void());
                flight
            })
        };
        flight.await
    }
}

impl<T: Clone> Landing<T> {
    async fn after(self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let panicked = |_| Error::new(ErrorKind::Panicked, "it panicked").during("load", &self.id);
        AssertUnwindSafe(work).catch_unwind().await.map_err(panicked)?
    }
}

impl<T: Clone> Drop for Landing<T> {
    fn drop(&mut self) {
        // Out of the table, nothing could void a put that it has left in a shard's queue.
        self.validity.void();
        let table = &mut self.flights.lock();
        // A newer flight may have replaced one that is void, or whose callers have all gone.
        if table.get(&self.id).is_some_and(|(it, _)| Arc::ptr_eq(&it.0, &self.validity.0)) {
            table.remove(&self.id);
        }
        self.flights.0.count.fetch_sub(1, Ordering::SeqCst);
    }
}
