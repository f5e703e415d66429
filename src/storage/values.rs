//! Unrolling an iterator into a block of typed values.

use std::any::{Any, type_name};
use std::ops::Deref;
use std::sync::Arc;
use std::{fmt, vec};

use super::serializer::encode;
use super::shape::Recorder;
use super::unroll::Unroll;
use super::{HeapSize, PutOutcome, Serializer};
use crate::memory::{Encoder, Entry, Payload, Rest, ValueList, Values};
use crate::{Error, ErrorKind, Result};

pub(super) struct TypedList<T> {
    pub values: Vec<T>,
    /// `None` for a block that is never read or spilled as bytes.
    pub serializer: Option<Arc<dyn Serializer<T>>>,
}

impl<T: Send + Sync + 'static> ValueList for TypedList<T> {
    fn type_name(&self) -> &'static str {
        type_name::<T>()
    }

    fn encoder(self: Arc<Self>) -> Box<dyn Encoder> {
        Box::new(ListEncoder { list: self, next: 0, recorder: Recorder::default() })
    }
}

struct ListEncoder<T> {
    list: Arc<TypedList<T>>,
    next: usize,
    recorder: Recorder,
}

impl<T: Send + Sync + 'static> Encoder for ListEncoder<T> {
    fn encode(mut self: Box<Self>, enough: usize) -> Result<(Vec<u8>, Rest)> {
        let list = &*self.list;
        let serializer =
            list.serializer.as_deref().ok_or_else(|| wrong_type(Some(list), "bytes"))?;
        let (mut rest, mut bytes) = (list.values[self.next..].iter(), Vec::new());
        encode::<T>(serializer, &mut rest, &mut bytes, &mut self.recorder, enough)?;
        self.next = list.values.len() - rest.len();
        let rest =
            if rest.len() > 0 { Rest::More(self) } else { Rest::Done(self.recorder.finish()?) };
        Ok((bytes, rest))
    }
}

pub(super) fn wrong_type(held: Option<&dyn ValueList>, wanted: &str) -> Error {
    let held =
        held.map_or("bytes".to_owned(), |list| format!("values of type {}", list.type_name()));
    Error::new(ErrorKind::WrongType, format!("it holds {held}, not {wanted}"))
}

/// A block's values, shared without a copy. Holding them pins the block in memory.
pub struct SharedValues<T> {
    list: Arc<TypedList<T>>,
    _pin: Option<Entry>,
}

impl<T: Send + Sync + 'static> SharedValues<T> {
    pub(super) fn of(entry: Entry) -> Result<Self> {
        let list = entry.values().map(Values::list);
        let typed =
            list.clone().and_then(|list| (list as Arc<dyn Any + Send + Sync>).downcast().ok());
        match typed {
            Some(list) => Ok(Self { list, _pin: Some(entry) }),
            None => {
                let wanted = format!("values of type {}", type_name::<T>());
                Err(wrong_type(list.as_deref(), &wanted).during("get", entry.id()))
            }
        }
    }

    /// Values that are in no block.
    pub(super) fn loose(list: Arc<TypedList<T>>) -> Self {
        Self { list, _pin: None }
    }
}

impl<T> Clone for SharedValues<T> {
    fn clone(&self) -> Self {
        Self { list: self.list.clone(), _pin: self._pin.clone() }
    }
}

impl<T> Deref for SharedValues<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.list.values
    }
}

impl<T> fmt::Debug for SharedValues<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SharedValues").field("len", &self.len()).finish_non_exhaustive()
    }
}

/// Every value of an iterator that did not fit in memory, once and in order. It holds its unroll
/// memory until the values that were unrolled have been taken, or it is dropped.
pub struct PartiallyUnrolled<'t, I: Iterator> {
    /// The values are dropped before the reservation that pays for them.
    unrolled: Option<(vec::IntoIter<I::Item>, Unroll<'t>)>,
    /// The value that found no room.
    refused: Option<I::Item>,
    rest: Option<I>,
}

impl<I: Iterator> Iterator for PartiallyUnrolled<'_, I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        let unrolled = self.unrolled.as_mut().and_then(|(values, _)| values.next());
        self.unrolled.take_if(|(values, _)| values.len() == 0);
        unrolled.or_else(|| self.refused.take()).or_else(|| self.rest.as_mut()?.next())
    }
}

impl<I: Iterator> fmt::Debug for PartiallyUnrolled<'_, I> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let unrolled = self.unrolled.as_ref().map_or(0, |(values, _)| values.len());
        f.debug_struct("PartiallyUnrolled").field("unrolled", &unrolled).finish_non_exhaustive()
    }
}

/// Every value is measured, and paid for before it is kept.
pub(super) async fn unroll_values<'t, T, I>(
    mut unroll: Unroll<'t>,
    mut rest: I,
    serializer: Option<Arc<dyn Serializer<T>>>,
) -> Result<PutOutcome<PartiallyUnrolled<'t, I>>>
where
    T: HeapSize + Send + Sync + 'static,
    I: Iterator<Item = T>,
{
    // A value of no size still costs a byte, so that an endless run of them ends too.
    let slot_bytes = size_of::<T>().max(1);
    let (mut values, mut slots, mut owned_bytes) = (Vec::new(), 0, 0usize);
    let partial = |values: Vec<T>, unroll, refused, rest| {
        let unrolled = Some((values.into_iter(), unroll));
        PutOutcome::NoRoom(PartiallyUnrolled { unrolled, refused, rest })
    };
    while let Some(value) = rest.next() {
        owned_bytes = owned_bytes.saturating_add(value.heap_size());
        if values.len() == slots {
            let step = (slots / 4).min(unroll.budget() / 32 / slot_bytes);
            slots += step.max(1);
        }
        let total = owned_bytes.saturating_add(slots * slot_bytes);
        if total > unroll.granted && !unroll.reserve_ahead(total).await? {
            return Ok(partial(values, unroll, Some(value), Some(rest)));
        }
        values.reserve_exact(slots - values.len());
        values.push(value);
    }
    values.shrink_to_fit();
    let size = owned_bytes + values.len() * slot_bytes;
    if !unroll.reserve_exactly(size).await? {
        return Ok(partial(values, unroll, None, None));
    }
    let values = Values::new(Arc::new(TypedList { values, serializer }), size);
    unroll.commit(Payload::Values(values)).await.map(PutOutcome::of_commit)
}
