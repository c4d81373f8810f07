//! Gives a ring that is not running another capacity.
//!
//! The synced file alone holds a whole ring, and opening mends the mapping from it. So a new synced file
//! takes the old one's place in one rename, and a crash at any point leaves one ring or the other.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::Path;

use super::RingError;
use super::cursor::Cursor;
use super::dir::{self, MAPPED, SYNCED, UNFINISHED};
use super::disk::Disk;
use super::header::{self, Header, RECORDS_AT};
use super::store::{Store, StoreParts};
use crate::wire::Position;
use crate::wire::record::{Kind, Record};

pub(super) fn resize(store: Store, capacity: u64) -> Result<(), RingError> {
    let StoreParts { dir, mut mapping, mut header, contents, registry, .. } = store.into_parts();
    let mapped = &*mapping.bytes_mut();
    let records = || retained(mapped, contents.tail, contents.head);

    // A member's tail must not pass what is released. An op that some consumer has must have been.
    let had = registry.consumers.values().map(|known| known.progress.durable).max();
    let freed = registry.freed().min(had.unwrap_or_default());
    // As much room is left as any kind of ring keeps in reserve.
    let (room, mut len) =
        (capacity - capacity / 8, records().map(|(_, bytes)| bytes.len() as u64).sum::<u64>());
    let (mut tail, mut kept) = (contents.tail.position, records().peekable());
    while let Some((record, bytes)) =
        kept.next_if(|(record, _)| len > room && record.after <= freed)
    {
        if record.kind == Kind::Epoch && record.before == Position::START {
            header.birth = record.after.epoch;
        }
        header.tail_clock.fold(record.clock);
        tail = record.after;
        len -= bytes.len() as u64;
    }
    if len > room {
        return Err(RingError::TooSmall { needed: (len * 8).div_ceil(7) });
    }

    // Offsets only ever rise.
    let offset = contents.head.offset.next_multiple_of(capacity);
    header.tail = Cursor { offset, position: tail };
    header.synced = Cursor { offset: offset + len, position: contents.head.position };
    header.is_mirrored = true;
    write_synced_file(&dir, capacity, &header, kept.map(|(_, bytes)| bytes)).map_err(|error| {
        let _ = fs::remove_file(dir.join(UNFINISHED));
        dir::explain(&dir, capacity, error)
    })
}

/// The records between two boundaries, each with its bytes, and with no pads.
fn retained(
    mapped: &[u8],
    mut at: Cursor,
    head: Cursor,
) -> impl Iterator<Item = (Record<'_>, &[u8])> {
    std::iter::from_fn(move || {
        while at.offset < head.offset {
            let lap = &mapped[(at.offset % mapped.len() as u64) as usize..];
            match Record::parse(lap, at.position).filter(|record| record.kind != Kind::Pad) {
                Some(record) => {
                    at = at.past(&record, lap.len());
                    return Some((record, &lap[..record.len()]));
                }
                None => at.offset += lap.len() as u64,
            }
        }
        None
    })
}

fn write_synced_file<'a>(
    dir: &Path,
    capacity: u64,
    header: &Header,
    mut records: impl Iterator<Item = &'a [u8]>,
) -> io::Result<()> {
    let file = dir::options().create(true).truncate(true).open(dir.join(UNFINISHED))?;
    let mapped = dir::options().open(dir.join(MAPPED))?;
    // A ring that is too large for the disk must fail here, while the old one is whole.
    let space = rustix::fs::fstatvfs(&file)?;
    let needed = RECORDS_AT + capacity + capacity.saturating_sub(mapped.metadata()?.len());
    if space.f_blocks > 0 && space.f_bavail.saturating_mul(space.f_frsize) < needed {
        return Err(io::ErrorKind::StorageFull.into());
    }
    crate::sys::file::allocate(&file, RECORDS_AT + capacity)?;
    file.write_at(&header::encode_label(capacity), 0)?;
    let mut out = BufWriter::with_capacity(1 << 20, &file);
    out.seek(SeekFrom::Start(RECORDS_AT))?;
    records.try_for_each(|bytes| out.write_all(bytes))?;
    out.flush()?;
    header.write(&file).and_then(|()| header.mirror(&file))?;
    file.sync_all()?;
    fs::rename(dir.join(UNFINISHED), dir.join(SYNCED))?;
    File::open(dir)?.sync_all()?;
    mapped.set_len(0)
}
