//! The producers that have gone for good, as one consumer knows them.

use std::time::Instant;

use super::agenda::{Agenda, Rules};
use super::batch::Batch;
use super::checkpoint::Checkpoint;
use super::draining::{DRAIN_POLL, Draining};
use super::forgetting::Forgetting;
use super::group::Changes;
use super::track::{Phase, Track};
use super::tracks::TrackTable;
use crate::base::time::Now;
use crate::log::RetiredSet;
use crate::proto::Urgency;
use crate::wire::Name;

pub(super) struct Retirements {
    retired: RetiredSet,
    cleanup: Cleanup,
    /// Those whose tracks have been dropped, until the protocol has been told.
    dropped: Vec<Name>,
}

/// What becomes of a retired producer's track.
enum Cleanup {
    Sink(Forgetting),
    Relay(Draining),
}

impl Retirements {
    pub fn new(checkpoint: &Checkpoint, rules: &Rules) -> Self {
        let mut retired = RetiredSet::default();
        checkpoint.retired_oldest_first().into_iter().for_each(|name| _ = retired.insert(name));
        let cleanup = if rules.is_relay() {
            Cleanup::Relay(Draining::default())
        } else {
            Cleanup::Sink(Forgetting::new(checkpoint))
        };
        Self { retired, cleanup, dropped: Vec::new() }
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
        match &mut self.cleanup {
            Cleanup::Sink(forgetting) => {
                forgetting.store(producer, true);
                forgetting.forget_oldest(&mut self.retired, tracks, now.wall_us);
            }
            Cleanup::Relay(draining) => {
                track.into_iter().for_each(|_| draining.add(producer));
                self.retired.take_excess(|old| tracks.id_of(old).is_none());
            }
        }
        agenda.lanes[0].retire_at = Some(now.instant);
        true
    }

    /// Notes that a producer which is retired already has been given a track.
    pub fn handle_new_track(&mut self, producer: &Name, agenda: &mut Agenda, now: Instant) {
        if let Cleanup::Relay(draining) = &mut self.cleanup {
            draining.add(producer);
            agenda.lanes[0].retire_at.get_or_insert(now + DRAIN_POLL);
        }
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
        if was_held_back && let Cleanup::Sink(forgetting) = &mut self.cleanup {
            forgetting.vouch_for(producer);
        }
        if !self.retired.remove(producer) {
            return was_held_back;
        }
        tracks.id_of(producer).into_iter().for_each(|id| tracks.set_retired(id, false));
        match &mut self.cleanup {
            Cleanup::Sink(forgetting) => {
                forgetting.store(producer, false);
                agenda.lanes[0].retire_at = Some(now);
            }
            Cleanup::Relay(draining) => draining.remove(producer),
        }
        true
    }

    /// Whether a track may take its first batch. If not, it is held back.
    pub fn may_begin(&self, track: &mut Track, batch: &Batch, agenda: &mut Agenda) -> bool {
        match &self.cleanup {
            Cleanup::Sink(forgetting) => forgetting.may_begin(track, batch, agenda),
            Cleanup::Relay(_) => true,
        }
    }

    /// Adds what is due to a commit.
    pub fn fill(&mut self, changes: &mut Changes, tracks: &mut TrackTable) {
        changes.has_retirements = true;
        match &mut self.cleanup {
            Cleanup::Sink(forgetting) => forgetting.fill(changes),
            Cleanup::Relay(draining) => draining.fill(changes, tracks),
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
        for producer in changes.iter().flat_map(|changes| &changes.forgotten) {
            self.drop_track(producer, tracks, agenda);
        }
        agenda.lanes[0].retire_at = match &mut self.cleanup {
            Cleanup::Sink(forgetting) => {
                if let Some(changes) = changes {
                    forgetting.handle_stored(changes);
                    agenda.lanes[0].sync_at = Some(now);
                }
                forgetting.is_pending().then_some(now)
            }
            Cleanup::Relay(draining) => {
                draining.handle_commit(tracks, agenda);
                draining.is_pending().then_some(now + DRAIN_POLL)
            }
        };
    }

    fn drop_track(&mut self, producer: &Name, tracks: &mut TrackTable, agenda: &mut Agenda) {
        if let Some(track) = tracks.remove(producer) {
            agenda.lanes[track.lane].queued.retain(|&id| id != track.id);
            self.dropped.push(track.producer);
            agenda.urgency = Urgency::Now;
        }
    }

    /// After a failure the sink may have lost some retirements. Those are stored again.
    pub fn handle_loaded(&mut self, checkpoint: &Checkpoint, agenda: &mut Agenda, now: Instant) {
        let Cleanup::Sink(forgetting) = &mut self.cleanup else { return };
        for lost in self.retired.oldest_first().filter(|name| !checkpoint.retired.contains(*name)) {
            forgetting.store(lost, true);
            agenda.lanes[0].retire_at = Some(now);
        }
    }
}
