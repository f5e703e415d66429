//! Fuzz targets for what the views read back: broadcast pieces, map outputs and values.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use bytes::{BufMut, Bytes};
use crc_fast::crc32_iscsi as crc32c;

use super::serializer::{Decoded, Decoder, encode};
use super::shape::Recorder;
use super::{Postcard, Serializer};
use crate::blocking::wait;
use crate::fuzzing::target::{Target, take, take_counted};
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
            assert!(kept.contains(&first.to_vec()));
            assert_eq!(postcard::from_bytes::<&str>(payload), Ok(value.as_str()));
            assert!(MAGICS.iter().any(|magic| first.starts_with(&piece_of(payload, magic))));
        }
        Err(error) => {
            use ErrorKind::{Corrupt, Missing, Serialization, Unsupported, WrongType};
            let kinds = [Corrupt, Missing, Serialization, Unsupported, WrongType];
            assert!(kinds.contains(&error.kind()), "{error}");
        }
    }
    wait(broadcast.destroy()).unwrap();
}

const MAGICS: [&[u8]; 2] = [b"BYb1", b"BYb2"];

/// The only piece of broadcast 1, without its own checksum.
fn piece_of(payload: &[u8], magic: &[u8]) -> Vec<u8> {
    let mut piece = [payload, magic].concat();
    piece.put_u64_le(1);
    piece.put_u32_le(0);
    piece.put_u64_le(payload.len() as u64);
    piece.put_u32_le(crc32c(payload));
    piece
}

fn broadcast_seeds() -> Vec<Vec<u8>> {
    let (bytes, shape) = encoded(&["hello".to_owned()]);
    let shaped = [&bytes, &shape[..], &(shape.len() as u32).to_le_bytes()].concat();
    let pieces = [piece_of(&bytes, MAGICS[0]), piece_of(&shaped, MAGICS[1])];
    pieces.map(|piece| [&[piece.len() as u8], &piece[..]].concat().repeat(2)).into()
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

/// The input is a shape and bytes. Wherever the chunks end, the decoder gives what one pass over all
/// the bytes does, or with a shape the start of that.
fn values(mut input: &[u8]) {
    let ([chunk_len], shape) = (take(&mut input), take_counted(&mut input));
    let Ok(mut decoder) = Decoder::new(shape) else { return };
    let (mut rest, mut expected) = (input, Vec::<Row>::new());
    while let Ok(Some(row)) = Postcard.deserialize(&mut rest) {
        expected.push(row);
    }
    let mut chunks = input.chunks(chunk_len.max(1).into());
    let mut rows = Vec::<Row>::new();
    let is_whole = loop {
        match decoder.next(&Postcard) {
            Ok(Decoded::Value(row)) => rows.push(row),
            Ok(Decoded::NeedsInput) => decoder.feed(chunks.next().map(Bytes::copy_from_slice)),
            end => break end.is_ok(),
        }
    };
    if !shape.is_empty() && !is_whole {
        return assert!(expected.starts_with(&rows));
    }
    assert_eq!((rows, is_whole), (expected, rest.is_empty()));
}

fn value_seeds() -> Vec<Vec<u8>> {
    let full: Row = (1 << 40, "é".into(), Some(vec![-1, 300]), [(1, vec!["ab".into()])].into());
    let (bytes, shape) = encoded(&[full, Row::default()]);
    [&[], &shape[..]].map(|shape| [&[3, shape.len() as u8], shape, &bytes].concat()).into()
}

/// The bytes and the shape.
fn encoded<T>(values: &[T]) -> (Vec<u8>, Bytes)
where
    Postcard: Serializer<T>,
{
    let (mut bytes, mut recorder) = (Vec::new(), Recorder::default());
    encode::<T>(&Postcard, &mut values.iter(), &mut bytes, &mut recorder, usize::MAX).unwrap();
    (bytes, recorder.finish().unwrap())
}
