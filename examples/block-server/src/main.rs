//! Blocks over HTTP: how a service opens an engine, serves from it, and stops it.

mod blocks;
mod files;
mod http;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use axum::Router;
use axum::routing::{get, post};
use axum::serve::ListenerExt;
use blockyard::{Config, Engine, SyncMode, parse_size};
use clap::Parser;
use futures_util::FutureExt;
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};

use crate::http::Failure;

/// How long requests may go on after a signal. Docker kills a process after ten seconds.
const GRACE: Duration = Duration::from_secs(8);

/// In seconds. Without buckets, latencies are summaries, which cannot be added up across processes.
const LATENCY_BUCKETS: [f64; 12] =
    [3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

/// Serves PUT, GET and DELETE on /blocks/ID, /metrics and /backup
#[derive(Parser)]
struct Args {
    /// Where to listen. There is no authentication, so think before leaving loopback
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    listen: SocketAddr,

    /// Keep blocks in a persistent store here [default: a temporary store]
    #[arg(long, group = "store")]
    dir: Option<PathBuf>,

    /// Take the store's settings from a TOML file
    #[arg(long, value_name = "FILE", group = "store")]
    config: Option<PathBuf>,

    /// Keep each block as a file here, through tokio::fs, for comparison
    #[arg(long, value_name = "DIR", group = "store", conflicts_with = "memory")]
    plain_files: Option<PathBuf>,

    /// Back the store up to this directory at each POST /backup
    #[arg(long, value_name = "DIR", requires = "store", conflicts_with = "plain_files")]
    backup_to: Option<PathBuf>,

    /// The budget for blocks in memory [default: a quarter of the memory limit]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,

    /// The largest block that a PUT may store
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "1GiB")]
    max_body: u64,
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    if let Some(dir) = args.plain_files {
        return serve(files::routes(dir, args.max_body).await?, args.listen).await;
    }
    // The recorder must be there before the engine opens.
    let recorder = PrometheusBuilder::new().set_buckets(&LATENCY_BUCKETS)?.install_recorder()?;
    let engine = Engine::open(args.config()?.metrics("blocks")).await?;
    let mut routes = blocks::routes(engine.clone(), args.max_body)
        .route("/metrics", get(async move || recorder.render()));
    if let Some(dest) = args.backup_to {
        let engine = engine.clone();
        routes = routes.route("/backup", post(move || back_up(engine, dest)));
    }
    let served = serve(routes, args.listen).await;
    // Dropping the engine would stop it too, but could not report a failed sync.
    engine.stop().await?;
    served
}

/// The operator names `dest`, never the client. A client that hangs up drops this future, which leaves the
/// last backup.
async fn back_up(engine: Engine, dest: PathBuf) -> Result<String, Failure> {
    let backup = engine.backup(dest).await.map_err(|error| Failure::Store(error.into()))?;
    Ok(format!("copied {} of {} bytes\n", backup.copied_bytes, backup.total_bytes))
}

impl Args {
    fn config(&self) -> Result<Config> {
        let config = match (&self.config, &self.dir) {
            (Some(file), _) => {
                let read = || anyhow::Ok(toml::from_str(&std::fs::read_to_string(file)?)?);
                read().with_context(|| format!("cannot use {file:?}"))?
            }
            (None, Some(dir)) => Config::new().dir(dir).persistent(SyncMode::Always),
            (None, None) => Config::new().dir(std::env::temp_dir()).scratch(),
        };
        Ok(self.memory.into_iter().fold(config, Config::memory))
    }
}

/// Serves until SIGINT or SIGTERM, and then lets the requests under way finish.
async fn serve(routes: Router, address: SocketAddr) -> Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let signalled = async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        eprintln!("stopping");
    }
    .shared();

    let listener = TcpListener::bind(address).await;
    let listener = listener.with_context(|| format!("cannot listen on {address}"))?;
    eprintln!("listening on http://{}", listener.local_addr()?);
    // A body that follows its headers must not wait for their acknowledgement.
    let listener = listener.tap_io(|socket| _ = socket.set_nodelay(true));
    tokio::select! {
        served = axum::serve(listener, routes).with_graceful_shutdown(signalled.clone()) => served?,
        () = signalled.then(|()| tokio::time::sleep(GRACE)) => eprintln!("cut off slow requests"),
    }
    Ok(())
}
