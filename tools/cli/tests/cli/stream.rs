//! `blockyard stream`.

use std::fs;
use std::io::{BufRead, BufReader, BufWriter, Lines, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::process::{Child, ChildStderr, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, setrlimit};

use crate::sandbox::{Run, Sandbox};

/// A run that is under way. It is killed if the test fails.
pub struct Live {
    child: Child,
    messages: Lines<BufReader<ChildStderr>>,
}

impl Live {
    pub fn start(sandbox: &Sandbox, line: &str) -> Self {
        Self::spawn(sandbox.command(line))
    }

    pub fn spawn(mut command: Command) -> Self {
        let mut child = command.spawn().unwrap();
        Self { messages: BufReader::new(child.stderr.take().unwrap()).lines(), child }
    }

    /// Waits for a message with `phrase`, and gives what follows that.
    pub fn says(&mut self, phrase: &str) -> String {
        let after = |line: String| Some(line.split_once(phrase)?.1.to_owned());
        let found = self.messages.by_ref().map(Result::unwrap).find_map(after);
        found.unwrap_or_else(|| panic!("it ended without saying {phrase:?}"))
    }

    fn connect(&mut self) -> TcpStream {
        TcpStream::connect(self.says("listening on ")).unwrap()
    }

    pub fn end(&mut self, signal: Signal) -> ExitStatus {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        self.child.wait().unwrap()
    }

    /// Gives the summary.
    pub fn stop(mut self, signal: Signal) -> String {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
        let summary = self.says(" in all, ");
        assert!(self.child.wait().unwrap().success());
        summary
    }
}

impl Drop for Live {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// All the files in `out`, in the order of their names.
pub fn written(sandbox: &Sandbox) -> String {
    String::from_utf8(sandbox.snapshot("out").into_values().flatten().flatten().collect()).unwrap()
}

/// A script in which `$0` is the binary.
pub fn shell(sandbox: &Sandbox, script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script, env!("CARGO_BIN_EXE_blockyard")]);
    command.current_dir(sandbox.path(".")).env("TMPDIR", sandbox.path("."));
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

fn run_shell(sandbox: &Sandbox, script: &str) -> Run {
    Run(shell(sandbox, script).output().unwrap())
}

/// Leaves an unacknowledged batch of `text` in the store `s`.
fn leave_batch(sandbox: &Sandbox, text: &str) {
    sandbox.write("input", text);
    let script = "$0 stream - --dir s --batch-interval 24h <input >/dev/full";
    run_shell(sandbox, script).fails("cannot write to stdout");
}

#[test]
fn stdin_comes_out_as_clean_lines_with_a_line_about_each_batch() {
    let sandbox = Sandbox::new();
    let input = b"\xef\xbb\xbfone\r\n\ntoo long\n\xfftwo\nlast";
    let run = sandbox.feed("stream - --max-line 4 --batch-interval 1H", input);
    let run = run.fails("blockyard: skipped a record from the input: it is longer than 4 bytes");
    assert_eq!(run.0.stdout, b"one\n\n\xfftwo\nlast\n");
    run.says("warning: skipped a record from the input: it is longer than 4 bytes")
        .says("Z: 4 records, 16 B, delay ")
        .says(" records/s")
        .says("4 records in all, 16 B; skipped 1 over-long line");
    assert_eq!(sandbox.names("."), [""; 0], "the temporary store is gone");
}

#[test]
fn a_line_of_16_mib_arrives() {
    let sandbox = Sandbox::new();
    let input = format!("a\n{}\nb\n", "x".repeat(16 << 20));
    sandbox.feed("stream - --out out", input.as_bytes()).succeeds();
    assert!(written(&sandbox) == input);
}

#[test]
fn runs_in_quick_succession_add_files_in_order_and_an_empty_one_adds_none() {
    let sandbox = Sandbox::new();
    for input in ["a\n", "", "b\n", "c"] {
        let run = sandbox.feed("stream - --batch-interval 1h --out out", input.as_bytes());
        assert_eq!(run.succeeds().stdout(), "");
    }
    assert_eq!((sandbox.names("out").len(), &written(&sandbox)[..]), (3, "a\nb\nc\n"));
}

#[test]
fn a_signal_stops_it_once_everything_received_is_written() {
    for (signal, io) in [(Signal::INT, "auto"), (Signal::TERM, "blocking"), (Signal::HUP, "auto")] {
        let sandbox = Sandbox::new();
        let line = format!("stream --listen 127.0.0.1:0 --batch-interval 1h --out out --io {io}");
        let mut live = Live::start(&sandbox, &line);
        let mut socket = live.connect();
        socket.write_all(b"a\nb\nhalf").unwrap();
        assert_eq!(live.stop(signal), "4 B; dropped 1 incomplete line");
        assert_eq!(written(&sandbox), "a\nb\n");
    }
}

#[test]
fn under_nohup_a_hangup_stops_nothing() {
    let sandbox = Sandbox::new();
    let script = "trap '' HUP; exec $0 stream --listen 127.0.0.1:0 --out out";
    let mut live = Live::spawn(shell(&sandbox, script));
    let mut socket = live.connect();
    kill_process(Pid::from_child(&live.child), Signal::HUP).unwrap();
    socket.write_all(b"a\n").unwrap();
    assert!(live.says("blockyard: ").starts_with("batch "));
}

#[test]
fn more_clients_than_descriptors_wait_and_every_line_arrives() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let sandbox = Sandbox::new();
    let script = "ulimit -n 1024; exec $0 stream --listen 127.0.0.1:0 --shards 2 --dir s --out out";
    let mut live = Live::spawn(shell(&sandbox, script));
    let address = live.says("listening on ");
    let client = |number| {
        let mut socket = TcpStream::connect(&address).unwrap();
        socket.write_all(format!("{number}\n").as_bytes()).map(|()| socket).unwrap()
    };
    let _staying: Vec<_> = (0..1020).map(client).collect();
    live.says("a client waits");
    live.stop(Signal::TERM);
    let mut numbers: Vec<u32> = written(&sandbox).lines().map(|it| it.parse().unwrap()).collect();
    numbers.sort();
    assert_eq!(numbers, Vec::from_iter(0..1020));
}

#[test]
fn a_limit_on_file_size_is_an_error() {
    let sandbox = Sandbox::new();
    sandbox.write("input", "a line\n".repeat(3_000_000));
    let script = "ulimit -f 1; exec $0 stream - --out out <input";
    run_shell(&sandbox, script).fails("File too large");
}

#[test]
fn a_non_blocking_stdout_is_waited_for() {
    let (sandbox, input) = (Sandbox::new(), "a line\n".repeat(300_000));
    sandbox.write("input", &input);
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    theirs.set_nonblocking(true).unwrap();
    let mut command = shell(&sandbox, "exec $0 stream - <input");
    command.stdout(OwnedFd::from(theirs));
    let (mut live, mut output) = (Live::spawn(command), String::new());
    ours.read_to_string(&mut output).unwrap();
    assert!(live.child.wait().unwrap().success() && output == input);
}

#[test]
fn a_closed_connection_is_reported_and_made_again() {
    let (sandbox, server) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let line = format!("stream --connect {} --out out", server.local_addr().unwrap());
    let mut live = Live::start(&sandbox, &line);
    for text in ["first\n", "second"] {
        server.accept().unwrap().0.write_all(text.as_bytes()).unwrap();
        live.says("warning: the input ended; retrying in 1s");
    }
    live.stop(Signal::TERM);
    assert_eq!(written(&sandbox), "first\nsecond\n");
}

#[test]
fn kills_at_random_moments_never_write_a_line_twice() {
    const PER_RUN: u64 = 1_000_000_000;
    let (sandbox, mut random) = (Sandbox::new(), fastrand::Rng::with_seed(7));
    let line =
        "stream --listen 127.0.0.1:0 --dir s --out out --batch-interval 5ms --max-rate 200000";
    for run in 0..20 {
        let mut live = Live::start(&sandbox, line);
        let mut socket = BufWriter::new(live.connect());
        let sender =
            thread::spawn(move || (run * PER_RUN..).try_for_each(|n| writeln!(socket, "{n}")));
        (0..random.usize(..8)).for_each(|_| drop(live.says("batch ")));
        thread::sleep(Duration::from_micros(random.u64(..20_000)));
        drop(live);
        sender.join().unwrap().unwrap_err();
    }
    sandbox.run("stream - --dir s --out out").succeeds();

    let numbers: Vec<u64> = written(&sandbox).lines().map(|line| line.parse().unwrap()).collect();
    assert!(numbers.len() > 10_000, "only {} lines", numbers.len());
    for pair in numbers.windows(2) {
        let starts_a_run = pair[1] > pair[0] && pair[1] % PER_RUN == 0;
        assert!(pair[1] == pair[0] + 1 || starts_a_run, "{pair:?}");
    }
    assert_eq!(sandbox.run("ls --dir s").succeeds().stdout(), "");
}

#[test]
fn a_batch_that_could_not_be_written_is_kept_for_the_next_run() {
    let sandbox = Sandbox::new();
    let mut live = Live::start(&sandbox, "stream --listen 127.0.0.1:0 --dir s --out out");
    let mut socket = live.connect();
    fs::remove_dir(sandbox.path("out")).unwrap();
    socket.write_all(b"kept\n").unwrap();
    live.says("cannot write \"out/batch-");
    assert_eq!(live.child.wait().unwrap().code(), Some(1));
    assert_eq!(sandbox.run("stream - --dir s").succeeds().stdout(), "kept\n");
}

#[test]
fn a_file_with_a_batchs_name_counts_as_that_batch_only_if_it_has_its_lines() {
    let sandbox = Sandbox::new();
    leave_batch(&sandbox, "ours\n");
    // Each copy of the store has the same batch.
    let replay = "cp -a s copy && umask 027 && $0 stream - --dir copy --out out && rm -r copy";
    run_shell(&sandbox, replay).succeeds();
    let path = format!("out/{}", sandbox.names("out")[0]);
    assert_eq!(fs::metadata(sandbox.path(&path)).unwrap().permissions().mode() & 0o777, 0o640);
    for (found, expected) in [("ours\n", "ours\n"), ("", "ours\n"), ("else\n", "else\nours\n")] {
        sandbox.write(&path, found);
        run_shell(&sandbox, replay).succeeds();
        assert_eq!(written(&sandbox), expected);
    }
}

#[test]
fn a_replay_to_a_file_joins_no_line_to_half_a_line() {
    for (left, ended) in [("", ""), ("first\n", ""), ("first\nsec", "ond\n"), ("other", "\n")] {
        let sandbox = Sandbox::new();
        leave_batch(&sandbox, "first\nsecond\n");
        sandbox.write("log", left);
        run_shell(&sandbox, "$0 stream - --dir s >>log").succeeds();
        let log = fs::read_to_string(sandbox.path("log")).unwrap();
        assert_eq!(log, format!("{left}{ended}first\nsecond\n"));
    }
}

#[test]
fn a_replay_to_a_pipe_joins_no_line_to_half_a_line() {
    for len in [98, 100_000] {
        let (sandbox, line) = (Sandbox::new(), "x".repeat(len));
        leave_batch(&sandbox, &format!("{line}\n").repeat(1_000_000 / len));
        let mut live = Live::start(&sandbox, "stream - --dir s");
        let (mut pipe, mut output) = (live.child.stdout.take().unwrap(), vec![0; 10]);
        pipe.read_exact(&mut output).unwrap();
        drop(live);
        pipe.read_to_end(&mut output).unwrap();
        let output = String::from_utf8(output).unwrap() + &sandbox.run("stream - --dir s").stdout();
        assert!(output.len() > 900_000 && output.lines().all(|it| it.len() <= len));
        assert!(len > 4096 || output.lines().all(|it| it == line));
    }
}

#[test]
#[ignore = "slow"]
fn a_block_that_cannot_be_read_is_kept_until_it_can_or_is_removed_by_name() {
    for is_mended in [true, false] {
        let sandbox = Sandbox::new();
        leave_batch(&sandbox, "a line to damage\n");
        let id = sandbox.run("ls --dir s").stdout().trim().to_owned();
        sandbox.damage(b"a line to damage");
        sandbox.run("stream - --dir s --out out").fails(&format!("blockyard rm {id}"));
        assert_eq!(sandbox.names("out"), [""; 0]);
        if is_mended {
            sandbox.damage(b"` line to damage");
            assert_eq!(sandbox.run("stream - --dir s").succeeds().stdout(), "a line to damage\n");
        } else {
            sandbox.run(&format!("rm --dir s {id}")).succeeds();
            let run = sandbox.feed("stream - --dir s", b"next\n").fails("lost 1 line");
            assert_eq!(run.stdout(), "next\n");
        }
        assert_eq!(sandbox.run("stream - --dir s").succeeds().stdout(), "");
    }
}

#[test]
fn damaged_state_is_discarded_only_by_name() {
    let (sandbox, name) = (Sandbox::new(), "stream/report/00000000000000000000");
    leave_batch(&sandbox, "kept\n");
    // The end of the report: 5 bytes, 1 record, lines, and no metadata.
    sandbox.damage(b"\x05\0\0\0\0\0\0\0\x01\0\0\0\0\xff\xff");
    sandbox.run("stream - --dir s").fails(name).says("--discard-state");
    let run = sandbox.run(&format!("stream - --dir s --discard-state {name}")).succeeds();
    assert_eq!(run.stdout(), "kept\n");
}

#[test]
fn bad_arguments_name_their_cause_and_create_no_store() {
    let (sandbox, taken) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = taken.local_addr().unwrap();
    sandbox.write("file", "");
    for (arguments, reason) in [
        ("--out out", "required"),
        ("- --listen 127.0.0.1:0", "cannot be used with"),
        ("file", "invalid value"),
        ("--follow a[", "the pattern \"a[\" is malformed"),
        (&format!("--listen {address}"), "already in use"),
        ("--listen 9999", "cannot listen on \"9999\""),
        ("- --batch-interval 5", "with a unit"),
        ("- --batch-interval 0s", "from 1ms"),
        ("- --max-line 1GiB", "64.0 MiB"),
        ("- --max-rate 0", "--max-rate"),
        ("- --out file", "cannot use \"file\""),
    ] {
        sandbox.run(&format!("stream --dir s {arguments}")).fails(reason);
    }
    sandbox.run("stream --connect 9999").fails("not a host:port");
    assert_eq!(sandbox.names("."), ["file"]);
}
