//! The trait for a source of records.

use super::ReceiverSupervisor;
use crate::BoxError;

/// A source of records.
///
/// ```
/// use blockyard::BoxError;
/// use blockyard::stream::{Exit, Receiver, ReceiverSupervisor};
///
/// struct Countdown(u32);
///
/// impl Receiver for Countdown {
///     async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
///         while self.0 > 0 {
///             supervisor.push(self.0.to_string()).await?;
///             self.0 -= 1;
///         }
///         Ok(Exit::Finished)
///     }
/// }
/// ```
pub trait Receiver: Send + 'static {
    /// By default a stop drops the future of [`receive`](Self::receive). A receiver that would lose
    /// records that way sets this, and returns by itself after
    /// [`stopping`](ReceiverSupervisor::stopping).
    const STOPS_ITSELF: bool = false;

    /// Pushes records until the source ends. After an error it is called again, once the records
    /// pushed so far are stored and the restart delay has passed.
    ///
    /// It runs on a shard's thread: it may use tokio's timers and sockets, and must not block.
    fn receive(
        &mut self,
        supervisor: &ReceiverSupervisor,
    ) -> impl Future<Output = Result<Exit, BoxError>>;
}

/// What follows the end of [`Receiver::receive`].
#[derive(Debug)]
#[non_exhaustive]
pub enum Exit {
    /// The input has ended for now. Start again after the restart delay.
    Restart,
    /// The input has ended for good. Once every receiver has finished, so do the batches.
    Finished,
    /// Starting again would not help. Stop all streams, and end the batches with this error.
    Failed(BoxError),
}
