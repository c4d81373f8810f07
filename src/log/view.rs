//! A look at a log while its tail stands still: its history, and where positions lie in it.

use std::cmp::Ordering;

use super::cursor::Cursor;
use super::index::{Index, Move};
use super::registry::RegistryFull;
use super::release::{Reach, ReleaseGate};
use super::settings::Role;
use super::state::LogState;
use crate::wire::record::intact_prefix;
use crate::wire::{Cause, History, Offer, Opening, Position, Seq, Start, epoch_at, wall_us};

/// Why a consumer cannot be served.
#[derive(Debug)]
pub(crate) enum Unservable {
    Halt(Cause),
    /// The holder has not got that far yet.
    Behind,
    RegistryFull,
}

impl From<RegistryFull> for Unservable {
    fn from(RegistryFull: RegistryFull) -> Self {
        Self::RegistryFull
    }
}

impl From<Cause> for Unservable {
    fn from(cause: Cause) -> Self {
        Self::Halt(cause)
    }
}

pub(super) struct LogView<'a> {
    pub role: Role,
    pub index: &'a Index,
    pub gate: &'a ReleaseGate,
    pub state: &'a LogState,
}

impl LogView<'_> {
    pub fn offer(&self) -> Offer {
        let Some(member) = &self.state.member else {
            let is_copy = self.role == Role::Copy;
            return Offer { latest: self.state.latest(), is_copy, is_member: false };
        };
        let last = self.released_openings().last().map(|opening| opening.start());
        let latest = last.unwrap_or(self.state.base());
        Offer { latest, is_copy: member.leadership.is_none(), is_member: true }
    }

    fn released_openings(&self) -> &[Opening] {
        let LogState { openings, replicated, .. } = self.state;
        &openings[..openings.partition_point(|opening| opening.start() <= replicated.position)]
    }

    /// A member's history has only what is released, since the rest may yet be cut off.
    pub fn history(&self) -> History {
        let state = self.state;
        if self.role == Role::Member {
            let (head, openings) = (state.replicated.position, self.released_openings().to_vec());
            return History {
                birth: state.birth.min(head.epoch),
                base: state.base(),
                openings,
                head,
            };
        }
        let published = self.index.head();
        let reached = self.index.walk(state.tail, |_| true);
        // Damage hides the head, and must not make a consumer seem to be ahead of it.
        let seq = if reached.offset < published { Seq(u64::MAX) } else { reached.position.seq };
        let head = Position { seq, ..reached.position }.max(state.synced.position);
        History {
            birth: state.birth,
            base: state.base(),
            openings: state.openings.clone(),
            // The last epoch record may still be waiting for room.
            head: state.openings.last().map_or(head, |opening| head.max(opening.start())),
        }
    }

    /// The last released boundary that `may_pass` agrees to reach, or the base.
    fn seek(&self, reach: Reach, may_pass: impl Fn(Move) -> bool) -> Cursor {
        let released = self.gate.released(reach, || self.index.head());
        let base = self.state.base();
        self.index.walk(self.state.tail, |step| {
            step.to.position <= base || step.to.offset <= released && may_pass(step)
        })
    }

    /// The last released boundary that passes no op beyond `seq`, or the base.
    pub fn seek_seq(&self, reach: Reach, seq: Seq) -> Cursor {
        match self.role {
            Role::Origin | Role::Copy | Role::Member => {
                self.seek(reach, |step| step.to.position.seq <= seq)
            }
            Role::Source => {
                let seq = seq.min(self.state.synced.position.seq);
                Cursor {
                    offset: 0,
                    position: epoch_at(self.state.base(), &self.state.openings, seq),
                }
            }
        }
    }

    pub fn last_released(&self, reach: Reach) -> Cursor {
        self.seek_seq(reach, Seq(u64::MAX))
    }

    /// Where a consumer that is off the history could join it, having the ops up to `common`.
    pub fn junction(&self, common: Seq) -> Result<Position, Unservable> {
        let found = self.seek_seq(Reach::SYNCED, common).position;
        match found.seq.cmp(&common) {
            Ordering::Equal => Ok(found),
            Ordering::Less => Err(Unservable::Behind),
            Ordering::Greater => {
                let position = Position { seq: common, ..Position::START };
                Err(Cause::Gap { position, base: found }.into())
            }
        }
    }

    /// The boundary at a position that lies on the history.
    pub fn cursor_at(&self, position: Position) -> Result<Cursor, Cause> {
        if position < self.state.base() {
            return Err(self.state.gap(position));
        }
        let cursor = match self.role {
            Role::Origin | Role::Copy | Role::Member => {
                self.index.walk(self.state.tail, |step| step.to.position <= position)
            }
            Role::Source => Cursor { offset: 0, position },
        };
        if cursor.position == position {
            return Ok(cursor);
        }
        // The position is inside the next record, unless that record is what is wrong.
        let common = cursor.position.seq;
        Err(match self.index.span(&mut { cursor }, self.index.head(), 0) {
            Ok(Some(span)) if intact_prefix(&span.records, span.from.position).0 > 0 => {
                Cause::Fork { position, common }
            }
            _ => Cause::damage_at(common.plus(1)),
        })
    }

    /// The last boundary before op `seq + 1`, or before the group that holds it.
    pub fn cursor_after(&self, seq: Seq) -> Result<Cursor, Unservable> {
        if self.state.base().seq > seq {
            Err(self.state.gap(Position { seq, ..Position::START }).into())
        } else if self.last_released(Reach::default()).position.seq < seq {
            Err(Unservable::Behind)
        } else {
            Ok(self.seek_seq(Reach::default(), seq))
        }
    }

    /// Where to send from: a consumer's position, or what `start` names if it has none.
    pub fn first_cursor(&self, position: Position, start: Start) -> Result<Cursor, Unservable> {
        Ok(match start {
            _ if position != Position::START => self.cursor_at(position)?,
            Start::First => self.cursor_at(Position::START)?,
            Start::Earliest => self.seek(Reach::default(), |_| false),
            Start::Latest => self.last_released(Reach::default()),
            Start::Seq(seq) => self.cursor_after(Seq(seq.0.saturating_sub(1)))?,
            // The first fetch finds the place.
            Start::Time(_) if self.role == Role::Source => Cursor::default(),
            Start::Time(time) => {
                self.seek(Reach::default(), |step| step.appended_us < wall_us(time))
            }
        })
    }

    /// The offset from which [`Self::first_cursor`] would read records, found without reading any.
    pub fn estimate_first_offset(&self, position: Position, start: Start) -> u64 {
        let may_pass = |step: Move| match start {
            _ if position != Position::START => step.to.position <= position,
            Start::First | Start::Earliest => false,
            Start::Latest => true,
            Start::Seq(seq) => step.to.position.seq < seq,
            Start::Time(time) => step.appended_us < wall_us(time),
        };
        self.index.estimate(self.state.tail, may_pass).offset
    }
}
