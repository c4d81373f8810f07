//! Decides what a consumer does next. It runs none of the application's code, and reads no clock.
//!
//! A batch stays queued until a commit of it succeeds, and while it waits it occupies no worker.

mod failure;
mod fork;
mod gate;
mod outcome;
mod skip;
mod status;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::lane::Lane;
use super::scheduler::Urgency;
use super::track::{Entry, State, Track};
use super::work::{Duty, Kit, Work};
use super::{Batch, Checkpoint, OnFailure, OnFork};
use crate::causality::NodeClock;
use crate::event::Events;
use crate::protocol::{Checked, Patterns};
use crate::status::{Histogram, Stall};
use crate::wire::{Asked, Clock, Name, Position, Progress, Start};

/// The most producers that one consumer follows.
pub(crate) const MAX_PRODUCERS: usize = 4096;

/// How often a sink that can count its parked ops is asked to.
const COUNT_GAP: Duration = Duration::from_secs(2);

/// What was chosen when the consumer was built.
pub(super) struct Rules {
    pub consumer: Name,
    pub patterns: Patterns,
    /// A relay has none. It stores ops as they come, and its node does not depend on them.
    pub node_clock: Option<Arc<NodeClock>>,
    pub start: Start,
    pub starts: BTreeMap<String, Start>,
    pub window: usize,
    pub widest_window: usize,
    pub prepares: bool,
    pub on_failure: OnFailure,
    pub attempts: u32,
    pub on_fork: OnFork,
    pub follows_new_histories: bool,
}

pub(crate) struct Schedule {
    rules: Rules,
    pub tracks: Vec<Track>,
    pub(super) by_name: BTreeMap<Name, usize>,
    lanes: Vec<Lane>,
    retired: BTreeSet<Name>,
    /// The producers whose retirement has been undone, until the sink has stored that.
    reinstated: BTreeSet<Name>,
    /// The dependencies on producers that are not followed, kept to bound them.
    passed_on: Clock,
    /// The entries to prepare, each by its track and where it begins.
    raw: VecDeque<(usize, Position)>,
    /// The tracks of which the loop has something to hear, and how soon.
    pub news: Vec<usize>,
    pub(super) urgency: Urgency,
    /// The one that went to sleep last is woken first, as its cache is the warmest.
    pub(super) idle_workers: Vec<usize>,
    pub(super) is_stopping: bool,
    /// Why the application has paused it.
    pause: Option<Stall>,
    /// Why commits were left unsynced at the stop.
    pub(super) last_fault: Option<String>,
    /// As the sink last counted them, and those that have been parked since.
    parked: u64,
    delivery_times: Histogram,
    commit_times: Histogram,
    rng: fastrand::Rng,
    events: Events,
}

impl Schedule {
    /// The checkpoint must be durable.
    pub(super) fn new(
        rules: Rules,
        kits: Vec<Kit>,
        checkpoint: Checkpoint,
        rng: fastrand::Rng,
        events: Events,
    ) -> Self {
        let mut schedule = Self {
            rules,
            tracks: Vec::new(),
            by_name: BTreeMap::new(),
            lanes: kits.into_iter().map(Lane::new).collect(),
            retired: checkpoint.retired.clone(),
            reinstated: BTreeSet::new(),
            passed_on: checkpoint.inherited.clone(),
            raw: VecDeque::new(),
            news: Vec::new(),
            urgency: Urgency::None,
            idle_workers: Vec::new(),
            is_stopping: false,
            pause: None,
            last_fault: None,
            parked: 0,
            delivery_times: Histogram::default(),
            commit_times: Histogram::default(),
            rng,
            events,
        };
        for (producer, position) in checkpoint.positions.iter() {
            schedule.add_track(producer.clone(), position);
        }
        schedule.publish_loaded(&checkpoint);
        schedule
    }

    /// Notes the first lane's count of parked ops. A sink that gives none is not asked again.
    pub(super) fn counted_parked(&mut self, parked: Option<u64>, now: Instant) {
        self.parked = parked.unwrap_or(self.parked);
        self.lanes[0].count_at = parked.map(|_| now + COUNT_GAP);
    }

    fn publish_loaded(&self, checkpoint: &Checkpoint) {
        if let Some(clock) = &self.rules.node_clock {
            clock.merge(
                &self.rules.consumer,
                checkpoint.positions.iter().chain(checkpoint.inherited.iter()),
            );
        }
    }

    fn add_track(&mut self, producer: Name, position: Position) -> usize {
        let index = self.tracks.len();
        self.tracks.push(Track::new(producer.clone(), position, index % self.lanes.len()));
        self.tracks[index].is_retired = self.retired.contains(&producer);
        self.by_name.insert(producer, index);
        index
    }

    /// The track of `producer`, which is made if it is new and the limit allows.
    pub fn track_of(&mut self, producer: &Name) -> Option<usize> {
        self.find(producer).or_else(|| {
            (self.tracks.len() < MAX_PRODUCERS)
                .then(|| self.add_track(producer.clone(), Position::START))
        })
    }

    pub fn find(&self, producer: &str) -> Option<usize> {
        self.by_name.get(producer).copied()
    }

    /// Where to begin in a producer for which there is no position.
    pub fn start_in(&self, producer: &str) -> Start {
        *self.rules.starts.get(producer).unwrap_or(&self.rules.start)
    }

    /// The credit of a track whose link has this round trip.
    pub fn window(&self, round_trip: Duration) -> usize {
        const BYTES_PER_US: u128 = 524;
        (round_trip.as_micros() * BYTES_PER_US)
            .clamp(self.rules.window as u128, self.rules.widest_window as u128) as usize
    }

    fn is_relay(&self) -> bool {
        self.rules.node_clock.is_none()
    }

    /// Why a track's commits are not going on.
    pub fn stall(&self, track: usize) -> Option<&Stall> {
        let track = &self.tracks[track];
        self.lanes[track.lane].stall.as_ref().or(self.pause.as_ref()).or(track.stall.as_ref())
    }

    pub(super) fn set_pause(&mut self, pause: Option<Stall>) {
        if self.pause != pause {
            self.pause = pause;
            (0..self.tracks.len()).for_each(|track| self.tell(track, Urgency::Now));
            // An inline consumer is run by this.
            self.urgency = Urgency::Now;
        }
    }

    /// Queues a batch, unless the track has been turned back or stopped since it was sent.
    pub fn receive(
        &mut self,
        index: usize,
        Checked { records, from, to, charge, is_plain }: Checked,
    ) {
        let track = &mut self.tracks[index];
        if track.rewound || track.is_ending() || self.is_stopping {
            return;
        }
        let batch = Batch::new(track.producer.clone(), records, from, to);
        track.held += charge;
        if is_plain && track.owed.is_empty() || self.is_relay() && to > from {
            self.enqueue(index, batch, charge, Vec::new(), Clock::default());
        } else {
            self.receive_mixed(index, batch, charge);
        }
    }

    fn enqueue(
        &mut self,
        track: usize,
        batch: Batch,
        charge: usize,
        needs: Vec<(usize, Position)>,
        clock: Clock,
    ) {
        let state = self.fresh_state(track, batch.from());
        self.push(Entry { batch, track, charge, state, needs, clock });
    }

    fn push(&mut self, entry: Entry) {
        let (index, to) = (entry.track, entry.batch.to());
        let track = &mut self.tracks[index];
        if !mem::replace(&mut track.is_queued, true) {
            self.lanes[track.lane].queued.push(index);
        }
        track.queue.push_back(entry);
        self.progress(index, |progress| progress.received = to);
    }

    /// The state of an entry that is about to be queued, for the first time or again.
    fn fresh_state(&mut self, track: usize, from: Position) -> State {
        if !self.rules.prepares {
            return State::Ready(Box::new(()));
        }
        self.raw.push_back((track, from));
        State::Raw
    }

    pub fn ask(&mut self, track: usize, asked: Asked) {
        self.tracks[track].asked = asked;
        self.tell(track, Urgency::Now);
    }

    /// Changes a track's progress, and decides how soon its holder must hear of that.
    fn progress(&mut self, index: usize, change: impl FnOnce(&mut Progress)) {
        let track = &mut self.tracks[index];
        let old = track.progress;
        change(&mut track.progress);
        let is_urgent =
            track.asked.awaits(old, track.progress) || track.freed >= self.rules.window / 4;
        self.tell(index, if is_urgent { Urgency::Now } else { Urgency::Soon });
    }

    fn tell(&mut self, track: usize, urgency: Urgency) {
        if !mem::replace(&mut self.tracks[track].is_news, true) {
            self.news.push(track);
        }
        self.urgency = self.urgency.max(urgency);
    }

    /// Moves the tracks that have news to `news`.
    pub(super) fn take_news(&mut self, news: &mut Vec<usize>) {
        news.append(&mut self.news);
        for &track in &*news {
            (self.tracks[track].is_news, self.tracks[track].freed) = (false, 0);
        }
        self.urgency = Urgency::None;
    }

    /// Commits come before preparing, as only they free memory.
    pub fn next_work(&mut self, now: Instant) -> Option<Work> {
        let share = if self.pause.is_some() { 0 } else { self.rules.window.div_ceil(2) };
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            let duty = match lane.kit {
                None => continue,
                Some(_) if self.is_stopping => Some(lane.last_duty()),
                Some(_) => lane.next_duty(&mut self.tracks, share, now),
            };
            self.report_long_waits(index, now);
            if let Some(duty) = duty {
                self.lanes[index].started = Some(now);
                return self.start(index, duty);
            }
        }
        while let Some((track, from)) = self.raw.pop_front().filter(|_| !self.is_stopping) {
            if let Some(entry @ Entry { state: State::Raw, .. }) =
                self.tracks[track].entry_mut(from)
            {
                entry.state = State::Preparing;
                return Some(Work::Prepare { track, batch: entry.batch.share() });
            }
        }
        None
    }

    /// The node's clock moves before the commit, as its handler may append, or tell a thread that does.
    fn start(&mut self, lane: usize, duty: Duty) -> Option<Work> {
        let mut kit = self.lanes[lane].kit.take()?;
        if let Duty::Commit | Duty::Park(_) | Duty::Restore = duty {
            let changes = &mut kit.changes;
            if self.lanes[lane].retire_at.is_some() {
                changes.retired.clone_from(&self.retired);
                changes.reinstated.clone_from(&self.reinstated);
            }
            if let Some(clock) = &self.rules.node_clock {
                let advances =
                    changes.advances.iter().map(|advance| (&advance.producer, advance.to));
                clock.merge(&self.rules.consumer, advances.chain(changes.inherited.iter()));
            }
        }
        Some(Work::Lane { lane, kit, duty })
    }

    /// Whether a worker that is idle might find something to do, or a timer to watch.
    pub(super) fn has_work(&self) -> bool {
        self.is_stopping || !self.raw.is_empty() || self.lanes.iter().any(Lane::is_pending)
    }

    /// When work will be due without any new batch.
    pub fn deadline(&self) -> Option<Instant> {
        self.lanes.iter().filter_map(|lane| lane.deadline(&self.tracks)).min()
    }

    /// Whether it has stopped, and every sink has been dropped.
    pub fn is_over(&self) -> bool {
        self.lanes.iter().all(|lane| lane.is_closed)
    }
}
