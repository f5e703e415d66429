//! A temporary working directory to run the binary in.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use blockyard::blocking::Engine;
use blockyard::{Config, StorageLevel, SyncMode};
use tempfile::TempDir;
use walkdir::WalkDir;

pub struct Sandbox(TempDir);

/// A finished run of the binary.
pub struct Run(pub Output);

impl Sandbox {
    pub fn new() -> Self {
        // Under the build directory, which is likelier than /tmp to be on a real disk.
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    pub fn path(&self, relative: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(relative)
    }

    /// `line` is split at spaces. The sandbox is also the system's temporary directory.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_blockyard"));
        command.args(line.split(' ')).current_dir(&self.0).env("TMPDIR", self.0.path());
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    /// Runs `script` in a shell, where `blockyard` is the binary and the umask is the usual one.
    pub fn shell(&self, script: &str) -> Run {
        let binaries = Path::new(env!("CARGO_BIN_EXE_blockyard")).parent().unwrap();
        let mut command = Command::new("sh");
        command.args(["-ec", &format!("umask 022; PATH=$0:$PATH; {script}")]).arg(binaries);
        Run(command.current_dir(&self.0).env("TMPDIR", self.0.path()).output().unwrap())
    }

    pub fn run(&self, line: &str) -> Run {
        self.feed(line, b"")
    }

    pub fn feed(&self, line: &str, input: &[u8]) -> Run {
        let mut child = self.command(line).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input).unwrap();
        Run(child.wait_with_output().unwrap())
    }

    pub fn write(&self, relative: impl AsRef<Path>, contents: impl AsRef<[u8]>) {
        let path = self.path(relative);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
    }

    /// Fills the store in `s` through the library, which takes ids that no command line can carry.
    /// Each block holds its own id.
    pub fn store_ids(&self, ids: &[&str]) {
        let config = Config::new().dir(self.path("s")).persistent(SyncMode::OnFlush);
        let engine = Engine::open(config).unwrap();
        for id in ids {
            engine.put(id, id.to_string(), StorageLevel::DiskOnly).unwrap();
        }
        engine.stop().unwrap();
    }

    /// Makes `tree`, with files on both sides of each size at which they are handled differently.
    pub fn generate_tree(&self) {
        let edges = [4 << 10, 256 << 10, 1 << 20, 4 << 20].map(|edge| [edge - 1, edge, edge + 1]);
        let sizes = (0..300).map(|index| index * 37).chain(edges.into_iter().flatten());
        for (index, size) in sizes.enumerate() {
            self.write(format!("tree/d{}/sub é/{index}.bin", index % 7), noise(size));
        }
        self.write("tree/.hidden", "x");
        self.write("tree/line\nbreak", "y");
        fs::create_dir_all(self.path("tree/empty/inside")).unwrap();
    }

    /// Each path under `relative`, with the contents of those that are regular files.
    pub fn snapshot(&self, relative: &str) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        let root = self.path(relative);
        let entries = WalkDir::new(&root).min_depth(1).into_iter().map(Result::unwrap);
        let describe = |entry: walkdir::DirEntry| {
            let contents = entry.file_type().is_file().then(|| fs::read(entry.path()).unwrap());
            (entry.path().strip_prefix(&root).unwrap().to_owned(), contents)
        };
        entries.map(describe).collect()
    }

    pub fn names(&self, relative: &str) -> Vec<String> {
        self.snapshot(relative).keys().map(|path| path.to_string_lossy().into_owned()).collect()
    }

    #[track_caller]
    pub fn assert_same_trees(&self, left: &str, right: &str) {
        assert_eq!(self.names(left), self.names(right));
        assert!(self.snapshot(left) == self.snapshot(right), "the contents differ");
    }

    /// Flips a bit where the store in `s` keeps these bytes.
    pub fn damage(&self, bytes: &[u8]) {
        let found = self.snapshot("s").into_iter().find_map(|(path, contents)| {
            Some((path, contents?.windows(bytes.len()).position(|window| window == bytes)?))
        });
        let (path, offset) = found.expect("the store holds these bytes");
        let file = fs::File::options().write(true).open(self.path("s").join(path)).unwrap();
        file.write_all_at(&[bytes[0] ^ 1], offset as u64).unwrap();
        file.sync_all().unwrap();
    }
}

impl Run {
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.0.stdout).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.0.stderr).into_owned()
    }

    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert!(self.0.status.success(), "{}: {}", self.0.status, self.stderr());
        self
    }

    /// It ended with an error, not a panic or a signal, and said `reason`.
    #[track_caller]
    pub fn fails(self, reason: &str) -> Self {
        assert!(
            matches!(self.0.status.code(), Some(1 | 2)),
            "{}: {}",
            self.0.status,
            self.stderr()
        );
        self.says(reason)
    }

    #[track_caller]
    pub fn says(self, message: &str) -> Self {
        assert!(self.stderr().contains(message), "no {message:?} in: {}", self.stderr());
        self
    }

    #[track_caller]
    pub fn prints(self, text: &str) -> Self {
        assert!(self.stdout().contains(text), "no {text:?} in: {}", self.stdout());
        self
    }
}

/// Random bytes, which differ for each length.
pub fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}
