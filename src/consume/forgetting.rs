//! How a consumer's sink stores retired producers, and forgets the oldest of them.
//!
//! A retired producer keeps its position, so that it is still delivered exactly once if it comes back.
//! To bound memory, the oldest are *forgotten*. All that is left of those is a *watermark*: the latest
//! epoch that any of them had reached. An unknown producer that begins no later could be one of them, so
//! it is held back until an operator reinstates it.

use std::collections::{BTreeMap, BTreeSet};

use super::agenda::Agenda;
use super::batch::Batch;
use super::checkpoint::Checkpoint;
use super::group::Changes;
use super::track::Track;
use super::tracks::TrackTable;
use crate::event::Event;
use crate::log::RetiredSet;
use crate::wire::record::Kind;
use crate::wire::{Epoch, Name, Obstacle, Position, RefusalKind, Stall, StallCause, Start};

/// The watermark is stored as a dependency on op 0 of a producer with this name, which no op waits for.
const WATERMARK: &str = "(forgotten producers)";

#[derive(Default)]
pub(super) struct Forgetting {
    /// The ordinal of the watermark's epoch, or 0.
    watermark: u64,
    /// The producers whose state the sink has yet to store, each with whether it is retired.
    unstored: BTreeMap<Name, bool>,
    /// Those that the sink has yet to forget.
    to_forget: BTreeSet<Name>,
    /// Those that were held back and have been reinstated.
    vouched_for: BTreeSet<Name>,
}

impl Forgetting {
    pub fn new(checkpoint: &Checkpoint) -> Self {
        Self { watermark: checkpoint.inherited.get(WATERMARK).epoch.ordinal, ..Self::default() }
    }

    /// Whether the sink has anything to store.
    pub fn is_pending(&self) -> bool {
        !self.unstored.is_empty() || !self.to_forget.is_empty()
    }

    /// Has the sink store that a producer is retired, or is so no longer.
    pub fn store(&mut self, producer: &Name, is_retired: bool) {
        if is_retired {
            self.vouched_for.remove(producer);
        }
        self.unstored.insert(producer.clone(), is_retired);
    }

    /// Lets a producer begin although it is as old as the watermark.
    pub fn vouch_for(&mut self, producer: &Name) {
        self.vouched_for.insert(producer.clone());
    }

    pub fn forget_oldest(
        &mut self,
        retired: &mut RetiredSet,
        tracks: &mut TrackTable,
        now_us: u64,
    ) {
        // An epoch from a clock that runs fast would raise the watermark above every producer to come.
        let may_go = |track: &Track| {
            track.is_finished() && track.progress().committed.epoch.ordinal <= now_us
        };
        for producer in retired.take_excess(|old| tracks.find(old).is_none_or(may_go)) {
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
    pub fn fill(&self, changes: &mut Changes) {
        for (producer, &is_retired) in &self.unstored {
            let set = if is_retired { &mut changes.retired } else { &mut changes.reinstated };
            set.insert(producer.clone());
        }
        if !self.to_forget.is_empty() {
            changes.forgotten.clone_from(&self.to_forget);
            let position =
                Position { epoch: Epoch { term: 0, ordinal: self.watermark }, ..Position::START };
            changes.inherited.raise(&Name::new(WATERMARK).expect("it is a valid name"), position);
        }
    }

    pub fn handle_stored(&mut self, changes: &Changes) {
        self.unstored.retain(|producer, &mut is_retired| {
            !if is_retired { &changes.retired } else { &changes.reinstated }.contains(producer)
        });
        changes.forgotten.iter().for_each(|producer| _ = self.to_forget.remove(producer));
    }
}
