//! The server as a process, and requests written byte by byte so that tests can break them off.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

pub struct Server {
    process: Child,
    log: BufReader<ChildStderr>,
    pub address: String,
}

pub struct Reply {
    pub status: u16,
    head: String,
    pub body: Vec<u8>,
}

pub fn sandbox() -> TempDir {
    tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// `flags` are split at spaces. `dir` is also the system's temporary directory.
pub fn command(dir: &Path, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_block-server"));
    command.args(["--listen", "127.0.0.1:0"]).args(flags.split_whitespace());
    command.current_dir(dir).env("TMPDIR", dir);
    command
}

impl Server {
    pub fn start(dir: &TempDir, flags: &str) -> Self {
        let mut process = command(dir.path(), flags).stderr(Stdio::piped()).spawn().unwrap();
        let log = BufReader::new(process.stderr.take().unwrap());
        let mut server = Self { process, log, address: String::new() };
        server.address = server.next_line().strip_prefix("listening on http://").unwrap().into();
        server
    }

    /// Sends a request's line, such as `GET /a`, and headers, each of which ends in CRLF.
    pub fn begin(&self, line: &str, headers: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let head = format!("{line} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n{headers}\r\n");
        socket.write_all(head.as_bytes()).unwrap();
        socket
    }

    pub fn ask(&self, line: &str, headers: &str) -> Reply {
        Reply::read(self.begin(line, headers))
    }

    pub fn put(&self, id: &str, body: &[u8]) -> Reply {
        let length = format!("content-length: {}\r\n", body.len());
        let mut socket = self.begin(&format!("PUT /blocks/{id}"), &length);
        socket.write_all(body).unwrap();
        Reply::read(socket)
    }

    pub fn get(&self, id: &str) -> Reply {
        self.ask(&format!("GET /blocks/{id}"), "")
    }

    /// Returns once the server has taken the signal.
    pub fn terminate(&mut self) {
        kill_process(Pid::from_child(&self.process), Signal::TERM).unwrap();
        while self.next_line() != "stopping" {}
    }

    pub fn exits_cleanly(mut self) {
        assert!(self.process.wait().unwrap().success());
    }

    fn next_line(&mut self) -> String {
        (&mut self.log).lines().next().expect("the server has ended").unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

impl Reply {
    pub fn read(socket: TcpStream) -> Self {
        let mut socket = BufReader::new(socket);
        let lines = (&mut socket).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let (head, mut body) = (Vec::from_iter(lines).join("\n"), Vec::new());
        socket.read_to_end(&mut body).unwrap();
        Self { status: head[9..12].parse().unwrap(), head, body }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }
}
