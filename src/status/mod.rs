//! A snapshot of a node: how far everything has got, and why it has not got further.

mod holding;

pub(crate) use holding::describe;

use std::time::Duration;

pub use crate::wire::{Stall, StallCause};

/// From this age on, a backlog has a cause worth naming.
pub(crate) const LONG_LAG: Duration = Duration::from_secs(1);

macro_rules! snapshots {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, PartialEq)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(rename_all = "snake_case"))]
        #[non_exhaustive]
        $item
    )*};
}

snapshots! {
    /// What [`Node::status`](crate::Node::status) finds. With the feature `serde` it can be serialised.
    ///
    /// Positions are seqs, and times are in seconds.
    pub struct Status {
        /// The node's name.
        pub node: String,
        /// The links that are up, and then the addresses that are dialled in vain.
        pub links: Vec<LinkStatus>,
        /// Its producers, and its relays' copies.
        pub producers: Vec<ProducerStatus>,
        /// Each producer that each of its consumers has met.
        pub consumers: Vec<ConsumerStatus>,
        /// The latest 32 events, oldest first.
        pub events: Vec<EventStatus>,
    }

    /// An [`Event`](crate::Event) of late.
    pub struct EventStatus {
        /// How long ago it happened.
        pub age_s: f64,
        /// Its line for a log.
        pub text: String,
    }

    /// A link, or an address with which there is none.
    pub struct LinkStatus {
        /// The address that is dialled, or that the peer came from.
        pub address: String,
        /// The peer's name, if the link is up.
        pub peer: Option<String>,
        /// The round trip of the last heartbeat, queueing included.
        pub round_trip_s: Option<f64>,
        /// Why it is not up.
        pub error: Option<String>,
    }

    /// A producer at one of its holders.
    pub struct ProducerStatus {
        /// Its name.
        pub name: String,
        /// Whether this is a relay's copy.
        pub is_copy: bool,
        /// The last op here.
        pub appended: u64,
        /// The last that is synced. In a ring in memory all are.
        pub synced: u64,
        /// The size of its ring in bytes, or `None` for a source.
        pub capacity: Option<u64>,
        /// The bytes of that which some consumer still needs.
        pub pinned: u64,
        /// How soon the ring is full, at the rate at which those bytes came, unless it overwrites.
        pub full_in_s: Option<f64>,
        /// Why it takes no more ops.
        pub stopped: Option<String>,
        /// Why its application is not appending, as [told](crate::Producer::set_input_stall).
        pub input_stall: Option<String>,
        /// The consumers that are registered here, as of their last reports.
        pub consumers: Vec<ConsumerStatus>,
    }

    /// One consumer's way through one producer, as its own node or a holder sees it.
    pub struct ConsumerStatus {
        /// The consumer's name.
        pub consumer: String,
        /// The producer's name.
        pub producer: String,
        /// The last op sent, which only the holder that it is taken from knows.
        pub sent: Option<u64>,
        /// The last op in the consumer's memory.
        pub received: u64,
        /// The last op committed to its sink.
        pub committed: u64,
        /// The last op committed and synced.
        pub durable: u64,
        /// The ops at this node that it has not committed.
        pub lag_ops: u64,
        /// The age of the first of those, by its producer's clock. A source cannot tell.
        pub lag_s: Option<f64>,
        /// Whether it is what keeps the oldest retained op here from being freed.
        pub pins_ring: bool,
        /// Why it is not getting on.
        pub stall: Option<Stall>,
    }

}

/// The seconds since a time on a wall clock.
pub(crate) fn age_s(now_us: u64, then_us: u64) -> f64 {
    now_us.saturating_sub(then_us) as f64 / 1e6
}
