//! Notices that a file which is open is no longer the one at its path.
//!
//! Writes and syncs go on succeeding after a file has been deleted or renamed, but a restart would
//! not find what they wrote.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Statx, StatxFlags, statx};
use rustix::io::Errno;

/// Asking for a file's times too would make Linux store finer ones at its next write, which slows every sync.
const WANTED: StatxFlags = StatxFlags::INO.union(StatxFlags::SIZE);

/// Where an open file must stay.
#[derive(Debug)]
pub(crate) struct ExpectedFile {
    path: PathBuf,
    id: (u32, u32, u64),
}

fn id(about: &Statx) -> (u32, u32, u64) {
    (about.stx_dev_major, about.stx_dev_minor, about.stx_ino)
}

impl ExpectedFile {
    /// `file` must stay open, or another file could be given its inode number.
    pub fn new(file: &File, path: &Path) -> io::Result<Self> {
        let about = statx(file, "", AtFlags::EMPTY_PATH, WANTED)?;
        Ok(Self { path: std::path::absolute(path)?, id: id(&about) })
    }

    /// Fails unless the file is at its path, and has at least `min_len` bytes.
    pub fn check(&self, min_len: u64) -> io::Result<()> {
        let change = match statx(CWD, &self.path, AtFlags::empty(), WANTED) {
            Ok(about) if id(&about) != self.id => "replaced",
            Ok(about) if about.stx_size < min_len => "cut short",
            Ok(_) => return Ok(()),
            Err(Errno::NOENT) => "moved or removed",
            Err(error) => return Err(error.into()),
        };
        Err(io::Error::other(format!("{:?} has been {change} while it was in use", self.path)))
    }
}
