//! Plays a script of gets and puts on a store with many callers, and times it.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use hdrhistogram::Histogram;

use super::data::Data;
use crate::host;
use crate::stores::{Callers, Store};

/// An operation on the key of this number.
#[derive(Clone, Copy)]
pub enum Op {
    Get(usize),
    Put(usize),
}

impl Op {
    pub fn number(self) -> usize {
        let (Self::Get(number) | Self::Put(number)) = self;
        number
    }
}

#[derive(Clone, Copy)]
pub enum Until {
    ScriptEnds,
    ScriptEndsOr(Duration),
    /// This share of the script is done, and then it ends or the time is up.
    ShareAnd(f64, Duration),
    /// The script repeats as needed.
    Elapsed(Duration),
}

/// What the callers did.
pub struct Tally {
    /// The latencies in nanoseconds of the puts, and of the gets that gave the right value.
    pub puts: Histogram<u64>,
    pub hits: Histogram<u64>,
    pub misses: u64,
    pub elapsed: Duration,
    pub cpu: Duration,
}

impl Tally {
    pub fn new() -> Self {
        let hits = Histogram::new(2).expect("two digits are supported");
        Self { puts: hits.clone(), hits, misses: 0, elapsed: Duration::ZERO, cpu: Duration::ZERO }
    }

    pub fn add(&mut self, other: &Self) {
        self.hits += &other.hits;
        self.puts += &other.puts;
        self.misses += other.misses;
        self.elapsed += other.elapsed;
        self.cpu += other.cpu;
    }

    /// Operations per second, not counting gets that found nothing.
    pub fn rate(&self) -> f64 {
        (self.puts.len() + self.hits.len()) as f64 / self.elapsed.as_secs_f64()
    }

    /// The share of gets that found their value.
    pub fn read_back(&self) -> f64 {
        self.hits.len() as f64 / (self.hits.len() + self.misses).max(1) as f64
    }
}

pub fn micros(latencies: &Histogram<u64>, quantile: f64) -> f64 {
    latencies.value_at_quantile(quantile) as f64 / 1e3
}

/// Operations that several callers take in turn. It is aligned so that shards share no cache line.
#[repr(align(128))]
struct Script {
    ops: Vec<Op>,
    next: AtomicUsize,
}

struct Play<S> {
    store: Arc<S>,
    data: &'static Data,
    /// One for each shard if callers are shard-local, and otherwise one in all.
    scripts: Vec<Script>,
    until: Until,
    /// The clock and the CPU time when the first caller began.
    start: OnceLock<(Instant, Duration)>,
}

/// Also gives the operations that were carried out, each once.
pub async fn play<S: Store>(
    store: &Arc<S>,
    data: &'static Data,
    script: impl IntoIterator<Item = Op>,
    callers: usize,
    until: Until,
) -> Result<(Tally, Vec<Op>)> {
    let place = store.callers();
    let mut scripts = vec![Vec::new()];
    if let Callers::Shards(engine) = &place {
        scripts.resize(engine.shards(), Vec::new());
        script
            .into_iter()
            .for_each(|op| scripts[engine.shard_of(&data.keys[op.number()])].push(op));
    } else {
        scripts[0].extend(script);
    }
    let scripts =
        scripts.into_iter().map(|ops| Script { ops, next: AtomicUsize::new(0) }).collect();
    let play =
        Arc::new(Play { store: store.clone(), data, scripts, until, start: OnceLock::new() });

    let mut total = Tally::new();
    for tally in play.run_callers(place, callers).await? {
        total.add(&tally);
    }
    let (started, cpu) = *play.start.get().expect("a caller has run");
    (total.elapsed, total.cpu) = (started.elapsed(), host::cpu_time() - cpu);
    let done =
        play.scripts.iter().flat_map(|it| it.ops.iter().take(it.next.load(Ordering::Relaxed)));
    Ok((total, done.copied().collect()))
}

impl<S: Store> Play<S> {
    async fn run_callers(self: &Arc<Self>, place: Callers, count: usize) -> Result<Vec<Tally>> {
        let callers = (0..count).map(|caller| {
            let part = caller % self.scripts.len();
            (part, self.clone().call(part))
        });
        match place {
            Callers::Tasks => {
                let tasks: tokio::task::JoinSet<_> = callers.map(|(_, caller)| caller).collect();
                tasks.join_all().await.into_iter().collect()
            }
            Callers::Threads => {
                let all_started = &Barrier::new(count);
                thread::scope(|scope| {
                    let threads = Vec::from_iter(callers.map(|(_, caller)| {
                        scope.spawn(move || {
                            all_started.wait();
                            futures_lite::future::block_on(caller)
                        })
                    }));
                    let ends = threads.into_iter().map(|thread| thread.join());
                    ends.map(|end| end.map_err(|_| anyhow!("a caller panicked"))?).collect()
                })
            }
            Callers::Shards(engine) => {
                // One task per shard starts the others: a caller that never has to wait would
                // keep its shard from taking in more, and so hold up the next shard's start.
                let mut groups = Vec::from_iter(self.scripts.iter().map(|_| Vec::new()));
                callers.for_each(|(shard, caller)| groups[shard].push(caller));
                let mut tasks = Vec::new();
                for (shard, group) in groups.into_iter().enumerate() {
                    let start = move || tokio::task::JoinSet::from_iter(group).join_all();
                    tasks.push(engine.spawn_on(shard, start).await?);
                }
                let mut tallies = Vec::new();
                for task in tasks {
                    tallies.extend(task.await?);
                }
                tallies.into_iter().collect()
            }
        }
    }

    async fn call(self: Arc<Self>, part: usize) -> Result<Tally> {
        let (Script { ops, next }, mut tally) = (&self.scripts[part], Tally::new());
        let started = self.start.get_or_init(|| (Instant::now(), host::cpu_time())).0;
        let (share, limit, repeats) = match self.until {
            Until::ScriptEnds => (0.0, Duration::MAX, false),
            Until::ScriptEndsOr(limit) => (0.0, limit, false),
            Until::ShareAnd(share, limit) => (share, limit, false),
            Until::Elapsed(limit) => (0.0, limit, !ops.is_empty()),
        };
        let (least, mut now) = ((share * ops.len() as f64).ceil() as usize, Instant::now());
        while now - started < limit || next.load(Ordering::Relaxed) < least {
            let position = next.fetch_add(1, Ordering::Relaxed);
            let Some(&op) = ops.get(if repeats { position % ops.len() } else { position }) else {
                break;
            };
            let key = &self.data.keys[op.number()];
            match op {
                Op::Put(number) => {
                    self.store.put(key, self.data.value(number)).await?;
                    let asked = std::mem::replace(&mut now, Instant::now());
                    tally.puts.record((now - asked).as_nanos() as u64)?;
                }
                Op::Get(number) => {
                    let found = self.store.get(key, self.data.expected(number)).await?;
                    let asked = std::mem::replace(&mut now, Instant::now());
                    match found {
                        Some(true) => tally.hits.record((now - asked).as_nanos() as u64)?,
                        Some(false) => bail!("{key} came back with the wrong bytes"),
                        None => tally.misses += 1,
                    }
                }
            }
        }
        Ok(tally)
    }
}
