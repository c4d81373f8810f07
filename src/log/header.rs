//! What a ring stores besides records, and where in its synced file.
//!
//! The file holds a label that never changes, two slots for the header, and then the records. A
//! header goes to one slot and is synced, so a torn write leaves the header before in the other. It
//! is then mirrored in that other slot, so damage to either loses nothing.

use std::io;

use super::Bookmark;
use super::cursor::Cursor;
use super::disk::Disk;
use super::membership::Membership;
use super::registry::{MAX_CONSUMERS, StoredRegistration};
use crate::wire::{
    Clock, Epoch, Field, MAX_CLOCK, Malformed, Name, Position, SetRecord, fields, seal, unseal,
};

pub(super) const MAGIC: &[u8; 8] = b"oncering";
pub(super) const VERSION: u32 = 1;

pub(super) const MIN_CAPACITY: u64 = 4 << 10;
pub(super) const MAX_CAPACITY: u64 = 1 << 40;

const LABEL_LEN: u64 = 4096;
const SLOT_LEN: u64 = 1152 << 10;
const _: () = assert!(
    SLOT_LEN as usize
        >= 1024
            + Bookmark::MAX_LEN
            + SetRecord::MAX_LEN
            + MAX_CLOCK
            + MAX_CONSUMERS * (256 + 45 + 8)
);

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
    /// Whether it is a relay's copy of that producer.
    pub is_copy: bool,
    /// The term of its next opening, if it has been promoted.
    pub term: u32,
    /// How far a later origin has been seen to get. It is not opened as an origin again, unless it is promoted.
    pub superseded: Option<Position>,
    /// The last epoch that a copy had as the origin. It may end with ops that were never released, so
    /// the copy releases nothing until it has entered a later epoch or been cut back.
    pub demoted: Option<Epoch>,
    pub birth: Epoch,
    pub tail: Cursor,
    /// What the ops below the tail depend on.
    pub tail_clock: Clock,
    /// Everything below was synced before this header was written.
    pub synced: Cursor,
    pub consumers: Vec<StoredRegistration>,
    /// Whether its writer mirrors headers. The first release did not.
    pub is_mirrored: bool,
    pub bookmark: Option<Bookmark>,
    /// The XXH3 of each standby's name. The names themselves are among `consumers`.
    pub standbys: Vec<u64>,
    /// A member of a replica set is stored as a copy, so that no earlier release opens it as an origin.
    pub membership: Option<Membership>,
}
fields!(Header {
    generation,
    producer,
    is_copy,
    term,
    superseded,
    demoted,
    birth,
    tail,
    tail_clock,
    synced,
    consumers
} added { is_mirrored, bookmark, standbys, membership });

impl Header {
    /// The latest intact header.
    pub fn read(disk: &dyn Disk) -> io::Result<Option<Self>> {
        Ok(Self::read_slots(disk)?.into_iter().flatten().max_by_key(|header| header.generation))
    }

    /// The header in each slot, if it is intact.
    pub fn read_slots(disk: &dyn Disk) -> io::Result<[Option<Self>; 2]> {
        let read = |at| {
            let mut len = [0; 4];
            disk.read_at(&mut len, at)?;
            let mut slot = vec![0; SLOT_LEN.min(8 + u64::from(u32::from_le_bytes(len))) as usize];
            disk.read_at(&mut slot, at).map(|()| unseal(&mut &slot[..]).ok())
        };
        Ok([read(slot_at(0))?, read(slot_at(1))?])
    }

    /// Whether its numbers are in order, and far enough from overflow for any ring's lifetime.
    pub fn is_plausible(&self) -> bool {
        self.tail.offset <= self.synced.offset
            && self.synced.offset.max(self.generation) < 1 << 63
            && self.consumers.len() <= MAX_CONSUMERS
            && self.membership.as_ref().is_none_or(Membership::is_plausible)
    }

    /// Writes it, syncs the file, and mirrors it. The previous generation must have been synced.
    pub fn store(&self, disk: &dyn Disk) -> io::Result<()> {
        let sealed = self.sealed();
        disk.write_at(&sealed, slot_at(self.generation))?;
        disk.sync()?;
        self.mirror_sealed(&sealed, disk)
    }

    /// The previous generation must have been synced.
    pub fn write(&self, disk: &dyn Disk) -> io::Result<()> {
        disk.write_at(&self.sealed(), slot_at(self.generation))
    }

    /// Copies it over the previous generation, once it has been synced and before it is acted on.
    pub fn mirror(&self, disk: &dyn Disk) -> io::Result<()> {
        self.mirror_sealed(&self.sealed(), disk)
    }

    fn mirror_sealed(&self, sealed: &[u8], disk: &dyn Disk) -> io::Result<()> {
        disk.back_up_header(sealed);
        disk.write_at(sealed, slot_at(self.generation + 1))
    }

    fn sealed(&self) -> Vec<u8> {
        let mut sealed = Vec::new();
        seal(self, &mut sealed);
        sealed
    }
}

fn slot_at(generation: u64) -> u64 {
    LABEL_LEN + generation % 2 * SLOT_LEN
}

/// How a header names a standby.
pub(super) fn hash_standby(name: &Name) -> u64 {
    xxhash_rust::xxh3::xxh3_64(name.as_bytes())
}
