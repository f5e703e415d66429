//! Operations that wait for their turn in the kernel.

use std::collections::VecDeque;

use super::op::Op;

/// Reads wait while this much is being read, in this many reads. It is enough to saturate a fast
/// device, and it leaves large reads ready to go the moment that others complete, so the device works
/// on while the shard checks those.
const READING_BYTES: usize = 3 << 19;
const READING_DEPTH: usize = 4;

#[derive(Default)]
pub(super) struct Queue {
    reads: VecDeque<(usize, Op)>,
    others: VecDeque<(usize, Op)>,
    reading_bytes: usize,
    reading_depth: usize,
}

impl Queue {
    pub fn push(&mut self, ticket: usize, op: Op) {
        match op {
            Op::Read { .. } => self.reads.push_back((ticket, op)),
            _ => self.others.push_back((ticket, op)),
        }
    }

    /// Whether [`pop`](Self::pop) would give an operation.
    pub fn has_ready(&self) -> bool {
        let has_room = self.reading_bytes < READING_BYTES || self.reading_depth < READING_DEPTH;
        !self.others.is_empty() || (!self.reads.is_empty() && has_room)
    }

    /// The next operation to submit. [`finish`](Self::finish) must be told when it is over.
    pub fn pop(&mut self) -> Option<(usize, Op)> {
        if !self.has_ready() {
            return None;
        }
        let (ticket, op) = self.others.pop_front().or_else(|| self.reads.pop_front())?;
        self.reading_bytes += op.read_bytes();
        self.reading_depth += usize::from(matches!(op, Op::Read { .. }));
        Some((ticket, op))
    }

    pub fn finish(&mut self, op: &Op) {
        self.reading_bytes -= op.read_bytes();
        self.reading_depth -= usize::from(matches!(op, Op::Read { .. }));
    }
}
