//! What one commit covers.

use std::fmt;
use std::marker::PhantomData;

use super::Batch;
use super::track::Entry;
use crate::wire::{Name, Op, Position};

/// Whatever was ready to commit, from any number of producers, each in its own order.
pub struct Group<'a, T = ()> {
    entries: &'a mut [Entry],
    advances: &'a [Advance],
    prepared: PhantomData<T>,
}

/// How far a group moves the position in one producer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Advance {
    pub(super) producer: Name,
    pub(super) from: Position,
    pub(super) to: Position,
}

impl<'a, T> Group<'a, T> {
    pub(super) fn new(entries: &'a mut [Entry], advances: &'a [Advance]) -> Self {
        Self { entries, advances, prepared: PhantomData }
    }

    /// Every op, in the order in which to apply them.
    #[inline]
    pub fn ops(&self) -> impl Iterator<Item = Op<'_>> {
        self.batches().flat_map(Batch::ops)
    }

    /// The batches that hold those ops, in the same order.
    #[inline]
    pub fn batches(&self) -> impl Iterator<Item = &Batch> {
        self.entries.iter().map(|entry| &entry.batch)
    }

    /// Each batch with the value that was prepared from it. A value is handed out once.
    pub fn prepared(&mut self) -> impl Iterator<Item = (&Batch, T)>
    where
        T: 'static,
    {
        self.entries.iter_mut().filter_map(|entry| {
            let value = entry.take_value()?.downcast().ok()?;
            Some((&entry.batch, *value))
        })
    }

    /// The positions to store with the effects, one for each producer in the group.
    pub fn advances(&self) -> &'a [Advance] {
        self.advances
    }
}

impl<T> fmt::Debug for Group<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group").field(&self.advances).finish()
    }
}

impl Advance {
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
