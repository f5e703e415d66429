//! Reading one TCP connection on a shard's thread.

use std::time::Duration;
use std::{io, mem};

use bytes::{BufMut, BytesMut};
use futures_lite::future::or;
use futures_util::FutureExt;
use rustix::net::sockopt;
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::intake::Intake;
use super::{READ_RETRY_DELAY, is_passing};
use crate::BoxError;
use crate::stream::generator::FIRST_CAPACITY;
use crate::stream::{BlockGenerator, Framing, ReceiverSupervisor};

/// The most that a stop still reads from a connection: more than Linux buffers at its two ends.
const DRAIN_BYTES: usize = 64 << 20;

/// The silence that ends a connection at a stop. It outlasts a retransmission on a local network.
const DRAIN_SILENCE: Duration = Duration::from_millis(300);

/// How long a stop waits in all for a peer that goes on sending.
const DRAIN_WAIT: Duration = Duration::from_secs(1);

/// Silence after which the kernel checks that the peer is still there, and how often it then asks.
const KEEPALIVE_IDLE: Duration = Duration::from_secs(60);
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// Reads are this short while unfinished records exceed their bound, because each may add to them.
const SHORT_READ_BYTES: usize = 16 << 10;

/// Reads the connections of one core.
pub(super) struct SocketReader {
    pub supervisor: ReceiverSupervisor,
    generator: BlockGenerator,
    framing: Framing,
    /// Connections share this buffer, and take it only when they have bytes waiting, so a silent
    /// one needs none.
    buffer: Mutex<BytesMut>,
}

impl SocketReader {
    pub fn new(
        supervisor: ReceiverSupervisor,
        generator: BlockGenerator,
        framing: Framing,
    ) -> Self {
        Self { supervisor, generator, framing, buffer: Mutex::default() }
    }

    /// Reads until the peer ends, or until the streams stop and what is on its way has come.
    pub async fn read(&self, socket: TcpStream, peer: &str) -> Result<(), BoxError> {
        // A host that refuses the probes can still receive.
        let _ = sockopt::set_socket_keepalive(&socket, true);
        let _ = sockopt::set_tcp_keepidle(&socket, KEEPALIVE_IDLE);
        let _ = sockopt::set_tcp_keepintvl(&socket, KEEPALIVE_INTERVAL);
        let mut intake = Intake::new(&self.supervisor, &self.generator, self.framing, peer);
        let outcome = self.read_all(&socket, &mut intake).await;
        intake.close().await;
        outcome
    }

    async fn read_all(&self, socket: &TcpStream, intake: &mut Intake<'_>) -> Result<(), BoxError> {
        let stopping = || self.supervisor.stopping().map(|()| None);
        while let Some(ready) = or(stopping(), socket.readable().map(Some)).await {
            ready?;
            if self.read_once(socket, intake).await? == Some(0) {
                return Ok(());
            }
        }
        self.drain(socket, intake).await
    }

    /// An empty socket is not the end: what the peer has written may still be in its own kernel.
    /// Time spent held back by the consumer does not count against the peer.
    async fn drain(&self, socket: &TcpStream, intake: &mut Intake<'_>) -> Result<(), BoxError> {
        let (mut drained, mut waited) = (0, Duration::ZERO);
        while drained < DRAIN_BYTES && waited < DRAIN_WAIT {
            let start = Instant::now();
            let Ok(ready) = timeout(DRAIN_SILENCE, socket.readable()).await else { break };
            ready?;
            waited += start.elapsed();
            match self.read_once(socket, intake).await? {
                Some(0) => break,
                len => drained += len.unwrap_or(0),
            }
        }
        Ok(())
    }

    /// The number of bytes read, which is 0 at the end, or `None` if none were waiting.
    async fn read_once(
        &self,
        socket: &TcpStream,
        intake: &mut Intake<'_>,
    ) -> Result<Option<usize>, BoxError> {
        let mut buffer = self.buffer.lock().await;
        if buffer.capacity() == 0 {
            *buffer = self.generator.spare_buffer();
        }
        intake.resume_in(&mut buffer);
        let room = match self.supervisor.context.partials.is_over_bound() {
            true => SHORT_READ_BYTES,
            false => FIRST_CAPACITY - buffer.len(),
        };
        let outcome = socket.try_read_buf(&mut (&mut *buffer).limit(room));
        let bytes = mem::take(&mut *buffer).freeze();
        intake.feed(&bytes).await?;
        // The buffer cannot be reused if it has become a block.
        *buffer = bytes.try_into_mut().unwrap_or_default();
        buffer.clear();
        if matches!(outcome, Ok(0)) {
            return Ok(intake.finish().await.map(|_| Some(0))?);
        }
        drop(buffer);
        let len = match outcome {
            Ok(len) => len,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
            Err(error) if is_passing(&error) => {
                sleep(READ_RETRY_DELAY).await;
                return Ok(None);
            }
            Err(error) => return Err(error.into()),
        };
        intake.room().await;
        // A peer that never pauses must not keep the shard, its timers and other sockets waiting.
        tokio::task::yield_now().await;
        Ok(Some(len))
    }
}
