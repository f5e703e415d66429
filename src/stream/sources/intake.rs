//! One connection's bytes into a generator, with its bad records counted.

use bytes::{Bytes, BytesMut};

use crate::stream::deframer::{Deframer, Frame};
use crate::stream::partials::Share;
use crate::stream::{BlockGenerator, Framing, ReceiverSupervisor};
use crate::{Error, Result};

pub(super) struct Intake<'a> {
    supervisor: &'a ReceiverSupervisor,
    generator: &'a BlockGenerator,
    /// Names the connection in warnings.
    source: &'a str,
    deframer: Deframer,
    share: Share<'a>,
}

impl<'a> Intake<'a> {
    pub fn new(
        supervisor: &'a ReceiverSupervisor,
        generator: &'a BlockGenerator,
        framing: Framing,
        source: &'a str,
    ) -> Self {
        supervisor.count(|stats| stats.connections += 1);
        let deframer = Deframer::new(framing, supervisor.context.max_record_bytes);
        let share = Share::new(&supervisor.context, supervisor.stream());
        Self { supervisor, generator, source, deframer, share }
    }

    /// Starts `buffer` with the record that is incomplete. It must then be fed, whatever is read.
    pub fn resume_in(&mut self, buffer: &mut BytesMut) {
        self.deframer.take_back(buffer);
    }

    /// After an error the connection must be closed.
    pub async fn feed(&mut self, source: &Bytes) -> Result<()> {
        let mut bytes = &source[..];
        while let Some(frame) = self.deframer.next(&mut bytes) {
            match frame {
                Frame::Records(run) => self.generator.add_run(run, source).await?,
                Frame::Oversized => self.skip().await,
                Frame::NeedsMiddle => {
                    let middle = self.share.take_back().await;
                    let fail = |error: &Error| self.supervisor.context.fail(error.clone());
                    self.deframer.put_back(&middle.inspect_err(fail)?);
                }
            }
        }
        if self.share.hold(self.deframer.middle()).await {
            self.deframer.forget_middle();
        }
        Ok(())
    }

    /// Waits until more may be fed.
    pub async fn room(&mut self) {
        self.share.room().await;
    }

    /// The input has ended cleanly. Returns whether that was at the end of a record.
    pub async fn finish(&mut self) -> Result<bool> {
        self.feed(&Bytes::from_static(self.deframer.implied_ending())).await?;
        Ok(!self.deframer.is_within_record())
    }

    /// Gives up the record that is incomplete, if there is one.
    pub async fn close(mut self) {
        self.share.discard().await;
        if self.deframer.is_within_record() {
            self.supervisor.note(
                |stats| &mut stats.cut_off_records,
                format_args!("dropped the last record from {}: it is incomplete", self.source),
            );
        }
    }

    async fn skip(&mut self) {
        self.supervisor.skip_record(self.source);
        self.share.discard().await;
    }
}

impl Drop for Intake<'_> {
    fn drop(&mut self) {
        self.supervisor.count(|stats| stats.connections -= 1);
    }
}
