//! One sink of a consumer, and the order in which it does things.

use std::time::{Duration, Instant};

use super::track::{Entry, State, Track};
use super::work::{Duty, Kit};
use super::{Advance, OnFork};
use crate::protocol::Backoff;
use crate::status::Stall;
use crate::wire::{Opening, Position};

/// How long an op waits for another before that is reported.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(1);

/// A fork that is to be resolved. It is tried until a load shows that the sink has moved.
pub(super) struct Resolution {
    pub track: usize,
    pub policy: OnFork,
    pub onward: Opening,
    /// When to try again.
    pub due: Option<Instant>,
}

pub(super) struct Lane {
    /// Absent while a worker has it, and once the lane is closed.
    pub kit: Option<Box<Kit>>,
    /// Whether it has been synced since its consumer was asked to stop.
    has_had_last_sync: bool,
    pub is_closed: bool,
    /// The tracks that have entries, and those that have commits which are not durable.
    pub queued: Vec<usize>,
    pub unsynced: Vec<usize>,
    pub sync_at: Option<Instant>,
    /// A relay's last sync found its rings still syncing, so the next is not hurried.
    pub is_sync_lagging: bool,
    /// After a failure nothing is known of the sink until it has been loaded, at this time.
    pub load_at: Option<Instant>,
    /// When to commit a retirement, with or without any op.
    pub retire_at: Option<Instant>,
    /// When to ask the sink how many parked ops it holds.
    pub count_at: Option<Instant>,
    pub resolutions: Vec<Resolution>,
    pub backoff: Backoff,
    /// Why the sink itself does not work.
    pub stall: Option<Stall>,
    /// When its latest work began.
    pub started: Option<Instant>,
}

impl Lane {
    pub fn new(kit: Kit) -> Self {
        Self {
            kit: Some(Box::new(kit)),
            has_had_last_sync: false,
            is_closed: false,
            queued: Vec::new(),
            unsynced: Vec::new(),
            sync_at: None,
            is_sync_lagging: false,
            load_at: None,
            retire_at: None,
            count_at: None,
            resolutions: Vec::new(),
            backoff: Backoff::default(),
            stall: None,
            started: None,
        }
    }

    /// Whether it is free, and has something to do now or later.
    pub fn is_pending(&self) -> bool {
        self.kit.is_some()
            && (!self.queued.is_empty()
                || !self.resolutions.is_empty()
                || self.sync_at.or(self.load_at).or(self.retire_at).is_some())
    }

    pub fn deadline(&self, tracks: &[Track]) -> Option<Instant> {
        self.kit.as_ref()?;
        let timers = self
            .queued
            .iter()
            .filter_map(|&track| tracks[track].retry_at.or(tracks[track].long_wait_at));
        let timers = timers.chain(self.resolutions.iter().filter_map(|open| open.due));
        let timers = timers.chain(self.sync_at).chain(self.retire_at).chain(self.count_at);
        self.load_at.or_else(|| timers.min())
    }

    /// What a consumer that is stopping has left to do. A sink whose syncs lag gets just one more.
    pub fn last_duty(&mut self) -> Duty {
        match self.load_at {
            None if self.retire_at.is_some() => Duty::Commit,
            None if self.sync_at.is_some() && !(self.is_sync_lagging && self.has_had_last_sync) => {
                self.has_had_last_sync = true;
                Duty::Sync
            }
            _ => Duty::Close,
        }
    }

    /// Picks the next duty, and fills the kit for it with up to `share` of each track's charge.
    pub fn next_duty(&mut self, tracks: &mut [Track], share: usize, now: Instant) -> Option<Duty> {
        if let Some(load_at) = self.load_at {
            return (now >= load_at).then_some(Duty::Load);
        }
        let is_asked = || {
            !self.is_sync_lagging
                && self.unsynced.iter().any(|&track| tracks[track].is_asked_to_sync())
        };
        if self.sync_at.is_some_and(|at| now >= at) || is_asked() {
            return Some(Duty::Sync);
        }
        if self.count_at.is_some_and(|at| now >= at) {
            return Some(Duty::CountParked);
        }
        if let Some(open) = self.resolutions.iter().find(|open| open.due.is_none_or(|at| now >= at))
        {
            let Track { producer, progress, .. } = &tracks[open.track];
            let advance = Advance {
                producer: producer.clone(),
                track: open.track,
                from: progress.committed,
                to: open.onward.start(),
            };
            self.kit.as_mut()?.changes.advances.push(advance);
            return Some(Duty::Resolve(open.policy, open.onward));
        }
        self.queued.retain(|&index| {
            let track = &mut tracks[index];
            track.retry_at.take_if(|&mut at| now >= at);
            (track.is_queued, track.share_taken) = (!track.queue.is_empty(), 0);
            track.is_queued
        });
        let duty = self.take_entries(tracks, share, now);
        let kit = self.kit.as_mut()?;
        for &index in &self.queued {
            let Track { producer, progress, taken, .. } = &tracks[index];
            if *taken > progress.committed {
                kit.changes.advances.push(Advance {
                    producer: producer.clone(),
                    track: index,
                    from: progress.committed,
                    to: *taken,
                });
            }
        }
        duty.or(self.retire_at.filter(|&at| now >= at).map(|_| Duty::Commit))
    }

    /// Goes round the tracks for as long as one entry lets another through, so that a group is in
    /// causal order. An entry that has to go alone ends the search, if it is the first.
    fn take_entries(&mut self, tracks: &mut [Track], share: usize, now: Instant) -> Option<Duty> {
        let kit = self.kit.as_mut()?;
        loop {
            let before = kit.entries.len();
            let mut is_any_waiting = false;
            for turn in 0..self.queued.len() {
                let index = self.queued[turn];
                while let Some(entry) =
                    tracks[index].queue.front().filter(|_| tracks[index].retry_at.is_none())
                {
                    let duty = match &entry.state {
                        State::Ready(_) => Duty::Commit,
                        State::Condemned(fault) => Duty::Park(fault.clone()),
                        State::Piece => Duty::Restore,
                        State::Raw | State::Preparing | State::Failed(_) | State::Deferred => break,
                    };
                    let is_waiting = unmet(entry, tracks).is_some();
                    let track = &mut tracks[index];
                    let goes_alone =
                        !matches!(duty, Duty::Commit) || track.progress.committed < track.suspect;
                    track.long_wait_at =
                        is_waiting.then(|| track.long_wait_at.unwrap_or(now + LONG_WAIT));
                    is_any_waiting |= is_waiting;
                    if is_waiting
                        || track.share_taken >= share
                        || goes_alone && !kit.entries.is_empty()
                    {
                        break;
                    }
                    let entry = track.queue.pop_front()?;
                    (track.taken, track.share_taken) =
                        (entry.batch.to(), track.share_taken + entry.charge);
                    kit.changes.inherited.merge(&entry.clock);
                    kit.entries.push(entry);
                    if goes_alone {
                        // The others come first next time, so a long search for a fault starves nobody.
                        self.queued.rotate_left(turn + 1);
                        return Some(duty);
                    }
                }
            }
            if kit.entries.len() == before || !is_any_waiting {
                break;
            }
        }
        (!kit.entries.is_empty()).then(|| {
            self.queued.rotate_left(1);
            Duty::Commit
        })
    }
}

/// A dependency of `entry` that is neither committed, nor earlier in the group that it would join.
pub(super) fn unmet(entry: &Entry, tracks: &[Track]) -> Option<(usize, Position)> {
    entry.needs.iter().copied().find(|&(index, position)| {
        let other = &tracks[index];
        let reached = if other.lane == tracks[entry.track].lane {
            other.taken
        } else {
            other.progress.committed
        };
        reached < position && !other.is_retired
    })
}
