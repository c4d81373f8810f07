//! The position file: a journal of how long the output was at each commit and each sync.
//!
//! A `Synced` entry stands on its own, and is written only after the output has been synced. The
//! `Written` entries after it may be ahead of the output or torn, so each carries a checksum of the
//! bytes that it speaks for.
//!
//! A large checkpoint is not written whole at each sync. A `SyncedChanges` entry then holds only what
//! has changed since the sync before, and reading folds it into that one.
//!
//! A journal that has lost its end looks just like one that ended sooner, so the last `Synced` entry
//! is also kept in a second file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::file_id::FileId;
use crate::base::file::ExpectedFile;
use crate::consume::Checkpoint;
use crate::wire::{Clock, fields, seal, tagged, unseal};

/// Begins each entry, so that reading can go on after one that is torn. Its last byte is the version.
const MAGIC: &[u8; 8] = b"oncepos\x01";
pub(super) const VERSION: u8 = MAGIC[7];
/// Takes its place in a journal that may have `SyncedChanges` entries. A release that does not know those
/// finds no entry there and refuses the file, where it would otherwise go back to an old sync.
const INCREMENTAL_MAGIC: &[u8; 8] = b"onceinc\x01";
/// A `Synced` entry up to this length is written at every sync.
const SMALL_ENTRY_LEN: u64 = 4096;
/// How much the journal grows beyond its first entry before a sync starts it afresh.
const COMPACT_AT: u64 = 1 << 20;
/// No journal that this code wrote is so long: a commit forces a sync at a quarter of it.
const MAX_LEN: u64 = 64 << 20;

/// A place in the output, and the one in its index that goes with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Lengths {
    pub output: u64,
    pub index: u64,
}

fields!(Lengths { output, index });

/// Which of a series of rotated files an entry speaks of. The first release wrote none of this.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Lineage {
    /// Counts the `Synced` entries, through every rotation.
    pub syncs: u64,
    pub file: FileId,
    /// The positions at which this file began. The ops before them are in earlier files.
    pub began_at: Clock,
}

fields!(Lineage {} added { syncs, file, began_at });

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Entry {
    /// `tail_check` covers the output's last bytes. `is_closed` says that nothing was written after.
    Synced {
        end: Lengths,
        tail_check: u32,
        is_closed: bool,
        checkpoint: Checkpoint,
        lineage: Lineage,
    },
    /// The files have grown by bytes with these checksums, and `changes` are the positions that moved.
    Written { from: Lengths, end: Lengths, checks: (u32, u32), changes: Checkpoint },
    /// What follows `at` is to be replaced by the redo files. It stands on its own too.
    RolledBack { at: Lengths, end: Lengths, checkpoint: Checkpoint, lineage: Lineage },
    /// Sync number `syncs`, as the changes to the one before.
    SyncedChanges { syncs: u64, end: Lengths, tail_check: u32, changes: Checkpoint },
}

tagged!(Entry {
    1 => Synced { end, tail_check, is_closed, checkpoint, lineage },
    2 => Written { from, end, checks, changes },
    3 => RolledBack { at, end, checkpoint, lineage },
    4 => SyncedChanges { syncs, end, tail_check, changes },
});

/// What a journal holds.
pub(super) struct Stored {
    /// The last intact entry that stands on its own, and those that follow it without a break.
    pub entries: Vec<Entry>,
    /// The copy of the last `Synced` entry, if the journal lacks that.
    pub newer_copy: Option<Entry>,
}

pub(super) struct Journal {
    pub path: PathBuf,
    copy_path: PathBuf,
    /// Absent until a `Synced` entry has started the journal afresh.
    files: Option<Files>,
    len: u64,
    /// Whether its entries begin with [`INCREMENTAL_MAGIC`].
    is_incremental: bool,
    /// The length of the last `Synced` entry, and of the copy: that entry and the changes since.
    synced_len: u64,
    copy_len: u64,
}

struct Files {
    journal: File,
    expected: ExpectedFile,
    copy: File,
}

impl Journal {
    pub fn beside(output: &Path) -> Self {
        Self {
            path: output.with_added_extension("position"),
            copy_path: output.with_added_extension("position-copy"),
            files: None,
            len: 0,
            is_incremental: false,
            synced_len: 0,
            copy_len: 0,
        }
    }

    /// The version of the first entry, which is never torn, if it is one that this release does not know.
    pub fn later_version(&self) -> Option<u8> {
        let mut magic = [0; MAGIC.len()];
        self.path.is_file().then(|| File::open(&self.path)?.read_exact(&mut magic))?.ok()?;
        let [name @ .., version] = magic;
        (MAGIC.starts_with(&name) && version > VERSION).then_some(version)
    }

    /// What it holds, if it exists. Whatever is appended next must be a `Synced` entry.
    pub fn read(&mut self) -> io::Result<Option<Stored>> {
        self.files = None;
        let Some(Scan { entries, syncs }) = scan(&self.path)? else { return Ok(None) };
        let copy = scan(&self.copy_path).ok().flatten().filter(|copy| {
            // A journal that has lost some changes gives no entries. Then a copy of the same sync is enough.
            syncs > 0 && (copy.syncs > syncs || copy.syncs == syncs && entries.is_empty())
        });
        Ok(Some(Stored { entries, newer_copy: copy.and_then(|mut copy| copy.entries.pop()) }))
    }

    /// Whether the next sync should be a `SyncedChanges` entry.
    pub fn wants_changes(&self) -> bool {
        self.is_incremental && self.files.as_ref().is_some_and(|files| self.may_grow(files))
    }

    fn may_grow(&self, files: &Files) -> bool {
        self.len < COMPACT_AT + self.synced_len && files.expected.check(self.len).is_ok()
    }

    pub fn is_started(&self) -> bool {
        self.files.is_some()
    }

    pub fn needs_compacting(&self) -> bool {
        self.len > MAX_LEN / 4
    }

    /// Appends an entry, durably unless it is a `Written` one.
    pub fn append(&mut self, entry: &Entry) -> io::Result<()> {
        let mut bytes = MAGIC.to_vec();
        seal(entry, &mut bytes);
        let is_synced = !matches!(entry, Entry::Written { .. });
        let stands_alone = matches!(entry, Entry::Synced { .. } | Entry::RolledBack { .. });
        // A file that has been closed can be opened by any release.
        let is_large = matches!(entry, Entry::Synced { is_closed: false, .. })
            && bytes.len() as u64 > SMALL_ENTRY_LEN;
        if stands_alone && is_large != self.is_incremental {
            self.is_incremental = is_large;
            self.restart();
        }
        if self.is_incremental {
            bytes[..MAGIC.len()].copy_from_slice(INCREMENTAL_MAGIC);
        }
        let files = match self.files.take() {
            Some(files) if !stands_alone || self.may_grow(&files) => {
                files.journal.write_all_at(&bytes, self.len)?;
                self.len += bytes.len() as u64;
                if is_synced {
                    files.journal.sync_data()?;
                }
                files
            }
            _ => self.replace(&bytes)?,
        };
        // The copy needs no sync: after a power loss the journal is whole, and an old copy is ignored.
        let len = bytes.len() as u64;
        match entry {
            Entry::Synced { .. } => {
                files.copy.write_all_at(&bytes, 0)?;
                if self.copy_len != len {
                    files.copy.set_len(len)?;
                }
                self.synced_len = len;
                self.copy_len = len;
            }
            Entry::SyncedChanges { .. } => {
                files.copy.write_all_at(&bytes, self.copy_len)?;
                self.copy_len += len;
            }
            Entry::Written { .. } | Entry::RolledBack { .. } => {}
        }
        self.files = Some(files);
        Ok(())
    }

    pub fn has_intact_copy(&self) -> bool {
        scan(&self.copy_path).is_ok_and(|copy| copy.is_some_and(|copy| !copy.entries.is_empty()))
    }

    /// Makes whatever is appended next, which must be a `Synced` entry, start it afresh.
    pub fn restart(&mut self) {
        self.files = None;
    }

    pub fn sync_dir(&self) -> io::Result<()> {
        File::open(self.path.with_file_name("."))?.sync_all()
    }

    fn replace(&mut self, bytes: &[u8]) -> io::Result<Files> {
        // A copy without a journal is left over from a sink whose other files have been removed.
        let is_stale = !self.path.try_exists()?;
        let copy =
            File::options().write(true).create(true).truncate(is_stale).open(&self.copy_path)?;
        let unfinished = self.path.with_added_extension("new");
        let journal = File::create(&unfinished)?;
        journal.write_all_at(bytes, 0)?;
        journal.sync_all()?;
        fs::rename(&unfinished, &self.path)?;
        // This also makes the name of a new output durable.
        self.sync_dir()?;
        self.len = bytes.len() as u64;
        Ok(Files { expected: ExpectedFile::new(&journal, &self.path)?, journal, copy })
    }
}

#[derive(Default)]
struct Scan {
    /// As in [`Stored`]. There are none if the changes that lead to the last sync are not all there.
    entries: Vec<Entry>,
    /// The number of the last sync, if the file ends with one that has a number.
    syncs: u64,
}

impl Scan {
    /// Returns whether the entry counts. `is_adjacent` says that it follows the last one which did.
    fn add(&mut self, entry: Entry, is_adjacent: bool) -> bool {
        match entry {
            Entry::Synced { ref lineage, .. } => {
                *self = Self { syncs: lineage.syncs, entries: vec![entry] }
            }
            Entry::RolledBack { .. } => *self = Self { syncs: 0, entries: vec![entry] },
            Entry::Written { .. } if is_adjacent && !self.entries.is_empty() => {
                self.entries.push(entry)
            }
            Entry::SyncedChanges { syncs, end, tail_check, changes } if syncs > self.syncs => {
                let last = std::mem::take(&mut self.entries).into_iter().next();
                if let Some(Entry::Synced { mut checkpoint, mut lineage, .. }) = last
                    && syncs - 1 == self.syncs
                {
                    checkpoint.merge(&changes);
                    lineage.syncs = syncs;
                    self.entries.push(Entry::Synced {
                        end,
                        tail_check,
                        is_closed: false,
                        checkpoint,
                        lineage,
                    });
                }
                self.syncs = syncs;
            }
            Entry::Written { .. } | Entry::SyncedChanges { .. } => return false,
        }
        true
    }
}

fn scan(path: &Path) -> io::Result<Option<Scan>> {
    let mut bytes = Vec::new();
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?.take(MAX_LEN).read_to_end(&mut bytes)?,
    };
    let (mut scan, mut next) = (Scan::default(), None);
    for at in memchr::memmem::find_iter(&bytes, b"once") {
        let after_magic =
            [MAGIC, INCREMENTAL_MAGIC].iter().find_map(|&magic| bytes[at..].strip_prefix(magic));
        let Some(mut rest) = after_magic else { continue };
        if unseal(&mut rest).is_ok_and(|entry| scan.add(entry, next == Some(at))) {
            next = Some(bytes.len() - rest.len());
        }
    }
    Ok(Some(scan))
}
