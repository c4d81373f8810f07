//! One sink of a consumer, and the order in which it does things.

use std::time::Instant;

use super::Advance;
use super::job::{Kit, Task};
use super::track::{State, Track};
use crate::protocol::Backoff;

pub(super) struct Lane {
    /// Absent while a job has it, and once the lane is closed.
    pub kit: Option<Box<Kit>>,
    pub is_closed: bool,
    /// The tracks that have entries, and those that have commits which are not durable.
    pub queued: Vec<usize>,
    pub unsynced: Vec<usize>,
    pub sync_at: Option<Instant>,
    /// After a failure nothing is known of the sink until it has been loaded, at this time.
    pub load_at: Option<Instant>,
    pub backoff: Backoff,
    /// Why the sink itself does not work.
    pub stall: Option<String>,
}

impl Lane {
    pub fn new(kit: Box<Kit>) -> Self {
        Self {
            kit: Some(kit),
            is_closed: false,
            queued: Vec::new(),
            unsynced: Vec::new(),
            sync_at: None,
            load_at: None,
            backoff: Backoff::default(),
            stall: None,
        }
    }

    /// Whether it is free, and has something to do now or later.
    pub fn is_pending(&self) -> bool {
        self.kit.is_some()
            && (!self.queued.is_empty() || self.sync_at.is_some() || self.load_at.is_some())
    }

    pub fn deadline(&self, tracks: &[Track]) -> Option<Instant> {
        self.kit.as_ref()?;
        let retries = self.queued.iter().filter_map(|&track| tracks[track].retry_at);
        self.load_at.or_else(|| retries.chain(self.sync_at).min())
    }

    /// What a consumer that is stopping has left to do.
    pub fn last_task(&self) -> Task {
        if self.load_at.is_none() && !self.unsynced.is_empty() { Task::Sync } else { Task::Close }
    }

    /// Picks the next task, and fills the kit for it with up to `share` of each track's charge.
    pub fn next_task(&mut self, tracks: &mut [Track], share: usize, now: Instant) -> Option<Task> {
        if let Some(load_at) = self.load_at {
            return (now >= load_at).then_some(Task::Load);
        }
        if self.sync_at.is_some_and(|at| now >= at)
            || self.unsynced.iter().any(|&track| tracks[track].is_asked_to_sync())
        {
            return Some(Task::Sync);
        }
        self.queued.retain(|&track| {
            tracks[track].is_queued = !tracks[track].queue.is_empty();
            tracks[track].is_queued
        });
        let kit = self.kit.as_mut()?;
        for turn in 0..self.queued.len() {
            let track = &mut tracks[self.queued[turn]];
            track.retry_at.take_if(|&mut at| now >= at);
            if track.retry_at.is_some() {
                continue;
            }
            if track.progress.committed >= track.suspect {
                take_ready(track, kit, share);
            } else if let Some(task) =
                kit.entries.is_empty().then(|| take_suspect(track, kit)).flatten()
            {
                // The others come first next time, so a long search starves nobody.
                self.queued.rotate_left(turn + 1);
                return Some(task);
            }
        }
        (!kit.entries.is_empty()).then(|| {
            self.queued.rotate_left(1);
            Task::Commit
        })
    }
}

fn take_ready(track: &mut Track, kit: &mut Kit, share: usize) {
    let mut taken = 0;
    while let Some(entry) =
        track.queue.pop_front_if(|entry| taken < share && matches!(entry.state, State::Ready(_)))
    {
        taken += entry.charge;
        kit.entries.push(entry);
    }
    note_advance(track, kit);
}

/// Takes the first entry alone, so that a failure can be laid at its door.
fn take_suspect(track: &mut Track, kit: &mut Kit) -> Option<Task> {
    let task = match &track.queue.front()?.state {
        State::Ready(_) => Task::Commit,
        State::Condemned(fault) => Task::Park(fault.clone()),
        State::Raw | State::Preparing | State::Failed(_) => return None,
    };
    kit.entries.extend(track.queue.pop_front());
    note_advance(track, kit);
    Some(task)
}

fn note_advance(track: &Track, kit: &mut Kit) {
    if let Some(last) = kit.entries.last().filter(|last| last.batch.producer() == &*track.producer)
    {
        let (from, to) = (track.progress.committed, last.batch.to());
        kit.advances.push(Advance { producer: track.producer.clone(), from, to });
    }
}
