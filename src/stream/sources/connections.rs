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

use super::socket::Lane;
use crate::stream::signal::until;
use crate::stream::{Framing, ReceiverSupervisor};
use crate::{Error, Result};

/// Descriptors that the store opens beside those that it caches, and that a consumer writes to.
const SPARE_DESCRIPTORS: u64 = 16;
const SPARE_DESCRIPTORS_PER_CORE: u64 = 8;

pub(super) struct Connections<'a> {
    supervisor: &'a ReceiverSupervisor,
    /// One for each core.
    lanes: Vec<Arc<Lane>>,
    open: Arc<Open>,
}

#[derive(Default)]
struct Open {
    count: AtomicU32,
    fell: Notify,
}

/// One open connection.
struct Place(Arc<Open>);

impl<'a> Connections<'a> {
    pub fn new(supervisor: &'a ReceiverSupervisor, framing: Framing) -> Result<Self> {
        let lane = |_| {
            let generator = supervisor.create_block_generator(());
            generator.start()?;
            Ok(Arc::new(Lane::new(supervisor.clone(), generator, framing)))
        };
        let lanes = (0..supervisor.context.runtime.cores()).map(lane).collect::<Result<_>>()?;
        Ok(Self { supervisor, lanes, open: Arc::default() })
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
        let spare = SPARE_DESCRIPTORS + SPARE_DESCRIPTORS_PER_CORE * self.lanes.len() as u64;
        // The store caches up to a quarter of the limit.
        let end = limit - (limit / 4 + spare).min(limit / 2);
        self.count() == 0 || listener.try_clone().is_ok_and(|it| (it.as_raw_fd() as u64) < end)
    }

    /// Hands a connection to the core that has the fewest.
    pub async fn admit(&self, socket: net::TcpStream, peer: SocketAddr) -> Result<()> {
        let cores = 0..self.lanes.len();
        let core = cores.min_by_key(|&core| Arc::strong_count(&self.lanes[core])).unwrap_or(0);
        self.open.count.fetch_add(1, SeqCst);
        let (lane, place) = (self.lanes[core].clone(), Place(self.open.clone()));
        // The lane holds the engine, so it must be gone before the listener can finish.
        let task = move || serve(lane, socket, peer).map(|()| drop(place)).boxed_local();
        self.supervisor.context.runtime.spawn(core, Box::new(task)).await
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.0.count.fetch_sub(1, SeqCst);
        self.0.fell.notify_waiters();
    }
}

async fn serve(lane: Arc<Lane>, socket: net::TcpStream, peer: SocketAddr) {
    let read = async {
        let socket = socket.set_nonblocking(true).and_then(|()| TcpStream::from_std(socket));
        let socket = socket.map_err(|cause| Error::io(&format!("read from {peer}"), cause));
        let lose = |error: &Error| lane.supervisor.context.lose(error.clone());
        lane.read(socket.inspect_err(lose)?, &peer.to_string()).await
    };
    if let Err(cause) = read.await {
        let what = format_args!("closed the connection from {peer}: {cause}");
        lane.supervisor.note(|stats| &mut stats.failed_connections, what);
    }
}
