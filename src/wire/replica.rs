//! What the members of a replica set say to each other.

use super::{Name, Position, SetRecord, fields, tagged};

/// The bit in a hello's features by which a node says that it understands these messages.
pub(crate) const REPLICA_FEATURE: u64 = 1;

/// A member *fetches* records from another, which *feeds* it. The fetching end numbers the stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ReplicaMessage {
    /// It is sent whenever it changes. A takeover needs no other message.
    State {
        state: Box<MemberState>,
    },
    /// The sender has closed its ring.
    Leave,
    /// Asks for the records after a position, or with none for all that are retained.
    Fetch {
        stream: u32,
        term: u32,
        after: Option<Position>,
    },
    /// That position is not on the sender's history. `last` is the highest one below it that is.
    Diverged {
        stream: u32,
        last: Position,
    },
    /// The feed is refused or over. The receiver may ask again.
    End {
        stream: u32,
    },
    Mark {
        stream: u32,
        mark: Mark,
    },
    Ack {
        stream: u32,
        ack: Ack,
    },
    /// How far the fetching member knows these consumers to have got durably, beyond what its roster says.
    Served {
        stream: u32,
        consumers: Vec<(Name, Position)>,
    },
}
tagged!(ReplicaMessage {
    1 => State { state },
    2 => Leave {},
    3 => Fetch { stream, term, after },
    4 => Diverged { stream, last },
    5 => End { stream },
    6 => Mark { stream, mark },
    7 => Ack { stream, ack },
    8 => Served { stream, consumers },
});

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct MemberState {
    /// The latest that the sender knows. Its stance is in this record's term.
    pub record: SetRecord,
    pub stance: Stance,
    /// A hash of the patterns of the writers that it would take in.
    pub writers: u64,
}
fields!(MemberState { record, stance, writers });

/// What a member is doing in its term.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Stance {
    /// It waits for its disk or for the arbiter.
    Busy,
    /// It follows nobody, and has durably promised to follow no leader of a lower term.
    Idle {
        answer: Answer,
    },
    Following,
    /// It has taken the term, and looks for the best history.
    Gathering,
    /// It has the best history, and feeds the others.
    Leading,
}
tagged!(Stance {
    1 => Busy {},
    2 => Idle { answer },
    3 => Following {},
    4 => Gathering {},
    5 => Leading {},
});

/// What an idle member brings to a takeover.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Answer {
    pub head: Position,
    /// Whether it still has all that it ever acknowledged.
    pub is_intact: bool,
    /// Whether it has given up on the term's leader.
    pub has_lost_leader: bool,
    /// From a leader that has handed over, the member that is to go next.
    pub successor: Option<Name>,
}
fields!(Answer { head, is_intact, has_lost_leader, successor });

/// What a feed says besides its records.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mark {
    pub released: Position,
    /// The sender's head when the feed began. A member that has reached it is intact.
    pub goal: Position,
    /// It is to be echoed, which confirms the leader's term for a read.
    pub round: u64,
}
fields!(Mark { released, goal, round });

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ack {
    /// What is in the sender's ring, and so has left its buffers.
    pub copied: Position,
    /// What counts towards a release. There is none while the sender is not intact.
    pub held: Option<Position>,
    pub round: u64,
}
fields!(Ack { copied, held, round });
