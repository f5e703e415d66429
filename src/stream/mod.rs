//! Incoming streams into blocks into micro-batches: Spark Streaming's receiver path.
//!
//! A [`Receiver`] hands records to its [`ReceiverSupervisor`]. A [`BlockGenerator`] cuts them into
//! blocks, stores each on the shard that owns its id, and reports it to the [`ReceiverTracker`]. At
//! each batch interval the tracker gives the reported blocks to one [`Batch`], which the consumer
//! reads and then acknowledges.
//!
//! ```
//! use blockyard::stream::{ReaderReceiver, ReceiverTracker};
//! use blockyard::{Config, Engine};
//!
//! # #[tokio::main] async fn main() -> blockyard::Result<()> {
//! let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
//! let input = ReaderReceiver::new(&b"one\ntwo\r\nthree"[..]);
//! let (_tracker, mut batches) = ReceiverTracker::builder().receiver(input).start(&engine).await?;
//!
//! let mut letters = 0;
//! while let Some(batch) = batches.recv().await? {
//!     for block in batch.blocks() {
//!         letters += batch.read(block).await?.iter().map(<[u8]>::len).sum::<usize>();
//!     }
//!     batch.ack().await?;
//! }
//! assert_eq!(letters, 11);
//! engine.stop().await
//! # }
//! ```

mod backlog;
mod batch;
mod block;
mod builder;
mod context;
mod deframer;
mod framing;
#[cfg(any(test, fuzzing))]
pub(crate) mod fuzz;
mod generator;
mod input;
mod limiter;
mod names;
mod partial_usage;
mod partials;
mod pid;
mod position;
mod pusher;
mod receiver;
pub(crate) mod runtime;
mod settings;
mod signal;
mod sources;
mod store;
mod supervisor;
#[cfg(test)]
mod tests;
mod tracker;

pub use self::batch::{Batch, Batches, BlockingBatches};
pub use self::block::BlockInfo;
pub use self::builder::Builder;
pub use self::framing::{Framing, RecordIter, Records};
pub use self::generator::{BlockGenerator, BlockGeneratorListener, GeneratorState};
pub use self::pid::PidRateEstimator;
pub use self::receiver::{Exit, Receiver};
pub use self::sources::{FileReceiver, ReaderReceiver, TcpClientReceiver, TcpListenerReceiver};
pub use self::supervisor::ReceiverSupervisor;
pub use self::tracker::ReceiverTracker;
pub use crate::stats::{InputStats, StreamStats, WaitReason};

/// The most that one push carries, and so the largest record and the largest block: 64 MiB.
pub const MAX_PUSH_BYTES: usize = 64 << 20;
