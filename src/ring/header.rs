//! What a ring stores besides records, and where in its synced file.
//!
//! The file holds a label that never changes, two slots for the header, and then the records. A
//! header goes to the slot that does not hold the latest, so a torn write spoils neither.

use std::io;

use super::disk::Disk;
use super::index::Cursor;
use super::registry::MAX_CONSUMERS;
use crate::wire::{Epoch, Field, Malformed, Name, Position, fields, seal, unseal};

const MAGIC: &[u8; 8] = b"oncering";
pub(super) const VERSION: u32 = 1;

const LABEL_LEN: u64 = 4096;
const SLOT_LEN: u64 = 576 << 10;
const _: () = assert!(SLOT_LEN as usize >= 1024 + MAX_CONSUMERS * (256 + 20));

/// Where the records begin.
pub(super) const RECORDS_AT: u64 = LABEL_LEN + 2 * SLOT_LEN;

/// Why a file's label is not one of ours.
pub(super) enum BadLabel {
    Unreadable,
    Version(u32),
}

pub(super) fn encode_label(capacity: u64) -> Vec<u8> {
    let mut label = MAGIC.to_vec();
    VERSION.put(&mut label);
    seal(&capacity, &mut label);
    label
}

/// The ring's capacity.
pub(super) fn decode_label(label: &[u8]) -> Result<u64, BadLabel> {
    let mut rest = label.strip_prefix(MAGIC).ok_or(BadLabel::Unreadable)?;
    match u32::take(&mut rest) {
        Ok(VERSION) => unseal(&mut rest).map_err(|Malformed| BadLabel::Unreadable),
        Ok(version) => Err(BadLabel::Version(version)),
        Err(Malformed) => Err(BadLabel::Unreadable),
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Header {
    /// Counts the headers written.
    pub generation: u64,
    /// Set when the ring first serves a producer.
    pub producer: Option<Name>,
    pub birth: Epoch,
    pub tail: Cursor,
    /// Everything below was synced before this header was written.
    pub synced: Cursor,
    /// Each registered consumer, with its durable position.
    pub consumers: Vec<(Name, Position)>,
}
fields!(Header { generation, producer, birth, tail, synced, consumers });

impl Header {
    /// The latest intact header.
    pub fn read(disk: &dyn Disk) -> io::Result<Option<Self>> {
        let mut slots = vec![0; 2 * SLOT_LEN as usize];
        disk.read_at(&mut slots, LABEL_LEN)?;
        let headers = slots.chunks(SLOT_LEN as usize).filter_map(|mut slot| unseal(&mut slot).ok());
        Ok(headers.max_by_key(|header: &Self| header.generation))
    }

    /// Whether its numbers are in order, and far enough from overflow for any ring's lifetime.
    pub fn is_plausible(&self) -> bool {
        self.tail.offset <= self.synced.offset
            && self.synced.offset.max(self.generation) < 1 << 63
            && self.consumers.len() <= MAX_CONSUMERS
    }

    /// The previous generation must have been synced.
    pub fn write(&self, disk: &dyn Disk) -> io::Result<()> {
        let mut slot = Vec::new();
        seal(self, &mut slot);
        disk.write_at(&slot, LABEL_LEN + self.generation % 2 * SLOT_LEN)
    }
}
