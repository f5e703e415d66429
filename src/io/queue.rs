//! Operations that wait to be submitted to the kernel.

use std::collections::VecDeque;

use super::op::Op;

/// Reads may wait once this much is being read, in this many reads. It is enough to saturate a fast
/// device, and it leaves large reads ready to go the moment that others complete, so the device works
/// on while the shard checks those.
const READING_BYTES: usize = 3 << 19;
const READING_DEPTH: usize = 4;

/// At most one byte waits for every three that are being read. Holding back more would give a shard
/// with many reads no more of the device than one with few.
const READING_PER_WAITING: usize = 3;

#[derive(Default)]
pub(super) struct Queue {
    reads: VecDeque<(usize, Op)>,
    others: VecDeque<(usize, Op)>,
    reading_bytes: usize,
    reading_depth: usize,
    waiting_bytes: usize,
}

impl Queue {
    pub fn push(&mut self, ticket: usize, op: Op) {
        self.waiting_bytes += op.read_bytes();
        match op {
            Op::Read { .. } => self.reads.push_back((ticket, op)),
            _ => self.others.push_back((ticket, op)),
        }
    }

    /// Whether [`pop`](Self::pop) would give an operation.
    pub fn has_ready(&self) -> bool {
        let enough_bytes = READING_BYTES.max(READING_PER_WAITING * self.waiting_bytes);
        let has_room = self.reading_bytes < enough_bytes || self.reading_depth < READING_DEPTH;
        !self.others.is_empty() || (!self.reads.is_empty() && has_room)
    }

    /// The next operation to submit. [`finish`](Self::finish) must be told when it is over.
    pub fn pop(&mut self) -> Option<(usize, Op)> {
        if !self.has_ready() {
            return None;
        }
        let (ticket, op) = self.others.pop_front().or_else(|| self.reads.pop_front())?;
        self.waiting_bytes -= op.read_bytes();
        self.reading_bytes += op.read_bytes();
        self.reading_depth += usize::from(matches!(op, Op::Read { .. }));
        Some((ticket, op))
    }

    pub fn finish(&mut self, op: &Op) {
        self.reading_bytes -= op.read_bytes();
        self.reading_depth -= usize::from(matches!(op, Op::Read { .. }));
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;
    use crate::arena::Piece;
    use crate::io::op::{File, Handle};

    #[test]
    fn only_a_quarter_of_many_large_reads_wait() {
        let file = File::new(Handle::Os(tempfile::tempfile().unwrap()), "file".into());
        let mut queue = Queue::default();
        for (count, kib, expected) in [(100, 4, 100), (28, 64, 24), (64, 64, 48), (4, 1024, 4)] {
            for ticket in 0..count {
                let buffer = Piece::standalone(kib << 10).unwrap();
                queue.push(ticket, Op::Read { file: file.clone(), offset: 0, buffer, filled: 0 });
            }
            let submitted = Vec::from_iter(iter::from_fn(|| queue.pop()));
            assert_eq!(submitted.len(), expected);
            submitted.iter().for_each(|(_, op)| queue.finish(op));
            let rest = iter::from_fn(|| queue.pop().inspect(|(_, op)| queue.finish(op)));
            assert_eq!(rest.count(), count - expected);
        }
    }
}
