//! The built-in receivers, with good input and bad.

use std::io::{self, Cursor, Read, Write};
use std::net::TcpListener;
use std::num::NonZeroU64;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use blockyard::ErrorKind;
use blockyard::blocking::wait;
use blockyard::stream::{Framing, ReaderReceiver, TcpClientReceiver, TcpListenerReceiver};
use rustix::net::{AddressFamily, SocketType};

use crate::harness::{Running, listener, quick, reset, send, texts};
use crate::support::{BACK_ENDS, MIB, Sandbox, assert_fails, open, wait_until};

#[test]
fn lines_end_with_lf_crlf_or_the_input_and_may_hold_any_bytes() {
    const INPUT: &[u8] = b"\xef\xbb\xbfone\r\n\n\xff\0\rtwo\nlast";
    const LINES: [&str; 4] = ["one", "", r"\xff\x00\rtwo", "last"];
    for io in BACK_ENDS {
        let sandbox = Sandbox::new();
        let (engine, (address, listener)) = (open(sandbox.scratch().io(io)), listener());
        let mut running = Running::start(&engine, quick().receiver(listener));
        send(address, INPUT);
        assert_eq!(running.take(4), LINES);
        assert_eq!(running.stop(), [""; 0]);

        let reader = ReaderReceiver::new(INPUT);
        assert_eq!(Running::start(&engine, quick().receiver(reader)).rest(), LINES);
        assert_eq!(engine.list("").unwrap(), [""; 0], "acknowledged blocks are freed");
    }
}

#[test]
fn the_client_reconnects_after_a_refusal_a_reset_and_a_close() {
    for io in BACK_ENDS {
        let sandbox = Sandbox::new();
        // The port is ours, and refuses connections until it listens.
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        rustix::net::bind(&socket, &"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap())
            .unwrap();
        let server = TcpListener::from(socket);
        let client =
            TcpClientReceiver::new(format!("localhost:{}", server.local_addr().unwrap().port()));
        let mut running = Running::start(&open(sandbox.scratch().io(io)), quick().receiver(client));
        let reason = |running: &Running| running.input().last_restart_reason.unwrap_or_default();
        wait_until(|| running.input().restarts >= 2);
        assert!(reason(&running).contains("refused"), "{}", reason(&running));

        rustix::net::listen(&server, 8).unwrap();
        let mut first = server.accept().unwrap().0;
        first.write_all(b"whole\ncut o").unwrap();
        assert_eq!(running.take(1), ["whole"]);
        reset(first);

        let mut second = server.accept().unwrap().0;
        assert!(reason(&running).contains("reset"), "{}", reason(&running));
        second.write_all(b"unended").unwrap();
        drop(second);

        let _third = server.accept().unwrap();
        assert_eq!(reason(&running), "the input ended");
        assert_eq!(running.stop(), ["unended"]);
        assert_eq!(running.input().cut_off_records, 1);
    }
}

#[test]
fn a_port_in_use_and_a_malformed_address_are_errors() {
    let (address, _listener) = listener();
    assert_fails(TcpListenerReceiver::bind(address), ErrorKind::InUse, &[&address.to_string()]);
    assert_fails(TcpListenerReceiver::bind("no port"), ErrorKind::InvalidConfig, &["no port"]);

    let sandbox = Sandbox::new();
    let client = TcpClientReceiver::new("no port");
    let mut running = Running::start(&open(sandbox.scratch()), quick().receiver(client));
    assert_fails(running.batches.next().unwrap(), ErrorKind::ReceiverFailed, &["host:port"]);
    assert!(running.batches.next().is_none());
}

#[test]
fn a_record_over_the_limit_is_skipped_alone_and_the_consumer_is_told() {
    for (framing, input) in [
        (Framing::Lines, &b"fits\nlonger\nnext\n"[..]),
        (Framing::LengthPrefixed, b"\0\0\0\x04fits\0\0\0\x06\0\0\0\x02no\0\0\0\x04next"),
    ] {
        let sandbox = Sandbox::new();
        let (address, listener) = listener();
        let builder = quick().max_record_bytes(4).batch_interval(Duration::from_secs(86_400));
        let builder = builder.receiver(listener.framing(framing));
        let mut running = Running::start(&open(sandbox.scratch()), builder);
        let _open = send(address, input);
        wait_until(|| running.input().records == 2);
        running.tracker.stop();
        let batch = running.batches.next().unwrap().unwrap();
        assert_eq!((texts(&batch).join(" "), batch.skipped_records()), ("fits next".into(), 1));
        batch.blocking_ack().unwrap();
        assert_fails(running.batches.next().unwrap(), ErrorKind::TooLarge, &["longer than 4"]);
        assert_fails(wait(running.tracker.finished()), ErrorKind::TooLarge, &[]);
    }
}

#[test]
fn a_line_that_the_quota_has_no_room_for_is_skipped() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.persistent().disk_quota(8 << 20));
    let longest = "x".repeat(2 * MIB);
    let input = Cursor::new(format!("{longest}\n{longest}x\n{longest}\n"));
    let mut running = Running::start(&engine, quick().receiver(ReaderReceiver::new(input)));
    assert!(running.take(2) == [&*longest, &longest]);
    assert_fails(running.batches.next().unwrap(), ErrorKind::TooLarge, &[]);
}

#[test]
fn a_reader_that_ends_within_a_record_is_an_error() {
    let sandbox = Sandbox::new();
    let reader = ReaderReceiver::new(&b"\0\0\0\x02ok\0\0\0\x05cut"[..]);
    let builder = quick().receiver(reader.framing(Framing::LengthPrefixed));
    let mut running = Running::start(&open(sandbox.scratch()), builder);
    assert_eq!(running.take(1), ["ok"]);
    assert_fails(running.batches.next().unwrap(), ErrorKind::ReceiverFailed, &["within a record"]);
}

#[test]
fn extra_clients_wait_for_a_place_or_a_stop_and_silent_ones_hold_up_nobody() {
    let sandbox = Sandbox::new();
    let (address, listener) = listener();
    let builder = quick().receiver(listener.max_connections(5));
    let mut running = Running::start(&open(sandbox.scratch()), builder);
    let _silent = ["", "", "half a li", "half a li"].map(|bytes| send(address, bytes));
    let talker = send(address, "heard\nnever ended");
    assert_eq!(running.take(1), ["heard"]);

    let _extra = ["admitted\n", "last\n"].map(|bytes| send(address, bytes));
    wait_until(|| running.input().refused_connections == 1);
    assert_eq!((running.input().connections, running.input().records), (5, 1));
    reset(talker);
    assert_eq!(running.take(1), ["admitted"]);
    assert_eq!(running.stop(), ["last"]);
    let input = running.input();
    assert_eq!((input.connections, input.failed_connections, input.cut_off_records), (0, 1, 3));
}

#[test]
fn a_stop_delivers_what_has_arrived_whatever_the_rate_and_the_backlog() {
    let sandbox = Sandbox::new();
    let (address, listener) = listener();
    let builder = quick().max_rate(NonZeroU64::MIN).max_backlog_bytes(1000).receiver(listener);
    let mut running = Running::start(&open(sandbox.scratch()), builder);
    let _open = [(); 20].map(|()| send(address, "line\n".repeat(2000)));
    assert_eq!(running.stop().len(), 40_000);
}

#[test]
fn a_stop_delivers_what_a_finished_sender_has_left_in_its_kernel() {
    let sandbox = Sandbox::new();
    let engine = open(sandbox.scratch());
    let lines = format!("{:099}\n", 0).repeat(400_000);
    for _ in 0..5 {
        let (address, listener) = listener();
        let mut running = Running::start(&engine, quick().receiver(listener));
        let tracker = running.tracker.clone();
        thread::scope(|scope| {
            scope.spawn(|| {
                drop(send(address, &lines));
                tracker.stop();
            });
            assert_eq!(running.rest().len(), 400_000);
        });
    }
}

#[test]
fn a_stop_ends_a_peer_that_never_does() {
    let sandbox = Sandbox::new();
    let (address, listener) = listener();
    let mut running = Running::start(&open(sandbox.scratch()), quick().receiver(listener));
    let mut socket = send(address, "drip\n");
    let sender = thread::spawn(move || {
        while socket.write_all(b"drip\n").is_ok() {
            thread::sleep(Duration::from_millis(5));
        }
    });
    assert_eq!(running.stop()[0], "drip");
    sender.join().unwrap();
}

#[test]
fn a_stop_does_not_wait_for_a_quiet_reader() {
    let sandbox = Sandbox::new();
    let (pipe, mut writer) = io::pipe().unwrap();
    let builder = quick().receiver(ReaderReceiver::new(pipe));
    let mut running = Running::start(&open(sandbox.scratch()), builder);
    writer.write_all(b"whole\nhalf").unwrap();
    assert_eq!(running.take(1), ["whole"]);
    assert_eq!(running.stop(), [""; 0]);
    assert_eq!(running.input().cut_off_records, 1);
}

#[test]
fn a_stop_delivers_what_a_pipe_holds() {
    let sandbox = Sandbox::new();
    let (pipe, mut writer) = io::pipe().unwrap();
    let builder = quick().max_backlog_bytes(1).receiver(ReaderReceiver::new(pipe));
    let mut running = Running::start(&open(sandbox.scratch()), builder);
    // The backlog is full after the first, and the pauses give each of the others its own read.
    for _ in 0..10 {
        writer.write_all(b"line\n").unwrap();
        thread::sleep(Duration::from_millis(10));
    }
    drop(writer);
    assert_eq!(running.stop().len(), 10);
}

#[test]
fn a_reader_that_would_block_is_waited_for() {
    let sandbox = Sandbox::new();
    let (reader, mut writer) = UnixStream::pair().unwrap();
    reader.set_nonblocking(true).unwrap();
    let builder = quick().receiver(ReaderReceiver::new(reader));
    let mut running = Running::start(&open(sandbox.scratch()), builder);
    for line in ["first", "second"] {
        writer.write_all(format!("{line}\n").as_bytes()).unwrap();
        assert_eq!(running.take(1), [line]);
    }
}

#[test]
fn a_failed_read_ends_the_batches_with_its_error_after_the_lines_before_it() {
    let sandbox = Sandbox::new();
    let unreadable = b"whole\nhalf".chain(std::fs::File::open(sandbox.path()).unwrap());
    let builder = quick().receiver(ReaderReceiver::new(unreadable));
    let mut running = Running::start(&open(sandbox.scratch()), builder);
    assert_eq!(running.take(1), ["whole"]);
    assert_fails(running.batches.next().unwrap(), ErrorKind::ReceiverFailed, &["Is a directory"]);
}
