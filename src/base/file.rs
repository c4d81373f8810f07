//! Notices that a file which is open is no longer the one at its path.
//!
//! Writes and syncs go on succeeding after a file has been deleted or renamed, but a restart would
//! not find what they wrote.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use crate::sys::file::{self, FileId};

/// Where an open file must stay.
#[derive(Debug)]
pub(crate) struct ExpectedFile {
    path: PathBuf,
    id: FileId,
}

impl ExpectedFile {
    /// `file` must stay open, or another file could be given its inode number.
    pub fn new(file: &File, path: &Path) -> io::Result<Self> {
        Ok(Self { path: std::path::absolute(path)?, id: file::id(file)? })
    }

    /// Fails unless the file is at its path, and has at least `min_len` bytes.
    pub fn check(&self, min_len: u64) -> io::Result<()> {
        let change = match file::id_and_len(&self.path) {
            Ok((id, _)) if id != self.id => "replaced",
            Ok((_, len)) if len < min_len => "cut short",
            Ok(_) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::NotFound => "moved or removed",
            Err(error) => return Err(error),
        };
        Err(io::Error::other(format!("{:?} has been {change} while it was in use", self.path)))
    }
}
