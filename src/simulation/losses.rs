//! What a store must do between two lives when parts of it go missing. Each check uses a copy.

use std::path::Path;

use fastrand::Rng;

use super::history::State;
use super::model::{Model, is_manifest};
use super::process::Process;
use super::scenario::{Layout, Limit, Scenario};
use super::value::Value;
use crate::io::sim::{Crash, Machine};
use crate::{Config, ErrorKind, Result};

/// A store after a life, and the model of the next.
pub(super) struct Aftermath<'a> {
    pub scenario: &'a Scenario,
    pub machine: &'a Machine,
    pub model: &'a Model,
    pub layout: Layout,
}

impl Aftermath<'_> {
    /// A store has format 2 once a record needs it, and not before a put has.
    pub fn check_format(&self) {
        if self.scenario.is_cache || !self.model.damage.is_none() {
            return;
        }
        let manifests = self.machine.files().into_iter().filter(|(path, _)| is_manifest(path));
        let is_upgraded =
            manifests.clone().any(|(path, _)| self.machine.read_file(&path).get(16) == Some(&2));
        let is_extended = |value: Value| value.is_protected || value.shape_len > 0;
        assert!(
            !is_upgraded || self.model.values().any(|it| is_extended(it.1) || it.1.is_text),
            "it was upgraded for nothing"
        );
        let needs_upgrade =
            |id| self.model.start(id).iter().all(|state| state.is_some_and(is_extended));
        assert!(
            is_upgraded || !(0..self.scenario.ids.len()).any(needs_upgrade),
            "it was not upgraded"
        );
    }

    pub fn lose_a_segment(&self, random: &mut Rng) {
        let (copy, files) = (self.copy(), self.machine.files());
        let is_counted = |path: &Path| {
            files.iter().any(|(entry, _)| entry.file_stem() == path.file_name() && entry != path)
        };
        let segments = files
            .iter()
            .filter(|(path, _)| path.extension().is_some_and(|it| it == "seg") && is_counted(path));
        if let Some((path, _)) = random.choice(Vec::from_iter(segments)) {
            copy.delete(path);
            self.expect_lost_records(&copy);
        }
    }

    /// `before` is the machine before a life in which the store opened.
    pub fn put_back_a_directory(&self, before: &Machine, random: &mut Rng) {
        let (copy, dir) = (self.copy(), &self.layout.dirs[random.usize(..self.layout.dirs.len())]);
        let had_blocks =
            before.files().iter().any(|(path, _)| path.starts_with(dir.join("segments")));
        if self.layout.dirs.len() > 1 && had_blocks && self.scenario.limit != Some(Limit::Disk) {
            copy.put_back(dir, before);
            self.expect_lost_records(&copy);
        }
    }

    pub fn lose_a_directory(&self, random: &mut Rng) {
        let mut layout = self.layout.clone();
        if self.scenario.is_cache && layout.dirs.len() > 1 {
            layout.dirs.remove(random.usize(..layout.dirs.len()));
            let is_allowed =
                |id, state: State| state.is_none() || self.model.start(id).contains(&state);
            self.open(&self.copy(), self.scenario.config(&layout), is_allowed).unwrap();
        }
    }

    pub fn read_only(&self) {
        let (copy, config) = (self.copy(), self.scenario.config(&self.layout).read_only(true));
        copy.forbid_changes();
        self.open(&copy, config, |id, state| self.model.start(id).contains(&state)).unwrap();
    }

    /// A cache keeps nothing but protected blocks, and any other store does not open.
    fn expect_lost_records(&self, copy: &Machine) {
        let is_allowed = |_, state: State| state.is_none_or(|value| value.is_protected);
        // The second open must remember what the first one found.
        for _ in 0..2 {
            let outcome = self.open(copy, self.scenario.config(&self.layout), is_allowed);
            let expected = if self.scenario.is_cache { Ok(()) } else { Err(ErrorKind::Corrupt) };
            assert_eq!(outcome.map_err(|error| error.kind()), expected);
        }
    }

    /// Opens the store, and checks that each id holds a state that `is_allowed`.
    fn open(
        &self,
        machine: &Machine,
        config: Config,
        is_allowed: impl Fn(usize, State) -> bool,
    ) -> Result<()> {
        let mut process = Process::start(machine, config, 1);
        let (opened, stopped) = (process.opened(), process.stopped());
        process.finish(async |engine| {
            opened.await?;
            for (id, name) in self.scenario.ids.iter().enumerate() {
                // Lost records can uncover a protected version whose blob file has been deleted.
                let is_protected = |(of, value): (usize, Value)| of == id && value.is_protected;
                let may_be_gone = self.scenario.is_cache && self.model.values().any(is_protected);
                let block = match engine.get(name).await {
                    Err(error) if error.kind() == ErrorKind::Corrupt && may_be_gone => continue,
                    block => block?,
                };
                let is_it =
                    |value: &Value| block.as_ref().is_some_and(|block| *block == value.bytes()[..]);
                let values = self.model.values().filter(|it| it.0 == id).map(|it| it.1);
                let states = Vec::from_iter(
                    values.filter(is_it).map(Some).chain(block.is_none().then_some(None)),
                );
                assert!(states.iter().any(|&state| is_allowed(id, state)), "id {id} is {states:?}");
            }
            stopped.await
        })
    }

    fn copy(&self) -> Machine {
        self.machine.after(Crash::Kill, 0)
    }
}
