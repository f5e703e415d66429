//! Leading a backup: locking its folder, and asking every shard for its part in each cut.

use std::sync::Arc;

use futures_util::TryFutureExt;
use futures_util::future::join_all;

use crate::disk::{Backup, Cut, Destination};
use crate::offload::off_shard;
use crate::shard::mailbox::{Mailbox, Weight, shard_panicked};
use crate::shard::request::{BackupRequest, Request};
use crate::shard::state::Shard;
use crate::{Error, ErrorKind, Result};

/// Keeps the other shards from waiting for ever if the leader panics during a cut.
struct Release<'a>(&'a Cut);

impl Drop for Release<'_> {
    fn drop(&mut self) {
        self.0.abort(&shard_panicked());
    }
}

/// Runs a backup for as long as the engine runs and `is_abandoned` says `false`.
pub(in crate::shard) async fn back_up(
    shard: &Shard,
    BackupRequest { lock_folder, turn: _turn }: BackupRequest,
    is_abandoned: impl Fn() -> bool,
) -> Result<Backup> {
    let check_wanted = || match shard.shared.is_closing() || is_abandoned() {
        true => Err(Error::new(ErrorKind::Stopped, "the engine has stopped during the backup")),
        false => Ok(()),
    };
    let take_cut = async |cut: &Arc<Cut>| {
        let _release = Release(cut);
        let ask = |mailbox: &Arc<Mailbox>| {
            let answer = mailbox.deliver(Weight::Exempt, |reply| Request::Cut(cut.clone(), reply));
            answer.inspect_err(|error| cut.abort(error))
        };
        join_all(shard.shared.mailboxes().iter().map(ask)).await.into_iter().collect()
    };

    check_wanted()?;
    let (root, access, mut claim) = off_shard(lock_folder).await??;
    let backup = async {
        let destination = Destination::prepare(&shard.disk, root, access).await?;
        // The folder gets its permissions before it gets any block.
        if let Some(mut unconfirmed) = claim.take() {
            let confirm = move || {
                unconfirmed.confirm();
                unconfirmed
            };
            claim = Some(off_shard(confirm).await?);
        }
        shard.disk.back_up(&destination, take_cut, &check_wanted).await
    };
    let backup = backup.await;
    off_shard(move || drop(claim)).await.and(backup)
}
