//! Finds a ring's head by scanning from its tail.
//!
//! | the record at the cursor is intact in | then |
//! | --- | --- |
//! | the synced file | take it, and mend the mapping if that differs |
//! | only the mapping, below the header's synced mark | take it, and mend the synced file |
//! | neither file, below that mark | damage |
//! | only the mapping | take it and go on there: the process died before syncing it |
//! | neither file | this is the head: the rest was never appended, or lost with the power |

use std::{io, thread};

use super::cursor::Cursor;
use super::dir::{MAPPED, SYNCED};
use super::disk::Disk;
use super::header::{Header, RECORDS_AT};
use super::indexer::Indexer;
use crate::wire::record::{HEADER_LEN, Kind, MAX_LEN, Record};
use crate::wire::{Opening, Position, Seq};

const CHUNK_LEN: usize = 256 << 10;

/// What lies between the tail and the head.
pub(super) struct Contents {
    pub indexer: Indexer,
    pub tail: Cursor,
    /// Where a relay's copy began, if that was not at the start.
    pub began: Position,
    /// When the last record was appended.
    pub last_appended_us: u64,
    pub openings: Vec<Opening>,
    pub head: Cursor,
    /// A scan passes no record that ends beyond this.
    pub limit: Position,
    /// The damage that recovery has met, and what it did about it.
    pub repairs: Vec<String>,
}

pub(super) enum RecoveryError {
    Io(io::Error),
    Damaged { first: Seq, last: Seq },
}

impl Contents {
    pub fn empty(header: &Header, capacity: u64) -> Self {
        Self {
            indexer: Indexer::new(header.tail, header.tail_clock.clone(), capacity),
            tail: header.tail,
            began: Position::START,
            last_appended_us: 0,
            openings: Vec::new(),
            head: header.tail,
            limit: Position::END,
            repairs: Vec::new(),
        }
    }

    /// Leaves every record up to `limit` in `mapped`, and those below the synced mark in the synced file too.
    pub fn recover(
        header: &Header,
        disk: &dyn Disk,
        mapped: &mut [u8],
        limit: Position,
    ) -> Result<Self, RecoveryError> {
        let capacity = mapped.len();
        let empty = || Self { limit, ..Self::empty(header, capacity as u64) };
        let mut contents = empty();
        if !contents.scan_agreed(header, disk, mapped) {
            contents = empty();
        }
        contents.scan_synced(header, disk, mapped).map_err(RecoveryError::Io)?;
        if let Some((first, last)) = contents.damage(header).filter(|_| limit == Position::END) {
            return Err(RecoveryError::Damaged { first, last });
        }
        loop {
            let index = contents.head_index(capacity);
            if contents.scan(&mapped[index..], capacity - index, capacity) == 0 {
                contents.note_broken_end(&mapped[index..]);
                return Ok(contents);
            }
        }
    }

    /// Moves the head through the synced file, and mends each file where only the other is intact.
    fn scan_synced(
        &mut self,
        header: &Header,
        disk: &dyn Disk,
        mapped: &mut [u8],
    ) -> io::Result<()> {
        let (capacity, mut first_mended, mut is_mapping_mended) = (mapped.len(), None, false);
        loop {
            self.scan_file(disk, RECORDS_AT, capacity, |index, records, _| {
                // Writing equal bytes would only give the kernel pages to write back.
                let place = &mut mapped[index..index + records.len()];
                if place != records {
                    place.copy_from_slice(records);
                    is_mapping_mended = true;
                }
                Ok(())
            })?;
            let Some((first, _)) = self.damage(header) else { break };
            let (index, missing) =
                (self.head_index(capacity), header.synced.offset - self.head.offset);
            let lap_left = capacity - index;
            let records = &mapped[index..][..missing.min(lap_left as u64) as usize];
            let len = self.scan(records, lap_left, capacity).min(records.len());
            if len == 0 {
                break;
            }
            disk.write_at(&records[..len], RECORDS_AT + index as u64)?;
            first_mended.get_or_insert(first);
        }
        if is_mapping_mended {
            self.repairs.push(format!(
                "{MAPPED} has been mended from {SYNCED}, after damage or a power loss; any ops after op {} had their only copy there",
                self.head.position.seq
            ));
        }
        let Some(first) = first_mended else { return Ok(()) };
        self.repairs
            .push(format!("{SYNCED} was damaged at op {first}, and has been mended from {MAPPED}"));
        disk.sync()
    }

    /// A kill tears only the last record. So if the one after the head is intact, ops have been lost
    /// in another way, and the mapping had their only copy.
    fn note_broken_end(&mut self, rest: &[u8]) {
        let broken = Position { seq: self.head.position.seq.plus(1), ..self.head.position };
        let next =
            Record::claimed_len(rest).and_then(|len| Record::parse(rest.get(len..)?, broken));
        if self.limit == Position::END && next.is_some_and(|next| next.is_intact()) {
            self.repairs.push(format!(
                "damage or a power loss has spoilt op {}, which was not synced yet: it and the ops after it are lost",
                broken.seq
            ));
        }
    }

    /// The quick way over what the header vouches for: one thread checks the records in the mapping,
    /// while another compares that with the synced file. Returns whether the two agree.
    fn scan_agreed(&mut self, header: &Header, disk: &dyn Disk, mapped: &[u8]) -> bool {
        let capacity = mapped.len();
        let (start, len) = (
            self.head_index(capacity),
            (header.synced.offset - header.tail.offset).min(capacity as u64) as usize,
        );
        let laps = [start..capacity.min(start + len), 0..(start + len).saturating_sub(capacity)];
        let compare = || {
            let mut chunk = vec![0; CHUNK_LEN.min(len)];
            let mut parts = laps.iter().flat_map(|lap| {
                (lap.start..).step_by(CHUNK_LEN).zip(mapped[lap.clone()].chunks(CHUNK_LEN))
            });
            parts.all(|(index, part)| {
                let chunk = &mut chunk[..part.len()];
                disk.read_at(chunk, RECORDS_AT + index as u64).is_ok() && chunk == part
            })
        };
        thread::scope(|scope| {
            let helper = (len > CHUNK_LEN)
                .then(|| thread::Builder::new().spawn_scoped(scope, compare).ok())
                .flatten();
            let is_whole = laps.iter().all(|lap| {
                lap.is_empty()
                    || self.scan(&mapped[lap.clone()], capacity - lap.start, capacity) >= lap.len()
            });
            helper.map_or_else(compare, |helper| helper.join().unwrap_or(false)) && is_whole
        })
    }

    /// The synced ops that a scan of the synced file has not reached.
    pub fn damage(&self, header: &Header) -> Option<(Seq, Seq)> {
        let first = self.head.position.seq.plus(1);
        (self.head.offset < header.synced.offset)
            .then(|| (first, header.synced.position.seq.max(first)))
    }

    /// Moves the head through a file whose records begin at `records_at`. `visit` is given each run of
    /// them, after its place in the lap, and the position before it. A run may end with a pad.
    pub fn scan_file(
        &mut self,
        disk: &dyn Disk,
        records_at: u64,
        capacity: usize,
        mut visit: impl FnMut(usize, &[u8], Position) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut chunk, mut chunk_len) = (Vec::new(), CHUNK_LEN);
        loop {
            let (index, from) = (self.head_index(capacity), self.head.position);
            let lap_left = capacity - index;
            chunk.resize(chunk_len.min(lap_left), 0);
            disk.read_at(&mut chunk, records_at + index as u64)?;
            let len = self.scan(&chunk, lap_left, capacity).min(chunk.len());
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
            visit(index, &chunk[..len], from)?;
        }
    }

    /// The lowest position that can be served from.
    pub fn base(&self) -> Position {
        self.tail.position.max(self.began)
    }

    pub fn head_index(&self, capacity: usize) -> usize {
        (self.head.offset % capacity as u64) as usize
    }

    /// Moves the head over the intact records that begin `bytes`. Returns how far it moved.
    pub fn scan(&mut self, bytes: &[u8], lap_left: usize, capacity: usize) -> usize {
        let end = self.tail.offset + capacity as u64;
        let (mut len, mut head) = (0, self.head);
        while lap_left - len >= HEADER_LEN
            && let Some(record) = Record::parse(&bytes[len.min(bytes.len())..], head.position)
            && record.is_intact()
            && let next = head.past(&record, lap_left - len)
            && next.offset <= end
            && next.position <= self.limit
        {
            if !record.clock.is_empty() {
                self.indexer.note_clock(head.offset..next.offset, record.clock);
            }
            match record.kind {
                Kind::Epoch => {
                    self.openings
                        .push(Opening { epoch: next.position.epoch, parent: head.position });
                }
                Kind::Skip => self.began = record.after,
                _ => {}
            }
            self.last_appended_us = self.last_appended_us.max(record.appended_us());
            self.indexer.note_boundary(next, self.last_appended_us);
            len += (next.offset - head.offset) as usize;
            head = next;
        }
        // Too short for a pad, so no writer can use it.
        let lap_end = head.offset + (lap_left - len) as u64;
        if lap_left - len < HEADER_LEN && lap_end <= end && head.position <= self.limit {
            (len, head.offset) = (lap_left, lap_end);
            self.indexer.note_boundary(head, self.last_appended_us);
        }
        self.head = head;
        len
    }
}
