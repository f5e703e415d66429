//! Streams in a process of their own, to be measured or killed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufWriter, Write};
use std::net::TcpStream;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, UNIX_EPOCH};

use blockyard::stream::{Exit, FileReceiver, Receiver, ReceiverSupervisor};
use blockyard::{BoxError, Config, ErrorKind, SyncMode};

use crate::child::{isolated, role, tell};
use crate::harness::{Running, listener, quick, send, texts, visit};
use crate::support::{MIB, Sandbox, assert_fails, memory_figure, open, small, wait_until};

#[test]
#[ignore = "slow"]
fn ten_million_lines_reach_a_slow_consumer_once_and_in_order_in_flat_memory() {
    const CONNECTIONS: u64 = 4;
    const EACH: u64 = 2_500_000;
    isolated(|dir| {
        let before = memory_figure("VmHWM");
        let engine = open(Config::new().scratch().dir(dir).shards(2).memory(64 * MIB as u64));
        let (address, listener) = listener();
        let mut running =
            Running::start(&engine, quick().max_backlog_bytes(32 * MIB as u64).receiver(listener));
        let senders = [0, 1, 2, 3].map(|connection| {
            thread::spawn(move || {
                let mut socket = BufWriter::new(TcpStream::connect(address).unwrap());
                for number in connection * EACH..(connection + 1) * EACH {
                    writeln!(socket, "{number:<10} is this line's number, and this is padding")
                        .unwrap();
                }
                socket.flush().unwrap();
            })
        });

        let (mut next, mut seen, mut owned) = ([0, EACH, 2 * EACH, 3 * EACH], 0, [0; 2]);
        let (mut fullest, mut early_peak) = (0, None);
        while seen < CONNECTIONS * EACH {
            // It takes the next batch only once the senders are held up, or done.
            let backlog = || running.tracker.stats().backlog_bytes;
            while backlog() < 32 * MIB as u64 && !senders.iter().all(|it| it.is_finished()) {
                thread::sleep(Duration::from_millis(1));
            }
            fullest = fullest.max(backlog());
            let batch = running.batches.next().unwrap().unwrap();
            visit(&batch, |line| {
                let number: u64 = str::from_utf8(&line[..10]).unwrap().trim_end().parse().unwrap();
                let expected = &mut next[(number / EACH) as usize];
                assert_eq!(number, *expected);
                (*expected, seen) = (number + 1, seen + 1);
            });
            batch.blocks().iter().for_each(|it| owned[engine.as_async().shard_of(it.id())] += 1);
            batch.blocking_ack().unwrap();
            early_peak = early_peak.or((seen > 3_000_000).then(|| memory_figure("VmHWM")));
        }
        assert_eq!(running.stop(), [""; 0]);

        // Each of the two generators can pass the cap by one read.
        assert!((32 * MIB..35 * MIB).contains(&(fullest as usize)), "a backlog of {fullest}");
        let (peak, early_peak) = (memory_figure("VmHWM") - before, early_peak.unwrap() - before);
        assert!(peak < 96 * MIB && peak < early_peak + 32 * MIB, "{early_peak} and then {peak}");
        let shards = engine.stats().unwrap().shards;
        assert_eq!(shards.iter().map(|shard| shard.puts).collect::<Vec<_>>(), owned);
        assert!(owned.iter().all(|&blocks| blocks > 100), "{owned:?}");
        assert!(shards.iter().all(|shard| shard.blocks == 0 && shard.spills == 0));
    });
}

#[test]
fn a_line_of_100_mib_is_skipped_in_flat_memory_and_its_neighbours_arrive() {
    isolated(|dir| {
        let (address, listener) = listener();
        let mut running = Running::start(&open(small().dir(dir)), quick().receiver(listener));
        let (before, piece) = (memory_figure("VmHWM"), "x".repeat(MIB));
        let mut socket = send(address, "before\n");
        (0..100).for_each(|_| socket.write_all(piece.as_bytes()).unwrap());
        socket.write_all(b"\nafter\n").unwrap();
        assert_eq!(running.take(2), ["before", "after"]);
        assert!(memory_figure("VmHWM") - before < 48 * MIB);
        running.tracker.stop();
        assert_fails(running.batches.next().unwrap(), ErrorKind::TooLarge, &["16777216 bytes"]);
    });
}

/// Each MiB of the line ends with its number, which would show a misplaced piece.
#[test]
fn a_line_of_100_mib_in_a_file_is_skipped_in_flat_memory_too() {
    isolated(|dir| {
        let log = File::create(dir.join("app.log")).unwrap();
        log.write_all_at(b"before\n", 0).unwrap();
        log.write_all_at(b"\nafter\n", 100 * MIB as u64).unwrap();
        let before = memory_figure("VmHWM");
        let engine = open(small().scratch().dir(dir));
        let files = FileReceiver::new([dir.join("*.log").to_str().unwrap()]).unwrap();
        let mut running = Running::start(&engine, quick().receiver(files));
        assert_eq!(running.take(2), ["before", "after"]);
        assert_eq!(running.input().oversized_records, 1);
        assert!(memory_figure("VmHWM") - before < 64 * MIB);
    });
}

fn begin_line(socket: &mut TcpStream, letter: u8, mebibytes: usize) {
    (0..mebibytes).for_each(|n| socket.write_all(&piece(letter, n)).unwrap());
}

fn piece(letter: u8, number: usize) -> Vec<u8> {
    [vec![letter; MIB - 1], vec![b'0' + number as u8]].concat()
}

/// Checks and acknowledges `count` such lines, and gives their letters in order.
fn take_lines(running: &mut Running, count: usize, mebibytes: usize) -> Vec<u8> {
    let mut letters = Vec::new();
    while letters.len() < count {
        let batch = running.batches.next().unwrap().unwrap();
        visit(&batch, |line| {
            assert!(line.chunks(MIB).eq((0..mebibytes).map(|n| piece(line[0], n))));
            letters.push(line[0]);
        });
        batch.blocking_ack().unwrap();
    }
    letters.sort();
    letters
}

#[test]
#[ignore = "slow"]
fn silent_peers_with_long_unfinished_lines_take_bounded_memory_and_block_nobody() {
    isolated(|dir| {
        let (engine, (address, listener)) = (open(small().dir(dir)), listener());
        let mut running = Running::start(&engine, quick().receiver(listener));
        let before = memory_figure("VmHWM");
        let mut silent: Vec<_> = (b'a'..=b'x').map(|letter| (send(address, ""), letter)).collect();
        silent.iter_mut().for_each(|(socket, letter)| begin_line(socket, *letter, 16));
        begin_line(&mut send(address, ""), b'z', 16);
        assert_eq!(take_lines(&mut running, 1, 16), b"z");
        let grown = memory_figure("VmHWM") - before;
        assert!(grown < 200 * MIB, "{grown} bytes for 400 MiB of lines");

        silent[20..].iter_mut().for_each(|(socket, _)| socket.write_all(b"\r\n").unwrap());
        assert_eq!(take_lines(&mut running, 4, 16), b"uvwx");
        assert_eq!((running.stop().len(), running.input().cut_off_records), (0, 20));
        assert_eq!(engine.list("").unwrap(), [""; 0], "no piece is left");
    });
}

#[test]
fn long_lines_that_overflow_the_bound_and_the_quota_all_finish() {
    let sandbox = Sandbox::new();
    let (engine, (address, listener)) =
        (open(sandbox.persistent().disk_quota(32 << 20)), listener());
    let mut running = Running::start(&engine, quick().receiver(listener));
    let may_end = std::sync::RwLock::new(());
    thread::scope(|scope| {
        let (unended, may_end) = (may_end.write().unwrap(), &may_end);
        for letter in b'a'..=b'l' {
            scope.spawn(move || {
                let mut socket = send(address, "");
                begin_line(&mut socket, letter, 8);
                drop(may_end.read());
            });
        }
        wait_until(|| !engine.list("").unwrap().is_empty());
        send(address, "short\n");
        assert_eq!(running.take(1), ["short"]);
        drop(unended);
        assert_eq!(take_lines(&mut running, 12, 8), b"abcdefghijkl");
    });
}

/// Counts on from its stored offset, and tells the parent of each block that is reported.
struct Counter;

impl Receiver for Counter {
    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        let stored = supervisor.last_metadata().unwrap_or("0".into());
        for end in (str::from_utf8(&stored)?.parse::<u64>()?..).step_by(10).skip(1) {
            let records = (end - 10..end).map(|number| number.to_string());
            supervisor.push_block(records, Some(end.to_string().into())).await?;
            tell(format_args!("reported {end}"));
        }
        Ok(Exit::Finished)
    }
}

#[test]
fn after_kills_at_random_moments_every_reported_record_is_in_exactly_one_batch() {
    let config = |dir: &Path, sync| small().dir(dir).persistent(sync);
    let role = role(|dir| {
        let sync =
            if std::process::id().is_multiple_of(2) { SyncMode::Always } else { SyncMode::OnFlush };
        for batch in Running::start(&open(config(dir, sync)), quick().receiver(Counter)).batches {
            let batch = batch.unwrap();
            let time = batch.time().duration_since(UNIX_EPOCH).unwrap().as_millis();
            tell(format_args!("batch {time} {}", texts(&batch).join(" ")));
            batch.blocking_ack().unwrap();
            tell(format_args!("acknowledged {time}"));
        }
    });
    let (sandbox, mut random) = (Sandbox::new(), fastrand::Rng::with_seed(4));
    let mut messages = Vec::new();
    for _ in 0..25 {
        let mut child = role.start(sandbox.path());
        messages.extend(child.messages().take(random.usize(..40)));
        thread::sleep(Duration::from_micros(random.u64(..5000)));
        child.kill();
        messages.extend(child.messages());
    }

    let (mut batches, mut acknowledged, mut reported) = (BTreeMap::new(), BTreeSet::new(), 0);
    let mut deliver = |time: u64, records: Vec<u64>, acknowledged: &BTreeSet<u64>| {
        assert!(!acknowledged.contains(&time), "batch {time} came back");
        assert_eq!(
            *batches.entry(time).or_insert(records.clone()),
            records,
            "batch {time} changed"
        );
    };
    for message in &messages {
        let (what, numbers) = message.split_once(' ').unwrap();
        let numbers: Vec<u64> = numbers.split(' ').map(|number| number.parse().unwrap()).collect();
        match what {
            "reported" => reported = numbers[0],
            "batch" => deliver(numbers[0], numbers[1..].to_vec(), &acknowledged),
            _ => acknowledged.extend(numbers),
        }
    }
    let engine = open(config(sandbox.path(), SyncMode::Always));
    for batch in Running::start(&engine, quick()).batches.map(Result::unwrap) {
        let time = batch.time().duration_since(UNIX_EPOCH).unwrap().as_millis() as u64;
        deliver(time, texts(&batch).iter().map(|it| it.parse().unwrap()).collect(), &acknowledged);
        batch.blocking_ack().unwrap();
    }
    let records: Vec<_> = batches.into_values().flatten().collect();
    assert!(reported > 500 && records.len() as u64 >= reported, "{} of {reported}", records.len());
    assert!(records.iter().copied().eq(0..records.len() as u64));
    assert_eq!(engine.list("").unwrap(), [""; 0], "orphans are swept");
}
