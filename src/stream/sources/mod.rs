//! The built-in receivers, which `ReceiverSupervisor` runs like any other.
//!
//! Each owns its socket or reader. A connection stays with one generator, so its records keep their
//! order.

mod client;
mod connections;
mod files;
mod intake;
mod listener;
mod reader;
mod socket;

pub use self::client::TcpClientReceiver;
pub use self::files::FileReceiver;
pub use self::listener::TcpListenerReceiver;
pub use self::reader::ReaderReceiver;

/// The pause after a read that failed for a passing reason.
const READ_RETRY_DELAY: std::time::Duration = std::time::Duration::from_millis(10);

/// Whether a failed read took nothing from its source, and may work in a moment.
fn is_passing(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{Interrupted, OutOfMemory, WouldBlock};
    matches!(error.kind(), Interrupted | OutOfMemory | WouldBlock)
        || error.raw_os_error() == Some(libc::ENOBUFS)
}
