//! Fuzz targets for what the views read back: broadcast pieces, map outputs and values.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use bytes::{BufMut, Bytes};
use crc_fast::crc32_iscsi as crc32c;

use super::serializer::{Decoded, Decoder, encode};
use super::{Postcard, Serializer};
use crate::blocking::wait;
use crate::fuzzing::{Target, take, take_counted};
use crate::{Config, Engine, ErrorKind, PutOptions, StorageLevel};

pub(crate) const TARGETS: &[Target] = &[
    Target { name: "broadcast", check: broadcast, seeds: broadcast_seeds },
    Target { name: "map_output", check: map_output, seeds: map_output_seeds },
    Target { name: "values", check: values, seeds: value_seeds },
];

/// Starting one for each input would take most of the time.
static ENGINE: LazyLock<Engine> = LazyLock::new(|| {
    wait(Engine::open(Config::new().dir(std::env::temp_dir()).scratch().shards(1).memory(1 << 20)))
        .unwrap()
});

/// The input is pieces, each without its own checksum. A value that comes back is the one that a
/// first piece held, and that its trailer described.
fn broadcast(mut input: &[u8]) {
    let (broadcast, mut kept) = (ENGINE.broadcast::<String>(1), Vec::new());
    for _ in 0..3 {
        let mut piece = take_counted(&mut input).to_vec();
        piece.put_u32_le(crc32c(&piece));
        if wait(broadcast.add_piece(piece.clone())).is_ok() {
            kept.push(piece);
        }
    }
    match wait(broadcast.fetch()) {
        Ok(value) => {
            let first = wait(broadcast.piece(0)).unwrap();
            let payload = &first[..first.len() - 32];
            assert!(kept.contains(&first.to_vec()) && payload.ends_with(value.as_bytes()));
            assert!(first.starts_with(&piece_of(payload)));
        }
        Err(error) => {
            use ErrorKind::{Corrupt, Missing, Serialization};
            assert!(matches!(error.kind(), Corrupt | Missing | Serialization), "{error}");
        }
    }
    wait(broadcast.destroy()).unwrap();
}

/// The only piece of broadcast 1, without its own checksum.
fn piece_of(payload: &[u8]) -> Vec<u8> {
    let mut piece = [payload, b"BYb1"].concat();
    piece.put_u64_le(1);
    piece.put_u32_le(0);
    piece.put_u64_le(payload.len() as u64);
    piece.put_u32_le(crc32c(payload));
    piece
}

fn broadcast_seeds() -> Vec<Vec<u8>> {
    let piece = piece_of(b"\x05hello");
    vec![[&[piece.len() as u8], &piece[..]].concat().repeat(2)]
}

/// The input is a block's metadata and bytes. If it opens, its partitions are the start of them.
fn map_output(mut input: &[u8]) {
    let seal = Bytes::copy_from_slice(take_counted(&mut input));
    let options = PutOptions::new(StorageLevel::MemoryOnly).metadata(seal);
    wait(ENGINE.put("shuffle_1_2_0.data", input.to_vec(), options)).unwrap();
    let output = match wait(ENGINE.map_output(1, 2)) {
        Ok(output) => output.unwrap(),
        Err(error) => {
            return assert!(matches!(error.kind(), ErrorKind::WrongType | ErrorKind::Missing));
        }
    };
    for (partition, len) in (0..).zip(output.lengths()) {
        let bytes = wait(output.read(partition..partition + 1)).unwrap();
        assert!(bytes == *input.split_off(..len as usize).unwrap());
    }
    assert!(input.len() >= 8 * output.lengths().len());
}

fn map_output_seeds() -> Vec<Vec<u8>> {
    let table = [2u64, 2, 5].map(u64::to_le_bytes);
    vec![[&b"\x12BYmap1\x03\0\0\0"[..], &table[2], b"aabbb", table.as_flattened()].concat()]
}

type Row = (u64, String, Option<Vec<i32>>, BTreeMap<u8, Vec<String>>);

/// Wherever the chunks end, the decoder gives what one pass over all the bytes does.
fn values(mut input: &[u8]) {
    let [chunk_len] = take(&mut input);
    let (mut rest, mut expected) = (input, Vec::<Row>::new());
    while let Ok(Some(row)) = Postcard.deserialize(&mut rest) {
        expected.push(row);
    }
    let (mut chunks, mut decoder) = (input.chunks(chunk_len.max(1).into()), Decoder::default());
    let mut rows = Vec::<Row>::new();
    let is_whole = loop {
        match decoder.next(&Postcard) {
            Ok(Decoded::Value(row)) => rows.push(row),
            Ok(Decoded::Hungry) => decoder.feed(chunks.next().map(Bytes::copy_from_slice)),
            end => break end.is_ok(),
        }
    };
    assert_eq!((rows, is_whole), (expected, rest.is_empty()));
}

fn value_seeds() -> Vec<Vec<u8>> {
    let full: Row = (1 << 40, "é".into(), Some(vec![-1, 300]), [(1, vec!["ab".into()])].into());
    let mut bytes = vec![3];
    encode::<Row>(&Postcard, &mut [full, Row::default()].iter(), &mut bytes, usize::MAX).unwrap();
    vec![bytes]
}
