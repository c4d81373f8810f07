//! Finds the whole clock at any offset, though each record holds only the entries that have changed.
//!
//! The records that have entries are grouped into *runs* of bounded length, and the whole clock is kept
//! for the end of each. So a new subscription reads at most one run, however much the ring retains.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::wire::{Clock, Name};

pub(super) struct ClockIndex {
    closed: Mutex<ClosedRuns>,
    /// The run that the writer is adding to. These are stored before the head passes its records.
    open_start: AtomicU64,
    open_end: AtomicU64,
}

struct ClosedRuns {
    tail_offset: u64,
    /// What the ops below the tail depend on.
    tail_clock: Clock,
    runs: VecDeque<Run>,
}

struct Run {
    records: Range<u64>,
    clock_after: Clock,
}

impl ClockIndex {
    pub fn new(tail_offset: u64, tail_clock: Clock) -> Self {
        Self {
            closed: Mutex::new(ClosedRuns { tail_offset, tail_clock, runs: VecDeque::new() }),
            open_start: AtomicU64::new(u64::MAX),
            open_end: AtomicU64::new(0),
        }
    }

    /// For the writer: adds a record to the open run.
    #[inline]
    pub fn extend_run(&self, record: Range<u64>) {
        if self.open_start.load(Ordering::Relaxed) > record.start {
            self.open_start.store(record.start, Ordering::Relaxed);
        }
        self.open_end.store(record.end, Ordering::Relaxed);
    }

    /// For the writer: closes the open run, whose records hold the entries `changed`. Returns the
    /// length of the whole clock; or `None` if a reader has the lock, as an append never waits for one.
    pub fn try_close_run(&self, changed: &Clock) -> Option<usize> {
        let mut closed = self.closed.try_lock()?;
        let before = closed.runs.back().map_or(&closed.tail_clock, |run| &run.clock_after);
        let mut clock_after = before.clone();
        clock_after.merge(changed);
        let len = clock_after.encoded_len();
        closed.runs.push_back(Run { records: self.open_run(), clock_after });
        self.open_start.store(u64::MAX, Ordering::Relaxed);
        Some(len)
    }

    /// For the writer: drops the records from `offset` on, before which the whole clock is `clock`.
    pub fn rewind(&self, offset: u64, clock: Clock) {
        let mut closed = self.closed.lock();
        let mut start = self.open_start.swap(u64::MAX, Ordering::Relaxed);
        while let Some(run) = closed.runs.pop_back_if(|run| run.records.end > offset) {
            start = run.records.start;
        }
        if start < offset {
            closed.runs.push_back(Run { records: start..offset, clock_after: clock });
        }
    }

    fn open_run(&self) -> Range<u64> {
        self.open_start.load(Ordering::Relaxed)..self.open_end.load(Ordering::Relaxed)
    }

    /// A clock, and the records that have to be folded into it to get the clock at `offset`.
    /// `None` if the tail has passed the offset.
    pub fn nearest(&self, offset: u64) -> Option<(Clock, Range<u64>)> {
        let closed = self.closed.lock();
        let passed = closed.runs.partition_point(|run| run.records.end <= offset);
        let before = passed.checked_sub(1).map(|last| &closed.runs[last].clock_after);
        let run = closed.runs.get(passed).map_or(self.open_run(), |run| run.records.clone());
        let records = run.start.max(closed.tail_offset)..run.end.min(offset);
        (offset >= closed.tail_offset)
            .then(|| (before.unwrap_or(&closed.tail_clock).clone(), records))
    }

    pub fn tail_clock(&self) -> Clock {
        self.closed.lock().tail_clock.clone()
    }

    pub fn move_tail(&self, offset: u64, clock: Clock) {
        let mut closed = self.closed.lock();
        while closed.runs.pop_front_if(|run| run.records.end <= offset).is_some() {}
        closed.tail_offset = offset;
        closed.tail_clock = clock;
    }

    /// Takes producers out of every clock that is kept.
    pub fn forget(&self, producers: &BTreeSet<Name>) {
        let ClosedRuns { tail_clock, runs, .. } = &mut *self.closed.lock();
        for clock in runs.iter_mut().map(|run| &mut run.clock_after).chain([tail_clock]) {
            clock.retain(|producer, _| !producers.contains(producer));
        }
    }
}
