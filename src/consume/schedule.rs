//! Decides what a consumer does next. It runs none of the application's code, and reads no clock.
//!
//! A batch stays queued until a commit of it succeeds, and while it waits it occupies no worker.

use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::agenda::{Agenda, Rules};
use super::batch::Batch;
use super::checkpoint::Checkpoint;
use super::fork::Resolution;
use super::gate::{self, CausalGate};
use super::lane::{self, Lane};
use super::presence::LastHolder;
use super::queue::{Needs, QueuedBatch, Stage, TrackId};
use super::retirements::Retirements;
use super::sink_stats::SinkStats;
use super::track::{Phase, Track};
use super::tracks::TrackTable;
use super::work::{LaneSink, Outcome, Reply, SinkCall, Work};
use crate::base::fault::Failure;
use crate::base::time::Now;
use crate::context::Context;
use crate::proto::{CheckedBatch, ConsumerKind, Follow, TrackInput, TrackView, Updates, Urgency};
use crate::wire::{Cause, Name, Position, Seq, Stall};

/// How often a sink that can count its parked ops is asked to.
const COUNT_GAP: Duration = Duration::from_secs(2);

pub(super) struct Schedule {
    tracks: TrackTable,
    lanes: Vec<Lane>,
    agenda: Agenda,
    gate: CausalGate,
    retirements: Retirements,
    stats: SinkStats,
    mode: Mode,
    /// Why it has not stopped in good order.
    last_failure: Option<Failure>,
    /// Whether it has turned a producer away, and the protocol has yet to hear that there is room again.
    was_full: bool,
    context: Arc<Context>,
}

#[derive(PartialEq)]
enum Mode {
    Running,
    /// The application has paused it, for this reason.
    Paused(Stall),
    /// The sinks are synced and dropped as their calls end.
    Stopping,
    /// A worker has panicked, so the tracks cannot be trusted. The sinks are just dropped.
    Aborted,
}

impl Schedule {
    /// The checkpoint must be durable.
    pub fn new(
        rules: Rules,
        sinks: Vec<LaneSink>,
        checkpoint: &Checkpoint,
        context: Arc<Context>,
    ) -> Self {
        let mut schedule = Self {
            tracks: TrackTable::new(sinks.len()),
            retirements: Retirements::new(checkpoint, &rules),
            agenda: Agenda::new(rules, sinks.len(), context.rng(), context.events().clone()),
            lanes: sinks
                .into_iter()
                .enumerate()
                .map(|(number, sink)| Lane::new(number, sink))
                .collect(),
            gate: CausalGate::new(checkpoint.inherited.clone()),
            stats: SinkStats::default(),
            mode: Mode::Running,
            last_failure: None,
            was_full: false,
            context,
        };
        for (producer, position) in checkpoint.positions.iter() {
            schedule.tracks.insert(producer, position, checkpoint.retired.contains(producer));
        }
        schedule.publish_loaded(checkpoint);
        schedule
    }

    pub fn tracks(&self) -> &TrackTable {
        &self.tracks
    }

    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    pub fn stats(&self) -> &SinkStats {
        &self.stats
    }

    pub fn urgency(&self) -> Urgency {
        self.agenda.urgency
    }

    /// Why a track's commits are not going on.
    pub fn stall<'a>(&'a self, track: &'a Track) -> Option<&'a Stall> {
        let pause = if let Mode::Paused(pause) = &self.mode { Some(pause) } else { None };
        self.lanes[track.lane].stall().or(pause).or(track.stall())
    }

    fn is_stopping(&self) -> bool {
        matches!(self.mode, Mode::Stopping | Mode::Aborted)
    }

    /// Whether it has stopped, and every sink has been dropped.
    pub fn is_over(&self) -> bool {
        self.lanes.iter().all(Lane::is_closed)
    }

    pub fn last_failure(&self) -> Option<&Failure> {
        self.last_failure.as_ref()
    }

    /// Has the node's later ops depend on these positions. They do not depend on what it only passes on.
    fn publish<'a>(&self, positions: impl Iterator<Item = (&'a Name, Position)>) {
        if self.agenda.rules.profile.kind == ConsumerKind::Sink {
            self.context.clock().merge(&self.agenda.rules.profile.name, positions);
        }
    }

    fn publish_loaded(&self, checkpoint: &Checkpoint) {
        let all = checkpoint.positions.iter().chain(checkpoint.inherited.iter());
        self.publish(all.filter(|(producer, _)| !self.retirements.contains(producer)));
    }

    pub fn follow(&mut self, producer: &Name, is_subscribed: bool, now: Instant) -> Follow {
        let (is_retired, is_new) =
            (self.retirements.contains(producer), self.tracks.id_of(producer).is_none());
        let Some(id) = self.tracks.find_or_insert(producer, is_retired) else {
            self.was_full = true;
            return Follow::Full;
        };
        if is_new && is_retired {
            self.retirements.handle_new_track(producer, &mut self.agenda, now);
        }
        let track = &mut self.tracks[id];
        track.presence.is_offered = true;
        // Old subscriptions must end before new ones begin. The protocol ends them when it takes the update.
        track.must_resubscribe &= is_subscribed;
        match track.phase() {
            Phase::Following | Phase::HeldBack if !track.must_resubscribe => Follow::Yes,
            _ => Follow::NotNow,
        }
    }

    pub fn view(&self, track: &Track) -> TrackView {
        let is_held_back = matches!(track.phase(), Phase::HeldBack);
        TrackView {
            producer: track.producer.clone(),
            progress: track.progress(),
            held: if is_held_back {
                self.agenda.rules.profile.max_window
            } else {
                track.queue.held()
            },
            stall: self.stall(track).cloned(),
            halt: track.halt().cloned(),
            must_resubscribe: track.must_resubscribe,
            common: track.resolution().and_then(|resolution| resolution.common),
        }
    }

    pub fn take_updates(&mut self, updates: &mut Updates) {
        updates.has_stopped = self.is_over();
        updates.has_room = self.tracks.has_room() && mem::take(&mut self.was_full);
        self.retirements.take_dropped(&mut updates.dropped);
        while let Some(id) = self.agenda.updated.pop() {
            if self.tracks.get_mut(id).map(Track::clear_updated).is_some() && !updates.has_stopped {
                updates.tracks.push(self.view(&self.tracks[id]));
            }
        }
        if updates.has_stopped {
            updates.tracks.extend(self.tracks.by_name().map(|track| self.view(track)));
        }
        self.agenda.urgency = Urgency::None;
    }

    pub fn handle(&mut self, producer: &Name, input: TrackInput, now: Instant) {
        let Some(track) = self.tracks.find_mut(producer) else { return };
        let agenda = &mut self.agenda;
        match input {
            TrackInput::Batch(batch) => {
                let id = track.id;
                self.receive(id, batch);
            }
            TrackInput::Ask(asked) => track.handle_ask(asked, agenda),
            TrackInput::Verdict { halt, onward } => {
                // Another copy of the consumer may have moved the sink past the gap.
                if let Cause::Gap { .. } = halt.cause() {
                    agenda.lanes[track.lane].load_at.get_or_insert(now);
                    track.notify(Urgency::Now, agenda);
                }
                track.begin_end(halt, onward, agenda);
            }
            TrackInput::Displaced => {
                track.must_resubscribe = true;
                agenda.lanes[track.lane].load_at = Some(now);
                track.notify(Urgency::Now, agenda);
            }
            TrackInput::Roster(roster) => self.context.logs().set_roster(producer, roster),
            TrackInput::Subscribed => {
                track.presence.is_subscribed = true;
                track.presence.last_holder = LastHolder::Lost;
            }
            TrackInput::Unsubscribed => track.presence.is_subscribed = false,
            TrackInput::HolderLeft => track.presence.last_holder = LastHolder::Left,
            TrackInput::HolderLost => track.presence.last_holder = LastHolder::Lost,
            TrackInput::Declined(refusal) => {
                track.presence.refusal = refusal.map(|reason| (reason, now))
            }
            TrackInput::Unoffered => track.presence.is_offered = false,
        }
    }

    /// Queues a batch, unless the track has been turned back or stopped since it was sent.
    fn receive(
        &mut self,
        id: TrackId,
        CheckedBatch { records, from, to, charge, is_plain }: CheckedBatch,
    ) {
        let is_stopping = self.is_stopping();
        let (track, agenda) = (&mut self.tracks[id], &mut self.agenda);
        if is_stopping || track.must_resubscribe || !matches!(track.phase(), Phase::Following) {
            return;
        }
        let batch = Batch::new(track.producer.clone(), records, from, to);
        if from == Position::START && !self.retirements.may_begin(track, &batch, agenda) {
            return;
        }
        // A relay stores records as they come, whatever they depend on.
        if to > from && (is_plain && track.owed.is_empty() || agenda.rules.is_relay()) {
            track.enqueue(batch, charge, Needs::default(), agenda);
        } else {
            self.gate.admit(id, batch, charge, &mut self.tracks, &self.retirements, agenda);
        }
    }

    /// Whether a worker that is idle might find something to do, or a timer to watch.
    pub fn has_work(&self) -> bool {
        self.is_stopping()
            || !self.agenda.to_prepare.is_empty()
            || self.lanes.iter().zip(&self.agenda.lanes).any(|(lane, todo)| lane.is_pending(todo))
    }

    /// When work will be due without any new batch.
    pub fn deadline(&self) -> Option<Instant> {
        let lanes = self.lanes.iter().zip(&self.agenda.lanes).filter(|_| !self.is_stopping());
        lanes.filter_map(|(lane, todo)| lane.deadline(&self.tracks, todo)).min()
    }

    /// Calls to sinks come before preparing, as only they free memory.
    pub fn next_work(&mut self, now: Instant) -> Option<Work> {
        if let Some(work) = (0..self.lanes.len()).find_map(|lane| self.next_call(lane, now)) {
            return Some(work);
        }
        while let Some((id, from)) =
            self.agenda.to_prepare.pop_front().filter(|_| !self.is_stopping())
        {
            let queued = self.tracks.get_mut(id).and_then(|track| track.queue.find_mut(from));
            if let Some(queued @ QueuedBatch { stage: Stage::Unprepared, .. }) = queued {
                queued.stage = Stage::Preparing;
                return Some(Work::Prepare { track: id, batch: queued.batch.share() });
            }
        }
        None
    }

    fn next_call(&mut self, number: usize, now: Instant) -> Option<Work> {
        let (lane, tracks, agenda) = (&mut self.lanes[number], &mut self.tracks, &mut self.agenda);
        if !lane.is_idle() {
            return None;
        }
        let call = match self.mode {
            Mode::Running | Mode::Paused(_) => {
                let share = if self.mode == Mode::Running {
                    agenda.rules.profile.min_window.div_ceil(2)
                } else {
                    0
                };
                let call = lane.next_call(tracks, &mut agenda.lanes[number], share, now);
                gate::report_long_waits(number, tracks, agenda, now);
                Some(call?)
            }
            Mode::Stopping => lane.last_call(tracks, agenda),
            Mode::Aborted => None,
        };
        let Some(call) = call else {
            return Some(Work::Close { lane: number, sink: lane.lend(now) });
        };
        let changes = &mut lane.sink_mut()?.changes;
        if let SinkCall::Commit = call
            && agenda.lanes[number]
                .retire_at
                .is_some_and(|at| now >= at || self.mode == Mode::Stopping)
        {
            self.retirements.fill(changes, tracks);
        }
        let sink = lane.lend(now);
        // The node's clock moves before the commit, as its handler may append, or tell a thread that does.
        if let SinkCall::Commit | SinkCall::Park(_) | SinkCall::Restore = call {
            let advances =
                sink.changes.advances.iter().map(|advance| (&advance.producer, advance.to));
            self.publish(advances.chain(sink.changes.inherited.iter()));
        }
        Some(Work::Call { lane: number, sink, call })
    }

    pub fn finish(&mut self, outcome: Outcome, now: Instant) {
        match outcome {
            Outcome::Prepared { track, batch, result } => {
                let Some(track) = self.tracks.get_mut(track).filter(|_| self.mode != Mode::Aborted)
                else {
                    return;
                };
                // The batch may have been dropped or split meanwhile.
                if let Some(queued) = track.queue.find_mut(batch.from())
                    && matches!(queued.stage, Stage::Preparing)
                    && queued.batch.to() == batch.to()
                {
                    queued.stage = result.map_or_else(Stage::Failed, Stage::Ready);
                    track.judge_first_batch(&mut self.agenda, now);
                }
            }
            Outcome::Called { lane, mut sink, call, result, ended } => {
                if let (SinkCall::Commit, Ok(_), Some(started)) =
                    (&call, &result, self.lanes[lane].busy_since())
                {
                    self.stats.observe_commit(&sink.batches, started, ended);
                }
                if self.mode != Mode::Aborted {
                    self.finish_call(lane, &mut sink, call, result, now);
                }
                self.lanes[lane].take_back(sink);
            }
            Outcome::Closed { lane } => {
                let failure = self.lanes[lane].handle_closed(&self.agenda);
                self.last_failure = self.last_failure.take().or(failure);
                self.agenda.urgency = Urgency::Now;
            }
        }
    }

    fn finish_call(
        &mut self,
        number: usize,
        sink: &mut LaneSink,
        call: SinkCall,
        result: Result<Reply, Failure>,
        now: Instant,
    ) {
        let (lane, tracks, agenda) = (&mut self.lanes[number], &mut self.tracks, &mut self.agenda);
        if sink.changes.has_retirements {
            self.retirements.handle_commit(
                result.is_ok().then_some(&sink.changes),
                tracks,
                agenda,
                now,
            );
        }
        match (result, &call) {
            (Err(failure), _) => lane.handle_failed(sink, call, failure, tracks, agenda, now),
            (Ok(Reply::Stored), SinkCall::Jump(..)) => {
                tracks[sink.changes.advances[0].track].handle_tried_jump(None, agenda, now);
            }
            (Ok(Reply::Stored), _) => {
                self.stats.parked += lane::handle_stored(sink, &call, tracks, agenda, now)
            }
            (Ok(Reply::Synced(limit)), _) => {
                lane.handle_synced(limit.as_deref(), tracks, agenda, now)
            }
            (Ok(Reply::Counted(parked)), _) => self.handle_counted(parked, now),
            (Ok(Reply::Loaded(checkpoint)), _) => {
                lane.handle_loaded(&checkpoint, tracks, agenda, now);
                if number == 0 {
                    self.retirements.handle_loaded(&checkpoint, agenda, now);
                }
                self.publish_loaded(&checkpoint);
            }
        }
    }

    /// Only the first lane's sink counts parked ops, and one that gives no count is not asked again.
    pub fn handle_counted(&mut self, parked: Option<u64>, now: Instant) {
        self.stats.parked = parked.unwrap_or(self.stats.parked);
        self.agenda.lanes[0].count_at = parked.map(|_| now + COUNT_GAP);
    }

    /// Stops waiting for a producer's ops, and has that stored.
    pub fn retire(&mut self, producer: &Name, now: Now) {
        if self.retirements.retire(producer, &mut self.tracks, &mut self.agenda, now) {
            self.gate.forget(producer);
            self.agenda.urgency = Urgency::Now;
        }
    }

    /// Undoes [`Self::retire`] for the ops that arrive from now on. Returns whether there was anything to undo.
    pub fn reinstate(&mut self, producer: &Name, now: Instant) -> bool {
        let has_changed =
            self.retirements.reinstate(producer, &mut self.tracks, &mut self.agenda, now);
        if let Some(track) = self.tracks.find(producer).filter(|_| has_changed) {
            self.publish([(producer, track.queue.taken())].into_iter());
        }
        has_changed
    }

    /// Has a track that has halted at a fork subscribe again.
    pub fn resolve(&mut self, producer: &str, resolution: Resolution) -> Result<(), String> {
        let forked = self.tracks.find_mut(producer).and_then(|track| {
            let cause = track.halt()?.cause().clone();
            cause.forked_at().map(|_| (track, cause))
        });
        let (track, cause) = forked.ok_or_else(|| {
            format!("the consumer has not halted at a fork in {producer:?}, so there is nothing to resolve")
        })?;
        resolution.check(&self.agenda.rules, &cause, track.progress().committed.seq)?;
        track.resolve(resolution, &mut self.agenda);
        Ok(())
    }

    pub fn skip(&mut self, producer: &str, through: Seq) -> Result<(), String> {
        if self.agenda.rules.is_relay() {
            return Err(
                "a relay's copy can have no hole: move it away, and the relay begins a new one"
                    .into(),
            );
        }
        let stuck =
            self.tracks.find_mut(producer).and_then(|track| Some((track.skippable_end()?, track)));
        let (end, track) = stuck.ok_or_else(|| {
            format!("the consumer is at neither a failing op nor a gap in {producer:?}, so there is nothing to skip")
        })?;
        if end.seq != through {
            return Err(format!(
                "what holds the consumer up ends with op {}, not {through}: name that",
                end.seq
            ));
        }
        track.skip(end, &mut self.agenda);
        Ok(())
    }

    pub fn set_pause(&mut self, pause: Option<Stall>) {
        let mode = pause.map_or(Mode::Running, Mode::Paused);
        if self.mode != mode && !self.is_stopping() {
            self.mode = mode;
            self.tracks.iter_mut().for_each(|track| track.notify(Urgency::Now, &mut self.agenda));
        }
    }

    pub fn stop(&mut self) {
        if !self.is_stopping() {
            self.mode = Mode::Stopping;
        }
    }

    /// Gives up after a worker's panic, in which the sink of `lost_lane` has been dropped.
    pub fn abort(&mut self, lost_lane: Option<usize>, panic: Failure) {
        lost_lane.into_iter().for_each(|lane| _ = self.lanes[lane].handle_closed(&self.agenda));
        self.mode = Mode::Aborted;
        self.last_failure = Some(panic);
        self.agenda.urgency = Urgency::Now;
    }
}
