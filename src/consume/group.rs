//! What one commit covers.

use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;

use super::batch::Batch;
use super::queue::{QueuedBatch, TrackId};
use crate::wire::{Clock, Filter, Name, Op, Position};

/// Whatever was ready to commit, from any number of producers, in causal order.
pub struct Group<'a, T = ()> {
    batches: &'a mut [QueuedBatch],
    changes: &'a Changes,
    prepared: PhantomData<T>,
}

/// What a commit does to a checkpoint.
#[derive(Default)]
pub(super) struct Changes {
    pub advances: Vec<Advance>,
    /// What the group's ops depend on.
    pub inherited: Clock,
    pub retired: BTreeSet<Name>,
    /// The producers that are retired no longer.
    pub reinstated: BTreeSet<Name>,
    /// The producers of which nothing is kept any more. This applies before `retired` does.
    pub forgotten: BTreeSet<Name>,
    /// Whether those three sets have been filled, even if all are empty.
    pub has_retirements: bool,
    pub filter: Filter,
}

impl Changes {
    pub fn clear(&mut self) {
        self.advances.clear();
        self.inherited.clear();
        self.retired.clear();
        self.reinstated.clear();
        self.forgotten.clear();
        self.has_retirements = false;
    }
}

/// How far a group moves the position in one producer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advance {
    pub(super) producer: Name,
    pub(super) track: TrackId,
    pub(super) from: Position,
    pub(super) to: Position,
}

impl<'a, T> Group<'a, T> {
    pub(super) fn new(batches: &'a mut [QueuedBatch], changes: &'a Changes) -> Self {
        Self { batches, changes, prepared: PhantomData }
    }

    pub(super) fn changes(&self) -> &'a Changes {
        self.changes
    }

    /// Every op, in the order in which to apply them.
    #[inline]
    pub fn ops(&self) -> impl Iterator<Item = Op<'_>> {
        self.batches().flat_map(Batch::ops)
    }

    /// The batches that hold those ops, in the same order.
    #[inline]
    pub fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.batches.iter().map(|queued| &queued.batch)
    }

    /// Each batch with the value that was prepared from it. A value is handed out once.
    pub fn prepared(&mut self) -> impl Iterator<Item = (&Batch, T)>
    where
        T: 'static,
    {
        self.batches.iter_mut().filter_map(|queued| {
            let value = queued.take_value()?.downcast().ok()?;
            Some((&queued.batch, *value))
        })
    }

    /// What the ops depend on, for a sink that stores a [`Checkpoint`](super::Checkpoint) in parts.
    /// Such an entry only ever rises.
    #[doc(hidden)]
    pub fn inherited(&self) -> impl Iterator<Item = (&'a str, Position)> {
        self.changes.inherited.iter().map(|(producer, position)| (&**producer, position))
    }

    /// The producers that such a sink is to store as retired.
    #[doc(hidden)]
    pub fn retired(&self) -> impl Iterator<Item = &'a str> {
        self.changes.retired.iter().map(|producer| &**producer)
    }

    /// The producers that such a sink is to store as retired no longer.
    #[doc(hidden)]
    pub fn reinstated(&self) -> impl Iterator<Item = &'a str> {
        self.changes.reinstated.iter().map(|producer| &**producer)
    }

    /// The producers of which such a sink is to drop every part, before it stores any as retired.
    #[doc(hidden)]
    pub fn forgotten(&self) -> impl Iterator<Item = &'a str> {
        self.changes.forgotten.iter().map(|producer| &**producer)
    }

    /// The filter that such a sink is to store.
    #[doc(hidden)]
    pub fn filter(&self) -> &'a Filter {
        &self.changes.filter
    }

    /// The positions to store with the effects, one for each producer in the group.
    pub fn advances(&self) -> &'a [Advance] {
        &self.changes.advances
    }
}

/// Lends a group that has no ops, and one advance.
#[cfg(any(test, fuzzing))]
pub(crate) fn with_advance<R>(
    producer: &Name,
    from: Position,
    to: Position,
    use_it: impl FnOnce(Group<'_>) -> R,
) -> R {
    let advances = vec![Advance::new(TrackId::default(), producer, from, to)];
    use_it(Group::new(&mut [], &Changes { advances, ..Changes::default() }))
}

impl<T> fmt::Debug for Group<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group").field(&self.advances()).finish()
    }
}

impl Advance {
    pub(super) fn new(track: TrackId, producer: &Name, from: Position, to: Position) -> Self {
        Self { producer: producer.clone(), track, from, to }
    }

    /// The name of the producer.
    pub fn producer(&self) -> &str {
        &self.producer
    }

    /// The position that the sink is believed to hold. A shared store should fail if it differs.
    pub fn from(&self) -> Position {
        self.from
    }

    /// The position to store.
    pub fn to(&self) -> Position {
        self.to
    }
}
