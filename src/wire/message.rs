//! Control messages: everything on a link but batches and the messages of channels.
//!
//! A reader ignores bytes after the fields that it knows, so a later version can add fields.

use std::collections::BTreeMap;

use super::{
    Halt, Name, Opening, Position, Progress, Refusal, RefusalKind, ReplicaMessage,
    ReportedObstacle, Retention, Seq, Stall, Terms, fields, tagged,
};

/// The body of a control frame.
///
/// A `stream` is the number that the receiving end gave to a subscription or a channel. Numbers
/// are not reused on a link, so a message that crosses the end of its stream is just ignored.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Message {
    Hello {
        hello: Hello,
    },
    /// The last frame, also in place of a `Hello`.
    Goodbye {
        reason: String,
    },
    Heartbeat {
        heartbeat: Heartbeat,
    },
    /// The sender holds this producer. It says so again whenever its copy enters an epoch.
    Offer {
        producer: Name,
        offer: Offer,
    },
    /// It no longer does, and its subscriptions are over.
    Withdraw {
        producer: Name,
    },
    Subscribe {
        stream: u32,
        subscribe: Subscribe,
    },
    /// With the halt, if that is why.
    Unsubscribe {
        stream: u32,
        halt: Option<Halt>,
    },
    /// The holder refuses a subscription, or ends it.
    End {
        stream: u32,
        ending: Ending,
    },
    /// The obstacle is that of the report's stall. It comes last, where an earlier release ignores it.
    Report {
        stream: u32,
        report: Report,
        obstacle: ReportedObstacle,
    },
    /// The holder is waiting for reports.
    Ask {
        stream: u32,
        asked: Asked,
    },
    /// The holder of a spare subscription has ops that its consumer lacks.
    Ahead {
        stream: u32,
    },
    /// The sender takes messages on this channel.
    Open {
        stream: u32,
        channel: Name,
        credit: u32,
    },
    Grant {
        stream: u32,
        credit: u32,
    },
    /// The sender has closed its channel. The other end, if it was paired with that, opens its own again.
    Close {
        stream: u32,
    },
    /// Something that the receiver has said is ignored, as it lacks the right.
    Denied {
        reason: String,
    },
    /// The holder has synced up to `mark`. The consumer holds on to what lies beyond it.
    Synced {
        stream: u32,
        mark: Position,
    },
    /// The sender has lost what followed `position`, and wants it back in frames of this stream.
    Recall {
        stream: u32,
        producer: Name,
        position: Position,
    },
    /// A consumer, which stands at `position`, has handed back all that it holds.
    Returned {
        stream: u32,
        consumer: Name,
        position: Position,
    },
    /// The sender takes no more back.
    Recalled {
        stream: u32,
    },
    /// Changes to the origin's registrations, for a standby. They apply once `is_last` has come.
    Roster {
        stream: u32,
        changes: Vec<(Name, Option<RosterEntry>)>,
        is_last: bool,
    },
    /// A consumer has halted at a fork, where its policy might have resolved it.
    Halted {
        consumer: Name,
        halt: Halt,
    },
    /// From one member of the replica set that holds this producer to another.
    Replica {
        producer: Name,
        message: ReplicaMessage,
    },
}
tagged!(Message {
    1 => Hello { hello },
    2 => Goodbye { reason },
    3 => Heartbeat { heartbeat },
    4 => Offer { producer, offer },
    5 => Withdraw { producer },
    6 => Subscribe { stream, subscribe },
    7 => Unsubscribe { stream, halt },
    8 => End { stream, ending },
    9 => Report { stream, report, obstacle },
    10 => Ask { stream, asked },
    11 => Open { stream, channel, credit },
    12 => Grant { stream, credit },
    13 => Ahead { stream },
    14 => Synced { stream, mark },
    15 => Recall { stream, producer, position },
    16 => Returned { stream, consumer, position },
    17 => Recalled { stream },
    18 => Roster { stream, changes, is_last },
    19 => Halted { consumer, halt },
    20 => Close { stream },
    21 => Denied { reason },
    22 => Replica { producer, message },
});

/// Who is at this end of a link.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub min_version: u16,
    pub max_version: u16,
    /// Optional abilities, a bit each. Unknown bits are ignored.
    pub features: u64,
    pub cluster: Name,
    pub node: Name,
    /// Random at each start, to tell a node that redials from another with its name.
    pub instance: u64,
    /// Which of the sender's peer addresses was dialled, from 1; or 0 if it did not dial.
    pub dial: u32,
    /// The silence after which the sender drops the link.
    pub timeout_ms: u32,
}
fields!(Hello { min_version, max_version, features, cluster, node, instance, dial, timeout_ms });

/// A sign of life that also measures the round trip and the offset between the clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Heartbeat {
    /// Asks for a heartbeat in return, at once.
    pub probe: bool,
    /// The sender's wall clock.
    pub sent_us: u64,
    /// The `sent_us` of the last heartbeat that the sender got, or 0.
    pub echo_us: u64,
    /// How long ago it got that one.
    pub held_us: u64,
}
fields!(Heartbeat { probe, sent_us, echo_us, held_us });

/// What a holder has of a producer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Offer {
    /// The first position that it has in its latest epoch.
    pub latest: Position,
    pub is_copy: bool,
    /// Whether it is a member of the producer's replica set. All but the leader's are copies.
    pub is_member: bool,
}

fields!(Offer { latest, is_copy } added { is_member });

/// One of an origin's registrations, which a standby keeps so that it still holds after a promotion.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RosterEntry {
    pub durable: Position,
    pub retention: Retention,
}

fields!(RosterEntry { durable, retention });

pub(crate) type Roster = BTreeMap<Name, RosterEntry>;

/// A request for the ops that follow the received position of its first report.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Subscribe {
    pub producer: Name,
    pub consumer: Name,
    pub report: Report,
    pub terms: Terms,
    /// The consumer takes the ops elsewhere, and only wants them kept here in case that path fails.
    pub is_spare: bool,
    /// The last op that an operator says both have, should the position be off the history.
    pub common: Option<Seq>,
    /// The consumer stores no positions, so the holder's record of its durable position stands in.
    pub resumes_from_holder: bool,
}
fields!(Subscribe { producer, consumer, report, terms, is_spare, common } added { resumes_from_holder });

/// What a consumer tells a holder.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Report {
    pub progress: Progress,
    /// Added to the subscription's credit.
    pub credit: u32,
    /// Why commits are not going on.
    pub stall: Option<Stall>,
}
fields!(Report { progress, credit, stall });

impl Message {
    /// A message between the members of the set that holds `producer`.
    pub fn replica(producer: &Name, message: ReplicaMessage) -> Self {
        Self::Replica { producer: producer.clone(), message }
    }
}

impl Report {
    pub fn into_message(self, stream: u32) -> Message {
        let obstacle =
            ReportedObstacle(self.stall.as_ref().and_then(|stall| stall.obstacle.clone()));
        Message::Report { stream, report: self, obstacle }
    }

    /// Gives its stall the obstacle that was sent after it.
    pub fn with(self, ReportedObstacle(obstacle): ReportedObstacle) -> Self {
        Self { stall: self.stall.map(|stall| Stall { obstacle, ..stall }), ..self }
    }
}

/// Why a holder does not serve a subscription.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    /// For good.
    Halted { halt: Halt },
    /// For now, for the reason given.
    Refused { refusal: Refusal },
    /// The holder has not got as far as where the consumer would begin.
    Behind,
    /// The consumer is off the history, and could join it where `onward` starts.
    Forked { halt: Halt, onward: Option<Opening> },
}
tagged!(Ending {
    1 => Halted { halt },
    2 => Refused { refusal },
    3 => Behind {},
    4 => Forked { halt, onward },
});

impl Ending {
    pub fn refused(kind: RefusalKind, reason: impl Into<String>) -> Self {
        Self::Refused { refusal: Refusal { kind, reason: reason.into() } }
    }
}

/// For each stage of [`Progress`], the seq up to which every advance is to be reported at once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Asked {
    pub received: Seq,
    pub committed: Seq,
    pub durable: Seq,
}
fields!(Asked { received, committed, durable });

impl Asked {
    pub fn merge(self, other: Self) -> Self {
        Self {
            received: self.received.max(other.received),
            committed: self.committed.max(other.committed),
            durable: self.durable.max(other.durable),
        }
    }

    /// Without the stages that lie beyond `seq`.
    pub fn within(self, seq: Seq) -> Self {
        let stage = |asked| if asked <= seq { asked } else { Seq(0) };
        Self {
            received: stage(self.received),
            committed: stage(self.committed),
            durable: stage(self.durable),
        }
    }

    /// Whether the step from `old` to `new` is one that the holder waits to hear of.
    pub fn awaits(self, old: Progress, new: Progress) -> bool {
        let stage = |asked, old: Seq, new: Seq| old < asked && old < new;
        stage(self.received, old.received.seq, new.received.seq)
            || stage(self.committed, old.committed.seq, new.committed.seq)
            || stage(self.durable, old.durable.seq, new.durable.seq)
    }
}
