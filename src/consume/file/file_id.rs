//! The identity of a file, which a rename does not change.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::time::UNIX_EPOCH;

use crate::wire::{fields, micros};

/// Tells a file from the others in its directory, whatever its name. Inode numbers alone are soon reused.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct FileId {
    inode: u64,
    /// Zero if the file system does not say.
    created_us: u64,
}

fields!(FileId { inode, created_us });

impl FileId {
    pub fn of(about: &Metadata) -> Self {
        let created = about.created().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
        Self { inode: about.ino(), created_us: created.map_or(0, micros) }
    }
}
