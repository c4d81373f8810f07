//! What follows when a piece of work has ended.

use std::mem;
use std::time::{Duration, Instant};

use super::Schedule;
use crate::base::time::Now;
use crate::consume::Checkpoint;
use crate::consume::scheduler::Urgency;
use crate::consume::track::{Entry, State};
use crate::consume::work::{Duty, Kit, Outcome};
use crate::event::Event;
use crate::status::{Stall, StallCause};

/// How long a commit stays unsynced when no holder asks for a sync.
const SYNC_LAG: Duration = Duration::from_millis(50);
/// How often a relay looks at rings that are syncing, and at least at one that is full.
const SYNC_POLL: Duration = Duration::from_millis(1);
const ROOM_POLL: Duration = Duration::from_millis(50);

impl Schedule {
    pub fn finish(&mut self, outcome: Outcome, now: Instant) {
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
            Outcome::Counted { lane, kit, parked } => {
                self.lanes[lane].kit = Some(kit);
                match parked {
                    Ok(parked) => self.counted_parked(parked, now),
                    Err(fault) => self.sink_failed(lane, "read", &fault, now),
                }
            }
            Outcome::Done { lane, mut kit, duty, result, ended } => {
                if let (Duty::Commit, Ok(_)) = (&duty, &result) {
                    self.time_commit(lane, &kit, ended);
                }
                match (duty, result) {
                    (Duty::Sync, Ok(durable)) => self.synced(lane, durable.as_ref(), now),
                    (Duty::Resolve(..), Ok(_)) => {
                        self.tried_to_resolve(kit.changes.advances[0].track, None, now)
                    }
                    (_, Ok(Some(checkpoint))) => self.loaded(lane, &checkpoint, now),
                    (duty, Ok(None)) => self.committed(lane, &mut kit, &duty, now),
                    (duty, Err(failure)) => self.failed(lane, &mut kit, duty, failure, now),
                }
                kit.changes.clear();
                self.lanes[lane].kit = Some(kit);
            }
            Outcome::Closed { lane } => {
                let lane = &mut self.lanes[lane];
                lane.is_closed = true;
                if lane.sync_at.is_some() && !lane.is_sync_lagging {
                    self.last_fault = Some(lane.stall.take().map_or_else(
                        || "a commit failed just before the stop".into(),
                        |stall| stall.detail,
                    ));
                }
                self.urgency = Urgency::Now;
            }
        }
    }

    /// Each batch's ops are counted with the age of its first.
    fn time_commit(&mut self, lane: usize, kit: &Kit, ended: Now) {
        if let Some(started) = self.lanes[lane].started {
            self.commit_times.observe(ended.instant.saturating_duration_since(started), 1);
        }
        for Entry { batch, state, .. } in &kit.entries {
            let first = batch.records().find(|record| record.has_ops());
            // A source need not say when its ops were appended.
            if let Some(appended_us @ 1..) = first.map(|record| record.appended_us())
                && !matches!(state, State::Deferred)
            {
                let age = Duration::from_micros(ended.wall_us.saturating_sub(appended_us));
                let ops = batch.to().seq.0.saturating_sub(batch.from().seq.0);
                self.delivery_times.observe(age, ops);
            }
        }
    }

    fn committed(&mut self, lane: usize, kit: &mut Kit, duty: &Duty, now: Instant) {
        while let Some(mut entry) = kit.entries.pop() {
            let track = &mut self.tracks[entry.track];
            if let State::Deferred = entry.state {
                (track.taken, entry.state) = (entry.batch.from(), State::Ready(Box::new(())));
                track.queue.push_front(entry);
            } else {
                track.release(entry.charge);
                // A piece of a snapshot moves no position, but its credit is wanted back.
                if let State::Piece = entry.state {
                    self.tell(entry.track, Urgency::Now);
                    self.meet_doom(entry.track);
                }
            }
        }
        for advance in &kit.changes.advances {
            let (index, reached) = (advance.track, self.tracks[advance.track].taken);
            if let Duty::Park(_) = duty {
                let (consumer, producer) =
                    (self.rules.consumer.to_string(), advance.producer.to_string());
                self.parked += reached.seq.0.saturating_sub(advance.from.seq.0);
                self.events.emit(Event::Parked {
                    consumer,
                    producer,
                    first: advance.from.seq.plus(1),
                    last: reached.seq,
                });
            }
            if reached > advance.from {
                self.tracks[index].recover();
                self.progress(index, |progress| progress.committed = reached);
                self.owe_sync(index, now);
            }
            if reached < advance.to {
                self.wait_for_room(index, now);
            }
            self.judge_front(index, now);
            self.meet_doom(index);
        }
        let is_current = |_: &mut Instant| {
            kit.changes.retired == self.retired && kit.changes.reinstated == self.reinstated
        };
        if self.lanes[lane].retire_at.take_if(is_current).is_some() {
            self.reinstated.clear();
            self.lanes[lane].sync_at = Some(now);
        }
    }

    fn wait_for_room(&mut self, index: usize, now: Instant) {
        let track = &mut self.tracks[index];
        track.retry_at = Some(now + (track.backoff.fail(&mut self.rng) / 8).min(ROOM_POLL));
        if track.stall.is_none() {
            track.stall = Some(Stall::new(
                StallCause::Paused,
                "the relay's ring is full: it waits for its own consumers",
            ));
            self.tell(index, Urgency::Soon);
        }
    }

    pub(super) fn owe_sync(&mut self, index: usize, now: Instant) {
        let track = &mut self.tracks[index];
        if !mem::replace(&mut track.is_unsynced, true) {
            let lane = &mut self.lanes[track.lane];
            lane.unsynced.push(index);
            lane.sync_at.get_or_insert(now + SYNC_LAG);
        }
    }

    /// `durable` is how far the sync went, if that may be short of the commits.
    fn synced(&mut self, lane: usize, durable: Option<&Checkpoint>, now: Instant) {
        self.set_lane_stall(lane, None);
        let mut unsynced = mem::take(&mut self.lanes[lane].unsynced);
        unsynced.retain(|&index| {
            let track = &mut self.tracks[index];
            let committed = track.progress.committed;
            let reached = durable
                .map_or(committed, |durable| durable.position(&track.producer).min(committed));
            track.is_unsynced = reached < committed;
            self.progress(index, |progress| progress.durable = reached);
            reached < committed
        });
        let pause = if self.is_relay() { SYNC_POLL } else { SYNC_LAG };
        let lane = &mut self.lanes[lane];
        (lane.is_sync_lagging, lane.backoff) = (!unsynced.is_empty(), Default::default());
        (lane.sync_at, lane.unsynced) = (lane.is_sync_lagging.then(|| now + pause), unsynced);
    }
}
