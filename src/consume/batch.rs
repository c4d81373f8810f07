//! Consecutive records of one producer, as they arrived.

use std::fmt;

use crate::base::buffer::Chunk;
use crate::wire::record::Records;
use crate::wire::{Name, Ops, Position};

/// Consecutive ops of one producer, in the buffer in which they arrived.
///
/// Where batches begin and end depends on timing, except that an atomic group is never split.
pub struct Batch {
    producer: Name,
    records: Chunk,
    from: Position,
    to: Position,
}

impl Batch {
    /// The records must have been checked.
    pub(super) fn new(producer: Name, records: Chunk, from: Position, to: Position) -> Self {
        Self { producer, records, from, to }
    }

    /// The name of the producer.
    #[inline]
    pub fn producer(&self) -> &str {
        &self.producer
    }

    /// Its ops, in order. There are none if it only enters a new epoch, or passes what was left out.
    #[inline]
    pub fn ops(&self) -> Ops<'_> {
        Ops::new(&self.producer, self.records())
    }

    /// The position before its first op.
    pub fn from(&self) -> Position {
        self.from
    }

    /// The position of its last op.
    pub fn to(&self) -> Position {
        self.to
    }

    #[inline]
    pub(crate) fn records(&self) -> Records<'_> {
        Records::new(&self.records, self.from)
    }

    pub(crate) fn name(&self) -> &Name {
        &self.producer
    }

    /// Not `Clone`, because a copy that a handler kept would be memory beyond the credit.
    pub(super) fn share(&self) -> Self {
        Self::new(self.producer.clone(), self.records.clone(), self.from, self.to)
    }

    /// Takes off the first half of the records, unless there is only one.
    pub(super) fn split_front(&mut self) -> Option<Self> {
        let mut records = self.records();
        records.nth((self.records().count() / 2).checked_sub(1)?);
        let (len, middle) = (self.records.len() - records.rest.len(), records.position);
        (self.from < middle && middle < self.to).then(|| self.split_at(len, middle))
    }

    /// Drops the records that end at or before `position`.
    pub(super) fn drop_through(&mut self, position: Position) {
        let passed = self.records().take_while(|record| record.after <= position);
        let (len, middle) =
            passed.fold((0, self.from), |(len, _), record| (len + record.len(), record.after));
        self.split_at(len, middle);
    }

    /// Takes off the first `len` bytes, which must be whole records that end at `middle`.
    pub(super) fn split_at(&mut self, len: usize, middle: Position) -> Self {
        let front = Self::new(
            self.producer.clone(),
            self.records.clone().narrow(0..len),
            self.from,
            middle,
        );
        (self.records, self.from) = (self.records.clone().narrow(len..self.records.len()), middle);
        front
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { producer, from, to, .. } = self;
        write!(f, "Batch({producer:?}, after {from}, up to {to})")
    }
}
