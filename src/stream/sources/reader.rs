//! The receiver for anything that implements `Read`.

use std::io::{self, Read};
use std::sync::mpsc as std_mpsc;
use std::time::Duration;
use std::{fmt, thread};

use bytes::Bytes;
use futures_lite::future::or;
use futures_util::FutureExt;
use tokio::sync::mpsc;

use super::intake::Intake;
use super::{READ_RETRY_DELAY, is_passing};
use crate::stream::{Exit, Framing, Receiver, ReceiverSupervisor};
use crate::{BoxError, Error};

/// The size of one read. It is small enough to stay in a core's cache while it is scanned and
/// copied into its block.
const READ_BYTES: usize = 256 << 10;

/// One is being filled while the other is emptied.
const BUFFERS: usize = 2;

/// How long a stop waits for a read that is under way. On a quiet pipe it might never return.
const LAST_READ_WAIT: Duration = Duration::from_millis(100);

/// A stop still makes this many reads. That empties the largest pipe, whose writer believes that
/// those bytes were delivered.
const LAST_READS: usize = (1 << 20) / READ_BYTES;

/// A buffer, and how much of it a read has filled.
type Filled = io::Result<(Box<[u8]>, usize)>;

/// Reads records from stdin, a file or any other reader, on a thread of its own. It finishes at the
/// end of the input, and a failed read fails the streams.
///
/// A stop does not wait for a read that blocks: the thread ends when that read returns.
#[must_use]
pub struct ReaderReceiver {
    reader: Option<Box<dyn Read + Send>>,
    framing: Framing,
}

impl ReaderReceiver {
    /// A receiver of `reader`'s lines.
    pub fn new(reader: impl Read + Send + 'static) -> Self {
        Self { reader: Some(Box::new(reader)), framing: Framing::Lines }
    }

    /// How the reader's bytes divide into records.
    pub fn framing(self, framing: Framing) -> Self {
        Self { framing, ..self }
    }

    async fn read(
        &mut self,
        supervisor: &ReceiverSupervisor,
        intake: &mut Intake<'_>,
    ) -> Result<(), BoxError> {
        let Some(reader) = self.reader.take() else { return Ok(()) };
        let ((emptied, to_fill), (fill, mut filled)) =
            (std_mpsc::channel(), mpsc::channel(BUFFERS));
        (0..BUFFERS).try_for_each(|_| emptied.send(vec![0; READ_BYTES].into()))?;
        let thread = thread::Builder::new().name("blockyard-read".to_owned());
        let spawned = thread.spawn(move || fill_buffers(reader, to_fill, fill));
        spawned.map_err(|cause| Error::io("start a thread", cause))?;

        let mut last_reads = 0;
        let given_up = async || {
            supervisor.stopping().await;
            supervisor.context.runtime.sleep(LAST_READ_WAIT).await;
            None
        };
        while let Some(read) = or(filled.recv().map(Some), given_up()).await {
            let (buffer, len) = read.ok_or("the reader panicked")??;
            if len == 0 {
                let is_whole = intake.finish().await?;
                return if is_whole { Ok(()) } else { Err("it ends within a record".into()) };
            }
            let buffer = Bytes::from(buffer);
            intake.feed(&buffer.slice(..len)).await?;
            intake.room().await;
            last_reads += usize::from(supervisor.context.stopping.is_raised());
            if last_reads <= LAST_READS {
                let _ = emptied.send(Vec::from(buffer).into());
            }
        }
        Ok(())
    }
}

impl Receiver for ReaderReceiver {
    const STOPS_ITSELF: bool = true;

    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        let mut intake = Intake::new(supervisor, &supervisor.generator, self.framing, "the input");
        let outcome = self.read(supervisor, &mut intake).await;
        intake.close().await;
        Ok(outcome.map_or_else(Exit::Failed, |()| Exit::Finished))
    }
}

fn fill_buffers(
    mut reader: impl Read,
    to_fill: std_mpsc::Receiver<Box<[u8]>>,
    filled: mpsc::Sender<Filled>,
) {
    for mut buffer in to_fill {
        let read = loop {
            match reader.read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) if is_passing(&error) && !filled.is_closed() => {
                    thread::sleep(READ_RETRY_DELAY);
                }
                read => break read,
            }
        };
        // A terminal would wait for more input after its end.
        let is_last = !matches!(read, Ok(1..));
        if filled.blocking_send(read.map(|len| (buffer, len))).is_err() || is_last {
            return;
        }
    }
}

impl fmt::Debug for ReaderReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ReaderReceiver").field("framing", &self.framing).finish_non_exhaustive()
    }
}
