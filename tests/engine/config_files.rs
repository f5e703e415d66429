//! A configuration read with serde.

use std::time::Duration;

use blockyard::{Compression, Config, IoMode, Pinning, SyncMode};

#[track_caller]
fn assert_reads(text: &str, expected: Config) {
    let read: Config = toml::from_str(text).unwrap();
    assert_eq!(format!("{read:?}"), format!("{expected:?}"), "{text}");
}

#[test]
fn every_key_sets_what_its_method_sets() {
    let text = r#"
        dirs = ["/a", "b"]
        persistent = "1.5s"
        create_if_missing = false
        lock_timeout = "2m"
        busy_poll = "200us"
        index_memory = "1G"
        shards = 2
        pinning = [4, 9]
        memory = "64M"
        disk_quota = "1.5 GB"
        retire_dirs = ["/c", "/d"]
        io = "blocking"
        direct_io = false
        compression = "LZ4"
        sub_dirs = 7
        pack_below = 0
        segment_size = "1MiB"
        max_get_size = 4_096
    "#;
    let expected = Config::new()
        .dirs(["/a", "b"])
        .persistent(SyncMode::Interval(Duration::from_millis(1500)))
        .create_if_missing(false)
        .lock_timeout(Duration::from_secs(120))
        .busy_poll(Duration::from_micros(200))
        .index_memory(1 << 30)
        .shards(2)
        .pinning(Pinning::Cpus(vec![4, 9]))
        .memory(64 << 20)
        .disk_quota(1_500_000_000)
        .retire_dir("/c")
        .retire_dir("/d")
        .io(IoMode::Blocking)
        .direct_io(false)
        .compression(Compression::Lz4)
        .sub_dirs(7)
        .pack_below(0)
        .segment_size(1 << 20)
        .max_get_size(4096);
    assert_reads(text, expected.clone());
    assert_reads(&format!("\u{feff}{}", text.replace('\n', "\r\n")), expected);
    assert_reads("", Config::new());
}

#[test]
fn words_are_read_in_any_letter_case() {
    let minute = SyncMode::Interval(Duration::from_secs(60));
    for (text, expected) in [
        ("persistent = true", Config::new().persistent(SyncMode::Always)),
        ("persistent = false", Config::new().scratch()),
        ("persistent = 'False'", Config::new().scratch()),
        ("persistent = 'Always'", Config::new().persistent(SyncMode::Always)),
        ("persistent = 'on_flush'", Config::new().persistent(SyncMode::OnFlush)),
        ("persistent = 'OnFlush'", Config::new().persistent(SyncMode::OnFlush)),
        ("persistent = '1M'", Config::new().persistent(minute)),
        ("pinning = 'OFF'", Config::new().pinning(Pinning::Off)),
        ("io = ' io_uring '", Config::new().io(IoMode::Uring)),
        ("cache = '10g'", Config::new().cache(10 << 30)),
        ("cache = '10g'\npersistent = '1m'", Config::new().cache(10 << 30).persistent(minute)),
    ] {
        assert_reads(text, expected);
    }
}

#[test]
fn json_serves_as_well() {
    let read: Config = serde_json::from_str(r#"{"dirs": ["d"], "memory": 65536}"#).unwrap();
    assert_eq!(format!("{read:?}"), format!("{:?}", Config::new().dir("d").memory(65536)));
}

#[test]
fn metrics_are_named() {
    assert_reads("metrics = 'thumbnails'", Config::new().metrics("thumbnails"));
}

#[test]
fn a_mistake_is_an_error_that_says_what_is_expected() {
    for (text, phrase) in [
        ("memroy = '1GiB'", "unknown field `memroy`"),
        ("[store]\nmemory = '1GiB'", "unknown field `store`"),
        ("memory = '1,5G'", "expected a size"),
        ("memory = '99EiB'", "expected a size"),
        ("memory = -1", "expected a size"),
        ("memory = 1.5", "expected a size"),
        ("lock_timeout = 30", "with a unit"),
        ("lock_timeout = '18446744073709551615s 1000ms'", "with a unit"),
        ("lock_timeout = '30'", "with a unit"),
        ("persistent = 'sometimes'", "\"on_flush\""),
        ("pinning = [-1]", "a list of CPUs"),
        ("io = 'epoll'", "\"blocking\""),
        ("dirs = ['~/blocks']", "not expanded"),
        ("dirs = ['$HOME/blocks']", "not expanded"),
        ("dirs = ['']", "a directory"),
        ("cache = '1G'\ndisk_quota = '2G'", "leave out `disk_quota`"),
        ("cache = '1G'\npersistent = false", "a cache is persistent"),
    ] {
        let error = toml::from_str::<Config>(text).unwrap_err();
        assert!(error.message().contains(phrase), "{text}: {error}");
    }
}
