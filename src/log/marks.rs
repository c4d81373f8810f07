//! A sparse index of record boundaries, which the writer fills and readers search without a lock.
//!
//! The offsets are divided into strides. Mark `n` is the first boundary at or after offset `n * stride`.
//! Its cell is written before the head passes that offset, and is reused more than a lap later. So a
//! reader that holds a lease finds every mark between its lease and the head complete and unchanging.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::cursor::Cursor;
use crate::wire::{Epoch, Position, Seq};

const MAX_MARKS: u64 = 1 << 18;

#[derive(Clone, Copy)]
pub(super) struct Mark {
    pub cursor: Cursor,
    /// When the last record before it was appended. With this, a search by time reads no record.
    pub previous_us: u64,
}

pub(super) struct Marks {
    stride: u64,
    cells: Box<[[AtomicU64; 5]]>,
}

impl Marks {
    pub fn new(capacity: u64) -> Self {
        let stride = (capacity / 16).min(16 << 10).max(capacity / MAX_MARKS);
        Self { stride, cells: (0..capacity / stride + 2).map(|_| Default::default()).collect() }
    }

    pub fn stride(&self) -> u64 {
        self.stride
    }

    fn cell(&self, number: u64) -> &[AtomicU64; 5] {
        &self.cells[(number % self.cells.len() as u64) as usize]
    }

    pub fn set(&self, number: u64, Mark { cursor, previous_us }: Mark) {
        let Position { epoch, seq } = cursor.position;
        let words = [cursor.offset, epoch.term.into(), epoch.ordinal, seq.0, previous_us];
        self.cell(number).iter().zip(words).for_each(|(cell, word)| cell.store(word, Relaxed));
    }

    pub fn get(&self, number: u64) -> Mark {
        let [offset, term, ordinal, seq, previous_us] =
            self.cell(number).each_ref().map(|cell| cell.load(Relaxed));
        let position = Position { epoch: Epoch { term: term as u32, ordinal }, seq: Seq(seq) };
        Mark { cursor: Cursor { offset, position }, previous_us }
    }

    /// The last mark that passes `test`, of those whose strides begin after `from` and by `to`.
    /// The test must fail from some mark onwards.
    pub fn last(&self, from: u64, to: u64, test: impl Fn(Mark) -> bool) -> Option<Mark> {
        let (mut low, mut high) = (from / self.stride + 1, to / self.stride + 1);
        let mut found = None;
        while low < high {
            let middle = low.midpoint(high);
            let mark = self.get(middle);
            if test(mark) {
                found = Some(mark);
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        found
    }
}
