//! How far one file of a log has been read.

use std::io;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::file::{FileId, Fingerprint, LogFile};
use crate::lines::{LineBuffer, READ_LEN};

/// What a bookmark keeps of a cursor.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub id: FileId,
    pub fingerprint: Fingerprint,
    /// Where the first line that is not appended begins.
    pub offset: u64,
    /// How many lines come before that one.
    pub lines: u64,
}

#[derive(PartialEq, Eq)]
pub enum Found {
    More,
    Nothing,
    /// The file no longer has what was read from it.
    Overwritten,
}

pub struct Cursor {
    pub file: Rc<LogFile>,
    /// Of all that has ever been read, which after a restart may reach beyond `offset`.
    pub fingerprint: Fingerprint,
    /// Where the next read begins.
    offset: u64,
}

impl Cursor {
    /// A cursor at the start of the file's text, with its line buffer, or `None` if there is no text yet.
    pub fn at_start(file: Rc<LogFile>, max_line: usize) -> io::Result<Option<(Self, LineBuffer)>> {
        Ok(file.start_of_text()?.map(|offset| {
            let cursor = Self { file, fingerprint: Fingerprint::empty_at(offset), offset };
            (cursor, LineBuffer::at(max_line, offset, 0))
        }))
    }

    pub fn at_mark(file: Rc<LogFile>, mark: &Mark) -> io::Result<Self> {
        let mut cursor =
            Self { file: file.clone(), fingerprint: mark.fingerprint.clone(), offset: mark.offset };
        cursor.move_to(file)?;
        Ok(cursor)
    }

    pub fn mark(&self, lines: &LineBuffer) -> Mark {
        let fingerprint = self.fingerprint.clone();
        Mark { id: self.file.id, fingerprint, offset: lines.offset(), lines: lines.count() }
    }

    /// Goes on in a copy of the file, which may end short of what has been read.
    pub fn move_to(&mut self, copy: Rc<LogFile>) -> io::Result<()> {
        if copy.len()? < self.fingerprint.end {
            self.fingerprint = copy.fingerprint(self.fingerprint.start)?;
        }
        self.file = copy;
        Ok(())
    }

    pub fn is_intact(&self) -> io::Result<bool> {
        self.file.matches(&self.fingerprint)
    }

    pub fn has_more(&self) -> io::Result<bool> {
        Ok(self.file.len()? > self.offset)
    }

    pub fn read(&mut self, lines: &mut LineBuffer) -> io::Result<Found> {
        let from = self.fingerprint.sample_before(self.offset);
        let len = if self.has_more()? { READ_LEN } else { 0 };
        let bytes = self.file.read(from, len)?;
        // Checked after the read, so that a truncation cannot come between the two unseen.
        if !self.is_intact()? {
            return Ok(Found::Overwritten);
        }
        let new = bytes.get((self.offset - from) as usize..).unwrap_or_default();
        if new.is_empty() {
            return Ok(Found::Nothing);
        }
        lines.push(new);
        self.fingerprint.extend(from, &bytes);
        self.offset += new.len() as u64;
        Ok(Found::More)
    }
}
