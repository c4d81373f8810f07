//! The batches of one producer that have arrived and are not committed yet.

use std::any::Any;
use std::collections::VecDeque;
use std::mem;

use smallvec::SmallVec;

use super::batch::Batch;
use crate::base::fault::Failure;
use crate::wire::{Clock, Position};

slotmap::new_key_type! {
    pub(super) struct TrackId;
}

pub(super) struct QueuedBatch {
    pub batch: Batch,
    pub track: TrackId,
    /// The credit that returns when this batch is gone.
    pub charge: usize,
    pub stage: Stage,
    pub needs: Needs,
}

/// What the ops of a batch depend on.
#[derive(Clone, Default)]
pub(super) struct Needs {
    /// The tracks, and the positions in them, that must be committed first.
    pub awaited: SmallVec<[(TrackId, Position); 1]>,
    /// Every dependency, whether or not the consumer follows that producer.
    pub clock: Clock,
}

pub(super) enum Stage {
    Unprepared,
    Preparing,
    Ready(Box<dyn Any + Send>),
    /// It failed on its own, in `prepare` or in a commit.
    Failed(Failure),
    /// It has failed so often that it is to be parked.
    ToPark(Failure),
    /// A piece of a snapshot, which moves the position only if it is the last.
    Piece,
    /// A relay's copy had no room for it.
    Deferred,
}

impl QueuedBatch {
    /// The value that `prepare` made of it, unless that has been taken.
    pub fn take_value(&mut self) -> Option<Box<dyn Any + Send>> {
        match mem::replace(&mut self.stage, Stage::Unprepared) {
            Stage::Ready(value) => Some(value),
            _ => None,
        }
    }
}

/// A batch leaves the queue for a commit, and is put back if that fails.
pub(super) struct BatchQueue {
    batches: VecDeque<QueuedBatch>,
    /// The position after the batches that are committed or in a commit.
    taken: Position,
    /// The charge of the batches that exist, whether queued or in a commit.
    held: usize,
    /// The credit that has come free since the protocol last looked.
    freed: usize,
    /// The charge of the batches in the latest group.
    charge_in_group: usize,
}

impl BatchQueue {
    pub fn new(position: Position) -> Self {
        Self { batches: VecDeque::new(), taken: position, held: 0, freed: 0, charge_in_group: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    pub fn taken(&self) -> Position {
        self.taken
    }

    pub fn held(&self) -> usize {
        self.held
    }

    pub fn freed(&self) -> usize {
        self.freed
    }

    pub fn clear_freed(&mut self) {
        self.freed = 0;
    }

    pub fn iter(&self) -> impl Iterator<Item = &QueuedBatch> {
        self.batches.iter()
    }

    pub fn front(&self) -> Option<&QueuedBatch> {
        self.batches.front()
    }

    pub fn front_mut(&mut self) -> Option<&mut QueuedBatch> {
        self.batches.front_mut()
    }

    /// The batch that begins at `from`.
    pub fn find_mut(&mut self, from: Position) -> Option<&mut QueuedBatch> {
        let index = self.batches.partition_point(|queued| queued.batch.to() <= from);
        self.batches.get_mut(index).filter(|queued| queued.batch.from() == from)
    }

    pub fn push(&mut self, queued: QueuedBatch) {
        self.held += queued.charge;
        self.batches.push_back(queued);
    }

    /// Takes the first batch for a commit. Its charge stays held until it is [released](Self::release).
    pub fn take(&mut self) -> Option<QueuedBatch> {
        let queued = self.batches.pop_front()?;
        self.taken = queued.batch.to();
        self.charge_in_group += queued.charge;
        Some(queued)
    }

    pub fn begin_group(&mut self) {
        self.charge_in_group = 0;
    }

    pub fn charge_in_group(&self) -> usize {
        self.charge_in_group
    }

    pub fn put_back(&mut self, queued: QueuedBatch) {
        self.taken = queued.batch.from();
        self.batches.push_front(queued);
    }

    pub fn release(&mut self, charge: usize) {
        self.held -= charge;
        self.freed += charge;
    }

    /// Drops the batches that are not in a commit.
    pub fn clear(&mut self) {
        let charge = self.batches.drain(..).map(|queued| queued.charge).sum();
        self.release(charge);
    }

    /// Drops everything, and stands at `position`. No batch may be in a commit.
    pub fn reset(&mut self, position: Position) {
        self.batches.clear();
        self.release(self.held);
        self.taken = position;
    }
}
