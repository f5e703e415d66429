//! Threads for the shards' work that blocks.
//!
//! tokio's pool panics if the host refuses it a first thread. This one makes do with the threads
//! that it has, and with none the shard does the work itself.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::runtime;
use tokio::sync::oneshot;

/// This is the queue depth of the blocking back end.
pub(crate) const MAX_THREADS: usize = 32;
/// A thread ends after this long without work.
const KEEP_ALIVE: Duration = Duration::from_secs(10);

type Job = Box<dyn FnOnce() + Send>;

/// Dropping it waits for every job.
#[derive(Default)]
pub(crate) struct Pool(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    has_work: Condvar,
}

#[derive(Default)]
struct State {
    jobs: VecDeque<Job>,
    /// The threads that will look at the jobs again, and those among them that wait for one.
    running: usize,
    idle: usize,
    threads: Vec<JoinHandle<()>>,
    is_closing: bool,
}

impl Pool {
    /// Starts `work`, on a new thread if fewer than `max_threads` run. The receiver fails if it panics.
    pub fn spawn<T: Send + 'static>(
        &self,
        max_threads: usize,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> oneshot::Receiver<T> {
        let (sender, receiver) = oneshot::channel();
        let job = move || drop(catch_unwind(AssertUnwindSafe(|| drop(sender.send(work())))));
        let mut state = self.0.state.lock();
        if state.jobs.len() >= state.idle && state.running < max_threads {
            self.add_thread(&mut state);
        }
        if state.running == 0 {
            drop(state);
            job();
        } else {
            state.jobs.push_back(Box::new(job));
            drop(state);
            self.0.has_work.notify_one();
        }
        receiver
    }

    fn add_thread(&self, state: &mut State) {
        let (shared, runtime) = (self.0.clone(), runtime::Handle::try_current().ok());
        let main = move || {
            // An engine that is dropped here recognises its own runtime, and does not wait for itself.
            let _context = runtime.as_ref().map(runtime::Handle::enter);
            while let Some(job) = shared.next_job() {
                job();
            }
        };
        state.threads.retain(|thread| !thread.is_finished());
        if let Ok(thread) = thread::Builder::new().name("blockyard-io".to_owned()).spawn(main) {
            state.threads.push(thread);
            state.running += 1;
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        let threads = {
            let mut state = self.0.state.lock();
            state.is_closing = true;
            std::mem::take(&mut state.threads)
        };
        self.0.has_work.notify_all();
        threads.into_iter().for_each(|thread| drop(thread.join()));
    }
}

impl Shared {
    /// `None` if the calling thread must end.
    fn next_job(&self) -> Option<Job> {
        let mut state = self.state.lock();
        state.idle += 1;
        let has_none = |state: &mut State| state.jobs.is_empty() && !state.is_closing;
        self.has_work.wait_while_for(&mut state, has_none, KEEP_ALIVE);
        state.idle -= 1;
        let job = state.jobs.pop_front();
        state.running -= usize::from(job.is_none());
        job
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn jobs_run_side_by_side_and_a_panic_costs_only_its_own() {
        let (pool, barrier) = (Pool::default(), Arc::new(Barrier::new(MAX_THREADS)));
        assert!(pool.spawn(MAX_THREADS, || panic!("on purpose")).blocking_recv().is_err());
        let meet = |number| {
            let barrier = barrier.clone();
            pool.spawn(MAX_THREADS, move || (barrier.wait(), number).1)
        };
        let answers = Vec::from_iter((0..2 * MAX_THREADS).map(meet));
        drop(pool);
        assert!(answers.into_iter().map(|mut it| it.try_recv().unwrap()).eq(0..2 * MAX_THREADS));
    }
}
