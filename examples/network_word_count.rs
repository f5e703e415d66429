//! Spark's NetworkWordCount: the commonest words of each second, from every connection to a port.
//!
//! Run `cargo run --example network_word_count`, then `nc localhost PORT < README.md` with the port
//! that it prints. An argument such as `127.0.0.1:9999` chooses the address.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::env;

use blockyard::stream::{ReceiverTracker, TcpListenerReceiver};
use blockyard::{Config, Engine};

#[tokio::main]
async fn main() -> blockyard::Result<()> {
    let listener =
        TcpListenerReceiver::bind(env::args().nth(1).as_deref().unwrap_or("127.0.0.1:0"))?;
    println!("listening on {}", listener.local_addr());

    let engine = Engine::open(Config::new().dir(env::temp_dir()).scratch()).await?;
    let (_tracker, mut batches) =
        ReceiverTracker::builder().receiver(listener).start(&engine).await?;

    while let Some(batch) = batches.recv().await? {
        // The words point into the store's own memory, so the blocks are held until they are counted.
        let mut blocks = Vec::new();
        for block in batch.blocks() {
            blocks.push(batch.read(block).await?);
        }
        let mut counts = HashMap::<&[u8], u64>::new();
        let words = blocks.iter().flatten().flat_map(|line| line.split(u8::is_ascii_whitespace));
        for word in words.filter(|word| !word.is_empty()) {
            *counts.entry(word).or_default() += 1;
        }

        let mut counts = Vec::from_iter(counts);
        counts.sort_by_key(|&(word, count)| (Reverse(count), word));
        println!("{} lines, {} different words", batch.records(), counts.len());
        for (word, count) in counts.into_iter().take(10) {
            println!("{count:>10} {:?}", String::from_utf8_lossy(word));
        }
        batch.ack().await?;
    }
    engine.stop().await
}
