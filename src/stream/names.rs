//! The names of the input streams, by which a store keeps their state.

use std::collections::BTreeSet;

use smol_str::{SmolStr, ToSmolStr};

use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 128;

/// In the order of the receivers. One without a name is called by its place among those.
#[derive(Clone, Debug, Default)]
pub(super) struct Names {
    pub all: Vec<SmolStr>,
    pub unnamed: u32,
}

impl Names {
    pub fn push(&mut self, name: Option<&str>) {
        self.all.push(name.map_or_else(|| self.unnamed.to_smolstr(), SmolStr::new));
        self.unnamed += u32::from(name.is_none());
    }

    pub fn check(&self) -> Result<()> {
        let mut seen = BTreeSet::new();
        for name in &self.all {
            let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
            if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_allowed) {
                return Err(Error::invalid_config(format!(
                    "the stream name {name:?} is not 1 to {MAX_NAME_BYTES} ASCII letters, digits, \
                     `-`, `_` or `.`"
                )));
            }
            if !seen.insert(name) {
                return Err(Error::invalid_config(format!(
                    "two input streams are called {name:?}; those without a name are called \
                     \"0\", \"1\" and so on"
                )));
            }
        }
        Ok(())
    }

    /// Refuses to guess which receiver without a name has gone, since its neighbour would resume
    /// from its offset. `before` is how many there were, and `stateful` are the streams with state.
    pub fn check_against(&self, before: u32, stateful: &BTreeSet<&SmolStr>) -> Result<()> {
        let has_gone = |place: u32| !self.all.contains(&place.to_smolstr());
        let has_state = stateful.iter().any(|name| name.parse().is_ok_and(|it: u32| it < before));
        if self.unnamed > 0 && has_state && (self.unnamed..before).any(has_gone) {
            return Err(Error::invalid_config(format!(
                "the store has the state of {before} receivers without names, and cannot tell which \
                 of them remain; add those with `named_receiver`, as \"0\" for the first, \"1\" for \
                 the second and so on"
            )));
        }
        Ok(())
    }
}
