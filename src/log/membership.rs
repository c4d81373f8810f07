//! What a member's ring stores about its replica set, and whether it may have lost what it acknowledged.
//!
//! Before a member acknowledges anything, it writes its *progress count* to a sent mark. That count
//! never falls, and the mark does not lie on the ring's volume. So a ring that opens with a lower count
//! has lost something. With no mark, as after a reboot, only a clean close or synced copies vouch for it.

use crate::wire::record::HEADER_LEN;
use crate::wire::{Epoch, SetRecord, fields, tagged};

/// The part of a ring's header that only a member has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Membership {
    /// The latest that it has seen. Storing it is the promise to follow no lower term.
    pub record: SetRecord,
    pub standing: Standing,
    /// Names this opening of the ring, and its sent mark.
    pub opening: Epoch,
    /// How far the head has been moved back, in all.
    pub cut_len: u64,
    pub counts_synced: bool,
    /// Whether it was closed with everything synced.
    pub is_closed: bool,
}
fields!(Membership { record, standing, opening, cut_len, counts_synced, is_closed });

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Standing {
    /// It has all that it ever acknowledged.
    Intact,
    /// It is intact, unless the arbiter knows of a later opening than this. Then it is a restored backup.
    Unverified { opening: Epoch },
    /// It counts for nothing until it has caught up with a leader.
    #[default]
    InDoubt,
}
tagged!(Standing { 1 => Intact {}, 2 => Unverified { opening }, 3 => InDoubt {} });

impl Membership {
    pub(super) fn is_plausible(&self) -> bool {
        self.cut_len < 1 << 63 && (self.record.version == 0 || self.record.is_valid())
    }

    /// Rises with each record and each promise, even across a cut.
    pub(super) fn progress_count(&self, offset: u64, term: u32) -> u64 {
        offset.saturating_add(self.cut_len).saturating_add(u64::from(term) * HEADER_LEN as u64)
    }

    /// Begins a new opening of a ring that ends at `head`. `marked` is the count in the last sent mark.
    pub(super) fn reopen(self, head: u64, marked: Option<u64>, now_us: u64) -> Self {
        let standing = match (self.standing, marked) {
            (_, Some(count)) if count > self.progress_count(head, self.record.term) => {
                Standing::InDoubt
            }
            (standing, Some(_)) => standing,
            (_, None) if !self.is_closed && !self.counts_synced => Standing::InDoubt,
            (Standing::Intact, None) => Standing::Unverified { opening: self.opening },
            (standing, None) => standing,
        };
        Self { standing, opening: self.opening.next(now_us), is_closed: false, ..self }
    }
}
