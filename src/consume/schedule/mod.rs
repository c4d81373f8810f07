//! Decides what a consumer does next. It runs none of the application's code, and reads no clock.
//!
//! A batch stays queued until a commit of it succeeds, and while it waits it occupies no worker.

mod failure;

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use super::job::{Job, Kit, Outcome, Task};
use super::lane::Lane;
use super::scheduler::Urgency;
use super::track::{Entry, State, Track};
use super::{Batch, Checkpoint, OnFailure};
use crate::event::{Event, Events};
use crate::protocol::Checked;
use crate::wire::{Asked, Halt, Name, Position, Progress};

/// The most producers that one consumer follows.
pub(crate) const MAX_PRODUCERS: usize = 4096;
/// How long a commit stays unsynced when no holder asks for a sync.
const SYNC_LAG: Duration = Duration::from_millis(50);

/// What was chosen when the consumer was built.
pub(super) struct Rules {
    pub consumer: Name,
    pub window: usize,
    pub prepares: bool,
    pub on_failure: OnFailure,
    pub attempts: u32,
}

pub(crate) struct Schedule {
    rules: Rules,
    pub tracks: Vec<Track>,
    pub(super) by_name: BTreeMap<Name, usize>,
    lanes: Vec<Lane>,
    /// The entries to prepare, each by its track and where it begins.
    raw: VecDeque<(usize, Position)>,
    /// The tracks of which the loop has something to hear, and how soon.
    pub news: Vec<usize>,
    pub(super) urgency: Urgency,
    /// The one that went to sleep last is woken first, as its cache is the warmest.
    pub(super) idle_workers: Vec<usize>,
    pub(super) is_stopping: bool,
    /// Why commits were left unsynced at the stop.
    pub(super) last_fault: Option<String>,
    rng: fastrand::Rng,
    events: Events,
}

impl Schedule {
    /// The checkpoint must be durable.
    pub(super) fn new(
        rules: Rules,
        kits: impl Iterator<Item = Box<Kit>>,
        checkpoint: Checkpoint,
        rng: fastrand::Rng,
        events: Events,
    ) -> Self {
        let mut schedule = Self {
            rules,
            tracks: Vec::new(),
            by_name: BTreeMap::new(),
            lanes: kits.map(Lane::new).collect(),
            raw: VecDeque::new(),
            news: Vec::new(),
            urgency: Urgency::None,
            idle_workers: Vec::new(),
            is_stopping: false,
            last_fault: None,
            rng,
            events,
        };
        for (producer, position) in checkpoint.positions {
            schedule.add_track(producer, position);
        }
        schedule
    }

    fn add_track(&mut self, producer: Name, position: Position) -> usize {
        let index = self.tracks.len();
        self.tracks.push(Track::new(producer.clone(), position, index % self.lanes.len()));
        self.by_name.insert(producer, index);
        index
    }

    /// The track of `producer`, which is made if it is new and the limit allows.
    pub fn track_of(&mut self, producer: &Name) -> Option<usize> {
        let known = self.by_name.get(producer).copied();
        known.or_else(|| {
            (self.tracks.len() < MAX_PRODUCERS)
                .then(|| self.add_track(producer.clone(), Position::START))
        })
    }

    /// The credit that a track can offer, which is negative while it holds a huge batch.
    pub fn room(&self, track: usize) -> i64 {
        self.rules.window as i64 - self.tracks[track].held as i64
    }

    /// Why a track's commits are not going on.
    pub fn stall(&self, track: usize) -> Option<&str> {
        let track = &self.tracks[track];
        self.lanes[track.lane].stall.as_deref().or(track.stall.as_deref())
    }

    /// Queues a batch, unless the track has been turned back or stopped since it was sent.
    pub fn receive(&mut self, index: usize, Checked { records, from, to, charge }: Checked) {
        let track = &mut self.tracks[index];
        if track.rewound || track.is_ending() || self.is_stopping {
            return;
        }
        let batch = Batch::new(track.producer.clone(), records, from, to);
        track.held += charge;
        if !mem::replace(&mut track.is_queued, true) {
            self.lanes[track.lane].queued.push(index);
        }
        let state = self.fresh_state(index, from);
        self.tracks[index].queue.push_back(Entry { batch, track: index, charge, state });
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

    /// Halts a track once the batches that it has are committed.
    pub fn doom(&mut self, track: usize, halt: Halt) {
        self.tracks[track].doom = Some(halt);
        self.meet_doom(track);
    }

    fn meet_doom(&mut self, index: usize) {
        let track = &mut self.tracks[index];
        if let Some(halt) = track.doom.take_if(|_| track.held == 0) {
            self.halt(index, halt);
        }
    }

    fn halt(&mut self, index: usize, halt: Halt) {
        let track = &mut self.tracks[index];
        track.reset(track.progress.committed);
        (track.halt, track.doom) = (Some(halt.clone()), None);
        self.events.emit(Event::Halted { consumer: self.rules.consumer.to_string(), halt });
        self.tell(index, Urgency::Now);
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
    pub(super) fn next_job(&mut self, now: Instant) -> Option<Job> {
        for (index, lane) in
            self.lanes.iter_mut().enumerate().filter(|(_, lane)| lane.kit.is_some())
        {
            let task = if self.is_stopping {
                Some(lane.last_task())
            } else {
                lane.next_task(&mut self.tracks, self.rules.window.div_ceil(2), now)
            };
            if let Some(task) = task {
                return lane.kit.take().map(|kit| Job::Lane { lane: index, kit, task });
            }
        }
        while let Some((track, from)) = self.raw.pop_front().filter(|_| !self.is_stopping) {
            if let Some(entry @ Entry { state: State::Raw, .. }) =
                self.tracks[track].entry_mut(from)
            {
                entry.state = State::Preparing;
                return Some(Job::Prepare { track, batch: entry.batch.share() });
            }
        }
        None
    }

    pub(super) fn finish(&mut self, outcome: Outcome, now: Instant) {
        match outcome {
            Outcome::Prepared { track, batch, result } => {
                let entry = self.tracks[track].entry_mut(batch.from());
                let is_awaited = |entry: &&mut Entry| {
                    matches!(entry.state, State::Preparing) && entry.batch.to() == batch.to()
                };
                if let Some(entry) = entry.filter(is_awaited) {
                    entry.state = result.map_or_else(State::Failed, State::Ready);
                    self.judge_front(track, now);
                }
            }
            Outcome::Done { lane, mut kit, task, result } => {
                match (task, result) {
                    (_, Ok(Some(checkpoint))) => self.loaded(lane, &checkpoint, now),
                    (Task::Sync, Ok(None)) => self.synced(lane),
                    (task, Ok(None)) => self.committed(&mut kit, &task, now),
                    (task, Err(fault)) => self.failed(lane, &mut kit, task, fault, now),
                }
                kit.advances.clear();
                self.lanes[lane].kit = Some(kit);
            }
            Outcome::Closed { lane } => {
                let lane = &mut self.lanes[lane];
                lane.is_closed = true;
                if !lane.unsynced.is_empty() {
                    self.last_fault = Some(
                        lane.stall
                            .take()
                            .unwrap_or_else(|| "a commit failed just before the stop".into()),
                    );
                }
                self.urgency = Urgency::Now;
            }
        }
    }

    fn committed(&mut self, kit: &mut Kit, task: &Task, now: Instant) {
        let mut entries = kit.entries.drain(..).peekable();
        while let Some(Entry { batch, track: index, charge, .. }) = entries.next() {
            self.tracks[index].release(charge);
            if entries.peek().is_some_and(|next| next.track == index) {
                continue;
            }
            if let Task::Park(_) = task {
                self.events.emit(Event::Parked {
                    consumer: self.rules.consumer.to_string(),
                    producer: batch.producer().into(),
                    first: batch.from().seq.plus(1),
                    last: batch.to().seq,
                });
            }
            self.tracks[index].recover();
            self.progress(index, |progress| progress.committed = batch.to());
            self.owe_sync(index, now);
            self.judge_front(index, now);
            self.meet_doom(index);
        }
    }

    fn owe_sync(&mut self, index: usize, now: Instant) {
        let track = &mut self.tracks[index];
        if !mem::replace(&mut track.is_unsynced, true) {
            let lane = &mut self.lanes[track.lane];
            lane.unsynced.push(index);
            lane.sync_at.get_or_insert(now + SYNC_LAG);
        }
    }

    fn synced(&mut self, lane: usize) {
        (self.lanes[lane].sync_at, self.lanes[lane].backoff) = Default::default();
        self.set_lane_stall(lane, None);
        while let Some(track) = self.lanes[lane].unsynced.pop() {
            self.tracks[track].is_unsynced = false;
            self.progress(track, |progress| progress.durable = progress.committed);
        }
    }

    /// Whether a worker that is idle might find something to do, or a timer to watch.
    pub(super) fn has_work(&self) -> bool {
        self.is_stopping || !self.raw.is_empty() || self.lanes.iter().any(Lane::is_pending)
    }

    /// When a job will be due without any new batch.
    pub fn deadline(&self) -> Option<Instant> {
        self.lanes.iter().filter_map(|lane| lane.deadline(&self.tracks)).min()
    }

    /// Whether it has stopped, and every sink has been dropped.
    pub fn is_over(&self) -> bool {
        self.lanes.iter().all(|lane| lane.is_closed)
    }
}
