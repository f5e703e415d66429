//! The receiver that connects to a server.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;
use std::{io, thread};

use futures_lite::future::or;
use futures_util::FutureExt;
use tokio::net::TcpStream;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::socket::SocketReader;
use crate::BoxError;
use crate::stream::{Exit, Framing, Receiver, ReceiverSupervisor};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Connects to a TCP server and reads its records, as Spark's `socketTextStream` does. It connects
/// again whenever the connection is refused, reset or closed.
///
/// ```
/// # use blockyard::{Config, Engine};
/// use std::{io::Write, net::TcpListener};
/// use blockyard::stream::{ReceiverTracker, TcpClientReceiver};
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// let server = TcpListener::bind("127.0.0.1:0")?;
/// let client = TcpClientReceiver::new(server.local_addr()?);
/// let (_tracker, mut batches) = ReceiverTracker::builder().receiver(client).start(&engine).await?;
/// server.accept()?.0.write_all(b"hello\n")?;
/// assert_eq!(batches.recv().await?.expect("a line was sent").records(), 1);
/// # Ok(()) }
/// ```
#[derive(Debug)]
#[must_use]
pub struct TcpClientReceiver {
    address: String,
    framing: Framing,
}

impl TcpClientReceiver {
    /// A receiver of lines from `address`, as `host:port`. The host is looked up at each attempt.
    pub fn new(address: impl ToString) -> Self {
        Self { address: address.to_string(), framing: Framing::Lines }
    }

    /// How the server's bytes divide into records.
    pub fn framing(self, framing: Framing) -> Self {
        Self { framing, ..self }
    }
}

impl Receiver for TcpClientReceiver {
    const STOPS_ITSELF: bool = true;

    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        let peer = format!("{:?}", self.address);
        let connect = async { timeout(CONNECT_TIMEOUT, connect(&self.address)).await? };
        let socket = match or(supervisor.stopping().map(|()| None), connect.map(Some)).await {
            None => return Ok(Exit::Finished),
            Some(Ok(socket)) => socket,
            Some(Err(cause)) if cause.kind() == io::ErrorKind::InvalidInput => {
                return Ok(Exit::Failed(format!("{peer} is not a host:port: {cause}").into()));
            }
            Some(Err(cause)) => return Err(format!("cannot connect to {peer}: {cause}").into()),
        };
        let reader =
            SocketReader::new(supervisor.clone(), supervisor.generator.clone(), self.framing);
        match reader.read(socket, &peer).await {
            Ok(()) => Ok(Exit::Restart),
            Err(cause) => Err(format!("the connection to {peer} failed: {cause}").into()),
        }
    }
}

async fn connect(address: &str) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(&resolve(address).await?[..]).await?;
    // The kernel can give a local socket the very port that it connects to, and the socket is then
    // connected to itself.
    match (socket.local_addr(), socket.peer_addr()) {
        (Ok(local), Ok(peer)) if local == peer => Err(io::ErrorKind::ConnectionRefused.into()),
        _ => Ok(socket),
    }
}

/// The look-up has a thread of its own, because tokio's pool panics if it is refused one.
async fn resolve(address: &str) -> io::Result<Vec<SocketAddr>> {
    if let Ok(address) = address.parse() {
        return Ok(vec![address]);
    }
    let (address, (answer, answered)) = (address.to_owned(), oneshot::channel());
    let look_up = move || drop(answer.send(address.to_socket_addrs().map(Vec::from_iter)));
    thread::Builder::new().name("blockyard-dns".to_owned()).spawn(look_up)?;
    answered.await.map_err(io::Error::other)?
}
