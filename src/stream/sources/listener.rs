//! The receiver that accepts many connections, and spreads them over the cores.

use std::fmt::Debug;
use std::io;
use std::net::{self, SocketAddr, ToSocketAddrs};
use std::time::Duration;

use futures_lite::future::or;
use futures_util::FutureExt;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::net::TcpListener;

use super::connections::Connections;
use crate::stream::{Exit, Framing, Receiver, ReceiverSupervisor};
use crate::{BoxError, Error, ErrorKind, Result};

/// Connections that the kernel holds until they are accepted. Further clients repeat their attempts.
const ACCEPT_QUEUE: i32 = 4096;

/// The pause after a failed accept, and between checks for a free descriptor.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// Failed accepts in a row after which a stop gives up the clients that wait.
const ACCEPT_TRIES_AT_STOP: u32 = 20;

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

    /// Clients beyond this many wait until a connection ends. So do those that would take the
    /// descriptors that the store needs. The default is 1,024.
    pub fn max_connections(self, max_connections: u32) -> Self {
        Self { max_connections, ..self }
    }

    async fn accept_until_stop(
        &self,
        supervisor: &ReceiverSupervisor,
        connections: &Connections<'_>,
    ) -> Result<()> {
        let mut watched = None;
        loop {
            let accept = async {
                self.room(supervisor, connections, self.max_connections).await;
                let listener = match &watched {
                    Some(listener) => listener,
                    None => watched.insert(TcpListener::from_std(self.listener.try_clone()?)?),
                };
                let (socket, peer) = listener.accept().await?;
                Ok((socket.into_std()?, peer))
            };
            match or(supervisor.stopping().map(|()| None), accept.map(Some)).await {
                None => return Ok(()),
                Some(Ok((socket, peer))) => connections.admit(socket, peer).await?,
                Some(Err(cause)) => rest_after(cause, supervisor).await,
            }
        }
    }

    /// Accepts the clients in the backlog at a stop, because they may have sent records already.
    /// The connection limit is ignored, since each further group of silent clients would delay the
    /// stop.
    async fn accept_waiting(
        &self,
        supervisor: &ReceiverSupervisor,
        connections: &Connections<'_>,
    ) -> Result<()> {
        let (mut accepted, mut failures) = (0, 0);
        while accepted <= ACCEPT_QUEUE && self.has_waiting_client() {
            self.room(supervisor, connections, u32::MAX).await;
            match self.listener.accept() {
                Ok((socket, peer)) => {
                    (accepted, failures) = (accepted + 1, 0);
                    connections.admit(socket, peer).await?;
                }
                Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => break,
                Err(cause) if failures < ACCEPT_TRIES_AT_STOP => {
                    failures += 1;
                    rest_after(cause, supervisor).await;
                }
                Err(cause) => {
                    supervisor.context.lose(Error::io("accept the clients that wait", cause));
                    break;
                }
            }
        }
        Ok(())
    }

    async fn room(&self, supervisor: &ReceiverSupervisor, connections: &Connections<'_>, max: u32) {
        let mut is_noted = false;
        while let open = connections.count()
            && (open >= max || !connections.has_descriptor(&self.listener))
        {
            if !is_noted && self.has_waiting_client() {
                let cause = if open >= max { "the limit" } else { "all that `ulimit -n` allows" };
                let what = format_args!("a client waits: {open} connections are {cause}");
                supervisor.note(|stats| &mut stats.refused_connections, what);
                is_noted = true;
            }
            let rest = supervisor.context.runtime.sleep(ACCEPT_RETRY_DELAY);
            or(connections.fall_below(open), rest).await;
        }
    }

    /// `true` also if the kernel will not say.
    fn has_waiting_client(&self) -> bool {
        let mut listener = [PollFd::new(&self.listener, PollFlags::IN)];
        poll(&mut listener, Some(&Timespec::default())) != Ok(0)
    }
}

impl Receiver for TcpListenerReceiver {
    const STOPS_ITSELF: bool = true;

    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        let connections = Connections::new(supervisor, self.framing)?;
        self.accept_until_stop(supervisor, &connections).await?;
        self.accept_waiting(supervisor, &connections).await?;
        // Shutting the listener down refuses later clients, whose records nobody would read.
        let _ = rustix::net::shutdown(&self.listener, rustix::net::Shutdown::Read);
        connections.fall_below(1).await;
        Ok(Exit::Finished)
    }
}

/// Pauses after a failed accept, which is the fault of one peer or a passing shortage. It fails
/// only if the socket itself is gone.
async fn rest_after(cause: io::Error, supervisor: &ReceiverSupervisor) {
    let is_final =
        matches!(cause.raw_os_error(), Some(libc::EBADF | libc::EINVAL | libc::ENOTSOCK));
    let error = Error::io("accept a connection", cause);
    supervisor.note(|stats| &mut stats.failed_connections, format_args!("{error}"));
    if is_final {
        supervisor.context.fail(error.with_kind(ErrorKind::ReceiverFailed));
    }
    supervisor.context.runtime.sleep(ACCEPT_RETRY_DELAY).await;
}
