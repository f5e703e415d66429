//! Which of a cut's records are current, among the few where that matters.
//!
//! A put needs its blob file, and its damage counts, only if nothing in the cut replaces it. The index cannot
//! tell, because it has moved on. So one pass over the segments notes such puts, and a second settles them.

use std::cell::RefCell;
use std::collections::HashMap;

use smol_str::SmolStr;

use crate::disk::format::backup::{FileName, Listed};
use crate::disk::format::{Catalog, Eras, Namespace, Put, Record, Serial};
use crate::{Error, Result};

/// For each id, the newest put that has a blob file or is damaged.
pub(super) struct Doubts {
    eras: Eras,
    puts: RefCell<HashMap<(Namespace, SmolStr), Doubt>>,
}

struct Doubt {
    version: Serial,
    damage: Option<Error>,
    /// Its record, and the segment of the backup that has it.
    found: Option<(Put, Listed)>,
}

/// A blob file that the backup needs.
pub(super) struct Blob {
    pub listed: Listed,
    pub id: SmolStr,
    pub version: Serial,
    pub put: Put,
    pub segment: Listed,
}

impl Doubts {
    pub fn new(eras: Eras) -> Self {
        Self { eras, puts: RefCell::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.puts.borrow().is_empty()
    }

    pub fn note_blobs(&self, catalog: &Catalog) {
        let has_blob = |record: &Record<'_>| record.put.is_some_and(|put| put.file.is_some());
        catalog.records().flatten().filter(has_blob).for_each(|record| self.note(&record, None));
    }

    pub fn note(&self, record: &Record<'_>, damage: Option<Error>) {
        // A store that was a cache of format 1 has dropped these without tombstones.
        let is_void = record.is_evictable() && record.version.epoch < self.eras.void_before;
        let (mut puts, key) = (self.puts.borrow_mut(), (record.namespace, record.id.into()));
        if !is_void && puts.get(&key).is_none_or(|known| known.version < record.version) {
            puts.insert(key, Doubt { version: record.version, damage, found: None });
        }
    }

    /// Takes the records of one of the backup's segments, which are all intact.
    pub fn settle(&self, segment: Listed, catalog: &Catalog) {
        let mut puts = self.puts.borrow_mut();
        for record in catalog.records().flatten() {
            let key = (record.namespace, record.id.into());
            match (puts.get_mut(&key).filter(|it| it.version <= record.version), record.put) {
                (Some(doubt), Some(put)) if doubt.version == record.version => {
                    doubt.found = Some((put, segment))
                }
                (Some(_), _) => _ = puts.remove(&key),
                (None, _) => {}
            }
        }
    }

    /// The blob files of the current puts, oldest first, unless a current put is damaged.
    pub fn into_blobs(self) -> Result<Vec<Blob>> {
        let mut puts = Vec::from_iter(self.puts.into_inner());
        puts.sort_unstable_by_key(|(_, doubt)| doubt.version);
        let mut blobs = Vec::new();
        for ((_, id), Doubt { version, damage, found }) in puts {
            match (found, damage) {
                (Some((put @ Put { file: Some(file), .. }, segment)), _) => {
                    let (name, fingerprint) = (FileName::Blob(file.name), file.table_checksum);
                    blobs.push(Blob {
                        listed: Listed { name, fingerprint },
                        id,
                        version,
                        put,
                        segment,
                    });
                }
                (None, Some(damage)) => return Err(damage.during("backup", &id)),
                _ => {}
            }
        }
        Ok(blobs)
    }
}
