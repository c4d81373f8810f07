//! What one transaction can do to a queue's jobs.
//!
//! Jobs wait in chunks, and are leased from the front of theirs. One that is to be tried again moves
//! to a new chunk. So each place is leased once, a lease that has ended can never be taken for a
//! later one, and a stuck job keeps nothing but its own chunk.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};

use super::entry::{Entry, Head, entries, split};
use super::id::{JobId, Key};
use super::message::{Span, Verdict};
use super::store::{CHECKPOINT, DAMAGED, META, Open};
use crate::dispatch::{decode, duration, encode};
use crate::wire::{Field, micros};
use crate::{Checkpoint, Epoch, Fault};

/// A [`Head`], and then entries.
const CHUNKS: TableDefinition<u64, &[u8]> = TableDefinition::new("chunks");
/// The rank, the due time and the number of a chunk.
type Turn = (u8, u64, u64);
/// The first place of each chunk that has not been leased.
pub(super) const WAITING: TableDefinition<Turn, u32> = TableDefinition::new("waiting");
/// The spans of each chunk that are with workers.
pub(super) const LEASED: TableDefinition<u64, &[u8]> = TableDefinition::new("leased");
/// From a job's id, to a head, the reason, its entry, and the time of its death. The first release wrote no time.
pub(super) const DEAD: TableDefinition<Key<'_>, &[u8]> = TableDefinition::new("dead");
pub(super) const RESULTS: TableDefinition<Key<'_>, &[u8]> = TableDefinition::new("results");
const RESULT_ORDER: TableDefinition<u64, Key<'_>> = TableDefinition::new("result_order");

/// With its head and its key, such a chunk fills a page of 64 KiB.
const CHUNK_LEN: usize = 63 << 10;
const MAX_RESULTS_LEN: u64 = 64 << 20;

/// How a queue treats its jobs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    pub lease: Duration,
    pub attempts: u32,
    pub first_pause: Duration,
    pub longest_pause: Duration,
    pub capacity: u64,
}

pub(super) struct Books<'a> {
    tx: &'a WriteTransaction,
    pub open: &'a mut Open,
    pub now: Instant,
    chunks: Table<'a, u64, &'static [u8]>,
    waiting: Table<'a, Turn, u32>,
    /// Chunks that are being filled.
    filling: BTreeMap<Head, Vec<u8>>,
    /// Those whose leases have changed.
    changed: BTreeSet<u64>,
    is_touched: bool,
}

/// What a row counts for, its key and its share of the tree included.
fn cost(row: &[u8]) -> u64 {
    row.len() as u64 + 64
}

impl<'a> Books<'a> {
    pub fn new(tx: &'a WriteTransaction, open: &'a mut Open, now: Instant) -> Result<Self, Fault> {
        let (chunks, waiting, (filling, changed)) =
            (tx.open_table(CHUNKS)?, tx.open_table(WAITING)?, Default::default());
        Ok(Self { tx, open, now, chunks, waiting, filling, changed, is_touched: false })
    }

    fn touch(&mut self) {
        self.is_touched = true;
    }

    /// Has the transaction committed, with the tables that a reader could not make for itself.
    pub fn insist(&mut self) -> Result<(), Fault> {
        self.touch();
        self.tx.open_table(DEAD)?;
        Ok(self.tx.open_table(RESULTS).map(drop)?)
    }

    pub fn set_checkpoint(&mut self, checkpoint: &Checkpoint) -> Result<(), Fault> {
        self.touch();
        Ok(self.tx.open_table(META)?.insert(CHECKPOINT, &*checkpoint.to_bytes()).map(drop)?)
    }

    /// The queue's time after `delay`. It is rounded up, so that delayed jobs can share a chunk.
    pub fn after(&self, delay: Duration) -> u64 {
        let due_us = self.open.state.clock_us + micros(delay);
        if delay.is_zero() { due_us } else { due_us.next_multiple_of(1000) }
    }

    #[inline]
    pub fn add(&mut self, head: &Head, entry: Entry<'_>) -> Result<(), Fault> {
        self.open.state.tally.waiting += 1;
        if let Some(chunk) =
            self.filling.get_mut(head).filter(|chunk| chunk.len() + entry.len() <= CHUNK_LEN)
        {
            entry.put(chunk);
            return Ok(());
        }
        // A chunk that is full is filed, after those of earlier epochs.
        let ahead = Head { epoch: Epoch::default(), ..head.clone() }..=head.clone();
        for (head, chunk) in Vec::from_iter(self.filling.extract_if(ahead, |_, _| true)) {
            self.file(&head, &chunk)?;
        }
        entry.put(self.filling.entry(head.clone()).or_insert(encode(head, &[])));
        Ok(())
    }

    fn file(&mut self, head: &Head, chunk: &[u8]) -> Result<(), Fault> {
        self.touch();
        let Open { state, first_due_us, .. } = &mut *self.open;
        (state.last_chunk, state.tally.bytes) =
            (state.last_chunk + 1, state.tally.bytes + cost(chunk));
        *first_due_us = Some(first_due_us.unwrap_or(u64::MAX).min(head.due_us));
        self.chunks.insert(state.last_chunk, chunk)?;
        Ok(self.waiting.insert((head.rank, head.due_us, state.last_chunk), 0).map(drop)?)
    }

    fn file_all(&mut self) -> Result<(), Fault> {
        std::mem::take(&mut self.filling)
            .iter()
            .try_for_each(|(head, chunk)| self.file(head, chunk))
    }

    /// The key of the chunk whose turn it is, and its next place.
    fn first_due(&mut self) -> Result<Option<(Turn, u32)>, Fault> {
        let (mut rank, mut first_due_us) = (Some(0), None::<u64>);
        while let Some(from) = rank
            && let Some(row) = self.waiting.range((from, 0, 0)..)?.next()
        {
            let (key, next) = row.map(|(key, next)| (key.value(), next.value()))?;
            if key.1 <= self.open.state.clock_us {
                return Ok(Some((key, next)));
            }
            (rank, first_due_us) =
                (key.0.checked_add(1), Some(first_due_us.unwrap_or(u64::MAX).min(key.1)));
        }
        self.open.first_due_us = first_due_us;
        Ok(None)
    }

    /// Leases up to `count` jobs for `length`, or completes them if there is none. Returns whether
    /// any was due, in which case `send` has been given them.
    pub fn lease(
        &mut self,
        count: u32,
        length: Option<Duration>,
        send: impl FnOnce(Span, Head, &[u8]),
    ) -> Result<bool, Fault> {
        self.file_all()?;
        let Some((key, first)) = self.first_due()? else { return Ok(false) };
        let row = self.chunks.get(key.2)?.ok_or(DAMAGED)?;
        let (head, mut rest) = decode(row.value()).ok_or(DAMAGED)?;
        split(&mut rest, first);
        let (bytes, count) = split(&mut rest, count);
        let (span, state) = (Span { chunk: key.2, first, count }, &mut self.open.state);
        match count {
            0 => return Err(DAMAGED.into()),
            _ if rest.is_empty() => drop(self.waiting.remove(key)?),
            _ => drop(self.waiting.insert(key, first + count)?),
        }
        state.tally.waiting -= u64::from(count);
        if let Some(length) = length {
            (state.tally.leased, state.lease_us) =
                (state.tally.leased + u64::from(count), state.lease_us.max(micros(length)));
            self.open.leases.add(span, self.now + length);
        } else {
            state.tally.completed += u64::from(count);
        }
        self.changed.insert(span.chunk);
        send(span, head, bytes);
        Ok(true)
    }

    /// Takes a worker's word on some jobs. Returns the places whose leases were over.
    pub fn settle(
        &mut self,
        span: Span,
        verdict: &Verdict,
        rules: &Rules,
    ) -> Result<Vec<u32>, Fault> {
        let (mut refused, mut next) = (Vec::new(), span.first);
        for held in self.open.leases.take(span) {
            refused.extend(next..held.first);
            next = held.places().end;
            if *verdict == Verdict::Renew {
                let leases = &mut self.open.leases;
                leases.add(
                    held,
                    (self.now + rules.lease).max(leases.inherited_end.unwrap_or(self.now)),
                );
                self.is_touched |= self.open.state.lease_us < micros(rules.lease);
                self.open.state.lease_us = self.open.state.lease_us.max(micros(rules.lease));
            } else {
                self.end(held, verdict, rules)?;
            }
        }
        refused.extend(next..span.places().end);
        Ok(refused)
    }

    /// Counts each lease that has run out as a failed attempt. It has waited enough already.
    pub fn expire(&mut self, rules: &Rules) -> Result<(), Fault> {
        let verdict = Verdict::Abandon { reason: "its lease ran out".into(), pause_us: Some(0) };
        self.open
            .leases
            .expire(self.now)
            .into_iter()
            .try_for_each(|span| self.end(span, &verdict, rules))
    }

    fn end(&mut self, span: Span, verdict: &Verdict, rules: &Rules) -> Result<(), Fault> {
        self.changed.insert(span.chunk);
        let tally = &mut self.open.state.tally;
        tally.leased -= u64::from(span.count);
        if let Verdict::Complete { result } = verdict {
            tally.completed += u64::from(span.count);
            if result.is_none() {
                return Ok(());
            }
        }
        let chunk = self.chunks.get(span.chunk)?.ok_or(DAMAGED)?.value().to_vec();
        let (head, bytes) = decode::<Head>(&chunk).ok_or(DAMAGED)?;
        for entry in entries(bytes).skip(span.first as usize).take(span.count as usize) {
            let failed = Entry { failures: entry.failures.saturating_add(1), ..entry };
            match verdict {
                Verdict::Complete { result } => result
                    .iter()
                    .try_for_each(|result| self.keep_result(&head.id(entry.seq), &result.0))?,
                Verdict::Abandon { pause_us, .. } if failed.failures < rules.attempts => {
                    let doubled = rules.first_pause.saturating_mul(1 << entry.failures.min(31));
                    let pause = pause_us.map_or(doubled.min(rules.longest_pause), duration);
                    let due_us = if pause.is_zero() { head.due_us } else { self.after(pause) };
                    self.add(&Head { due_us, ..head.clone() }, failed)?;
                }
                Verdict::Abandon { reason, .. } | Verdict::Reject { reason } => {
                    self.bury(&head, failed, reason)?
                }
                Verdict::Release | Verdict::Renew => self.add(&head, entry)?,
            }
        }
        Ok(())
    }

    pub fn bury(&mut self, head: &Head, entry: Entry<'_>, reason: &str) -> Result<(), Fault> {
        let id = head.id(entry.seq);
        self.open.deaths.push((id.clone(), reason.to_owned()));
        // An operator can send the queue's consumer back, and an op then comes twice.
        self.exhume(&id)?;
        let mut row = encode(&(head.clone(), reason.to_owned()), &[]);
        entry.put(&mut row);
        self.open.state.wall_us.put(&mut row);
        let tally = &mut self.open.state.tally;
        (tally.dead, tally.bytes, self.is_touched) =
            (tally.dead + 1, tally.bytes + cost(&row), true);
        Ok(self.tx.open_table(DEAD)?.insert(id.key(), &*row).map(drop)?)
    }

    pub fn dead_row(&self, id: &JobId) -> Result<Option<Vec<u8>>, Fault> {
        Ok(self.tx.open_table(DEAD)?.get(id.key())?.map(|row| row.value().to_vec()))
    }

    /// Removes a dead letter, if there is one.
    pub fn exhume(&mut self, id: &JobId) -> Result<(), Fault> {
        if let Some(row) = self.tx.open_table(DEAD)?.remove(id.key())? {
            let tally = &mut self.open.state.tally;
            (tally.dead, tally.bytes, self.is_touched) =
                (tally.dead - 1, tally.bytes - cost(row.value()), true);
        }
        Ok(())
    }

    /// The oldest results make way.
    fn keep_result(&mut self, id: &JobId, result: &[u8]) -> Result<(), Fault> {
        let (mut results, mut order) =
            (self.tx.open_table(RESULTS)?, self.tx.open_table(RESULT_ORDER)?);
        let (state, id) = (&mut self.open.state, id.key());
        state.last_chunk += 1;
        order.insert(state.last_chunk, id)?;
        state.results_len += cost(result);
        state.results_len -= results.insert(id, result)?.map_or(0, |old| cost(old.value()));
        while state.results_len > MAX_RESULTS_LEN {
            let (_, oldest) = order.pop_first()?.ok_or(DAMAGED)?;
            state.results_len -= results.remove(oldest.value())?.map_or(0, |old| cost(old.value()));
        }
        Ok(())
    }

    /// Writes what is left, and drops the chunks that are done with. Returns whether anything has changed.
    pub fn close(mut self) -> Result<bool, Fault> {
        self.file_all()?;
        let mut leased = self.tx.open_table(LEASED)?;
        for &chunk in &self.changed {
            let spans = Vec::from_iter(self.open.leases.of(chunk));
            if !spans.is_empty() {
                leased.insert(chunk, &*encode(&spans, &[]))?;
                continue;
            }
            leased.remove(chunk)?;
            let (head, _) =
                decode::<Head>(self.chunks.get(chunk)?.ok_or(DAMAGED)?.value()).ok_or(DAMAGED)?;
            if self.waiting.get((head.rank, head.due_us, chunk))?.is_none() {
                self.open.state.tally.bytes -=
                    self.chunks.remove(chunk)?.map_or(0, |row| cost(row.value()));
            }
        }
        Ok(self.is_touched || !self.changed.is_empty())
    }
}
