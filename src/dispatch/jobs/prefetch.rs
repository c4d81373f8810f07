//! The jobs that a worker has received but has not yet handed to the application.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use bytes::Bytes;

use super::entry::{ChunkHeader, split_entries};
use crate::base::time::earlier;

/// What all jobs that arrived in one message have in common.
pub(super) struct BatchInfo {
    /// The store of the queue that sent the jobs, and to which their outcomes must go.
    pub store_id: u64,
    pub chunk: u64,
    pub header: ChunkHeader,
    /// When the jobs' leases expire. `None` in receive-and-delete mode, which has no leases.
    pub expires_at: Option<Instant>,
}

/// The jobs of one message that have not been started.
pub(super) struct JobBatch {
    pub info: Arc<BatchInfo>,
    /// The jobs' indexes in their chunk.
    pub indexes: Range<u32>,
    pub entries: Bytes,
    /// When half of the lease has passed. Jobs that have not started by then are released, so that
    /// another worker can run them with a full lease. `None` if they have no lease.
    pub stale_at: Option<Instant>,
}

/// One job, taken out of its batch.
pub(super) struct ReceivedJob {
    pub batch: Arc<BatchInfo>,
    pub index: u32,
    pub entry: Bytes,
}

#[derive(Default)]
pub(super) struct PrefetchBuffer {
    /// Ordered by rank, and then by arrival.
    batches: BTreeMap<(u8, u64), JobBatch>,
    arrivals: u64,
    earliest_stale_at: Option<Instant>,
}

impl PrefetchBuffer {
    pub fn is_empty(&self) -> bool {
        self.batches.is_empty()
    }

    /// A lower bound: no batch goes stale before this.
    pub fn earliest_stale_at(&self) -> Option<Instant> {
        self.earliest_stale_at
    }

    pub fn push(&mut self, batch: JobBatch) {
        self.earliest_stale_at = earlier(self.earliest_stale_at, batch.stale_at);
        self.batches.insert((batch.info.header.rank, self.arrivals), batch);
        self.arrivals += 1;
    }

    /// Takes the oldest job of the highest priority.
    #[inline]
    pub fn pop(&mut self) -> Option<ReceivedJob> {
        let mut first = self.batches.first_entry()?;
        let batch = first.get_mut();
        let (entry, _) = split_entries(&mut &*batch.entries, 1);
        let entry_len = entry.len();
        let job = ReceivedJob {
            batch: batch.info.clone(),
            index: batch.indexes.next()?,
            entry: batch.entries.split_to(entry_len),
        };
        if batch.indexes.is_empty() {
            first.remove();
        }
        Some(job)
    }

    /// Removes the batches that are stale at `now`.
    pub fn remove_stale(&mut self, now: Instant) -> Vec<JobBatch> {
        let stale = self.remove_if(|batch| batch.stale_at.is_some_and(|at| now >= at));
        self.earliest_stale_at = self.batches.values().filter_map(|batch| batch.stale_at).min();
        stale
    }

    /// Removes every batch that has a lease, and can therefore be given back to its queue.
    pub fn remove_leased(&mut self) -> Vec<JobBatch> {
        self.remove_if(|batch| batch.stale_at.is_some())
    }

    fn remove_if(&mut self, matches: impl Fn(&JobBatch) -> bool) -> Vec<JobBatch> {
        self.batches.extract_if(.., |_, batch| matches(batch)).map(|(_, batch)| batch).collect()
    }
}
