//! `--config`.

use crate::sandbox::Sandbox;

fn shards(sandbox: &Sandbox, flags: &str) -> usize {
    let json = sandbox.run(&format!("stats --json {flags}")).succeeds().stdout();
    serde_json::from_str::<serde_json::Value>(&json).unwrap()["shards"].as_array().unwrap().len()
}

#[test]
fn a_file_names_the_store_and_flags_override_it() {
    let sandbox = Sandbox::new();
    let text = "\u{feff}dirs = ['a', 'b']\r\nshards = 3\r\nio = 'Blocking'\r\nmetrics = 'mine'\r\n";
    sandbox.write("c.toml", text);
    sandbox.feed("put --config c.toml greeting", b"hello").succeeds();
    sandbox.run("get --dir a --dir b greeting").succeeds().prints("hello");
    sandbox.run("stats --json --config c.toml").succeeds().prints("\"blocking\"");
    assert_eq!(shards(&sandbox, "--config c.toml"), 3);
    assert_eq!(shards(&sandbox, "--shards 5 --config c.toml"), 5);

    sandbox.feed("put --config c.toml --dir other elsewhere", b"").succeeds();
    assert_eq!(sandbox.run("ls --dir other").succeeds().stdout(), "elsewhere\n");
    assert_eq!(sandbox.run("ls --config c.toml").succeeds().stdout(), "greeting\n");
}

#[test]
fn a_size_means_the_same_as_its_flag() {
    let sandbox = Sandbox::new();
    sandbox.write("c.toml", "dirs = ['s']\nshards = 1\ndisk_quota = '1000k'");
    sandbox.run("put --config c.toml id").fails("quota is 1024000");
    sandbox.run("put --config c.toml --disk-quota 999k id").fails("quota is 1022976");
}

#[test]
fn a_temporary_store_stays_temporary() {
    let sandbox = Sandbox::new();
    sandbox.write("c.toml", "cache = '1GiB'\npersistent = 'always'\ncreate_if_missing = false");
    sandbox.feed("stream - --config c.toml", b"line\n").succeeds().prints("line");
    sandbox.run("doctor --config c.toml").succeeds();
    sandbox.run("bench --config c.toml --name=j --rw=write --size=64k").succeeds();
    assert_eq!(sandbox.names(""), ["c.toml"]);
}

#[test]
fn a_bad_file_is_refused_with_its_line_before_anything_is_made() {
    let sandbox = Sandbox::new();
    for (text, reason) in [
        (&b"dirs = ['s']\n\nmemroy = '1G'"[..], "line 3, `memroy = '1G'`: unknown field `memroy`"),
        (b"memory = 'lots'", "line 1, `memory = 'lots'`: invalid value"),
        (b"dirs = ['s']\nmemory = 64MiB", "line 2"),
        (b"shards = 1\nshards = 2", "duplicate"),
        (b"dirs = ['~/s']", "not expanded"),
        (b"cache = '1G'\ndisk_quota = '1G'", "leave out `disk_quota`"),
        (b"\"\\u001b[2J\" = 1", "\\u{1b}[2J"),
        (b"\xff\xfed\0", "UTF-8"),
        (&[b'#'; (1 << 20) + 1], "larger than 1.0 MiB"),
        (b"shards = 1", "no store was named"),
    ] {
        sandbox.write("c.toml", text);
        assert!(!sandbox.run("put --config c.toml id").fails(reason).stderr().contains('\u{1b}'));
    }
    sandbox.run("put --config absent.toml id").fails("absent.toml").says("No such file");
    assert_eq!(sandbox.names(""), ["c.toml"]);
}
