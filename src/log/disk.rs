//! The synced file, as recovery and the syncer see it.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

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
