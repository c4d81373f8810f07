//! Finds record boundaries in a ring without reading all of it.

use std::collections::{BTreeSet, VecDeque};

use super::map::{Lease, Map};
use crate::base::sync::Arc;
use crate::wire::record::{self, HEADER_LEN, Kind, Record, Records};
use crate::wire::{Clock, Name, Position, fields};

/// A boundary between two records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Cursor {
    pub offset: u64,
    pub position: Position,
}
fields!(Cursor { offset, position });

impl Cursor {
    /// The boundary after `record`, which starts here, with `lap_left` bytes left in the lap.
    pub fn past(self, record: &Record<'_>, lap_left: usize) -> Self {
        let len = if record.kind == Kind::Pad { lap_left } else { record.len() };
        Self { offset: self.offset + len as u64, position: record.after }
    }
}

/// Consecutive records that lie together in the mapping: the body of a batch.
pub(crate) struct Span {
    pub records: Lease,
    pub from: Position,
    pub to: Cursor,
}

/// The records at a cursor cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unreadable {
    Reclaimed,
    Damaged,
}

/// The tail, and a sparse list of boundaries above it.
///
/// A batch is cut at a mark, so the loop does not touch the records that it sends.
pub(super) struct Index {
    /// Everything from here to the head is retained.
    pub tail: Cursor,
    marks: VecDeque<Cursor>,
    /// The least distance between marks.
    pub stride: u64,
    /// What the ops below the tail depend on, and where the records with clocks lie above it.
    pub tail_clock: Clock,
    clocks: VecDeque<u64>,
    /// Producers that are left out of every clock.
    retired: BTreeSet<Name>,
    /// Where a relay's copy began, if that was not at the start.
    began: Position,
}

impl Index {
    pub fn new(tail: Cursor, tail_clock: Clock, capacity: u64) -> Self {
        const MAX_MARKS: u64 = 1 << 18;
        let stride = (capacity / 16).min(16 << 10).max(capacity / MAX_MARKS);
        let marks = VecDeque::with_capacity((capacity / stride) as usize + 1);
        let (clocks, retired, began) = Default::default();
        Self { tail, marks, stride, tail_clock, clocks, retired, began }
    }

    /// The lowest position that can be served from.
    pub fn base(&self) -> Position {
        self.tail.position.max(self.began)
    }

    /// Notes what has to be remembered of a record that is about to become the last.
    #[inline]
    pub fn note(&mut self, offset: u64, record: &Record<'_>) {
        if !record.clock.is_empty() {
            self.note_clock(offset);
        }
        if record.kind == Kind::Skip {
            self.began = record.after;
        }
    }

    pub fn note_clock(&mut self, offset: u64) {
        self.clocks.push_back(offset);
    }

    /// What the ops below `offset` depend on.
    pub fn clock_at(&self, map: &Arc<Map>, offset: u64) -> Clock {
        let mut clock = self.tail_clock.clone();
        self.fold_clocks(map, offset, &mut clock);
        clock
    }

    /// Returns how many records it has read.
    fn fold_clocks(&self, map: &Arc<Map>, below: u64, clock: &mut Clock) -> usize {
        let count = self.clocks.partition_point(|&offset| offset < below);
        let (head, mut lap) = (map.head(), None::<(u64, Lease)>);
        for &offset in self.clocks.range(..count) {
            if lap.as_ref().is_none_or(|(start, bytes)| offset >= start + bytes.len() as u64) {
                lap = Map::lease(map, offset..head.min(map.lap_end(offset)))
                    .map(|bytes| (offset, bytes));
            }
            lap.iter().for_each(|(start, bytes)| {
                clock.fold(record::clock_of(&bytes[(offset - start) as usize..]))
            });
        }
        if !self.retired.is_empty() {
            clock.retain(|producer, _| !self.retired.contains(producer));
        }
        count
    }

    pub fn retire(&mut self, producer: &Name) {
        self.tail_clock.retain(|other, _| other != producer);
        self.retired.insert(producer.clone());
    }

    pub fn reinstate(&mut self, producer: &Name) {
        self.retired.remove(producer);
    }

    /// When the first record after `at` was appended.
    pub fn appended_us(&self, map: &Arc<Map>, mut at: Cursor) -> Option<u64> {
        let span = self.span(map, &mut at, map.head(), 0).ok()??;
        Record::parse(&span.records, span.from).map(|record| record.appended_us())
    }

    /// The offset from which a boundary is worth marking.
    pub fn next_mark(&self) -> u64 {
        self.marks.back().unwrap_or(&self.tail).offset + self.stride
    }

    pub fn mark(&mut self, cursor: Cursor) {
        if cursor.offset >= self.next_mark() {
            self.marks.push_back(cursor);
        }
    }

    pub fn move_tail(&mut self, map: &Arc<Map>, tail: Cursor) {
        let mut clock = std::mem::take(&mut self.tail_clock);
        self.clocks.drain(..self.fold_clocks(map, tail.offset, &mut clock));
        self.tail_clock = clock;
        self.marks.drain(..self.marks.partition_point(|mark| mark.offset <= tail.offset));
        self.tail = tail;
    }

    /// The last mark above `from` that passes `test`, which must fail from some mark onwards.
    fn last_mark(&self, from: Cursor, test: impl Fn(Cursor) -> bool) -> Option<Cursor> {
        self.marks.back().filter(|last| last.offset > from.offset)?;
        let passing = self.marks.partition_point(|&mark| test(mark));
        self.marks.get(passing.checked_sub(1)?).copied().filter(|mark| mark.offset > from.offset)
    }

    /// Steps from boundary to boundary, towards the head, for as long as `step(from, to)` agrees.
    pub fn walk(
        &self,
        map: &Arc<Map>,
        from: Cursor,
        step: impl Fn(Cursor, Cursor) -> bool,
    ) -> Cursor {
        let head = map.head();
        let mut at = self.last_mark(from, |mark| step(mark, mark)).unwrap_or(from);
        while at.offset < head {
            let (start, lap_end) = (at.offset, map.lap_end(at.offset));
            let Some(lap) = Map::lease(map, start..head.min(lap_end)) else { break };
            while at.offset < head.min(lap_end) {
                let lap_left = (lap_end - at.offset) as usize;
                let next = if lap_left < HEADER_LEN {
                    Some(Cursor { offset: lap_end, ..at })
                } else {
                    Record::parse(&lap[(at.offset - start) as usize..], at.position)
                        .map(|record| at.past(&record, lap_left))
                };
                match next {
                    Some(next) if next.offset <= head && step(at, next) => at = next,
                    _ => return at,
                }
            }
        }
        at
    }

    /// The records from `from` up to the offset `limit`: at most `max_len` bytes, or just one.
    ///
    /// Moves `from` past a pad, but not past the records.
    pub fn span(
        &self,
        map: &Arc<Map>,
        from: &mut Cursor,
        limit: u64,
        max_len: usize,
    ) -> Result<Option<Span>, Unreadable> {
        // The tail may have passed a pad before which the reader still stands.
        if from.position == self.tail.position {
            from.offset = from.offset.max(self.tail.offset);
        }
        while from.offset < limit {
            let (start, lap_end) = (from.offset, map.lap_end(from.offset));
            let end = limit.min(lap_end);
            let mut records = Map::lease(map, start..end).ok_or(Unreadable::Reclaimed)?;
            let first = Record::parse(&records, from.position);
            if lap_end - start < HEADER_LEN as u64 || first.is_some_and(|r| r.kind == Kind::Pad) {
                from.offset = lap_end;
                continue;
            }
            let first_len = first.ok_or(Unreadable::Damaged)?.len();
            let cut = end.min(start + max_len.max(first_len) as u64);
            // A mark at the very end of the lap may have a pad before it.
            let mark = self.last_mark(*from, |mark| mark.offset <= cut && mark.offset < lap_end);
            let mut to = mark.unwrap_or(*from);
            if mark.is_none() || cut == end {
                let rest = &records[(to.offset - start) as usize..(cut - start) as usize];
                for record in Records::new(rest, to.position).take_while(|r| r.kind != Kind::Pad) {
                    to = Cursor { offset: to.offset + record.len() as u64, position: record.after };
                }
            }
            records.truncate((to.offset - start) as usize);
            return Ok(Some(Span { records, from: from.position, to }));
        }
        Ok(None)
    }
}
