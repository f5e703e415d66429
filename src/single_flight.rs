//! Work that runs once, however many callers ask for it while it runs.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use futures_lite::future::or;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, WeakShared};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::{BlockId, Error, ErrorKind, Result};

type Table<T> = HashMap<BlockId, Flight<T>>;

struct Flight<T> {
    validity: Validity,
    call: WeakShared<BoxFuture<'static, Result<T>>>,
    /// It is closed once the caller whose work this is has gone.
    leader: watch::Receiver<()>,
}

/// The work under way, by id. Whichever callers still wait for it drive it, so it ends early only
/// if all of them go.
pub(crate) struct SingleFlight<T: Clone>(Arc<Shared<T>>);

struct Shared<T: Clone> {
    table: Mutex<Table<T>>,
    /// The number of calls under way. While it is 0, a put or remove need not take the lock.
    count: AtomicUsize,
}

/// Tells a call whether its id has changed since it began.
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

/// Takes a call out of the table when it ends or is dropped.
struct Cleanup<T: Clone> {
    calls: SingleFlight<T>,
    id: BlockId,
    validity: Validity,
}

impl<T: Clone> Default for SingleFlight<T> {
    fn default() -> Self {
        Self(Arc::new(Shared { table: Mutex::default(), count: 0.into() }))
    }
}

impl<T: Clone> SingleFlight<T> {
    /// Voids the work under way for `id`. Its callers still get its result, and later ones do not.
    #[inline]
    pub fn void(&self, id: &str) {
        if self.0.count.load(Ordering::SeqCst) > 0
            && let Some(flight) = self.0.table.lock().remove(id)
        {
            flight.validity.void();
        }
    }

    pub fn void_where(&self, chosen: impl Fn(&BlockId) -> bool) {
        let mut table = self.0.table.lock();
        table.extract_if(|id, _| chosen(id)).for_each(|(_, flight)| flight.validity.void());
    }
}

impl<T: Clone + Send + Sync + 'static> SingleFlight<T> {
    /// The result of the work under way for `id`, or else of what `work` makes, which is then taken.
    ///
    /// Work whose own caller has given up may hang. Nobody joins it any more, and those who have joined
    /// wait only until `grace` ends. They then get `None`.
    ///
    /// Others' work may have read or stored something before this call, and not been polled since. A
    /// caller whose `work` is left must check that the result still holds.
    pub async fn join<F>(
        &self,
        id: &BlockId,
        work: &mut Option<impl FnOnce(Validity) -> F>,
        grace: impl Future,
    ) -> Option<Result<T>>
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (presence, own) = watch::channel(());
        let (call, mut leader) = {
            let table = &mut *self.0.table.lock();
            let led = table.get(id).filter(|flight| flight.leader.has_changed().is_ok());
            led.and_then(|it| Some((it.call.upgrade()?, it.leader.clone()))).unwrap_or_else(|| {
                let work = work.take().expect("a caller stops once its own work has run");
                self.0.count.fetch_add(1, Ordering::SeqCst);
                let (calls, validity) = (Self(self.0.clone()), Validity::default());
                let cleanup = Cleanup { calls, id: id.clone(), validity: validity.clone() };
                let call = cleanup.after(work(validity.clone())).boxed().shared();
                let flight =
                    call.downgrade().map(|call| Flight { validity, call, leader: own.clone() });
                // Nothing else could void the call that this replaces.
                flight.and_then(|it| table.insert(id.clone(), it)).inspect(|it| it.validity.void());
                (call, own)
            })
        };
        let abandoned = async {
            let _ = leader.changed().await;
            grace.await;
            None
        };
        let outcome = or(call.map(Some), abandoned).await;
        drop(presence);
        outcome
    }
}

impl<T: Clone> Cleanup<T> {
    async fn after(self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let panicked = |_| Error::new(ErrorKind::Panicked, "it panicked").during("load", &self.id);
        AssertUnwindSafe(work).catch_unwind().await.map_err(panicked)?
    }
}

impl<T: Clone> Drop for Cleanup<T> {
    fn drop(&mut self) {
        // Once the call is out of the table, nothing could void a put that it has left in a shard's
        // queue.
        self.validity.void();
        let table = &mut self.calls.0.table.lock();
        // A newer call may have replaced one that is void, or whose own caller has gone.
        if table.get(&self.id).is_some_and(|it| Arc::ptr_eq(&it.validity.0, &self.validity.0)) {
            table.remove(&self.id);
        }
        self.calls.0.count.fetch_sub(1, Ordering::SeqCst);
    }
}
