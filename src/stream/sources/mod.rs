//! The built-in receivers.

mod client;
mod intake;
mod listener;
mod reader;
mod socket;

pub use self::client::TcpClientReceiver;
pub use self::listener::TcpListenerReceiver;
pub use self::reader::ReaderReceiver;
