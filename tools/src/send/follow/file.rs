//! One file of a log, and how to know it again whatever it is called by then.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::lines::READ_LEN;

/// How many bytes at each end of what has been read a fingerprint covers.
pub const SAMPLE_LEN: u64 = 256;
/// So many NUL bytes at the start are taken for a hole, which truncation leaves if the writer
/// goes on at its old offset.
const MIN_HOLE: u64 = 8;

pub fn nanos(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |since| since.as_nanos() as u64)
}

/// What stays the same when a file is renamed. The device is left out, as a reboot may renumber that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct FileId {
    pub inode: u64,
    /// It tells apart files that reuse an inode, where the file system records it.
    pub created_ns: Option<u64>,
}

impl FileId {
    pub fn of(metadata: &Metadata) -> Self {
        Self { inode: metadata.ino(), created_ns: metadata.created().ok().map(nanos) }
    }

    pub fn at(path: &Path) -> Option<Self> {
        path.metadata().ok().as_ref().map(Self::of)
    }
}

pub fn modified_ns(metadata: &Metadata) -> u64 {
    metadata.modified().map_or(0, nanos)
}

/// When a file's lines began, as near as can be told. A copy that keeps its times counts as the original.
pub fn began_ns(metadata: &Metadata) -> u64 {
    let modified = modified_ns(metadata);
    metadata.created().map_or(modified, |created| nanos(created).min(modified))
}

/// Samples of the bytes from `start` to `end`, which show whether a file still has those, or is a copy.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Fingerprint {
    pub start: u64,
    pub end: u64,
    /// The first bytes themselves, so that a shorter copy can be known too.
    head: Vec<u8>,
    tail_hash: u64,
}

impl Fingerprint {
    pub fn empty_at(start: u64) -> Self {
        Self { start, end: start, head: Vec::new(), tail_hash: xxh3_64(&[]) }
    }

    /// Where the sample that ends at `end` begins.
    pub fn sample_before(&self, end: u64) -> u64 {
        end.saturating_sub(SAMPLE_LEN).max(self.start)
    }

    /// Takes in `bytes` from `offset` on, which begin no later than the sample before `self.end`.
    pub fn extend(&mut self, offset: u64, bytes: &[u8]) {
        let end = offset + bytes.len() as u64;
        if end > self.end {
            if offset == self.start {
                self.head = bytes[..bytes.len().min(SAMPLE_LEN as usize)].into();
            }
            self.end = end;
            self.tail_hash = xxh3_64(&bytes[(self.sample_before(end) - offset) as usize..]);
        }
    }
}

pub struct LogFile {
    file: File,
    pub id: FileId,
    /// What it was called when it was opened.
    pub path: PathBuf,
}

impl LogFile {
    /// Gives `None` if there is no such file.
    pub fn open(path: &Path) -> io::Result<Option<Self>> {
        let failed = |error: io::Error| {
            io::Error::new(error.kind(), format!("cannot read {path:?}: {error}"))
        };
        // Opening a FIFO would otherwise wait for a writer.
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = match rustix::fs::open(path, flags, Mode::empty()) {
            Err(rustix::io::Errno::NOENT) => return Ok(None),
            opened => File::from(opened.map_err(|errno| failed(errno.into()))?),
        };
        let metadata = file.metadata().map_err(failed)?;
        if !metadata.is_file() {
            return Err(failed(io::Error::other("only a regular file can be followed")));
        }
        Ok(Some(Self { file, id: FileId::of(&metadata), path: path.into() }))
    }

    pub fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }

    pub fn len(&self) -> io::Result<u64> {
        Ok(self.metadata()?.len())
    }

    /// Makes a power loss unable to take back what has been read. Not every file system can.
    pub fn try_to_sync(&self) {
        let _ = self.file.sync_data();
    }

    /// Up to `len` bytes, or fewer at the end of the file.
    pub fn read(&self, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        let (mut bytes, mut filled) = (vec![0; len], 0);
        while filled < len {
            match self.file.read_at(&mut bytes[filled..], offset + filled as u64)? {
                0 => break,
                more => filled += more,
            }
        }
        bytes.truncate(filled);
        Ok(bytes)
    }

    /// Where its text begins, after any hole, or `None` if it has no text yet.
    pub fn start_of_text(&self) -> io::Result<Option<u64>> {
        let mut offset = rustix::fs::seek(&self.file, rustix::fs::SeekFrom::Data(0)).unwrap_or(0);
        loop {
            let bytes = self.read(offset, READ_LEN)?;
            match bytes.iter().position(|&byte| byte != 0) {
                Some(zeros) if offset + (zeros as u64) < MIN_HOLE => return Ok(Some(0)),
                Some(zeros) => return Ok(Some(offset + zeros as u64)),
                None if bytes.is_empty() => return Ok(None),
                None => offset += bytes.len() as u64,
            }
        }
    }

    /// The fingerprint of all that it has from `start` on.
    pub fn fingerprint(&self, start: u64) -> io::Result<Fingerprint> {
        let mut print = Fingerprint::empty_at(start);
        print.extend(start, &self.read(start, SAMPLE_LEN as usize)?);
        let tail = print.sample_before(self.len()?);
        let bytes = self.read(tail, SAMPLE_LEN as usize)?;
        if tail == start || bytes.len() == SAMPLE_LEN as usize {
            print.extend(tail, &bytes);
        }
        Ok(print)
    }

    /// Whether it has the bytes that `print` was made from.
    pub fn matches(&self, print: &Fingerprint) -> io::Result<bool> {
        let tail = print.sample_before(print.end);
        Ok(self.read(print.start, print.head.len())? == print.head
            && xxh3_64(&self.read(tail, (print.end - tail) as usize)?) == print.tail_hash)
    }

    /// Whether it has those bytes, or ends among them, as a copy that was made earlier does.
    pub fn is_copy_of(&self, print: &Fingerprint) -> io::Result<bool> {
        if self.len()? >= print.end {
            return self.matches(print);
        }
        let head = self.read(print.start, print.head.len())?;
        Ok(!head.is_empty() && print.head.starts_with(&head))
    }

    /// Whether it was made after `original`, and has nothing but the start of that.
    pub fn is_being_copied_from(&self, original: &Self) -> io::Result<bool> {
        let is_younger =
            self.id.created_ns.is_none() || self.id.created_ns > original.id.created_ns;
        let start = self.start_of_text()?.unwrap_or(0);
        Ok(self.id != original.id && is_younger && original.matches(&self.fingerprint(start)?)?)
    }
}
