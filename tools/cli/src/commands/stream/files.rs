//! Each batch as a file, which appears whole and replaces nothing.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result};
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};
use rustix::io::Errno;
use rustix::process::umask;
use tempfile::TempPath;

use super::lines::Lines;

const CHUNK_BYTES: usize = 256 << 10;

/// The only way for a plain user to give an unnamed file a name.
const OWN_DESCRIPTORS: &str = "/proc/self/fd";

pub struct Files {
    dir: PathBuf,
    /// With the umask applied, which kernels before 6.0 can leave out for an unnamed file.
    mode: Mode,
}

/// It has no name until it is whole, so a crash leaves nothing. Where that cannot be done, it has a
/// hidden one.
struct Draft {
    file: File,
    hidden: Option<TempPath>,
}

impl Files {
    /// No other thread may be creating files, since the umask is read by changing it.
    pub fn new(dir: &Path) -> Result<Self> {
        let mask = umask(Mode::from_raw_mode(0o077));
        umask(mask);
        create_durably(dir).with_context(|| format!("cannot use {dir:?} for the batches"))?;
        Ok(Self { dir: dir.to_owned(), mode: Mode::from_raw_mode(0o666) - mask })
    }

    /// Gives the number of lines whose blocks are gone.
    pub fn write(&self, lines: &Lines<'_>) -> Result<u64> {
        // The name is the same if the batch comes again after a crash. The block's number keeps it
        // apart from a batch of the same millisecond that another store has written here.
        let time = lines.batch.time().duration_since(UNIX_EPOCH)?.as_millis();
        let number = lines.batch.blocks().first().map_or(0, |block| block.number());
        let stem = format!("batch-{time:013}-{number:016}");
        let write = || {
            let draft = self.draft(&stem)?;
            let mut out = BufWriter::with_capacity(CHUNK_BYTES, &draft.file);
            let lost =
                lines.for_each(|line| out.write_all(line).and_then(|()| out.write_all(b"\n")))?;
            out.into_inner().map_err(io::IntoInnerError::into_error)?.sync_all()?;
            self.publish(draft, &stem)?;
            sync_dir(&self.dir)?;
            anyhow::Ok(lost)
        };
        write().with_context(|| format!("cannot write {:?}", self.path(&stem, 0)))
    }

    fn path(&self, stem: &str, taken: u64) -> PathBuf {
        self.dir.join(if taken == 0 {
            format!("{stem}.txt")
        } else {
            format!("{stem}_{taken}.txt")
        })
    }

    fn draft(&self, stem: &str) -> io::Result<Draft> {
        if Path::new(OWN_DESCRIPTORS).exists() {
            let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
            match rustix::fs::open(&self.dir, flags, self.mode) {
                Err(Errno::OPNOTSUPP | Errno::ISDIR | Errno::INVAL) => {}
                unnamed => return Ok(Draft { file: unnamed?.into(), hidden: None }),
            }
        }
        let name = format!(".{stem}.txt.part");
        // A crash can have left it. If it stays, creating it says so.
        let _ = fs::remove_file(self.dir.join(&name));
        let permissions = fs::Permissions::from_mode(self.mode.as_raw_mode());
        let mut builder = tempfile::Builder::new();
        builder.prefix(&name).rand_bytes(0).permissions(permissions);
        let (file, hidden) = builder.tempfile_in(&self.dir)?.into_parts();
        Ok(Draft { file, hidden: Some(hidden) })
    }

    /// Takes the first of the batch's names that is free, unless an earlier one has these very bytes.
    fn publish(&self, mut draft: Draft, stem: &str) -> io::Result<()> {
        for path in (0..).map(|taken| self.path(stem, taken)) {
            match draft.link(&path) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                linked => return linked,
            }
            if let Some(copy) = draft.copy_at(&path)? {
                return copy.sync_all();
            }
        }
        Ok(())
    }
}

impl Draft {
    fn link(&mut self, path: &Path) -> io::Result<()> {
        let Some(hidden) = self.hidden.take() else {
            let unnamed = format!("{OWN_DESCRIPTORS}/{}", self.file.as_raw_fd());
            return Ok(linkat(CWD, unnamed, CWD, path, AtFlags::SYMLINK_FOLLOW)?);
        };
        hidden.persist_noclobber(path).map_err(|refused| {
            self.hidden = Some(refused.path);
            refused.error
        })
    }

    /// The file at `path`, if it has the same bytes.
    fn copy_at(&self, path: &Path) -> io::Result<Option<File>> {
        let (len, found) = (self.file.metadata()?.len(), fs::symlink_metadata(path)?);
        if !found.is_file() || found.len() != len {
            return Ok(None);
        }
        let other = File::open(path)?;
        for offset in (0..len).step_by(CHUNK_BYTES) {
            let chunk = |file: &File| {
                let mut bytes = vec![0; (len - offset).min(CHUNK_BYTES as u64) as usize];
                file.read_exact_at(&mut bytes, offset).map(|()| bytes)
            };
            if chunk(&self.file)? != chunk(&other)? {
                return Ok(None);
            }
        }
        Ok(Some(other))
    }
}

/// Whether a batch's file or its draft could have this name.
pub fn is_batch_name(name: &OsStr) -> bool {
    let name = name.to_string_lossy();
    let name = name.trim_start_matches('.').trim_end_matches(".part");
    name.starts_with("batch-") && name.ends_with(".txt")
}

/// The store forgets a batch once it is in a file, so the way to that file must be durable too.
fn create_durably(dir: &Path) -> io::Result<()> {
    let dir = std::path::absolute(dir)?;
    let missing = dir.ancestors().take_while(|path| !path.exists()).count();
    fs::create_dir_all(&dir)?;
    dir.ancestors().skip(1).take(missing).try_for_each(sync_dir)
}

fn sync_dir(dir: &Path) -> io::Result<()> {
    match rustix::fs::fsync(File::open(dir)?) {
        // Some network filesystems have no such thing.
        Err(Errno::INVAL) => Ok(()),
        synced => Ok(synced?),
    }
}
