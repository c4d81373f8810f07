//! Reads the application's snapshot on the pool, one piece ahead of what is sent.

use std::io::Read;
use std::sync::Arc;

use super::cursor::Cursor;
use super::release::Reach;
use super::shared::Log;
use super::view::Unservable;
use crate::base::fault::{Failure, Fault};
use crate::base::job::PoolKind;
use crate::base::pending::Pending;
use crate::wire::{MAX_BATCH, Position, Seq};

const PIECE_LEN: usize = MAX_BATCH - 1024;

pub(crate) struct SnapshotPiece {
    pub offset: u64,
    pub bytes: Vec<u8>,
    /// With the last piece, where the ops after the snapshot begin.
    pub end: Option<Cursor>,
}

#[derive(Default)]
pub(crate) struct SnapshotReader {
    state: State,
    offset: u64,
}

#[derive(Default)]
enum State {
    #[default]
    NotBegun,
    Reading(Pending<Chunk>),
    /// The last piece has been read, but the op at which the snapshot stands lies beyond the offset
    /// `released`, waiting for a sync or a standby.
    Unreleased {
        last: Chunk,
        released: u64,
    },
}

struct Chunk {
    /// The last op that the snapshot covers.
    seq: Seq,
    bytes: Vec<u8>,
    rest: Box<dyn Read + Send>,
}

impl SnapshotReader {
    /// Whether [`Self::poll_piece`] has something to do. If not, the loop is notified once it has.
    pub fn is_ready(&self, log: &Log) -> bool {
        match &self.state {
            State::NotBegun => true,
            State::Reading(pending) => pending.is_ready(),
            State::Unreleased { released, .. } => {
                log.is_released_beyond(*released, Reach::default())
            }
        }
    }

    /// The next piece for a consumer that stands at `position`, if it has been read.
    pub fn poll_piece(
        &mut self,
        log: &Arc<Log>,
        position: Position,
    ) -> Result<Option<SnapshotPiece>, Failure> {
        let chunk = match std::mem::take(&mut self.state) {
            State::NotBegun => {
                let make = log.parts().snapshots.clone();
                self.read_next(log, move || make.ok_or("none is offered")?());
                return Ok(None);
            }
            State::Reading(pending) => match pending.take() {
                Some(chunk) => chunk?,
                None => {
                    self.state = State::Reading(pending);
                    return Ok(None);
                }
            },
            State::Unreleased { last, .. } => last,
        };
        let (seq, offset) = (chunk.seq, self.offset);
        if chunk.bytes.len() == PIECE_LEN {
            self.offset += PIECE_LEN as u64;
            self.read_next(log, move || Ok((seq, chunk.rest)));
            return Ok(Some(SnapshotPiece { offset, bytes: chunk.bytes, end: None }));
        }
        let released = log.released(Reach::default());
        let end = log.view(&log.lock()).cursor_after(seq);
        match end {
            Ok(end) if end.position.seq == seq && end.position > position => {
                Ok(Some(SnapshotPiece { offset, bytes: chunk.bytes, end: Some(end) }))
            }
            Err(Unservable::Behind) if seq <= log.history().head.seq => {
                self.state = State::Unreleased { last: chunk, released };
                Ok(None)
            }
            Err(Unservable::Halt(_)) => Err(Failure::new(format!(
                "the ops after {seq}, where it stands, are gone: make it more recent"
            ))),
            _ => Err(Failure::new(format!("it stands at op {seq}, which no append has returned"))),
        }
    }

    fn read_next(
        &mut self,
        log: &Log,
        open: impl FnOnce() -> Result<(Seq, Box<dyn Read + Send>), Fault> + Send + 'static,
    ) {
        self.state = State::Reading(log.run_in_background(PoolKind::Snapshot, move || {
            let (seq, mut rest) = open()?;
            let mut bytes = Vec::new();
            rest.by_ref().take(PIECE_LEN as u64).read_to_end(&mut bytes)?;
            Ok(Chunk { seq, bytes, rest })
        }));
    }
}
