//! The runtime under a shard, and the back end that goes with it.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use io_uring::IoUring;
use tokio::task::LocalSet;

use super::blocking::Blocking;
use super::uring::{self, Uring};
use super::{Clock, Io};
use crate::offload::with_pool;
use crate::pool::Pool;
use crate::stats::IoPath;
use crate::{Error, ErrorKind, Result};

pub(crate) enum Runtime {
    Uring(Box<(tokio_uring::Runtime, IoUring)>),
    Blocking(tokio::runtime::Runtime),
}

impl Runtime {
    /// A tokio-uring runtime, or an error that gives the cause and its remedy.
    pub fn uring() -> Result<Self> {
        let parts = uring::data_ring().and_then(|ring| Ok((uring::runtime()?, ring)));
        parts.map(|parts| Self::Uring(Box::new(parts))).map_err(|cause| {
            let message = format!("io_uring is not available: {cause}; {}", remedy(&cause));
            Error::new(ErrorKind::Unsupported, message)
        })
    }

    pub fn blocking() -> Result<Self> {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("blockyard-io")
            .build()
            .map(Self::Blocking)
            .map_err(|cause| Error::io("start a shard's runtime", cause))
    }

    pub fn path(&self) -> IoPath {
        match self {
            Self::Uring(_) => IoPath::Uring,
            Self::Blocking(_) => IoPath::Blocking,
        }
    }

    /// Runs `main` on this thread, which may spawn local tasks. They end when it does.
    /// What the kernel cannot do by itself runs on `pool`.
    pub fn run<T>(self, pool: Arc<Pool>, main: impl AsyncFnOnce(Io) -> Result<T>) -> Result<T> {
        with_pool(|| match self {
            Self::Uring(parts) => {
                let (runtime, ring) = *parts;
                runtime.block_on(async {
                    let backend = Uring::new(ring, pool)
                        .map_err(|cause| Error::io("watch the ring", cause))?;
                    main(Io::new(backend)).await
                })
            }
            Self::Blocking(runtime) => LocalSet::new()
                .block_on(&runtime, async { main(Io::new(Blocking::with_aio(pool))).await }),
        })
    }

    pub fn clock() -> Rc<dyn Clock> {
        Rc::new(TokioClock(Instant::now()))
    }
}

struct TokioClock(Instant);

impl Clock for TokioClock {
    fn now(&self) -> Duration {
        self.0.elapsed()
    }

    fn sleep(&self, duration: Duration) -> LocalBoxFuture<'static, ()> {
        tokio::time::sleep(duration).boxed_local()
    }
}

fn remedy(cause: &io::Error) -> &'static str {
    match cause.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => {
            "allow the io_uring_* system calls in the container's seccomp profile, and set the \
             kernel.io_uring_disabled sysctl to 0"
        }
        Some(libc::ENOMEM) => "raise the limit on locked memory (ulimit -l)",
        Some(libc::EMFILE | libc::ENFILE) => "raise the limit on open files (ulimit -n)",
        _ => "it needs Linux 5.15 or later, with io_uring built in and allowed by any sandbox",
    }
}
