//! Who is at the other end of a link, and how links and their streams are named.

use std::ops::RangeInclusive;
use std::time::Duration;

slotmap::new_key_type! {
    /// Names a connection. One that has ended names no other, so a stale id is harmless.
    pub(crate) struct ConnectionId;
}

/// A subscription or a recall, by its connection and its number there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId {
    pub connection: ConnectionId,
    pub number: u32,
}

impl StreamId {
    /// The keys of one connection, in a map of streams.
    pub fn all_on(connection: ConnectionId) -> RangeInclusive<Self> {
        Self { connection, number: 0 }..=Self { connection, number: u32::MAX }
    }
}

/// A node at the other end of a link.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Peer {
    /// Its name.
    pub name: String,
    /// The address that was dialled, or that it came from.
    pub address: String,
    /// The round trip of the last heartbeat, queueing included.
    pub round_trip: Option<Duration>,
    /// How far its wall clock is ahead of this host's, in microseconds.
    pub clock_offset_us: Option<i64>,
    /// The channels that it has opened and that have no partner here, which shows a mistyped name.
    pub unpaired_channels: Vec<String>,
}

/// How this end came by a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Side {
    /// It connected.
    Dialled,
    /// It listened.
    Accepted,
}

/// How a connection came to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Origin {
    /// By the dialler with this number.
    Dialled(u32),
    Accepted,
    Attached(Side),
    /// The two ends of the link over which a node's consumers read its own producers. It has no socket.
    LocalHolder,
    LocalConsumer,
}

impl Origin {
    pub fn is_local(self) -> bool {
        matches!(self, Self::LocalHolder | Self::LocalConsumer)
    }

    /// `None` for the link that never leaves the node.
    pub fn side(self) -> Option<Side> {
        match self {
            Self::Dialled(_) => Some(Side::Dialled),
            Self::Accepted => Some(Side::Accepted),
            Self::Attached(side) => Some(side),
            Self::LocalHolder | Self::LocalConsumer => None,
        }
    }
}
