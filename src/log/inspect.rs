//! Reads a ring's files without locking or changing them, so also while the ring is in use.

use std::fs::File;
use std::io;
use std::ops::RangeInclusive;
use std::path::Path;

use super::header::RECORDS_AT;
use super::recovery::Contents;
use super::registry::Registry;
use super::{Registered, RingError, dir};
use crate::wire::record::{Records, intact_prefix};
use crate::wire::{Op, Ops, Position, Seq};

/// How often a scan begins again because the ring has lapped it.
const ATTEMPTS: usize = 5;

/// What a ring's files hold, from [`Ring::inspect`](crate::Ring::inspect).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inspection {
    /// The producer, unless the ring has never been used.
    pub producer: Option<String>,
    /// Whether it is a relay's copy.
    pub is_copy: bool,
    /// Whether it belongs to a member of a replica set.
    pub is_member: bool,
    /// Its size in bytes.
    pub capacity: u64,
    /// The bytes that the retained records take.
    pub used: u64,
    /// The position before the first retained op.
    pub base: Position,
    /// The last position in the synced file.
    pub synced: Position,
    /// The last position in either file. A torn end lies beyond it, and is not damage.
    pub head: Position,
    /// Where each retained epoch begins, oldest first.
    pub epochs: Vec<Position>,
    /// The registered consumers, by name, as of the last stored header, which has only their
    /// durable positions.
    pub consumers: Vec<Registered>,
    /// How far a later origin has been seen to get.
    pub superseded: Option<Position>,
    /// The synced ops that cannot be read from either file.
    pub damage: Option<RangeInclusive<Seq>>,
    /// The first synced op that only `ring.mapped` has intact. Opening the ring mends that.
    pub mendable: Option<Seq>,
}

pub(super) fn inspect(dir: &Path) -> Result<Inspection, RingError> {
    read(dir, &mut |_, _, _| Ok(()))
}

/// Shows `visit` each op after `seq`, and each only once, even if the scan has to begin again.
pub(super) fn export(
    dir: &Path,
    mut seq: Seq,
    mut visit: impl FnMut(Op<'_>) -> io::Result<()>,
) -> Result<Inspection, RingError> {
    read(dir, &mut |producer, records, from| {
        let records = Records::new(&records[..intact_prefix(records, from).0], from);
        for op in Ops::new(producer, records) {
            if op.seq() > seq {
                seq = op.seq();
                visit(op)?;
            }
        }
        Ok(())
    })
}

type Visit<'a> = dyn FnMut(&str, &[u8], Position) -> io::Result<()> + 'a;

fn read(dir: &Path, visit: &mut Visit<'_>) -> Result<Inspection, RingError> {
    dir::require(dir)?;
    let failed = |error| RingError::Io { action: format!("read the ring in {dir:?}"), error };
    let synced = File::open(dir.join(dir::SYNCED)).map_err(failed)?;
    let capacity = dir::read_capacity(dir, &synced)?;
    // Opening the ring would make this file anew if it were missing or short.
    let mapped = File::open(dir.join(dir::MAPPED))
        .ok()
        .filter(|file| file.metadata().is_ok_and(|about| about.len() >= capacity));
    for _ in 0..ATTEMPTS {
        let header = dir::read_header(dir, &synced)?;
        let (producer, mut contents) =
            (header.producer.as_deref(), Contents::empty(&header, capacity));
        let mut visit =
            |_, records: &[u8], from| visit(producer.unwrap_or_default(), records, from);
        let mut mendable = None;
        loop {
            contents
                .scan_file(&synced, RECORDS_AT, capacity as usize, &mut visit)
                .map_err(failed)?;
            let (Some((first, _)), Some(mapped)) = (contents.damage(&header), &mapped) else {
                break;
            };
            let before = contents.head;
            contents.limit = header.synced.position;
            contents.scan_file(mapped, 0, capacity as usize, &mut visit).map_err(failed)?;
            contents.limit = Position::END;
            if contents.head == before {
                break;
            }
            mendable.get_or_insert(first);
        }
        let (damage, synced_to) = (contents.damage(&header), contents.head.position);
        let is_flawed = damage.is_some() || mendable.is_some();
        if is_flawed && dir::read_header(dir, &synced)?.tail != header.tail {
            continue;
        }
        if let Some(mapped) = &mapped {
            contents.scan_file(mapped, 0, capacity as usize, &mut visit).map_err(failed)?;
        }
        return Ok(Inspection {
            producer: producer.map(String::from),
            is_copy: header.is_copy && header.membership.is_none(),
            is_member: header.membership.is_some(),
            capacity,
            used: contents.head.offset - header.tail.offset,
            base: contents.base(),
            synced: synced_to,
            head: contents.head.position,
            epochs: contents.openings.iter().map(|opening| opening.start()).collect(),
            consumers: Registry::from_stored(&header.consumers)
                .describe(contents.head.position.seq),
            superseded: header.superseded,
            damage: damage.map(|(first, last)| first..=last),
            mendable,
        });
    }
    Err(RingError::Locked(dir.into()))
}
