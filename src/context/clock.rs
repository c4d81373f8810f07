//! A node's clock: what its consumers have committed or are committing, with all that those ops depend on.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::{Mutex, MutexGuard};

use crate::log::RetiredProducers;
use crate::wire::{Name, Position, Seq};

#[derive(Default)]
pub(crate) struct NodeClock {
    /// Rises, under the lock, with every change. It is all that an append has to look at.
    version: CachePadded<AtomicU64>,
    entries: Mutex<Entries>,
    retired: Arc<RetiredProducers>,
}

#[derive(Default)]
pub(crate) struct Entries {
    /// For each consumer, its position in each producer and the version that set it.
    pub by_consumer: BTreeMap<Name, BTreeMap<Name, (Position, u64)>>,
    /// Counts the retirements.
    pub retirements: u64,
}

impl NodeClock {
    #[inline]
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    /// The version stands still while this is held.
    pub fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock()
    }

    pub fn retired(&self) -> &Arc<RetiredProducers> {
        &self.retired
    }

    /// Notes what a consumer has loaded, or is about to commit.
    pub fn merge<'a>(
        &self,
        consumer: &Name,
        positions: impl Iterator<Item = (&'a Name, Position)>,
    ) {
        let mut entries = self.entries.lock();
        let version = self.version.load(Ordering::Relaxed) + 1;
        let own = match entries.by_consumer.get_mut(consumer) {
            Some(own) => own,
            None => entries.by_consumer.entry(consumer.clone()).or_default(),
        };
        for (producer, position) in positions.filter(|(_, position)| position.seq > Seq(0)) {
            match own.get_mut(producer) {
                Some(entry) if position > entry.0 => *entry = (position, version),
                None if !self.retired.read().contains(producer) => {
                    own.insert(producer.clone(), (position, version));
                }
                _ => {}
            }
        }
        self.version.store(version, Ordering::Release);
    }

    /// Unless the producer is retired already, returns those that are forgotten to make room for it.
    pub fn retire(&self, producer: &Name) -> Option<BTreeSet<Name>> {
        let mut entries = self.entries.lock();
        let forgotten = self
            .retired
            .change(|retired| retired.insert(producer).then(|| retired.take_excess(|_| true)))?;
        entries.by_consumer.values_mut().for_each(|own| _ = own.remove(producer));
        entries.retirements += 1;
        self.version.fetch_add(1, Ordering::Release);
        Some(forgotten)
    }

    /// Returns whether it was retired.
    pub fn reinstate(&self, producer: &Name) -> bool {
        self.retired.change(|retired| retired.remove(producer))
    }
}
