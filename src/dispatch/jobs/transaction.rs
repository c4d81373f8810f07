//! A write transaction on a queue's store: enqueue, lease, settle and dead-letter jobs.
//!
//! Jobs wait in chunks, and each chunk is leased from front to back. A job that is to be retried is
//! copied to a new chunk. This has two consequences:
//!
//! - Each index of a chunk is leased only once, so a late outcome for an expired lease can never be
//!   mistaken for the outcome of a newer lease.
//! - A stuck job keeps only its own chunk from being deleted.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use redb::{ReadableTable, Table, WriteTransaction};

use super::entry::{ChunkHeader, Entry, entries, split_entries};
use super::id::JobId;
use super::message::{Outcome, Span};
use super::open_store::OpenStore;
use super::settings::QueueSettings;
use super::store_state::Tally;
use super::tables::{
    CHECKPOINT_KEY, CHUNKS, DAMAGED, DEAD, LEASED, META, RESULT_ORDER, RESULTS, WAITING, WaitingKey,
};
use crate::dispatch::codec::{decode, encode};
use crate::dispatch::limits::capped_duration;
use crate::wire::{Field, micros};
use crate::{Checkpoint, Epoch, Fault};

/// A chunk of this size fits in one 64 KiB page, along with its key and redb's overhead. Only a chunk
/// with a single job can be larger.
const MAX_CHUNK_BYTES: usize = 63 << 10;
const MAX_RESULTS_BYTES: u64 = 64 << 20;

pub(super) struct Transaction<'a> {
    tx: &'a WriteTransaction,
    store: &'a mut OpenStore,
    now: Instant,
    chunks: Table<'a, u64, &'static [u8]>,
    waiting: Table<'a, WaitingKey, u32>,
    /// Chunks that are still being filled in memory, one for each distinct header.
    buffered_chunks: BTreeMap<ChunkHeader, Vec<u8>>,
    /// Chunks in which jobs were leased or settled. [`Self::finish`] updates their rows.
    dirty_chunks: BTreeSet<u64>,
    /// Whether there is something to commit, apart from `dirty_chunks`.
    is_modified: bool,
}

/// The space that a row is counted as: its length, plus an estimate for its key and the B-tree.
fn row_cost(row: &[u8]) -> u64 {
    row.len() as u64 + 64
}

impl<'a> Transaction<'a> {
    pub fn new(
        tx: &'a WriteTransaction,
        store: &'a mut OpenStore,
        now: Instant,
    ) -> Result<Self, Fault> {
        Ok(Self {
            tx,
            store,
            now,
            chunks: tx.open_table(CHUNKS)?,
            waiting: tx.open_table(WAITING)?,
            buffered_chunks: BTreeMap::new(),
            dirty_chunks: BTreeSet::new(),
            is_modified: false,
        })
    }

    /// When the transaction began.
    pub fn now(&self) -> Instant {
        self.now
    }

    pub fn tally(&self) -> &Tally {
        &self.store.state.tally
    }

    /// Makes the transaction commit even if nothing changes. Also creates the tables that readers
    /// need, as a read transaction cannot create a table.
    pub fn force_commit(&mut self) -> Result<(), Fault> {
        self.is_modified = true;
        self.tx.open_table(DEAD)?;
        self.tx.open_table(RESULTS)?;
        Ok(())
    }

    pub fn set_checkpoint(&mut self, checkpoint: &Checkpoint) -> Result<(), Fault> {
        self.is_modified = true;
        self.tx.open_table(META)?.insert(CHECKPOINT_KEY, &*checkpoint.to_bytes())?;
        Ok(())
    }

    /// The due time, on the queue's clock, of a job with this delay. A delayed job's time is rounded
    /// up to a millisecond, so that more jobs can share a chunk.
    pub fn due_after(&self, delay: Duration) -> u64 {
        let due_us = self.store.state.clock_us + micros(delay);
        if delay.is_zero() { due_us } else { due_us.next_multiple_of(1000) }
    }

    /// Adds a waiting job.
    #[inline]
    pub fn enqueue(&mut self, header: &ChunkHeader, entry: Entry<'_>) -> Result<(), Fault> {
        self.store.state.tally.waiting += 1;
        if let Some(chunk) = self.buffered_chunks.get_mut(header)
            && chunk.len() + entry.encoded_len() <= MAX_CHUNK_BYTES
        {
            entry.put(chunk);
            return Ok(());
        }
        // The job needs a new chunk, so write the full one, if any. Chunks that differ from it only
        // by an earlier epoch are written first, which keeps the producer's jobs in order.
        let earlier = ChunkHeader { epoch: Epoch::default(), ..header.clone() }..=header.clone();
        let to_write = Vec::from_iter(self.buffered_chunks.extract_if(earlier, |_, _| true));
        for (header, chunk) in to_write {
            self.write_chunk(&header, &chunk)?;
        }
        let mut chunk = encode(header, &[]);
        entry.put(&mut chunk);
        self.buffered_chunks.insert(header.clone(), chunk);
        Ok(())
    }

    fn write_chunk(&mut self, header: &ChunkHeader, chunk: &[u8]) -> Result<(), Fault> {
        self.is_modified = true;
        let OpenStore { state, earliest_due_us, .. } = &mut *self.store;
        state.last_number += 1;
        state.tally.bytes += row_cost(chunk);
        *earliest_due_us = Some(earliest_due_us.unwrap_or(u64::MAX).min(header.due_us));
        self.chunks.insert(state.last_number, chunk)?;
        self.waiting.insert((header.rank, header.due_us, state.last_number), 0)?;
        Ok(())
    }

    fn write_buffered_chunks(&mut self) -> Result<(), Fault> {
        for (header, chunk) in std::mem::take(&mut self.buffered_chunks) {
            self.write_chunk(&header, &chunk)?;
        }
        Ok(())
    }

    /// Finds the due chunk of the highest priority, and the index of its first waiting job. If no
    /// chunk is due, records when the first will be.
    fn next_due_chunk(&mut self) -> Result<Option<(WaitingKey, u32)>, Fault> {
        // The first row of each rank has that rank's earliest due time.
        let mut next_rank = Some(0);
        let mut earliest_due_us = None::<u64>;
        while let Some(from_rank) = next_rank
            && let Some(row) = self.waiting.range((from_rank, 0, 0)..)?.next()
        {
            let (key, first) = row.map(|(key, first)| (key.value(), first.value()))?;
            let (rank, due_us, _) = key;
            if due_us <= self.store.state.clock_us {
                return Ok(Some((key, first)));
            }
            earliest_due_us = Some(earliest_due_us.unwrap_or(u64::MAX).min(due_us));
            next_rank = rank.checked_add(1);
        }
        self.store.earliest_due_us = earliest_due_us;
        Ok(None)
    }

    /// Takes up to `max_count` jobs from the next due chunk, and passes their encoded entries to
    /// `deliver`. Returns `false` if no job is due.
    ///
    /// The jobs are leased for `lease`. If that is `None`, they count as completed at once.
    pub fn dequeue(
        &mut self,
        max_count: u32,
        lease: Option<Duration>,
        deliver: impl FnOnce(Span, ChunkHeader, &[u8]),
    ) -> Result<bool, Fault> {
        self.write_buffered_chunks()?;
        let Some((key, first)) = self.next_due_chunk()? else { return Ok(false) };
        let (_, _, chunk) = key;
        let row = self.chunks.get(chunk)?.ok_or(DAMAGED)?;
        let (header, mut rest) = decode(row.value()).ok_or(DAMAGED)?;
        let _already_dequeued = split_entries(&mut rest, first);
        let (encoded_entries, count) = split_entries(&mut rest, max_count);
        if count == 0 {
            return Err(DAMAGED.into());
        }
        if rest.is_empty() {
            self.waiting.remove(key)?;
        } else {
            self.waiting.insert(key, first + count)?;
        }

        let span = Span { chunk, first, count };
        let state = &mut self.store.state;
        state.tally.waiting -= u64::from(count);
        if let Some(lease) = lease {
            state.tally.leased += u64::from(count);
            state.longest_lease_us = state.longest_lease_us.max(micros(lease));
            self.store.leases.add(span, self.now + lease);
        } else {
            state.tally.completed += u64::from(count);
        }
        self.dirty_chunks.insert(chunk);
        deliver(span, header, encoded_entries);
        Ok(true)
    }

    /// Applies a worker's outcome to the jobs in `span`. Returns the indexes of the jobs for which it
    /// is refused, because their leases had already ended.
    pub fn apply_outcome(
        &mut self,
        span: Span,
        outcome: &Outcome,
        settings: &QueueSettings,
    ) -> Result<Vec<u32>, Fault> {
        let mut refused = Vec::new();
        let mut next_index = span.first;
        for leased in self.store.leases.remove(span) {
            refused.extend(next_index..leased.first);
            next_index = leased.indexes().end;
            if *outcome == Outcome::Renew {
                self.renew(leased, settings.lease);
            } else {
                self.settle(leased, outcome, settings)?;
            }
        }
        refused.extend(next_index..span.indexes().end);
        Ok(refused)
    }

    /// Expiry times are kept only in memory, so a renewal needs no commit unless it is for longer
    /// than recovery would assume.
    fn renew(&mut self, span: Span, lease: Duration) {
        let OpenStore { state, leases, .. } = &mut *self.store;
        let expires_at = (self.now + lease).max(leases.recovered_expiry.unwrap_or(self.now));
        leases.add(span, expires_at);
        if state.longest_lease_us < micros(lease) {
            state.longest_lease_us = micros(lease);
            self.is_modified = true;
        }
    }

    /// Counts each expired lease as a failed attempt. There is no backoff, as the job has already
    /// waited for a whole lease.
    pub fn expire_leases(&mut self, settings: &QueueSettings) -> Result<(), Fault> {
        let outcome = Outcome::Abandon { reason: "its lease ran out".into(), backoff_us: Some(0) };
        for span in self.store.leases.expire(self.now) {
            self.settle(span, &outcome, settings)?;
        }
        Ok(())
    }

    /// Completes, requeues or dead-letters jobs whose leases have just been removed.
    fn settle(
        &mut self,
        span: Span,
        outcome: &Outcome,
        settings: &QueueSettings,
    ) -> Result<(), Fault> {
        self.dirty_chunks.insert(span.chunk);
        let tally = &mut self.store.state.tally;
        tally.leased -= u64::from(span.count);
        if let Outcome::Complete { result } = outcome {
            tally.completed += u64::from(span.count);
            // The common case, which does not need to read the chunk.
            if result.is_none() {
                return Ok(());
            }
        }

        let chunk = self.chunks.get(span.chunk)?.ok_or(DAMAGED)?.value().to_vec();
        let (header, encoded_entries) = decode::<ChunkHeader>(&chunk).ok_or(DAMAGED)?;
        for entry in entries(encoded_entries).skip(span.first as usize).take(span.count as usize) {
            let failed = Entry { failures: entry.failures.saturating_add(1), ..entry };
            match outcome {
                Outcome::Complete { result: None } => {}
                Outcome::Complete { result: Some(result) } => {
                    self.store_result(&header.job_id(entry.seq), &result.0)?;
                }
                Outcome::Abandon { backoff_us, .. } if failed.failures < settings.max_attempts => {
                    let backoff =
                        backoff_us.map_or(settings.backoff(entry.failures), capped_duration);
                    // With no backoff the job keeps its due time, and so stays ahead of newer jobs.
                    let due_us =
                        if backoff.is_zero() { header.due_us } else { self.due_after(backoff) };
                    self.enqueue(&ChunkHeader { due_us, ..header.clone() }, failed)?;
                }
                Outcome::Abandon { reason, .. } | Outcome::Reject { reason } => {
                    self.add_dead_letter(&header, failed, reason)?;
                }
                Outcome::Release | Outcome::Renew => self.enqueue(&header, entry)?,
            }
        }
        Ok(())
    }

    pub fn add_dead_letter(
        &mut self,
        header: &ChunkHeader,
        entry: Entry<'_>,
        reason: &str,
    ) -> Result<(), Fault> {
        let id = header.job_id(entry.seq);
        self.store.unreported_deaths.push((id.clone(), reason.to_owned()));
        // If an operator rewinds the queue's consumer, the same op arrives again and can die again.
        // Its old row is removed first, so that it is counted only once.
        self.remove_dead_letter(&id)?;

        let mut row = encode(&(header.clone(), reason.to_owned()), &[]);
        entry.put(&mut row);
        self.store.state.wall_us.put(&mut row);
        let tally = &mut self.store.state.tally;
        tally.dead += 1;
        tally.bytes += row_cost(&row);
        self.is_modified = true;
        self.tx.open_table(DEAD)?.insert(id.key(), &*row)?;
        Ok(())
    }

    pub fn dead_letter_row(&self, id: &JobId) -> Result<Option<Vec<u8>>, Fault> {
        Ok(self.tx.open_table(DEAD)?.get(id.key())?.map(|row| row.value().to_vec()))
    }

    /// Does nothing if there is no such dead letter.
    pub fn remove_dead_letter(&mut self, id: &JobId) -> Result<(), Fault> {
        if let Some(row) = self.tx.open_table(DEAD)?.remove(id.key())? {
            let tally = &mut self.store.state.tally;
            tally.dead -= 1;
            tally.bytes -= row_cost(row.value());
            self.is_modified = true;
        }
        Ok(())
    }

    /// Stores a job's result, and evicts the oldest results to stay within [`MAX_RESULTS_BYTES`].
    fn store_result(&mut self, id: &JobId, result: &[u8]) -> Result<(), Fault> {
        let mut results = self.tx.open_table(RESULTS)?;
        let mut order = self.tx.open_table(RESULT_ORDER)?;
        let state = &mut self.store.state;
        state.last_number += 1;
        order.insert(state.last_number, id.key())?;
        state.results_bytes += row_cost(result);
        if let Some(replaced) = results.insert(id.key(), result)? {
            state.results_bytes -= row_cost(replaced.value());
        }
        while state.results_bytes > MAX_RESULTS_BYTES {
            let (_, oldest) = order.pop_first()?.ok_or(DAMAGED)?;
            if let Some(evicted) = results.remove(oldest.value())? {
                state.results_bytes -= row_cost(evicted.value());
            }
        }
        Ok(())
    }

    /// Writes the buffered chunks and the changed leases, and deletes the chunks that have no waiting
    /// or leased jobs left. Returns whether there is anything to commit.
    pub fn finish(mut self) -> Result<bool, Fault> {
        self.write_buffered_chunks()?;
        let mut leased = self.tx.open_table(LEASED)?;
        for &chunk in &self.dirty_chunks {
            let spans = Vec::from_iter(self.store.leases.in_chunk(chunk));
            if !spans.is_empty() {
                leased.insert(chunk, &*encode(&spans, &[]))?;
                continue;
            }
            leased.remove(chunk)?;
            let (header, _) =
                decode::<ChunkHeader>(self.chunks.get(chunk)?.ok_or(DAMAGED)?.value())
                    .ok_or(DAMAGED)?;
            let has_waiting_jobs = self.waiting.get((header.rank, header.due_us, chunk))?.is_some();
            if !has_waiting_jobs && let Some(row) = self.chunks.remove(chunk)? {
                self.store.state.tally.bytes -= row_cost(row.value());
            }
        }
        Ok(self.is_modified || !self.dirty_chunks.is_empty())
    }
}
