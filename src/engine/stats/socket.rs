//! Showing a persistent store's statistics to another process on the same host.
//!
//! For each of its folders, the engine listens on an abstract Unix socket that is named after the
//! folder's inode. That leaves no file behind, works on a full disk, and costs nothing unasked. The
//! engine never reads from it: it writes one JSON object to a peer that it trusts, and hangs up.

use std::io::{self, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{self, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt::{self, Timeout};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::gather::gather;
use crate::io::STORE_FOLDER;
use crate::shard::Shared;
use crate::{Error, ErrorKind, Result, Stats};

/// How long either side waits for the other.
const TIMEOUT: Duration = Duration::from_secs(10);

const RETRY_AFTER: Duration = Duration::from_secs(1);

/// Above what the most shards and directories need.
const MAX_ANSWER_BYTES: u64 = 64 << 20;

impl Stats {
    /// Asks the engine that has the persistent store in `dir` open, in any process, for its
    /// statistics. `None` means that no engine has it open, or none in this network namespace.
    ///
    /// The caller must be root or the engine's user. It gives up on an engine that is silent for ten
    /// seconds, and never opens or locks the store.
    ///
    /// ```
    /// use blockyard::{Config, Stats, StorageLevel, SyncMode, blocking::Engine};
    ///
    /// # let dir = tempfile::tempdir()?;
    /// let engine = Engine::open(Config::new().dir(dir.path()).persistent(SyncMode::Always))?;
    /// engine.put("block", "bytes", StorageLevel::DiskOnly)?;
    /// assert_eq!(Stats::of_running(dir.path())?.map(|stats| stats.blocks()), Some(1));
    /// # Ok::<(), blockyard::BoxError>(())
    /// ```
    pub fn of_running(dir: impl AsRef<Path>) -> Result<Option<Self>> {
        use io::ErrorKind::{ConnectionRefused, NotADirectory, NotFound, WouldBlock};
        let folder = dir.as_ref().join(STORE_FOLDER);
        let failure = |kind, message: &str| Err(Error::new(kind, message).at(&folder));
        match ask(&folder) {
            Err(cause) if matches!(cause.kind(), NotFound | NotADirectory | ConnectionRefused) => {
                Ok(None)
            }
            Err(cause) if cause.kind() == WouldBlock => {
                failure(ErrorKind::InUse, "the store is in use by an engine that does not answer")
            }
            Err(cause) => Err(Error::io("ask the store's engine", cause).at(&folder)),
            Ok(answer) if answer.is_empty() => failure(
                ErrorKind::InUse,
                "the store is in use by an engine that is stopping, or that another user runs",
            ),
            Ok(answer) => serde_json::from_slice(&answer).map(Some).map_err(|cause| {
                let message = "cannot read the engine's statistics; it may be another release";
                Error::new(ErrorKind::Unsupported, message).caused_by(cause).at(&folder)
            }),
        }
    }
}

fn ask(folder: &Path) -> io::Result<Vec<u8>> {
    let (family, flags) = (AddressFamily::UNIX, SocketFlags::CLOEXEC);
    let socket = rustix::net::socket_with(family, SocketType::STREAM, flags, None)?;
    // The first of these limits the wait to connect, which std cannot.
    sockopt::set_socket_timeout(&socket, Timeout::Send, Some(TIMEOUT))?;
    sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT))?;
    rustix::net::connect(&socket, &SocketAddrUnix::new_abstract_name(name(folder)?.as_bytes())?)?;
    // Anyone can bind an abstract name.
    let peer = sockopt::socket_peercred(&socket)?.uid.as_raw();
    if !is_trusted(peer) && peer != folder.metadata()?.uid() {
        let message = format!("user {peer} answers for it, and does not own it");
        return Err(io::Error::new(io::ErrorKind::PermissionDenied, message));
    }
    let mut answer = Vec::new();
    match net::UnixStream::from(socket).take(MAX_ANSWER_BYTES).read_to_end(&mut answer) {
        // The engine has stopped before it accepted the connection.
        Err(cause) if cause.kind() == io::ErrorKind::ConnectionReset => Ok(Vec::new()),
        outcome => outcome.map(|_| answer),
    }
}

/// Binds the socket of `folder` now, and gives the task that answers on it for ever.
pub(crate) fn serve(folder: PathBuf, shared: Arc<Shared>) -> impl Future<Output = ()> {
    let mut listener = listen(&folder);
    if let Err(error) = &listener {
        tracing::warn!(?folder, %error, "other processes cannot see this store's statistics");
    }
    async move {
        loop {
            let Ok(bound) = &listener else {
                // A child that the last engine's process forked holds the name until it execs.
                sleep(RETRY_AFTER).await;
                listener = listen(&folder);
                continue;
            };
            match bound.accept().await {
                Ok((peer, _)) => drop(timeout(TIMEOUT, answer(peer, &shared)).await),
                Err(_) => sleep(RETRY_AFTER).await,
            }
        }
    }
}

fn listen(folder: &Path) -> io::Result<UnixListener> {
    let listener = net::UnixListener::bind_addr(&SocketAddr::from_abstract_name(name(folder)?)?)?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

async fn answer(mut peer: UnixStream, shared: &Shared) -> io::Result<()> {
    if !is_trusted(peer.peer_cred()?.uid()) {
        return Ok(());
    }
    peer.write_all(&serde_json::to_vec(&gather(shared).await?)?).await
}

fn is_trusted(user: u32) -> bool {
    user == 0 || user == rustix::process::geteuid().as_raw()
}

fn name(folder: &Path) -> io::Result<String> {
    let metadata = folder.metadata()?;
    Ok(format!("blockyard/stats/{}/{}", metadata.dev(), metadata.ino()))
}
