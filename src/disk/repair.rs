//! Checking the segments' own bookkeeping, and rewriting those where it is damaged.

use std::rc::Rc;

use super::DiskStore;
use super::census::Census;
use super::segment::{Hold, Phase, Segment};
use crate::Result;
use crate::stats::Finding;

impl DiskStore {
    /// What recovery found, and any damage to the headers of the sealed segments now.
    pub async fn audit(&self) -> Result<Vec<Finding>> {
        let mut findings = self.findings();
        for segment in self.all_segments() {
            findings.extend(self.audit_segment(&segment).await?);
        }
        Ok(findings)
    }

    /// Compacts every segment that an audit finds fault with, accepts what is lost for good, and
    /// returns the faults.
    pub async fn repair(&self) -> Result<Vec<Finding>> {
        self.site.check_changeable()?;
        let _turn = self.compaction.turn.lock().await;
        let mut findings = self.findings();
        for segment in self.all_segments() {
            let faults = self.audit_segment(&segment).await?;
            if !faults.is_empty() || segment.phase.get() == Phase::Stuck {
                self.site.store.check_writable(segment.file.dir)?;
                // A block that the device cannot read stays, and so does its segment.
                self.pass_over_if_at_fault(&segment, self.compact_segment(&segment).await)?;
            }
            findings.extend(faults);
        }
        if self.site.shard == 0 && self.site.is_persistent() {
            for root in &self.site.store.roots {
                Census::accept_losses(&self.site.io, &root.path).await?;
            }
        }
        self.findings.take();
        Ok(findings)
    }

    async fn audit_segment(&self, segment: &Rc<Segment>) -> Result<Vec<Finding>> {
        if !matches!(segment.phase.get(), Phase::Sealed | Phase::Stuck) {
            return Ok(Vec::new());
        }
        let _hold = Hold::for_reading(segment.clone());
        let descriptor = self.site.open_segment(&segment.file).await?;
        self.site.segment_reader(&segment.file, &descriptor.file).audit().await
    }

    pub(super) fn all_segments(&self) -> Vec<Rc<Segment>> {
        self.site.segments.borrow().iter().map(|(_, segment)| segment.clone()).collect()
    }
}
