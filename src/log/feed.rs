//! Reads a member's records for another member, whether or not they are released.

use std::sync::Arc;

use super::cursor::Cursor;
use super::index::Span;
use super::read_ahead::ReadAhead;
use super::shared::Log;
use crate::wire::{Clock, MAX_BATCH, Position};

/// It keeps no record from being freed.
pub(crate) struct FeedReader {
    log: Arc<Log>,
    cursor: Cursor,
    read_ahead: ReadAhead,
}

/// Where a feed can begin.
pub(crate) enum FeedStart {
    /// Just after the position that was asked for.
    Found(FeedReader),
    /// At the tail, before which the ops depend on this.
    Tail(FeedReader, Clock),
    /// Nowhere, as that position is off the history. This is the highest one below it that is on it.
    Diverged(Position),
}

/// The next records have been freed, or are damaged.
pub(crate) struct FeedEnded;

impl FeedReader {
    pub fn open(log: &Arc<Log>, after: Option<Position>) -> FeedStart {
        let (state, parts) = (log.lock(), log.parts());
        let at = |cursor| Self { log: log.clone(), cursor, read_ahead: ReadAhead::default() };
        let Some(after) = after.filter(|&after| after >= state.tail.position) else {
            return FeedStart::Tail(at(state.tail), parts.clocks.tail_clock());
        };
        match parts.index.walk(state.tail, |step| step.to.position <= after) {
            cursor if cursor.position == after => FeedStart::Found(at(cursor)),
            cursor => FeedStart::Diverged(cursor.position),
        }
    }

    pub fn position(&self) -> Position {
        self.cursor.position
    }

    fn readable_end(&mut self) -> u64 {
        self.log.parts().index.head().min(self.read_ahead.limit(&self.log, self.cursor.offset))
    }

    /// Whether there are records to read now. If not, the loop is notified once there are.
    pub fn has_more(&mut self) -> bool {
        self.cursor.offset < self.readable_end() || {
            self.log.arm_append_bell();
            self.cursor.offset < self.readable_end()
        }
    }

    pub fn read(&mut self) -> Result<Option<Span>, FeedEnded> {
        let end = self.readable_end();
        let span = self.log.parts().index.span(&mut self.cursor, end, MAX_BATCH);
        Ok(span.map_err(|_| FeedEnded)?.inspect(|span| self.cursor = span.to))
    }
}
