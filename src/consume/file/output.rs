//! The file that ops are written to, which others may rename, empty or delete at any time.

use std::fs::{self, File, Metadata, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::error::FileSinkError;
use super::file_id::FileId;

/// How much of the file's end is checked, to notice that another file has taken its place.
const TAIL_LEN: u64 = 4096;

/// What has become of an open output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    /// It is in its directory, where a restart will find it under any name.
    Unharmed,
    MovedAway,
    Resized,
    Deleted,
}

pub(super) struct Output {
    /// It is open for appending, so a write after a truncation leaves no hole.
    pub file: File,
    pub id: FileId,
    /// Where it was last seen, with symbolic links resolved.
    pub seen_at: PathBuf,
}

impl Output {
    /// Opens or makes the file, and locks it.
    pub fn open(path: &Path) -> Result<Self, FileSinkError> {
        let failed = |error| FileSinkError::Io { path: path.into(), error };
        if path.metadata().is_ok_and(|about| !about.is_file()) {
            return Err(FileSinkError::NotAFile(path.into()));
        }
        let file =
            File::options().read(true).append(true).create(true).open(path).map_err(failed)?;
        match file.try_lock() {
            Ok(()) => Self::new(file, path).map_err(failed),
            Err(TryLockError::WouldBlock) => Err(FileSinkError::Locked(path.into())),
            Err(TryLockError::Error(error)) => Err(failed(error)),
        }
    }

    pub fn open_read_only(path: &Path) -> io::Result<Self> {
        Self::new(File::open(path)?, path)
    }

    fn new(file: File, path: &Path) -> io::Result<Self> {
        Ok(Self { id: FileId::of(&file.metadata()?), file, seen_at: path.canonicalize()? })
    }

    pub fn len(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    pub fn is_at(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|about| FileId::of(&about) == self.id)
    }

    /// `len` is the length that it should have.
    pub fn fate(&mut self, len: u64) -> io::Result<Fate> {
        let about = self.file.metadata()?;
        if about.nlink() == 0 {
            return Ok(Fate::Deleted);
        }
        if about.len() != len {
            return Ok(Fate::Resized);
        }
        if !self.is_at(&self.seen_at) {
            let Some(renamed) = find_by_id(&self.seen_at, self.id) else {
                return Ok(Fate::MovedAway);
            };
            self.seen_at = renamed;
        }
        Ok(Fate::Unharmed)
    }

    /// The checksum of the last bytes before `len`.
    pub fn tail_check(&self, len: u64) -> io::Result<u32> {
        checksum(&self.file, len.saturating_sub(TAIL_LEN)..len)
    }

    /// Durably appends what lies beyond `len` to the file at `path`.
    pub fn save_beyond(&self, len: u64, path: &Path) -> io::Result<()> {
        let mut saved = File::options().append(true).create(true).open(path)?;
        (&self.file).seek(SeekFrom::Start(len))?;
        io::copy(&mut &self.file, &mut saved)?;
        saved.sync_all()?;
        File::open(path.with_file_name("."))?.sync_all()
    }
}

/// The regular files in the directory of `path`.
fn neighbours(path: &Path) -> impl Iterator<Item = (PathBuf, Metadata)> {
    let entries = fs::read_dir(path.with_file_name(".")).into_iter().flatten().flatten();
    entries.filter_map(|entry| {
        let about = entry.metadata().ok().filter(Metadata::is_file)?;
        Some((path.with_file_name(entry.file_name()), about))
    })
}

/// The file with this id in the directory of `path`.
pub(super) fn find_by_id(path: &Path, id: FileId) -> Option<PathBuf> {
    neighbours(path).find(|(_, about)| FileId::of(about) == id).map(|(path, _)| path)
}

/// The files that may be copies of `path`, such as `out.1` for `out`, newest first.
pub(super) fn possible_copies(path: &Path) -> Vec<PathBuf> {
    let name = |path: &Path| path.file_name().unwrap_or_default().as_encoded_bytes().to_vec();
    let own = name(path);
    let mut copies = Vec::from_iter(neighbours(path).filter(|(other, _)| {
        matches!(name(other).strip_prefix(&*own), Some([b'.' | b'-' | b'_', b'0'..=b'9', ..]))
    }));
    copies.sort_by_key(|(_, about)| std::cmp::Reverse(about.modified().ok()));
    copies.into_iter().map(|(path, _)| path).collect()
}

pub(super) fn checksum(mut file: &File, range: Range<u64>) -> io::Result<u32> {
    file.seek(SeekFrom::Start(range.start))?;
    let mut bytes = file.take(range.end.saturating_sub(range.start));
    let (mut crc, mut chunk) = (crc32fast::Hasher::new(), [0; 16 << 10]);
    loop {
        match bytes.read(&mut chunk)? {
            0 => return Ok(crc.finalize()),
            len => crc.update(&chunk[..len]),
        }
    }
}
