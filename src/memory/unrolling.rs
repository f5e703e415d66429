//! Who holds unroll memory: budget granted to blocks that are still being built.

use std::collections::BTreeMap;

use parking_lot::Mutex;

use super::ledger::Charge;
use crate::MemoryMode;

/// An engine's unroll memory.
#[derive(Default)]
pub(crate) struct UnrollTable(Mutex<State>);

#[derive(Default)]
struct State {
    last_serial: u64,
    grants: BTreeMap<u64, Grant>,
}

/// The memory that one block has been granted so far.
struct Grant {
    /// The id and serial of its task.
    task: Option<(u64, u64)>,
    mode: MemoryMode,
    bytes: u64,
    charge: Charge,
}

impl UnrollTable {
    /// Starts a grant with an empty `charge`, and returns its key.
    pub fn open(&self, task: Option<(u64, u64)>, mode: MemoryMode, charge: Charge) -> u64 {
        let mut state = self.0.lock();
        let key = state.next_serial();
        state.grants.insert(key, Grant { task, mode, bytes: 0, charge });
        key
    }

    pub fn grow(&self, key: u64, bytes: usize, charge: Charge) {
        if let Some(grant) = self.0.lock().grants.get_mut(&key) {
            grant.bytes += bytes as u64;
            grant.charge.absorb(charge);
        }
    }

    pub fn close(&self, key: u64) -> Option<Charge> {
        self.0.lock().grants.remove(&key).map(|grant| grant.charge)
    }

    pub fn close_all_of(&self, task: (u64, u64)) {
        self.0.lock().grants.retain(|_, grant| grant.task != Some(task));
    }

    pub fn next_serial(&self) -> u64 {
        self.0.lock().next_serial()
    }

    /// `counts` is given each grant's task, as its id and serial.
    pub fn sum(&self, mode: MemoryMode, counts: impl Fn(Option<(u64, u64)>) -> bool) -> u64 {
        let state = self.0.lock();
        let grants = state.grants.values().filter(|grant| grant.mode == mode && counts(grant.task));
        grants.map(|grant| grant.bytes).sum()
    }
}

impl State {
    fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }
}
