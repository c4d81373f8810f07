//! Fills a relay's ring with another's records, byte for byte.

use std::sync::Arc;

use super::AppendError;
use super::cursor::Cursor;
use super::shared::Log;
use super::writer::LogWriter;
use crate::base::time::coarse_wall_us;
use crate::wire::record::{self, Kind, Records};
use crate::wire::{Clock, MAX_CLOCK, Opening, Oversize, Position};

pub(crate) struct Copier {
    writer: LogWriter,
    /// What the records so far depend on. It has to fit the header once the tail gets here.
    clock: Clock,
}

impl Copier {
    pub fn new(writer: LogWriter) -> Self {
        Self { clock: writer.clock(), writer }
    }

    pub fn log(&self) -> &Arc<Log> {
        self.writer.log()
    }

    pub fn head(&self) -> Position {
        self.writer.position()
    }

    pub(super) fn writer(&self) -> &LogWriter {
        &self.writer
    }

    pub(super) fn writer_mut(&mut self) -> &mut LogWriter {
        &mut self.writer
    }

    /// As [`LogWriter::rewind`].
    pub(super) fn rewind(&mut self, head: Cursor) -> bool {
        let has_moved = self.writer.rewind(head);
        self.clock = self.writer.clock();
        has_moved
    }

    /// As [`LogWriter::restart`].
    pub(super) fn restart(&mut self, head: Cursor, clock: Clock) -> bool {
        let has_moved = self.writer.restart(head, clock);
        self.clock = self.writer.clock();
        has_moved
    }

    /// Enters an epoch that follows the head, if there is room, so that no holder of a branch that
    /// has lost can lead the copy back along that.
    pub fn enter(&mut self, opening: Opening) {
        let mut bytes = Vec::new();
        record::put_opening(&mut bytes, opening, coarse_wall_us());
        let _ = self.copy(Records::new(&bytes, opening.parent));
    }

    /// Stores the checked records that follow the head, for as long as there is room.
    pub fn copy(&mut self, mut records: Records<'_>) -> Result<(), AppendError> {
        loop {
            self.writer.append_plain_copies(&mut records);
            let bytes = records.rest;
            let Some(record) = records.next() else { return Ok(()) };
            if record.after <= self.head() {
                continue;
            }
            // Only an empty ring may jump, to where its relay begins.
            let may_follow = record.kind != Kind::Skip || record.before == Position::START;
            if record.before != self.head() || !may_follow {
                return Err(AppendError::Encode(std::io::Error::other(
                    "it does not follow the relay's copy",
                )));
            }
            if !record.clock.is_empty() {
                self.check_clock(record.clock)?;
            }
            self.writer.append_copy(&bytes[..record.len()], &record)?;
        }
    }

    fn check_clock(&mut self, entries: &[u8]) -> Result<(), Oversize> {
        self.clock.fold(entries);
        if self.clock.encoded_len() > MAX_CLOCK {
            // Some of its producers may have been retired since they were added.
            self.clock = self.writer.clock();
            self.clock.fold(entries);
        }
        Oversize::check("clock", self.clock.encoded_len(), MAX_CLOCK).map(drop)
    }
}
