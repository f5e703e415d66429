use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fmt::Debug;
use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU32;
use std::time::Duration;

use serde::de::{DeserializeOwned, SeqAccess, Visitor};
use serde::ser::SerializeTuple;
use serde::{Deserializer, Serializer};

use super::*;
use crate::Result;
use crate::storage::Postcard;
use crate::storage::serializer::{Decoded, Decoder, encode};

trait Value: Serialize + DeserializeOwned + PartialEq + Debug {}
impl<T: Serialize + DeserializeOwned + PartialEq + Debug> Value for T {}

macro_rules! types {
    ($($item:item)*) => { $(#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)] $item)* };
}

/// The bytes and the shape.
fn write<T: Value>(values: &[T]) -> Result<(Vec<u8>, Bytes)> {
    let (mut bytes, mut recorder) = (Vec::new(), Recorder::default());
    encode::<T>(&Postcard, &mut values.iter(), &mut bytes, &mut recorder, usize::MAX)?;
    let plain: Vec<_> = values.iter().flat_map(|it| postcard::to_stdvec(it).unwrap()).collect();
    assert!(bytes == plain, "the bytes are not postcard's");
    Ok((bytes, recorder.finish()?))
}

fn read<R: Value>(values: &[impl Value]) -> impl Iterator<Item = Result<R>> {
    let (bytes, shape) = write(values).unwrap();
    let mut decoder = Decoder::of_whole(bytes.into(), &shape).unwrap();
    std::iter::from_fn(move || match decoder.next(&Postcard) {
        Ok(Decoded::Value(value)) => Some(Ok(value)),
        Ok(_) => None,
        Err(error) => Some(Err(error)),
    })
}

#[track_caller]
fn assert_reads<R: Value>(written: &[impl Value], expected: &[R]) {
    assert_eq!(read(written).collect::<Result<Vec<R>>>().unwrap(), expected);
}

#[track_caller]
fn assert_round_trips(values: &[impl Value]) {
    assert_reads(values, values);
}

/// The very first value is refused.
#[track_caller]
fn assert_refused<R: Value>(written: &[impl Value], difference: &str) {
    let error = read::<R>(written).next().unwrap().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WrongType, "{error}");
    assert!(error.to_string().contains(difference), "{error}");
}

types! {
    struct Point<T> { x: T, y: T }
    struct Swapped { y: u32, x: u32 }
    struct Meters(u32);
    enum Event<T> { Idle, Key(T), Move(T, T), Resize { size: Point<T> } }
    enum Tree<T> { Leaf(T), Pair(Box<Tree<T>>, Box<Tree<T>>), Many(Vec<Tree<T>>) }
}

const POINT: Point<u32> = Point { x: 1, y: 2 };

#[test]
fn a_primitive_reads_only_as_itself() {
    macro_rules! each_pair {
        ($($type:ident),*) => { each_pair!(= [$($type),*] $($type),*) };
        (= $all:tt $($written:ty),*) => { $(each_pair!(@ $written, $all);)* };
        (@ $written:ty, [$($read:ty),*]) => {$(
            let first = read::<$read>(&[<$written>::default()]).next().unwrap();
            let is_same = stringify!($written) == stringify!($read);
            assert_eq!(first.err().map(|it| it.kind()), (!is_same).then_some(ErrorKind::WrongType));
        )*};
    }
    each_pair!(bool, u8, u16, u32, u64, u128, i8, i16, i32, i64, i128, f32, f64, char, String);
    assert_refused::<i32>(&[1u32, 2, 3], "u32 was written, and i32 is read");
}

#[test]
fn another_structure_is_refused_with_the_place_where_it_differs() {
    types! {
        struct Short { x: u32 }
        struct Long { x: u32, y: u32, #[serde(default)] z: u32 }
    }
    assert_refused::<Swapped>(&[POINT], r#"field "x" was written, and field "y" is read"#);
    assert_refused::<Short>(&[POINT], "2 fields was written, and a struct of 1");
    assert_refused::<Long>(&[POINT, POINT], "2 fields was written, and a struct of 3");
    assert_refused::<(u32, u32)>(&[POINT], "struct was written, and tuple");
    assert_refused::<[u8; 3]>(&[[1u8, 2]; 3], "2 elements");
    assert_refused::<(i8, u8)>(&[(1u8, 1i8)], "in element 0");
    assert_refused::<Option<i32>>(&[Some(1u32)], "u32 was written");
    assert_refused::<Vec<u32>>(&[Some(1u32)], "option was written, and sequence");
    assert_refused::<String>(&[vec![65u8]], "sequence was written, and string");
    assert_refused::<BTreeMap<i8, u8>>(&[BTreeMap::from([(1u8, 1u8)])], "in a map's key");
    assert_refused::<BTreeMap<u8, i8>>(&[BTreeMap::from([(1u8, 1u8)])], "in a map's value");
    assert_refused::<Vec<Event<i32>>>(
        &[vec![Event::Idle, Event::Resize { size: POINT }]],
        r#"i32 is read, in field "x", in field "size", in variant "Resize", in a sequence"#,
    );
    // Two uses of one generic type are kept apart.
    let mixed = (POINT, Point { x: 1, y: 2 });
    assert_refused::<(Point<u32>, Point<u32>)>(&[mixed], "in element 1");
}

#[test]
fn a_variant_must_keep_its_name_and_position() {
    types! {
        enum Old { A, B, C }
        enum Reordered { B, A, C }
        enum Fewer { A }
        enum More { A, B, C, D }
        enum Filled { A(u8) }
        enum CatchAll { A, #[serde(other)] Unknown }
        enum Merged { #[serde(alias = "B")] A, C }
    }
    assert_refused::<Reordered>(&[Old::A], r#"variant "A" was written, and variant "B" is read"#);
    assert_refused::<Fewer>(&[Old::C], "an enum without it");
    assert_refused::<Filled>(&[Old::A, Old::A], "unit was written, and u8");
    assert_refused::<CatchAll>(&[Old::B], "Unknown");
    assert_reads(&[Old::C, Old::A], &[More::C, More::A]);
    assert_reads(&[Old::B], &[Merged::A]);
}

#[test]
fn names_of_types_and_containers_do_not_count() {
    types! { struct Renamed { x: Meters, y: Box<u32> } }
    assert_reads(&[POINT], &[Renamed { x: Meters(1), y: 2.into() }]);
    assert_reads(&[vec![2u8, 1, 2]], &[BTreeSet::from([1u8, 2])]);
    assert_reads::<String>(&[0u8; 0], &[]);
}

#[test]
fn the_shape_covers_what_only_later_values_hold() {
    let values = [None, Some(vec![]), Some(vec![Event::Move(1u32, 2), Event::Idle, Event::Key(3)])];
    assert_round_trips(&values);
    let outcomes = read::<Option<Vec<Event<i32>>>>(&values).map(|it| it.is_ok());
    assert_eq!(outcomes.collect::<Vec<_>>(), [true, true, false]);
}

#[test]
fn a_recursive_type_has_a_small_shape_and_is_checked_at_any_depth() {
    fn bushy(depth: u32) -> Tree<u32> {
        match depth {
            0 => Tree::Leaf(1),
            _ => Tree::Pair(bushy(depth - 1).into(), Tree::Many(vec![bushy(depth - 1)]).into()),
        }
    }
    let deep = (0..200).fold(Tree::Leaf(1), |tree, _| Tree::Many(vec![tree]));
    let trees = [deep, bushy(12)];
    assert_round_trips(&trees);
    assert!(write(&trees).unwrap().1.len() < 200);
    assert_refused::<Tree<i32>>(&trees, r#"in variant "Leaf""#);

    types! { #[serde(transparent)] struct Nameless(Vec<Nameless>); }
    let nameless = [(0..200).fold(Nameless(vec![]), |inner, _| Nameless(vec![inner]))];
    assert_round_trips(&nameless);
    assert!(write(&nameless).unwrap().1.len() < 50);
}

#[test]
fn types_that_validate_or_convert_read_as_themselves() {
    types! {
        #[serde(try_from = "u32")] struct Even(u32);
        struct Cached { key: u8, #[serde(skip)] hits: u8, marker: std::marker::PhantomData<u8> }
    }
    impl TryFrom<u32> for Even {
        type Error = &'static str;
        fn try_from(number: u32) -> Result<Self, &'static str> {
            number.is_multiple_of(2).then_some(Self(number)).ok_or("odd")
        }
    }
    assert_round_trips(&[(NonZeroU32::MAX, Duration::from_millis(1500), Even(2), 1..4u8)]);
    assert_round_trips(&["::1", "10.0.0.1"].map(|text| text.parse::<IpAddr>().unwrap()));
    assert_round_trips(&["10.0.0.1:80".parse::<SocketAddr>().unwrap()]);
    assert_round_trips(&[Ok(c"a".to_owned()), Err(std::ffi::OsString::from("b"))]);
    assert_round_trips(&[Cached { key: 1, hits: 0, marker: Default::default() }]);
    let odd = read::<Even>(&[1u32]).next().unwrap().unwrap_err();
    assert_eq!(odd.kind(), ErrorKind::Serialization);
}

#[test]
fn types_that_read_other_things_than_they_write_are_checked_too() {
    fn as_bytes<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(bytes)
    }
    types! {
        enum Aliased { #[serde(alias = "First")] A, B, C }
        #[serde(rename_all(serialize = "UPPERCASE"))]
        struct Lopsided<T> {
            #[serde(alias = "payload", serialize_with = "as_bytes")] data: Vec<u8>,
            table: HashMap<u8, T>,
            tag: Aliased,
        }
    }
    let table: HashMap<_, _> = (0..50).map(|key| (key, 7u32)).collect();
    let values = [Aliased::C, Aliased::A, Aliased::B].map(|tag| Lopsided {
        data: vec![1, 200],
        table: table.clone(),
        tag,
    });
    assert_round_trips(&values);
    assert_refused::<Lopsided<i32>>(&values, "was written");
}

#[test]
fn a_type_that_cannot_read_its_own_bytes_gives_no_wrong_values() {
    fn lenient<'de, D: Deserializer<'de>>(deserializer: D) -> Result<i32, D::Error> {
        Ok(i32::deserialize(deserializer).unwrap_or(0))
    }
    fn ignore<'de, D: Deserializer<'de>>(_: D) -> Result<u32, D::Error> {
        Ok(0)
    }
    types! {
        struct Unwritten { a: u8, #[serde(skip_serializing, default)] b: u8 }
        struct Unread { a: u8, #[serde(skip_deserializing)] b: u8 }
        struct Sparse { #[serde(skip_serializing_if = "Option::is_none")] a: Option<u8>, b: u8 }
        enum Gapped { #[serde(skip)] _A, B, C }
        struct Lenient { x: u32, #[serde(deserialize_with = "lenient")] y: i32 }
        struct Deaf { x: u32, #[serde(deserialize_with = "ignore")] y: u32 }
    }
    assert_refused::<Unwritten>(&vec![Unwritten { a: 1, b: 2 }; 2], "fields");
    assert_refused::<Unread>(&[Unread { a: 1, b: 2 }], "fields");
    assert_refused::<Gapped>(&[Gapped::B, Gapped::C], "variant");
    assert_refused::<Lenient>(&[POINT], "i32 is read");
    assert_refused::<Deaf>(&[POINT], "nothing is read");
    assert_round_trips(&[Sparse { a: Some(1), b: 1 }]);
    let error = write(&[Sparse { a: None, b: 1 }]).unwrap_err();
    assert!(error.to_string().contains(r#"leaves out field "a""#), "{error}");
}

/// A count, and then a tuple of that many numbers, or else a text.
#[derive(Debug, PartialEq)]
struct Tagged(Result<Vec<u8>, String>);

impl Serialize for Tagged {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut tuple = serializer.serialize_tuple(0)?;
        tuple.serialize_element(&self.0.as_ref().ok().map(Vec::len))?;
        match &self.0 {
            Ok(numbers) => numbers.iter().try_for_each(|it| tuple.serialize_element(it))?,
            Err(text) => tuple.serialize_element(text)?,
        }
        tuple.end()
    }
}

impl<'de> Deserialize<'de> for Tagged {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_tuple(usize::MAX, Tagged(Ok(Vec::new())))
    }
}

impl<'de> Visitor<'de> for Tagged {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a tag")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        Ok(Self(match items.next_element::<Option<usize>>()?.unwrap() {
            Some(count) => Ok((0..count).map(|_| items.next_element().unwrap().unwrap()).collect()),
            None => Err(items.next_element()?.unwrap()),
        }))
    }
}

#[test]
fn a_type_whose_shape_follows_its_value_reads_as_itself() {
    assert_round_trips(&[Ok(vec![1]), Err("a".to_owned()), Ok(vec![7; 50_000])].map(Tagged));
}

/// A variant of an enum with endless variants, whose long names start with `PREFIX`.
#[derive(Debug, PartialEq, Deserialize)]
struct Wide<const PREFIX: char>(u32);

impl<const PREFIX: char> Serialize for Wide<PREFIX> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_unit_variant("", self.0, format!("{PREFIX}{:099}", self.0).leak())
    }
}

#[test]
fn a_large_shape_keeps_checksums_of_its_names_and_a_huge_one_is_refused() {
    let values: Vec<_> = (0..2000).map(Wide::<'a'>).collect();
    assert_round_trips(&values[..1500]);
    assert_refused::<Wide<'b'>>(&values[..1500], "enum was written");
    assert_eq!(write(&values).unwrap_err().kind(), ErrorKind::Serialization);
}

#[test]
fn the_stored_form_is_fixed() {
    #[rustfmt::skip]
    let expected = [
        1, 3, 0, 3,
        0, 1, 0, 0, 0x80, 0x80, 0x08, 1,
        0, 1, 0, 0, 0x80, 0x80, 0x80, 0x01, 2,
        1, 2, 2, 2, 0, 1, b'x', 0x10, 0, 1, 1, b'y', 0x10, 0,
    ];
    assert_eq!(write(&[Some(POINT)]).unwrap().1, expected[..]);
}

#[test]
fn a_damaged_shape_gives_an_error_or_the_right_values() {
    let values = [Tree::Many(vec![Tree::Leaf(Event::Resize { size: POINT })])];
    let (bytes, shape) = write(&values).unwrap();
    for position in 0..shape.len() {
        assert!(position == 0 || Checker::new(&shape[..position]).is_err());
        for byte in 0..=u8::MAX {
            let mut shape = shape.to_vec();
            shape[position] = byte;
            if let Ok(mut decoder) = Decoder::of_whole(bytes.clone().into(), &shape)
                && let Ok(Decoded::Value(value)) = decoder.next::<Tree<Event<u32>>>(&Postcard)
            {
                assert_eq!(value, values[0]);
            }
        }
    }
}
