//! What follows a failure: the sink is loaded again, and the record to blame is found.
//!
//! After a group fails, its batches are committed one at a time. A batch that fails on its own is
//! halved, until one record is left. Only that record's failures count towards the policy.

use std::time::Instant;

use super::Schedule;
use crate::consume::scheduler::Urgency;
use crate::consume::track::{Entry, State};
use crate::consume::work::{Duty, Failure, Kit};
use crate::consume::{Checkpoint, OnFailure};
use crate::event::Event;
use crate::status::{Stall, StallCause};
use crate::wire::{Cause, Halt, Name, shell_word};

impl Schedule {
    pub(super) fn failed(
        &mut self,
        lane: usize,
        kit: &mut Kit,
        duty: Duty,
        Failure { text: fault, is_transient }: Failure,
        now: Instant,
    ) {
        let what = match duty {
            Duty::Restore => return self.start_snapshot_again(lane, kit, &fault, now),
            Duty::Commit if kit.entries.is_empty() => "written",
            Duty::Commit | Duty::Park(_) if is_transient => {
                return self.requeue_blamelessly(lane, kit, &fault, now);
            }
            Duty::Commit => return self.requeue(lane, kit, fault, now),
            Duty::Park(original) => {
                return self.requeue(
                    lane,
                    kit,
                    format!("{original}; parking failed too: {fault}"),
                    now,
                );
            }
            Duty::Resolve(..) => {
                return self.tried_to_resolve(kit.changes.advances[0].track, Some(fault), now);
            }
            Duty::Load => "loaded",
            Duty::CountParked => "read",
            Duty::Sync | Duty::Close => "synced",
        };
        self.sink_failed(lane, what, &fault, now);
    }

    pub(super) fn sink_failed(&mut self, lane: usize, what: &str, fault: &str, now: Instant) {
        let reason = format!("the sink cannot be {what}: {fault}");
        self.lanes[lane].load_at = Some(now + self.lanes[lane].backoff.fail(&mut self.rng));
        self.complain(reason.clone());
        self.set_lane_stall(lane, Some(Stall::new(StallCause::FailingSink, reason)));
    }

    fn start_snapshot_again(&mut self, lane: usize, kit: &mut Kit, fault: &str, now: Instant) {
        let Some(Entry { track: index, .. }) = kit.entries.pop() else { return };
        let track = &mut self.tracks[index];
        let (mut backoff, reason) = (
            track.backoff,
            format!("a snapshot of {:?} cannot be restored: {fault}", track.producer),
        );
        track.reset(track.progress.committed);
        track.retry_at = Some(now + backoff.fail(&mut self.rng));
        (track.rewound, track.doom, track.backoff, track.stall) =
            (true, None, backoff, Some(Stall::new(StallCause::FailingSink, &reason)));
        self.lanes[lane].load_at = Some(now);
        self.complain(reason);
        self.tell(index, Urgency::Now);
    }

    /// Puts a failed group back. Nobody is blamed until a load has shown that the sink works, and
    /// that the commit did not take effect after all.
    fn requeue(&mut self, lane: usize, kit: &mut Kit, fault: String, now: Instant) {
        let mut alone = (kit.entries.len() == 1).then_some(fault);
        while let Some(mut entry) = kit.entries.pop() {
            let index = entry.track;
            entry.state = match alone.take() {
                Some(fault) => State::Failed(fault),
                None => self.fresh_state(index, entry.batch.from()),
            };
            let track = &mut self.tracks[index];
            (track.taken, track.suspect) =
                (entry.batch.from(), track.suspect.max(entry.batch.to()));
            track.queue.push_front(entry);
        }
        self.lanes[lane].load_at = Some(now);
    }

    /// Puts back a group whose failure was no op's doing. Its tracks show the stall until they
    /// commit again, as a load may well succeed while every commit fails.
    fn requeue_blamelessly(&mut self, lane: usize, kit: &mut Kit, fault: &str, now: Instant) {
        let reason = format!("the sink cannot be written for now: {fault}");
        while let Some(mut entry) = kit.entries.pop() {
            let index = entry.track;
            entry.state = self.fresh_state(index, entry.batch.from());
            let track = &mut self.tracks[index];
            track.taken = entry.batch.from();
            track.stall = Some(Stall::new(StallCause::FailingSink, &reason));
            track.queue.push_front(entry);
            self.tell(index, Urgency::Now);
        }
        self.lanes[lane].load_at = Some(now + self.lanes[lane].backoff.fail(&mut self.rng));
        self.complain(reason);
    }

    /// Ends a track's subscriptions, and drops what it has not committed.
    pub fn let_go(&mut self, producer: &Name, now: Instant) {
        if let Some(index) = self.find(producer) {
            self.tracks[index].rewound = true;
            self.lanes[self.tracks[index].lane].load_at = Some(now);
            self.tell(index, Urgency::Now);
        }
    }

    pub(super) fn loaded(&mut self, lane: usize, checkpoint: &Checkpoint, now: Instant) {
        self.lanes[lane].load_at = None;
        self.publish_loaded(checkpoint);
        self.set_lane_stall(lane, None);
        for index in self.tracks_in(lane) {
            let track = &mut self.tracks[index];
            let stored = checkpoint.position(&track.producer);
            if stored == track.progress.committed && (!track.rewound || track.queue.is_empty()) {
                self.judge_front(index, now);
                self.meet_doom(index);
            } else {
                self.note_moved(index, stored);
                let track = &mut self.tracks[index];
                track.reset(stored);
                (track.rewound, track.doom) = (true, None);
                self.owe_sync(index, now);
                self.tell(index, Urgency::Now);
            }
        }
    }

    /// Acts on a failure of the first entry in a track, once all before it is committed.
    pub(super) fn judge_front(&mut self, index: usize, now: Instant) {
        let track = &mut self.tracks[index];
        let Some(Entry { state: State::Failed(fault), batch, needs, clock, .. }) =
            track.queue.front_mut()
        else {
            return;
        };
        if batch.from() != track.progress.committed || self.lanes[track.lane].load_at.is_some() {
            return;
        }
        let (fault, from, to, has_ops) =
            (fault.clone(), batch.from(), batch.to(), batch.ops().next().is_some());
        track.suspect = track.suspect.max(to);
        if let Some(front) = batch.split_front() {
            let (needs, clock) = (needs.clone(), clock.clone());
            self.tracks[index].queue[0].state = self.fresh_state(index, front.to());
            let state = self.fresh_state(index, from);
            // The second half keeps the buffer alive, and so the charge.
            self.tracks[index].queue.push_front(Entry {
                batch: front,
                track: index,
                charge: 0,
                state,
                needs,
                clock,
            });
            return;
        }

        track.blamed = has_ops.then_some((from, to));
        if track.skip_to == Some(to) {
            return self.begin_skip(index, to);
        }
        let (producer, first, last) = (track.producer.clone(), from.seq.plus(1), to.seq);
        let pause = track.backoff.fail(&mut self.rng);
        // A record without ops cannot be at fault.
        let is_spent = track.backoff.failures() >= self.rules.attempts && has_ops;
        // Should parking fail, it takes turns with the handler.
        let is_parks_turn =
            is_spent && (track.backoff.failures() - self.rules.attempts).is_multiple_of(2);
        let reason = match (first.0, last.0) {
            _ if !has_ops => {
                format!("the position in {producer:?} cannot be moved: {fault}")
            }
            (first, last) if first == last => format!("op {first} of {producer:?} failed: {fault}"),
            (first, last) => format!("ops {first} to {last} of {producer:?} failed: {fault}"),
        };
        let (state, retry_at) = match self.rules.on_failure {
            OnFailure::Halt if is_spent => {
                return self.halt(index, Halt::new(producer, Cause::Failed { first, last, fault }));
            }
            OnFailure::Park if is_parks_turn => (State::Condemned(fault), now),
            _ => (self.fresh_state(index, from), now + pause),
        };
        let [consumer, producer] = [&self.rules.consumer, &producer].map(|name| shell_word(name));
        let stall = if has_ops {
            // A report has room for only so much, and the way out must fit.
            let reason = &reason[..reason.floor_char_boundary(400)];
            let skip = format!(
                "oncewire skip --consumer {consumer} --producer {producer} --through {last}"
            );
            Stall::new(
                StallCause::FailingOp,
                format!("{reason}. Mend the handler, or pass over it with `{skip}`"),
            )
        } else {
            Stall::new(StallCause::FailingSink, &reason)
        };
        let track = &mut self.tracks[index];
        (track.queue[0].state, track.retry_at, track.stall) = (state, Some(retry_at), Some(stall));
        self.complain(reason);
        self.tell(index, Urgency::Now);
    }

    pub(super) fn complain(&self, reason: String) {
        self.events.emit(Event::Failing { consumer: self.rules.consumer.to_string(), reason });
    }

    pub(super) fn set_lane_stall(&mut self, lane: usize, stall: Option<Stall>) {
        if self.lanes[lane].stall != stall {
            self.lanes[lane].stall = stall;
            self.tracks_in(lane).for_each(|track| self.tell(track, Urgency::Now));
        }
    }

    fn tracks_in(&self, lane: usize) -> impl Iterator<Item = usize> + use<> {
        (lane..self.tracks.len()).step_by(self.lanes.len())
    }
}
