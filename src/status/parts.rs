//! The parts of a node's status.

use std::time::Duration;

use super::histogram::Histogram;
use crate::wire::Stall;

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
    /// Counts since a node started.
    #[derive(Default)]
    pub struct Counters {
        /// The bytes written to its links, before any encryption.
        pub bytes_sent: u64,
        /// The bytes read from them.
        pub bytes_received: u64,
        /// Links that came up with a peer whose last link had gone down.
        pub reconnects: u64,
        /// What either end refused for want of a right. A denial that repeats on a link counts once.
        pub denials: u64,
        /// Halts of its consumers, and of those of its producers.
        pub halts: u64,
        /// Consumers that a full ring has evicted.
        pub evictions: u64,
        /// Failures of its handlers and sinks.
        pub sink_failures: u64,
    }

    /// A [source](crate::source), such as an outbox.
    pub struct SourceStatus {
        /// Its producer's name.
        pub name: String,
        /// Whether it is served from here now.
        pub is_served: bool,
        /// Why it is not getting on. A replica that only waits for the lock has no fault.
        pub fault: Option<String>,
        /// How long the oldest op has waited that is not numbered, or that some consumer has not
        /// committed. During a fault it is at least the length of that.
        pub lag_s: f64,
        /// The numbered ops that its store still holds.
        pub log_ops: u64,
        /// What its store last said of itself.
        pub backlog: Backlog,
    }

    /// A consumer or a relay, over all its producers.
    pub struct SinkStatus {
        /// The consumer's name.
        pub consumer: String,
        /// Why its sink does not work or does not answer.
        pub stall: Option<Stall>,
        /// The parked ops that its sink [holds](crate::Sink::count_parked), or else that it has parked since it started.
        pub parked: u64,
        /// From each op's append, by its producer's clock, to its commit. The ops of a batch all count
        /// with the age of the first, and an append's time is up to a kernel tick early.
        pub delivery_times: Histogram,
        /// How long each commit took, its handler included.
        pub commit_times: Histogram,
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
        /// Whether the peer shut down in good order, and has not been back since.
        #[cfg_attr(feature = "serde", serde(default))]
        pub has_left: bool,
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
        /// The age of the first of those, by its producer's clock. For a source it is sampled
        /// once a second, and is `None` if the source gives its ops no times.
        pub lag_s: Option<f64>,
        /// Whether it is what keeps the oldest retained op here from being freed.
        pub pins_ring: bool,
        /// Why it is not getting on.
        pub stall: Option<Stall>,
        /// Whether it has a subscription now.
        #[cfg_attr(feature = "serde", serde(default))]
        pub is_linked: bool,
    }
}

/// What a source's store holds, from [`Source::measure`](crate::source::Source::measure).
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
#[non_exhaustive]
pub struct Backlog {
    /// The rows that wait to be numbered.
    pub rows: u64,
    /// How long the oldest of those has waited, in seconds.
    pub waited_s: f64,
    /// How long another writer has kept the store from numbering them, in seconds.
    #[cfg_attr(feature = "serde", serde(default))]
    pub blocked_s: f64,
    /// The bytes of the numbered ops that it keeps.
    pub log_bytes: u64,
    /// Each other producer whose rows wait in the same store and are not being numbered, with their count.
    pub unserved: Vec<(String, u64)>,
}

/// The seconds since a time on a wall clock.
pub(crate) fn age_s(now_us: u64, then_us: u64) -> f64 {
    now_us.saturating_sub(then_us) as f64 / 1e6
}
