//! A ring's directory: its two files, their lock and their allocation.
//!
//! Appends go to `mapped`, which outlives the process but is never synced, because each sync of a
//! mapping makes the next lap fault on every page. The syncer copies from there to `synced`.
//!
//! `synced` gets its name last, so a directory without it holds no ops, whatever else is there.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::RingError;
use super::disk::Disk;
use super::header::{self, BadLabel, Header, MAX_CAPACITY, MIN_CAPACITY, RECORDS_AT};
use super::map::Mapping;
use crate::base::file::ExpectedFile;
use crate::sys::file::{allocate, begin_write_back, unshare};

pub(super) const MAPPED: &str = "ring.mapped";
pub(super) const SYNCED: &str = "ring.synced";
const MISSING: &str = "it is missing, though the ring has been used";
pub(super) const UNFINISHED: &str = "ring.new";
/// A long write is made in pieces, so that the disk takes each while the next is being copied.
const PIECE_LEN: usize = 2 << 20;

/// Locks the ring in `dir`, after making one of `capacity` bytes if there is none.
pub(super) fn open(dir: &Path, capacity: u64) -> Result<(Mapping, RingFiles), RingError> {
    let failed = |capacity| move |error| explain(dir, capacity, error);
    refuse_later_version(dir)?;
    crate::base::dir::create(dir).map_err(failed(capacity))?;
    let mapped = lock(dir)?;

    let path = dir.join(SYNCED);
    let unreadable = |reason| RingError::Unreadable { path: path.clone(), reason };
    if !path.try_exists().map_err(failed(capacity))? {
        if !is_blank(&mapped).map_err(failed(capacity))? {
            return Err(unreadable(MISSING));
        }
        create(dir, &mapped, capacity).map_err(|error| {
            // Give back what was allocated, so that a ring that is too large fills no disk.
            let _ = fs::remove_file(dir.join(UNFINISHED));
            let _ = mapped.set_len(0);
            failed(capacity)(error)
        })?;
    }

    let synced = options().open(&path).map_err(failed(capacity))?;
    let capacity = read_capacity(dir, &synced)?;
    // A copy of the directory may have holes, which a full disk would turn into SIGBUS.
    allocate(&synced, RECORDS_AT + capacity).map_err(failed(capacity))?;
    allocate(&mapped, capacity).map_err(failed(capacity))?;
    unshare(&mapped, capacity).map_err(failed(capacity))?;
    let files = RingFiles::new(dir, synced, capacity).map_err(failed(capacity))?;
    Ok((Mapping::file(mapped, capacity as usize).map_err(failed(capacity))?, files))
}

/// Opens or makes the mapped file, which carries the ring's lock.
pub(super) fn lock(dir: &Path) -> Result<File, RingError> {
    let failed = |error| explain(dir, 0, error);
    let mapped = options().create(true).open(dir.join(MAPPED)).map_err(failed)?;
    match mapped.try_lock() {
        Ok(()) => Ok(mapped),
        Err(TryLockError::WouldBlock) => Err(RingError::Locked(dir.into())),
        Err(TryLockError::Error(error)) => Err(failed(error)),
    }
}

/// Comes before anything is made or locked, as a later version may use other files.
fn refuse_later_version(dir: &Path) -> Result<(), RingError> {
    let path = dir.join(SYNCED);
    let label = path.is_file().then(|| front(&File::open(path)?)).and_then(Result::ok);
    match label.map(|label| header::decode_label(&label)) {
        Some(Err(BadLabel::Version(version))) => {
            Err(RingError::Version { dir: dir.into(), version })
        }
        _ => Ok(()),
    }
}

pub(super) fn require(dir: &Path) -> Result<(), RingError> {
    match dir.join(SYNCED).metadata() {
        Err(_)
            if File::open(dir.join(MAPPED))
                .is_ok_and(|mapped| is_blank(&mapped).is_ok_and(|is_blank| !is_blank)) =>
        {
            Err(RingError::Unreadable { path: dir.join(SYNCED), reason: MISSING })
        }
        Err(error)
            if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) =>
        {
            Err(RingError::Missing(dir.into()))
        }
        Ok(about) if !about.is_file() => Err(RingError::Missing(dir.into())),
        found => found.map(drop).map_err(|error| explain(dir, 0, error)),
    }
}

/// Checks the label and the length of a synced file that has just been opened.
pub(super) fn read_capacity(dir: &Path, synced: &File) -> Result<u64, RingError> {
    let failed = |error| explain(dir, 0, error);
    let unreadable = |reason| RingError::Unreadable { path: dir.join(SYNCED), reason };
    let capacity = match header::decode_label(&front(synced).map_err(failed)?) {
        Ok(capacity) if (MIN_CAPACITY..=MAX_CAPACITY).contains(&capacity) => capacity,
        Ok(_) | Err(BadLabel::Unreadable) => return Err(unreadable("its label is not a ring's")),
        Err(BadLabel::Version(version)) => {
            return Err(RingError::Version { dir: dir.into(), version });
        }
    };
    if synced.metadata().map_err(failed)?.len() < RECORDS_AT + capacity {
        return Err(unreadable("it has been cut short"));
    }
    Ok(capacity)
}

pub(super) fn read_header(dir: &Path, disk: &dyn Disk) -> Result<Header, RingError> {
    let unreadable = |reason| RingError::Unreadable { path: dir.join(SYNCED), reason };
    let slots = Header::read_slots(disk).map_err(|error| explain(dir, 0, error))?;
    let has_both = slots.iter().all(Option::is_some);
    let header = slots.into_iter().flatten().max_by_key(|header| header.generation);
    let header = header.filter(Header::is_plausible);
    let header = header.ok_or_else(|| unreadable("both of its headers are damaged"))?;
    // The header that is left may be the older, and its tail long overwritten. Any record below its
    // synced mark would show that, but it vouches for none.
    if !has_both && !header.is_mirrored && header.tail.offset > 0 && header.tail == header.synced {
        return Err(unreadable("one of its headers is damaged, and the other may be out of date"));
    }
    Ok(header)
}

fn create(dir: &Path, mapped: &File, capacity: u64) -> io::Result<()> {
    let space = rustix::fs::fstatvfs(mapped)?;
    mapped.set_len(0)?;
    let synced = options().create(true).truncate(true).open(dir.join(UNFINISHED))?;
    // Refuse what is hopeless before allocating, which would starve other writers for a moment.
    if space.f_blocks > 0 && space.f_blocks.saturating_mul(space.f_frsize) < 2 * capacity {
        return Err(io::ErrorKind::StorageFull.into());
    }
    allocate(mapped, capacity)?;
    allocate(&synced, RECORDS_AT + capacity)?;
    synced.write_all_at(&header::encode_label(capacity), 0)?;
    Header::default().write(&synced)?;
    synced.sync_all()?;
    fs::rename(dir.join(UNFINISHED), dir.join(SYNCED))?;
    File::open(dir)?.sync_all()
}

pub(super) fn options() -> OpenOptions {
    let mut options = File::options();
    options.read(true).write(true);
    options
}

/// The first bytes of a file that has just been opened.
fn front(file: &File) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(64).read_to_end(&mut bytes)?;
    Ok(bytes)
}

fn is_blank(file: &File) -> io::Result<bool> {
    Ok(front(file)?.iter().all(|&byte| byte == 0))
}

pub(super) fn explain(dir: &Path, capacity: u64, error: io::Error) -> RingError {
    match error.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
            RingError::NoSpace { dir: dir.into(), needed: RECORDS_AT + 2 * capacity }
        }
        _ => RingError::Io { action: format!("open the ring in {dir:?}"), error },
    }
}

/// The files of an open ring. A sync fails unless both are still where a restart will look.
pub(super) struct RingFiles {
    synced: File,
    /// Opened anew, so that it does not keep the ring's lock.
    mapped: File,
    expected_synced: ExpectedFile,
    expected_mapped: ExpectedFile,
    capacity: u64,
}

impl RingFiles {
    pub fn new(dir: &Path, synced: File, capacity: u64) -> io::Result<Self> {
        let mapped = File::options().write(true).open(dir.join(MAPPED))?;
        Ok(Self {
            expected_synced: ExpectedFile::new(&synced, &dir.join(SYNCED))?,
            expected_mapped: ExpectedFile::new(&mapped, &dir.join(MAPPED))?,
            synced,
            mapped,
            capacity,
        })
    }

    fn check(&self) -> io::Result<()> {
        self.expected_synced.check(RECORDS_AT + self.capacity)?;
        self.expected_mapped.check(self.capacity)
    }
}

impl Disk for RingFiles {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.synced.read_exact_at(buf, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        // A write that ends the lap would give a file that was cut short its full length again.
        if offset + bytes.len() as u64 == RECORDS_AT + self.capacity {
            self.check()?;
        }
        for (piece, at) in bytes.chunks(PIECE_LEN).zip((offset..).step_by(PIECE_LEN)) {
            if at > offset {
                begin_write_back(&self.synced);
            }
            self.synced.write_all_at(piece, at)?;
        }
        Ok(())
    }

    /// The files are checked while the disk is at work, so that the check adds little to the wait.
    fn sync(&self) -> io::Result<()> {
        begin_write_back(&self.synced);
        self.check()?;
        self.synced.sync_data()
    }

    /// The copy follows the records of the mapped file. Its space is not allocated in advance, so a
    /// full disk leaves the ring without one, which is better than with a stale one.
    fn back_up_header(&self, sealed: &[u8]) {
        let copy = [&header::encode_label(self.capacity), sealed].concat();
        if self.mapped.write_all_at(&copy, self.capacity).is_err() {
            let _ = self.mapped.set_len(self.capacity);
        }
    }
}
