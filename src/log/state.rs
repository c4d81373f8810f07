//! The part of a running log that is behind its lock. An append needs it only when room runs out, and
//! a read only when it fails.

use std::sync::Weak;

use parking_lot::Mutex;

use super::cursor::Cursor;
use super::cut::Cut;
use super::member_state::MemberLogState;
use super::registry::Registry;
use super::settings::RetentionPolicy;
use super::{Bookmark, Stopped};
use crate::wire::{Asked, Cause, Epoch, Fate, Name, Opening, Position, Seq};

pub(crate) struct LogState {
    /// Everything from here to the head is retained.
    pub(super) tail: Cursor,
    /// Where a relay's copy began, if that was not at the start.
    pub(super) began: Position,
    pub(super) birth: Epoch,
    /// The openings above the tail.
    pub(super) openings: Vec<Opening>,
    pub synced: Cursor,
    /// What every standby has; or for a member, what its set has released.
    pub replicated: Cursor,
    pub member: Option<Box<MemberLogState>>,
    /// While a member's head is being moved, nothing is appended, released or synced.
    pub(super) cut: Option<Cut>,

    pub registry: Registry,
    /// The revision of the registry in the last synced header.
    pub(super) stored_revision: u64,
    pub(super) retention: RetentionPolicy,
    /// The tail in the last synced header. Space below it may be reused.
    pub(super) reusable: u64,
    /// Where a writer that lacks room needs the tail to be.
    pub(super) wanted_tail: u64,

    /// Consumers that have been evicted since the loop last looked.
    pub(super) evicted: Vec<Name>,
    /// The same for standbys that have been forgotten, each with how many were left.
    pub(super) forgotten_standbys: Vec<(Name, usize)>,
    /// The writer is kept waiting by nothing but a batch that a slow link has not taken yet.
    pub(super) wants_leases_back: bool,
    /// What waiters and a blocked writer want consumers to report promptly.
    pub(super) asked: Asked,
    /// The requests that a source has yet to answer.
    pub(super) fetches: Vec<Weak<Fetch>>,

    pub stopped: Option<Stopped>,
    pub bookmark: Option<Bookmark>,
    /// Why the application is not appending, in its own words.
    pub input_stall: Option<String>,
}

impl LogState {
    /// The lowest position that can be served from.
    pub fn base(&self) -> Position {
        self.tail.position.max(self.began)
    }

    /// How far the consumers let the tail go.
    ///
    /// A consumer below the base pins the ring while it waits for a snapshot. That may need a leader, and
    /// the takeover may need room here. So a full member that has no leader yet does not wait for it.
    pub(super) fn freed(&self) -> Position {
        let is_stale = self.member.as_ref().is_some_and(|member| !member.is_current);
        let is_full = self.wanted_tail > self.tail.offset;
        self.registry.freed_from(if is_stale && is_full { self.base() } else { Position::START })
    }

    /// The first position that the log has in its latest epoch.
    pub fn latest(&self) -> Position {
        self.openings.last().map_or(self.base(), |opening| opening.start())
    }

    /// Whether a synced header has this revision of the registry.
    pub fn has_stored(&self, revision: u64) -> bool {
        self.stored_revision >= revision
    }

    /// Whether a member waits for its next header.
    pub(super) fn is_header_awaited(&self) -> bool {
        let is_awaited = |member: &MemberLogState| !self.has_stored(member.awaited_revision);
        self.cut.is_some() || self.member.as_deref().is_some_and(is_awaited)
    }

    /// What has become of an op that the leader of a member's set appended in `term`.
    pub fn fate(&self, term: u32, seq: Seq) -> Fate {
        let released = self.replicated.position;
        let is_released = released.epoch.term == term && released.seq >= seq;
        let in_term = if is_released { Fate::Kept } else { Fate::Undecided };
        self.member().stored.record.fate(term, seq).unwrap_or(in_term)
    }

    /// Whether a position dates from before this member's set began. Its term says nothing then, as
    /// each set counts its terms from 1.
    pub(super) fn is_of_earlier_set(&self, position: Position) -> bool {
        position != Position::START
            && self.member().is_current
            && position.epoch.ordinal < self.birth.ordinal
    }

    pub fn member(&self) -> &MemberLogState {
        self.member.as_ref().expect("only a member's log is used as one")
    }

    pub(super) fn member_mut(&mut self) -> &mut MemberLogState {
        self.member.as_mut().expect("only a member's log is used as one")
    }

    pub fn overwrites(&self) -> bool {
        self.retention.overwrites
    }

    /// The cause for a consumer at `position`, which lies below the base.
    pub(super) fn gap(&self, position: Position) -> Cause {
        Cause::Gap { position, base: self.base() }
    }
}

/// A subscription's request to a source for the records that follow a position.
pub(crate) struct Fetch {
    pub after: Position,
    /// For a consumer that starts at a time, in microseconds since 1970.
    pub since_us: Option<u64>,
    pub(super) answer: Mutex<Option<Fetched>>,
}

/// The records, and the position after them.
pub(crate) type Fetched = Result<(Vec<u8>, Position), Cause>;

impl Fetch {
    pub fn is_answered(&self) -> bool {
        self.answer.lock().is_some()
    }

    pub fn take_answer(&self) -> Option<Fetched> {
        self.answer.lock().take()
    }
}
