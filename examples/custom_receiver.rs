//! A reliable receiver: it reads a log that can be replayed, and keeps its offset with each block.
//!
//! Run `cargo run --example custom_receiver -- DIR`, kill it at any moment, and run it again. It goes
//! on where it was, and each event is in exactly one batch.

use std::env;
use std::time::{Duration, UNIX_EPOCH};

use blockyard::blocking::Engine;
use blockyard::stream::{Exit, Receiver, ReceiverSupervisor, ReceiverTracker};
use blockyard::{BoxError, Config, SyncMode};

/// Stands in for a message broker.
struct EventLog {
    len: u64,
}

impl EventLog {
    async fn fetch(&self, offset: u64) -> Vec<String> {
        tokio::time::sleep(Duration::from_millis(100)).await;
        (offset..self.len).take(20).map(|number| format!("event {number}")).collect()
    }
}

impl Receiver for EventLog {
    async fn receive(&mut self, supervisor: &ReceiverSupervisor) -> Result<Exit, BoxError> {
        let mut offset = match supervisor.last_metadata() {
            Some(stored) => str::from_utf8(&stored)?.parse()?,
            None => 0,
        };
        while offset < self.len {
            let events = self.fetch(offset).await;
            offset += events.len() as u64;
            supervisor.push_block(events, Some(offset.to_string().into())).await?;
            // The events are durable now, so a broker could be told to forget them.
        }
        Ok(Exit::Finished)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let dir = env::args_os().nth(1).ok_or("name a directory for the store")?;
    let engine = Engine::open(Config::new().dir(dir).persistent(SyncMode::Always))?;
    let builder = ReceiverTracker::builder().named_receiver("events", EventLog { len: 1000 });
    let (_tracker, batches) = builder.blocking_start(engine.as_async())?;

    for batch in batches.blocking() {
        let batch = batch?;
        let time = batch.time().duration_since(UNIX_EPOCH)?.as_millis();
        for block in batch.blocks() {
            for event in &batch.blocking_read(block)? {
                println!("batch {time}: {}", str::from_utf8(event)?);
            }
        }
        batch.blocking_ack()?;
    }
    Ok(engine.stop()?)
}
