//! Replaying a trace.

use std::fs;

use serde_json::Value;

use crate::sandbox::Sandbox;

/// Twice over 100 keys of 1 KiB and then one of 100 KiB.
fn trace() -> String {
    String::from_iter((0..200).map(|number| format!("key-{} 1024\n", number % 100)))
        + "large 102400"
}

#[test]
fn a_replay_reports_hits_byte_hits_and_writes_and_leaves_nothing() {
    let sandbox = Sandbox::new();
    for (flags, memory_hits, writes) in [
        ("--memory 1MiB", 100.0, false),
        ("--memory 1MiB --disk-quota 8MiB", 100.0, false),
        ("--level disk_only --disk-quota 8MiB", 0.0, true),
    ] {
        let line = format!("bench --trace - --dir d --output-format=json {flags}");
        let report = sandbox.feed(&line, trace().as_bytes()).succeeds().stdout();
        let report: Value = serde_json::from_str(&report).unwrap();
        let [run] = &report["runs"].as_array().unwrap()[..] else { panic!("{report}") };
        let figure = |name: &str| (run[name].as_f64().unwrap() * 201.0).round();
        assert_eq!(
            ["hit_ratio", "memory_hit_ratio", "byte_hit_ratio"].map(figure),
            [100.0, memory_hits, 67.0]
        );
        assert_eq!(run["written_bytes"].as_u64().unwrap() >= 204_800, writes, "{flags}");
    }
    assert!(sandbox.names("d").is_empty());
}

#[test]
fn the_page_has_a_curve_and_shows_the_name_as_text() {
    let sandbox = Sandbox::new();
    sandbox.write("<b>.txt", trace());
    sandbox
        .run("bench --trace <b>.txt --memory 256KiB --report page.html")
        .succeeds()
        .prints("49.75%");
    let page = fs::read_to_string(sandbox.path("page.html")).unwrap();
    assert!(page.contains("&lt;b&gt;.txt") && !page.contains("<b>"));
    let points = page.split("points=\"").nth(1).unwrap().split('"').next().unwrap();
    assert_eq!(points.split_whitespace().count(), 5);
}

#[test]
fn a_bad_trace_or_a_jobs_option_is_named() {
    let sandbox = Sandbox::new();
    sandbox.feed("bench --trace -", b"a 1\nb two").fails("line 2: its second field is no size");
    sandbox.feed("bench --trace - --iodepth 4", b"a").fails("--iodepth is for jobs");
    sandbox.run("bench --trace absent").fails("cannot read the trace \"absent\"");
}
