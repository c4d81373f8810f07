//! What a consumer has to do, and to tell. Tracks put themselves on these lists, so that nothing has to
//! look at the tracks that are idle.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::policy::{OnFailure, OnFork};
use super::queue::{Stage, TrackId};
use crate::base::backoff::Backoff;
use crate::base::fault::Failure;
use crate::context::Events;
use crate::event::Event;
use crate::proto::{ConsumerKind, ConsumerProfile, Urgency};
use crate::wire::{Opening, Position};

/// How long a commit stays unsynced when no holder asks for a sync.
pub(super) const SYNC_LAG: Duration = Duration::from_millis(50);

/// What was chosen when the consumer was built.
pub(super) struct Rules {
    pub profile: Arc<ConsumerProfile>,
    pub prepares: bool,
    pub on_failure: OnFailure,
    pub attempts: u32,
    pub on_fork: OnFork,
    pub follows_new_histories: bool,
}

impl Rules {
    pub fn is_relay(&self) -> bool {
        self.profile.kind == ConsumerKind::Relay
    }

    pub fn consumer_name(&self) -> String {
        self.profile.name.to_string()
    }
}

pub(super) struct Agenda {
    pub rules: Rules,
    pub lanes: Vec<LaneAgenda>,
    /// The batches to prepare, each by its track and where it begins.
    pub to_prepare: VecDeque<(TrackId, Position)>,
    /// The tracks whose changes the protocol has yet to take, and how soon it should.
    pub updated: Vec<TrackId>,
    pub urgency: Urgency,
    rng: fastrand::Rng,
    events: Events,
}

/// What one sink has to do.
#[derive(Default)]
pub(super) struct LaneAgenda {
    /// The tracks that have batches.
    pub queued: Vec<TrackId>,
    /// The tracks that have commits which are not durable.
    pub unsynced: Vec<TrackId>,
    pub sync_at: Option<Instant>,
    /// Whether a holder waits for the next sync.
    pub is_sync_asked: bool,
    /// After a failure nothing is known of the sink until it has been loaded, at this time.
    pub load_at: Option<Instant>,
    /// When to commit changes to the retired producers, with or without any op.
    pub retire_at: Option<Instant>,
    /// When to ask the sink how many parked ops it holds.
    pub count_at: Option<Instant>,
    pub jumps: Vec<Jump>,
}

/// A position that is to be moved without any op: to resolve a fork, or to skip. It is tried until a
/// load shows that the sink has moved.
pub(super) struct Jump {
    pub track: TrackId,
    pub policy: OnFork,
    /// The new position is where this starts.
    pub onward: Opening,
    pub retry_at: Option<Instant>,
}

impl Agenda {
    pub fn new(rules: Rules, lanes: usize, rng: fastrand::Rng, events: Events) -> Self {
        Self {
            rules,
            lanes: (0..lanes).map(|_| LaneAgenda::default()).collect(),
            to_prepare: VecDeque::new(),
            updated: Vec::new(),
            urgency: Urgency::None,
            rng,
            events,
        }
    }

    /// The stage of a batch that is about to be queued, for the first time or again.
    pub fn first_stage(&mut self, track: TrackId, from: Position) -> Stage {
        if !self.rules.prepares {
            return Stage::Ready(Box::new(()));
        }
        self.to_prepare.push_back((track, from));
        Stage::Unprepared
    }

    /// Counts a failure, and returns the pause before the next try.
    pub fn pause_after_failure(&mut self, backoff: &mut Backoff) -> Duration {
        backoff.fail(&mut self.rng)
    }

    pub fn emit(&self, event: Event) {
        self.events.emit(event);
    }

    pub fn report_failure(&self, reason: String, failure: Failure) {
        self.emit(Event::Failing { consumer: self.rules.consumer_name(), reason, failure });
    }
}
