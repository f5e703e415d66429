//! What the cache knows of an object besides its bytes, and the names of its blocks.

use std::ops::Range;

use bytes::Bytes;
use chrono::DateTime;
use object_store::path::Path;
use object_store::{Attribute, Attributes, ObjectMeta};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::settings::Settings;
use crate::stamps::Stamp;

/// Part of every id, so that a change to [`Record`] only makes the cache cold.
const FORMAT: u8 = 1;

/// Stored by position. An object with any other attribute is not cached.
const STANDARD_ATTRIBUTES: [Attribute; 6] = [
    Attribute::ContentDisposition,
    Attribute::ContentEncoding,
    Attribute::ContentLanguage,
    Attribute::ContentType,
    Attribute::CacheControl,
    Attribute::StorageClass,
];

/// One version of an object, as the origin described it.
pub struct Head {
    pub meta: ObjectMeta,
    pub attributes: Attributes,
    pub checked: Stamp,
    pub parts: Parts,
}

/// The blocks of one version. No other version has their ids, so none can be read in their place.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Parts {
    prefix: String,
    pub size: u64,
}

#[derive(Serialize, Deserialize)]
struct Record {
    size: u64,
    last_modified: (i64, u32),
    e_tag: Option<String>,
    version: Option<String>,
    attributes: Vec<(Key, String)>,
    checked: Stamp,
    parts: Parts,
}

#[derive(Serialize, Deserialize)]
enum Key {
    Standard(usize),
    Metadata(String),
}

impl Head {
    /// The id of the block that holds an object's head.
    pub fn id(settings: &Settings, path: &Path) -> String {
        id_from(settings, &format!("{FORMAT} head {path}"))
    }

    /// The id under which callers share a request for the head. None from before a write is joined after it.
    pub fn check_id(settings: &Settings, path: &Path, now: Stamp) -> String {
        id_from(settings, &format!("check {} {path}", now.generation()))
    }

    pub fn new(
        settings: &Settings,
        meta: ObjectMeta,
        attributes: Attributes,
        checked: Stamp,
    ) -> Self {
        let ObjectMeta { location, last_modified, size, e_tag, version } = &meta;
        let (part_size, time) = (settings.part_size, last_modified.timestamp_micros());
        // The lengths keep the texts apart.
        let texts =
            [location.as_ref(), e_tag.as_deref().unwrap_or(""), version.as_deref().unwrap_or("")];
        let texts = String::from_iter(texts.map(|text| format!("{} {text}", text.len())));
        let prefix =
            id_from(settings, &format!("{FORMAT} parts {part_size} {size} {time} {texts}"));
        Self { meta, attributes, checked, parts: Parts { prefix, size: part_size } }
    }

    /// Only a strong ETag shows that two requests got the same bytes.
    pub fn is_cacheable(&self) -> bool {
        self.meta.e_tag.as_ref().is_some_and(|tag| !tag.is_empty() && !tag.starts_with("W/"))
    }

    pub fn part_id(&self, index: u64) -> String {
        format!("{}/{index}", self.parts.prefix)
    }

    /// Where a part lies in the object.
    pub fn part_range(&self, index: u64) -> Range<u64> {
        let start = index * self.parts.size;
        start..self.meta.size.min(start.saturating_add(self.parts.size))
    }

    /// The parts that hold a range of the object.
    pub fn parts_of(&self, range: &Range<u64>) -> Range<u64> {
        range.start / self.parts.size..range.end.div_ceil(self.parts.size)
    }

    pub fn encode(&self) -> Option<Bytes> {
        let key = |attribute: &Attribute| match attribute {
            Attribute::Metadata(name) => Some(Key::Metadata(name.to_string())),
            other => STANDARD_ATTRIBUTES.iter().position(|it| it == other).map(Key::Standard),
        };
        let attributes =
            self.attributes.iter().map(|(it, value)| Some((key(it)?, value.to_string())));
        let time = self.meta.last_modified;
        let record = Record {
            size: self.meta.size,
            last_modified: (time.timestamp(), time.timestamp_subsec_nanos()),
            e_tag: self.meta.e_tag.clone(),
            version: self.meta.version.clone(),
            attributes: attributes.collect::<Option<_>>()?,
            checked: self.checked,
            parts: self.parts.clone(),
        };
        postcard::to_stdvec(&record).ok().map(Bytes::from)
    }

    pub fn decode(path: &Path, bytes: &[u8]) -> Option<Self> {
        let Record { size, last_modified, e_tag, version, attributes, checked, parts } =
            postcard::from_bytes(bytes).ok()?;
        let attribute = |key| match key {
            Key::Standard(index) => STANDARD_ATTRIBUTES.get(index).cloned(),
            Key::Metadata(name) => Some(Attribute::Metadata(name.into())),
        };
        let attributes = attributes.into_iter().map(|(key, value)| Some((attribute(key)?, value)));
        let last_modified = DateTime::from_timestamp(last_modified.0, last_modified.1)?;
        let meta = ObjectMeta { location: path.clone(), last_modified, size, e_tag, version };
        let head = Self { meta, attributes: attributes.collect::<Option<_>>()?, checked, parts };
        (head.parts.size > 0).then_some(head)
    }
}

/// A digest, because a path may be longer than an id, and each id is kept in memory.
fn id_from(settings: &Settings, text: &str) -> String {
    format!("{}/{:.40x}", settings.name, Sha256::digest(text))
}
