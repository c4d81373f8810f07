//! Finds records in a ring by reading at most one stride of it. Nothing here takes a lock.

use std::ops::Range;
use std::sync::Arc;

use super::cursor::Cursor;
use super::map::{Lease, Map};
use super::marks::{Mark, Marks};
use crate::wire::Position;
use crate::wire::record::{HEADER_LEN, Kind, Record, Records};

/// Consecutive records that lie together in the mapping: the body of a batch.
pub(crate) struct Span {
    pub records: Lease,
    pub from: Cursor,
    pub to: Cursor,
}

/// The records at a cursor cannot be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unreadable {
    Reclaimed,
    Damaged,
}

/// One move of a walk: over a record, or straight to a mark, which is then both `from` and `to`.
#[derive(Clone, Copy)]
pub(super) struct Move {
    pub from: Cursor,
    pub to: Cursor,
    /// When the last record that it passes was appended.
    pub appended_us: u64,
}

pub(super) struct Index {
    map: Arc<Map>,
    marks: Arc<Marks>,
}

impl Index {
    pub fn new(map: Arc<Map>, marks: Arc<Marks>) -> Self {
        Self { map, marks }
    }

    #[inline]
    pub fn head(&self) -> u64 {
        self.map.head()
    }

    #[inline]
    pub fn capacity(&self) -> u64 {
        self.map.capacity()
    }

    /// The bytes from `start` up to `limit`, or to the end of their lap.
    pub fn lease(&self, start: u64, limit: u64) -> Option<Lease> {
        Map::lease(&self.map, start..limit.min(self.map.lap_end(start)))
    }

    /// As [`Self::walk`], but stops at the last mark, and so reads no record.
    pub fn estimate(&self, from: Cursor, may_pass: impl Fn(Move) -> bool) -> Cursor {
        let Some(_keeps_marks) = self.lease(from.offset, from.offset) else { return from };
        let test = |Mark { cursor, previous_us }| {
            may_pass(Move { from: cursor, to: cursor, appended_us: previous_us })
        };
        self.marks.last(from.offset, self.head(), test).map_or(from, |mark| mark.cursor)
    }

    /// Moves from boundary to boundary, towards the head, for as long as `may_pass` agrees.
    pub fn walk(&self, from: Cursor, may_pass: impl Fn(Move) -> bool) -> Cursor {
        let mut at = self.estimate(from, &may_pass);
        let head = self.head();
        while at.offset < head {
            let (start, lap_end) = (at.offset, self.map.lap_end(at.offset));
            let Some(lap) = self.lease(start, head) else { break };
            while at.offset < head.min(lap_end) {
                let lap_left = (lap_end - at.offset) as usize;
                let next = if lap_left < HEADER_LEN {
                    Some((Cursor { offset: lap_end, ..at }, 0))
                } else {
                    Record::parse(&lap[(at.offset - start) as usize..], at.position)
                        .map(|record| (at.past(&record, lap_left), record.appended_us()))
                };
                match next {
                    Some((to, appended_us))
                        if to.offset <= head && may_pass(Move { from: at, to, appended_us }) =>
                    {
                        at = to;
                    }
                    _ => return at,
                }
            }
        }
        at
    }

    /// The records from `from` up to the boundary `limit`: at most `max_len` bytes, or just one.
    ///
    /// A long span is cut at a mark, so the loop does not touch the records that it sends.
    /// `from` is moved past a pad, but not past the records.
    pub fn span(
        &self,
        from: &mut Cursor,
        limit: u64,
        max_len: usize,
    ) -> Result<Option<Span>, Unreadable> {
        while from.offset < limit {
            let (start, lap_end) = (from.offset, self.map.lap_end(from.offset));
            let end = limit.min(lap_end);
            let mut records = Map::lease(&self.map, start..end).ok_or(Unreadable::Reclaimed)?;
            let first = Record::parse(&records, from.position);
            if lap_end - start < HEADER_LEN as u64 || first.is_some_and(|r| r.kind == Kind::Pad) {
                from.offset = lap_end;
                continue;
            }
            let first_len = first.ok_or(Unreadable::Damaged)?.len();
            let cut = end.min(start + max_len.max(first_len) as u64);
            // A mark at the very end of the lap may have a pad before it.
            let fits = |mark: Mark| mark.cursor.offset <= cut && mark.cursor.offset < lap_end;
            let mark = self.marks.last(start, cut, fits);
            let mut to = mark.map_or(*from, |mark| mark.cursor);
            if mark.is_none() || cut == end {
                let rest = &records[(to.offset - start) as usize..(cut - start) as usize];
                for record in Records::new(rest, to.position).take_while(|r| r.kind != Kind::Pad) {
                    to = Cursor { offset: to.offset + record.len() as u64, position: record.after };
                }
            }
            records.truncate((to.offset - start) as usize);
            return Ok(Some(Span { records, from: *from, to }));
        }
        Ok(None)
    }

    /// When the first record after `at` was appended.
    pub fn appended_us(&self, mut at: Cursor) -> Option<u64> {
        let span = self.span(&mut at, self.head(), 0).ok()??;
        Record::parse(&span.records, span.from.position).map(|record| record.appended_us())
    }

    /// Shows `visit` the clock entries of each record between two boundaries.
    pub fn visit_clocks(
        &self,
        records: Range<u64>,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<(), Unreadable> {
        let mut start = records.start;
        while start < records.end {
            let lap = self.lease(start, records.end).ok_or(Unreadable::Reclaimed)?;
            let mut rest = &lap[..];
            while let Some(len) = Record::claimed_len(rest) {
                // Only an epoch record needs its true position to parse, and it has no clock.
                match Record::parse(rest, Position::START) {
                    Some(record) if record.kind == Kind::Pad => break,
                    Some(record) => visit(record.clock),
                    None => {}
                }
                rest = rest.get(len..).unwrap_or_default();
            }
            start += lap.len() as u64;
        }
        Ok(())
    }

    /// About when the records at `offset` were appended, if a mark follows them.
    pub fn approximate_time_us(&self, offset: u64) -> Option<u64> {
        let _keeps_marks = self.lease(offset, offset)?;
        let to = self.head().min(offset + self.marks.stride());
        self.marks.last(offset, to, |_| true).map(|mark| mark.previous_us)
    }

    /// Faults in the pages of at least `len` bytes from `start` on. Returns the boundary at which those
    /// end, unless they have been reclaimed.
    pub fn load_pages(&self, mut start: u64, len: u64) -> Option<u64> {
        let _keeps_marks = self.lease(start, start)?;
        let (head, stride) = (self.head(), self.marks.stride());
        let number = (start + len).div_ceil(stride);
        let end = if number * stride <= head { self.marks.get(number).cursor.offset } else { head };
        while start < end {
            let lap = self.lease(start, end)?;
            let bytes = lap.iter().step_by(rustix::param::page_size()).chain(lap.last());
            std::hint::black_box(bytes.fold(0, |sum, byte| sum ^ byte));
            start += lap.len() as u64;
        }
        Some(end)
    }
}
