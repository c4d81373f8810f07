//! Why delivery of a producer cannot go on.

use std::fmt;

use super::{Name, Position, Seq, fields, tagged};

/// A consumer has stopped taking one producer's ops, because going on would break a guarantee.
///
/// Its other producers are not affected. The message names the way out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Halt {
    producer: Name,
    cause: Cause,
}
fields!(Halt { producer, cause });

/// The reason for a [`Halt`].
#[derive(Clone, Debug, PartialEq, Eq)]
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
    /// A consumer has seen a later opening of the producer than the one that serves it.
    #[non_exhaustive]
    Superseded {
        /// Where that consumer stands.
        position: Position,
        /// The holder's last position.
        head: Position,
    },
    /// A record that the holder retains fails its checksum.
    #[non_exhaustive]
    Damage {
        /// The first op that cannot be read.
        first: Seq,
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
    5 => Damage { first },
    6 => Failed { first, last, fault },
    7 => TooManyDependencies { first },
});

impl Halt {
    pub(crate) fn new(producer: Name, cause: Cause) -> Self {
        Self { producer, cause }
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
        const RESTORE: &str = "Run the producer on the store that this consumer last read, \
                               or start the consumer again with an empty sink";
        write!(f, "producer {:?} halted: ", self.producer)?;
        match &self.cause {
            Cause::Gap { position, base } => write!(
                f,
                "gap: the consumer is at op {}, but the holder has nothing up to op {}. \
                 Give the consumer an empty sink and start it at the earliest op (`--start earliest`), \
                 or let it take a snapshot; to avoid this, have each holder expect it from the start",
                position.seq, base.seq
            ),
            Cause::Fork { position, common } => write!(
                f,
                "fork: the consumer has ops {} to {} of epoch {}, which the producer's history \
                 lacks, as when a backup is restored. {RESTORE}",
                common.plus(1),
                position.seq,
                position.epoch
            ),
            Cause::UnknownEpoch { position } => write!(
                f,
                "fork: the consumer is at {position}, an epoch that the producer never had, as \
                 when its store is recreated, copied or kept in memory. {RESTORE}"
            ),
            Cause::Superseded { position, head } => write!(
                f,
                "superseded: a consumer has reached {position}, but this copy of the producer \
                 ends at {head}. Stop this copy, and run the newer one"
            ),
            Cause::Damage { first } => write!(
                f,
                "damage: the record that holds op {first} fails its checksum in the producer's \
                 ring. Reopen the ring, which reads it afresh from its synced file"
            ),
            Cause::TooManyDependencies { first } => write!(
                f,
                "the ops from {first} on depend on too many producers. Retire those that have gone for good, and start the consumer again"
            ),
            Cause::Failed { first, last, fault } => write!(
                f,
                "ops {first} to {last} keep failing: {fault}. Mend the handler, or let it park \
                 such ops, and start the consumer again"
            ),
        }
    }
}
