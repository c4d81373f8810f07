//! What a producer's ops depend on. A record holds only the entries of the node's clock that have
//! changed since the record before.

use std::sync::Arc;

use crate::context::NodeClock;
use crate::log::{AppendError, MAX_RETIRED};
use crate::wire::{Clock, Field, InvalidName, MAX_CLOCK, Name, Oversize};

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

/// Follows the node's clock for one producer.
pub(crate) struct DependencyTracker {
    node: Arc<NodeClock>,
    producer: Name,
    /// `None` for all.
    consumers: Option<Vec<Name>>,
    /// The version of the node's clock that has been taken in.
    seen: Option<u64>,
    seen_retirements: u64,
    /// What the producer's ops depend on, and the part of that which no record holds yet.
    whole: Clock,
    changed: Clock,
    /// `changed`, encoded, or nothing.
    encoded: Vec<u8>,
}

impl DependencyTracker {
    /// `recorded` is what the ops in the ring depend on.
    pub fn new(node: Arc<NodeClock>, producer: Name, recorded: Clock) -> Self {
        let seen_retirements = node.entries().retirements;
        Self {
            seen_retirements,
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

    /// Whether the next record certainly needs no clock entries.
    #[inline]
    pub fn is_settled(&self) -> bool {
        self.seen == Some(self.node.version()) && self.encoded.is_empty()
    }

    /// The clock for the next record, which is empty if nothing has changed.
    #[inline]
    pub fn pending(&mut self) -> Result<&[u8], AppendError> {
        if self.seen != Some(self.node.version()) {
            self.catch_up()?;
        }
        Ok(&self.encoded)
    }

    /// What [`Self::pending`] last returned.
    pub fn last_pending(&self) -> &[u8] {
        &self.encoded
    }

    /// As [`Self::pending`], with further entries that are for that record only.
    pub fn pending_with(&mut self, entries: &Clock) -> Result<Vec<u8>, AppendError> {
        self.pending()?;
        let (mut changed, mut encoded) = (self.changed.clone(), Vec::new());
        changed.merge(entries);
        changed.put(&mut encoded);
        Ok(encoded)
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
        let entries = self.node.entries();
        let by_consumer = &entries.by_consumer;
        if let Some(missing) =
            self.consumers.iter().flatten().find(|name| !by_consumer.contains_key(*name))
        {
            return Err(AppendError::NotLoaded(missing.to_string()));
        }
        let is_counted = |name| self.consumers.as_ref().is_none_or(|names| names.contains(name));
        let counted = by_consumer.iter().filter(|(name, _)| is_counted(name));
        for (producer, &(position, version)) in counted.flat_map(|(_, own)| own) {
            if Some(version) > self.seen
                && *producer != self.producer
                && self.whole.raise(producer, position)
            {
                self.changed.raise(producer, position);
            }
        }
        let missed = entries.retirements
            - std::mem::replace(&mut self.seen_retirements, entries.retirements);
        if missed > 0 {
            self.node.retired().remove_from(&mut self.changed);
            self.node.retired().remove_from(&mut self.whole);
        }
        // The node no longer knows all of those that were retired, but it does know which are alive.
        if missed > MAX_RETIRED as u64 {
            for clock in [&mut self.whole, &mut self.changed] {
                clock.retain(|producer, _| {
                    by_consumer.values().any(|own| own.contains_key(producer))
                });
            }
        }
        Oversize::check("clock", self.whole.encoded_len(), MAX_CLOCK)?;
        self.seen = Some(self.node.version());
        self.encoded.clear();
        if !self.changed.is_empty() {
            self.changed.put(&mut self.encoded);
        }
        Ok(())
    }
}
