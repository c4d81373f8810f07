//! Lets the partitions of a group share one reading of the log.
//!
//! The first of them to reach a part of the log checks its records and lists them by slot. The others
//! then look only at their own, so an op is read twice in all, and not once for each partition.

use std::collections::BTreeMap;

use super::filtering::FilteredBatch;
use crate::log::{Cursor, LogReader, Span};
use crate::wire::record::{Record, Records, intact_prefix};
use crate::wire::{Cause, Filter, MAX_BATCH, Ops, Position, Seq};

/// The most parts that are kept for partitions that lag. One that is further behind lists its own.
const MAX_PARTS: usize = 128;
/// A shorter part is quicker to read than to list.
const MIN_PART_LEN: usize = 1024;
/// Ends a slot's list.
const NONE: u32 = u32::MAX;

/// The listed parts of one log.
#[derive(Default)]
pub(super) struct SlotIndex {
    /// By the offsets at which they begin.
    parts: BTreeMap<u64, Part>,
    /// The subscriptions whose filters name slots.
    readers: usize,
}

struct Part {
    end: Cursor,
    /// For each record, where it begins within the part, and the seq before it.
    records: Vec<(u32, Seq)>,
    /// For each slot, the first link of its list. A link is a record's number, and the next link.
    first_links: Vec<u32>,
    links: Vec<(u32, u32)>,
    /// A bit for each record that every partition must see, as it has clock entries or is not ops.
    seen_by_all: Vec<u64>,
    readers_left: usize,
}

impl SlotIndex {
    pub fn add_reader(&mut self) {
        self.readers += 1;
    }

    pub fn remove_reader(&mut self) {
        self.readers -= 1;
        if self.readers <= 1 {
            self.parts.clear();
        }
    }

    /// Filters the reader's next records into `batch`. Returns the bytes that it had to look at.
    pub fn filter_next(
        &mut self,
        reader: &mut LogReader,
        batch: &mut FilteredBatch,
    ) -> Result<usize, Cause> {
        let offset = reader.cursor().offset;
        let is_shared = self.readers > 1 && batch.slots().is_some();
        let listed = self.parts.range(..=offset).next_back();
        let listed = listed.filter(|(_, part)| is_shared && offset < part.end.offset);
        let listed = listed.map(|(&start, part)| (start, part.end));
        if let Some((start, end)) = listed
            && let Some(span) = reader.read_to(end)
        {
            let cost = self.filter_listed(start, &span, batch)?;
            reader.advance(span.to);
            return Ok(cost);
        }

        let next_part = self.parts.range(offset + 1..).next().filter(|_| is_shared);
        let max_len = next_part.map_or(u64::MAX, |(start, _)| start - offset).min(MAX_BATCH as u64);
        // After a pad, the next turn may find the records listed.
        let span = reader.read(max_len as usize)?.filter(|span| span.from.offset == offset);
        // Nobody else would ever check a record that a filter leaves out.
        let Some(span) = span.map(check).transpose()? else { return Ok(0) };
        if is_shared && listed.is_none() && span.records.len() >= MIN_PART_LEN {
            if self.parts.len() >= MAX_PARTS {
                self.parts.pop_first();
            }
            self.parts.insert(offset, Part::list(&span, self.readers));
            self.filter_listed(offset, &span, batch)?;
        } else {
            batch.push_all(&span.records, span.from.position);
        }
        reader.advance(span.to);
        Ok(span.records.len())
    }

    fn filter_listed(
        &mut self,
        start: u64,
        span: &Span,
        batch: &mut FilteredBatch,
    ) -> Result<usize, Cause> {
        let part = self.parts.get_mut(&start).expect("the caller has just found it");
        let cost = part.filter((span.from.offset - start) as usize, span, batch)?;
        part.readers_left -= 1;
        if part.readers_left == 0 {
            self.parts.remove(&start);
        }
        Ok(cost)
    }
}

/// Cuts a span back to its intact records, of which there must be one.
pub(super) fn check(mut span: Span) -> Result<Span, Cause> {
    let (len, position, _) = intact_prefix(&span.records, span.from.position);
    if len == 0 {
        return Err(Cause::damage_at(span.from.position.seq.plus(1)));
    }
    span.records.truncate(len);
    span.to = Cursor { offset: span.from.offset + len as u64, position };
    Ok(span)
}

impl Part {
    fn list(span: &Span, readers: usize) -> Self {
        let mut part = Self {
            end: span.to,
            records: Vec::new(),
            first_links: vec![NONE; Filter::SLOTS.into()],
            links: Vec::new(),
            seen_by_all: Vec::new(),
            readers_left: readers,
        };
        let mut at = 0;
        for (number, record) in Records::new(&span.records, span.from.position).enumerate() {
            part.records.push((at as u32, record.before.seq));
            part.seen_by_all.resize(number / 64 + 1, 0);
            if !record.has_ops() || !record.clock.is_empty() {
                set_bit(&mut part.seen_by_all, number);
            }
            let bytes = &span.records[at..at + record.len()];
            for op in Ops::new("", Records::new(bytes, record.before)) {
                let slot = Filter::slot_of(op.key().unwrap_or_default());
                let first = &mut part.first_links[usize::from(slot)];
                let next = std::mem::replace(first, part.links.len() as u32);
                part.links.push((number as u32, next));
            }
            at += record.len();
        }
        part
    }

    /// `span` is the part without its first `passed` bytes. Returns the bytes looked at.
    fn filter(
        &self,
        passed: usize,
        span: &Span,
        batch: &mut FilteredBatch,
    ) -> Result<usize, Cause> {
        let mut wanted = self.seen_by_all.clone();
        for &slot in batch.slots().unwrap_or_default() {
            let mut link = self.first_links[usize::from(slot)];
            while let Some(&(number, next)) = self.links.get(link as usize) {
                set_bit(&mut wanted, number as usize);
                link = next;
            }
        }
        batch.add_log_len(span.records.len());
        let mut cost = size_of_val(&wanted[..]);
        let mut found =
            Vec::with_capacity(wanted.iter().map(|word| word.count_ones() as usize).sum());
        for (word_number, mut word) in wanted.into_iter().enumerate() {
            while word != 0 {
                let bit = word.trailing_zeros();
                word &= word - 1;
                let (at, seq) = self.records[word_number * 64 + bit as usize];
                let is_in_slot = self.seen_by_all[word_number] >> bit & 1 == 0;
                found.extend((at as usize).checked_sub(passed).map(|at| (at, seq, is_in_slot)));
            }
        }
        // The records lie far apart. Touching them all first lets their cache misses overlap.
        let last = span.records.len() - 1;
        let touched =
            found.iter().map(|&(at, ..)| span.records[at] ^ span.records[last.min(at + 64)]);
        std::hint::black_box(touched.fold(0, |sum, byte| sum ^ byte));
        let mut epoch = span.from.position.epoch;
        for (at, seq, is_in_slot) in found {
            let bytes = &span.records[at..];
            let record = Record::parse(bytes, Position { epoch, seq })
                .ok_or(Cause::damage_at(seq.plus(1)))?;
            if is_in_slot {
                batch.push_in_slot(&bytes[..record.len()], &record);
            } else {
                batch.push(&bytes[..record.len()], &record);
            }
            epoch = record.after.epoch;
            cost += record.len();
        }
        Ok(cost)
    }
}

fn set_bit(bits: &mut [u64], number: usize) {
    bits[number / 64] |= 1 << (number % 64);
}
