//! The consumers for which a ring retains ops.

use std::collections::BTreeMap;

use crate::wire::{Halt, Name, Position, Progress, Retention, fields};

/// The most consumers that one ring registers.
pub(crate) const MAX_CONSUMERS: usize = 2048;

/// What a holder knows of one consumer.
#[derive(Clone, Debug, Default)]
pub(crate) struct Registration {
    pub progress: Progress,
    pub retention: Retention,
    /// The holder has named the retention, so the consumer cannot.
    pub is_declared: bool,
    /// It holds nothing back until it subscribes again.
    pub is_evicted: bool,
    /// Whether it has a subscription now.
    pub linked: bool,
    pub stall: Option<String>,
    pub halt: Option<Halt>,
}

impl Registration {
    /// Whether ops are kept for it.
    pub fn pins(&self) -> bool {
        self.retention != Retention::Observer && !self.is_evicted
    }
}

/// What outlives the process.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Stored {
    name: Name,
    pub durable: Position,
    retention: Retention,
    is_declared: bool,
    is_evicted: bool,
}
fields!(Stored { name, durable, retention, is_declared, is_evicted });

/// A ring has no room for another registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct RegistryFull;

#[derive(Default)]
pub(crate) struct Registry {
    pub consumers: BTreeMap<Name, Registration>,
    /// Rises with each change that must be stored before it is acted on.
    pub revision: u64,
}

impl Registry {
    pub(super) fn from_stored(stored: &[Stored]) -> Self {
        let consumers = stored.iter().cloned().map(
            |Stored { name, durable, retention, is_declared, is_evicted }| {
                (
                    name,
                    Registration {
                        progress: Progress::at(durable),
                        retention,
                        is_declared,
                        is_evicted,
                        ..Registration::default()
                    },
                )
            },
        );
        Self { consumers: consumers.collect(), revision: 0 }
    }

    /// An observer that came by itself is known only while it is there.
    pub(super) fn to_stored(&self) -> impl Iterator<Item = Stored> {
        let lasting = self
            .consumers
            .iter()
            .filter(|(_, known)| known.is_declared || known.retention != Retention::Observer);
        lasting.map(|(name, &Registration { progress, retention, is_declared, is_evicted, .. })| {
            Stored {
                name: name.clone(),
                durable: progress.durable,
                retention,
                is_declared,
                is_evicted,
            }
        })
    }

    /// Finds a consumer, or registers it as having nothing.
    pub fn enter(&mut self, consumer: &Name) -> Result<&mut Registration, RegistryFull> {
        if !self.consumers.contains_key(consumer) {
            if self.consumers.len() >= MAX_CONSUMERS {
                return Err(RegistryFull);
            }
            self.revision += 1;
        }
        Ok(self.consumers.entry(consumer.clone()).or_default())
    }

    /// Notes a subscription, on the terms that the consumer asks for unless others were declared.
    pub fn subscribe(
        &mut self,
        consumer: &Name,
        progress: Progress,
        asked: Retention,
    ) -> Result<(), RegistryFull> {
        let known = self.enter(consumer)?;
        let retention = if known.is_declared { known.retention } else { asked };
        let has_changed = known.is_evicted || known.retention != retention;
        *known = Registration {
            progress,
            retention,
            is_declared: known.is_declared,
            linked: true,
            ..Registration::default()
        };
        self.revision += u64::from(has_changed);
        Ok(())
    }

    pub fn unsubscribe(&mut self, consumer: &Name) {
        match self.consumers.get_mut(consumer) {
            Some(Registration { retention: Retention::Observer, is_declared: false, .. }) => {
                drop(self.consumers.remove(consumer))
            }
            Some(known) => known.linked = false,
            None => {}
        }
    }

    pub fn remove(&mut self, consumer: &str) -> bool {
        let removed = self.consumers.remove(consumer).is_some();
        self.revision += u64::from(removed);
        removed
    }

    /// The consumers that keep the oldest retained op from being freed.
    pub fn laggards(&self) -> Vec<String> {
        let freed = self.freed();
        let laggards = self
            .consumers
            .iter()
            .filter(|(_, known)| known.pins() && known.progress.durable == freed);
        laggards.map(|(name, _)| name.to_string()).collect()
    }

    /// What every consumer that pins the ring has durably. Until one has come, that is nothing.
    pub fn freed(&self) -> Position {
        let counted =
            self.consumers.values().filter(|known| known.retention != Retention::Observer);
        counted
            .map(|known| if known.is_evicted { Position::END } else { known.progress.durable })
            .min()
            .unwrap_or_default()
    }
}
