//! Backups under a scenario's work, faults and crashes, judged by the model.

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow::{self, Break, Continue};
use std::rc::Rc;

use fastrand::Rng;
use futures_lite::future::{or, yield_now};
use futures_util::FutureExt;
use futures_util::future::{join, join_all};

use super::{back_up, backup_config, restore};
use crate::io::sim::{Crash, Fault, Machine, Step};
use crate::simulation::cases::live_and_stop;
use crate::simulation::history::State;
use crate::simulation::model::Model;
use crate::simulation::process::Process;
use crate::simulation::scenario::{Action, Layout, Limit, Scenario, pick};
use crate::simulation::setting;
use crate::simulation::workload::Client;
use crate::{Engine, ErrorKind};

const CRASHES: [Crash; 3] = [Crash::Kill, Crash::PowerLoss, Crash::Blackout];

/// For each id, what one backup may hold.
type Allowed = Vec<Vec<State>>;

struct Trial<'a> {
    scenario: &'a Scenario,
    random: RefCell<Rng>,
    machine: Machine,
    layout: Layout,
    model: Rc<RefCell<Model>>,
    /// The last backup that returned `Ok`, and those that have ended otherwise since.
    ended: RefCell<Vec<Allowed>>,
    /// When each backup began that may still be running. A dropped one is, until another has ended.
    running: RefCell<Vec<u64>>,
    finished: Cell<u64>,
    crashes_during: Cell<u64>,
}

/// Gives the number of backups that finished, and of crashes during one.
fn run(seed: u64) -> (u64, u64) {
    let mut scenario = Scenario::new(seed);
    if scenario.is_cache || scenario.sync.is_none() {
        return (0, 0);
    }
    println!("seed {seed}");
    // The backup shares the machine's space, and nothing reads it back to find a misdirected write.
    scenario.limit = scenario.limit.map(|_| Limit::Quota);
    scenario.faults.retain(|&(fault, _)| fault != Fault::Misdirect);
    scenario.actions.push(Action::Compact);
    let mut trial = Trial {
        scenario: &scenario,
        random: scenario.random.clone().into(),
        machine: Machine::new(seed),
        layout: scenario.layout.clone(),
        model: RefCell::new(Model::new(&scenario)).into(),
        ended: RefCell::default(),
        running: RefCell::default(),
        finished: 0.into(),
        crashes_during: 0.into(),
    };
    for _ in 0..scenario.lives {
        let _ = trial.live();
        trial.crash();
    }
    (trial.finished.get(), trial.crashes_during.get())
}

impl Trial<'_> {
    fn live(&self) -> ControlFlow<()> {
        let (scenario, mut random) = (self.scenario, self.random.borrow_mut().fork());
        let config = scenario.config(&self.layout);
        let mut process = Process::start(&self.machine, config, random.u64(..));
        let (engine, opened) = (&process.engine.clone(), process.opened());
        let client = || Client {
            engine,
            scenario,
            layout: &self.layout,
            model: &self.model,
            machine: &self.machine,
            random: self.random.borrow_mut().fork(),
            narrates: false,
            impatience: scenario.impatience,
        };
        if let Err(error) = process.finish(async |_| opened.await) {
            self.model.borrow().excuse(&error);
            return Continue(());
        }
        let inspector = client();
        let roll_call = join_all((0..scenario.ids.len()).map(|id| inspector.inspect(id)));
        let (stats, seen) = process.finish(async |engine| join(engine.stats(), roll_call).await);
        self.model.borrow_mut().recovered(&stats.unwrap().findings, seen);

        let (faults, model) = (scenario.faults.clone(), self.model.clone());
        let (has_faults, mut luck) = (random.u8(..3) == 0, random.fork());
        self.machine.inject(move |fault, _| {
            let strikes = |&(it, chance): &(Fault, f32)| it == fault && luck.f32() < chance;
            let strikes = has_faults && faults.iter().any(strikes);
            strikes.then(|| model.borrow_mut().note_fault(fault)).is_some()
        });
        let share = scenario.actions_per_life.div_ceil(scenario.clients);
        let is_busy = Cell::new(true);
        let clients = join_all((0..scenario.clients).map(|_| client().run(share)));
        let backups = async {
            while is_busy.get() {
                self.back_up(engine).await;
            }
        };
        let work = join(clients.map(|_| is_busy.set(false)), backups);
        let (mut steps, mut copies) = (0..random.u32(1..3000), 1);
        process.run(work, &mut |step| {
            // The chance falls with each copy, so that a long life has few.
            if step != Step::Look && random.u32(..10 * copies) == 0 {
                self.check(&self.machine.after(pick(&mut random, &CRASHES), random.u64(..)));
                copies += 1;
            }
            if steps.next().is_some() { Continue(()) } else { Break(()) }
        })?;
        self.model.borrow().check_linearizable();
        Continue(())
    }

    async fn back_up(&self, engine: &Engine) {
        let (began, mut random) = (self.model.borrow_mut().tick(), self.random.borrow_mut().fork());
        self.running.borrow_mut().push(began);
        let impatience = async {
            if random.u8(..8) > 0 {
                std::future::pending::<()>().await;
            }
            for _ in 0..random.u32(..300) {
                yield_now().await;
            }
            None
        };
        let Some(outcome) = or(back_up(engine, &self.machine).map(Some), impatience).await else {
            return;
        };
        let model = self.model.borrow();
        match outcome {
            Ok(_) => {
                self.running.take();
                self.ended.replace(vec![model.in_backup(began)]);
                self.finished.update(|count| count + 1);
            }
            Err(error) if error.kind() == ErrorKind::Busy => assert!(self.scenario.limit.is_some()),
            Err(error) if error.is_damage() => assert!(!model.is_healthy(), "{error}"),
            Err(error) => model.excuse(&error),
        }
    }

    fn candidates(&self) -> Vec<Allowed> {
        let (model, mut candidates) = (self.model.borrow(), self.ended.borrow().clone());
        // A later start allows only a part of what an earlier one does.
        candidates.extend(self.running.borrow().first().map(|&began| model.in_backup(began)));
        candidates
    }

    /// The backup that a crash has left is, as a whole, one of the candidates.
    fn check(&self, machine: &Machine) {
        let is_running = !self.running.borrow().is_empty();
        self.crashes_during.update(|count| count + u64::from(is_running));
        let is_read_only = self.random.borrow_mut().bool();
        let blocks = match restore(machine, is_read_only) {
            Err(error) if error.kind() == ErrorKind::NoStore && self.finished.get() == 0 => return,
            blocks => blocks.unwrap(),
        };
        let holds = |id: &String, state: &State| {
            blocks.get(id).cloned() == state.map(|it| (it.bytes().into(), it.metadata().into()))
        };
        let misfit = |allowed: &Allowed| {
            let mut ids = self.scenario.ids.iter().zip(allowed).enumerate();
            let found = ids.find(|(_, (id, states))| !states.iter().any(|state| holds(id, state)));
            found.map(|(place, (_, states))| format!("id {place} is none of {states:?}"))
        };
        let misfits = Vec::from_iter(self.candidates().iter().map(misfit));
        assert!(misfits.contains(&None), "{misfits:?}");
    }

    fn crash(&mut self) {
        let mut random = self.random.borrow_mut().fork();
        self.machine = self.machine.after(pick(&mut random, &CRASHES), random.u64(..));
        self.check(&self.machine);
        self.ended.replace(self.candidates());
        self.running.take();
        let successor = self.model.borrow().successor();
        self.model = RefCell::new(successor).into();
        if random.f32() < self.scenario.restlessness {
            self.layout = self.layout.changed(&mut random);
        }
        // This gives the backup segments of its own, with names that the store may use too.
        if self.finished.get() > 0 && random.u8(..3) == 0 {
            let compact = async |engine: &Engine| engine.compact().await.unwrap();
            live_and_stop(&self.machine, backup_config(), compact);
            self.machine = self.machine.after(Crash::Kill, 0);
        }
    }
}

fn run_seeds(seeds: std::ops::Range<u64>) -> (u64, u64) {
    seeds.map(run).fold((0, 0), |total, one| (total.0 + one.0, total.1 + one.1))
}

#[test]
fn a_few_seeds_always_leave_a_whole_backup() {
    let (finished, crashes) = run_seeds(100..104);
    assert!(finished > 0 && crashes > 0);
}

#[test]
#[ignore = "slow"]
fn the_first_seeds_always_leave_a_whole_backup() {
    let first = setting("BLOCKYARD_SIM_SEED").unwrap_or(0);
    let seeds = setting("BLOCKYARD_SIM_BACKUP_SEEDS").unwrap_or(30);
    let (finished, crashes) = run_seeds(first..first + seeds);
    println!("{finished} backups, and {crashes} crashes during one");
    assert!(finished > seeds && crashes > seeds);
}
