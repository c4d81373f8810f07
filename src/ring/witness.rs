//! Tells a crash of the process from a loss of unsynced writes.
//!
//! Before unsynced ops are sent, their position is noted in a file that lives in the machine's
//! memory and not on the ring's volume. A ring that opens with its head at or past the note has
//! lost nothing that was sent. With a shorter ring or no note, it has to ask its consumers.

use std::fs::{self, File};

use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, OFlags, fallocate};
use xxhash_rust::xxh3::xxh3_128;

use super::map::Mapping;
use crate::wire::{Epoch, Position, Seq};

const SHARED_MEMORY: &str = "/dev/shm";
const TMPFS_MAGIC: u32 = 0x0102_1994;

pub(super) struct Witness {
    path: PathBuf,
    /// Just the seq, so that a kill cannot tear it.
    note: Mapping,
}

/// The directory for notes, unless a stale one could outlive a power loss there.
pub(super) fn system_dir() -> Option<PathBuf> {
    let is_memory =
        rustix::fs::statfs(SHARED_MEMORY).is_ok_and(|fs| fs.f_type as u32 == TMPFS_MAGIC);
    is_memory.then(|| SHARED_MEMORY.into())
}

fn path(dir: &Path, producer: &str, epoch: Epoch) -> PathBuf {
    dir.join(format!("oncewire-{:032x}-{epoch}", xxh3_128(producer.as_bytes())))
}

/// The furthest that an epoch's unsynced ops were sent, if this user has noted that.
pub(super) fn read(dir: &Path, producer: &str, epoch: Epoch) -> Option<Position> {
    let flags = (OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32;
    let file =
        File::options().read(true).custom_flags(flags).open(path(dir, producer, epoch)).ok()?;
    file.metadata().ok().filter(|about| about.uid() == rustix::process::geteuid().as_raw())?;
    let mut seq = [0; 8];
    file.read_exact_at(&mut seq, 0)
        .ok()
        .map(|()| Position { epoch, seq: Seq(u64::from_le_bytes(seq)) })
}

pub(super) fn remove(dir: &Path, producer: &str, epoch: Epoch) {
    let _ = fs::remove_file(path(dir, producer, epoch));
}

impl Witness {
    /// Without a witness the next opening merely has to ask, so a failure is not an error.
    pub fn create(dir: &Path, producer: &str, epoch: Epoch) -> Option<Self> {
        remove(dir, producer, epoch);
        let path = path(dir, producer, epoch);
        let file =
            File::options().read(true).write(true).create_new(true).mode(0o600).open(&path).ok()?;
        let note = fallocate(&file, FallocateFlags::empty(), 0, 8)
            .ok()
            .and_then(|()| Mapping::file(file, 8).ok());
        if note.is_none() {
            remove(dir, producer, epoch);
        }
        Some(Self { path, note: note? })
    }

    pub fn note(&mut self, sent: Seq) {
        self.note.bytes_mut()[..8].copy_from_slice(&sent.0.to_le_bytes());
    }

    pub fn dismiss(self) {
        let _ = fs::remove_file(self.path);
    }
}
