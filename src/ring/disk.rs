//! The synced file, as recovery and the syncer see it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::dir::{MAPPED, SYNCED};
use super::header::{RECORDS_AT, encode_label};
use crate::base::file::ExpectedFile;

/// Storage that may lose, at a power cut, whatever was written since the last sync.
pub(crate) trait Disk: Send + Sync {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()>;
    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;

    /// Keeps a copy of a sealed header somewhere else, in case this storage is lost as a whole.
    fn back_up_header(&self, _sealed: &[u8]) {}
}

impl Disk for File {
    fn read_at(&self, buf: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_exact_at(buf, offset)
    }

    fn write_at(&self, bytes: &[u8], offset: u64) -> io::Result<()> {
        self.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_data()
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
        self.synced.write_all_at(bytes, offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.synced.sync_data().and_then(|()| self.check())
    }

    /// The copy follows the records of the mapped file. Its space is not allocated in advance, so a
    /// full disk leaves the ring without one, which is better than with a stale one.
    fn back_up_header(&self, sealed: &[u8]) {
        let copy = [&encode_label(self.capacity), sealed].concat();
        if self.mapped.write_all_at(&copy, self.capacity).is_err() {
            let _ = self.mapped.set_len(self.capacity);
        }
    }
}
