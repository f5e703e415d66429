//! The parser of fio's job files. It belongs to the command line, which is no library.

use blockyard::fuzzing::Target;

#[allow(dead_code, unused_imports)]
#[path = "../../tools/cli/src/bench/job/mod.rs"]
mod job;

pub static TARGET: Target = Target {
    name: "job",
    check: |input| _ = job::fuzzing::exercise(input),
    seeds: || {
        let seeds = [
            include_str!("../../tools/cli/jobs/quick.fio"),
            include_str!("../../tools/cli/jobs/mixed.fio"),
            include_str!("../../tools/cli/jobs/stream.fio"),
            "[a]\ninclude depth.inc\nsize=(${SIXTEEN}k*$ncpus)\nbssplit=1k/50:4k\nrate=1m,2m",
        ];
        let options = job::names::all().map(|name| format!("[a]\nsize=1m\n{name}=1"));
        seeds.into_iter().map(String::from).chain(options).map(String::into_bytes).collect()
    },
};
