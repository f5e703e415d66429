//! What a shard counts and times, and the report that it makes of them.

use std::time::Instant;

use super::request::Request;
use super::{Seat, Shard};
use crate::stats::{Finding, Latency, ShardStats};
use crate::{Error, ErrorKind};

pub(crate) struct Report {
    pub stats: ShardStats,
    pub seat: Seat,
    pub findings: Vec<Finding>,
    /// For each directory, the latency of reads and of syncs.
    pub dir_latency: Vec<[Latency; 2]>,
}

/// The requests that are timed.
#[derive(Clone, Copy)]
pub(super) enum Timed {
    Get,
    Put,
    Remove,
}

impl Timed {
    #[inline]
    pub fn of(request: &Request) -> Option<Self> {
        use Request::*;
        match request {
            Get { .. } | GetFromDisk { .. } | Open { .. } => Some(Self::Get),
            Put { .. } | CommitContents { .. } | CommitFile { .. } | CommitUpload { .. } => {
                Some(Self::Put)
            }
            Remove { .. } => Some(Self::Remove),
            _ => None,
        }
    }
}

impl Shard {
    #[inline]
    pub(super) fn count(&self, change: impl FnOnce(&mut ShardStats)) {
        change(&mut self.counters.borrow_mut());
    }

    #[inline]
    pub(super) fn time(&self, timed: Timed, began: Instant) {
        let mut stats = self.counters.borrow_mut();
        let latency = match timed {
            Timed::Get => &mut stats.get_latency,
            Timed::Put => &mut stats.put_latency,
            Timed::Remove => &mut stats.remove_latency,
        };
        latency.record(began.elapsed());
    }

    /// A caller's own mistake says nothing of the store's health.
    #[cold]
    pub(super) fn count_error(&self, error: &Error) {
        tracing::debug!(%error, "a request failed");
        if !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::TooLarge) {
            self.count(|stats| stats.errors += 1);
            self.disk.count_error(error);
        }
    }

    /// `queue_depth` is the number of other requests under way.
    pub(super) fn report(&self, queue_depth: usize) -> Report {
        self.memory.borrow_mut().tidy();
        let (memory, dirs) = (self.memory.borrow(), self.disk.usage());
        let stats = ShardStats {
            cpu: self.seat.cpu,
            blocks: (self.disk.len() + memory.only_copies()) as u64,
            memory_blocks: memory.len() as u64,
            memory_bytes: memory.payload_bytes(),
            on_heap_bytes: memory.on_heap_bytes(),
            disk_blocks: self.disk.len() as u64,
            disk_bytes: self.disk.payload_bytes(),
            memory_hits: self.cluster.hit_counts.of(self.index),
            disk_evictions: dirs.iter().map(|dir| dir.evictions).sum(),
            compactions: dirs.iter().map(|dir| dir.compactions).sum(),
            queue_depth: queue_depth as u64,
            dirs,
            ..self.counters.borrow().clone()
        };
        let (findings, dir_latency) = (self.disk.findings(), self.disk.latency());
        Report { stats, seat: self.seat.clone(), findings, dir_latency }
    }
}
