//! What callers did to one id during one life of the engine, and what follows from it.

use std::collections::BTreeSet;

use super::value::Value;

/// What an id holds.
pub(super) type State = Option<Value>;

/// The end of an operation that has not returned.
pub(super) const NEVER: u64 = u64::MAX;

/// What an operation learnt about the state that it met.
#[derive(Clone, Debug)]
pub(super) enum Seen {
    Anything,
    Present,
    OneOf(Vec<State>),
}

impl Seen {
    pub fn presence(present: bool) -> Self {
        if present { Self::Present } else { Self::OneOf(vec![None]) }
    }

    pub fn fits(&self, state: State) -> bool {
        match self {
            Self::Anything => true,
            Self::Present => state.is_some(),
            Self::OneOf(states) => states.contains(&state),
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Event {
    pub began: u64,
    pub ended: u64,
    pub saw: Seen,
    pub wrote: Option<State>,
    /// It returned `Ok`. Any other may or may not have happened.
    pub succeeded: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct History {
    /// What the id may have held at open.
    pub start: Vec<State>,
    pub events: Vec<Event>,
    /// Values that a reader held, and until when.
    pub pins: Vec<(Value, u64)>,
}

/// One way that things may stand: the state, and the unfinished events that have taken effect.
type World = (State, BTreeSet<usize>);

impl History {
    /// The first event that no order of the events explains, if they are not linearizable.
    pub fn first_impossible(&self, evicts: bool) -> Option<&Event> {
        let mut ends: Vec<_> = (0..self.events.len()).collect();
        ends.retain(|&event| self.events[event].ended != NEVER);
        ends.sort_by_key(|&event| self.events[event].ended);
        let mut worlds: BTreeSet<World> = self.start.iter().map(|&it| (it, [].into())).collect();
        for ending in ends {
            let Event { ended: now, succeeded, .. } = self.events[ending];
            let open = self.events.iter().enumerate();
            let open: Vec<_> = open.filter(|(_, it)| it.began < now && now <= it.ended).collect();
            let mut unexplored: Vec<_> = worlds.iter().cloned().collect();
            while let Some((state, done)) = unexplored.pop() {
                let may_evict =
                    state.is_some_and(|it| it.is_mortal || (evicts && self.is_evictable(it, now)));
                let evicted = may_evict.then(|| (None, done.clone()));
                let steps = open.iter().filter(|(at, it)| !done.contains(at) && it.saw.fits(state));
                let stepped =
                    steps.map(|(at, it)| (it.wrote.unwrap_or(state), &done | &[*at].into()));
                unexplored.extend(stepped.chain(evicted).filter(|it| worlds.insert(it.clone())));
            }
            let past = |(state, mut done): World| {
                (done.remove(&ending) || !succeeded).then_some((state, done))
            };
            worlds = worlds.into_iter().filter_map(past).collect();
            if worlds.is_empty() {
                return Some(&self.events[ending]);
            }
        }
        None
    }

    /// What the next open may find, if the events that ended before `durable_before` are durable.
    pub fn survivors(&self, durable_before: u64) -> Vec<State> {
        let durable = || self.events.iter().filter(|it| it.succeeded && it.ended < durable_before);
        let is_superseded = |state: State, ended: u64, succeeded: bool| {
            durable().filter(|later| ended < later.began).any(|later| match later.wrote {
                // A write that failed may be on disk unseen, until the disk takes another.
                Some(Some(value)) if !value.level.uses_disk() => succeeded,
                Some(_) => true,
                None => succeeded && !later.saw.fits(state) && !later.saw.fits(on_disk(state)),
            })
        };
        let writes = self.events.iter().filter_map(|it| Some((it.wrote?, it.ended, it.succeeded)));
        let states = self.start.iter().map(|&state| (state, 0, true)).chain(writes);
        let is_overwritten = |ended| durable().any(|it| ended < it.began && it.wrote.is_some());
        let may_vanish = states.clone().any(|(state, ended, _)| {
            state.is_some_and(|value| value.is_mortal) && !is_overwritten(ended)
        });
        let left = states.filter(|&(state, ended, sure)| !is_superseded(state, ended, sure));
        let left = left.map(|(state, ..)| on_disk(state)).chain(may_vanish.then_some(None));
        Vec::from_iter(left.collect::<BTreeSet<_>>())
    }

    /// The same for a cache, which may lose a value but never goes back to an earlier one.
    pub fn survivors_in_cache(&self, durable_before: u64) -> Vec<State> {
        let latest = self.survivors(NEVER);
        let mut survivors = self.survivors(durable_before);
        survivors.retain(|state| state.is_none() || latest.contains(state));
        survivors
    }

    fn is_evictable(&self, value: Value, now: u64) -> bool {
        !value.level.uses_disk() && self.pins.iter().all(|&(it, until)| it != value || until < now)
    }
}

fn on_disk(state: State) -> State {
    state.filter(|value| value.level.uses_disk())
}

mod tests {
    use super::*;
    use crate::StorageLevel;

    fn value(number: usize) -> State {
        let level = StorageLevel::DiskOnly;
        Some(Value { number, len: 1, level, ..Value::default() })
    }

    fn put(began: u64, ended: u64, number: usize) -> Event {
        Event { began, ended, saw: Seen::Anything, wrote: Some(value(number)), succeeded: true }
    }

    fn get(began: u64, ended: u64, number: usize) -> Event {
        Event { saw: Seen::OneOf(vec![value(number)]), wrote: None, ..put(began, ended, 0) }
    }

    fn history(events: &[Event]) -> History {
        History { start: vec![None], events: events.to_vec(), pins: Vec::new() }
    }

    #[test]
    fn a_read_that_goes_back_and_a_second_winner_are_impossible() {
        let flicker = [put(1, 2, 1), put(3, 20, 2), get(4, 5, 1), get(6, 7, 2), get(8, 9, 1)];
        assert!(history(&flicker[..4]).first_impossible(true).is_none());
        assert_eq!(history(&flicker).first_impossible(true).unwrap().began, 8);
        let winners = [put(1, 3, 1), put(2, 4, 2)];
        let winners = winners.map(|event| Event { saw: Seen::presence(false), ..event });
        assert!(history(&winners).first_impossible(true).is_some());
    }

    #[test]
    fn only_a_durable_write_rules_out_what_came_before() {
        let history = history(&[put(1, 2, 1), put(3, 4, 2), put(5, NEVER, 3)]);
        assert_eq!(history.survivors(0), [None, value(1), value(2), value(3)]);
        assert_eq!(history.survivors(3), [value(1), value(2), value(3)]);
        assert_eq!(history.survivors(NEVER), [value(2), value(3)]);
    }
}
