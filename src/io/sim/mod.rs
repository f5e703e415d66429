//! The simulated back end: a seeded machine whose disk reorders, fails and forgets.
//!
//! Nothing happens until a test calls [`Machine::step`], so a seed decides all of a run.

mod clock;
mod contents;
mod fault;
mod tree;

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::task::{Context, Waker};
use std::time::Duration;

use fastrand::Rng;

pub(crate) use self::clock::VirtualClock;
use self::contents::Luck;
pub(crate) use self::fault::Fault;
use self::tree::Tree;
use super::op::{Backend, Completion, Handle, Op, Outcome};
use super::{File, Io};
use crate::arena::PAGE;
use crate::expiry::Reading;

/// How a process ends without warning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Crash {
    /// The kernel lives on, so what was not synced is still seen, and still not durable.
    Kill,
    /// Any part of what was not synced is gone.
    PowerLoss,
    /// All of what was not synced is gone.
    Blackout,
}

/// The kinds of operation, as they matter to a crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    /// It changed nothing.
    Look,
    Write,
    Sync,
    Resize,
    Create,
    Delete,
}

impl Step {
    fn of(op: &Op) -> Self {
        match op {
            Op::Open { mode, .. } if !mode.create => Self::Look,
            Op::Read { .. } | Op::Len { .. } | Op::List { .. } => Self::Look,
            Op::Write { .. } => Self::Write,
            Op::Sync { .. } | Op::SyncDir { .. } => Self::Sync,
            Op::Allocate { .. } | Op::SetLen { .. } => Self::Resize,
            Op::Open { .. } | Op::CreateDir { .. } | Op::Rename { .. } => Self::Create,
            Op::Remove { .. } => Self::Delete,
        }
    }
}

/// One process's view of the disk. Clones share it.
#[derive(Clone)]
pub(crate) struct Machine(Rc<RefCell<State>>);

type Policy = Box<dyn FnMut(Fault, &Path) -> bool>;

struct State {
    tree: Tree,
    random: Rng,
    policy: Policy,
    capacity: u64,
    charges_for_metadata: bool,
    is_read_only: bool,
    /// Files, and the offset in each of a sector that cannot be read.
    bad_sectors: Vec<(PathBuf, u64)>,
    in_flight: Vec<Submitted>,
    /// Counts completed operations.
    now: u64,
    syncs: u64,
    time: Arc<Mutex<Reading>>,
    /// How often it has lost power.
    boots: u128,
    /// Each open file holds a reference.
    descriptors: Arc<()>,
    trace: DefaultHasher,
    narrates: bool,
}

struct Submitted {
    op: Op,
    ticket: usize,
    ring: Rc<RefCell<Ring>>,
    due: u64,
    /// The changes that were complete when it started: all that a sync may cover.
    covers: u64,
}

#[derive(Default)]
struct Ring {
    completed: Vec<Completion>,
    waker: Option<Waker>,
}

struct Simulated {
    machine: Machine,
    ring: Rc<RefCell<Ring>>,
}

impl Machine {
    /// A machine with nothing but an empty `/`.
    pub fn new(seed: u64) -> Self {
        Self::boot(Tree::new(), Rng::with_seed(seed), DefaultHasher::new())
    }

    fn boot(tree: Tree, random: Rng, trace: DefaultHasher) -> Self {
        Self(Rc::new(RefCell::new(State {
            tree,
            random,
            policy: Box::new(|_, _| false),
            capacity: u64::MAX,
            charges_for_metadata: false,
            is_read_only: false,
            bad_sectors: Vec::new(),
            in_flight: Vec::new(),
            now: 0,
            syncs: 0,
            time: Arc::new(
                Reading { time_of_day: Duration::from_secs(1_800_000_000), uptime: Duration::ZERO }
                    .into(),
            ),
            boots: 0,
            descriptors: Arc::default(),
            trace,
            narrates: false,
        })))
    }

    /// A ring for one shard.
    pub fn io(&self) -> Io {
        Io::new(Simulated { machine: self.clone(), ring: Rc::default() })
    }

    /// Timers for one process. Advancing them advances the time of day too.
    pub fn clock(&self) -> VirtualClock {
        VirtualClock::new(self.0.borrow().time.clone())
    }

    /// Moves the time of day forward, and no timer.
    pub fn skip(&self, duration: Duration) {
        self.0.borrow().time.lock().unwrap().time_of_day += duration;
    }

    pub fn set_clock_back(&self, duration: Duration) {
        self.0.borrow().time.lock().unwrap().time_of_day -= duration;
    }

    /// It changes with each power loss.
    pub fn page_cache(&self) -> u128 {
        self.0.borrow().boots
    }

    /// Has `policy` decide, for each fault that could strike an operation on a path, if it does.
    pub fn inject(&self, policy: impl FnMut(Fault, &Path) -> bool + 'static) {
        self.0.borrow_mut().policy = Box::new(policy);
    }

    /// Gives all directories together this much space.
    pub fn limit(&self, capacity: u64) {
        self.0.borrow_mut().capacity = capacity;
    }

    /// Needs a free page to name a new file, and another to map the first space that it reserves.
    pub fn charge_for_metadata(&self) {
        self.0.borrow_mut().charges_for_metadata = true;
    }

    /// Panics at any attempt to change a file, until the next crash.
    pub fn forbid_changes(&self) {
        self.0.borrow_mut().is_read_only = true;
    }

    /// Prints each operation from now on.
    pub fn narrate(&self) {
        self.0.borrow_mut().narrates = true;
    }

    pub fn is_idle(&self) -> bool {
        self.0.borrow().in_flight.is_empty()
    }

    /// Completes one operation, and says what kind it was.
    pub fn step(&self) -> Step {
        let state = &mut *self.0.borrow_mut();
        let next = (0..state.in_flight.len()).min_by_key(|&index| state.in_flight[index].due);
        let Submitted { mut op, ticket, ring, covers, .. } =
            state.in_flight.remove(next.expect("an operation is in flight"));
        let fault = Fault::ALL.into_iter().find(|&fault| {
            fault.can_strike(&op, &state.tree) && (state.policy)(fault, op.describe().1)
        });
        let fault = state.overflows(&op).then_some(Fault::NoSpace).or(fault);
        let result = match &mut op {
            Op::Read { file, offset, buffer, filled } => {
                state.read(file, *offset + *filled as u64, &mut buffer[*filled..], fault)
            }
            op => state.perform(op, covers, fault),
        };
        state.record(&op, fault, &result);
        let step = Step::of(&op);
        let mut ring = ring.borrow_mut();
        ring.completed.push(Completion { ticket, op, result });
        ring.waker.take().into_iter().for_each(Waker::wake);
        step
    }

    /// What the next process would find if this one crashed now. This machine is not affected.
    pub fn after(&self, crash: Crash, seed: u64) -> Self {
        let state = self.0.borrow();
        let next = Self::boot(state.tree.clone(), Rng::with_seed(seed), state.trace.clone());
        let mut survivor = next.0.borrow_mut();
        survivor.capacity = state.capacity;
        survivor.time = Arc::new((*state.time.lock().unwrap()).into());
        survivor.boots = state.boots + u128::from(crash != Crash::Kill);
        let mut in_flight: Vec<_> = state.in_flight.iter().collect();
        survivor.random.shuffle(&mut in_flight);
        for Submitted { op, covers, .. } in in_flight {
            if !matches!(op, Op::Read { .. }) && !survivor.overflows(op) && survivor.random.bool() {
                let cut_short = Fault::Short.can_strike(op, &state.tree) && survivor.random.bool();
                let _ = survivor.perform(op, *covers, cut_short.then_some(Fault::Short));
            }
        }
        let State { tree, random, .. } = &mut *survivor;
        match crash {
            Crash::Kill => {}
            Crash::PowerLoss => tree.lose_power(|| Luck::draw(random)),
            Crash::Blackout => tree.lose_power(Luck::none),
        }
        tree.forget_unreachable();
        drop(survivor);
        next
    }

    /// A hash of every operation and result so far, on this machine and those that it came from.
    pub fn trace(&self) -> u64 {
        self.0.borrow().trace.finish()
    }

    /// How many syncs of files and directories this process has asked for.
    pub fn syncs(&self) -> u64 {
        self.0.borrow().syncs
    }

    pub fn open_files(&self) -> usize {
        Arc::strong_count(&self.0.borrow().descriptors) - 1
    }

    /// Makes a directory and its parents exist, durably.
    pub fn mount(&self, path: &Path) {
        self.0.borrow_mut().tree.mount(path);
    }

    /// Every file, with its length.
    pub fn files(&self) -> Vec<(PathBuf, u64)> {
        self.0.borrow().tree.files()
    }

    pub fn read_file(&self, path: &Path) -> Vec<u8> {
        self.0.borrow_mut().tree.file_at(path).to_vec()
    }

    /// Gives a file, which may be new, these contents behind the store's back.
    pub fn overwrite(&self, path: &Path, bytes: &[u8]) {
        let tree = &mut self.0.borrow_mut().tree;
        let inode = tree.open(path, true).expect("the file's directory exists");
        tree.file(inode).replace(bytes);
        tree.sync_parent(path);
    }

    pub fn delete(&self, path: &Path) {
        let tree = &mut self.0.borrow_mut().tree;
        tree.remove(path).expect("the file exists");
        tree.sync_parent(path);
    }

    /// Replaces the files under `dir` with those that `older` has there.
    pub fn put_back(&self, dir: &Path, older: &Self) {
        let under_dir =
            |it: &Self| it.files().into_iter().filter(|(path, _)| path.starts_with(dir));
        under_dir(self).for_each(|(path, _)| self.delete(&path));
        for (path, _) in under_dir(older) {
            self.mount(path.parent().unwrap_or(dir));
            self.overwrite(&path, &older.read_file(&path));
        }
    }

    pub fn flip(&self, path: &Path, offset: u64, bit: u8) {
        self.0.borrow_mut().tree.file_at(path).flip(offset, bit);
    }

    /// Makes every read that covers `offset` fail, until the next crash.
    pub fn spoil_sector(&self, path: &Path, offset: u64) {
        self.0.borrow_mut().bad_sectors.push((path.to_owned(), offset));
    }

    /// The offsets of a file's pages that have been written, and are durable.
    pub fn pages_at_rest(&self, path: &Path) -> Vec<u64> {
        self.0.borrow_mut().tree.file_at(path).pages_at_rest()
    }
}

impl Backend for Simulated {
    fn start(&mut self, ticket: usize, op: Op) {
        match &op {
            Op::Read { file, offset, buffer, filled } => {
                check_alignment(file, *offset + *filled as u64, &buffer[*filled..]);
            }
            Op::Write { file, offset, data } => check_alignment(file, *offset, data),
            _ => {}
        }
        let changes = !matches!(Step::of(&op), Step::Look | Step::Sync);
        let state = &mut *self.machine.0.borrow_mut();
        assert!(
            !(changes && state.is_read_only),
            "cannot {:?} on a read-only mount",
            op.describe()
        );
        state.syncs += u64::from(matches!(op, Op::Sync { .. } | Op::SyncDir { .. }));
        // Most operations are quick, and a few are overtaken by very many.
        let longest = 2 << state.random.u32(..7);
        let due = state.now + state.random.u64(..longest);
        let covers = state.tree.changes();
        state.in_flight.push(Submitted { op, ticket, ring: self.ring.clone(), due, covers });
    }

    fn poll(&mut self, cx: &mut Context<'_>, completed: &mut Vec<Completion>) -> io::Result<()> {
        let mut ring = self.ring.borrow_mut();
        completed.append(&mut ring.completed);
        ring.waker = Some(cx.waker().clone());
        Ok(())
    }
}

impl State {
    fn overflows(&self, op: &Op) -> bool {
        let needs_metadata = match op {
            Op::Open { .. } => Fault::NoSpace.can_strike(op, &self.tree),
            Op::Allocate { file, .. } => self.tree.len(inode(file)) == 0,
            _ => false,
        };
        let metadata = if self.charges_for_metadata && needs_metadata { PAGE as u64 } else { 0 };
        let growth = fault::growth(op, &self.tree) + metadata;
        growth > 0 && growth > self.free_bytes()
    }

    fn free_bytes(&self) -> u64 {
        self.capacity.saturating_sub(self.tree.used_bytes())
    }

    fn read(
        &mut self,
        file: &File,
        offset: u64,
        buffer: &mut [u8],
        fault: Option<Fault>,
    ) -> io::Result<Outcome> {
        let span = offset..offset + buffer.len() as u64;
        if self.bad_sectors.iter().any(|(path, at)| path == file.path() && span.contains(at)) {
            return Err(Fault::ReadError.error());
        }
        let len = match fault {
            Some(Fault::Short) => self.some_pages_of(buffer.len()),
            None | Some(Fault::BadRead) => buffer.len(),
            Some(fault) => return Err(fault.error()),
        };
        let count = self.tree.file(inode(file)).read(offset, &mut buffer[..len]);
        if fault == Some(Fault::BadRead) && count > 0 {
            // Headers and small bodies lie at the start of their pages.
            let page = self.random.usize(..count.div_ceil(PAGE)) * PAGE;
            buffer[page + self.random.usize(..(count - page).min(100))] ^= self.random.u8(1..);
        }
        Ok(Outcome::Count(count as u64))
    }

    /// Carries out anything but a read.
    fn perform(&mut self, op: &Op, covers: u64, fault: Option<Fault>) -> io::Result<Outcome> {
        if let Some(fault) = fault {
            return self.botch(op, covers, fault);
        }
        let tree = &mut self.tree;
        match op {
            Op::Read { .. } => unreachable!("a read needs its buffer"),
            Op::Open { path, mode, .. } => {
                return Ok(Outcome::Opened(Handle::Simulated {
                    inode: tree.open(path, mode.create)?,
                    direct: mode.direct,
                    _descriptor: self.descriptors.clone(),
                }));
            }
            Op::Write { file, offset, data } => {
                tree.write(inode(file), *offset, data);
                return Ok(Outcome::Count(data.len() as u64));
            }
            Op::Len { file } => return Ok(Outcome::Count(tree.len(inode(file)))),
            Op::List { path } => {
                let mut names = tree.list(path)?;
                self.random.shuffle(&mut names);
                return Ok(Outcome::Listed(names));
            }
            Op::Sync { file } => tree.file(inode(file)).sync(covers),
            Op::Allocate { file, len } => tree.grow(inode(file), *len),
            Op::SetLen { file, len } => tree.set_len(inode(file), *len),
            Op::Rename { from, to } => tree.rename(from, to)?,
            Op::Remove { path } => tree.remove(path)?,
            Op::CreateDir { path, .. } => tree.create_dir(path)?,
            Op::SyncDir { path } => tree.sync_dir(path, covers)?,
        }
        Ok(Outcome::Count(0))
    }

    /// Does what is left of an operation that `fault` strikes.
    fn botch(&mut self, op: &Op, covers: u64, fault: Fault) -> io::Result<Outcome> {
        match (op, fault) {
            (Op::Write { file, offset, data }, Fault::Short) => {
                let len = self.some_pages_of(data.len());
                self.tree.write(inode(file), *offset, &data[..len]);
                return Ok(Outcome::Count(len as u64));
            }
            (Op::Write { file, data, .. }, Fault::Misdirect) => {
                let target = self.tree.neighbour(file.path(), &mut self.random);
                let target = target.unwrap_or(inode(file));
                let len = (self.tree.len(target) as usize / PAGE * PAGE).min(data.len());
                let page = self.random.u64(..=(self.tree.len(target) - len as u64) / PAGE as u64);
                self.tree.write(target, page * PAGE as u64, &data[..len]);
                return Ok(Outcome::Count(data.len() as u64));
            }
            (Op::Write { file, offset, data }, Fault::WriteError) => {
                for (index, page) in data.chunks(PAGE).enumerate() {
                    if self.random.u8(..4) > 0 {
                        self.tree.write(inode(file), offset + (index * PAGE) as u64, page);
                    }
                }
            }
            (Op::Allocate { file, len }, Fault::NoSpace) => {
                let kept = self.random.u64(..len.div_ceil(PAGE as u64)) * PAGE as u64;
                let most = self.tree.len(inode(file)).saturating_add(self.free_bytes());
                self.tree.grow(inode(file), kept.min(most));
            }
            (Op::Sync { file }, Fault::SyncError) => {
                let luck = Luck::draw(&mut self.random);
                self.tree.file(inode(file)).fail_sync(covers, luck, !is_direct(file));
            }
            _ => {}
        }
        Err(fault.error())
    }

    /// At least one page of `len` bytes, and not all of them.
    fn some_pages_of(&mut self, len: usize) -> usize {
        self.random.usize(1..len.div_ceil(PAGE)) * PAGE
    }

    fn record(&mut self, op: &Op, fault: Option<Fault>, result: &io::Result<Outcome>) {
        let (offset, bytes) = match op {
            Op::Write { offset, data, .. } => (*offset, &data[..]),
            Op::Read { offset, .. } => (*offset, &[][..]),
            Op::Allocate { len, .. } | Op::SetLen { len, .. } => (*len, &[][..]),
            _ => (0, &[][..]),
        };
        let outcome = match result {
            Ok(Outcome::Count(count)) => Ok(*count),
            Ok(_) => Ok(0),
            Err(error) => Err(error.kind()),
        };
        let (action, path) = op.describe();
        self.now += 1;
        (action, path.as_os_str(), offset, crc_fast::crc32_iscsi(bytes), outcome)
            .hash(&mut self.trace);
        if self.narrates {
            let fault = fault.map(|fault| format!(" after {fault:?}")).unwrap_or_default();
            println!("    {action} {} at {offset}: {outcome:?}{fault}", path.display());
        }
    }
}

fn inode(file: &File) -> usize {
    match file.handle() {
        Handle::Simulated { inode, .. } => *inode,
        Handle::Os(_) => unreachable!("a simulated machine opens no real file"),
    }
}

fn is_direct(file: &File) -> bool {
    matches!(file.handle(), Handle::Simulated { direct: true, .. })
}

fn check_alignment(file: &File, offset: u64, bytes: &[u8]) {
    let parts = [offset as usize, bytes.len(), bytes.as_ptr().addr()];
    assert!(
        !is_direct(file) || parts.iter().all(|part| part % PAGE == 0),
        "direct I/O on {:?} is not aligned: offset, length and address are {parts:?}",
        file.path()
    );
}
