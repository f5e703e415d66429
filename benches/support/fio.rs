//! Running fio at its best.

use std::path::Path;
use std::process::Command;

/// The engine's buffers are huge pages, which make large transfers several times faster on some
/// devices. This gives fio the same.
const HUGE_PAGE_MALLOC: &str = "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=0x4000000:\
    glibc.malloc.mmap_threshold=0x2000000:glibc.malloc.trim_threshold=0x40000000";

/// Runs direct I/O on preallocated files in `dir`, and gives the report of all jobs together.
pub fn run(dir: &Path, options: &str) -> serde_json::Value {
    let output = Command::new("fio")
        .env("GLIBC_TUNABLES", HUGE_PAGE_MALLOC)
        .current_dir(dir)
        .args(["--name=peer", "--ioengine=io_uring", "--direct=1", "--fallocate=posix"])
        .args(["--thread", "--group_reporting", "--output-format=json"])
        .args(options.split_whitespace())
        .output()
        .expect("fio is installed (on Debian: apt-get install fio)");
    assert!(output.status.success(), "fio: {}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_slice::<serde_json::Value>(&output.stdout).unwrap()["jobs"][0].take()
}
