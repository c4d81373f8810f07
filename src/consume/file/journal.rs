//! The position file: a journal of how long the output was at each commit and each sync.
//!
//! A `Synced` entry stands on its own, and is written only after the output has been synced. The
//! `Written` entries after it may be ahead of the output or torn, so each carries a checksum of the
//! bytes that it speaks for.
//!
//! A journal that has lost its end looks just like one that ended sooner, so the last `Synced` entry
//! is also kept in a second file.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::output::FileId;
use crate::base::file::ExpectedFile;
use crate::consume::Checkpoint;
use crate::wire::{Clock, fields, seal, tagged, unseal};

/// Begins each entry, so that reading can go on after one that is torn. Its last byte is the version.
const MAGIC: &[u8; 8] = b"oncepos\x01";
pub(super) const VERSION: u8 = MAGIC[7];
/// The length at which a sync starts the journal afresh.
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
}

tagged!(Entry {
    1 => Synced { end, tail_check, is_closed, checkpoint, lineage },
    2 => Written { from, end, checks, changes },
    3 => RolledBack { at, end, checkpoint, lineage },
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
        let Some(entries) = read_entries(&self.path)? else { return Ok(None) };
        let syncs = |entry: &Entry| match entry {
            Entry::Synced { lineage, .. } if lineage.syncs > 0 => Some(lineage.syncs),
            _ => None,
        };
        let copy = read_entries(&self.copy_path).ok().flatten().and_then(|mut copy| copy.pop());
        let own = entries.first().and_then(syncs);
        let newer_copy = copy.filter(|copy| own.is_some() && syncs(copy) > own);
        Ok(Some(Stored { entries, newer_copy }))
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
        let is_usable =
            |files: &Files| self.len < COMPACT_AT && files.expected.check(self.len).is_ok();
        let files = match self.files.take() {
            Some(files) if !is_synced || is_usable(&files) => {
                files.journal.write_all_at(&bytes, self.len)?;
                self.len += bytes.len() as u64;
                if is_synced {
                    files.journal.sync_data()?;
                }
                files
            }
            _ => self.replace(&bytes)?,
        };
        if let Entry::Synced { .. } = entry {
            // It needs no sync: after a power loss the journal is whole, and an old copy is ignored.
            files.copy.write_all_at(&bytes, 0)?;
        }
        self.files = Some(files);
        Ok(())
    }

    pub fn has_intact_copy(&self) -> bool {
        read_entries(&self.copy_path).is_ok_and(|copy| copy.is_some_and(|copy| !copy.is_empty()))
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

fn read_entries(path: &Path) -> io::Result<Option<Vec<Entry>>> {
    let mut bytes = Vec::new();
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        file => file?.take(MAX_LEN).read_to_end(&mut bytes)?,
    };
    let (mut entries, mut next) = (Vec::new(), None);
    for at in memchr::memmem::find_iter(&bytes, MAGIC) {
        let mut rest = &bytes[at + MAGIC.len()..];
        match unseal(&mut rest) {
            Ok(entry @ (Entry::Synced { .. } | Entry::RolledBack { .. })) => entries = vec![entry],
            Ok(entry) if next == Some(at) => entries.push(entry),
            _ => continue,
        }
        next = Some(bytes.len() - rest.len());
    }
    Ok(Some(entries))
}
