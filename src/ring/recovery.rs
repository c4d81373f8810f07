//! Finds a ring's head by scanning from its tail.
//!
//! | the record at the cursor is intact in | then |
//! | --- | --- |
//! | the synced file | take it, and mend the mapping if that differs |
//! | neither file, or only the mapping, below the header's synced mark | damage |
//! | only the mapping | take it and go on there: the process died before syncing it |
//! | neither file | this is the head: the rest was never appended, or lost with the power |

use std::io;

use super::disk::Disk;
use super::header::{Header, RECORDS_AT};
use super::index::{Cursor, Index};
use crate::wire::record::{HEADER_LEN, Kind, MAX_LEN, Record};
use crate::wire::{Opening, Seq};

/// What lies between the tail and the head.
pub(super) struct Contents {
    pub index: Index,
    pub openings: Vec<Opening>,
    pub head: Cursor,
}

pub(super) enum Failure {
    Io(io::Error),
    Damaged { first: Seq, last: Seq },
}

impl Contents {
    pub fn empty(header: &Header, capacity: u64) -> Self {
        let index = Index::new(header.tail, header.tail_clock.clone(), capacity);
        Self { index, openings: Vec::new(), head: header.tail }
    }

    /// Leaves every recovered record in `mapped`. The synced file is only read.
    pub fn recover(header: &Header, disk: &dyn Disk, mapped: &mut [u8]) -> Result<Self, Failure> {
        let mut contents = Self::empty(header, mapped.len() as u64);
        contents.scan_synced(disk, mapped).map_err(Failure::Io)?;
        if contents.head.offset < header.synced.offset {
            let first = contents.head.position.seq.plus(1);
            return Err(Failure::Damaged { first, last: header.synced.position.seq.max(first) });
        }
        loop {
            let index = contents.head_index(mapped);
            if contents.scan(&mapped[index..], mapped.len() - index, mapped.len()) == 0 {
                return Ok(contents);
            }
        }
    }

    fn scan_synced(&mut self, disk: &dyn Disk, mapped: &mut [u8]) -> io::Result<()> {
        const CHUNK_LEN: usize = 1 << 20;
        let (mut chunk, mut chunk_len) = (Vec::new(), CHUNK_LEN);
        loop {
            let index = self.head_index(mapped);
            let lap_left = mapped.len() - index;
            chunk.resize(chunk_len.min(lap_left), 0);
            disk.read_at(&mut chunk, RECORDS_AT + index as u64)?;
            let len = self.scan(&chunk, lap_left, mapped.len()).min(chunk.len());
            if len == 0 {
                // Either the end, or a record that is longer than the chunk.
                let claimed = Record::claimed_len(&chunk).filter(|&len| len <= MAX_LEN);
                match claimed {
                    Some(len) if len > chunk.len() && len <= lap_left => chunk_len = len,
                    _ => return Ok(()),
                }
                continue;
            }
            chunk_len = CHUNK_LEN;
            // Writing equal bytes would only give the kernel pages to write back.
            if mapped[index..index + len] != chunk[..len] {
                mapped[index..index + len].copy_from_slice(&chunk[..len]);
            }
        }
    }

    fn head_index(&self, mapped: &[u8]) -> usize {
        (self.head.offset % mapped.len() as u64) as usize
    }

    /// Moves the head over the intact records that begin `bytes`. Returns how far it moved.
    fn scan(&mut self, bytes: &[u8], lap_left: usize, capacity: usize) -> usize {
        let end = self.index.tail.offset + capacity as u64;
        let mut len = 0;
        while len < lap_left {
            let record = bytes.get(len..).and_then(|rest| Record::parse(rest, self.head.position));
            let record = record.filter(Record::is_intact);
            let next = match &record {
                Some(record) => self.head.past(record, lap_left - len),
                // Too short for a pad, so no writer can use it.
                None if lap_left - len < HEADER_LEN => {
                    Cursor { offset: self.head.offset + (lap_left - len) as u64, ..self.head }
                }
                None => break,
            };
            if next.offset > end {
                break;
            }
            record.iter().for_each(|record| self.index.note(self.head.offset, record));
            if record.is_some_and(|record| record.kind == Kind::Epoch) {
                self.openings
                    .push(Opening { epoch: next.position.epoch, parent: self.head.position });
            }
            len += (next.offset - self.head.offset) as usize;
            self.head = next;
            self.index.mark(next);
        }
        len
    }
}
