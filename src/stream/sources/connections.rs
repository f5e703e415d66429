//! A listener's open connections: how many there may be, and which core reads each.

use std::net::{self, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;

use futures_util::FutureExt;
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpStream;
use tokio::sync::Notify;

use super::socket::SocketReader;
use crate::stream::signal::until;
use crate::stream::{Framing, ReceiverSupervisor};
use crate::{Error, Result};

/// Descriptors that connections leave free, for the store's uncached files and the consumer's
/// output.
const SPARE_DESCRIPTORS: u64 = 16;
const SPARE_DESCRIPTORS_PER_CORE: u64 = 8;

pub(super) struct Connections<'a> {
    supervisor: &'a ReceiverSupervisor,
    /// One for each core.
    readers: Vec<Arc<SocketReader>>,
    open: Arc<Open>,
}

#[derive(Default)]
struct Open {
    count: AtomicU32,
    fell: Notify,
}

/// Counts one open connection until it is dropped.
struct ConnectionPermit(Arc<Open>);

impl<'a> Connections<'a> {
    pub fn new(supervisor: &'a ReceiverSupervisor, framing: Framing) -> Result<Self> {
        let reader = |_| {
            let generator = supervisor.create_block_generator(());
            generator.start()?;
            Ok(Arc::new(SocketReader::new(supervisor.clone(), generator, framing)))
        };
        let readers = (0..supervisor.context.runtime.cores()).map(reader).collect::<Result<_>>()?;
        Ok(Self { supervisor, readers, open: Arc::default() })
    }

    pub fn count(&self) -> u32 {
        self.open.count.load(SeqCst)
    }

    pub async fn fall_below(&self, count: u32) {
        until(&self.open.fell, || (self.count() < count).then_some(())).await;
    }

    /// Whether one more would leave the store its descriptors. The first is always let in.
    ///
    /// The kernel gives out the lowest free number, so keeping connections below some number keeps
    /// all the higher ones free of them, whatever else the process has open.
    pub fn has_descriptor(&self, listener: &net::TcpListener) -> bool {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let spare = SPARE_DESCRIPTORS + SPARE_DESCRIPTORS_PER_CORE * self.readers.len() as u64;
        // The store's file cache takes up to a quarter of the limit.
        let end = limit - (limit / 4 + spare).min(limit / 2);
        self.count() == 0 || listener.try_clone().is_ok_and(|it| (it.as_raw_fd() as u64) < end)
    }

    /// Hands a connection to the core that has the fewest.
    pub async fn admit(&self, socket: net::TcpStream, peer: SocketAddr) -> Result<()> {
        let cores = 0..self.readers.len();
        let core = cores.min_by_key(|&core| Arc::strong_count(&self.readers[core])).unwrap_or(0);
        self.open.count.fetch_add(1, SeqCst);
        let (reader, permit) = (self.readers[core].clone(), ConnectionPermit(self.open.clone()));
        // The reader holds the engine, so it must be gone before the listener can finish.
        let task = move || serve(reader, socket, peer).map(|()| drop(permit)).boxed_local();
        self.supervisor.context.runtime.spawn(core, Box::new(task)).await
    }
}

impl Drop for ConnectionPermit {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, SeqCst);
        self.0.fell.notify_waiters();
    }
}

async fn serve(reader: Arc<SocketReader>, socket: net::TcpStream, peer: SocketAddr) {
    let read = async {
        let socket = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket));
        let socket = socket.map_err(|cause| Error::io(&format!("read from {peer}"), cause));
        let lose = |error: &Error| reader.supervisor.context.lose(error.clone());
        reader.read(socket.inspect_err(lose)?, &peer.to_string()).await
    };
    if let Err(cause) = read.await {
        let what = format_args!("closed the connection from {peer}: {cause}");
        reader.supervisor.note(|stats| &mut stats.failed_connections, what);
    }
}
