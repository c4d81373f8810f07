//! A sink that appends ops to a file, exactly once.
//!
//! The file holds nothing but what the ops were formatted as. Its positions are in a journal beside
//! it, and loading cuts off whatever the journal does not vouch for.

mod error;
mod journal;

use std::fmt;
use std::fs::{File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

pub use self::error::FileSinkError;
use self::journal::{Entry, Journal};
use super::{Checkpoint, Fault, Group, Sink};
use crate::wire::Op;

/// Formatted ops are written once there are this many bytes of them.
const WRITE_LEN: usize = 256 << 10;
/// How much of the file's end is checked, to notice that another file has taken its place.
const TAIL_LEN: u64 = 4096;

type Format = Box<dyn FnMut(Op<'_>, &mut Vec<u8>) + Send>;

/// Appends each op to a file exactly once, however often the process is killed.
///
/// Its positions are kept beside the file, under the same name with `.position` added. Copy, move
/// or delete the two together. Nothing else may write the file: after a kill, whatever follows
/// the last commit is taken for a torn one, and cut off.
pub struct FileSink {
    path: PathBuf,
    file: File,
    journal: Journal,
    format: Format,
    buffer: Vec<u8>,
    len: u64,
    checkpoint: Checkpoint,
    /// The length and the positions at the last sync that succeeded.
    synced: Option<(u64, Checkpoint)>,
    /// After a failed sync the cache may show bytes that the disk will never have.
    has_failed_sync: bool,
    /// Whether the file ends where `len` says, which is not so after a failure.
    is_consistent: bool,
}

impl FileSink {
    /// Opens or makes the file, and locks it. Each op is written as its payload and a newline.
    ///
    /// # Errors
    /// If the file is in use, or is not what its positions describe. It is left as it was.
    pub fn open(path: impl AsRef<Path>) -> Result<Self, FileSinkError> {
        let path = path.as_ref().to_owned();
        let failed = |error| FileSinkError::Io { path: path.clone(), error };
        if path.metadata().is_ok_and(|metadata| !metadata.is_file()) {
            return Err(FileSinkError::NotAFile(path));
        }
        let journal = Journal::beside(&path);
        if !path.exists() && journal.path.exists() {
            return Err(FileSinkError::Mismatch {
                path,
                positions: journal.path,
                reason: "it is missing",
            });
        }
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(&path)
            .map_err(failed)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => return Err(FileSinkError::Locked(path)),
            Err(TryLockError::Error(error)) => return Err(failed(error)),
        }
        let mut sink = Self {
            journal,
            path,
            file,
            format: Box::new(|op, out| {
                out.extend_from_slice(op.payload());
                out.push(b'\n');
            }),
            buffer: Vec::new(),
            len: 0,
            checkpoint: Checkpoint::default(),
            synced: None,
            has_failed_sync: false,
            is_consistent: false,
        };
        sink.recover()?;
        Ok(sink)
    }

    /// Sets how an op is written: `format` appends its bytes to the buffer that it is given.
    #[must_use]
    pub fn format(mut self, format: impl FnMut(Op<'_>, &mut Vec<u8>) + Send + 'static) -> Self {
        self.format = Box::new(format);
        self
    }

    fn recover(&mut self) -> Result<(), FileSinkError> {
        let entries = self
            .journal
            .read()
            .map_err(|error| FileSinkError::Io { path: self.journal.path.clone(), error })?;
        let recovered = match self.synced.clone().filter(|_| self.has_failed_sync) {
            Some(synced) => Ok(synced),
            None => self.replay(entries).map_err(|error| self.explain(error))?,
        };
        (self.len, self.checkpoint) = recovered.map_err(|reason| FileSinkError::Mismatch {
            path: self.path.clone(),
            positions: self.journal.path.clone(),
            reason,
        })?;
        self.file.set_len(self.len).map_err(|error| self.explain(error))?;
        (self.has_failed_sync, self.is_consistent) = (false, true);
        Ok(())
    }

    /// The length and the positions that the journal and the file agree on, or why they do not.
    fn replay(
        &self,
        entries: Option<Vec<Entry>>,
    ) -> io::Result<Result<(u64, Checkpoint), &'static str>> {
        let actual = self.file.metadata()?.len();
        let Some(entries) = entries else {
            return Ok(if actual == 0 {
                Ok(Default::default())
            } else {
                Err("it is not empty, and they are missing")
            });
        };
        let mut entries = entries.into_iter();
        let Some(Entry::Synced { mut len, tail_check, is_closed, mut checkpoint }) = entries.next()
        else {
            return Ok(Err("they are damaged, or from a later oncewire"));
        };
        if actual < len {
            return Ok(Err("it is shorter than what was written to it"));
        }
        if self.tail_check(len)? != tail_check || is_closed && actual > len {
            return Ok(Err("something else has changed it"));
        }
        while let Some(Entry::Written { from, len: to, check, changes }) = entries.next() {
            if from != len || !(from..=actual).contains(&to) || self.check(from..to)? != check {
                break;
            }
            len = to;
            checkpoint.merge(&changes);
        }
        Ok(Ok((len, checkpoint)))
    }

    fn tail_check(&self, len: u64) -> io::Result<u32> {
        self.check(len.saturating_sub(TAIL_LEN)..len)
    }

    fn check(&self, range: Range<u64>) -> io::Result<u32> {
        (&self.file).seek(SeekFrom::Start(range.start))?;
        let mut bytes = (&self.file).take(range.end - range.start);
        let (mut crc, mut chunk) = (crc32fast::Hasher::new(), [0; 16 << 10]);
        loop {
            match bytes.read(&mut chunk)? {
                0 => return Ok(crc.finalize()),
                len => crc.update(&chunk[..len]),
            }
        }
    }

    fn append(&mut self, group: &Group<'_>) -> io::Result<()> {
        if !self.journal.is_started() || self.journal.needs_compacting() {
            self.make_durable(false)?;
        }
        self.is_consistent = false;
        let (mut len, mut crc) = (self.len, crc32fast::Hasher::new());
        let mut ops = group.ops().peekable();
        while ops.peek().is_some() {
            self.buffer.clear();
            while let Some(op) = ops.next_if(|_| self.buffer.len() < WRITE_LEN) {
                (self.format)(op, &mut self.buffer);
            }
            crc.update(&self.buffer);
            self.file.write_all_at(&self.buffer, len)?;
            len += self.buffer.len() as u64;
        }
        let mut changes = Checkpoint::default();
        changes.apply(group);
        self.journal.append(&Entry::Written {
            from: self.len,
            len,
            check: crc.finalize(),
            changes,
        })?;
        self.checkpoint.apply(group);
        (self.len, self.is_consistent) = (len, true);
        Ok(())
    }

    fn make_durable(&mut self, is_closed: bool) -> io::Result<()> {
        self.file
            .sync_data()
            .inspect_err(|_| (self.has_failed_sync, self.is_consistent) = (true, false))?;
        self.synced = Some((self.len, self.checkpoint.clone()));
        let (len, checkpoint) = (self.len, self.checkpoint.clone());
        self.journal.append(&Entry::Synced {
            len,
            tail_check: self.tail_check(len)?,
            is_closed,
            checkpoint,
        })
    }

    fn explain(&self, error: io::Error) -> FileSinkError {
        FileSinkError::Io { path: self.path.clone(), error }
    }
}

impl Sink for FileSink {
    fn load(&mut self) -> Result<Checkpoint, Fault> {
        // A journal that failed to sync is started afresh, even if the file is in order.
        self.recover()?;
        Ok(self.checkpoint.clone())
    }

    fn commit(&mut self, group: Group<'_>) -> Result<(), Fault> {
        Ok(self.append(&group).map_err(|error| self.explain(error))?)
    }

    fn sync(&mut self) -> Result<(), Fault> {
        Ok(self.make_durable(false).map_err(|error| self.explain(error))?)
    }
}

impl Drop for FileSink {
    /// Marks the end of the file, so that what others append to it is not cut off as a torn commit.
    fn drop(&mut self) {
        if self.is_consistent && self.journal.is_started() {
            // Without the mark, the next opening merely recovers as after a kill.
            let _ = self.make_durable(true);
        }
    }
}

impl fmt::Debug for FileSink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FileSink")
            .field("path", &self.path)
            .field("len", &self.len)
            .finish_non_exhaustive()
    }
}
