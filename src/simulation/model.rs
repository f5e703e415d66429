//! The promises, as a judge of everything that callers see.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use super::history::{Event, History, NEVER, Seen, State};
use super::scenario::{AMPLE_MEMORY, Scenario};
use super::value::Value;
use crate::io::sim::Fault;
use crate::stats::{Finding, FindingKind};
use crate::{Error, ErrorKind, SyncMode};

/// An operation that has begun: its id's place, and its own in that id's history.
#[derive(Clone, Copy)]
pub(super) struct Ticket(usize, usize);

/// What has been done to the disk's bytes behind the store's back, in all of its lives.
#[derive(Clone, Default)]
pub(super) struct Damage {
    pub flips: usize,
    /// A misdirected write can cost any number of blocks.
    pub misdirected: bool,
    /// The ids that damage has cost.
    casualties: BTreeSet<usize>,
}

impl Damage {
    pub fn is_none(&self) -> bool {
        self.flips == 0 && !self.misdirected
    }

    /// Blames the loss of a block on damage, if there has been enough: a flip costs one at most.
    fn explains(&mut self, id: usize) -> bool {
        self.casualties.insert(id);
        self.misdirected || self.casualties.len() <= self.flips
    }
}

/// One life of the engine. Ids are places in [`Scenario::ids`].
pub(super) struct Model {
    histories: Vec<History>,
    /// Every value that each id has been given, in any life.
    values: Vec<Vec<Value>>,
    now: u64,
    /// Operations that ended before this must survive a crash.
    durable_before: u64,
    syncs_always: bool,
    evicts: bool,
    may_fill: bool,
    is_cache: bool,
    /// A store that has filled up by itself, with one layout, has its reserve.
    has_reserve: bool,
    /// The faults that have struck in this life.
    struck: BTreeSet<Fault>,
    pub damage: Damage,
    pub stopping: bool,
    /// How the engine's stop went, once it has ended.
    pub stopped_cleanly: Option<bool>,
    follows_clean_stop: bool,
    /// The lives since the ids were last read. What their opens reported has gone unheard.
    unchecked_lives: usize,
}

impl Model {
    pub fn new(scenario: &Scenario) -> Self {
        let syncs_always = scenario.sync == Some(SyncMode::Always);
        Self {
            histories: vec![
                History { start: vec![None], ..History::default() };
                scenario.ids.len()
            ],
            values: vec![Vec::new(); scenario.ids.len()],
            now: 0,
            durable_before: if syncs_always { NEVER } else { 0 },
            syncs_always,
            evicts: scenario.memory < AMPLE_MEMORY || scenario.resizes,
            may_fill: scenario.limit.is_some(),
            is_cache: scenario.is_cache,
            has_reserve: scenario.restlessness == 0.0,
            struck: BTreeSet::new(),
            damage: Damage::default(),
            stopping: false,
            stopped_cleanly: None,
            follows_clean_stop: true,
            unchecked_lives: 0,
        }
    }

    /// The model for the next life, if this one ends now.
    pub fn successor(&self) -> Self {
        let carry_over = |history: &History| History {
            start: match self.is_cache {
                true => history.survivors_in_cache(self.durable_before),
                false => history.survivors(self.durable_before),
            },
            ..History::default()
        };
        Self {
            histories: self.histories.iter().map(carry_over).collect(),
            values: self.values.clone(),
            durable_before: if self.syncs_always { NEVER } else { 0 },
            struck: BTreeSet::new(),
            damage: self.damage.clone(),
            stopping: false,
            stopped_cleanly: None,
            // A directory can fail in the last write of its manifest, after every change is durable.
            follows_clean_stop: self.stopped_cleanly == Some(true) && !self.has_device_failed(),
            unchecked_lives: self.unchecked_lives + 1,
            ..*self
        }
    }

    pub fn tick(&mut self) -> u64 {
        self.now += 1;
        self.now
    }

    pub fn note_fault(&mut self, fault: Fault) {
        self.struck.insert(fault);
        self.damage.misdirected |= fault == Fault::Misdirect;
    }

    /// Whether nothing has happened that excuses any error.
    pub fn is_healthy(&self) -> bool {
        let is_harmless =
            |fault: &Fault| matches!(fault, Fault::Short | Fault::Interrupt | Fault::Again);
        self.damage.is_none() && self.struck.iter().all(is_harmless)
    }

    /// Numbers a value that `id` is about to be given.
    pub fn new_value(&mut self, id: usize, draft: Value) -> Value {
        let is_mortal = draft.ttl.is_some() || (self.is_cache && !draft.is_protected);
        let value = Value { number: self.tick() as usize, is_mortal, ..draft };
        self.values[id].push(value);
        value
    }

    pub fn values(&self) -> impl Iterator<Item = (usize, Value)> {
        self.values
            .iter()
            .enumerate()
            .flat_map(|(id, values)| values.iter().map(move |&it| (id, it)))
    }

    /// What `id` may have held when this life began.
    pub fn start(&self, id: usize) -> &[State] {
        &self.histories[id].start
    }

    /// What each id may hold in a backup that began at `began`, and has just ended or been cut short.
    pub fn in_backup(&self, began: u64) -> Vec<Vec<State>> {
        self.histories.iter().map(|history| history.survivors(began)).collect()
    }

    /// The values of `id` whose puts had not returned at `time`.
    pub fn unsettled(&self, id: usize, time: u64) -> impl Iterator<Item = State> {
        let events = self.histories[id].events.iter();
        events.filter(move |event| event.ended > time).filter_map(|event| event.wrote)
    }

    /// Whether anything has happened that may stop writes to a directory.
    pub fn has_device_failed(&self) -> bool {
        use Fault::{MetadataError, ReadError, SyncError, WriteError};
        self.any_struck(&[ReadError, WriteError, SyncError, MetadataError])
    }

    /// Starts an operation that writes `wrote` if it meets `condition`.
    pub fn begin(&mut self, id: usize, condition: Seen, wrote: Option<State>) -> Ticket {
        let event =
            Event { began: self.tick(), ended: NEVER, saw: condition, wrote, succeeded: false };
        self.histories[id].events.push(event);
        Ticket(id, self.histories[id].events.len() - 1)
    }

    /// Ends an operation, and gives its event, to say what came of it.
    pub fn end(&mut self, Ticket(id, event): Ticket) -> &mut Event {
        self.histories[id].events[event].ended = self.tick();
        &mut self.histories[id].events[event]
    }

    /// Records a read that has just ended.
    pub fn saw(&mut self, id: usize, began: u64, saw: Seen) {
        let event = Event { began, ended: self.tick(), saw, wrote: None, succeeded: true };
        self.histories[id].events.push(event);
    }

    pub fn made_durable(&mut self, before: u64) {
        self.durable_before = self.durable_before.max(before);
    }

    /// A reader has held a block until now.
    pub fn unpin(&mut self, id: usize, seen: &Seen) {
        if let Seen::OneOf(states) = seen
            && let [Some(value)] = states[..]
        {
            let until = self.tick();
            self.histories[id].pins.push((value, until));
        }
    }

    /// The values of `id` that pass `test`. If there is none, the store has made something up.
    pub fn identify(&self, id: usize, test: impl Fn(Value) -> bool) -> Seen {
        let is_stillborn = |value: Value| value.is_mortal && value.ttl == Some(Duration::ZERO);
        let values = self.values[id].iter().copied().filter(|&it| test(it) && !is_stillborn(it));
        let states: Vec<_> = values.map(Some).collect();
        assert!(!states.is_empty(), "id {id} gave what it was never given");
        Seen::OneOf(states)
    }

    /// The values that have these bytes at `offset`, with this metadata, and a size in `sizes`.
    pub fn identify_bytes(
        &self,
        id: usize,
        sizes: Range<usize>,
        offset: usize,
        bytes: &[u8],
        metadata: &[u8],
    ) -> Seen {
        self.identify(id, |value| {
            sizes.contains(&value.len)
                && value.metadata() == metadata
                && value.bytes()[offset..].starts_with(bytes)
        })
    }

    /// Checks that something excuses a failure to read `id`.
    pub fn excuse_read(&mut self, id: usize, error: &Error) {
        let is_excused = match error.kind() {
            // A failed sync may drop records that the index already points to.
            ErrorKind::Corrupt => {
                self.any_struck(&[Fault::SyncError, Fault::BadRead]) || self.damage.explains(id)
            }
            ErrorKind::Io if self.any_struck(&[Fault::NoDescriptor, Fault::NoMemory]) => true,
            ErrorKind::Lost => {
                self.any_struck(&[Fault::ReadError, Fault::MetadataError, Fault::SyncError])
                    || (self.any_struck(&[Fault::BadRead]) && self.has_device_failed())
                    || self.damage.explains(id)
            }
            // A shard that has ended answers with whatever failed as it did.
            _ if self.stopping => return self.excuse(error),
            _ => false,
        };
        assert!(is_excused, "a read of id {id} failed for no reason: {error:?}");
    }

    /// Checks that something excuses any other failure.
    pub fn excuse(&self, error: &Error) {
        use Fault::{BadRead, NoDescriptor, NoMemory, NoSpace, NoSpaceInPlace, ReadError};
        let is_excused = match error.kind() {
            ErrorKind::Io => {
                self.has_device_failed() || self.any_struck(&[BadRead, NoDescriptor, NoMemory])
            }
            // An open refuses to go on without what it cannot read.
            ErrorKind::Corrupt => self.any_struck(&[ReadError, BadRead]),
            ErrorKind::InvalidConfig => self.any_struck(&[BadRead]),
            ErrorKind::DiskFull if self.is_cache => !self.is_healthy() || self.stopping,
            ErrorKind::DiskFull => self.may_fill || self.any_struck(&[NoSpace, NoSpaceInPlace]),
            ErrorKind::OutOfMemory => self.evicts,
            ErrorKind::Stopped => self.stopping,
            _ => false,
        };
        assert!(is_excused, "an operation failed for no reason: {error:?}");
    }

    pub fn excuse_removal(&self, error: &Error) {
        let is_owed = error.kind() == ErrorKind::DiskFull && self.has_reserve && self.is_healthy();
        assert!(!is_owed, "a full store refused a removal: {error:?}");
    }

    /// Judges what an open has reported, and what each id holds just after it.
    pub fn recovered(&mut self, findings: &[Finding], seen: Vec<Seen>) {
        let is_reported = self.unchecked_lives > 1
            || findings.iter().any(|finding| finding.kind != FindingKind::DamagedCopy);
        for finding in findings {
            let has_cause = match finding.kind {
                FindingKind::TornTail => !self.follows_clean_stop || !self.damage.is_none(),
                // A crash can tear a copy of a manifest, and a read can fail on an index.
                FindingKind::DamagedCopy => {
                    self.unchecked_lives > 1
                        || (is_manifest(&finding.path) && !self.follows_clean_stop)
                        || !self.damage.is_none()
                        || self.any_struck(&[Fault::ReadError, Fault::BadRead])
                }
                FindingKind::LostRecords | FindingKind::LostDirectory => {
                    self.damage.misdirected
                        || (self.is_cache && self.any_struck(&[Fault::ReadError, Fault::BadRead]))
                }
            };
            assert!(has_cause, "{finding:?} has no cause");
        }
        self.unchecked_lives = 0;
        for (id, seen) in seen.into_iter().enumerate() {
            let expected = std::mem::take(&mut self.histories[id].start);
            let mut start: Vec<_> = expected.iter().copied().filter(|&it| seen.fits(it)).collect();
            if start.is_empty() {
                // Damage to the last commit cannot be told from a torn one.
                assert!(
                    (is_reported || self.damage.misdirected) && self.damage.explains(id),
                    "after open, id {id} is {seen:?}, but must be one of {expected:?}; {findings:?}"
                );
                let ever = self.values[id].iter().copied().map(Some).chain([None]);
                start.extend(ever.filter(|&state| seen.fits(state)));
            }
            self.histories[id].start = start;
        }
    }

    pub fn check_linearizable(&self) {
        for (id, history) in self.histories.iter().enumerate() {
            if let Some(event) = history.first_impossible(self.evicts) {
                let lines: String = history.events.iter().map(|it| format!("\n{it:?}")).collect();
                panic!("id {id}: nothing explains {event:?}\nafter {:?}{lines}", history.start);
            }
        }
    }

    fn any_struck(&self, faults: &[Fault]) -> bool {
        faults.iter().any(|fault| self.struck.contains(fault))
    }
}

pub(super) fn is_manifest(path: &Path) -> bool {
    path.file_stem().is_some_and(|stem| stem == "manifest")
}
