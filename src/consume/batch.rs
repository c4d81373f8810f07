//! Consecutive records of one producer, as they arrived.

use std::fmt;

use crate::protocol::Chunk;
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

    /// Its ops, in order. There are none if it only enters a new epoch.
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
    fn records(&self) -> Records<'_> {
        Records::new(&self.records, self.from)
    }

    /// Not `Clone`, because a copy that a handler kept would be memory beyond the credit.
    pub(super) fn share(&self) -> Self {
        Self::new(self.producer.clone(), self.records.clone(), self.from, self.to)
    }

    /// Takes off the first half of the records, unless there is only one.
    pub(super) fn split_front(&mut self) -> Option<Self> {
        let mut records = self.records();
        records.nth((self.records().count() / 2).checked_sub(1)?);
        let (middle, whole) = (records.position, self.records.len());
        let len = whole - records.rest.len();
        let front = Self::new(
            self.producer.clone(),
            self.records.clone().narrow(0..len),
            self.from,
            middle,
        );
        (self.records, self.from) = (self.records.clone().narrow(len..whole), middle);
        Some(front)
    }
}

impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { producer, from, to, .. } = self;
        write!(f, "Batch({producer:?}, after {from}, up to {to})")
    }
}
