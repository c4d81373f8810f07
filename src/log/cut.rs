//! Moves a member's head while its log runs, without reading the ring again.
//!
//! Recovery prefers the synced file, so old records there would hide the new ones that replace them in
//! the mapping. A cut therefore has two steps. The syncer first ends the synced file at the cut, and
//! then rests until the writer has moved its head there.

use std::io;

use super::cursor::Cursor;
use super::disk::Disk;
use super::header::{Header, RECORDS_AT};
use crate::wire::record::HEADER_LEN;
use crate::wire::{Clock, Epoch};

#[derive(Clone)]
pub(super) struct Cut {
    /// The new head.
    pub head: Cursor,
    pub kind: CutKind,
    /// Whether the syncer has done its part.
    pub is_stored: bool,
}

#[derive(Clone)]
pub(super) enum CutKind {
    /// It drops this many bytes of records that were never released.
    Rewind(u64),
    /// It drops every record. The ring goes on in its next lap, after ops that depend on this.
    Restart(Clock),
}

impl Cut {
    /// Makes a header say what is true after the cut.
    pub fn apply_to(&self, header: &mut Header) {
        match &self.kind {
            CutKind::Rewind(len) => {
                header.synced = std::cmp::min_by_key(header.synced, self.head, |it| it.offset);
                header.membership.iter_mut().for_each(|membership| membership.cut_len += len);
            }
            CutKind::Restart(clock) => {
                header.tail = self.head;
                header.synced = self.head;
                header.tail_clock = clock.clone();
                header.birth = Epoch::default();
            }
        }
    }

    /// Spoils the record at the new head. The header goes first, or a crash would leave what looks like damage.
    pub fn blank(&self, disk: &dyn Disk, capacity: u64) -> io::Result<()> {
        let index = self.head.offset % capacity;
        let len = (capacity - index).min(HEADER_LEN as u64);
        disk.write_at(&[0; HEADER_LEN][..len as usize], RECORDS_AT + index)?;
        disk.sync()
    }
}
