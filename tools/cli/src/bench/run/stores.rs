//! The temporary stores of a stage: one on each filesystem that its jobs use.

use anyhow::{Result, ensure};
use blockyard::{Config, Engine, SyncMode};

use crate::bench::job::Stage;
use crate::bench::place::Place;
use crate::size::show;
use crate::store::with_engine;

/// A store whose blocks are replaced gets a quota of this many times their size, and so much more
/// for each shard in each directory. Without one, its segments grow to hold mostly garbage.
const QUOTA_FACTOR: u64 = 3;
const QUOTA_BYTES_PER_SHARD: u64 = 4 << 20;

pub struct Stores<'a> {
    pub place: &'a Place,
    pub config: Config,
    /// Whether the user has set a quota, which then holds instead.
    pub has_quota: bool,
}

impl Stores<'_> {
    pub(super) fn check(&self, stage: &Stage) -> Result<()> {
        for (index, place) in stage.places.iter().enumerate() {
            let needed = stage.bytes_in(index, |it| it.lays_out);
            let free = self.place.free_bytes(place)?;
            ensure!(
                needed <= free,
                "the files to read take {}, and {} is free",
                show(needed),
                show(free)
            );
            self.place.fresh_folders(place)?;
        }
        Ok(())
    }

    pub(super) fn with_engines<T>(
        &self,
        stage: &Stage,
        work: impl FnOnce(Vec<Engine>) -> Result<T>,
    ) -> Result<T> {
        let is_bounded = stage.store.is_bounded && !self.has_quota;
        let (mut config, mut shards) = (self.config.clone(), 0);
        if is_bounded || stage.places.len() > 1 {
            // Only an engine can tell what the settings come to on this host.
            let probe = config.clone().dirs(self.place.dirs(&stage.places[0]));
            let stats = with_engine(probe, |engine| Ok(engine.stats()?))?;
            let share = stats.memory_budget / stage.places.len() as u64;
            shards = stats.shards.len();
            config = config.shards(shards).memory(share.max(blockyard::limits::MIN_MEMORY_BYTES));
        }
        let (mut configs, mut folders) = (Vec::new(), Vec::new());
        for (index, place) in stage.places.iter().enumerate() {
            let (mut config, dirs) = (config.clone(), self.place.dirs(place));
            if is_bounded {
                let quota = stage.bytes_in(index, |_| true).saturating_mul(QUOTA_FACTOR);
                let spare = (shards * dirs.len()) as u64 * QUOTA_BYTES_PER_SHARD;
                config = config.disk_quota(quota.saturating_add(spare));
            }
            // A scratch store makes and deletes its own folders.
            configs.push(if stage.store.is_persistent {
                folders.push(self.place.fresh_folders(place)?);
                let sync =
                    if stage.store.syncs_each_put { SyncMode::Always } else { SyncMode::OnFlush };
                config.dirs(folders[index].iter().map(|it| it.path())).persistent(sync)
            } else {
                config.dirs(dirs)
            });
        }
        open_all(&configs, Vec::new(), work)
    }
}

fn open_all<T>(
    configs: &[Config],
    mut open: Vec<Engine>,
    work: impl FnOnce(Vec<Engine>) -> Result<T>,
) -> Result<T> {
    let Some((config, rest)) = configs.split_first() else { return work(open) };
    with_engine(config.clone(), |engine| {
        open.push(engine.as_async().clone());
        open_all(rest, open, work)
    })
}
