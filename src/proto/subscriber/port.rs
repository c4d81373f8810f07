//! How the protocol and a consumer talk to each other.
//!
//! The consumer keeps a *track* for each producer that it follows. The protocol feeds batches into
//! tracks, and reads their progress back. Tracks are named by their producers.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::proto::batch::CheckedBatch;
use crate::wire::{
    Asked, Halt, Name, Opening, Patterns, Progress, Roster, Seq, Stall, Start, Terms,
};

/// The most live producers that one consumer follows, that one node holds, and that one peer offers.
pub(crate) const MAX_PRODUCERS: usize = 4096;

pub(crate) trait ConsumerPort: Send + Sync {
    fn profile(&self) -> &ConsumerProfile;

    /// Says that a producer is on offer, and asks whether to subscribe to it. Its track is made if it is new.
    fn follow(&self, producer: &Name, is_subscribed: bool, now: Instant) -> Follow;

    fn view(&self, producer: &Name) -> Option<TrackView>;

    /// Input for a producer that has no track is dropped.
    fn handle(&self, producer: &Name, input: TrackInput, now: Instant);

    /// How soon [`take_updates`](Self::take_updates) should be called. The loop is notified when it rises.
    fn poll_urgency(&self) -> Urgency;

    /// Fills `updates`, which must be empty.
    fn take_updates(&self, updates: &mut Updates);

    /// Has the sinks synced and dropped, once the commits that are under way have ended.
    fn stop(&self);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ConsumerKind {
    /// It commits ops to the application's sink, in causal order.
    Sink,
    /// It stores records as they come, and its node does not depend on them.
    Relay,
    /// It appends ops to a replica set, in causal order, and its node does not depend on them.
    Intake,
}

/// What was chosen when a consumer was built.
pub(crate) struct ConsumerProfile {
    pub name: Name,
    pub kind: ConsumerKind,
    pub patterns: Patterns,
    pub terms: Terms,
    /// Where to begin in single producers, instead of where the terms say.
    pub starts: BTreeMap<String, Start>,
    pub resumes_from_holder: bool,
    /// The range of each track's credit, in bytes.
    pub min_window: usize,
    pub max_window: usize,
}

impl ConsumerProfile {
    /// Where to begin in a producer for which there is no position.
    pub fn start_in(&self, producer: &str) -> Start {
        *self.starts.get(producer).unwrap_or(&self.terms.start)
    }

    /// The credit of a track whose link has this round trip.
    pub fn window(&self, round_trip: Duration) -> usize {
        const BYTES_PER_US: u128 = 524;
        let wanted = round_trip.as_micros() * BYTES_PER_US;
        wanted.clamp(self.min_window as u128, self.max_window as u128) as usize
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Follow {
    Yes,
    /// The track has halted or is busy. An update comes when that changes.
    NotNow,
    /// It follows [`MAX_PRODUCERS`] already.
    Full,
}

pub(crate) enum TrackInput {
    Batch(CheckedBatch),
    Ask(Asked),
    /// No holder can serve it from where it stands. A fork could be resolved to where `onward` starts.
    Verdict {
        halt: Halt,
        onward: Option<Opening>,
    },
    /// The origin's registrations, for a relay that is its standby.
    Roster(Roster),
    /// This node has opened the producer itself, so a relay must drop what it has not stored.
    Displaced,
    /// A subscription that brings ops has begun, or has ended.
    Subscribed,
    Unsubscribed,
    /// A holder has ended a subscription, with this reason if it was a refusal.
    Declined(Option<String>),
    /// The link that last brought ops is down: in good order, or not.
    HolderLeft,
    HolderLost,
    /// No link offers the producer any more.
    Unoffered,
}

/// A track as it stood at one moment.
pub(crate) struct TrackView {
    pub producer: Name,
    pub progress: Progress,
    /// The credit that its uncommitted batches take.
    pub held: usize,
    pub stall: Option<Stall>,
    pub halt: Option<Halt>,
    /// The sink is not where the subscriptions believe it to be, so they must begin again.
    pub must_resubscribe: bool,
    /// The last op that an operator says both histories have, after a fork.
    pub common: Option<Seq>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    #[default]
    None,
    /// Nobody waits for the updates, so they can gather for a while.
    Soon,
    Now,
}

#[derive(Default)]
pub(crate) struct Updates {
    /// The tracks that have changed; or all of them, once the consumer has stopped.
    pub tracks: Vec<TrackView>,
    /// The producers whose tracks have been dropped.
    pub dropped: Vec<Name>,
    /// Whether it has room again, after it was [full](Follow::Full).
    pub has_room: bool,
    pub has_stopped: bool,
}
