//! Looking at blocks, expiring and removing them, and the program's own manual.

use serde_json::{Value, json};

use crate::sandbox::Sandbox;

#[test]
fn ls_and_stat_show_size_and_expiry() {
    let sandbox = Sandbox::new();
    sandbox.feed("put --dir s a\nb", b"0123456789").succeeds();
    sandbox.write("file", "x");
    sandbox.run("put --dir s --ttl 9000Years z file").succeeds();
    let last_date = "9999-12-31T23:59:59Z";
    let long = sandbox.run("ls --dir s -l").succeeds().stdout();
    assert_eq!(long, format!("10  {:20}  \"a\\nb\"\n 1  {last_date}  z\n", "-"));
    let lines = sandbox.run("ls --dir s --json a").succeeds().stdout();
    let expected = json!({ "id": "a\nb", "size": 10, "level": "disk_only", "expires_at": null });
    assert_eq!(serde_json::from_str::<Value>(&lines).unwrap(), expected);

    sandbox.run("stat --dir s z").succeeds().prints(last_date).prints("metadata  mode=");
    let stat = sandbox.run("stat --dir s z --json").succeeds().stdout();
    let stat: Value = serde_json::from_str(&stat).unwrap();
    assert!(stat["size"] == 1 && stat["metadata_hex"].as_str().unwrap().starts_with("6d6f64653d"));
    sandbox.run("stat --dir s absent").fails("there is no block \"absent\"");
    sandbox.store_ids(&["\u{9b}2J\u{202e}"]);
    for line in ["ls --dir s --json", "stat --dir s --json \u{9b}2J\u{202e}"] {
        assert!(sandbox.run(line).succeeds().prints(r"\u009b2J\u202e").stdout().is_ascii());
    }
    for ttl in ["5", "0s"] {
        sandbox.run(&format!("put --dir s --ttl {ttl} z file")).says("a time above 0 with a unit");
    }
}

#[test]
fn compressed_blocks_take_less_space_and_need_no_option_to_read() {
    let (sandbox, text) = (Sandbox::new(), "a line of text\n".repeat(400_000));
    sandbox.write("tree/large", &text);
    sandbox.run("import --dir s --compress ZSTD tree").succeeds();
    sandbox.feed("put --dir s --compress lz4 small", &text.as_bytes()[..90_000]).succeeds();
    let stats = sandbox.run("stats --dir s --json").succeeds().stdout();
    let stats: Value = serde_json::from_str(&stats).unwrap();
    assert!(stats["block_bytes"] == 6_090_000 && stats["live_bytes"].as_u64() < Some(60_000));
    assert!(sandbox.run("get --dir s large").succeeds().stdout() == text);
    assert!(sandbox.run("get --dir s small --range 15..").succeeds().stdout() == text[15..90_000]);
    sandbox.run("put --dir s --compress gzip x").says("none, lz4, zstd");
}

#[test]
fn rm_takes_a_prefix_but_not_an_empty_one() {
    let sandbox = Sandbox::new();
    sandbox.store_ids(&["logs/1", "logs/2", "logsheet"]);
    sandbox.run("rm --dir s --prefix=").says("a value is required");
    sandbox.run("rm --dir s --prefix logs/").succeeds().says("removed 2 blocks");
    sandbox.run("rm --dir s --prefix logs/").fails("no block's id starts with");
    sandbox.run("rm --dir s --prefix logs/ --force").succeeds();
    assert_eq!(sandbox.run("ls --dir s").succeeds().stdout(), "logsheet\n");
}

#[test]
fn bash_completes_an_option_and_the_manual_has_every_command() {
    let sandbox = Sandbox::new();
    let complete = "source ./script; COMP_WORDS=(blockyard put --tt); COMP_CWORD=2
        _blockyard blockyard --tt put; echo ${COMPREPLY[@]}";
    let script = format!("blockyard completions bash > script; bash -c '{complete}'");
    assert_eq!(sandbox.shell(&script).succeeds().stdout(), "--ttl\n");
    let page = sandbox.run("man").succeeds().prints(".TH blockyard 1").prints(r"\-\-ttl");
    assert!(
        ["PUT", "STAT", "STREAM"].iter().all(|it| page.stdout().contains(&format!("\n.SH {it}\n")))
    );
}
