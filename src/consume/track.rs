//! One producer as one consumer sees it: its progress, its queue, and what happens when it cannot go on.

use std::mem;
use std::time::{Duration, Instant};

use super::agenda::{Agenda, Jump, SYNC_LAG};
use super::batch::Batch;
use super::failure::{self, Blame, Verdict};
use super::fork::{self, Resolution};
use super::policy::OnFork;
use super::presence::Presence;
use super::queue::{BatchQueue, Needs, QueuedBatch, Stage, TrackId};
use crate::base::backoff::Backoff;
use crate::base::fault::Failure;
use crate::event::Event;
use crate::proto::Urgency;
use crate::wire::{
    Asked, Cause, Clock, Halt, Name, Opening, Position, Progress, Stall, StallCause,
};

/// The longest that a relay waits before it looks for room in a full copy again.
const ROOM_POLL: Duration = Duration::from_millis(50);

pub(super) enum Phase {
    Following,
    /// It will halt, or jump to `onward`, once the batches that it has are dealt with.
    Ending {
        halt: Halt,
        onward: Option<Opening>,
    },
    /// The sink is being moved to another position.
    Jumping,
    Halted(Halt),
    /// Its producer may be one that was forgotten, so its ops may have been committed before.
    HeldBack,
    /// Its producer is being forgotten, and the track goes once the sink has done that. With the phase before.
    Dropping(Box<Phase>),
}

pub(super) struct Track {
    pub id: TrackId,
    pub producer: Name,
    pub lane: usize,
    pub queue: BatchQueue,
    pub presence: Presence,
    pub blame: Blame,
    /// The dependencies of ops that were filtered out or passed over. The next op to arrive inherits them.
    pub owed: Clock,
    /// The sink is not where the subscriptions believe it to be, so they must begin again.
    pub must_resubscribe: bool,
    /// The first batch is not tried again before this time.
    pub retry_at: Option<Instant>,
    /// When to report that the first batch is waiting for another track.
    pub long_wait_at: Option<Instant>,
    phase: Phase,
    progress: Progress,
    asked: Asked,
    stall: Option<Stall>,
    backoff: Backoff,
    /// With the position that it was given for.
    resolution: Option<(Position, Resolution)>,
    /// Whether it is on each of the agenda's lists.
    is_listed_queued: bool,
    is_listed_unsynced: bool,
    is_listed_updated: bool,
}

impl Track {
    /// `position` must be durable.
    pub fn new(id: TrackId, producer: Name, position: Position, lane: usize) -> Self {
        Self {
            id,
            producer,
            lane,
            queue: BatchQueue::new(position),
            presence: Presence::default(),
            blame: Blame::default(),
            owed: Clock::default(),
            must_resubscribe: false,
            retry_at: None,
            long_wait_at: None,
            phase: Phase::Following,
            progress: Progress::at(position),
            asked: Asked::default(),
            stall: None,
            backoff: Backoff::default(),
            resolution: None,
            is_listed_queued: false,
            is_listed_unsynced: false,
            is_listed_updated: false,
        }
    }

    pub fn phase(&self) -> &Phase {
        &self.phase
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    pub fn stall(&self) -> Option<&Stall> {
        self.stall.as_ref()
    }

    pub fn halt(&self) -> Option<&Halt> {
        if let Phase::Halted(halt) = &self.phase { Some(halt) } else { None }
    }

    /// An operator's resolution holds only for as long as the track stays where it had halted.
    pub fn resolution(&self) -> Option<Resolution> {
        self.resolution.filter(|&(at, _)| at == self.progress.received).map(|(_, it)| it)
    }

    /// Whether nothing can arrive, and nothing is left to commit or to sync.
    pub fn is_finished(&self) -> bool {
        matches!(self.phase, Phase::Following | Phase::Halted(_) | Phase::HeldBack)
            && !self.presence.is_offered
            && self.queue.is_empty()
            && self.queue.taken() == self.progress.committed
            && self.queue.held() == 0
            && !self.is_listed_unsynced
    }

    /// Has the protocol told of a change.
    pub fn notify(&mut self, urgency: Urgency, agenda: &mut Agenda) {
        if !mem::replace(&mut self.is_listed_updated, true) {
            agenda.updated.push(self.id);
        }
        agenda.urgency = agenda.urgency.max(urgency);
    }

    /// Notes that the protocol has taken its changes.
    pub fn clear_updated(&mut self) {
        self.is_listed_updated = false;
        self.queue.clear_freed();
    }

    /// Returns whether it is to stay on its lane's list of tracks that have batches.
    pub fn recheck_queued(&mut self) -> bool {
        self.is_listed_queued = !self.queue.is_empty();
        self.is_listed_queued
    }

    /// Returns whether that is a change.
    pub fn set_stall(&mut self, stall: Stall, agenda: &mut Agenda) -> bool {
        let is_new = self.stall.as_ref() != Some(&stall);
        self.stall = Some(stall);
        if is_new {
            self.notify(Urgency::Now, agenda);
        }
        is_new
    }

    fn set_progress(&mut self, progress: Progress, agenda: &mut Agenda) {
        let old = mem::replace(&mut self.progress, progress);
        let is_urgent = self.asked.awaits(old, progress)
            || self.queue.freed() >= agenda.rules.profile.min_window / 4;
        self.notify(if is_urgent { Urgency::Now } else { Urgency::Soon }, agenda);
    }

    pub fn handle_ask(&mut self, asked: Asked, agenda: &mut Agenda) {
        self.asked = asked;
        self.hurry_sync_if_asked(agenda);
        self.notify(Urgency::Now, agenda);
    }

    pub fn enqueue(&mut self, batch: Batch, charge: usize, needs: Needs, agenda: &mut Agenda) {
        let stage = agenda.first_stage(self.id, batch.from());
        self.push(QueuedBatch { batch, track: self.id, charge, stage, needs }, agenda);
    }

    pub fn push(&mut self, queued: QueuedBatch, agenda: &mut Agenda) {
        if !mem::replace(&mut self.is_listed_queued, true) {
            agenda.lanes[self.lane].queued.push(self.id);
        }
        let received = queued.batch.to();
        self.queue.push(queued);
        self.set_progress(Progress { received, ..self.progress }, agenda);
    }

    /// Moves past the batches that a commit has stored. It was meant to reach `goal`.
    pub fn handle_committed(&mut self, goal: Position, agenda: &mut Agenda, now: Instant) {
        let committed = self.queue.taken();
        if committed > self.progress.committed {
            self.forget_failures();
            self.set_progress(Progress { committed, ..self.progress }, agenda);
            self.plan_sync(agenda, now);
        }
        if committed < goal {
            let pause = agenda.pause_after_failure(&mut self.backoff);
            self.retry_at = Some(now + (pause / 8).min(ROOM_POLL));
            if self.stall.is_none() {
                let detail = "its own ring is full, and waits for the consumers of that";
                self.stall = Some(Stall::new(StallCause::Paused, detail));
                self.notify(Urgency::Soon, agenda);
            }
        }
        self.judge_first_batch(agenda, now);
        self.try_end(agenda);
    }

    fn plan_sync(&mut self, agenda: &mut Agenda, now: Instant) {
        if !mem::replace(&mut self.is_listed_unsynced, true) {
            let lane = &mut agenda.lanes[self.lane];
            lane.unsynced.push(self.id);
            lane.sync_at.get_or_insert(now + SYNC_LAG);
        }
        self.hurry_sync_if_asked(agenda);
    }

    fn hurry_sync_if_asked(&self, agenda: &mut Agenda) {
        let Progress { committed, durable, .. } = self.progress;
        agenda.lanes[self.lane].is_sync_asked |=
            self.is_listed_unsynced && self.asked.durable.min(committed.seq) > durable.seq;
    }

    /// `limit` is how far the sync went, for a sink whose syncs can lag. Returns whether commits remain unsynced.
    pub fn handle_synced(&mut self, limit: Option<Position>, agenda: &mut Agenda) -> bool {
        let committed = self.progress.committed;
        let durable = limit.map_or(committed, |limit| limit.min(committed));
        self.set_progress(Progress { durable, ..self.progress }, agenda);
        self.is_listed_unsynced = durable < committed;
        self.is_listed_unsynced
    }

    /// Goes on from where the sink turns out to stand.
    pub fn handle_loaded(&mut self, stored: Position, agenda: &mut Agenda, now: Instant) {
        if matches!(self.phase, Phase::Dropping(_)) {
            return;
        }
        if stored == self.progress.committed && (!self.must_resubscribe || self.queue.is_empty()) {
            self.judge_first_batch(agenda, now);
            return self.try_end(agenda);
        }
        self.finish_jump(stored, agenda);
        self.restart_at(stored, agenda);
        self.plan_sync(agenda, now);
    }

    /// Drops all that is not committed, and subscribes again. No batch may be in a commit.
    fn restart_at(&mut self, position: Position, agenda: &mut Agenda) {
        self.reset(position);
        if self.halt().is_none() {
            self.phase = Phase::Following;
        }
        self.must_resubscribe = true;
        self.notify(Urgency::Now, agenda);
    }

    fn reset(&mut self, position: Position) {
        self.queue.reset(position);
        self.owed.clear();
        let durable = self.progress.durable.within(position);
        self.progress = Progress { received: position, committed: position, durable };
        self.forget_failures();
    }

    fn forget_failures(&mut self) {
        self.backoff = Backoff::default();
        self.retry_at = None;
        self.long_wait_at = None;
        self.stall = None;
    }

    /// Has the snapshot begin again, after a pause that grows with each failure.
    pub fn handle_failed_restore(&mut self, failure: Failure, agenda: &mut Agenda, now: Instant) {
        let reason = format!("a snapshot of {:?} cannot be restored: {failure}", self.producer);
        let mut backoff = self.backoff;
        self.restart_at(self.progress.committed, agenda);
        self.retry_at = Some(now + agenda.pause_after_failure(&mut backoff));
        self.backoff = backoff;
        self.stall = Some(Stall::new(StallCause::FailingSink, &reason));
        agenda.report_failure(reason, failure);
    }

    /// Acts on a failure of the first batch, once all before it is committed and the sink is known to work.
    pub fn judge_first_batch(&mut self, agenda: &mut Agenda, now: Instant) {
        let Some(first) = self.queue.front_mut() else { return };
        let (Stage::Failed(failure), from, to) =
            (&first.stage, first.batch.from(), first.batch.to())
        else {
            return;
        };
        if from != self.progress.committed || agenda.lanes[self.lane].load_at.is_some() {
            return;
        }
        let failure = failure.clone();
        self.blame.suspect(to);
        if let Some(batch) = first.batch.split_front() {
            first.stage = agenda.first_stage(self.id, batch.to());
            let (stage, needs) = (agenda.first_stage(self.id, from), first.needs.clone());
            // The second half keeps the buffer alive, and so the charge.
            return self.queue.put_back(QueuedBatch {
                batch,
                track: self.id,
                charge: 0,
                stage,
                needs,
            });
        }
        let pause = agenda.pause_after_failure(&mut self.backoff);
        let (reason, stall) = failure::describe(&first.batch, &failure);
        (first.stage, self.retry_at) =
            match self.blame.judge(&first.batch, self.backoff.failures(), &agenda.rules) {
                Verdict::Retry => (agenda.first_stage(self.id, from), Some(now + pause)),
                Verdict::Park => (Stage::ToPark(failure.clone()), Some(now)),
                Verdict::Skip => return self.begin_skip(to, agenda),
                Verdict::Halt => {
                    let (first, fault) = (from.seq.plus(1), failure.to_string());
                    let cause = Cause::Failed { first, last: to.seq, fault };
                    return self.stop(Halt::new(self.producer.clone(), cause), agenda);
                }
            };
        self.set_stall(stall, agenda);
        agenda.report_failure(reason, failure);
    }

    /// Takes no more batches. `onward` is where a fork could be resolved to.
    pub fn begin_end(&mut self, halt: Halt, onward: Option<Opening>, agenda: &mut Agenda) {
        self.phase = Phase::Ending { halt, onward };
        self.try_end(agenda);
    }

    /// Halts or jumps, if the track is ending and its earlier batches are committed.
    ///
    /// At a fork those batches are dropped instead, as they may be of the losing branch. The holder is
    /// then asked again, about the committed position.
    pub fn try_end(&mut self, agenda: &mut Agenda) {
        let Phase::Ending { halt, onward } = &self.phase else { return };
        let (forked_at, committed) = (halt.cause().forked_at(), self.progress.committed);
        if forked_at.is_some() {
            self.queue.clear();
        }
        // A fork or a gap is about where the sink stands, which is in doubt until it has been loaded.
        let is_in_doubt = (forked_at.is_some() || matches!(halt.cause(), Cause::Gap { .. }))
            && agenda.lanes[self.lane].load_at.is_some();
        let is_drained =
            self.queue.is_empty() && self.queue.held() == 0 && self.queue.taken() == committed;
        if is_in_doubt || !is_drained {
            return;
        }
        if forked_at.is_some_and(|judged| judged != committed) {
            return self.restart_at(committed, agenda);
        }
        let (halt, onward) = (halt.clone(), *onward);
        self.reset(committed);
        let choose =
            |onward| fork::choose_policy(&agenda.rules, self.resolution(), halt.cause(), onward);
        match onward.map(|onward| (choose(onward), onward)) {
            None | Some((OnFork::Halt, _)) => self.stop(halt, agenda),
            Some((policy, onward)) => self.begin_jump(policy, onward, agenda),
        }
    }

    fn stop(&mut self, halt: Halt, agenda: &mut Agenda) {
        self.reset(self.progress.committed);
        self.phase = Phase::Halted(halt.clone());
        self.resolution = None;
        agenda.emit(Event::Halted { consumer: agenda.rules.consumer_name(), halt });
        self.notify(Urgency::Now, agenda);
    }

    /// Subscribes again under a resolution that has been checked.
    pub fn resolve(&mut self, resolution: Resolution, agenda: &mut Agenda) {
        self.resolution = Some((self.progress.committed, resolution));
        self.resume(agenda);
    }

    /// The end of the failing record or of the gap that holds it up.
    pub fn skippable_end(&self) -> Option<Position> {
        match self.halt().map(Halt::cause) {
            Some(&Cause::Gap { base, .. }) => Some(base),
            None | Some(Cause::Failed { .. }) => {
                self.blame.failing_record_end(self.progress.committed)
            }
            Some(_) => None,
        }
    }

    /// A record that is being tried may yet succeed, so it is skipped only after its next failure.
    pub fn skip(&mut self, end: Position, agenda: &mut Agenda) {
        self.blame.allow_skip(end);
        if self.halt().is_some() {
            self.begin_skip(end, agenda);
        }
    }

    /// Only the position moves, as in continuing after a fork.
    fn begin_skip(&mut self, end: Position, agenda: &mut Agenda) {
        self.reset(self.progress.committed);
        self.begin_jump(OnFork::Continue, Opening { epoch: end.epoch, parent: end }, agenda);
    }

    fn begin_jump(&mut self, policy: OnFork, onward: Opening, agenda: &mut Agenda) {
        self.phase = Phase::Jumping;
        agenda.lanes[self.lane].jumps.push(Jump { track: self.id, policy, onward, retry_at: None });
        self.notify(Urgency::Now, agenda);
    }

    /// Whatever the sink has said, it is loaded to see whether it has moved.
    pub fn handle_tried_jump(
        &mut self,
        failure: Option<Failure>,
        agenda: &mut Agenda,
        now: Instant,
    ) {
        let retry_at = now + agenda.pause_after_failure(&mut self.backoff);
        let lane = &mut agenda.lanes[self.lane];
        lane.load_at = Some(now);
        for jump in lane.jumps.iter_mut().filter(|jump| jump.track == self.id) {
            jump.retry_at = Some(retry_at);
        }
        if let Some(failure) = failure {
            let reason = format!("the fork in {:?} cannot be resolved: {failure}", self.producer);
            self.set_stall(Stall::new(StallCause::FailingSink, &reason), agenda);
            agenda.report_failure(reason, failure);
        }
    }

    /// Ends any jump, now that the sink is found to have moved to `to`.
    fn finish_jump(&mut self, to: Position, agenda: &mut Agenda) {
        let jumps = &mut agenda.lanes[self.lane].jumps;
        let Some(jump) = jumps.extract_if(.., |jump| jump.track == self.id).last() else { return };
        let (consumer, producer) = (agenda.rules.consumer_name(), self.producer.to_string());
        let from = self.progress.committed;
        if self.blame.finish_skip(to) {
            agenda.emit(Event::Skipped {
                consumer,
                producer,
                first: from.seq.plus(1),
                last: to.seq,
            });
        } else if agenda.rules.is_relay() || to == jump.onward.start() {
            self.resolution = None;
            let rolled_back = jump.policy == OnFork::RollBack;
            agenda.emit(Event::Resolved { consumer, producer, from, to, rolled_back });
        }
    }

    pub fn hold_back(&mut self, stall: Stall, agenda: &mut Agenda) {
        self.phase = Phase::HeldBack;
        self.set_stall(stall, agenda);
    }

    pub fn begin_drop(&mut self) {
        let before = mem::replace(&mut self.phase, Phase::Following);
        self.phase = Phase::Dropping(Box::new(before));
    }

    /// Returns to the phase before, and subscribes if the producer has been offered meanwhile.
    pub fn cancel_drop(&mut self, agenda: &mut Agenda) {
        if let Phase::Dropping(before) = &mut self.phase {
            self.phase = mem::replace(before, Phase::Following);
            if self.presence.is_offered {
                self.restart_at(self.progress.committed, agenda);
            }
        }
    }

    /// Follows the producer again, after a phase in which it had no batches.
    pub fn resume(&mut self, agenda: &mut Agenda) {
        self.phase = Phase::Following;
        self.restart_at(self.progress.committed, agenda);
    }
}
