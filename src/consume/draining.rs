//! How a relay lets go of a retired producer: it closes the copy once its consumers have every op in it.
//!
//! A relay remembers nothing of such a producer, as its consumers keep their own positions.

use std::collections::BTreeSet;
use std::time::Duration;

use super::agenda::Agenda;
use super::group::Changes;
use super::tracks::TrackTable;
use crate::wire::Name;

/// How often a relay looks whether its consumers have caught up with a retired producer.
pub(super) const DRAIN_POLL: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(super) struct Draining {
    /// The retired producers that still have a copy.
    copies: BTreeSet<Name>,
    /// Those whose copies the commit that is under way may close.
    closing: Vec<Name>,
}

impl Draining {
    pub fn is_pending(&self) -> bool {
        !self.copies.is_empty()
    }

    pub fn add(&mut self, producer: &Name) {
        self.copies.insert(producer.clone());
    }

    pub fn remove(&mut self, producer: &Name) {
        self.copies.remove(producer);
    }

    /// Asks a commit to close the copies to which nothing more is coming.
    pub fn fill(&mut self, changes: &mut Changes, tracks: &mut TrackTable) {
        for producer in &self.copies {
            if let Some(track) = tracks.find_mut(producer).filter(|track| track.is_finished()) {
                track.begin_drop();
                changes.forgotten.insert(producer.clone());
                self.closing.push(producer.clone());
            }
        }
    }

    /// Call once the tracks of the closed copies are gone. A copy that stayed open is followed again.
    pub fn handle_commit(&mut self, tracks: &mut TrackTable, agenda: &mut Agenda) {
        for producer in self.closing.drain(..) {
            match tracks.find_mut(&producer) {
                Some(track) => track.cancel_drop(agenda),
                None => _ = self.copies.remove(&producer),
            }
        }
    }
}
