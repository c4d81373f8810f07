//! Notices that a file which is open is no longer the one at its path.
//!
//! Writes and syncs go on succeeding after a file has been deleted or renamed, but a restart would
//! not find what they wrote.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Where an open file must stay.
#[derive(Debug)]
pub(crate) struct ExpectedFile {
    path: PathBuf,
    id: (u64, u64),
}

fn id(about: &Metadata) -> (u64, u64) {
    (about.dev(), about.ino())
}

impl ExpectedFile {
    /// `file` must stay open, or another file could be given its inode number.
    pub fn new(file: &File, path: &Path) -> io::Result<Self> {
        Ok(Self { path: std::path::absolute(path)?, id: id(&file.metadata()?) })
    }

    /// Fails unless the file is at its path, and has at least `min_len` bytes.
    pub fn check(&self, min_len: u64) -> io::Result<()> {
        let change = match self.path.metadata() {
            Ok(about) if id(&about) != self.id => "replaced",
            Ok(about) if about.len() < min_len => "cut short",
            Ok(_) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => "moved or removed",
            Err(error) => return Err(error),
        };
        Err(io::Error::other(format!("{:?} has been {change} while it was in use", self.path)))
    }
}
