//! 100-byte lines over loopback, from the socket to a consumer that visits every record, beside a
//! loop that only reads and counts them, and from a file beside `cp`.
//! `cargo bench --bench stream [ROW]`.

#[path = "support/fio.rs"]
mod fio;
mod support;

use std::fs::{self, File};
use std::hint::black_box;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use blockyard::blocking::Engine;
use blockyard::stream::{Builder, FileReceiver, ReceiverTracker, TcpListenerReceiver};
use blockyard::{Config, SyncMode};
use nix::time::{ClockId, clock_gettime};
use support::{compare, is_chosen};
use tempfile::TempDir;

const LINE_BYTES: usize = 100;
const LINES_PER_WRITE: usize = 2560;
const BLOCK_INTERVAL: Duration = Duration::from_millis(50);
const BATCH_INTERVAL: Duration = Duration::from_millis(100);
/// Long enough that a cold arena and the wait for the last batch are a small part of it.
const ROUND: Duration = Duration::from_secs(5);
const FILE_BYTES: usize = 2 << 30;
const UNIT: &str = "k lines/s";

fn main() {
    let dir = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let scratch = || Config::new().scratch().dir(dir.path()).memory(1 << 30);
    let persistent = || scratch().persistent(SyncMode::Always);
    let short =
        || ReceiverTracker::builder().block_interval(BLOCK_INTERVAL).batch_interval(BATCH_INTERVAL);
    let bare = ("bare loop", || bare_loop(ROUND));
    let lesser = ("min(loop, fio)", || bare_loop(ROUND).min(fio_write(dir.path(), ROUND, "")));

    compare("scratch", UNIT, || throughput(scratch(), ROUND), bare);
    if Command::new("fio").arg("--version").output().is_ok() {
        compare("persistent", UNIT, || throughput(persistent(), ROUND), lesser);
        // Some disks take writes much faster than they can make them durable, and a stream must.
        let syncing = ("fio, syncing", || fio_write(dir.path(), ROUND, "--fdatasync=64"));
        compare("synced", UNIT, || throughput(persistent(), ROUND), syncing);
    } else {
        println!("skipped the persistent rows: fio is not installed");
    }
    if is_chosen("file") {
        let log = dir.path().join("app.log");
        let count = write_log(&log);
        // Each round has a new store, which does not know the file.
        let store = || TempDir::new_in(dir.path()).unwrap();
        let config = |dir: &TempDir| {
            Config::new().dir(dir.path()).memory(1 << 30).persistent(SyncMode::Always)
        };
        let ours = || {
            let store = store();
            follow(config(&store), &log, count)
        };
        compare("file", UNIT, ours, ("cp and sync", || copy(&log, count)));
    }
    if is_chosen("idle") {
        println!(
            "{:<28} {:.2}% of a core",
            "idle, 1,000 logs",
            100.0 * idle(scratch(), dir.path())
        );
    }
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    println!("{:<28} {}", "peak resident memory", peak.trim());
    for (row, config) in [("latency", scratch()), ("latency, durable", persistent())] {
        if is_chosen(row) {
            let waits = waits(config, short(), ROUND);
            let at = |share: f64| waits[((waits.len() - 1) as f64 * share) as usize];
            let goal = BLOCK_INTERVAL + BATCH_INTERVAL + Duration::from_millis(20);
            let (median, p99, most) = (at(0.5), at(0.99), at(1.0));
            println!("{row:<28} p50 {median:.0?}   p99 {p99:.0?}   max {most:.0?}   goal {goal:?}");
        }
    }
}

fn lines(count: usize) -> Vec<u8> {
    (0..count).flat_map(|n| format!("{n:0width$}\n", width = LINE_BYTES - 1).into_bytes()).collect()
}

/// Sends on one connection as fast as it is taken. The thread gives the number of lines.
fn flood(address: SocketAddr, duration: Duration) -> JoinHandle<usize> {
    thread::spawn(move || {
        let (mut socket, lines) = (TcpStream::connect(address).unwrap(), lines(LINES_PER_WRITE));
        let (start, mut sent) = (Instant::now(), 0);
        while start.elapsed() < duration {
            socket.write_all(&lines).unwrap();
            sent += LINES_PER_WRITE;
        }
        sent
    })
}

fn bare_loop(duration: Duration) -> f64 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (start, sender) = (Instant::now(), flood(listener.local_addr().unwrap(), duration));
    let (mut socket, mut buffer, mut seen) = (listener.accept().unwrap().0, vec![0; 256 << 10], 0);
    while let len @ 1.. = socket.read(&mut buffer).unwrap() {
        seen += memchr::memchr_iter(b'\n', &buffer[..len]).count();
    }
    assert_eq!(seen, sender.join().unwrap());
    seen as f64 / start.elapsed().as_secs_f64() / 1e3
}

/// From the connection to the last acknowledgement.
fn throughput(config: Config, duration: Duration) -> f64 {
    let (mut seen, mut bytes) = (0, 0);
    let (sent, elapsed) = consume(
        config,
        ReceiverTracker::builder(),
        |address| flood(address, duration),
        |record| {
            seen += 1;
            bytes += black_box(record).len() + 1;
        },
    );
    assert_eq!((seen, bytes), (sent, sent * LINE_BYTES));
    seen as f64 / elapsed.as_secs_f64() / 1e3
}

/// Gives the number of lines. They stay in the page cache, as a log's that was just written do.
fn write_log(path: &Path) -> usize {
    let (mut file, lines) = (File::create(path).unwrap(), lines(LINES_PER_WRITE));
    let writes = FILE_BYTES.div_ceil(lines.len());
    (0..writes).for_each(|_| file.write_all(&lines).unwrap());
    file.sync_all().unwrap();
    writes * LINES_PER_WRITE
}

/// From the start of the streams to the last acknowledgement.
fn follow(config: Config, log: &Path, count: usize) -> f64 {
    let engine = Engine::open(config).unwrap();
    let files = FileReceiver::new([glob::Pattern::escape(log.to_str().unwrap())]).unwrap();
    let (start, builder) = (Instant::now(), ReceiverTracker::builder().receiver(files));
    let (tracker, batches) = builder.blocking_start(engine.as_async()).unwrap();
    let (mut seen, mut bytes) = (0, 0);
    for batch in batches.blocking().map(Result::unwrap) {
        for block in batch.blocks() {
            for record in &batch.blocking_read(block).unwrap() {
                (seen, bytes) = (seen + 1, bytes + black_box(record).len() + 1);
            }
        }
        batch.blocking_ack().unwrap();
        if seen == count {
            tracker.stop();
        }
    }
    let elapsed = start.elapsed();
    engine.stop().unwrap();
    assert_eq!((seen, bytes), (count, count * LINE_BYTES));
    count as f64 / elapsed.as_secs_f64() / 1e3
}

/// The share of a core that the whole process takes to follow files that do not change.
fn idle(config: Config, dir: &Path) -> f64 {
    const FILES: u64 = 1000;
    (0..FILES).for_each(|n| fs::write(dir.join(format!("{n}.idle")), lines(1)).unwrap());
    let engine = Engine::open(config).unwrap();
    let pattern = glob::Pattern::escape(dir.to_str().unwrap()) + "/*.idle";
    let builder = ReceiverTracker::builder().receiver(FileReceiver::new([pattern]).unwrap());
    let (tracker, _batches) = builder.blocking_start(engine.as_async()).unwrap();
    thread::sleep(ROUND);
    assert_eq!(tracker.stats().inputs[0].records, FILES);
    let cpu_time = || Duration::from(clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID).unwrap());
    let before = cpu_time();
    thread::sleep(2 * ROUND);
    (cpu_time() - before).div_duration_f64(2 * ROUND)
}

fn copy(log: &Path, count: usize) -> f64 {
    let (copy, start) = (log.with_extension("copy"), Instant::now());
    assert!(Command::new("cp").args([log, &copy]).status().unwrap().success());
    assert!(Command::new("sync").arg(&copy).status().unwrap().success());
    let elapsed = start.elapsed();
    fs::remove_file(copy).unwrap();
    count as f64 / elapsed.as_secs_f64() / 1e3
}

/// From the write to the visit, sorted, at a million lines a second. One line in 1,000 is timed.
fn waits(config: Config, builder: Builder, duration: Duration) -> Vec<Duration> {
    let origin = Instant::now();
    let send = move |address| {
        thread::spawn(move || {
            let (mut socket, mut lines) = (TcpStream::connect(address).unwrap(), lines(1000));
            socket.set_nodelay(true).unwrap();
            let start = Instant::now();
            for tick in 0..duration.as_millis() as u64 {
                thread::sleep(Duration::from_millis(tick).saturating_sub(start.elapsed()));
                write!(&mut lines[..], "@{:020}", origin.elapsed().as_micros()).unwrap();
                socket.write_all(&lines).unwrap();
            }
        })
    };
    let mut waits = Vec::new();
    consume(config, builder, send, |record| {
        if let Some(stamp) = record.strip_prefix(b"@") {
            let sent_at = str::from_utf8(&stamp[..20]).unwrap().parse().unwrap();
            waits.push(origin.elapsed() - Duration::from_micros(sent_at));
        }
    });
    waits.sort();
    waits
}

/// Visits every record that a sender sends. Gives the sender's result, and the time that all took.
fn consume<T: Send>(
    config: Config,
    builder: Builder,
    send: impl FnOnce(SocketAddr) -> JoinHandle<T>,
    mut visit: impl FnMut(&[u8]),
) -> (T, Duration) {
    let engine = Engine::open(config).unwrap();
    let listener = TcpListenerReceiver::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr();
    let (tracker, batches) = builder.receiver(listener).blocking_start(engine.as_async()).unwrap();
    let (start, sender) = (Instant::now(), send(address));
    let outcome = thread::scope(|scope| {
        let stopper = scope.spawn(|| (sender.join().unwrap(), tracker.stop()).0);
        for batch in batches.blocking().map(Result::unwrap) {
            for block in batch.blocks() {
                batch.blocking_read(block).unwrap().iter().for_each(&mut visit);
            }
            batch.blocking_ack().unwrap();
        }
        (stopper.join().unwrap(), start.elapsed())
    });
    engine.stop().unwrap();
    outcome
}

/// fio's sequential direct writes, with the final sync, in thousands of lines' worth a second.
fn fio_write(dir: &Path, duration: Duration, options: &str) -> f64 {
    let job = format!(
        "--rw=write --bs=1m --size=1g --numjobs=2 --iodepth=32 --end_fsync=1 --unlink=1 \
         --time_based --runtime={} {options}",
        duration.as_secs()
    );
    fio::run(dir, &job)["write"]["bw_bytes"].as_f64().unwrap() / LINE_BYTES as f64 / 1e3
}
