//! A note of where a producer's input stood, which the ring's header keeps with the ops.

use crate::wire::{Epoch, Position, Seq, fields};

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

    /// Notes where the ring's head stands as the ring is opened.
    pub(super) fn reopened(self, head: Position) -> Self {
        let last = if head.epoch == self.epoch { head.seq } else { self.last.min(head.seq) };
        Self { last, ..self }
    }
}
