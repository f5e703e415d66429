//! The callers: what they ask of the engine, and what they tell the model about it.
//!
//! To cover another operation, add an [`Action`] and its arm in [`Client::act`]. State with rules of
//! its own also needs a part in [`Model`], carried over in `successor` and judged in `recovered`.

use std::cell::RefCell;
use std::time::Duration;

use fastrand::Rng;
use futures_lite::future::{or, yield_now, zip};
use futures_util::{FutureExt, TryFutureExt, TryStreamExt};
use tokio::sync::oneshot;

use super::history::{Seen, State};
use super::model::{Model, Ticket};
use super::scenario::{Action, COMPRESSIONS, Layout, Scenario, pick};
use super::value::Value;
use crate::io::sim::Machine;
use crate::limits::{MAX_METADATA_BYTES, MAX_SHAPE_BYTES, MIN_MEMORY_BYTES};
use crate::{Block, BlockId, Engine, Error, ErrorKind, PutOptions, Result, Verification};

pub(super) struct Client<'a> {
    pub engine: &'a Engine,
    pub scenario: &'a Scenario,
    pub layout: &'a Layout,
    pub model: &'a RefCell<Model>,
    pub machine: &'a Machine,
    pub random: Rng,
    pub narrates: bool,
    /// The share of its futures that it drops early.
    pub impatience: f32,
}

impl Client<'_> {
    pub async fn run(mut self, actions: usize) {
        for _ in 0..actions {
            let action = pick(&mut self.random, &self.scenario.actions);
            let id = self.any_id();
            self.act(action, id).await;
            if self.scenario.rewinds_clock && self.random.u8(..16) == 0 {
                self.machine.set_clock_back(Duration::from_secs(3600));
            }
            if self.random.u8(..4) == 0 {
                self.pause().await;
            }
        }
    }

    pub async fn act(&mut self, action: Action, id: usize) {
        let (engine, name, began) = (self.engine, &self.scenario.ids[id], self.tick());
        if self.narrates {
            println!("  {began}: {action:?} of id {id}");
        }
        match action {
            Action::Put => {
                let value = self.new_value(id);
                let put = engine.put(name, value.bytes(), value.options());
                self.write(id, Some(value), Seen::Anything, put.map(|it| it.map(|()| true))).await;
            }
            Action::PutIfAbsent => {
                let value = self.new_value(id);
                let put = engine.put_if_absent(name, value.bytes(), value.options());
                self.write(id, Some(value), Seen::presence(false), put).await;
            }
            Action::Swap => self.swap(id).await,
            Action::TryPut => self.try_put(id).await,
            Action::PutMany => self.put_many().await,
            Action::Upload | Action::AbandonUpload => self.upload(id, action).await,
            Action::Remove => {
                let model = self.model;
                let remove =
                    engine.remove(name).inspect_err(|it| model.borrow().excuse_removal(it));
                self.write(id, None, Seen::Anything, remove).await;
            }
            Action::RemovePrefix => {
                let len = self.random.usize(1..=name.len().min(3));
                self.remove_prefix(&name[..len]).await;
            }
            Action::Load => self.load(id).await,
            Action::Get => drop(self.get(id).await),
            Action::Hold => self.hold(id).await,
            Action::GetRange => self.get_range(id).await,
            Action::Stream => self.stream(id).await,
            Action::Size => {
                let size = engine.size(name).await;
                self.read(id, began, size, |model, size| {
                    model.identify(id, |value| value.len as u64 == *size)
                });
            }
            Action::List => self.note_listing(began, "", engine.list("").await),
            Action::ListFrom => {
                let blocks = engine.list_from("", name).map_ok(|(id, _)| id).try_collect().await;
                self.note_listing(began, name, blocks);
            }
            Action::Flush => {
                if self.excused(engine.flush().await).is_some() {
                    self.model.borrow_mut().made_durable(began);
                }
            }
            Action::Compact => drop(self.excused(engine.compact().await)),
            Action::Verify => drop(self.damaged(engine.verify(|_| ()).await)),
            Action::Repair => self.repair().await,
            Action::Insert => {
                let value = self.new_value(id);
                let needs_admission = value.level.uses_disk() && !value.is_protected;
                let put = engine.put(
                    name,
                    value.bytes(),
                    PutOptions { needs_admission, ..value.options() },
                );
                self.write(id, Some(value), Seen::Anything, put.map(|it| it.map(|()| true))).await;
            }
            Action::Resize => self.resize().await,
        }
    }

    async fn resize(&mut self) {
        let memory = pick(&mut self.random, &[MIN_MEMORY_BYTES, 300 << 10, u64::MAX])
            .min(self.scenario.memory);
        let quota = pick(&mut self.random, &[1, 1, 2, 12]) * self.scenario.least_quota(self.layout);
        let resized = zip(self.engine.set_memory(memory), self.engine.set_quota(quota)).await;
        if self.excused(resized.0).and(self.excused(resized.1)).is_some()
            && self.scenario.clients == 1
            && let Some(stats) = self.excused(self.engine.stats().await)
        {
            assert_eq!((stats.memory_budget, stats.disk_quota), (memory, Some(quota)));
        }
    }

    fn note_listing(&self, began: u64, first: &str, listed: Result<Vec<BlockId>>) {
        let Some(listed) = self.excused(listed) else { return };
        let ids = self.scenario.ids.iter().enumerate().filter(|(_, name)| name.as_str() >= first);
        assert!(listed.is_sorted_by(|a, b| a < b));
        assert!(listed.iter().all(|it| ids.clone().any(|(_, name)| name == it.as_str())));
        for (id, name) in ids {
            let present = listed.iter().any(|it| it.as_str() == name);
            self.model.borrow_mut().saw(id, began, Seen::presence(present));
        }
    }

    /// If the change is made, the value that was read is the one that it met.
    async fn swap(&mut self, id: usize) {
        let (name, began) = (&self.scenario.ids[id], self.tick());
        let read = self.engine.get_with_version(name).await;
        let Some(((_, version), seen)) =
            self.read(id, began, read, |model, it| whole(model, id, &it.0))
        else {
            return;
        };
        self.pause().await;
        let state = self.random.bool().then(|| self.new_value(id));
        let ticket = self.model.borrow_mut().begin(id, seen, Some(state));
        let answer = match state {
            Some(value) => {
                self.engine.put_if_version(name, version, value.bytes(), value.options()).await
            }
            None => self.engine.remove_if_version(name, version).await,
        };
        let answer = self.excused(answer);
        let mut model = self.model.borrow_mut();
        let event = model.end(ticket);
        event.succeeded = answer == Some(true);
        event.wrote.take_if(|_| answer == Some(false));
    }

    /// It may remove the values whose puts began before it, and must remove those that had returned.
    async fn remove_prefix(&self, prefix: &str) -> Option<u64> {
        let (began, names) = (self.tick(), self.scenario.ids.iter().enumerate());
        let begin = |(id, _)| {
            let mut model = self.model.borrow_mut();
            let earlier = model.values().filter(|it| it.0 == id).map(|(_, value)| Some(value));
            let earlier = Seen::OneOf(earlier.collect());
            (id, model.begin(id, earlier, Some(None)))
        };
        let tickets = Vec::from_iter(names.filter(|(_, name)| name.starts_with(prefix)).map(begin));
        let removed = self.excused(self.engine.remove_prefix(prefix).await);
        for (id, ticket) in tickets {
            let mut model = self.model.borrow_mut();
            model.end(ticket);
            if removed.is_some() {
                let left = model.unsettled(id, began).chain([None]).collect();
                model.saw(id, began, Seen::OneOf(left));
            }
        }
        removed
    }

    /// A value that was loaded before a removal returned is never stored.
    async fn load(&mut self, id: usize) {
        let (name, value) = (&self.scenario.ids[id], self.new_value(id));
        let ((report_start, started), (finish, finished)) =
            (oneshot::channel(), oneshot::channel());
        let loader = move || async move {
            let _ = report_start.send(());
            finished.await.map(|()| value.bytes())
        };
        let may_remove = || self.model.borrow_mut().begin(id, Seen::Present, Some(None));
        let removal = self.may_meet_damage().then(may_remove);
        let load = self.engine.get_or_compute(name, value.options(), loader);
        let interference = self.random.u8(..4);
        let meanwhile = async {
            started.await.ok()?;
            let is_void = match interference {
                0 => self.remove_prefix(name).await.is_some(),
                1 => {
                    let ticket = self.model.borrow_mut().begin(id, Seen::Anything, Some(None));
                    let removed = self.engine.remove(name).await;
                    self.conclude(ticket, removed.clone());
                    removed.is_ok()
                }
                _ => false,
            };
            finish.send(()).unwrap();
            let may_store =
                || self.model.borrow_mut().begin(id, Seen::presence(false), Some(Some(value)));
            (!is_void).then(may_store)
        };
        let (block, ticket) = zip(load, meanwhile).await;
        let mut model = self.model.borrow_mut();
        ticket.into_iter().chain(removal).for_each(|ticket| _ = model.end(ticket));
        // A loader's value is returned even if it has expired at once.
        let block = block.expect("no failure of the store fails a load");
        assert!(model.values().any(|(of, it)| of == id && block == it.bytes()[..]));
    }

    fn may_meet_damage(&self) -> bool {
        self.scenario.flips > 0 || !self.scenario.faults.is_empty()
    }

    /// A repair may remove the blocks that it finds corrupt, and no others.
    async fn repair(&self) {
        let ids = 0..self.scenario.ids.len();
        let begin = |id| (id, self.model.borrow_mut().begin(id, Seen::Present, Some(None)));
        let tickets: Vec<_> = ids.filter(|_| self.may_meet_damage()).map(begin).collect();
        let damaged = match self.engine.repair(|_| ()).await {
            // A misdirected write can leave a segment that cannot be moved.
            Err(error)
                if error.kind() == ErrorKind::Corrupt && self.model.borrow().damage.misdirected =>
            {
                None
            }
            report => self.damaged(report),
        };
        for (id, ticket) in tickets {
            let mut model = self.model.borrow_mut();
            let event = model.end(ticket);
            if damaged.as_ref().is_some_and(|damaged| !damaged.contains(&id)) {
                event.wrote = None;
            }
        }
    }

    /// The ids that a check found corrupt, if it got to its end.
    fn damaged(&self, report: Result<Verification>) -> Option<Vec<usize>> {
        let id_of = |error: &Error| {
            let name = error.block().expect("damage names its block").as_str();
            let id = self.scenario.ids.iter().position(|it| it == name).unwrap();
            self.model.borrow_mut().excuse_read(id, error);
            (error.kind() == ErrorKind::Corrupt).then_some(id)
        };
        Some(self.excused(report)?.damaged.iter().filter_map(id_of).collect())
    }

    /// What `id` holds, even if its bytes are damaged. No fault may strike meanwhile.
    pub async fn inspect(&self, id: usize) -> Seen {
        let name = &self.scenario.ids[id];
        match self.engine.get(name).await {
            Ok(Some(block)) => whole(&self.model.borrow(), id, &block),
            Ok(None) => Seen::presence(false),
            Err(error) => {
                self.model.borrow_mut().excuse_read(id, &error);
                match self.engine.size(name).await.unwrap() {
                    Some(size) => self.model.borrow().identify(id, |it| it.len as u64 == size),
                    None => Seen::presence(false),
                }
            }
        }
    }

    /// Runs a put that answers whether it stored, or a remove that answers whether it found.
    async fn write(
        &mut self,
        id: usize,
        state: State,
        condition: Seen,
        write: impl Future<Output = Result<bool>>,
    ) {
        let ticket = self.model.borrow_mut().begin(id, condition, Some(state));
        match self.impatiently(write).await {
            Some(answer) => self.conclude(ticket, answer),
            None => self.wait_out(id, ticket).await,
        }
    }

    fn conclude(&self, ticket: Ticket, answer: Result<bool>) {
        let was_refused = answer.as_ref().is_err_and(|it| it.kind() == ErrorKind::OutOfMemory);
        let answer = self.excused(answer);
        let mut model = self.model.borrow_mut();
        let event = model.end(ticket);
        event.succeeded = answer.is_some();
        match (answer, event.wrote) {
            (Some(existed), Some(None)) => event.saw = Seen::presence(existed),
            (Some(false), _) => (event.saw, event.wrote) = (Seen::Present, None),
            (None, Some(Some(value))) if was_refused => {
                assert!(!value.level.uses_disk(), "a put that may use the disk needs no memory");
                event.wrote = None;
            }
            _ => {}
        }
    }

    /// Ends a write whose answer was dropped. This read always goes to the shard, and queues behind it.
    async fn wait_out(&self, id: usize, ticket: Ticket) {
        match self.engine.disk_store().get_bytes(&self.scenario.ids[id]).await {
            Ok(_) => _ = self.model.borrow_mut().end(ticket),
            Err(error) => self.model.borrow_mut().excuse_read(id, &error),
        }
    }

    async fn try_put(&mut self, id: usize) {
        let (name, value) = (&self.scenario.ids[id], self.new_value(id));
        let ticket = self.model.borrow_mut().begin(id, Seen::Anything, Some(Some(value)));
        let pending = match self.engine.try_put(name, value.bytes(), value.options()) {
            Err(error) if error.kind() == ErrorKind::Busy => {
                return self.model.borrow_mut().end(ticket).wrote = None;
            }
            Err(error) => return self.conclude(ticket, Err(error)),
            Ok(pending) => pending,
        };
        let read = self.get(id).await;
        let stored = pending.await.map(|()| true);
        if let (Some((_, seen)), Ok(_), 1) = (read, &stored, self.scenario.clients) {
            let has_gone = value.is_mortal && seen.fits(None);
            assert!(
                seen.fits(Some(value)) || has_gone,
                "a get of id {id} overtook a put that was accepted"
            );
        }
        self.conclude(ticket, stored);
    }

    async fn put_many(&mut self) {
        let level = pick(&mut self.random, &self.scenario.levels);
        let (mut blocks, mut tickets) = (Vec::new(), Vec::new());
        let first = self.any_id();
        let count = self.random.usize(1..=self.scenario.ids.len());
        for id in (first..first + count).map(|id| id % self.scenario.ids.len()) {
            let (len, mut model) = (self.any_size(), self.model.borrow_mut());
            let value = model.new_value(id, Value { len, level, ..Value::default() });
            tickets.push(model.begin(id, Seen::Anything, Some(Some(value))));
            blocks.push((&self.scenario.ids[id], value.bytes()));
        }
        for (ticket, stored) in tickets.into_iter().zip(self.engine.put_many(blocks, level).await) {
            self.conclude(ticket, stored.map(|()| true));
        }
    }

    async fn upload(&mut self, id: usize, action: Action) {
        let value = self.new_value(id);
        let mut writer = self.engine.writer(&self.scenario.ids[id], value.options()).unwrap();
        for chunk in value.bytes().chunks(self.random.usize(1..=value.len.max(1)).max(1000)) {
            if self.excused(writer.write_all(chunk).await).is_none() {
                return;
            }
        }
        self.pause().await;
        if action == Action::Upload {
            let commit = writer.commit().map(|it| it.map(|()| true));
            self.write(id, Some(value), Seen::Anything, commit).await;
        }
    }

    async fn get(&mut self, id: usize) -> Option<(Block, Seen)> {
        let (began, get) = (self.tick(), self.engine.get(&self.scenario.ids[id]));
        let block = self.impatiently(get).await?;
        self.read(id, began, block, |model, block| whole(model, id, block))
    }

    async fn hold(&mut self, id: usize) {
        let Some((block, seen)) = self.get(id).await else { return };
        let copy = block.to_vec();
        for _ in 0..self.random.usize(..4) {
            let other = self.any_id();
            Box::pin(self.act(Action::Put, other)).await;
        }
        self.get(id).await;
        assert!(block == copy[..], "the bytes of id {id} changed in a reader's hands");
        self.model.borrow_mut().unpin(id, &seen);
    }

    async fn get_range(&mut self, id: usize) {
        let (end, began) = (self.any_size(), self.tick());
        let start = self.random.usize(..=end);
        match self.engine.get_range(&self.scenario.ids[id], start as u64..end as u64).await {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                self.read(id, began, Ok(Some(())), |model, ()| {
                    model.identify(id, |it| it.len < end)
                });
            }
            block => drop(self.read(id, began, block, |model, block| {
                assert_eq!(block.len(), end - start);
                model.identify_bytes(id, end..usize::MAX, start, &block.to_vec(), block.metadata())
            })),
        }
    }

    /// A reader stays on the version that it opened, whatever happens next.
    async fn stream(&mut self, id: usize) {
        let began = self.tick();
        let opened = self.engine.reader(&self.scenario.ids[id]).await;
        let Some((mut reader, seen)) = self.read(id, began, opened, |model, reader| {
            let size = reader.size() as usize;
            model.identify_bytes(id, size..size + 1, 0, &[], reader.metadata())
        }) else {
            return;
        };
        let action = pick(&mut self.random, &[Action::Put, Action::Remove, Action::Compact]);
        Box::pin(self.act(action, id)).await;
        let (start, mut bytes) = (self.random.u64(..=reader.size()), Vec::new());
        reader.set_position(start);
        loop {
            match reader.next_chunk().await {
                Ok(Some(chunk)) => bytes.extend_from_slice(&chunk),
                Ok(None) => break,
                Err(error) => return self.model.borrow_mut().excuse_read(id, &error),
            }
        }
        let is_it =
            |value: Value| seen.fits(Some(value)) && value.bytes()[start as usize..] == bytes;
        self.model.borrow().identify(id, is_it);
    }

    /// Tells the model of a read's answer, and gives back what was found.
    fn read<T>(
        &self,
        id: usize,
        began: u64,
        answer: Result<Option<T>>,
        identify: impl FnOnce(&Model, &T) -> Seen,
    ) -> Option<(T, Seen)> {
        let mut model = self.model.borrow_mut();
        let found = answer.inspect_err(|error| model.excuse_read(id, error)).ok()?;
        let seen = found.as_ref().map_or(Seen::presence(false), |found| identify(&model, found));
        model.saw(id, began, seen.clone());
        Some((found?, seen))
    }

    fn excused<T>(&self, answer: Result<T>) -> Option<T> {
        answer.inspect_err(|error| self.model.borrow().excuse(error)).ok()
    }

    /// `None` if the future was dropped unfinished.
    async fn impatiently<T>(&mut self, future: impl Future<Output = T>) -> Option<T> {
        if self.random.f32() >= self.impatience {
            return Some(future.await);
        }
        or(future.map(Some), self.pause().map(|()| None)).await
    }

    async fn pause(&mut self) {
        let longest = 1 << self.random.u32(..6);
        for _ in 0..self.random.u32(..longest) {
            yield_now().await;
        }
    }

    fn new_value(&mut self, id: usize) -> Value {
        let metadata_len = pick(&mut self.random, &[0, 0, 8, MAX_METADATA_BYTES]);
        let (len, level) = (self.any_size(), pick(&mut self.random, &self.scenario.levels));
        let ttl = pick(&mut self.random, &self.scenario.ttls);
        let mut is_extended = || self.random.f32() < self.scenario.extensions;
        let is_protected = is_extended() && (id == 0 || !self.scenario.is_cache);
        let shape_len =
            if is_extended() { pick(&mut self.random, &[1, 30, MAX_SHAPE_BYTES]) } else { 0 };
        let mut draft =
            Value { len, metadata_len, level, ttl, is_protected, shape_len, ..Value::default() };
        if self.scenario.compression.is_some() {
            draft.is_text = self.random.u8(..4) > 0;
            draft.compression = self.random.bool().then(|| pick(&mut self.random, &COMPRESSIONS));
        }
        self.model.borrow_mut().new_value(id, draft)
    }

    fn any_id(&mut self) -> usize {
        self.random.usize(..self.scenario.ids.len())
    }

    fn any_size(&mut self) -> usize {
        let sizes = pick(&mut self.random, &self.scenario.sizes);
        self.random.usize(sizes)
    }

    fn tick(&self) -> u64 {
        self.model.borrow_mut().tick()
    }
}

fn whole(model: &Model, id: usize, block: &Block) -> Seen {
    let bytes = block.clone().into_bytes();
    let seen = model.identify_bytes(id, bytes.len()..bytes.len() + 1, 0, &bytes, block.metadata());
    model.identify(id, |value| seen.fits(Some(value)) && value.shape() == block.shape())
}
