//! What a node tells its application about peers and failures.

use std::fmt;

use crate::base::fault::Failure;
use crate::error::{LinkError, SetProblem};
use crate::log::Stopped;
use crate::wire::{Halt, Position, RefusalKind, Seq};

/// Something that happened in a node. Its `Display` form is a line for a log.
///
/// Each is also sent to `tracing`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A handshake has ended well.
    #[non_exhaustive]
    LinkUp {
        /// The peer's name.
        peer: String,
        /// The address that was dialled, or that the peer came from.
        address: String,
    },
    /// A link that was up has ended.
    #[non_exhaustive]
    LinkDown {
        /// The peer's name.
        peer: String,
        /// Why it ended.
        error: LinkError,
    },
    /// A link did not come up. A dialler tells of the same failure only once in a row, and a listener
    /// of the same host's once a minute.
    #[non_exhaustive]
    LinkFailed {
        /// The address that was dialled, or that the peer came from.
        address: String,
        /// Why it failed.
        error: LinkError,
    },
    /// A consumer, of this node or of one of its producers, has stopped taking a producer's ops.
    #[non_exhaustive]
    Halted {
        /// The consumer's name.
        consumer: String,
        /// The producer and the cause.
        halt: Halt,
    },
    /// A consumer of this node has left a branch that lost a fork, and follows the producer again.
    #[non_exhaustive]
    Resolved {
        /// The consumer's name.
        consumer: String,
        /// The producer's name.
        producer: String,
        /// Where it stood.
        from: Position,
        /// Where it stands now.
        to: Position,
        /// Whether it has undone the ops of that branch, or kept their effects.
        rolled_back: bool,
    },
    /// A consumer of this node cannot follow a producer for now.
    #[non_exhaustive]
    Refused {
        /// The consumer's name.
        consumer: String,
        /// The producer's name.
        producer: String,
        /// Why not.
        reason: String,
        /// The same as a code.
        kind: RefusalKind,
    },
    /// A consumer's handler or sink has failed, and will be tried again.
    #[non_exhaustive]
    Failing {
        /// The consumer's name.
        consumer: String,
        /// What failed, with the producer and the ops if they are to blame.
        reason: String,
        /// What the handler or the sink returned.
        failure: Failure,
    },
    /// An op has waited for over a second for one that it depends on.
    #[non_exhaustive]
    Waiting {
        /// The consumer's name.
        consumer: String,
        /// The producer of the op that waits.
        producer: String,
        /// Its seq.
        seq: Seq,
        /// The producer that it waits for.
        on_producer: String,
        /// The op that the consumer must reach there.
        on_seq: Seq,
    },
    /// A full ring of this node has stopped keeping ops for a consumer that lags too much.
    #[non_exhaustive]
    Evicted {
        /// The consumer's name.
        consumer: String,
        /// The producer's name.
        producer: String,
    },
    /// A relay's copy has been full for over a second, so it takes no more of that producer.
    #[non_exhaustive]
    CopyFull {
        /// The producer's name.
        producer: String,
        /// The consumers that it waits for; none if no consumer has come yet.
        consumers: Vec<String>,
    },
    /// A consumer has set aside a record that kept failing.
    #[non_exhaustive]
    Parked {
        /// The consumer's name.
        consumer: String,
        /// The producer's name.
        producer: String,
        /// The record's first op.
        first: Seq,
        /// Its last op.
        last: Seq,
    },
    /// A source is not served for now, because it has failed or another node holds its lock.
    #[non_exhaustive]
    SourceDown {
        /// The producer's name.
        producer: String,
        /// Why not.
        reason: String,
        /// What the source returned, unless it only waits for the lock.
        failure: Option<Failure>,
    },
    /// A source has been opened, and is served from here.
    #[non_exhaustive]
    SourceUp {
        /// The producer's name.
        producer: String,
        /// Where its new epoch begins.
        start: Position,
    },
    /// Either this node or a peer has ignored something that the other has no right to. It is told once on a link.
    #[non_exhaustive]
    Denied {
        /// The peer's name.
        peer: String,
        /// Who may not do what.
        reason: String,
    },
    /// A consumer of this node has passed over ops, as it was told to.
    #[non_exhaustive]
    Skipped {
        /// The consumer's name.
        consumer: String,
        /// The producer's name.
        producer: String,
        /// The first op that has had no effect.
        first: Seq,
        /// The last.
        last: Seq,
    },
    /// A task's step has failed, and will be taken again. The same failure is told only once in a row.
    #[non_exhaustive]
    TaskFailing {
        /// The task's name.
        task: String,
        /// What failed.
        reason: String,
        /// What the step returned.
        failure: Failure,
    },
    /// A producer of this node takes no more ops, though it was not closed.
    #[non_exhaustive]
    ProducerStopped {
        /// The producer's name.
        producer: String,
        /// Why.
        reason: Stopped,
    },
    /// A thread of the node has panicked outside the calls that may fail, and what it ran has stopped.
    /// A syncer's panic is told as [`ProducerStopped`](Self::ProducerStopped).
    #[non_exhaustive]
    Panicked {
        /// What has stopped: a consumer, a source, a task or the node's loop.
        what: String,
        /// The panic's message.
        failure: Failure,
    },
    /// A producer of this node has been told to forget a standby, so its ops no longer wait for that.
    #[non_exhaustive]
    StandbyForgotten {
        /// The producer's name.
        producer: String,
        /// The standby's name.
        standby: String,
        /// How many standbys its ops still wait for.
        left: usize,
    },
    /// A replica set of which this node is a member has a new active leader.
    #[non_exhaustive]
    NewLeader {
        /// The producer that the set holds.
        producer: String,
        /// The leader's term.
        term: u32,
        /// The name of its node.
        leader: String,
    },
    /// Something has gone wrong with such a set. The node's status says whether it still is.
    #[non_exhaustive]
    SetProblem {
        /// The producer that the set holds.
        producer: String,
        /// What is wrong.
        problem: SetProblem,
    },
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::LinkUp { peer, address } => write!(f, "linked with {peer:?} at {address}"),
            Self::LinkDown { peer, error } => write!(f, "the link with {peer:?} is down: {error}"),
            Self::LinkFailed { address, error } => write!(f, "no link with {address}: {error}"),
            Self::Halted { consumer, halt } => write!(f, "consumer {consumer:?}: {halt}"),
            Self::Resolved { consumer, producer, from, to, rolled_back } => {
                let how = if *rolled_back { "rolling back" } else { "keeping" };
                write!(
                    f,
                    "consumer {consumer:?} has moved from {from} to {to} in {producer:?}, {how} what it had after op {}",
                    to.seq
                )
            }
            Self::Refused { consumer, producer, reason, .. } => {
                write!(f, "consumer {consumer:?} cannot follow {producer:?} for now: {reason}")
            }
            Self::Failing { consumer, reason, .. } => write!(f, "consumer {consumer:?}: {reason}"),
            Self::Waiting { consumer, producer, seq, on_producer, on_seq } => {
                write!(
                    f,
                    "consumer {consumer:?} holds op {seq} of {producer:?} until it has op {on_seq} of {on_producer:?}: give it a path to that producer, or if that has gone for good, retire it (Node::retire)"
                )
            }
            Self::Evicted { consumer, producer } => {
                write!(f, "the full ring of {producer:?} has evicted consumer {consumer:?}")
            }
            Self::CopyFull { producer, consumers } if consumers.is_empty() => {
                write!(f, "the copy of {producer:?} is full, and waits for its first consumer")
            }
            Self::CopyFull { producer, consumers } => write!(
                f,
                "the copy of {producer:?} is full, and waits for {consumers:?}: run them, or forget them"
            ),
            Self::Parked { consumer, producer, first, last } => {
                write!(f, "consumer {consumer:?} parked ops {first} to {last} of {producer:?}")
            }
            Self::SourceDown { producer, reason, .. } => {
                write!(f, "producer {producer:?} is not served from here for now: {reason}")
            }
            Self::SourceUp { producer, start } => {
                write!(f, "producer {producer:?} is served from here, after {start}")
            }
            Self::Denied { reason, .. } => write!(f, "denied: {reason}"),
            Self::Skipped { consumer, producer, first, last } => {
                write!(f, "consumer {consumer:?} has skipped ops {first} to {last} of {producer:?}")
            }
            Self::TaskFailing { task, reason, .. } => write!(f, "{task}: {reason}"),
            Self::StandbyForgotten { producer, standby, left: 0 } => write!(
                f,
                "{producer:?} has forgotten its last standby, {standby:?}: its ops now leave with no copy on another machine"
            ),
            Self::StandbyForgotten { producer, standby, left } => {
                write!(
                    f,
                    "{producer:?} no longer waits for standby {standby:?}; standbys left: {left}"
                )
            }
            Self::NewLeader { producer, term, leader } => {
                write!(f, "{leader:?} leads replica set {producer:?} in term {term}")
            }
            Self::SetProblem { producer, problem } => {
                write!(f, "replica set {producer:?}: {problem}")
            }
            Self::Panicked { what, failure } => write!(f, "{what} has stopped: {failure}"),
            Self::ProducerStopped { producer, reason } => {
                write!(f, "producer {producer:?} has stopped: {reason}")
            }
        }
    }
}
