//! Tells a crash of the process from a loss of unsynced writes.
//!
//! Before unsynced ops are sent, their position is written to a *sent mark*: a file that lives in the machine's
//! memory and not on the ring's volume. A ring that opens with its head at or past the mark has
//! lost nothing that was sent. With a shorter ring or no mark, it has to ask its consumers.
//!
//! A killed process leaves its mark behind. That names its ring, so it can be removed once the ring is gone.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use xxhash_rust::xxh3::xxh3_128;

use super::dir::MAPPED;
use super::map::MappedCounter;
use crate::wire::{Epoch, Position, Seq};

const PREFIX: &str = "oncewire-";

pub(super) struct SentMark {
    path: PathBuf,
    /// Just the seq, so that a kill cannot tear it.
    seq: MappedCounter,
}

fn path(dir: &Path, producer: &str, epoch: Epoch) -> PathBuf {
    dir.join(format!("{PREFIX}{:032x}-{epoch}", xxh3_128(producer.as_bytes())))
}

/// Opens a mark, if this user made it.
fn open_own(path: &Path) -> Option<File> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
    let file = File::options().read(true).custom_flags(flags).open(path).ok()?;
    let about = file.metadata().ok()?;
    (about.is_file() && about.uid() == rustix::process::geteuid().as_raw()).then_some(file)
}

/// The furthest that an epoch's unsynced ops were sent, if this user has a mark of that.
pub(super) fn read(dir: &Path, producer: &str, epoch: Epoch) -> Option<Position> {
    let file = open_own(&path(dir, producer, epoch))?;
    let mut seq = [0; 8];
    file.read_exact_at(&mut seq, 0)
        .ok()
        .map(|()| Position { epoch, seq: Seq(u64::from_le_bytes(seq)) })
}

pub(super) fn remove(dir: &Path, producer: &str, epoch: Epoch) {
    let _ = fs::remove_file(path(dir, producer, epoch));
}

/// Removes the marks that nobody can need: those of rings that are gone, and those of the ring in
/// `opened` other than that of its last epoch.
pub(super) fn remove_stale(dir: &Path, opened: &Path, producer: &str, last: Epoch) {
    let (needed, opened) = (path(dir, producer, last), opened.canonicalize().ok());
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().filter_map(|entry| {
        entry.file_name().as_bytes().starts_with(PREFIX.as_bytes()).then(|| entry.path())
    });
    for path in paths.filter(|path| *path != needed) {
        if let Some(ring) = ring_of_unused(&path)
            && (Some(&ring) == opened.as_ref()
                || matches!(fs::exists(ring.join(MAPPED)), Ok(false)))
        {
            let _ = fs::remove_file(path);
        }
    }
}

/// The directory that a mark names, unless a process holds the mark.
fn ring_of_unused(path: &Path) -> Option<PathBuf> {
    let (file, mut bytes) = (open_own(path)?, Vec::new());
    file.try_lock().ok()?;
    file.take(8 << 10).read_to_end(&mut bytes).ok()?;
    let ring = Path::new(OsStr::from_bytes(bytes.get(8..)?));
    ring.is_absolute().then(|| ring.into())
}

impl SentMark {
    /// Without a mark the next opening merely has to ask, so a failure is not an error.
    pub fn create(dir: &Path, producer: &str, epoch: Epoch, ring: &Path) -> Option<Self> {
        remove(dir, producer, epoch);
        let path = path(dir, producer, epoch);
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path).ok()?;
        let ring = ring.canonicalize().unwrap_or_default();
        let contents = [&[0; 8], ring.as_os_str().as_bytes()].concat();
        let seq = file
            .lock()
            .and_then(|()| file.write_all_at(&contents, 0))
            .and_then(|()| MappedCounter::new(file));
        if seq.is_err() {
            remove(dir, producer, epoch);
        }
        Some(Self { path, seq: seq.ok()? })
    }

    pub fn store(&self, sent: Seq) {
        self.seq.store(sent.0);
    }

    pub fn remove(&self) {
        let _ = fs::remove_file(&self.path);
    }
}
