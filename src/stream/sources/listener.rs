//! The receiver that accepts many connections, and spreads them over the cores.

use std::fmt::Debug;
use std::io;
use std::net::{self, SocketAddr, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::FutureExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::socket::Lane;
use crate::stream::{Exit, Framing, Receiver, ReceiverSupervisor};
use crate::{BoxError, Error, ErrorKind, Result};

/// Connections that the kernel holds until they are accepted.
const ACCEPT_QUEUE: i32 = 1024;

/// The rest after a failed accept, which most likely ran out of descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Listens on a TCP port and reads records from every connection, each in its own order.
///
/// ```
/// # use blockyard::{Config, Engine};
/// use std::{io::Write, net::TcpStream};
/// use blockyard::stream::{ReceiverTracker, TcpListenerReceiver};
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let listener = TcpListenerReceiver::bind("127.0.0.1:0")?.max_connections(16);
/// let address = listener.local_addr();
/// let (_tracker, mut batches) = ReceiverTracker::builder().receiver(listener).start(&engine).await?;
/// TcpStream::connect(address)?.write_all(b"hello\n")?;
/// assert_eq!(batches.recv().await?.expect("a line was sent").records(), 1);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct TcpListenerReceiver {
    listener: net::TcpListener,
    address: SocketAddr,
    framing: Framing,
    max_connections: u32,
}

/// The connections of one run.
struct Connections<'a> {
    supervisor: &'a ReceiverSupervisor,
    /// One for each core.
    lanes: Vec<Arc<Lane>>,
    places: Arc<Semaphore>,
    limit: u32,
}

impl TcpListenerReceiver {
    /// Binds `address` now, for lines. A port that is taken is an [`InUse`](ErrorKind::InUse) error.
    pub fn bind(address: impl ToSocketAddrs + Debug) -> Result<Self> {
        let bind = || {
            let listener = net::TcpListener::bind(&address)?;
            listener.set_nonblocking(true)?;
            rustix::net::listen(&listener, ACCEPT_QUEUE)?;
            let address = listener.local_addr()?;
            Ok(Self { listener, address, framing: Framing::Lines, max_connections: 1024 })
        };
        bind().map_err(|cause: io::Error| {
            let kind = match cause.kind() {
                io::ErrorKind::AddrInUse => ErrorKind::InUse,
                _ => ErrorKind::InvalidConfig,
            };
            Error::io(&format!("listen on {address:?}"), cause).with_kind(kind)
        })
    }

    /// The address that it is bound to, with the port that the kernel chose for port 0.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// How each connection's bytes divide into records.
    pub fn framing(self, framing: Framing) -> Self {
        Self { framing, ..self }
    }

    /// Connections beyond this many are closed at once, and counted. The default is 1,024.
    pub fn max_connections(self, max_connections: u32) -> Self {
        Self { max_connections, ..self }
    }
}

impl Receiver for TcpListenerReceiver {
    const STOPS_ITSELF: bool = true;

    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        let listener = TcpListener::from_std(self.listener.try_clone()?)?;
        let connections = Connections::new(supervisor, self.framing, self.max_connections)?;

        let stopping = || supervisor.stopping().map(|()| None);
        while let Some(accepted) = or(stopping(), listener.accept().map(Some)).await {
            match accepted.and_then(|(socket, peer)| Ok((socket.into_std()?, peer))) {
                Ok((socket, peer)) => connections.admit(socket, peer).await?,
                Err(cause) => {
                    let what = format_args!("cannot accept a connection: {cause}");
                    supervisor.note(|stats| &mut stats.failed_connections, what);
                    supervisor.context.runtime.sleep(ACCEPT_RETRY_DELAY).await;
                }
            }
        }
        // Peers that the kernel has let in may have sent records already.
        for (socket, peer) in (0..ACCEPT_QUEUE).map_while(|_| self.listener.accept().ok()) {
            connections.admit(socket, peer).await?;
        }
        // Later ones are refused, and are not left to send to nobody.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read);
        drop(connections.places.acquire_many(connections.limit).await);
        Ok(Exit::Finished)
    }
}

impl<'a> Connections<'a> {
    fn new(supervisor: &'a ReceiverSupervisor, framing: Framing, limit: u32) -> Result<Self> {
        let lane = |_| {
            let generator = supervisor.create_block_generator(());
            generator.start()?;
            Ok(Arc::new(Lane::new(supervisor.clone(), generator, framing)))
        };
        let lanes = (0..supervisor.context.runtime.cores()).map(lane).collect::<Result<_>>()?;
        Ok(Self { supervisor, lanes, places: Arc::new(Semaphore::new(limit as usize)), limit })
    }

    /// Hands a connection to the core that has the fewest.
    async fn admit(&self, socket: net::TcpStream, peer: SocketAddr) -> Result<()> {
        let lanes = self.lanes.iter().enumerate();
        let emptiest = lanes.min_by_key(|(_, lane)| Arc::strong_count(lane));
        let Some(((core, lane), place)) =
            emptiest.zip(self.places.clone().try_acquire_owned().ok())
        else {
            let what = format_args!("refused {peer}: {} connections are open", self.limit);
            self.supervisor.note(|stats| &mut stats.refused_connections, what);
            return Ok(());
        };
        let lane = lane.clone();
        let task = move || serve(lane, socket, peer, place).boxed_local();
        self.supervisor.context.runtime.spawn(core, Box::new(task)).await
    }
}

async fn serve(
    lane: Arc<Lane>,
    socket: net::TcpStream,
    peer: SocketAddr,
    _place: OwnedSemaphorePermit,
) {
    let read = async {
        socket.set_nonblocking(true)?;
        lane.read(TcpStream::from_std(socket)?, &peer.to_string()).await
    };
    if let Err(cause) = read.await {
        let what = format_args!("closed the connection from {peer}: {cause}");
        lane.supervisor.note(|stats| &mut stats.failed_connections, what);
    }
}
