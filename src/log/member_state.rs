//! The part of a running log's state that only a member of a replica set has.

use super::cursor::Cursor;
use super::membership::Membership;
use super::sent_mark::SentMark;
use crate::wire::Seq;

pub(crate) struct MemberLogState {
    pub stored: Membership,
    /// The revision of the header that has the record's term and the standing.
    pub(super) awaited_revision: u64,
    pub(super) sent_mark: Option<SentMark>,
    pub(super) marked: u64,
    /// The term in which it takes appends now, and the last op from before that.
    pub leadership: Option<(u32, Seq)>,
    /// The last round in which the standbys have confirmed that.
    pub confirmed_round: u64,
    /// Whether it leads, or follows a leader whose released mark it has caught up with.
    pub(super) is_current: bool,
}

impl MemberLogState {
    /// The new mark takes over all that the old one vouched for.
    pub(super) fn new(stored: Membership, sent_mark: Option<SentMark>, head: Cursor) -> Self {
        let term = stored.record.term;
        let mut state = Self {
            stored,
            awaited_revision: 0,
            sent_mark,
            marked: 0,
            leadership: None,
            confirmed_round: 0,
            is_current: false,
        };
        state.mark(head.offset, term);
        state
    }

    /// Call before anything up to `offset` is acknowledged or released.
    pub(super) fn mark(&mut self, offset: u64, term: u32) {
        let count = self.stored.progress_count(offset, term);
        if count > self.marked {
            self.marked = count;
            self.sent_mark.iter().for_each(|mark| mark.store(Seq(count)));
        }
    }
}
