//! The consumers for which a ring retains ops.

use std::collections::BTreeMap;

use crate::wire::{Halt, Name, Position, Progress};

/// The most consumers that one ring registers.
pub(crate) const MAX_CONSUMERS: usize = 2048;

/// What a holder knows of one consumer. Only the durable position outlives the process.
#[derive(Clone, Debug, Default)]
pub(crate) struct Registration {
    pub progress: Progress,
    /// Whether it has a subscription now.
    pub linked: bool,
    pub stall: Option<String>,
    pub halt: Option<Halt>,
}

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
    pub fn from_stored(stored: Vec<(Name, Position)>) -> Self {
        let consumers = stored.into_iter().map(|(name, durable)| {
            (name, Registration { progress: Progress::at(durable), ..Registration::default() })
        });
        Self { consumers: consumers.collect(), revision: 0 }
    }

    pub fn to_stored(&self) -> Vec<(Name, Position)> {
        self.consumers.iter().map(|(name, known)| (name.clone(), known.progress.durable)).collect()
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

    pub fn remove(&mut self, consumer: &str) -> bool {
        let removed = self.consumers.remove(consumer).is_some();
        self.revision += u64::from(removed);
        removed
    }

    /// What every consumer has durably. With no consumer that is nothing, so ops await the first.
    pub fn freed(&self) -> Position {
        self.consumers.values().map(|known| known.progress.durable).min().unwrap_or_default()
    }
}
