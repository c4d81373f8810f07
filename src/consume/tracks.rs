//! All the tracks of a consumer.

use std::collections::BTreeMap;
use std::ops::{Index, IndexMut};

use slotmap::{SecondaryMap, SlotMap};

use super::queue::{QueuedBatch, TrackId};
use super::track::Track;
use crate::proto::MAX_PRODUCERS;
use crate::wire::{Name, Position};

pub(super) struct TrackTable {
    tracks: SlotMap<TrackId, Track>,
    by_name: BTreeMap<Name, TrackId>,
    /// The tracks of retired producers. Nothing waits for them, and they do not count towards the limit.
    retired: SecondaryMap<TrackId, ()>,
    lanes: usize,
    next_lane: usize,
}

impl TrackTable {
    pub fn new(lanes: usize) -> Self {
        Self {
            tracks: SlotMap::with_key(),
            by_name: BTreeMap::new(),
            retired: SecondaryMap::new(),
            lanes,
            next_lane: 0,
        }
    }

    pub fn id_of(&self, producer: &str) -> Option<TrackId> {
        self.by_name.get(producer).copied()
    }

    pub fn find(&self, producer: &str) -> Option<&Track> {
        self.id_of(producer).map(|id| &self.tracks[id])
    }

    pub fn find_mut(&mut self, producer: &str) -> Option<&mut Track> {
        self.id_of(producer).map(|id| &mut self.tracks[id])
    }

    pub fn get_mut(&mut self, id: TrackId) -> Option<&mut Track> {
        self.tracks.get_mut(id)
    }

    pub fn by_name(&self) -> impl Iterator<Item = &Track> {
        self.by_name.values().map(|&id| &self.tracks[id])
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Track> {
        self.tracks.values_mut()
    }

    pub fn has_room(&self) -> bool {
        self.tracks.len() - self.retired.len() < MAX_PRODUCERS
    }

    /// Adds a track even beyond the limit. The lanes get new tracks in turn.
    pub fn insert(&mut self, producer: &Name, position: Position, is_retired: bool) -> TrackId {
        let lane = self.next_lane;
        self.next_lane = (lane + 1) % self.lanes;
        let id = self.tracks.insert_with_key(|id| Track::new(id, producer.clone(), position, lane));
        self.by_name.insert(producer.clone(), id);
        self.set_retired(id, is_retired);
        id
    }

    /// The track of `producer`, which is made if it is new and the limit allows.
    pub fn find_or_insert(&mut self, producer: &Name, is_retired: bool) -> Option<TrackId> {
        self.id_of(producer).or_else(|| {
            (is_retired || self.has_room())
                .then(|| self.insert(producer, Position::START, is_retired))
        })
    }

    pub fn remove(&mut self, producer: &Name) -> Option<Track> {
        let id = self.by_name.remove(producer)?;
        self.retired.remove(id);
        self.tracks.remove(id)
    }

    pub fn is_retired(&self, id: TrackId) -> bool {
        self.retired.contains_key(id)
    }

    pub fn set_retired(&mut self, id: TrackId, is_retired: bool) {
        if is_retired {
            self.retired.insert(id, ());
        } else {
            self.retired.remove(id);
        }
    }

    /// A dependency of `queued` that is neither committed, nor earlier in the group that it would join.
    pub fn unmet_need(&self, queued: &QueuedBatch) -> Option<(&Track, Position)> {
        queued.needs.awaited.iter().find_map(|&(id, position)| {
            // Only the track of a retired producer is ever dropped.
            let other = self.tracks.get(id).filter(|_| !self.is_retired(id))?;
            let shares_lane = other.lane == self.tracks[queued.track].lane;
            let reached =
                if shares_lane { other.queue.taken() } else { other.progress().committed };
            (reached < position).then_some((other, position))
        })
    }
}

impl Index<TrackId> for TrackTable {
    type Output = Track;

    fn index(&self, id: TrackId) -> &Track {
        &self.tracks[id]
    }
}

impl IndexMut<TrackId> for TrackTable {
    fn index_mut(&mut self, id: TrackId) -> &mut Track {
        &mut self.tracks[id]
    }
}
