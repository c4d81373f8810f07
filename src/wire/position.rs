//! Places in a producer's history.

use std::fmt;

use super::fields;

/// The number of an op within its producer: 1, 2, 3 and so on, without holes.
///
/// `Seq(0)` stands before the first op.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[expect(clippy::exhaustive_structs, reason = "the formats fix its fields")]
pub struct Seq(pub u64);
fields!(Seq { 0 });

impl Seq {
    /// Wraps, so that no number from a peer or a file can cause a panic.
    #[inline]
    pub(crate) fn plus(self, ops: u64) -> Self {
        Self(self.0.wrapping_add(ops))
    }
}

impl fmt::Display for Seq {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// One opening of a producer's store. Epochs are ordered by term, then by ordinal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[expect(clippy::exhaustive_structs, reason = "the formats fix its fields")]
pub struct Epoch {
    /// Carried over from one opening to the next, and raised by a promotion.
    pub term: u32,
    /// The time of the opening in microseconds since 1970, or a little above the previous
    /// ordinal if the clock is behind that.
    pub ordinal: u64,
}
fields!(Epoch { term, ordinal });

impl Epoch {
    /// The epoch of an opening at `wall_us` that follows this one.
    ///
    /// Under a clock that has been set back, a step of just one would give two copies of a store the
    /// same epoch, and their histories would mix unnoticed.
    pub(crate) fn next(self, wall_us: u64) -> Self {
        let stepped = self.ordinal.saturating_add(1 + wall_us % 1_000_000);
        Self { ordinal: if wall_us > self.ordinal { wall_us } else { stepped }, ..self }
    }
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.term, self.ordinal)
    }
}

/// How far something has got in one producer. Positions are ordered by epoch, then by seq.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[expect(clippy::exhaustive_structs, reason = "the formats fix its fields")]
pub struct Position {
    /// The last epoch entered.
    pub epoch: Epoch,
    /// The last op passed.
    pub seq: Seq,
}
fields!(Position { epoch, seq });

impl Position {
    /// Before every epoch and every op: where a new consumer stands.
    pub const START: Self = Self { epoch: Epoch { term: 0, ordinal: 0 }, seq: Seq(0) };
    /// The same, unless it lies beyond a history that has been cut back to `head`.
    pub(crate) fn within(self, head: Self) -> Self {
        Self { seq: self.seq.min(head.seq), ..self }.min(head)
    }

    pub(crate) const END: Self =
        Self { epoch: Epoch { term: u32::MAX, ordinal: u64::MAX }, seq: Seq(u64::MAX) };
}

impl fmt::Display for Position {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "op {} of epoch {}", self.seq, self.epoch)
    }
}

/// How far one consumer has got in one producer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// Checked, and in the consumer's memory.
    pub received: Position,
    /// Committed to its sink.
    pub committed: Position,
    /// Committed and synced. Only this frees space in a ring.
    pub durable: Position,
}
fields!(Progress { received, committed, durable });

impl Progress {
    pub(crate) fn at(position: Position) -> Self {
        Self { received: position, committed: position, durable: position }
    }
}

/// The body of an epoch record: an epoch, and the position at which it began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Opening {
    pub epoch: Epoch,
    pub parent: Position,
}
fields!(Opening { epoch, parent });

impl Opening {
    /// The position just after the epoch record.
    pub fn start(self) -> Position {
        Position { epoch: self.epoch, seq: self.parent.seq }
    }
}
