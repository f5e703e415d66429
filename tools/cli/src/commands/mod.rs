//! The commands. Each is a module with a clap `Args`, whose doc comment is its help, and a `run`.

mod backup;
mod bench;
mod compact;
mod completions;
mod doctor;
mod export;
mod get;
mod import;
mod ls;
mod man;
mod put;
mod repair;
mod rm;
mod stat;
mod stats;
mod stream;
mod verify;

#[derive(clap::Subcommand)]
pub enum Command {
    Put(put::Args),
    Get(get::Args),
    Rm(rm::Args),
    Ls(ls::Args),
    Stat(stat::Args),
    Import(import::Args),
    Export(export::Args),
    Backup(backup::Args),
    Stats(stats::Args),
    Verify(verify::Args),
    Repair(repair::Args),
    Compact(compact::Args),
    Doctor(doctor::Args),
    Bench(bench::Args),
    Stream(stream::Args),
    Completions(completions::Args),
    Man(man::Args),
}

impl Command {
    /// `program` describes the whole command line.
    pub fn run(self, program: clap::Command, is_named_fio: bool) -> anyhow::Result<()> {
        match self {
            Self::Put(args) => put::run(args),
            Self::Get(args) => get::run(args),
            Self::Rm(args) => rm::run(args),
            Self::Ls(args) => ls::run(args),
            Self::Stat(args) => stat::run(args),
            Self::Import(args) => import::run(args),
            Self::Export(args) => export::run(args),
            Self::Backup(args) => backup::run(args),
            Self::Stats(args) => stats::run(args),
            Self::Verify(args) => verify::run(args),
            Self::Repair(args) => repair::run(args),
            Self::Compact(args) => compact::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Bench(args) => bench::run(args, is_named_fio),
            Self::Stream(args) => stream::run(args),
            Self::Completions(args) => completions::run(args, program),
            Self::Man(_) => man::run(program),
        }
    }
}
