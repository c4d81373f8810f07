//! The batches that a consumer holds on to because their producer has not synced them yet.

use std::collections::VecDeque;

use crate::proto::batch::CheckedBatch;
use crate::wire::Position;

#[derive(Default)]
pub(super) struct UnsyncedBatches {
    /// Each ends beyond the one before, and begins no later than that ends.
    batches: VecDeque<CheckedBatch>,
    charge: usize,
}

impl UnsyncedBatches {
    /// The credit that they keep from returning.
    pub fn charge(&self) -> usize {
        self.charge
    }

    /// A batch that comes again, after a sink has gone back, is not held twice.
    pub fn hold(&mut self, batch: &CheckedBatch) {
        if batch.to > self.batches.back().map_or(batch.from, |last| last.to.max(batch.from)) {
            self.charge += batch.charge;
            self.batches.push_back(batch.clone());
        }
    }

    /// Lets go of what lies at or below `mark`.
    pub fn release(&mut self, mark: Position) {
        while let Some(batch) = self.batches.pop_front_if(|batch| batch.to <= mark) {
            self.charge -= batch.charge;
        }
    }

    pub fn after(&self, position: Position) -> impl Iterator<Item = &CheckedBatch> {
        self.batches.iter().filter(move |batch| batch.to > position)
    }
}
