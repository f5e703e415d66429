//! The commands. Each is a module with a clap `Args`, whose doc comment is its help, and a `run`.

mod bench;
mod compact;
mod doctor;
mod export;
mod get;
mod import;
mod ls;
mod put;
mod repair;
mod rm;
mod stats;
mod stream;
mod verify;

#[derive(clap::Subcommand)]
pub enum Command {
    Put(put::Args),
    Get(get::Args),
    Rm(rm::Args),
    Ls(ls::Args),
    Import(import::Args),
    Export(export::Args),
    Stats(stats::Args),
    Verify(verify::Args),
    Repair(repair::Args),
    Compact(compact::Args),
    Doctor(doctor::Args),
    Bench(bench::Args),
    Stream(stream::Args),
}

impl Command {
    pub fn run(self, is_named_fio: bool) -> anyhow::Result<()> {
        match self {
            Self::Put(args) => put::run(args),
            Self::Get(args) => get::run(args),
            Self::Rm(args) => rm::run(args),
            Self::Ls(args) => ls::run(args),
            Self::Import(args) => import::run(args),
            Self::Export(args) => export::run(args),
            Self::Stats(args) => stats::run(args),
            Self::Verify(args) => verify::run(args),
            Self::Repair(args) => repair::run(args),
            Self::Compact(args) => compact::run(args),
            Self::Doctor(args) => doctor::run(args),
            Self::Bench(args) => bench::run(args, is_named_fio),
            Self::Stream(args) => stream::run(args),
        }
    }
}
