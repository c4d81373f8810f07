//! A note of where a producer's input stood, which the ring's header keeps with the ops.

use crate::wire::{Epoch, Opening, Position, Seq, fields};

/// The application's note of its place in some input, from [`Producer::bookmark`](crate::Producer::bookmark).
///
/// An input that can be read again needs no bookmark for each op. To go on exactly after a crash,
/// return to the place in `bytes`, and pass over the `last - seq` ops that were made from there on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Bookmark {
    /// What was stored.
    pub bytes: Vec<u8>,
    /// The last op that had been appended then.
    pub seq: Seq,
    /// The last op that the ring has from the opening that stored it, if that has ended.
    pub last: Seq,
    /// That opening.
    pub(super) epoch: Epoch,
}

fields!(Bookmark { bytes, seq, last, epoch });

impl Bookmark {
    /// The most bytes that a bookmark holds.
    pub const MAX_LEN: usize = 4096;

    /// Notes where its opening ended, as the ring is opened again. The header may not know that, if the
    /// opening after it was killed before it had stored one.
    pub(super) fn reopened(self, openings: &[Opening], head: Position) -> Self {
        let mut ends = openings.iter().map(|opening| opening.parent).chain([head]);
        let end = ends.find(|end| end.epoch == self.epoch);
        Self { last: end.map_or(self.last.min(head.seq), |end| end.seq), ..self }
    }
}
