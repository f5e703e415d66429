//! What the store keeps for each stream, as receivers come and go.

use bytes::Bytes;
use tokio::sync::mpsc;

use super::world::{Remote, World, ms, texts};
use crate::stream::{Batches, Builder, Framing, ReceiverSupervisor, ReceiverTracker};
use crate::{ErrorKind, Result};

/// After a crash. An empty name stands for none.
fn restart(world: &mut World, names: &[&str]) -> Result<(Batches, Vec<ReceiverSupervisor>)> {
    world.crash();
    let (hand_over, mut handed) = mpsc::unbounded_channel();
    let add = |builder: Builder, &name: &&str| match name {
        "" => builder.receiver(Remote(hand_over.clone())),
        _ => builder.named_receiver(name, Remote(hand_over.clone())),
    };
    let builder = names.iter().fold(ReceiverTracker::builder(), add);
    let (_tracker, batches) = world.run(world.starting(builder))?;
    Ok((batches, names.iter().map(|_| world.run(handed.recv()).unwrap()).collect()))
}

/// Each stream pushes a block with its number as the record and the metadata.
fn used_by(names: &[&str]) -> World {
    let mut world = World::new(0);
    let (_batches, streams) = restart(&mut world, names).unwrap();
    for stream in &streams {
        let number = stream.stream().to_string();
        world.run(stream.push_block([&number], Some(number.clone().into()))).unwrap();
    }
    world
}

fn metadata(world: &mut World, names: &[&str]) -> Result<Vec<Option<Bytes>>> {
    Ok(restart(world, names)?.1.iter().map(ReceiverSupervisor::last_metadata).collect())
}

fn set(
    world: &mut World,
    stream: &ReceiverSupervisor,
    lines: &'static str,
    key: &str,
    value: Option<&str>,
) {
    let change = [(key.to_owned(), value.map(|it| it.to_owned().into()))];
    world.run(stream.push_with_positions(lines, Framing::Lines, None, change)).unwrap();
    world.pass(ms(1));
}

#[test]
fn a_named_stream_keeps_its_metadata_and_its_blocks_wherever_it_stands() {
    let mut world = used_by(&["a", "b"]);
    let (mut batches, streams) = restart(&mut world, &["b"]).unwrap();
    assert_eq!(streams[0].last_metadata().unwrap(), "1");
    let batch = world.next_batch(&mut batches);
    let blocks: Vec<_> = batch.blocks().iter().map(|it| (it.stream(), it.stream_name())).collect();
    assert_eq!(blocks, [(0, "b"), (1, "a")]);
    assert_eq!(world.run(texts(&batch)), ["1", "0"]);
    world.run(batch.ack()).unwrap();
    let found = metadata(&mut world, &["c", "b", "", "a"]).unwrap();
    assert_eq!(found, [None, Some("1".into()), None, Some("0".into())]);
}

#[test]
fn a_start_with_fewer_unnamed_receivers_is_refused_until_they_are_named() {
    let mut world = used_by(&["", ""]);
    metadata(&mut world, &[]).unwrap();
    let error = metadata(&mut world, &[""]).unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidConfig && error.to_string().contains("named_receiver")
    );
    assert_eq!(metadata(&mut world, &["1"]).unwrap(), [Some("1".into())]);
    assert_eq!(
        metadata(&mut world, &["", "", ""]).unwrap(),
        [Some("0".into()), Some("1".into()), None]
    );

    let mut without_state = World::new(0);
    metadata(&mut without_state, &["", ""]).unwrap();
    metadata(&mut without_state, &[""]).unwrap();
}

#[test]
fn a_bad_or_repeated_name_is_refused() {
    for names in [&["a", "a"][..], &["0", ""], &["a/b"], &["a\n"], &[&"a".repeat(129)]] {
        let error = metadata(&mut World::new(0), names).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidConfig, "{names:?}");
    }
}

#[test]
fn positions_without_records_make_no_batch_and_leave_no_reports() {
    let mut world = World::new(0);
    let (mut batches, streams) = restart(&mut world, &["a", "b"]).unwrap();
    for (stream, key, value) in
        [(0, "k", Some("1")), (1, "k", Some("2")), (0, "l", Some("3")), (0, "k", None)]
    {
        set(&mut world, &streams[stream], "", key, value);
    }
    assert!(world.try_run(batches.recv()).is_none());
    assert_eq!(world.store.names(), ["stream/head", "stream/position/a/l", "stream/position/b/k"]);
    let (_batches, streams) = restart(&mut world, &["a"]).unwrap();
    assert_eq!(streams[0].positions(), [("l".into(), "3".into())].into());

    for (key, value) in [(513, 0), (0, (16 << 10) + 1)] {
        let change = [("k".repeat(key), Some(vec![0; value].into()))];
        let push = streams[0].push_with_positions("line", Framing::Lines, None, change);
        assert_eq!(world.run(push).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn an_acknowledgement_writes_only_the_positions_that_changed_and_a_damaged_one_can_be_discarded() {
    let mut world = World::new(0);
    let (mut batches, streams) = restart(&mut world, &["a"]).unwrap();
    set(&mut world, &streams[0], "", "idle", Some("1"));
    world.store.disk().plant("stream/position/a/idle", b"");
    set(&mut world, &streams[0], "line", "busy", Some("2"));
    let batch = world.next_batch(&mut batches);
    world.run(batch.ack()).unwrap();

    assert_eq!(metadata(&mut world, &["a"]).unwrap_err().kind(), ErrorKind::Corrupt);
    let (_tracker, mut batches) =
        world.start(ReceiverTracker::builder().discard_state("stream/position/a/idle"));
    world.drain(&mut batches).1.unwrap();
    assert_eq!(world.store.names(), ["stream/head", "stream/position/a/busy"]);
}
