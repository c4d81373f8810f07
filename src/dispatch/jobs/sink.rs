//! The sink of a queue's consumer. It stores ops as jobs in the same transaction as the consumer's
//! checkpoint, so each op is enqueued exactly once.

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use redb::Durability;

use super::entry::{ChunkHeader, Entry};
use super::new_job::Schedule;
use super::queue_shared::QueueShared;
use super::store::Store;
use super::transaction::Transaction;
use crate::base::time::Now;
use crate::dispatch::codec::priority_to_rank;
use crate::wire::Name;
use crate::{Batch, Checkpoint, Fault, Group, Sink};

pub(super) struct QueueSink {
    shared: Arc<QueueShared>,
    checkpoint: Checkpoint,
    /// The store's [generation](Store::generation) when `checkpoint` was loaded.
    generation: u64,
}

impl QueueSink {
    pub fn new(shared: Arc<QueueShared>) -> Self {
        Self { shared, checkpoint: Checkpoint::default(), generation: 0 }
    }

    /// Fails if the store has been reopened, because it may have lost commits that were not synced.
    /// The error makes the consumer load its checkpoint again, and resume from there.
    fn check_generation(&self, store: &mut Store) -> Result<(), Fault> {
        store.ensure_open()?;
        if store.generation() == self.generation {
            Ok(())
        } else {
            Err("the queue's store has been opened again".into())
        }
    }
}

impl Sink for QueueSink {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        let mut store = self.shared.store.lock();
        self.checkpoint = store.checkpoint()?;
        self.generation = store.generation();
        Ok(self.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        let mut store = self.shared.store.lock();
        self.check_generation(&mut store)?;
        self.checkpoint.apply(&group);
        store.write(Durability::None, |tx| {
            for batch in group.batches() {
                enqueue_batch(batch, tx)?;
            }
            tx.set_checkpoint(&self.checkpoint)
        })?;
        self.shared.after_commit(store);
        Ok(())
    }

    fn sync(&mut self) -> Result<(), Fault> {
        let mut store = self.shared.store.lock();
        self.check_generation(&mut store)?;
        Ok(store.sync()?)
    }
}

/// The sink is dropped when the consumer stops, and that ends the whole queue.
impl Drop for QueueSink {
    fn drop(&mut self) {
        self.shared.close_store();
    }
}

/// Enqueues each op as a job, or stores it as a dead letter if it is not a valid job.
fn enqueue_batch(batch: &Batch, tx: &mut Transaction<'_>) -> Result<(), Fault> {
    let now = UNIX_EPOCH + Duration::from_micros(Now::read().wall_us);
    let producer = Name::new(batch.producer())?;
    // Both are reused for every op.
    let mut header = ChunkHeader { producer, rank: 0, due_us: 0, epoch: batch.from().epoch };
    let mut buffer = Vec::new();
    for op in batch.ops() {
        let parsed = Schedule::of(&op, now);
        let schedule = parsed.as_ref().copied().unwrap_or_default();
        header.rank = priority_to_rank(schedule.priority);
        header.due_us = tx.due_after(schedule.remaining_delay);
        header.epoch = op.position().epoch;
        let entry = Entry::from_op(&op, &mut buffer);
        match parsed {
            Ok(_) => tx.enqueue(&header, entry)?,
            Err(reason) => tx.add_dead_letter(&header, entry, &reason)?,
        }
    }
    Ok(())
}
