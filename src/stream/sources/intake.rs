//! One connection's bytes into a generator, with its bad records counted.

use bytes::{Bytes, BytesMut};

use crate::BoxError;
use crate::stream::deframer::{Deframer, Frame};
use crate::stream::{BlockGenerator, Framing, ReceiverSupervisor};

/// Dropping it within a record counts that record as cut off.
pub(super) struct Intake<'a> {
    outlet: Outlet<'a>,
    deframer: Deframer,
    is_settled: bool,
}

struct Outlet<'a> {
    supervisor: &'a ReceiverSupervisor,
    generator: &'a BlockGenerator,
    /// Names the connection in warnings.
    source: &'a str,
    limit: usize,
}

impl<'a> Intake<'a> {
    pub fn new(
        supervisor: &'a ReceiverSupervisor,
        generator: &'a BlockGenerator,
        framing: Framing,
        source: &'a str,
    ) -> Self {
        let limit = supervisor.context.settings.max_record_bytes;
        supervisor.count(|stats| stats.connections += 1);
        let outlet = Outlet { supervisor, generator, source, limit };
        Self { outlet, deframer: Deframer::new(framing, limit), is_settled: false }
    }

    /// Starts `buffer` with the record that is incomplete. It must then be fed, whatever is read.
    pub fn resume_in(&mut self, buffer: &mut BytesMut) {
        self.deframer.take_back(buffer);
    }

    /// After an error the connection must be closed.
    pub async fn feed(&mut self, source: &Bytes) -> Result<(), BoxError> {
        let mut bytes = &source[..];
        while let Some(frame) = self.deframer.next(&mut bytes) {
            self.outlet.accept(frame, source).await.inspect_err(|_| self.is_settled = true)?;
        }
        Ok(())
    }

    /// The input has ended cleanly.
    pub async fn finish(&mut self) -> Result<(), BoxError> {
        self.is_settled = true;
        match self.deframer.finish() {
            Some(frame) => self.outlet.accept(frame, &Bytes::new()).await,
            None => Ok(()),
        }
    }
}

impl Outlet<'_> {
    async fn accept(&self, frame: Frame<'_>, read: &Bytes) -> Result<(), BoxError> {
        let Self { supervisor, source, limit, .. } = self;
        match frame {
            Frame::Records(run) => self.generator.add_run(run, read).await?,
            Frame::LongLine => supervisor.note(
                |stats| &mut stats.oversized_records,
                format_args!("skipped a line from {source}: it is longer than {limit} bytes"),
            ),
            Frame::CutOff => self.note_cut_off(),
            Frame::BadPrefix(len) => {
                supervisor.count(|stats| stats.oversized_records += 1);
                return Err(format!("a length prefix of {len} bytes; the limit is {limit}").into());
            }
        }
        Ok(())
    }

    fn note_cut_off(&self) {
        self.supervisor.note(
            |stats| &mut stats.cut_off_records,
            format_args!("dropped the last record from {}: it is incomplete", self.source),
        );
    }
}

impl Drop for Intake<'_> {
    fn drop(&mut self) {
        if !self.is_settled && self.deframer.is_within_record() {
            self.outlet.note_cut_off();
        }
        self.outlet.supervisor.count(|stats| stats.connections -= 1);
    }
}
