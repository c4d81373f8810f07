//! A node's clock, and what each of its producers has yet to record of it.
//!
//! The clock merges what the node's consumers have committed or are committing, with all that those
//! ops depend on. An op's record holds only the entries that have changed since the record before.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::CachePadded;
use parking_lot::Mutex;

use crate::ring::AppendError;
use crate::wire::{Clock, Field, InvalidName, MAX_CLOCK, Name, Oversize, Position, Seq};

/// The consumers of its node on whose commits a producer's ops depend.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DependsOn<'a> {
    /// Every one that has been run.
    #[default]
    All,
    /// These. An append fails until each of them has been run, and so has loaded its sink.
    Consumers(&'a [&'a str]),
    /// None: its ops wait only for its own earlier ones.
    Nothing,
}

#[derive(Default)]
pub(crate) struct NodeClock {
    /// Rises, under the lock, with every change. It is all that an append has to look at.
    version: CachePadded<AtomicU64>,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    /// For each consumer, its position in each producer and the version that set it.
    consumers: BTreeMap<Name, BTreeMap<Name, (Position, u64)>>,
    retired: BTreeSet<Name>,
}

impl NodeClock {
    /// Notes what a consumer has loaded, or is about to commit.
    pub fn merge<'a>(&self, consumer: &Name, entries: impl Iterator<Item = (&'a Name, Position)>) {
        let Known { consumers, retired } = &mut *self.known.lock();
        let (own, version) = (
            consumers.entry(consumer.clone()).or_default(),
            self.version.load(Ordering::Relaxed) + 1,
        );
        for (producer, position) in entries
            .filter(|(producer, position)| position.seq > Seq(0) && !retired.contains(*producer))
        {
            let entry = own.entry(producer.clone()).or_default();
            if position > entry.0 {
                *entry = (position, version);
            }
        }
        self.version.store(version, Ordering::Release);
    }

    /// Returns whether that is news.
    pub fn retire(&self, producer: &Name) -> bool {
        let mut known = self.known.lock();
        known
            .consumers
            .values_mut()
            .for_each(|entries| entries.retain(|other, _| other != producer));
        self.version.fetch_add(1, Ordering::Release);
        known.retired.insert(producer.clone())
    }

    /// Returns whether it was retired.
    pub fn reinstate(&self, producer: &Name) -> bool {
        self.known.lock().retired.remove(producer)
    }

    pub fn retired(&self) -> Vec<Name> {
        self.known.lock().retired.iter().cloned().collect()
    }
}

/// Follows the node's clock for one producer.
pub(crate) struct Tracker {
    node: Arc<NodeClock>,
    producer: Name,
    /// `None` for all.
    consumers: Option<Vec<Name>>,
    /// The version of the node's clock that has been taken in.
    seen: Option<u64>,
    /// What the producer's ops depend on, and the part of that which no record holds yet.
    whole: Clock,
    changed: Clock,
    /// `changed`, encoded, or nothing.
    encoded: Vec<u8>,
}

impl Tracker {
    /// `recorded` is what the ops in the ring depend on.
    pub fn new(node: Arc<NodeClock>, producer: Name, recorded: Clock) -> Self {
        Self {
            node,
            producer,
            consumers: None,
            seen: None,
            whole: recorded,
            changed: Clock::default(),
            encoded: Vec::new(),
        }
    }

    pub fn depend_on(&mut self, scope: DependsOn<'_>) -> Result<(), InvalidName> {
        self.consumers = match scope {
            DependsOn::All => None,
            DependsOn::Consumers(names) => {
                Some(names.iter().map(|name| Name::new(name)).collect::<Result<_, _>>()?)
            }
            DependsOn::Nothing => Some(Vec::new()),
        };
        self.seen = None;
        Ok(())
    }

    /// Whether the next record needs no clock, as far as a glance can tell.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.seen == Some(self.node.version.load(Ordering::Acquire)) && self.encoded.is_empty()
    }

    /// The clock for the next record, which is empty if nothing has changed.
    #[inline]
    pub fn pending(&mut self) -> Result<&[u8], AppendError> {
        if self.seen != Some(self.node.version.load(Ordering::Acquire)) {
            self.catch_up()?;
        }
        Ok(&self.encoded)
    }

    /// Notes that a record holds what was pending.
    #[inline]
    pub fn recorded(&mut self) {
        if !self.encoded.is_empty() {
            self.encoded.clear();
            self.changed.clear();
        }
    }

    #[cold]
    fn catch_up(&mut self) -> Result<(), AppendError> {
        let known = self.node.known.lock();
        if let Some(missing) =
            self.consumers.iter().flatten().find(|name| !known.consumers.contains_key(*name))
        {
            return Err(AppendError::NotLoaded(missing.to_string()));
        }
        let counted = known
            .consumers
            .iter()
            .filter(|(name, _)| self.consumers.as_ref().is_none_or(|names| names.contains(name)));
        for (producer, &(position, version)) in counted.flat_map(|(_, entries)| entries) {
            if Some(version) > self.seen
                && *producer != self.producer
                && self.whole.raise(producer, position)
            {
                self.changed.raise(producer, position);
            }
        }
        if !known.retired.is_empty() {
            for clock in [&mut self.whole, &mut self.changed] {
                clock.retain(|producer, _| !known.retired.contains(producer));
            }
        }
        Oversize::check("clock", self.whole.encoded_len(), MAX_CLOCK)?;
        self.seen = Some(self.node.version.load(Ordering::Relaxed));
        self.encoded.clear();
        if !self.changed.is_empty() {
            self.changed.put(&mut self.encoded);
        }
        Ok(())
    }
}
