//! The one error type, sorted by what the caller should do.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, io};

use crate::BlockId;

/// The result of an engine operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Any error from a caller's own code.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What went wrong, in terms of what to do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An id, range or call is wrong. Fix the request; nothing was changed.
    InvalidInput,
    /// A setting or directory is wrong. Fix the configuration; nothing was changed.
    InvalidConfig,
    /// The read is larger than [`Config::max_get_size`](crate::Config::max_get_size). Use a reader.
    /// At the end of a stream's batches: a record was over the limit, and was skipped.
    TooLarge,
    /// The shard's queue is full. Try again, or use a call that waits.
    Busy,
    /// A memory-only block found no room. Release blocks, or use a level that includes disk.
    OutOfMemory,
    /// The disk or the quota is full. Free some space and try again.
    DiskFull,
    /// Stored bytes failed their checksum or are missing. Recompute or remove the block.
    Corrupt,
    /// The block exists, but its device cannot be read. Recompute it, or bring the device back.
    Lost,
    /// The operating system failed an operation. A put or remove may or may not have happened.
    Io,
    /// Another engine has the store open. Try again once it has stopped.
    InUse,
    /// There is no store in these directories, and creating one was not allowed.
    NoStore,
    /// The host lacks something that the configuration demands, or the store's format is newer.
    Unsupported,
    /// The engine has stopped. Open a new one.
    Stopped,
    /// A shard panicked, so the engine must be reopened; or a caller's task, loader or serializer did.
    Panicked,
    /// A stream's receiver gave up on its source. Mend the source, and start the streams again.
    ReceiverFailed,
    /// The block holds values of another type, or bytes where values were asked for, or the reverse.
    WrongType,
    /// A value could not be serialized, or bytes could not be read as one. See [`Error::cause`].
    Serialization,
    /// The caller's loader failed. [`Error::cause`] is its error.
    Loader,
    /// A broadcast's piece or a map's output is not there, or no longer. Supply or recompute it.
    Missing,
    /// A broadcast with this id exists. Use another id, or destroy it.
    AlreadyExists,
}

/// A failed operation. Its message is complete: it names the operation, block, file and cause.
///
/// ```
/// use blockyard::{Config, ErrorKind, StorageLevel, blocking::Engine};
///
/// let config = Config::new().dir(std::env::temp_dir()).scratch().memory(1 << 20);
/// let engine = Engine::open(config)?;
/// let error = engine.put("big", vec![0; 2 << 20], StorageLevel::MemoryOnly).unwrap_err();
/// assert_eq!(error.kind(), ErrorKind::OutOfMemory);
/// assert_eq!(error.block().unwrap().as_str(), "big");
/// # Ok::<(), blockyard::Error>(())
/// ```
#[derive(Clone, thiserror::Error)]
#[error("{0}")]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    /// The caller's operation and its block.
    subject: Option<(&'static str, BlockId)>,
    path: Option<PathBuf>,
    cause: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// What to do about this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The block that the failed operation was about.
    pub fn block(&self) -> Option<&BlockId> {
        self.0.subject.as_ref().map(|(_, id)| id)
    }

    /// The file or directory at fault.
    pub fn path(&self) -> Option<&Path> {
        self.0.path.as_deref()
    }

    /// The operating system's error, if it gave one.
    pub fn io_error(&self) -> Option<&io::Error> {
        self.cause()?.downcast_ref()
    }

    /// The error behind this one: the operating system's, a serializer's or a loader's.
    pub fn cause(&self) -> Option<&(dyn std::error::Error + Send + Sync + 'static)> {
        self.0.cause.as_deref()
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Box::new(Details { kind, message, subject: None, path: None, cause: None }))
    }

    pub(crate) fn invalid_input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn invalid_config(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidConfig, message)
    }

    pub(crate) fn corrupt(message: impl Into<String>, path: &Path) -> Self {
        Self::new(ErrorKind::Corrupt, message).at(path)
    }

    /// The operating system could not `action`, a phrase such as "write".
    pub(crate) fn io(action: &str, cause: io::Error) -> Self {
        let kind = match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => ErrorKind::DiskFull,
            _ => ErrorKind::Io,
        };
        Self::new(kind, format!("cannot {action}")).caused_by(cause)
    }

    pub(crate) fn caused_by(mut self, cause: impl Into<BoxError>) -> Self {
        self.0.cause = Some(cause.into().into());
        self
    }

    pub(crate) fn at(mut self, path: &Path) -> Self {
        self.0.path = Some(path.to_owned());
        self
    }

    pub(crate) fn during(
        mut self,
        operation: &'static str,
        id: &(impl AsRef<str> + ?Sized),
    ) -> Self {
        self.0.subject = BlockId::new(id).ok().map(|id| (operation, id));
        self
    }

    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    /// The message, without the file that it names.
    pub(crate) fn reason(&self) -> String {
        Details { path: None, ..*self.0.clone() }.to_string()
    }

    /// Whether it says that a block cannot be read.
    pub(crate) fn is_damage(&self) -> bool {
        matches!(self.kind(), ErrorKind::Corrupt | ErrorKind::Lost)
    }

    /// Whether the host refused this process a descriptor, a thread, memory or a file's size. That says
    /// nothing about the disk.
    pub(crate) fn is_host_limit(&self) -> bool {
        use libc::{EAGAIN, ECANCELED, EFBIG, EINTR, EMFILE, ENFILE, ENOBUFS, ENOMEM};
        let code = self.io_error().and_then(io::Error::raw_os_error);
        matches!(
            code,
            Some(EMFILE | ENFILE | ENOMEM | EAGAIN | EINTR | ECANCELED | ENOBUFS | EFBIG)
        )
    }

    /// Whether the directory or its device caused it, and not a limit on this process.
    pub(crate) fn is_device_fault(&self) -> bool {
        self.kind() == ErrorKind::Io && !self.is_host_limit()
    }

    pub(crate) fn is_os(&self, kind: io::ErrorKind) -> bool {
        self.io_error().is_some_and(|cause| cause.kind() == kind)
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Ids and paths are quoted and escaped, so they cannot steer a terminal or forge a log line.
        if let Some((operation, id)) = &self.subject {
            write!(f, "{operation} of block {id:?}: ")?;
        }
        if let Some(path) = &self.path {
            write!(f, "{path:?}: ")?;
        }
        f.write_str(&self.message)?;
        match &self.cause {
            Some(cause) => write!(f, ": {cause}"),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::InvalidInput | ErrorKind::InvalidConfig | ErrorKind::WrongType => {
                io::ErrorKind::InvalidInput
            }
            ErrorKind::TooLarge => io::ErrorKind::FileTooLarge,
            ErrorKind::Busy => io::ErrorKind::WouldBlock,
            ErrorKind::OutOfMemory => io::ErrorKind::OutOfMemory,
            ErrorKind::DiskFull => io::ErrorKind::StorageFull,
            ErrorKind::Corrupt | ErrorKind::Serialization => io::ErrorKind::InvalidData,
            ErrorKind::InUse => io::ErrorKind::ResourceBusy,
            ErrorKind::AlreadyExists => io::ErrorKind::AlreadyExists,
            ErrorKind::NoStore | ErrorKind::Missing => io::ErrorKind::NotFound,
            ErrorKind::Unsupported => io::ErrorKind::Unsupported,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, error)
    }
}
