//! The writing side of a log's two indexes. Recovery fills them first, and then the writer.

use std::ops::Range;
use std::sync::Arc;

use super::clock_index::ClockIndex;
use super::cursor::Cursor;
use super::marks::{Mark, Marks};
use crate::wire::Clock;

/// A run is at least this many times as long as the clock that is kept for it, which bounds their memory.
const RUN_TO_CLOCK_RATIO: u64 = 32;

pub(super) struct Indexer {
    marks: Arc<Marks>,
    /// Where the stride of the next mark begins.
    next_mark: u64,
    clocks: Arc<ClockIndex>,
    /// The entries in the open run, where that began, and the length at which it is closed.
    changed: Clock,
    run_start: u64,
    run_limit: u64,
}

impl Indexer {
    pub fn new(tail: Cursor, tail_clock: Clock, capacity: u64) -> Self {
        let marks = Marks::new(capacity);
        let stride = marks.stride();
        Self {
            marks: Arc::new(marks),
            next_mark: (tail.offset / stride + 1) * stride,
            clocks: Arc::new(ClockIndex::new(tail.offset, tail_clock)),
            changed: Clock::default(),
            run_start: 0,
            run_limit: stride,
        }
    }

    pub fn marks(&self) -> &Arc<Marks> {
        &self.marks
    }

    pub fn clocks(&self) -> &Arc<ClockIndex> {
        &self.clocks
    }

    /// Forgets the records from `offset` on. Those before it depend on `clock`.
    pub fn rewind(&mut self, offset: u64, clock: Clock) {
        self.clocks.rewind(offset, clock);
        self.begin_at(offset);
    }

    /// Forgets every record. The next is at `offset`, and those before it depend on `clock`.
    pub fn restart(&mut self, offset: u64, clock: Clock) {
        self.clocks.rewind(0, Clock::default());
        self.clocks.move_tail(offset, clock);
        self.begin_at(offset);
    }

    fn begin_at(&mut self, offset: u64) {
        self.next_mark = (offset / self.marks.stride() + 1) * self.marks.stride();
        self.changed.clear();
    }

    /// Of the records that end before this offset, none has to be noted.
    pub fn next_mark(&self) -> u64 {
        self.next_mark
    }

    /// Notes the end of a record, before readers can see it.
    #[inline(always)]
    pub fn note_boundary(&mut self, cursor: Cursor, previous_us: u64) {
        if cursor.offset >= self.next_mark {
            self.set_marks(Mark { cursor, previous_us });
        }
    }

    #[cold]
    fn set_marks(&mut self, mark: Mark) {
        let stride = self.marks.stride();
        while self.next_mark <= mark.cursor.offset {
            self.marks.set(self.next_mark / stride, mark);
            self.next_mark += stride;
        }
    }

    /// Notes the clock entries of a record, before readers can see it.
    pub fn note_clock(&mut self, record: Range<u64>, entries: &[u8]) {
        if !self.changed.is_empty()
            && record.start - self.run_start >= self.run_limit
            && let Some(clock_len) = self.clocks.try_close_run(&self.changed)
        {
            self.changed.clear();
            self.run_limit = self.marks.stride().max(RUN_TO_CLOCK_RATIO * clock_len as u64);
        }
        if self.changed.is_empty() {
            self.run_start = record.start;
        }
        self.changed.fold(entries);
        self.clocks.extend_run(record);
    }
}
