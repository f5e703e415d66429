//! The real tracker over real shards on the simulated disk, with kills, power losses and
//! failed writes.

use std::future::{pending, poll_fn};
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Poll;

use fastrand::Rng;
use futures_lite::future::or;

use super::crashes::Seen;
use super::world::{World, ms};
use crate::io::Clock;
use crate::io::sim::{Crash, Fault, Machine};
use crate::simulation::process::Process;
use crate::simulation::setting;
use crate::{Config, Error, SyncMode};

/// One process's life, which ends after `steps` of I/O. Returns whether the log was finished first.
fn live(machine: &Machine, random: &mut Rng, seen: &mut Seen, mut steps: u32) -> bool {
    let sync = [SyncMode::Always, SyncMode::OnFlush, SyncMode::Interval(ms(100))];
    let config =
        Config::new().scratch().dirs(["/a", "/b"]).shards(random.usize(1..4)).memory(1 << 20);
    let config = config.segment_size(64 << 10).persistent(sync[random.usize(..3)]);
    let (mut faults, is_failing) = (random.fork(), random.u8(..3) == 0);
    machine.inject(move |fault, _| match fault {
        Fault::Short | Fault::Interrupt => faults.u8(..20) == 0,
        Fault::NoSpace | Fault::WriteError | Fault::SyncError | Fault::MetadataError => {
            is_failing && faults.u8(..150) == 0
        }
        // These can cost a block, which the engine's own simulation judges.
        _ => false,
    });

    let (mut process, mut world) = (Process::start(machine, config, random.u64(..)), World::new(0));
    let (engine, opened) = (process.engine.clone(), process.opened());
    let (stream_clock, disk_clock) = (world.clock.clone(), process.clock.clone());
    let consumer = async {
        opened.await?;
        seen.consume(Arc::new(engine.clone()), stream_clock.clone()).await?;
        assert!(is_failing || engine.list("").await?.is_empty(), "a block was not swept");
        Ok::<_, Error>(())
    };
    let tasks = poll_fn(|cx| {
        world.poll_tasks(cx);
        Poll::Pending
    });
    let time = async {
        for _ in 0..100_000 {
            disk_clock.sleep(ms(50)).await;
            stream_clock.jump_to_next_deadline();
        }
        pending().await
    };
    let life = process.run(or(consumer, or(tasks, time)), &mut |_| {
        steps -= 1;
        if steps == 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    let Some(outcome) = life.continue_value() else { return false };
    assert!(is_failing || outcome.is_ok(), "{outcome:?}");
    outcome.is_ok() && !is_failing
}

#[test]
#[ignore = "slow"]
fn streams_in_the_simulation_lose_and_repeat_nothing() {
    let (seeds, mut crashes) = (setting("BLOCKYARD_SIM_STREAM_SEEDS").unwrap_or(60), 0);
    for seed in 0..seeds {
        println!("seed {seed}");
        let (mut machine, mut random) = (Machine::new(seed), Rng::with_seed(seed));
        let mut seen = Seen::default();
        // Lives grow longer, so that one of them reaches the end.
        for longest in (200..).step_by(30) {
            let steps = random.u32(1..longest);
            if live(&machine, &mut random, &mut seen, steps) {
                break;
            }
            let crash = [Crash::Kill, Crash::PowerLoss, Crash::Blackout][random.usize(..3)];
            (machine, crashes) = (machine.after(crash, random.u64(..)), crashes + 1);
        }
        seen.assert_complete();
    }
    println!("{crashes} crashes");
    assert!(crashes > 3 * seeds);
}
