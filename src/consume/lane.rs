//! One sink of a consumer: which call it gets next, and what follows from each call's result.

use std::mem;
use std::time::{Duration, Instant};

use super::agenda::{Agenda, LaneAgenda, SYNC_LAG};
use super::checkpoint::Checkpoint;
use super::gate::LONG_WAIT;
use super::group::Advance;
use super::queue::Stage;
use super::tracks::TrackTable;
use super::work::{LaneSink, SinkCall};
use crate::base::backoff::Backoff;
use crate::base::fault::Failure;
use crate::event::Event;
use crate::proto::{ConsumerKind, Urgency};
use crate::wire::{Stall, StallCause};

/// How often a sink that is a ring is asked how far that has synced or released.
const RING_POLL: Duration = Duration::from_millis(1);

pub(super) struct Lane {
    number: usize,
    state: State,
    /// The last sync fell short of the commits, so the next is not hurried.
    is_sync_lagging: bool,
    /// Whether it has been synced since its consumer was asked to stop.
    has_had_last_sync: bool,
    backoff: Backoff,
    /// Why the sink itself does not work.
    outage: Option<(Stall, Failure)>,
}

enum State {
    Idle(Box<LaneSink>),
    /// A worker has had the sink since this time.
    Busy(Instant),
    Closed,
}

impl Lane {
    pub fn new(number: usize, sink: LaneSink) -> Self {
        Self {
            number,
            state: State::Idle(Box::new(sink)),
            is_sync_lagging: false,
            has_had_last_sync: false,
            backoff: Backoff::default(),
            outage: None,
        }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self.state, State::Idle(_))
    }

    pub fn is_closed(&self) -> bool {
        matches!(self.state, State::Closed)
    }

    pub fn busy_since(&self) -> Option<Instant> {
        if let State::Busy(since) = self.state { Some(since) } else { None }
    }

    pub fn stall(&self) -> Option<&Stall> {
        self.outage.as_ref().map(|(stall, _)| stall)
    }

    pub fn sink_mut(&mut self) -> Option<&mut LaneSink> {
        if let State::Idle(sink) = &mut self.state { Some(sink) } else { None }
    }

    /// Hands the sink to a worker.
    pub fn lend(&mut self, now: Instant) -> Box<LaneSink> {
        match mem::replace(&mut self.state, State::Busy(now)) {
            State::Idle(sink) => sink,
            State::Busy(_) | State::Closed => unreachable!("only an idle lane is given work"),
        }
    }

    pub fn take_back(&mut self, mut sink: Box<LaneSink>) {
        sink.changes.clear();
        self.state = State::Idle(sink);
    }

    /// Notes that the sink has been dropped. Returns why commits were left unsynced, if any were.
    pub fn handle_closed(&mut self, agenda: &Agenda) -> Option<Failure> {
        self.state = State::Closed;
        let unexplained = || Failure::new("a commit failed just before the stop");
        (agenda.lanes[self.number].sync_at.is_some() && !self.is_sync_lagging)
            .then(|| self.outage.take().map_or_else(unexplained, |(_, failure)| failure))
    }

    /// Whether it is idle, and has something to do now or later.
    pub fn is_pending(&self, todo: &LaneAgenda) -> bool {
        self.is_idle()
            && (!todo.queued.is_empty()
                || !todo.jumps.is_empty()
                || todo.sync_at.or(todo.load_at).or(todo.retire_at).is_some())
    }

    /// When it will have something to do without any new batch.
    pub fn deadline(&self, tracks: &TrackTable, todo: &LaneAgenda) -> Option<Instant> {
        let queued =
            todo.queued.iter().filter_map(|&id| tracks[id].retry_at.or(tracks[id].long_wait_at));
        let jumps = todo.jumps.iter().filter_map(|jump| jump.retry_at);
        let timers =
            queued.chain(jumps).chain(todo.sync_at).chain(todo.retire_at).chain(todo.count_at);
        todo.load_at.or_else(|| timers.min()).filter(|_| self.is_idle())
    }

    /// The next call to make before the sink is dropped. A sink whose syncs lag is synced only once more.
    pub fn last_call(&mut self, tracks: &TrackTable, agenda: &mut Agenda) -> Option<SinkCall> {
        let is_relay = agenda.rules.is_relay();
        let todo = &mut agenda.lanes[self.number];
        if todo.load_at.is_some() {
            None
        } else if todo.retire_at.is_some() && !is_relay {
            Some(SinkCall::Commit)
        } else if todo.sync_at.is_some() && !(self.is_sync_lagging && self.has_had_last_sync) {
            self.has_had_last_sync = true;
            self.begin_sync(tracks, todo)
        } else {
            None
        }
    }

    /// Picks the next call, and fills its group with up to `share` of each track's charge.
    pub fn next_call(
        &mut self,
        tracks: &mut TrackTable,
        todo: &mut LaneAgenda,
        share: usize,
        now: Instant,
    ) -> Option<SinkCall> {
        let is_due = |at: Option<Instant>| at.is_some_and(|at| now >= at);
        if todo.load_at.is_some() {
            return is_due(todo.load_at).then_some(SinkCall::Load);
        }
        if is_due(todo.sync_at) || todo.is_sync_asked && !self.is_sync_lagging {
            return self.begin_sync(tracks, todo);
        }
        if is_due(todo.count_at) {
            return Some(SinkCall::CountParked);
        }
        let sink = self.sink_mut()?;
        if let Some(jump) = todo.jumps.iter().find(|jump| jump.retry_at.is_none_or(|at| now >= at))
        {
            let track = &tracks[jump.track];
            let (from, to) = (track.progress().committed, jump.onward.start());
            sink.changes.advances.push(Advance::new(track.id, &track.producer, from, to));
            return Some(SinkCall::Jump(jump.policy, jump.onward));
        }
        todo.queued.retain(|&id| {
            let track = &mut tracks[id];
            track.retry_at.take_if(|&mut at| now >= at);
            track.queue.begin_group();
            track.recheck_queued()
        });
        let call = take_batches(sink, tracks, todo, share, now);
        for track in todo.queued.iter().map(|&id| &tracks[id]) {
            let (from, to) = (track.progress().committed, track.queue.taken());
            if to > from {
                sink.changes.advances.push(Advance::new(track.id, &track.producer, from, to));
            }
        }
        call.or(is_due(todo.retire_at).then_some(SinkCall::Commit))
    }

    fn begin_sync(&mut self, tracks: &TrackTable, todo: &LaneAgenda) -> Option<SinkCall> {
        let unsynced = todo.unsynced.iter().map(|&id| {
            let (track, progress) = (&tracks[id], tracks[id].progress());
            Advance::new(id, &track.producer, progress.durable, progress.committed)
        });
        self.sink_mut()?.changes.advances.extend(unsynced);
        Some(SinkCall::Sync)
    }

    /// `limit` is how far the sync went, if that may be short of the commits.
    pub fn handle_synced(
        &mut self,
        limit: Option<&Checkpoint>,
        tracks: &mut TrackTable,
        agenda: &mut Agenda,
        now: Instant,
    ) {
        self.set_outage(None, tracks, agenda);
        self.backoff = Backoff::default();
        let mut unsynced = mem::take(&mut agenda.lanes[self.number].unsynced);
        unsynced.retain(|&id| {
            let limit = limit.map(|limit| limit.position(&tracks[id].producer));
            tracks[id].handle_synced(limit, agenda)
        });
        self.is_sync_lagging = !unsynced.is_empty();
        let has_ops =
            |&id| tracks[id].progress().durable.seq != tracks[id].progress().committed.seq;
        let pause = match agenda.rules.profile.kind {
            ConsumerKind::Relay => RING_POLL,
            ConsumerKind::Intake if unsynced.iter().any(has_ops) => RING_POLL,
            ConsumerKind::Intake | ConsumerKind::Sink => SYNC_LAG,
        };
        let todo = &mut agenda.lanes[self.number];
        todo.sync_at = self.is_sync_lagging.then(|| now + pause);
        todo.is_sync_asked = false;
        todo.unsynced = unsynced;
    }

    pub fn handle_loaded(
        &mut self,
        checkpoint: &Checkpoint,
        tracks: &mut TrackTable,
        agenda: &mut Agenda,
        now: Instant,
    ) {
        agenda.lanes[self.number].load_at = None;
        self.set_outage(None, tracks, agenda);
        for track in tracks.iter_mut().filter(|track| track.lane == self.number) {
            track.handle_loaded(checkpoint.position(&track.producer), agenda, now);
        }
    }

    /// Nobody is blamed until a load has shown that the sink works, and that the call did not take
    /// effect after all.
    pub fn handle_failed(
        &mut self,
        sink: &mut LaneSink,
        call: SinkCall,
        failure: Failure,
        tracks: &mut TrackTable,
        agenda: &mut Agenda,
        now: Instant,
    ) {
        agenda.lanes[self.number].load_at = Some(now);
        let action = match call {
            SinkCall::Load => "loaded",
            SinkCall::Sync => "synced",
            SinkCall::CountParked => "read",
            SinkCall::Commit if sink.batches.is_empty() => "written",
            SinkCall::Commit | SinkCall::Park(_) if failure.is_transient() => {
                self.pause_before_load(agenda, now);
                return put_back_unblamed(sink, failure, tracks, agenda);
            }
            SinkCall::Commit => return put_back_as_suspect(sink, failure, tracks, agenda),
            SinkCall::Park(original) => {
                let failure = failure.in_context(format_args!("{original}; parking failed too"));
                return put_back_as_suspect(sink, failure, tracks, agenda);
            }
            SinkCall::Restore => {
                let Some(piece) = sink.batches.pop() else { return };
                return tracks[piece.track].handle_failed_restore(failure, agenda, now);
            }
            SinkCall::Jump(..) => {
                return tracks[sink.changes.advances[0].track].handle_tried_jump(
                    Some(failure),
                    agenda,
                    now,
                );
            }
        };
        self.pause_before_load(agenda, now);
        let explained = failure.clone().in_context(format_args!("the sink cannot be {action}"));
        agenda.report_failure(explained.to_string(), failure);
        let stall = Stall::new(StallCause::FailingSink, explained.to_string());
        self.set_outage(Some((stall, explained)), tracks, agenda);
    }

    fn pause_before_load(&mut self, agenda: &mut Agenda, now: Instant) {
        let pause = agenda.pause_after_failure(&mut self.backoff);
        agenda.lanes[self.number].load_at = Some(now + pause);
    }

    fn set_outage(
        &mut self,
        outage: Option<(Stall, Failure)>,
        tracks: &mut TrackTable,
        agenda: &mut Agenda,
    ) {
        if self.stall() != outage.as_ref().map(|(stall, _)| stall) {
            let own = tracks.iter_mut().filter(|track| track.lane == self.number);
            own.for_each(|track| track.notify(Urgency::Now, agenda));
        }
        self.outage = outage;
    }
}

/// Goes round the tracks for as long as one batch lets another through, so that a group is in causal
/// order. A batch that must be committed alone is taken only into an empty group, and ends that group.
fn take_batches(
    sink: &mut LaneSink,
    tracks: &mut TrackTable,
    todo: &mut LaneAgenda,
    share: usize,
    now: Instant,
) -> Option<SinkCall> {
    loop {
        let (len_before, mut is_any_waiting) = (sink.batches.len(), false);
        for turn in 0..todo.queued.len() {
            let id = todo.queued[turn];
            while let Some(first) =
                tracks[id].queue.front().filter(|_| tracks[id].retry_at.is_none())
            {
                let call = match &first.stage {
                    Stage::Ready(_) => SinkCall::Commit,
                    Stage::ToPark(failure) => SinkCall::Park(failure.clone()),
                    Stage::Piece => SinkCall::Restore,
                    Stage::Unprepared | Stage::Preparing | Stage::Failed(_) | Stage::Deferred => {
                        break;
                    }
                };
                let is_waiting = tracks.unmet_need(first).is_some();
                is_any_waiting |= is_waiting;
                let track = &mut tracks[id];
                track.long_wait_at =
                    is_waiting.then(|| track.long_wait_at.unwrap_or(now + LONG_WAIT));
                let goes_alone = !matches!(call, SinkCall::Commit)
                    || track.blame.is_searching(track.progress().committed);
                if is_waiting
                    || track.queue.charge_in_group() >= share
                    || goes_alone && !sink.batches.is_empty()
                {
                    break;
                }
                let taken = track.queue.take()?;
                sink.changes.inherited.merge(&taken.needs.clock);
                sink.batches.push(taken);
                if goes_alone {
                    // The others come first next time, so a long search for a fault starves nobody.
                    todo.queued.rotate_left(turn + 1);
                    return Some(call);
                }
            }
        }
        if sink.batches.len() == len_before || !is_any_waiting {
            break;
        }
    }
    (!sink.batches.is_empty()).then(|| {
        todo.queued.rotate_left(1);
        SinkCall::Commit
    })
}

/// Moves the tracks past a group that has been stored. Returns how many ops it has parked.
pub(super) fn handle_stored(
    sink: &mut LaneSink,
    call: &SinkCall,
    tracks: &mut TrackTable,
    agenda: &mut Agenda,
    now: Instant,
) -> u64 {
    while let Some(mut queued) = sink.batches.pop() {
        let track = &mut tracks[queued.track];
        match queued.stage {
            Stage::Deferred => {
                queued.stage = Stage::Ready(Box::new(()));
                track.queue.put_back(queued);
            }
            // A piece of a snapshot may move no position, but its credit is wanted back.
            Stage::Piece => {
                track.queue.release(queued.charge);
                track.notify(Urgency::Now, agenda);
                track.try_end(agenda);
            }
            _ => track.queue.release(queued.charge),
        }
    }
    let mut parked = 0;
    for advance in &sink.changes.advances {
        if let SinkCall::Park(_) = call {
            parked += advance.to.seq.0.saturating_sub(advance.from.seq.0);
            agenda.emit(Event::Parked {
                consumer: agenda.rules.consumer_name(),
                producer: advance.producer.to_string(),
                first: advance.from.seq.plus(1),
                last: advance.to.seq,
            });
        }
        tracks[advance.track].handle_committed(advance.to, agenda, now);
    }
    parked
}

fn put_back_as_suspect(
    sink: &mut LaneSink,
    failure: Failure,
    tracks: &mut TrackTable,
    agenda: &mut Agenda,
) {
    let mut failed_alone = (sink.batches.len() == 1).then_some(failure);
    while let Some(mut queued) = sink.batches.pop() {
        queued.stage = match failed_alone.take() {
            Some(failure) => Stage::Failed(failure),
            None => agenda.first_stage(queued.track, queued.batch.from()),
        };
        let track = &mut tracks[queued.track];
        track.blame.suspect(queued.batch.to());
        track.queue.put_back(queued);
    }
}

/// The tracks show the stall until they commit again, as a load may succeed while every commit fails.
fn put_back_unblamed(
    sink: &mut LaneSink,
    failure: Failure,
    tracks: &mut TrackTable,
    agenda: &mut Agenda,
) {
    let reason = format!("the sink cannot be written for now: {failure}");
    while let Some(mut queued) = sink.batches.pop() {
        queued.stage = agenda.first_stage(queued.track, queued.batch.from());
        let track = &mut tracks[queued.track];
        track.queue.put_back(queued);
        track.set_stall(Stall::new(StallCause::FailingSink, &reason), agenda);
    }
    agenda.report_failure(reason, failure);
}
