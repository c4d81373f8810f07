//! A consumer, a channel and a member that only note what they are given, and do what a test says.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};

use super::pair::name;
use crate::error::LinkError;
use crate::proto::{
    ArbiterCall, ArbiterReply, ChannelPort, ChannelProfile, ConnectionId, ConsumerKind,
    ConsumerPort, ConsumerProfile, Follow, PipeId, ReplicaPort, ReplicaStatus, Requests,
    TrackInput, TrackView, Updates, Urgency, message_cost,
};
use crate::wire::{Asked, Halt, Name, Patterns, Position, Progress, Roster, SetRecord, Terms};

/// It has one track, for producer `p`, and halts at any verdict.
pub struct FakeConsumer {
    profile: ConsumerProfile,
    track: Mutex<FakeTrack>,
}

#[derive(Default)]
pub struct FakeTrack {
    pub progress: Progress,
    pub asked: Asked,
    pub halt: Option<Halt>,
    pub roster: Option<Roster>,
    pub is_subscribed: bool,
    pub is_full: bool,
    held: usize,
    has_update: bool,
}

impl FakeConsumer {
    pub fn new(consumer: &str, kind: ConsumerKind, position: Position) -> Self {
        let profile = ConsumerProfile {
            name: name(consumer),
            kind,
            patterns: Patterns::new(&[]),
            terms: Terms::default(),
            starts: BTreeMap::new(),
            resumes_from_holder: false,
            min_window: 64 << 10,
            max_window: 64 << 10,
        };
        Self {
            profile,
            track: Mutex::new(FakeTrack {
                progress: Progress::at(position),
                ..FakeTrack::default()
            }),
        }
    }

    pub fn fresh() -> Self {
        Self::new("c", ConsumerKind::Sink, Position::START)
    }

    pub fn accepting_snapshots(mut self) -> Self {
        self.profile.terms.takes_snapshots = true;
        self
    }

    pub fn track(&self) -> MutexGuard<'_, FakeTrack> {
        self.track.lock()
    }

    pub fn received(&self) -> u64 {
        self.track().progress.received.seq.0
    }

    /// Commits and syncs all that it has.
    pub fn commit(&self) {
        let mut track = self.track();
        track.progress = Progress::at(track.progress.received);
        track.held = 0;
        track.has_update = true;
    }
}

impl ConsumerPort for FakeConsumer {
    fn profile(&self) -> &ConsumerProfile {
        &self.profile
    }

    fn follow(&self, _: &Name, _: bool, _: Instant) -> Follow {
        match &*self.track() {
            FakeTrack { is_full: true, .. } => Follow::Full,
            FakeTrack { halt: Some(_), .. } => Follow::NotNow,
            _ => Follow::Yes,
        }
    }

    fn view(&self, producer: &Name) -> Option<TrackView> {
        let FakeTrack { progress, held, ref halt, .. } = *self.track();
        let (producer, halt) = (producer.clone(), halt.clone());
        Some(TrackView {
            producer,
            progress,
            held,
            stall: None,
            halt,
            must_resubscribe: false,
            common: None,
        })
    }

    fn handle(&self, _: &Name, input: TrackInput, _: Instant) {
        let mut track = self.track();
        match input {
            TrackInput::Batch(batch) => {
                track.progress.received = batch.to;
                track.held += batch.charge;
            }
            TrackInput::Ask(asked) => track.asked = asked,
            TrackInput::Verdict { halt, .. } => {
                track.halt = Some(halt);
                track.has_update = true;
            }
            TrackInput::Roster(roster) => track.roster = Some(roster),
            TrackInput::Subscribed => track.is_subscribed = true,
            TrackInput::Unsubscribed => track.is_subscribed = false,
            _ => {}
        }
    }

    fn poll_urgency(&self) -> Urgency {
        if self.track().has_update { Urgency::Now } else { Urgency::None }
    }

    fn take_updates(&self, updates: &mut Updates) {
        self.track().has_update = false;
        updates.tracks.extend(self.view(&name("p")));
    }

    fn stop(&self) {}
}

/// It has at most one pipe, and each frame is one message.
pub struct FakeChannel {
    profile: ChannelProfile,
    state: Mutex<FakePipe>,
}

#[derive(Default)]
pub struct FakePipe {
    pub link: Option<ConnectionId>,
    pub outgoing: Vec<Vec<u8>>,
    pub incoming: Vec<Vec<u8>>,
    /// The credit that is to go back to the peer.
    pub taken: usize,
}

impl FakeChannel {
    pub fn new() -> Self {
        let profile = ChannelProfile { name: name("talk"), partner: name("talk"), priority: 0 };
        Self { profile, state: Mutex::default() }
    }

    pub fn pipe(&self) -> MutexGuard<'_, FakePipe> {
        self.state.lock()
    }
}

impl ChannelPort for FakeChannel {
    fn profile(&self) -> &ChannelProfile {
        &self.profile
    }

    fn open_pipe(&self, link: ConnectionId, _: Name) -> PipeId {
        self.pipe().link = Some(link);
        0
    }

    fn close_pipe(&self, _: PipeId) {
        self.pipe().link = None;
    }

    fn deliver(&self, _: PipeId, body: &[u8]) -> Result<usize, LinkError> {
        self.pipe().incoming.push(body.into());
        Ok(message_cost(body.len()))
    }

    fn take_credit(&self, _: PipeId) -> Option<usize> {
        Some(mem::take(&mut self.pipe().taken)).filter(|&taken| taken > 0)
    }

    fn drain(&self, _: PipeId, send: &mut dyn FnMut(&[u8])) -> usize {
        self.pipe()
            .outgoing
            .pop()
            .inspect(|body| send(body))
            .map_or(0, |body| message_cost(body.len()))
    }

    fn take_ready(&self, visit: &mut dyn FnMut(ConnectionId)) {
        self.pipe().link.into_iter().for_each(visit);
    }

    fn close(&self) {
        self.pipe().link = None;
    }
}

/// The record that an arbiter holds.
pub type FakeArbiter = Arc<Mutex<Option<SetRecord>>>;

/// A member's application that asks for nothing, with an arbiter that answers at once.
pub struct FakeMember {
    arbiter: FakeArbiter,
    reply: Mutex<Option<ArbiterReply>>,
}

impl FakeMember {
    pub fn new(arbiter: FakeArbiter) -> Self {
        Self { arbiter, reply: Mutex::new(None) }
    }
}

impl ReplicaPort for FakeMember {
    fn take_requests(&self) -> Option<Requests> {
        Some(Requests { reply: Some(self.reply.lock().take()?), handover: None })
    }

    fn writers_digest(&self) -> u64 {
        0
    }

    fn asked_round(&self) -> u64 {
        0
    }

    fn call_arbiter(&self, call: ArbiterCall) {
        let mut record = self.arbiter.lock();
        if let ArbiterCall::Swap { old, new } = call
            && record.as_ref().map_or(0, |record| record.version) == old.version
        {
            *record = Some(*new);
        }
        *self.reply.lock() = Some(Ok(record.clone()));
    }

    fn dial_members(&self, _: &SetRecord) {}

    fn set_led_term(&self, _: Option<u32>) {}

    fn publish(&self, _: ReplicaStatus) {}
}
