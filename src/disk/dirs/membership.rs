//! Checking that some directories are the whole of one persistent store, and starting its epoch.

use std::path::PathBuf;

use super::inventory;
use super::inventory::Inventory;
use super::manifests::{ManifestFiles, mark_epoch};
use crate::disk::format::manifest::{CacheState, Eras, Manifest, Member};
use crate::disk::format::names::{INVENTORY, SEGMENTS, SegmentName};
use crate::disk::format::{FORMAT_VERSION, names};
use crate::disk::placement::Slot;
use crate::disk::settings::DiskSettings;
use crate::disk::space::{Priority, Space};
use crate::io::{Buffers, Io, Root};
use crate::stats::{Finding, FindingKind};
use crate::{Error, ErrorKind, Result};

/// A store's directories and its next manifest. Nothing is written until the epoch begins.
pub(in crate::disk) struct Membership {
    pub manifest: Manifest,
    pub findings: Vec<Finding>,
    /// In the store's own order, whatever order they were given in.
    candidates: Vec<Candidate>,
    is_cache: bool,
}

struct Candidate {
    root: Root,
    files: ManifestFiles,
    /// The segments' folder is created after the manifests, so a directory without it never held a
    /// block.
    has_segments: bool,
    /// The highest epoch in its segments' names and its marker. Every directory's manifest once
    /// reached that epoch.
    reached: u32,
    /// Its blocks may have been replaced or removed by records that it lacks.
    is_outdated: bool,
}

impl Membership {
    /// `entropy` names a new store and new directories.
    pub async fn check(
        io: &Io,
        buffers: &Buffers,
        roots: Vec<Root>,
        settings: DiskSettings,
        retired: &[PathBuf],
        entropy: u128,
    ) -> Result<Self> {
        let (mut candidates, mut findings) = (Vec::new(), Vec::new());
        for root in roots {
            candidates.push(Candidate::read(io, buffers, root, settings, &mut findings).await?);
        }
        let last = agree(&candidates, settings, retired, entropy)?;
        let mut membership =
            Self { manifest: last.clone(), findings, candidates, is_cache: settings.is_cache };
        let is_rolled_back = membership.find_outdated(settings)?;
        membership.merge_manifests();
        let has_lost_dirs = membership.list_members(entropy);
        membership.plan_epoch(&last, settings, has_lost_dirs, is_rolled_back)?;
        Ok(membership)
    }

    pub fn roots(&self) -> Vec<Root> {
        self.candidates.iter().map(|candidate| candidate.root.clone()).collect()
    }

    /// Whether directory `dir` has blocks that no longer count. Beginning the epoch deletes them.
    pub fn is_void(&self, dir: usize) -> bool {
        self.is_cache && self.candidates[dir].is_outdated
    }

    /// Writes the new manifest to every directory. A crash at any step leaves a store that opens.
    ///
    /// Where data is copied on write, that takes free space, which may have to come from a reserve.
    pub async fn begin_epoch(&self, io: &Io, space: &Space) -> Result<()> {
        for outdated in self.candidates.iter().filter(|candidate| candidate.is_outdated) {
            match self.is_cache {
                true => outdated.empty(io).await?,
                false => {
                    Inventory::record_loss(io, &outdated.root.path, self.manifest.epoch).await?
                }
            }
        }
        // Each directory has a durable manifest before another lists it, so a crash leaves none missing.
        let members = || self.candidates.iter().zip(&self.manifest.members).enumerate();
        for (dir, (Candidate { files, .. }, member)) in members() {
            let first = || Manifest {
                dir: member.dir,
                epoch: 0,
                members: Vec::new(),
                ..self.manifest.clone()
            };
            let current = files.manifest.clone().unwrap_or_else(first);
            let secure = async || files.secure(io, &current).await;
            space.with_reserve(io, dir, Priority::Compaction(0), secure).await?;
        }
        // New members go first, so that none is listed while its own manifest is behind.
        for (dir, (Candidate { files, .. }, member)) in members().rev() {
            let next = Manifest { dir: member.dir, ..self.manifest.clone() };
            let replace = async || files.replace(io, &next).await;
            space.with_reserve(io, dir, Priority::Compaction(0), replace).await?;
        }
        if self.is_cache || self.candidates.len() > 1 {
            for candidate in &self.candidates {
                mark_epoch(io, &candidate.root.path, self.manifest.epoch).await?;
            }
        }
        Ok(())
    }

    /// Marks the directories that the store has gone on without, and those that were put back from
    /// an older copy. `true` if the blocks of the others are in doubt too.
    fn find_outdated(&mut self, settings: DiskSettings) -> Result<bool> {
        let reached =
            self.candidates.iter().map(|it| it.reached).fold(settings.lost_dirs_epoch, u32::max);
        let mut is_rolled_back = false;
        for candidate in &mut self.candidates {
            let (path, own) = (&candidate.root.path, candidate.files.manifest.as_ref());
            let finding = |kind, detail: &str| Finding::new(kind, path, detail.to_owned());
            let is_member = own.is_some_and(|own| lists(&self.manifest, own.dir));
            if is_member && candidate.has_segments && own.is_some_and(|own| own.epoch < reached) {
                let loss = finding(
                    FindingKind::LostRecords,
                    "it was put back from an older copy, and lacks later puts and removes",
                );
                if !settings.opens_with_lost_records() {
                    return Err(inventory::refusal(&loss));
                }
                self.findings.push(loss);
                is_rolled_back = true;
            } else if !is_member && candidate.has_segments {
                if !settings.is_cache {
                    let message = "was retired, and its old blocks must not come back; empty it to use it again";
                    return Err(Error::invalid_config(message).at(path));
                }
                // If it has run without the others, it has seen removals that they have not.
                if own
                    .is_some_and(|own| own.members.iter().all(|it| !lists(&self.manifest, it.dir)))
                {
                    self.manifest.eras.void_all_before(reached.saturating_add(1));
                    is_rolled_back = true;
                }
                self.findings.push(finding(
                    FindingKind::LostDirectory,
                    "its blocks may be out of date, so the cache drops them",
                ));
            } else {
                continue;
            }
            candidate.is_outdated = true;
        }
        Ok(is_rolled_back)
    }

    /// Merges the manifests by taking the most cautious value of each field, because a crash may
    /// have updated only some of them.
    fn merge_manifests(&mut self) {
        let merged = &mut self.manifest;
        for candidate in &self.candidates {
            let Some(own) = &candidate.files.manifest else { continue };
            merged.format = merged.format.max(own.format);
            merged.cache.quota = merged.cache.quota.or(own.cache.quota);
            if !candidate.is_outdated && lists(merged, own.dir) {
                merged.eras = merged.eras.latest(own.eras);
                merged.cache.is_running |= own.cache.is_running;
                merged.cache.journals = merged.cache.journals.max(own.cache.journals);
            }
        }
    }

    /// Lists the given directories as the store's members. Returns `true` if that drops an earlier
    /// member.
    fn list_members(&mut self, entropy: u128) -> bool {
        let members = std::mem::take(&mut self.manifest.members);
        let position =
            |it: &Candidate| members.iter().position(|member| Some(member.dir) == it.id());
        self.candidates.sort_by_key(|candidate| position(candidate).unwrap_or(usize::MAX));
        for (number, candidate) in (1..).zip(&self.candidates) {
            let dir = candidate.id().unwrap_or(entropy.wrapping_add(number));
            self.manifest.members.push(Member { dir, path: candidate.root.path.clone() });
        }
        let (kind, cost) = match self.is_cache {
            true => (FindingKind::LostDirectory, "the cache has lost the blocks that were here"),
            false => (
                FindingKind::LostRecords,
                "the directory has been retired, and the puts and removes that it held are lost",
            ),
        };
        let lost =
            Vec::from_iter(members.iter().filter(|member| !lists(&self.manifest, member.dir)));
        self.findings
            .extend(lost.iter().map(|member| Finding::new(kind, &member.path, cost.to_owned())));
        !lost.is_empty()
    }

    fn plan_epoch(
        &mut self,
        last: &Manifest,
        settings: DiskSettings,
        has_lost_dirs: bool,
        is_rolled_back: bool,
    ) -> Result<()> {
        let latest =
            |it: &Candidate| it.reached.max(it.files.manifest.as_ref().map_or(0, |own| own.epoch));
        let exhausted =
            || Error::new(ErrorKind::Unsupported, "the store has been opened too many times");
        let latest = self.candidates.iter().map(latest).fold(settings.lost_dirs_epoch, u32::max);
        let Manifest { format, epoch, members, eras, cache, .. } = &mut self.manifest;
        *epoch = latest.checked_add(1).ok_or_else(exhausted)?;
        if settings.is_cache {
            (*format, cache.quota) = (FORMAT_VERSION, settings.quota);
        } else if cache.quota.is_some() {
            let message = "another engine made the store a cache while this one opened it";
            return Err(Error::new(ErrorKind::InUse, message).at(&members[0].path));
        }
        if settings.is_cache && (has_lost_dirs || is_rolled_back) {
            // Without a clean stop, a failed directory may have had its changes written to the lost one.
            eras.void_all_before(if cache.is_running { *epoch } else { eras.placed_since });
            eras.void_before = if is_rolled_back { *epoch } else { eras.void_before };
            cache.journals = 0;
        }
        if has_lost_dirs || is_rolled_back || members.len() != last.members.len() {
            eras.placed_since = *epoch;
        }
        Ok(())
    }
}

fn lists(manifest: &Manifest, dir: u128) -> bool {
    manifest.members.iter().any(|member| member.dir == dir)
}

/// The newest manifest, or a first one, provided that the directories make one whole store.
fn agree(
    candidates: &[Candidate],
    settings: DiskSettings,
    retired: &[PathBuf],
    entropy: u128,
) -> Result<Manifest> {
    let known: Vec<_> =
        candidates.iter().filter_map(|it| Some((it.files.manifest.as_ref()?, it))).collect();
    // A crashed open may have raised the epoch in only some manifests, so `reached` is compared
    // first.
    let newest = known.iter().max_by_key(|(manifest, it)| (it.reached, manifest.epoch));
    if let Some(&(newest, Candidate { root: Root { path: newest_path, .. }, .. })) = newest {
        for (index, (manifest, Candidate { root, .. })) in known.iter().enumerate() {
            if manifest.store != newest.store {
                return Err(Error::invalid_config(format!(
                    "belongs to another store than {newest_path:?}"
                ))
                .at(&root.path));
            }
            if let Some((_, twin)) =
                known[..index].iter().find(|(other, _)| other.dir == manifest.dir)
            {
                return Err(Error::invalid_config(format!("is a copy of {:?}", twin.root.path))
                    .at(&root.path));
            }
        }
        let is_present =
            |member: &Member| known.iter().any(|(manifest, _)| manifest.dir == member.dir);
        let is_retired = |member: &Member| {
            settings.may_lose_dirs
                || member.path.parent().is_some_and(|dir| retired.iter().any(|it| it == dir))
        };
        if let Some(missing) =
            newest.members.iter().find(|member| !is_present(member) && !is_retired(member))
        {
            let message = "this directory of the store is missing; give all of the store's directories, or retire it";
            return Err(Error::invalid_config(message).at(&missing.path));
        }
    }
    if let Some(empty) =
        candidates.iter().find(|it| it.files.manifest.is_none() && !settings.create_if_missing)
    {
        return Err(Error::new(ErrorKind::NoStore, "holds no store").at(&empty.root.path));
    }
    let (members, eras, cache) = (Vec::new(), Eras::default(), CacheState::default());
    let first = Manifest { format: 1, store: entropy, dir: 0, epoch: 0, members, eras, cache };
    Ok(newest.map_or(first, |&(manifest, _)| manifest.clone()))
}

impl Candidate {
    fn id(&self) -> Option<u128> {
        self.files.manifest.as_ref().map(|manifest| manifest.dir)
    }

    /// Deletes its blocks, durably. It stays outdated until it has the new manifest, so a crash is
    /// harmless.
    async fn empty(&self, io: &Io) -> Result<()> {
        let is_ours = |name: &&String| {
            [SEGMENTS, INVENTORY].contains(&&name[..]) || Slot::is_folder_name(name)
        };
        for folder in io.list(&self.root.path).await?.iter().filter(is_ours) {
            let folder = self.root.path.join(folder);
            for name in io.list(&folder).await? {
                io.remove(&folder.join(name)).await?;
            }
            io.sync_dir(&folder).await?;
        }
        Ok(())
    }

    async fn read(
        io: &Io,
        buffers: &Buffers,
        root: Root,
        settings: DiskSettings,
        findings: &mut Vec<Finding>,
    ) -> Result<Self> {
        let listed = io.list(&root.path).await?;
        let has_segments = listed.iter().any(|name| name == SEGMENTS);
        let (files, mut reached) = (ManifestFiles::read(io, buffers, &root.path).await?, 0);
        if has_segments {
            let segments = io.list(&root.path.join(SEGMENTS)).await?;
            let segments =
                segments.iter().filter_map(|name| Some(SegmentName::parse(name)?.serial.epoch));
            let markers = listed.iter().filter_map(|name| names::parse_epoch_marker(name));
            reached = segments.chain(markers).max().unwrap_or(0);
        }
        match (files.damaged.as_ref().filter(|_| has_segments), &files.manifest) {
            (Some(path), Some(_)) => {
                let detail = match settings.is_read_only {
                    true => "this copy of the manifest is damaged",
                    false => "this copy of the manifest was damaged, and has been rewritten",
                };
                findings.push(Finding::new(FindingKind::DamagedCopy, path, detail.to_owned()));
            }
            (Some(path), None) if !settings.may_lose_dirs => {
                let message = "both copies of the manifest are missing or damaged";
                return Err(Error::corrupt(message, path));
            }
            _ => {}
        }
        Ok(Self { root, files, has_segments, reached, is_outdated: false })
    }
}
