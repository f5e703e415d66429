//! One store through several lives, each of which ends in a stop or a crash.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::iter::Sum;
use std::ops::ControlFlow::{self, Break, Continue};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::yield_now;
use futures_util::future::{join, join_all};

use super::losses::Aftermath;
use super::model::{Model, is_manifest};
use super::process::{Process, Watcher};
use super::scenario::{Action, Layout, Limit, Scenario, pick};
use super::workload::Client;
use crate::arena::PAGE;
use crate::io::sim::{Crash, Machine, Step};
use crate::{ErrorKind, Stats, SyncMode};

/// What some runs have been through.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Tally {
    pub seeds: u64,
    pub crashes: u64,
    pub faults: u64,
    pub flips: u64,
    pub compactions: u64,
    pub evictions: u64,
    pub expirations: u64,
    /// The blocks that caches admitted to their disks.
    pub admissions: u64,
    /// A hash of all their I/O.
    pub trace: u64,
}

impl Sum for Tally {
    fn sum<I: Iterator<Item = Self>>(tallies: I) -> Self {
        tallies.fold(Self::default(), |total, one| Self {
            seeds: total.seeds + one.seeds,
            crashes: total.crashes + one.crashes,
            faults: total.faults + one.faults,
            flips: total.flips + one.flips,
            compactions: total.compactions + one.compactions,
            evictions: total.evictions + one.evictions,
            expirations: total.expirations + one.expirations,
            admissions: total.admissions + one.admissions,
            trace: total.trace.rotate_left(1) ^ one.trace,
        })
    }
}

/// A store between two lives, or during one.
struct Trial<'a> {
    scenario: &'a Scenario,
    tally: Rc<RefCell<Tally>>,
    narrates: bool,
    machine: Machine,
    model: Rc<RefCell<Model>>,
    layout: Layout,
    random: RefCell<Rng>,
    /// The files that have a flipped bit. Two in one could hit both copies of a header.
    flipped: RefCell<BTreeSet<PathBuf>>,
}

#[derive(Debug)]
struct Life {
    actions: usize,
    has_faults: bool,
    /// The I/O step at which it crashes, unless it has ended before.
    crash_at: Option<u64>,
    ending: Ending,
    /// Whether copies of the machine crash along the way.
    forks: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ending {
    Crash,
    /// A crash, once the engine has had time to do all that it does unasked.
    CrashAtRest,
    Stop,
    StopUnderLoad,
    /// Removes everything, checks that memory and space have come back, and stops.
    Drain,
}

pub(super) fn run(scenario: Scenario, narrates: bool) -> Tally {
    let mut random = scenario.random.clone();
    let mut trial = Trial {
        scenario: &scenario,
        tally: Rc::new(RefCell::new(Tally { seeds: 1, ..Tally::default() })),
        narrates,
        machine: Machine::new(random.u64(..)),
        model: Rc::new(RefCell::new(Model::new(&scenario))),
        layout: scenario.layout.clone(),
        random: RefCell::new(random),
        flipped: RefCell::default(),
    };
    trial.say(format_args!("{scenario:?}"));
    if scenario.limit == Some(Limit::Disk) {
        trial.machine.limit(scenario.layout.least_space());
    }
    if scenario.sync.is_none() {
        let life = trial.plan(4 * scenario.actions_per_life, false);
        trial.live(&Life { crash_at: None, ..life });
        assert_eq!(trial.machine.syncs(), 0, "a scratch store never syncs");
        return trial.tally.take();
    }
    for _ in 0..scenario.lives {
        let (before, dirs) = (trial.machine.after(Crash::Kill, 0), trial.layout.dirs.clone());
        let has_served = trial.live(&trial.plan(scenario.actions_per_life, true));
        let is_healthy = trial.model.borrow().is_healthy();
        trial = trial.crashed();
        let aftermath = Aftermath {
            scenario: &scenario,
            machine: &trial.machine,
            model: &trial.model.borrow(),
            layout: Layout { dirs, ..trial.layout.clone() },
        };
        aftermath.check_format();
        if has_served && aftermath.model.damage.is_none() {
            let random = &mut *trial.random.borrow_mut();
            match random.u8(..6) {
                0 => aftermath.lose_a_segment(random),
                1 => aftermath.lose_a_directory(random),
                2 if is_healthy => aftermath.put_back_a_directory(&before, random),
                3 => aftermath.read_only(),
                _ => {}
            }
        }
    }
    let ending = Ending::Drain;
    trial.live(&Life { actions: 0, has_faults: false, crash_at: None, ending, forks: false });
    trial.tally.take()
}

impl Trial<'_> {
    fn plan(&self, most_actions: usize, forks: bool) -> Life {
        use Ending::{Crash, CrashAtRest, Drain, Stop, StopUnderLoad};
        let random = &mut *self.random.borrow_mut();
        let actions = random.usize(most_actions / 2..=most_actions);
        // Opening takes some tens of steps, and an action a few.
        let latest = pick(random, &[30, 80, 40 + 4 * actions as u64]);
        Life {
            actions,
            has_faults: random.u8(..3) > 0,
            crash_at: (random.u8(..if forks && self.scenario.exhaustive { 4 } else { 2 }) == 0)
                .then(|| random.u64(1..latest)),
            ending: pick(random, &[Crash, Crash, Crash, CrashAtRest, Stop, StopUnderLoad, Drain]),
            forks,
        }
    }

    /// The store as the next life would find it if this one ended now.
    fn crashed(&self) -> Self {
        let mut random = self.random.borrow_mut().fork();
        let crash = [Crash::Kill, Crash::Kill, Crash::PowerLoss, Crash::PowerLoss, Crash::Blackout];
        let crash = pick(&mut random, &crash);
        self.say(format_args!("{crash:?}"));
        let model = self.model.borrow();
        self.tally.borrow_mut().crashes += u64::from(model.stopped_cleanly.is_none());
        Self {
            tally: self.tally.clone(),
            machine: self.machine.after(crash, random.u64(..)),
            model: Rc::new(RefCell::new(model.successor())),
            layout: match random.f32() < self.scenario.restlessness {
                true => self.layout.changed(&mut random),
                false => self.layout.clone(),
            },
            random: RefCell::new(random),
            flipped: self.flipped.clone(),
            ..*self
        }
    }

    /// Crashes a copy of the store, perhaps again while it recovers, and checks what is left.
    fn fork(&self) {
        self.say(format_args!("a copy begins"));
        let mut copy = self.crashed();
        for _ in 0..pick(&mut self.random.borrow_mut(), &[0, 0, 1, 2]) {
            copy.live(&copy.plan(3, false));
            copy = copy.crashed();
        }
        let ending = Ending::Crash;
        copy.live(&Life { actions: 0, has_faults: false, crash_at: None, ending, forks: false });
        self.say(format_args!("the copy ends"));
    }

    /// `true` if the store opened.
    fn live(&self, life: &Life) -> bool {
        self.say(format_args!("{life:?} {:?}", self.layout));
        if self.narrates {
            self.machine.narrate();
        }
        let may_have_lost_records = self.model.borrow().damage.misdirected;
        let config = self.scenario.config(&self.layout).allow_lost_records(may_have_lost_records);
        let mut process = Process::start(&self.machine, config, self.random.borrow_mut().u64(..));
        // A cache makes its journals before it deletes what a crash has left.
        let journal = if self.scenario.resizes { 256 << 10 } else { 64 << 10 };
        let journals = if self.scenario.is_cache { self.layout.shards as u64 * journal } else { 0 };
        // A store that opens above its quota may grow only by two small segments of removals.
        let most = self.scenario.quota(&self.layout).map(|quota| match self.used_bytes() {
            used if used + journals > quota => used + journals + (128 << 10),
            // A new directory has no reserve yet.
            _ if self.scenario.restlessness > 0.0 => quota + (128 << 10),
            _ => quota,
        });
        // A cache may overdraw it to evict, until a changed layout has its reserves.
        let most = most.filter(|_| !self.scenario.is_cache || self.scenario.restlessness == 0.0);
        let (mut steps, mut forks, is_serving) = (0, 0, Cell::new(false));
        let _ = self.serve(&mut process, life, &is_serving, &mut |step| {
            if step == Step::Look && self.machine.is_idle() {
                // A crash now would leave the same as one a step earlier.
                return Continue(());
            }
            if let (Step::Resize, Some(most)) = (step, most)
                && self.model.borrow().is_healthy()
            {
                assert!(self.used_bytes() <= most, "{} bytes are over {most}", self.used_bytes());
            }
            if is_serving.get() {
                self.perhaps_flip_a_bit();
            }
            // The chance falls with each copy, so that a long life has few, spread over all of it.
            let in_focus =
                Some(step) == self.scenario.focus && self.random.borrow_mut().u64(..=forks) == 0;
            if life.forks && (self.scenario.exhaustive || in_focus) {
                self.fork();
                forks += 1;
            }
            steps += 1;
            if life.crash_at == Some(steps) { Break(()) } else { Continue(()) }
        });
        self.model.borrow().check_linearizable();
        let mut tally = self.tally.borrow_mut();
        tally.trace = tally.trace.rotate_left(1) ^ self.machine.trace();
        is_serving.get()
    }

    /// Breaks where the process crashes.
    fn serve(
        &self,
        process: &mut Process,
        life: &Life,
        is_serving: &Cell<bool>,
        watch: Watcher,
    ) -> ControlFlow<()> {
        let engine = &process.engine.clone();
        let client = || Client {
            engine,
            scenario: self.scenario,
            layout: &self.layout,
            model: &self.model,
            machine: &self.machine,
            random: self.random.borrow_mut().fork(),
            narrates: self.narrates,
            impatience: self.scenario.impatience,
        };
        let ids = 0..self.scenario.ids.len();

        self.set_faults(life.has_faults && self.random.borrow_mut().bool());
        if let Err(error) = process.run(process.opened(), watch)? {
            let model = self.model.borrow();
            // A crash can tear one copy of a manifest just after a bit has flipped in the other.
            let is_flipped = |path: &Path| {
                is_manifest(path) && self.flipped.borrow().contains(&path.with_extension(""))
            };
            let has_cause = model.damage.misdirected || error.path().is_some_and(is_flipped);
            if !(error.kind() == ErrorKind::Corrupt && has_cause) {
                model.excuse(&error);
            }
            return Continue(());
        }
        self.set_faults(false);
        let inspector = client();
        let roll_call = join(engine.stats(), join_all(ids.clone().map(|id| inspector.inspect(id))));
        let (stats, seen) = process.run(roll_call, watch)?;
        self.model.borrow_mut().recovered(&stats.unwrap().findings, seen);

        is_serving.set(true);
        self.set_faults(life.has_faults);
        let share = life.actions.div_ceil(self.scenario.clients);
        let clients = join_all((0..self.scenario.clients).map(|_| client().run(share)));
        if life.ending == Ending::StopUnderLoad {
            let (stop, delay) = (self.stop(process), self.random.borrow_mut().usize(..=4 * share));
            let stop_soon = async {
                for _ in 0..delay {
                    yield_now().await;
                }
                stop.await;
            };
            return process.run(join(clients, stop_soon), watch).map_continue(drop);
        }
        process.run(clients, watch)?;

        if life.ending == Ending::Drain {
            let remove =
                async |id| Client { impatience: 0.0, ..client() }.act(Action::Remove, id).await;
            process.run(join_all(ids.map(&remove)), watch)?;
            // Compaction may pause, and tidies up once the store has been quiet.
            for _ in 0..4 {
                process.rest(Duration::from_secs(5), watch)?;
            }
        }
        if matches!(life.ending, Ending::CrashAtRest | Ending::Drain) {
            self.rest(process, watch)?;
        }
        let stats = process.run(engine.stats(), watch)?.unwrap();
        let failure = stats.dirs.iter().find_map(|dir| dir.failure.as_ref());
        assert!(failure.is_none() || self.model.borrow().has_device_failed(), "{failure:?}");
        for shard in &stats.shards {
            let mut tally = self.tally.borrow_mut();
            tally.compactions += shard.compactions;
            tally.evictions += shard.disk_evictions;
            tally.expirations += shard.expirations;
            tally.admissions += if self.scenario.is_cache { shard.spills } else { 0 };
        }
        // Where a full store may refuse a removal, it is not drained.
        let is_drained = self.scenario.limit.is_none() || stats.blocks() == 0;
        if life.ending == Ending::Drain && self.model.borrow().is_healthy() && is_drained {
            self.check_drained(&stats);
        }
        if matches!(life.ending, Ending::Stop | Ending::Drain) {
            process.run(self.stop(process), watch)?;
            assert_eq!(self.machine.open_files(), 0, "a stopped engine has no file open");
        }
        Continue(())
    }

    fn stop(&self, process: &Process) -> impl Future<Output = ()> + use<> {
        let (model, stopped) = (self.model.clone(), process.stopped());
        async move {
            model.borrow_mut().stopping = true;
            let outcome = stopped.await;
            let model = &mut *model.borrow_mut();
            model.stopped_cleanly = Some(outcome.is_ok());
            match outcome {
                Ok(()) => model.made_durable(u64::MAX),
                Err(error) => model.excuse(&error),
            }
        }
    }

    /// Leaves the engine alone for one sync interval, which must be enough to sync.
    fn rest(&self, process: &mut Process, watch: Watcher) -> ControlFlow<()> {
        let Some(SyncMode::Interval(interval)) = self.scenario.sync else {
            return process.rest(Duration::ZERO, watch);
        };
        process.rest(interval, watch)?;
        let mut model = self.model.borrow_mut();
        if model.is_healthy() {
            let now = model.tick();
            model.made_durable(now);
        }
        Continue(())
    }

    /// With no blocks left, each shard keeps a segment's worth of garbage, and its open segments.
    fn check_drained(&self, stats: &Stats) {
        assert_eq!((stats.blocks(), stats.memory_used), (0, 0));
        let files = self.machine.files();
        let (segments, others): (Vec<_>, Vec<_>) =
            files.iter().partition(|(path, _)| path.extension().is_some_and(|it| it == "seg"));
        let mut others = others
            .into_iter()
            .filter(|(path, _)| !self.layout.dirs.iter().any(|dir| path.parent() == Some(dir)));
        let is_entry = |path: &Path| segments.iter().any(|it| it.0.file_name() == path.file_stem());
        assert_eq!(others.find(|(path, _)| !is_entry(path)), None, "a file is left");
        let largest_block = self.scenario.sizes.iter().map(|sizes| sizes.end).max().unwrap_or(0);
        let Layout { shards, segment_size, dirs, .. } = &self.layout;
        let open = (*segment_size).max((largest_block + 6 * PAGE) as u64);
        // In a full store, an open segment can be as large as the one of an earlier layout that it replaced.
        let may_be_inherited = self.scenario.limit.is_some() && self.scenario.restlessness > 0.0;
        let open = open.max(if may_be_inherited { (2 << 20) + PAGE as u64 } else { 0 });
        let bound = *shards as u64 * (segment_size + 2 * dirs.len() as u64 * open);
        let allocated: u64 = segments.iter().map(|(_, len)| len).sum();
        assert!(allocated <= bound, "{allocated} bytes are left, above {bound}: {segments:?}");
    }

    fn used_bytes(&self) -> u64 {
        let files = self.machine.files().into_iter();
        files
            .filter(|(path, _)| {
                !is_manifest(path) && path.extension().is_none_or(|it| it != "open")
            })
            .map(|(_, len)| len)
            .sum()
    }

    fn set_faults(&self, on: bool) {
        let faults = if on { self.scenario.faults.clone() } else { Vec::new() };
        let (model, tally) = (self.model.clone(), self.tally.clone());
        let mut random = self.random.borrow_mut().fork();
        self.machine.inject(move |fault, _| {
            let strikes = faults.iter().any(|&(it, chance)| it == fault && random.f32() < chance);
            if strikes {
                model.borrow_mut().note_fault(fault);
                tally.borrow_mut().faults += 1;
            }
            strikes
        });
    }

    fn perhaps_flip_a_bit(&self) -> Option<()> {
        let (random, mut flipped) = (&mut *self.random.borrow_mut(), self.flipped.borrow_mut());
        if flipped.len() >= self.scenario.flips || random.u8(..50) > 0 {
            return None;
        }
        let mut files = self.machine.files();
        // A segment that is only a damaged index cannot be told from one that was overwritten.
        let is_segment = |path: &Path| path.extension().is_some_and(|it| it == "seg");
        files.retain(|(path, len)| *len > if is_segment(path) { PAGE as u64 } else { 0 });
        let (path, len) = random.choice(files)?;
        let page = random.choice(self.machine.pages_at_rest(&path))?;
        // Headers and small bodies lie at the start of their pages.
        let span = pick(random, &[100, PAGE as u64]);
        let offset = Some(page + random.u64(..span)).filter(|&offset| offset < len)?;
        // The two copies of a manifest count as one file.
        flipped
            .insert(if is_manifest(&path) { path.with_extension("") } else { path.clone() })
            .then(|| {
                self.say(format_args!("a bit flips in {path:?} at {offset}"));
                self.machine.flip(&path, offset, random.u8(..8));
                self.model.borrow_mut().damage.flips += 1;
                self.tally.borrow_mut().flips += 1;
            })
    }

    fn say(&self, line: std::fmt::Arguments<'_>) {
        if self.narrates {
            println!("{line}");
        }
    }
}
