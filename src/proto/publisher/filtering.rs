//! Builds a batch of just the ops that pass a consumer's filter.

use std::mem;

use crate::wire::record::{self, Kind, Record, Records};
use crate::wire::{Clock, Filter, Ops, Position, put_thinned_group};

/// Takes checked records, and puts a skip mark in place of each run that has no wanted op.
///
/// A mark carries what its ops depend on, as the ops after them do not say it again. A group with
/// some wanted ops stays one record, so that they are still committed together.
pub(super) struct FilteredBatch {
    filter: Filter,
    /// The slots that the filter names, if it names any.
    slots: Option<Vec<u16>>,
    records: Vec<u8>,
    /// The position after those records.
    end: Position,
    /// The clock entries of what has been left out since then.
    skipped_clock: Clock,
    /// The bytes of the log that have been looked at or passed over.
    log_len: usize,
    /// For each op of one record, whether it passes. Kept for its memory.
    passes: Vec<bool>,
}

impl FilteredBatch {
    pub fn new(filter: Filter, from: Position) -> Self {
        Self {
            slots: filter.named_slots(),
            filter,
            records: Vec::new(),
            end: from,
            skipped_clock: Clock::default(),
            log_len: 0,
            passes: Vec::new(),
        }
    }

    pub fn slots(&self) -> Option<&[u16]> {
        self.slots.as_deref()
    }

    pub fn len(&self) -> usize {
        self.records.len()
    }

    pub fn log_len(&self) -> usize {
        self.log_len
    }

    /// Counts bytes of the log whose wanted records are being [pushed](Self::push) one by one.
    pub fn add_log_len(&mut self, len: usize) {
        self.log_len += len;
    }

    pub fn push_all(&mut self, bytes: &[u8], from: Position) {
        self.add_log_len(bytes.len());
        let mut rest = bytes;
        for record in Records::new(bytes, from) {
            self.push(&rest[..record.len()], &record);
            rest = &rest[record.len()..];
        }
    }

    /// Takes one record, whose bytes these are. Records before it may have been passed over unseen, if
    /// they have no clock entries and no wanted op.
    #[inline]
    pub fn push(&mut self, bytes: &[u8], record: &Record<'_>) {
        self.passes.clear();
        let ops = Ops::new("", Records::new(bytes, record.before));
        self.passes.extend(ops.map(|op| self.filter.passes(&op)));
        if record.has_ops() && !self.passes.contains(&true) {
            return self.skipped_clock.fold(record.clock);
        }
        self.skip_to(record.before);
        if self.passes.contains(&false) {
            let mut clock = Clock::default();
            clock.fold(record.clock);
            let (before, appended_us) = (record.before, record.appended_us());
            record::put(&mut self.records, Kind::Group, &clock, before, appended_us, |body| {
                put_thinned_group(body, record.body, self.passes.iter().copied());
            });
        } else {
            self.records.extend_from_slice(bytes);
        }
        self.end = record.after;
    }

    /// As [`Self::push`], for a record that has an op in one of the filter's slots.
    #[inline]
    pub fn push_in_slot(&mut self, bytes: &[u8], record: &Record<'_>) {
        if self.filter.tests_only_slots() && record.after.seq == record.before.seq.plus(1) {
            self.skip_to(record.before);
            self.records.extend_from_slice(bytes);
            self.end = record.after;
        } else {
            self.push(bytes, record);
        }
    }

    #[inline]
    fn skip_to(&mut self, position: Position) {
        if self.end < position {
            record::put_skip(&mut self.records, &self.skipped_clock, self.end, position);
            self.skipped_clock.clear();
            self.end = position;
        }
    }

    /// Ends the batch at `to`, and begins the next. Returns its records, and its length in the log.
    pub fn finish(&mut self, to: Position) -> (Vec<u8>, usize) {
        self.skip_to(to);
        (mem::take(&mut self.records), mem::take(&mut self.log_len))
    }
}
