//! When records may leave a ring, and for whom.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use xxhash_rust::xxh3::xxh3_64;

use super::log::{Log, State};
use super::registry::MAX_CONSUMERS;
use crate::wire::{Name, Position};

/// When a producer's ops leave its ring. Under none of these does an append wait.
///
/// `docs/durability.md` says what survives which failure, and which to choose.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Release<'a> {
    /// Once a sync covers them, so that a power loss never forks the history.
    #[default]
    Synced,
    /// At once. Consumers hold on to them until they are synced, and hand them back after a power
    /// loss. Filtered consumers, observers and those on the producer's own node wait for the sync.
    Eager,
    /// At once to these relays, the standbys, and as under `Eager` to the rest once all the
    /// standbys have them. With no standby it is just `Eager`.
    Replicated(&'a [&'a str]),
}

#[derive(Default)]
pub(super) struct Mode {
    /// Whether there is a sync that ops need not wait for.
    pub is_early: bool,
    pub standbys: Vec<Name>,
}

impl Mode {
    /// The standbys as a header stores them.
    pub fn hashed_standbys(&self) -> Vec<u64> {
        let hashes = self.standbys.iter().map(|name| xxh3_64(name.as_bytes()));
        BTreeSet::from_iter(hashes).into_iter().take(MAX_CONSUMERS).collect()
    }
}

/// What one subscription need not wait for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Reach {
    /// The sync.
    pub is_early: bool,
    /// The standbys, as it is one.
    pub is_standby: bool,
}

impl Log {
    pub fn is_early(&self) -> bool {
        self.mode.is_early
    }

    pub fn is_standby(&self, consumer: &Name) -> bool {
        self.mode.standbys.contains(consumer)
    }

    /// The offset up to which records may be sent.
    #[inline]
    pub(super) fn released(&self, reach: Reach) -> u64 {
        let is_early = reach.is_early
            && self.has_opened.load(Ordering::Acquire)
            && !self.stopped.load(Ordering::Relaxed);
        let own = if is_early || !self.is_on_disk() {
            self.map.head()
        } else {
            self.synced.load(Ordering::Acquire)
        };
        if reach.is_standby { own } else { own.min(self.replicated.load(Ordering::Acquire)) }
    }

    /// Lets a consumer be sent unsynced ops, if the mode and its registration allow. Returns the
    /// revision that must be stored first, so that a recovery knows whom to ask.
    pub fn entrust(&self, consumer: &Name) -> Option<u64> {
        let mut state = self.lock();
        let (epoch, is_early) = (state.latest().epoch, self.is_early() && state.stopped.is_none());
        let known =
            state.registry.consumers.get_mut(consumer).filter(|known| is_early && known.pins())?;
        let old = known.holds.replace(Position { epoch, ..Position::END });
        state.registry.revision += u64::from(old.is_none_or(|old| old.epoch != epoch));
        let revision = state.registry.revision;
        drop(state);
        self.tell_syncer();
        Some(revision)
    }

    /// Not so once it has been forgotten.
    pub fn is_entrusted(&self, consumer: &Name) -> bool {
        self.lock().registry.consumers.get(consumer).is_some_and(|known| known.holds.is_some())
    }

    /// Releases what every standby that is still registered has committed to its copy. A demoted
    /// origin has lost track of that, so it releases nothing until it has joined its successor.
    pub(super) fn replicate(&self, state: &mut State) {
        let standbys =
            self.mode.standbys.iter().filter_map(|name| state.registry.consumers.get(name));
        let limit = standbys.map(|known| known.progress.committed).min().map_or(u64::MAX, |goal| {
            let from =
                std::cmp::max_by_key(state.replicated, state.index.tail, |cursor| cursor.offset);
            state.replicated = state.index.walk(&self.map, from, |_, to| to.position <= goal);
            state.replicated.offset
        });
        let is_in_doubt = self.demoted.is_some_and(|epoch| state.latest().epoch <= epoch);
        self.replicated.store(if is_in_doubt { 0 } else { limit }, Ordering::Release);
    }
}
