//! Checking that some directories are the whole of one persistent store, and starting its epoch.

use std::io::ErrorKind::NotFound;
use std::path::{Path, PathBuf};

use super::DiskSettings;
use super::format::FORMAT_VERSION;
use super::format::manifest::{Eras, Manifest, Member, Unreadable};
use super::format::names::{CENSUS, MANIFESTS, SEGMENTS};
use super::placement::Slot;
use crate::io::{Buffers, File, Io, OpenMode, Root};
use crate::limits::MAX_DIRS;
use crate::stats::{Finding, FindingKind};
use crate::{Error, ErrorKind, Result};

/// Room for the most directories, each with the longest path.
const MAX_MANIFEST_BYTES: u64 = 4200 * MAX_DIRS as u64;

pub(super) struct Membership {
    pub store: u128,
    pub epoch: u32,
    pub void_before: u32,
    /// In the store's own order, whatever order they were given in.
    pub roots: Vec<Root>,
    pub findings: Vec<Finding>,
}

struct Candidate {
    root: Root,
    manifest: Option<Manifest>,
    /// The copy to overwrite last, because it is the one to fall back on.
    best_copy: usize,
    /// The folder is made after the manifests, so without it nothing was ever stored.
    has_segments: bool,
}

/// Nothing is written unless every check passes.
pub(super) async fn begin_epoch(
    io: &Io,
    buffers: &Buffers,
    roots: Vec<Root>,
    settings: DiskSettings,
    retired: &[PathBuf],
    entropy: u128,
) -> Result<Membership> {
    let (mut candidates, mut findings) = (Vec::new(), Vec::new());
    for root in roots {
        candidates
            .push(Candidate::read(io, buffers, root, settings.is_cache, &mut findings).await?);
    }
    let mut current = agree(&candidates, settings, retired, entropy)?;
    let lost = retire(&mut current, &candidates, settings.is_cache);
    if settings.is_cache && !lost.is_empty() {
        current.eras.void_before = current.eras.placed_since;
    }
    let is_placed_anew = !lost.is_empty() || current.members.len() != candidates.len();
    findings.extend(lost);
    for stale in candidates.iter().filter(|it| it.is_stale(&current)) {
        findings.push(stale.empty(io).await?);
    }

    // Each directory has a durable manifest before another lists it, so a crash leaves none missing.
    for (index, candidate) in candidates.iter_mut().enumerate() {
        let dir = entropy.wrapping_add(1 + index as u128);
        let manifest =
            candidate.manifest.get_or_insert(Manifest { dir, ..current.clone() }).clone();
        candidate.secure(io, &manifest).await?;
    }

    let position = |candidate: &Candidate| {
        current.members.iter().position(|member| Some(member.dir) == candidate.id())
    };
    candidates.sort_by_key(|candidate| position(candidate).unwrap_or(usize::MAX));
    let member = |candidate: &Candidate| {
        Some(Member { dir: candidate.id()?, path: candidate.root.path.clone() })
    };
    current.members = candidates.iter().filter_map(member).collect();
    let exhausted =
        || Error::new(ErrorKind::Unsupported, "the store has been opened too many times");
    current.epoch = current.epoch.checked_add(1).ok_or_else(exhausted)?;
    if is_placed_anew {
        current.eras.placed_since = current.epoch;
    }
    for (candidate, member) in candidates.iter().zip(&current.members) {
        candidate.replace(io, &Manifest { dir: member.dir, ..current.clone() }).await?;
    }
    let roots = candidates.into_iter().map(|candidate| candidate.root).collect();
    let Manifest { store, epoch, eras, .. } = current;
    Ok(Membership { store, epoch, void_before: eras.void_before, roots, findings })
}

/// The newest manifest, or a first one, provided that the directories make one whole store.
fn agree(
    candidates: &[Candidate],
    settings: DiskSettings,
    retired: &[PathBuf],
    entropy: u128,
) -> Result<Manifest> {
    let known: Vec<_> =
        candidates.iter().filter_map(|it| Some((it.manifest.as_ref()?, &*it.root.path))).collect();
    let newest = known.iter().max_by_key(|(manifest, _)| manifest.epoch);
    if let Some(&(newest, newest_path)) = newest {
        for (index, (manifest, path)) in known.iter().enumerate() {
            if manifest.store != newest.store {
                return Err(Error::invalid_config(format!(
                    "belongs to another store than {newest_path:?}"
                ))
                .at(path));
            }
            if let Some((_, twin)) =
                known[..index].iter().find(|(other, _)| other.dir == manifest.dir)
            {
                return Err(Error::invalid_config(format!("is a copy of {twin:?}")).at(path));
            }
        }
        let is_present =
            |member: &&Member| known.iter().any(|(manifest, _)| manifest.dir == member.dir);
        let is_retired = |member: &Member| {
            settings.is_cache
                || member.path.parent().is_some_and(|dir| retired.iter().any(|it| it == dir))
        };
        if let Some(missing) =
            newest.members.iter().find(|member| !is_present(member) && !is_retired(member))
        {
            let message = "this directory of the store is missing; give all of the store's directories, or retire it";
            return Err(Error::invalid_config(message).at(&missing.path));
        }
        if let Some(stale) = candidates.iter().find(|it| it.is_stale(newest) && !settings.is_cache)
        {
            let message =
                "was retired, and its old blocks must not come back; empty it to use it again";
            return Err(Error::invalid_config(message).at(&stale.root.path));
        }
    }
    if let Some(empty) = candidates
        .iter()
        .find(|candidate| candidate.manifest.is_none() && !settings.create_if_missing)
    {
        return Err(Error::new(ErrorKind::NoStore, "holds no store").at(&empty.root.path));
    }
    let first =
        Manifest { store: entropy, dir: 0, epoch: 0, members: Vec::new(), eras: Eras::default() };
    Ok(newest.map_or(first, |&(manifest, _)| manifest.clone()))
}

/// Drops the members that are missing, and says what that costs.
fn retire(current: &mut Manifest, candidates: &[Candidate], is_cache: bool) -> Vec<Finding> {
    let is_missing = |member: &mut Member| candidates.iter().all(|it| it.id() != Some(member.dir));
    let (kind, cost) = match is_cache {
        true => (FindingKind::LostDirectory, "the cache has lost the blocks that were here"),
        false => (
            FindingKind::LostRecords,
            "the directory has been retired, and the puts and removes that it held are lost",
        ),
    };
    let retired = current.members.extract_if(.., is_missing);
    retired.map(|member| Finding::new(kind, &member.path, cost.to_owned())).collect()
}

impl Candidate {
    fn id(&self) -> Option<u128> {
        self.manifest.as_ref().map(|manifest| manifest.dir)
    }

    /// Whether it holds blocks that the store has gone on without.
    fn is_stale(&self, current: &Manifest) -> bool {
        self.has_segments && current.members.iter().all(|member| Some(member.dir) != self.id())
    }

    /// Deletes its blocks, durably. It stays stale until a manifest lists it, so a crash is harmless.
    async fn empty(&self, io: &Io) -> Result<Finding> {
        let is_ours =
            |name: &&String| [SEGMENTS, CENSUS].contains(&&name[..]) || Slot::is_folder_name(name);
        for folder in io.list(&self.root.path).await?.iter().filter(is_ours) {
            let folder = self.root.path.join(folder);
            for name in io.list(&folder).await? {
                io.remove(&folder.join(name)).await?;
            }
            io.sync_dir(&folder).await?;
        }
        let detail = "its blocks may be out of date, so the cache has emptied it".to_owned();
        Ok(Finding::new(FindingKind::LostDirectory, &self.root.path, detail))
    }

    async fn read(
        io: &Io,
        buffers: &Buffers,
        root: Root,
        is_cache: bool,
        findings: &mut Vec<Finding>,
    ) -> Result<Self> {
        let has_segments = io.list(&root.path).await?.iter().any(|name| name == SEGMENTS);
        let mut candidate = Self { root, manifest: None, best_copy: 0, has_segments };
        let mut damaged = None;
        for (copy, name) in MANIFESTS.into_iter().enumerate() {
            let path = candidate.root.path.join(name);
            match read_copy(io, buffers, &path).await? {
                Ok(manifest)
                    if candidate
                        .manifest
                        .as_ref()
                        .is_some_and(|best| best.epoch >= manifest.epoch) => {}
                Ok(manifest) => (candidate.manifest, candidate.best_copy) = (Some(manifest), copy),
                Err(Unreadable::Damaged) => damaged = Some(path),
                Err(Unreadable::Version(version)) => {
                    let message = format!(
                        "has format version {version}; this release reads up to {FORMAT_VERSION}"
                    );
                    return Err(Error::new(ErrorKind::Unsupported, message).at(&path));
                }
            }
        }
        if let Some(path) = damaged.filter(|_| has_segments) {
            if candidate.manifest.is_none() && is_cache {
                return Ok(candidate);
            }
            if candidate.manifest.is_none() {
                return Err(Error::corrupt(
                    "both copies of the manifest are missing or damaged",
                    &path,
                ));
            }
            let detail = "this copy of the manifest was damaged, and has been rewritten".to_owned();
            findings.push(Finding::new(FindingKind::DamagedCopy, &path, detail));
        }
        Ok(candidate)
    }

    /// Makes the copy to fall back on durable, and the names of both. What was read may have been
    /// in the page cache alone, left by a killed process or a failed sync.
    async fn secure(&self, io: &Io, manifest: &Manifest) -> Result<()> {
        self.write_copy(io, self.best_copy, manifest).await?;
        self.open_copy(io, 1 - self.best_copy).await?;
        io.sync_dir(&self.root.path).await
    }

    /// Overwrites one copy after the other in place, which works on a full disk too.
    async fn replace(&self, io: &Io, manifest: &Manifest) -> Result<()> {
        self.write_copy(io, 1 - self.best_copy, manifest).await?;
        self.write_copy(io, self.best_copy, manifest).await
    }

    async fn write_copy(&self, io: &Io, copy: usize, manifest: &Manifest) -> Result<()> {
        let file = self.open_copy(io, copy).await?;
        io.write(&file, 0, manifest.encode().into()).await?;
        io.sync(&file).await
    }

    async fn open_copy(&self, io: &Io, copy: usize) -> Result<File> {
        let mode = OpenMode { create: true, direct: false };
        io.open(&self.root.path.join(MANIFESTS[copy]), mode).await
    }
}

async fn read_copy(
    io: &Io,
    buffers: &Buffers,
    path: &Path,
) -> Result<Result<Manifest, Unreadable>> {
    let file = match io.open(path, OpenMode { create: false, direct: false }).await {
        Err(error) if error.is_os(NotFound) => return Ok(Err(Unreadable::Damaged)),
        opened => opened?,
    };
    let len = io.len(&file).await?.min(MAX_MANIFEST_BYTES);
    let (buffer, count) = io.read(&file, 0, buffers.take(len as usize)?).await?;
    Ok(Manifest::decode(&buffer[..count]))
}
