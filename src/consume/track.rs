//! One producer as one consumer sees it: its positions, and its batches on their way to the sink.

use std::any::Any;
use std::collections::VecDeque;
use std::mem;
use std::sync::Weak;
use std::time::Instant;

use super::{Batch, OnFork};
use crate::protocol::Backoff;
use crate::status::Stall;
use crate::wire::{Asked, Clock, Halt, Name, Opening, Position, Progress, Seq};

/// A batch that is not committed yet.
pub(super) struct Entry {
    pub batch: Batch,
    pub track: usize,
    /// The credit that returns when this entry is gone.
    pub charge: usize,
    pub state: State,
    /// The tracks, and the positions in them, that must be committed first.
    pub needs: Vec<(usize, Position)>,
    /// All that its ops say they depend on, followed or not.
    pub clock: Clock,
}

pub(super) enum State {
    Raw,
    Preparing,
    Ready(Box<dyn Any + Send>),
    /// It failed on its own, in `prepare` or in a commit.
    Failed(String),
    /// It has failed so often that it is to be parked.
    Condemned(String),
    /// A piece of a snapshot, which moves the position only if it is the last.
    Piece,
    /// A relay has had no room for it.
    Deferred,
}

impl Entry {
    pub fn take_value(&mut self) -> Option<Box<dyn Any + Send>> {
        match mem::replace(&mut self.state, State::Raw) {
            State::Ready(value) => Some(value),
            _ => None,
        }
    }
}

/// An operator's word on a fork at which a track has halted.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Ruling {
    pub policy: OnFork,
    pub common: Option<Seq>,
}

/// Why a track has no subscription, whenever it has none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LastHolder {
    /// None has served it since the consumer started.
    Unknown,
    /// It shut down in good order, as a `send` does at the end of its input.
    Left,
    Lost,
}

pub(crate) struct Track {
    pub producer: Name,
    pub progress: Progress,
    /// The charge of the entries that exist, whether queued or in a commit.
    pub held: usize,
    /// The credit that has come free since the loop last looked.
    pub freed: usize,
    pub stall: Option<Stall>,
    /// It lives while a subscription brings the ops.
    pub path: Weak<()>,
    pub last_holder: LastHolder,
    /// Why a holder last turned it away, and when.
    pub refusal: Option<(String, Instant)>,
    pub halt: Option<Halt>,
    /// The sink is not where it was believed to be, so the subscription must begin again.
    pub rewound: bool,
    pub(super) asked: Asked,
    pub(super) lane: usize,
    pub(super) queue: VecDeque<Entry>,
    /// The position after the entries that are committed or in a commit, and the charge of the latter.
    pub(super) taken: Position,
    pub(super) share_taken: usize,
    /// What the next op to arrive depends on, through what was not sent.
    pub(super) owed: Clock,
    /// When to report that the first entry is waiting for another track.
    pub(super) long_wait_at: Option<Instant>,
    /// Nothing waits for it.
    pub(super) is_retired: bool,
    /// Up to here batches are committed one at a time, to find which of them fails.
    pub(super) suspect: Position,
    pub(super) backoff: Backoff,
    pub(super) retry_at: Option<Instant>,
    /// A halt that the holder has announced and that has yet to take effect, with any way onward.
    pub(super) doom: Option<(Halt, Option<Opening>)>,
    /// With the position that it was given for.
    pub(super) ruling: Option<(Position, Ruling)>,
    pub(super) is_resolving: bool,
    /// Where the record that last failed on its own begins and ends, and where an operator has said to skip to.
    pub(super) blamed: Option<(Position, Position)>,
    pub(super) skip_to: Option<Position>,
    /// Whether it is on its lane's lists, and on the list of news for the loop.
    pub(super) is_queued: bool,
    pub(super) is_unsynced: bool,
    pub(super) is_news: bool,
}

impl Track {
    /// `position` must be durable.
    pub(super) fn new(producer: Name, position: Position, lane: usize) -> Self {
        Self {
            producer,
            progress: Progress::at(position),
            held: 0,
            freed: 0,
            stall: None,
            halt: None,
            rewound: false,
            asked: Asked::default(),
            lane,
            queue: VecDeque::new(),
            taken: position,
            share_taken: 0,
            owed: Clock::default(),
            long_wait_at: None,
            is_retired: false,
            suspect: Position::START,
            backoff: Backoff::default(),
            retry_at: None,
            doom: None,
            ruling: None,
            is_resolving: false,
            blamed: None,
            skip_to: None,
            path: Weak::new(),
            last_holder: LastHolder::Unknown,
            refusal: None,
            is_queued: false,
            is_unsynced: false,
            is_news: false,
        }
    }

    /// An operator's word holds only for as long as the track stays where it had halted.
    pub fn ruling(&self) -> Option<Ruling> {
        self.ruling.filter(|&(at, _)| at == self.progress.received).map(|(_, ruling)| ruling)
    }

    /// Whether it takes no more batches, now or soon.
    pub fn is_ending(&self) -> bool {
        self.halt.is_some() || self.doom.is_some() || self.is_resolving
    }

    pub(super) fn entry_mut(&mut self, from: Position) -> Option<&mut Entry> {
        let index = self.queue.partition_point(|entry| entry.batch.to() <= from);
        self.queue.get_mut(index).filter(|entry| entry.batch.from() == from)
    }

    pub(super) fn release(&mut self, charge: usize) {
        self.held -= charge;
        self.freed += charge;
    }

    /// Drops the queue, and stands at `position`. No entry may be in a commit.
    pub(super) fn reset(&mut self, position: Position) {
        self.queue.clear();
        self.release(self.held);
        self.owed.clear();
        self.taken = position;
        let durable = self.progress.durable.within(position);
        self.progress = Progress { received: position, committed: position, durable };
        self.recover();
    }

    /// Forgets the failures of the record at the front.
    pub(super) fn recover(&mut self) {
        (self.backoff, self.retry_at, self.long_wait_at, self.stall) = Default::default();
    }

    /// Whether the holder waits for a sync that would move the durable position.
    pub(super) fn is_asked_to_sync(&self) -> bool {
        let durable = self.progress.durable.seq;
        self.asked.durable > durable && self.progress.committed.seq > durable
    }
}
