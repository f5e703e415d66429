//! Carrying a cache's [`History`] over a clean restart. It only guides eviction, so nothing here is synced,
//! and a history that cannot be written or read is done without.

use std::path::PathBuf;

use crate::Result;
use crate::disk::context::Context;
use crate::disk::format::history::History;
use crate::disk::format::names;
use crate::disk::index::BlockIndex;
use crate::io::OpenMode;

const READ_BYTES: usize = 1 << 20;

/// Writes this shard's history, without its ghosts if the quota has no room for them.
pub(in crate::disk) async fn save(ctx: &Context, index: &BlockIndex) -> Result<()> {
    let allotment = ctx.dirs.space.allotment();
    let fits = |bytes: &Vec<u8>| ctx.dirs.space.charge(&allotment, bytes.len() as u64).is_ok();
    let encode = |with_ghosts| index.queues.history(with_ghosts).encode().filter(fits);
    let Some(bytes) = encode(true).or_else(|| encode(false)) else { return Ok(()) };
    // Other shards may still be writing.
    allotment.abandon();
    ctx.dirs.check_in_place(0)?;
    let path =
        ctx.dirs.roots[0].path.join(names::history(ctx.shard, ctx.settings.placement.shards));
    let file = ctx.io.open(&path, OpenMode { create: true, direct: false }).await?;
    ctx.io.write(&file, 0, bytes.into()).await
}

/// Reads this shard's history, or all of them if the shards have changed.
pub(super) async fn restore(ctx: &Context, index: &BlockIndex) -> Result<()> {
    for (path, shard, shards) in list(ctx).await? {
        let is_own = shards == ctx.settings.placement.shards;
        if is_own && shard != ctx.shard {
            continue;
        }
        let file = ctx.io.open(&path, OpenMode { create: false, direct: false }).await?;
        let (len, mut bytes) =
            (ctx.io.len(&file).await?.min(ctx.settings.index_memory), Vec::new());
        for offset in (0..len).step_by(READ_BYTES) {
            let buffer = ctx.buffers.take(READ_BYTES.min(len as usize))?;
            let (buffer, count) = ctx.io.read(&file, offset, buffer).await?;
            bytes.extend_from_slice(&buffer[..count]);
        }
        History::decode(&bytes).into_iter().for_each(|it| index.queues.restore(it, is_own));
    }
    Ok(())
}

/// Deletes every history, which would otherwise take space and be out of date after a crash.
pub(super) async fn delete_all(ctx: &Context) -> Result<()> {
    for (path, ..) in list(ctx).await? {
        ctx.io.remove(&path).await?;
    }
    Ok(())
}

async fn list(ctx: &Context) -> Result<Vec<(PathBuf, usize, usize)>> {
    let mut found = Vec::new();
    for root in &ctx.dirs.roots {
        for name in ctx.io.list(&root.path).await? {
            let owner = names::parse_history(&name);
            found.extend(owner.map(|(shard, shards)| (root.path.join(name), shard, shards)));
        }
    }
    Ok(found)
}
