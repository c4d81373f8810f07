//! Causal order: finds what each arriving op has to wait for, and cuts batches there.
//!
//! Only ops wait. What a skip mark, a snapshot or the start of a subscription depends on is owed by the
//! next op.

use std::mem;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::agenda::Agenda;
use super::batch::Batch;
use super::queue::{Needs, QueuedBatch, Stage, TrackId};
use super::retirements::Retirements;
use super::tracks::TrackTable;
use crate::event::Event;
use crate::proto::{ConsumerProfile, Urgency};
use crate::wire::record::Kind;
use crate::wire::{
    Cause, Clock, Halt, MAX_CLOCK, Name, Obstacle, Position, Seq, Stall, StallCause, Start,
};

/// How long an op waits for another before that is reported.
pub(super) const LONG_WAIT: Duration = Duration::from_secs(1);

pub(super) struct CausalGate {
    /// The dependencies on producers that the consumer does not follow. It only passes them on to its
    /// node's producers, and keeps them here to bound them.
    passed_on: Clock,
}

/// The ops depend on more producers than a consumer can keep track of.
struct TooMany;

impl CausalGate {
    pub fn new(passed_on: Clock) -> Self {
        Self { passed_on }
    }

    pub fn forget(&mut self, producer: &Name) {
        self.passed_on.retain(|other, _| other != producer);
    }

    /// Queues a batch on track `id`, in as many parts as its dependencies need.
    pub fn admit(
        &mut self,
        id: TrackId,
        batch: Batch,
        charge: usize,
        tracks: &mut TrackTable,
        retirements: &Retirements,
        agenda: &mut Agenda,
    ) {
        if self.try_admit(id, batch, charge, tracks, retirements, agenda).is_err() {
            let track = &mut tracks[id];
            let cause = Cause::TooManyDependencies { first: track.progress().received.seq.plus(1) };
            track.begin_end(Halt::new(track.producer.clone(), cause), None, agenda);
        }
    }

    fn try_admit(
        &mut self,
        id: TrackId,
        mut batch: Batch,
        charge: usize,
        tracks: &mut TrackTable,
        retirements: &Retirements,
        agenda: &mut Agenda,
    ) -> Result<(), TooMany> {
        let whole = batch.share();
        let (mut needs, mut part_len) = (Needs::default(), 0);
        for record in whole.records() {
            let owed = &mut tracks[id].owed;
            owed.fold(record.clock);
            // An entry for op 0 is no dependency. A replica set notes its writers' positions in such entries.
            owed.retain(|_, position| position.seq > Seq(0));
            if record.has_ops() && !owed.is_empty() {
                let owed = mem::take(owed);
                let awaited = self.sort_out(&owed, tracks, retirements, &agenda.rules.profile)?;
                // What is committed already costs no cut. Anything else might in turn be waiting for
                // the ops before this one.
                let must_wait = |&(other, position)| tracks[other].progress().committed < position;
                if record.before > batch.from() && awaited.iter().any(must_wait) {
                    let part = batch.split_at(mem::take(&mut part_len), record.before);
                    tracks[id].enqueue(part, 0, mem::take(&mut needs), agenda);
                }
                add_needs(&mut needs, awaited, owed);
            }
            part_len += record.len();
        }
        let track = &mut tracks[id];
        let is_piece = whole.records().next().is_some_and(|first| first.kind == Kind::Piece);
        if track.owed.encoded_len() > MAX_CLOCK || is_piece && whole.ops().next().is_some() {
            return Err(TooMany);
        }
        if is_piece {
            needs.clock = track.owed.clone();
            track
                .push(QueuedBatch { batch, track: id, charge, stage: Stage::Piece, needs }, agenda);
        } else if batch.to() > batch.from() {
            track.enqueue(batch, charge, needs, agenda);
        } else {
            // Nothing is queued, so the holder gets its credit back at once.
            track.notify(Urgency::Now, agenda);
        }
        Ok(())
    }

    /// Returns the entries that name a producer which the consumer follows, even one that it has never
    /// heard of. The rest are passed on.
    fn sort_out(
        &mut self,
        owed: &Clock,
        tracks: &mut TrackTable,
        retirements: &Retirements,
        profile: &ConsumerProfile,
    ) -> Result<SmallVec<[(TrackId, Position); 1]>, TooMany> {
        let mut awaited = SmallVec::new();
        for (producer, position) in owed.iter().filter(|(it, _)| !retirements.contains(it)) {
            if !profile.patterns.matches(producer) {
                self.passed_on.raise(producer, position);
                continue;
            }
            let id = tracks.find_or_insert(producer, false).ok_or(TooMany)?;
            // Ops before the consumer's start are never delivered, so waiting for one could last for ever.
            let is_before_start = tracks[id].progress().received == Position::START
                && matches!(profile.start_in(producer), Start::Seq(first) if position.seq < first);
            if !is_before_start {
                awaited.push((id, position));
            }
        }
        if self.passed_on.encoded_len() > MAX_CLOCK { Err(TooMany) } else { Ok(awaited) }
    }
}

fn add_needs(needs: &mut Needs, awaited: SmallVec<[(TrackId, Position); 1]>, clock: Clock) {
    if needs.clock.is_empty() {
        *needs = Needs { awaited, clock };
        return;
    }
    for (track, position) in awaited {
        match needs.awaited.iter_mut().find(|(known, _)| *known == track) {
            Some((_, old)) => *old = position.max(*old),
            None => needs.awaited.push((track, position)),
        }
    }
    needs.clock.merge(&clock);
}

/// Reports the tracks of a lane whose first batch has waited for [`LONG_WAIT`].
pub(super) fn report_long_waits(
    lane: usize,
    tracks: &mut TrackTable,
    agenda: &mut Agenda,
    now: Instant,
) {
    for turn in 0..agenda.lanes[lane].queued.len() {
        let id = agenda.lanes[lane].queued[turn];
        if tracks[id].long_wait_at.take_if(|&mut at| now >= at).is_none() {
            continue;
        }
        let track = &tracks[id];
        let Some((other, position)) = track.queue.front().and_then(|it| tracks.unmet_need(it))
        else {
            continue;
        };
        let event = Event::Waiting {
            consumer: agenda.rules.consumer_name(),
            producer: track.producer.to_string(),
            seq: track.queue.taken().seq.plus(1),
            on_producer: other.producer.to_string(),
            on_seq: position.seq,
        };
        let obstacle = Obstacle::Dependency(other.producer.to_string());
        tracks[id].long_wait_at = Some(now + LONG_WAIT);
        if tracks[id].set_stall(
            Stall::new(StallCause::MissingDependency, event.to_string()).with(obstacle),
            agenda,
        ) {
            agenda.emit(event);
        }
    }
}
