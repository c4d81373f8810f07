//! Why delivery of a producer cannot go on.

use std::fmt;

use super::{Name, Position, Seq, fields, tagged};

/// A consumer has stopped taking one producer's ops, because going on would break a guarantee.
///
/// Its other producers are not affected. The message names the way out.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Halt {
    producer: Name,
    cause: Box<Cause>,
}

fields!(Halt { producer, cause });

/// The reason for a [`Halt`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(
    feature = "serde",
    derive(serde::Serialize, serde::Deserialize),
    serde(rename_all = "snake_case")
)]
#[non_exhaustive]
pub enum Cause {
    /// The holder no longer has ops that the consumer needs.
    #[non_exhaustive]
    Gap {
        /// Where the consumer stands.
        position: Position,
        /// The lowest position that the holder can serve from.
        base: Position,
    },
    /// The consumer has ops that are not in the producer's history.
    #[non_exhaustive]
    Fork {
        /// Where the consumer stands.
        position: Position,
        /// The last op that both have.
        common: Seq,
    },
    /// The consumer stands in an epoch that the holder has never known.
    #[non_exhaustive]
    UnknownEpoch {
        /// Where the consumer stands.
        position: Position,
    },
    /// The consumer stands in an earlier store of this name, such as an earlier ring in memory.
    #[non_exhaustive]
    Recreated {
        /// Where the consumer stands.
        position: Position,
    },
    /// A later opening of the producer has been at work elsewhere.
    #[non_exhaustive]
    Superseded {
        /// How far that one is known to have got.
        position: Position,
        /// The holder's last position.
        head: Position,
    },
    /// Records that the holder retains fail their checksums.
    #[non_exhaustive]
    Damage {
        /// The first op that cannot be read.
        first: Seq,
        /// The last that is known to be affected.
        last: Seq,
    },
    /// A record kept failing in the consumer's handler.
    #[non_exhaustive]
    Failed {
        /// The record's first op.
        first: Seq,
        /// Its last op.
        last: Seq,
        /// What the handler said.
        fault: String,
    },
    /// An op depends on more producers than a consumer can keep track of.
    #[non_exhaustive]
    TooManyDependencies {
        /// The first op that is not taken.
        first: Seq,
    },
}
tagged!(Cause {
    1 => Gap { position, base },
    2 => Fork { position, common },
    3 => UnknownEpoch { position },
    4 => Superseded { position, head },
    5 => Damage { first, last },
    6 => Failed { first, last, fault },
    7 => TooManyDependencies { first },
    8 => Recreated { position },
});

impl Cause {
    pub(crate) fn damage_at(first: Seq) -> Self {
        Self::Damage { first, last: first }
    }

    /// Where the consumer stands, if the cause is that this is off the holder's history.
    pub(crate) fn forked_at(&self) -> Option<Position> {
        match *self {
            Self::Fork { position, .. }
            | Self::UnknownEpoch { position }
            | Self::Recreated { position } => Some(position),
            _ => None,
        }
    }
}

impl Halt {
    pub(crate) fn new(producer: Name, cause: Cause) -> Self {
        Self { producer, cause: Box::new(cause) }
    }

    /// The producer whose ops have stopped.
    pub fn producer(&self) -> &str {
        &self.producer
    }

    /// Why they have stopped.
    pub fn cause(&self) -> &Cause {
        &self.cause
    }
}

impl std::error::Error for Halt {}

impl fmt::Display for Halt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "producer {:?} halted: ", self.producer)?;
        match self.cause() {
            Cause::Gap { position, base } => write!(
                f,
                "gap: the consumer is at op {}, but the holder no longer has the ops up to {}. Skip those ops \
                 (Consumer::skip), start an empty sink at the earliest op, or let the consumer take a \
                 snapshot. To avoid this, have each holder expect it from the start",
                position.seq, base.seq
            ),
            Cause::Fork { position, common } => write!(
                f,
                "fork: the consumer has ops {} to {} of epoch {}, which the producer's history lacks, \
                 as after a restore or a failover. Roll them back or keep them (Consumer::resolve)",
                common.plus(1),
                position.seq,
                position.epoch
            ),
            Cause::UnknownEpoch { position } => write!(
                f,
                "fork: the consumer is at {position}, an epoch that the producer never had, as when an \
                 old copy of its store is run. Name the last op that both have (Consumer::resolve)"
            ),
            Cause::Recreated { position } => write!(
                f,
                "fork: its store has been recreated, and the consumer is at {position} of an earlier \
                 one. Run the producer on that store, or reset the consumer (Consumer::resolve)"
            ),
            Cause::Superseded { position, head } => write!(
                f,
                "superseded: another copy of the producer has reached {position}, and this one ends at \
                 {head}. Run the newer one, and stop this one"
            ),
            Cause::Damage { first, last } => write!(
                f,
                "damage: ops {first} to {last} cannot be read in the holder's ring. Reopen the ring, \
                 which reads its synced file afresh; if the damage stays, restore it, or promote a \
                 relay's copy (Ring::promote)"
            ),
            Cause::TooManyDependencies { first } => write!(
                f,
                "the ops from {first} on depend on too many producers. Retire those that have gone for \
                 good (Node::retire), and start the consumer again"
            ),
            Cause::Failed { first, last, fault } => write!(
                f,
                "ops {first} to {last} keep failing: {fault}. Mend the handler and start the consumer \
                 again, or skip them (Consumer::skip)"
            ),
        }
    }
}
