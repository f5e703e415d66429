//! The server, as an HTTP client sees it.

mod client;

use std::io::{Read, Write};
use std::net::Shutdown;
use std::time::Duration;
use std::{fs, thread};

use client::{Reply, Server, command, sandbox};

/// The comparison is fair only if both do the same job.
fn on_both_stores(flags: &str, test: impl Fn(&Server)) {
    for store in ["--memory 4MiB --dir", "--plain-files"] {
        let dir = sandbox();
        test(&Server::start(&dir, &format!("{store} store {flags}")));
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 1, "something left the store");
    }
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(length as u64).fill(&mut bytes);
    bytes
}

#[test]
fn blocks_are_put_got_and_deleted() {
    on_both_stores("", |server| {
        for (id, size) in [("a", 0), ("a", 65536), ("../up", 5), ("b/%C3%A9%20c", (9 << 20) + 1)] {
            let (data, delete) = (noise(size), format!("DELETE /blocks/{id}"));
            assert_eq!(server.put(id, b"replaced").status, 204);
            assert_eq!(server.put(id, &data).status, 204);
            let got = server.get(id);
            assert!(got.status == 200 && got.body == data, "{id}");
            assert_eq!(got.header("content-type"), Some("application/octet-stream"));
            let head = server.ask(&format!("HEAD /blocks/{id}"), "");
            assert_eq!(head.header("content-length"), Some(&*size.to_string()));
            assert!(head.body.is_empty());
            assert_eq!(server.ask(&delete, "").status, 204);
            assert_eq!((server.get(id).status, server.ask(&delete, "").status), (404, 404));
        }
        assert_eq!(server.get(&"x".repeat(1025)).status, 400);
        assert_eq!(server.put(&"x".repeat(1025), b"").status, 400);
    });
}

#[test]
fn ranges_follow_the_standard() {
    on_both_stores("", |server| {
        server.put("digits", b"0123456789");
        for (range, status, content_range, body) in [
            ("bytes=2-4", 206, Some("bytes 2-4/10"), "234"),
            ("bytes=7-", 206, Some("bytes 7-9/10"), "789"),
            ("bytes=-2", 206, Some("bytes 8-9/10"), "89"),
            ("bytes=9-99", 206, Some("bytes 9-9/10"), "9"),
            ("bytes=-99", 206, Some("bytes 0-9/10"), "0123456789"),
            ("bytes=10-", 416, Some("bytes */10"), ""),
            ("bytes=0-1,5-6", 200, None, "0123456789"),
            ("lines=1-2", 200, None, "0123456789"),
            ("bytes=2-4\r\nif-range: \"old\"", 200, None, "0123456789"),
        ] {
            let got = server.ask("GET /blocks/digits", &format!("range: {range}\r\n"));
            let got = (got.status, got.header("content-range"), &*got.text());
            assert_eq!(got, (status, content_range, body), "{range}");
        }
        let large = noise(9 << 20);
        server.put("large", &large);
        let got = server.ask("GET /blocks/large", "range: bytes=1000000-5000000\r\n");
        assert!(got.body == large[1_000_000..=5_000_000]);
    });
}

#[test]
fn a_body_that_is_too_long_or_cut_short_changes_nothing() {
    on_both_stores("--max-body 1KiB", |server| {
        assert_eq!(server.put("a", &noise(1024)).status, 204);
        let declared = server.ask("PUT /blocks/a", "content-length: 1025\r\n");
        assert!(declared.status == 413 && declared.text().contains("1024 bytes"));

        let mut chunked = server.begin("PUT /blocks/a", "transfer-encoding: chunked\r\n");
        chunked.write_all(format!("401\r\n{}", "x".repeat(1025)).as_bytes()).unwrap();
        assert_eq!(Reply::read(chunked).status, 413);

        let mut short = server.begin("PUT /blocks/a", "content-length: 10\r\n");
        short.write_all(b"12345").unwrap();
        short.shutdown(Shutdown::Write).unwrap();
        assert_eq!(Reply::read(short).status, 400);

        assert_eq!(server.ask("PUT /blocks/a", "content-range: bytes 0-0/9\r\n").status, 400);
        assert!(server.get("a").body == noise(1024));
    });
}

#[test]
fn a_signal_lets_an_upload_finish_and_a_restart_finds_it() {
    let dir = sandbox();
    fs::write(dir.path().join("c.toml"), "dirs = ['store']\npersistent = 'on_flush'").unwrap();
    let mut server = Server::start(&dir, "--config c.toml");
    let mut upload = server.begin("PUT /blocks/a", "content-length: 4\r\nexpect: 100-continue\r\n");
    upload.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    server.terminate();
    upload.write_all(b"late").unwrap();
    assert_eq!(Reply::read(upload).status, 204);
    server.exits_cleanly();
    assert_eq!(Server::start(&dir, "--dir store").get("a").text(), "late");
}

#[test]
fn a_backup_of_the_running_server_serves_what_it_had() {
    let dir = sandbox();
    let server = Server::start(&dir, "--dir store --backup-to copy");
    server.put("a", b"before");
    assert_eq!(server.ask("POST /backup", "").status, 200);
    assert!(server.ask("POST /backup", "").text().starts_with("copied 0 of"));
    server.put("a", b"after");

    let restored = Server::start(&dir, "--dir copy");
    assert_eq!(restored.get("a").text(), "before");
    assert_eq!(restored.ask("POST /backup", "").status, 404);
    let refusal = server.ask("POST /backup", "");
    assert_eq!((refusal.status, &*refusal.text()), (500, "the store failed\n"));
}

#[test]
fn the_temporary_store_reports_metrics_and_leaves_nothing() {
    let dir = sandbox();
    let mut server = Server::start(&dir, "");
    server.put("a", b"1");
    server.get("a");
    let counts_the_hit =
        |line: &str| line.starts_with("blockyard_memory_hits_total") && line.ends_with(" 1");
    // The engine publishes once a second.
    assert!((0..1200).any(|_| {
        thread::sleep(Duration::from_millis(50));
        server.ask("GET /metrics", "").text().lines().any(counts_the_hit)
    }));
    let metrics = server.ask("GET /metrics", "");
    assert!(
        metrics.text().contains("blockyard_put_seconds_bucket{")
            && !metrics.text().contains("quantile")
    );
    server.terminate();
    server.exits_cleanly();
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn a_full_store_refuses_puts_without_naming_its_files() {
    let dir = sandbox();
    fs::write(
        dir.path().join("c.toml"),
        "dirs = ['s']\nshards = 1\npersistent = true\ndisk_quota = '4M'",
    )
    .unwrap();
    let server = Server::start(&dir, "--config c.toml");
    let mut replies = (0..100).map(|number| server.put(&number.to_string(), &noise(128 << 10)));
    let refusal = replies.find(|reply| reply.status != 204).unwrap();
    assert_eq!((refusal.status, &*refusal.text()), (507, "the store is full\n"));
    assert_eq!(server.get("0").status, 200);
}

#[test]
fn it_defaults_to_loopback_and_refuses_a_misspelt_setting() {
    let dir = sandbox();
    let help = command(dir.path(), "--help").output().unwrap().stdout;
    assert!(String::from_utf8(help).unwrap().contains("[default: 127.0.0.1:8080]"));
    fs::write(dir.path().join("c.toml"), "dris = ['store']").unwrap();
    let refusal = command(dir.path(), "--config c.toml").output().unwrap();
    assert!(!refusal.status.success());
    assert!(String::from_utf8(refusal.stderr).unwrap().contains("unknown field `dris`"));
}
