//! Deleting the blob files of blocks that have been removed or replaced.

use std::cell::RefCell;
use std::rc::Rc;

use futures_util::future::join_all;
use tokio::sync::Mutex;

use crate::Result;
use crate::disk::blob::{Garbage, GarbageFile};
use crate::disk::context::Context;
use crate::disk::log::Log;

/// Deletes one shard's unused blob files.
pub(in crate::disk) struct Reaper {
    ctx: Rc<Context>,
    log: Rc<Log>,
    pub garbage: Rc<Garbage>,
    /// Garbage that a backup may have yet to copy.
    kept: RefCell<Vec<GarbageFile>>,
    lock: Mutex<()>,
}

impl Reaper {
    pub fn new(ctx: &Rc<Context>, log: &Rc<Log>, garbage: Rc<Garbage>) -> Self {
        Self {
            ctx: ctx.clone(),
            log: log.clone(),
            garbage,
            kept: RefCell::default(),
            lock: Mutex::new(()),
        }
    }

    /// Makes the files that were kept for a backup garbage again, if it is over or they are given up.
    pub fn release_kept(&self) {
        let mut kept = self.kept.borrow_mut();
        if !kept.is_empty() && !self.ctx.dirs.can_keep_cut() {
            self.garbage.files.borrow_mut().append(&mut kept);
            self.garbage.added.notify_one();
        }
    }

    /// Deletes blob files that nothing needs, once what replaced them is durable.
    pub async fn reap(&self) -> Result<()> {
        let _guard = self.lock.lock().await;
        let garbage = &self.garbage.files;
        self.release_kept();
        let mut files = garbage.take();
        let kept = files.extract_if(.., |file| self.ctx.is_kept_for_backup(file.name));
        self.kept.borrow_mut().extend(kept);
        if files.is_empty() {
            return Ok(());
        }
        if let Err(error) = self.log.make_durable().await {
            garbage.borrow_mut().extend(files);
            return Err(error);
        }
        let removals = files.into_iter().map(async |file| {
            self.ctx.descriptors.close(file.name);
            if self.ctx.dirs.check_in_place(file.dir).is_ok()
                && self.ctx.may_free(file.dir, file.name)
            {
                if let Err(error) = self.ctx.io.remove(&file.path).await {
                    garbage.borrow_mut().push(file);
                    return Err(error);
                }
                drop(file.allotment);
                self.ctx.pressure.note_gain();
            }
            Ok(())
        });
        join_all(removals).await.into_iter().collect()
    }
}
