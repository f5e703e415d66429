//! The receiver that follows files, through rotations and restarts.
//!
//! It works in passes, on a thread of its own. A `survey` lists the files, the `roster` recognises
//! them by their `bookmark`s, and `lines` pushes what is new together with the bookmark that follows
//! it. It uses only the public methods of its supervisor.
//!
//! Files change during a pass, so two rules hold. Nothing is concluded about a file that is missing,
//! and nothing is read from one that is new, until a survey that began after that was noticed. And
//! bytes count as read only if the file still fits its bookmark afterwards.

mod adoption;
mod bookmark;
mod followed;
mod follower;
mod lines;
mod opener;
mod pattern;
mod roster;
mod rotation;
mod status;
mod survey;

use std::fs::Metadata;
use std::future::pending;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::{fmt, thread};

use futures_lite::future::or;
use tokio::sync::oneshot;

use self::follower::Follower;
use self::pattern::Pattern;
use crate::stream::{Exit, Receiver, ReceiverSupervisor};
use crate::{BoxError, Error, Result};

type Exclusion = dyn Fn(&Path, &Metadata) -> bool + Send + Sync;

/// Reads the lines of the files that match some patterns, from their start and as they grow, and
/// finds new files. It follows rotation by renaming and by copying and truncating.
///
/// On a persistent store each line is in exactly one batch, in its file's order, across crashes and
/// outages. A block has lines of one file, and its [metadata](crate::stream::BlockInfo::metadata)
/// is the path that matched. Compressed and unreadable files are skipped, with a `tracing` warning.
///
/// ```
/// # use blockyard::{Config, Engine};
/// use blockyard::stream::{FileReceiver, ReceiverTracker};
///
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let engine = Engine::open(Config::new().dir(std::env::temp_dir()).scratch()).await?;
/// # let dir = tempfile::tempdir()?;
/// # let logs = dir.path().display();
/// std::fs::write(format!("{logs}/app.log"), "started\n")?;
/// let files = FileReceiver::new([format!("{logs}/*.log")])?;
/// let builder = ReceiverTracker::builder().named_receiver("logs", files);
/// let (_tracker, mut batches) = builder.start(&engine).await?;
///
/// let batch = batches.recv().await?.expect("the file has a line");
/// assert!(batch.blocks()[0].metadata().is_some_and(|path| path.ends_with(b"/app.log")));
/// # Ok(()) }
/// ```
#[derive(Clone)]
#[must_use]
pub struct FileReceiver {
    patterns: Vec<Pattern>,
    exclusions: Vec<Arc<Exclusion>>,
}

impl FileReceiver {
    /// A receiver of the files that match any of `patterns`. As in a shell, `*`, `?` and `[a-z]`
    /// match within a name but not a leading dot, and `**` matches any depth of directories. A
    /// relative pattern starts at the directory that is current now.
    pub fn new(patterns: impl IntoIterator<Item: AsRef<str>>) -> Result<Self> {
        let patterns = patterns.into_iter().map(|text| Pattern::new(text.as_ref()));
        match patterns.collect::<Result<Vec<_>>>()? {
            patterns if patterns.is_empty() => Err(Error::invalid_config("no pattern was given")),
            patterns => Ok(Self { patterns, exclusions: Vec::new() }),
        }
    }

    /// Leaves out the files that `is_excluded` picks, such as the consumer's own output. It gets
    /// each path with its symbolic links resolved. The files of stores are always left out.
    pub fn exclude(
        mut self,
        is_excluded: impl Fn(&Path, &Metadata) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.exclusions.push(Arc::new(is_excluded));
        self
    }

    fn describe(&self) -> String {
        let patterns: Vec<_> =
            self.patterns.iter().map(|it| format!("{:?}", it.as_path())).collect();
        patterns.join(" or ")
    }
}

impl Receiver for FileReceiver {
    const STOPS_ITSELF: bool = true;

    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        let ((running, stop), (end, ended)) = (mpsc::channel(), oneshot::channel());
        let (files, own) = (self.clone(), supervisor.clone());
        let follow = move || {
            let outcome = Follower::new(&files, &own, stop).and_then(Follower::run);
            // The supervisor holds the engine, which must be free once the streams have finished.
            drop(own);
            let _ = end.send(outcome);
        };
        let spawned = thread::Builder::new().name("blockyard-files".to_owned()).spawn(follow);
        spawned.map_err(|cause| Error::io("start a thread", cause))?;
        let tell_of_stop = async {
            supervisor.stopping().await;
            drop(running);
            pending().await
        };
        Ok(match or(ended, tell_of_stop).await {
            Ok(Ok(())) => Exit::Finished,
            Ok(Err(error)) => Exit::Failed(error.into()),
            Err(_) => Exit::Failed("the thread that reads the files panicked".into()),
        })
    }
}

impl fmt::Debug for FileReceiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "FileReceiver({})", self.describe())
    }
}
