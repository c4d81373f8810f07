//! The producers that have gone for good, and that clocks therefore leave out.

use std::collections::{BTreeSet, VecDeque};

use parking_lot::{RwLock, RwLockReadGuard};

use crate::wire::{Clock, Name};

/// So many of the latest retirements are always remembered.
pub(crate) const MAX_RETIRED: usize = 4096;
/// Older ones are forgotten this many at a time, because forgetting rewrites whole clocks.
const RETIRED_SLACK: usize = 256;

/// Names in the order of their retirement.
#[derive(Default)]
pub(crate) struct RetiredSet {
    names: BTreeSet<Name>,
    oldest_first: VecDeque<Name>,
}

impl RetiredSet {
    pub fn contains(&self, producer: &str) -> bool {
        self.names.contains(producer)
    }

    pub fn oldest_first(&self) -> impl Iterator<Item = &Name> {
        self.oldest_first.iter()
    }

    /// Returns whether it is new.
    pub fn insert(&mut self, producer: &Name) -> bool {
        let is_new = self.names.insert(producer.clone());
        self.oldest_first.extend(is_new.then(|| producer.clone()));
        is_new
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, producer: &Name) -> bool {
        let was_there = self.names.remove(producer);
        if was_there {
            self.oldest_first.retain(|other| other != producer);
        }
        was_there
    }

    /// If there are too many, takes out some of the oldest, of those that `may_go`.
    pub fn take_excess(&mut self, may_go: impl Fn(&Name) -> bool) -> BTreeSet<Name> {
        let len = self.names.len();
        if len < MAX_RETIRED + RETIRED_SLACK {
            return BTreeSet::new();
        }
        let oldest = self.oldest_first.iter().take(len - MAX_RETIRED);
        let excess = BTreeSet::from_iter(oldest.filter(|name| may_go(name)).cloned());
        if !excess.is_empty() {
            self.names.retain(|name| !excess.contains(name));
            self.oldest_first.retain(|name| !excess.contains(name));
        }
        excess
    }
}

/// The retired producers of a node, which all of its logs share.
#[derive(Default)]
pub(crate) struct RetiredProducers(RwLock<RetiredSet>);

impl RetiredProducers {
    pub fn read(&self) -> RwLockReadGuard<'_, RetiredSet> {
        self.0.read()
    }

    pub fn change<T>(&self, change: impl FnOnce(&mut RetiredSet) -> T) -> T {
        change(&mut self.0.write())
    }

    pub fn remove_from(&self, clock: &mut Clock) {
        if !clock.is_empty() {
            let retired = self.read();
            clock.retain(|producer, _| !retired.contains(producer));
        }
    }
}
