//! The producers that have gone for good, as one consumer knows them.
//!
//! A retired producer keeps its position, so that it is still delivered exactly once if it comes back.
//! To bound memory, the oldest are *forgotten*. All that is left of those is a *watermark*: the latest
//! epoch that any of them had reached. An unknown producer that begins no later could be one of them, so
//! it is held back until an operator reinstates it.
//!
//! A relay has no need of a watermark, as its consumers keep their own positions. It lets go of a retired
//! producer as soon as they have all of the copy.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use super::agenda::Agenda;
use super::batch::Batch;
use super::checkpoint::Checkpoint;
use super::group::Changes;
use super::track::{Phase, Track};
use super::tracks::TrackTable;
use crate::base::time::Now;
use crate::event::Event;
use crate::log::RetiredSet;
use crate::proto::Urgency;
use crate::wire::record::Kind;
use crate::wire::{Epoch, Name, Obstacle, Position, RefusalKind, Stall, StallCause, Start};

/// The watermark is stored as a dependency on op 0 of a producer with this name, which no op waits for.
const WATERMARK: &str = "(forgotten producers)";
/// How often a relay looks whether its consumers have caught up with a retired producer.
const DRAIN_POLL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Retirements {
    retired: RetiredSet,
    /// The ordinal of the watermark's epoch, or 0.
    watermark: u64,
    /// The producers whose state the sink has yet to store, each with whether it is retired.
    unstored: BTreeMap<Name, bool>,
    /// Those that the sink has yet to forget.
    to_forget: BTreeSet<Name>,
    /// Those whose copies the commit that is under way may close.
    closing: Vec<Name>,
    /// Those that were held back and have been reinstated.
    vouched_for: BTreeSet<Name>,
    /// Those whose tracks have been dropped, until the protocol has been told.
    dropped: Vec<Name>,
}

impl Retirements {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        let mut retired = RetiredSet::default();
        checkpoint.retired_oldest_first().into_iter().for_each(|name| _ = retired.insert(name));
        Self {
            retired,
            watermark: checkpoint.inherited.get(WATERMARK).epoch.ordinal,
            ..Self::default()
        }
    }

    pub fn contains(&self, producer: &str) -> bool {
        self.retired.contains(producer)
    }

    pub fn take_dropped(&mut self, dropped: &mut Vec<Name>) {
        dropped.append(&mut self.dropped);
    }

    /// Returns whether it is new.
    pub fn retire(
        &mut self,
        producer: &Name,
        tracks: &mut TrackTable,
        agenda: &mut Agenda,
        now: Now,
    ) -> bool {
        if !self.retired.insert(producer) {
            return false;
        }
        let track = tracks.id_of(producer).inspect(|&id| tracks.set_retired(id, true));
        self.vouched_for.remove(producer);
        if agenda.rules.is_relay() {
            self.to_forget.extend(track.map(|_| producer.clone()));
            self.retired.take_excess(|old| tracks.id_of(old).is_none());
        } else {
            self.unstored.insert(producer.clone(), true);
            self.forget_oldest(tracks, now.wall_us);
        }
        agenda.lanes[0].retire_at = Some(now.instant);
        true
    }

    fn forget_oldest(&mut self, tracks: &mut TrackTable, now_us: u64) {
        // An epoch from a clock that runs fast would raise the watermark above every producer to come.
        let may_go = |track: &Track| {
            track.is_finished() && track.progress().committed.epoch.ordinal <= now_us
        };
        for producer in self.retired.take_excess(|old| tracks.find(old).is_none_or(may_go)) {
            // A producer with no track is given one, to block its ops until the sink has forgotten it.
            let id = tracks
                .id_of(&producer)
                .unwrap_or_else(|| tracks.insert(&producer, Position::START, true));
            self.watermark = self.watermark.max(tracks[id].progress().committed.epoch.ordinal);
            tracks[id].begin_drop();
            self.unstored.remove(&producer);
            self.to_forget.insert(producer);
        }
    }

    /// Notes that a relay has begun to copy a producer that is retired already.
    pub fn note_new_copy(&mut self, producer: &Name, agenda: &mut Agenda, now: Instant) {
        self.to_forget.insert(producer.clone());
        agenda.lanes[0].retire_at.get_or_insert(now + DRAIN_POLL);
    }

    /// Returns whether it was retired, or held back.
    pub fn reinstate(
        &mut self,
        producer: &Name,
        tracks: &mut TrackTable,
        agenda: &mut Agenda,
        now: Instant,
    ) -> bool {
        let held_back =
            tracks.find_mut(producer).filter(|it| matches!(it.phase(), Phase::HeldBack));
        let was_held_back = held_back.map(|track| track.resume(agenda)).is_some();
        if was_held_back {
            self.vouched_for.insert(producer.clone());
        }
        if !self.retired.remove(producer) {
            return was_held_back;
        }
        tracks.id_of(producer).into_iter().for_each(|id| tracks.set_retired(id, false));
        if agenda.rules.is_relay() {
            self.to_forget.remove(producer);
        } else {
            self.unstored.insert(producer.clone(), false);
            agenda.lanes[0].retire_at = Some(now);
        }
        true
    }

    /// Holds a track back if its first batch could repeat ops of a producer that has been forgotten.
    pub fn may_begin(&self, track: &mut Track, batch: &Batch, agenda: &mut Agenda) -> bool {
        let first = batch.records().find(|record| record.after > Position::START);
        // A snapshot replaces whatever came before.
        let is_old = first.is_some_and(|record| {
            record.kind != Kind::Piece && record.after.epoch.ordinal <= self.watermark
        });
        if !is_old
            || self.vouched_for.contains(&track.producer)
            || agenda.rules.profile.start_in(&track.producer) == Start::Latest
        {
            return true;
        }
        let detail = "it is as old as producers that were retired and have since been forgotten, so its \
            ops may have been committed before. If they have not, reinstate it (Node::reinstate)";
        agenda.emit(Event::Refused {
            consumer: agenda.rules.consumer_name(),
            producer: track.producer.to_string(),
            reason: detail.into(),
            kind: RefusalKind::MaybeForgotten,
        });
        track.hold_back(
            Stall::new(StallCause::Paused, detail).with(Obstacle::MaybeForgotten),
            agenda,
        );
        false
    }

    /// Adds what the sink has yet to store to a commit.
    pub fn fill(&mut self, changes: &mut Changes, tracks: &mut TrackTable, agenda: &Agenda) {
        changes.has_retirements = true;
        for (producer, &is_retired) in &self.unstored {
            let set = if is_retired { &mut changes.retired } else { &mut changes.reinstated };
            set.insert(producer.clone());
        }
        if agenda.rules.is_relay() {
            for producer in &self.to_forget {
                if let Some(track) = tracks.find_mut(producer).filter(|track| track.is_finished()) {
                    track.begin_drop();
                    changes.forgotten.insert(producer.clone());
                    self.closing.push(producer.clone());
                }
            }
        } else if !self.to_forget.is_empty() {
            changes.forgotten.clone_from(&self.to_forget);
            let position =
                Position { epoch: Epoch { term: 0, ordinal: self.watermark }, ..Position::START };
            changes.inherited.raise(&Name::new(WATERMARK).expect("it is a valid name"), position);
        }
    }

    /// Notes that a commit has ended, having stored `changes` if it went well.
    pub fn handle_commit(
        &mut self,
        changes: Option<&Changes>,
        tracks: &mut TrackTable,
        agenda: &mut Agenda,
        now: Instant,
    ) {
        if let Some(changes) = changes {
            self.unstored.retain(|producer, &mut is_retired| {
                !if is_retired { &changes.retired } else { &changes.reinstated }.contains(producer)
            });
            changes.forgotten.iter().for_each(|producer| self.drop_track(producer, tracks, agenda));
        }
        let is_relay = agenda.rules.is_relay();
        // The tracks that are left have copies which some consumer still needs.
        for producer in self.closing.drain(..) {
            tracks.find_mut(&producer).into_iter().for_each(|track| track.cancel_drop(agenda));
        }
        if !is_relay && changes.is_some() {
            agenda.lanes[0].sync_at = Some(now);
        }
        let has_more = !self.unstored.is_empty() || !self.to_forget.is_empty();
        agenda.lanes[0].retire_at =
            has_more.then_some(if is_relay { now + DRAIN_POLL } else { now });
    }

    fn drop_track(&mut self, producer: &Name, tracks: &mut TrackTable, agenda: &mut Agenda) {
        self.to_forget.remove(producer);
        if let Some(track) = tracks.remove(producer) {
            agenda.lanes[track.lane].queued.retain(|&id| id != track.id);
            self.dropped.push(track.producer);
            agenda.urgency = Urgency::Now;
        }
    }

    /// After a failure the sink may have lost some retirements. Those are stored again.
    pub fn handle_loaded(&mut self, checkpoint: &Checkpoint, agenda: &mut Agenda, now: Instant) {
        for lost in self.retired.oldest_first().filter(|name| !checkpoint.retired.contains(*name)) {
            self.unstored.insert(lost.clone(), true);
            agenda.lanes[0].retire_at = Some(now);
        }
    }
}
