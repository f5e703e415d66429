//! Operations that wait for their turn in the kernel.

use std::collections::VecDeque;

use super::op::Op;

/// Reads wait while this much is being read. It is enough to saturate a fast device, and it leaves
/// large reads ready to go the moment that others complete, so the device works on while the shard
/// checks those.
const READING_BYTES: usize = 4 << 20;

#[derive(Default)]
pub(super) struct Queue {
    reads: VecDeque<(usize, Op)>,
    others: VecDeque<(usize, Op)>,
    reading_bytes: usize,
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
        !self.others.is_empty() || (!self.reads.is_empty() && self.reading_bytes < READING_BYTES)
    }

    /// The next operation to submit. [`finish`](Self::finish) must be told when it is over.
    pub fn pop(&mut self) -> Option<(usize, Op)> {
        if !self.has_ready() {
            return None;
        }
        let (ticket, op) = self.others.pop_front().or_else(|| self.reads.pop_front())?;
        self.reading_bytes += op.read_bytes();
        Some((ticket, op))
    }

    pub fn finish(&mut self, op: &Op) {
        self.reading_bytes -= op.read_bytes();
    }
}
