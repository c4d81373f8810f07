//! What a sink stores beside its effects.

use std::collections::BTreeMap;

use super::Group;
use crate::wire::{Field, InvalidName, Malformed, Name, Position, seal, unseal};

/// A consumer's position in each producer.
///
/// A sink either stores it whole, with [`to_bytes`](Self::to_bytes), or keeps a row for each
/// producer and rebuilds it with [`set`](Self::set).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub(super) positions: BTreeMap<Name, Position>,
}

/// Bytes that [`Checkpoint::to_bytes`] did not write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the stored checkpoint is damaged, or from a later oncewire: restore the sink, or upgrade")]
#[non_exhaustive]
pub struct BadCheckpoint;

impl Checkpoint {
    const VERSION: u8 = 1;

    /// The position in `producer`, which is [`Position::START`] if it has none.
    pub fn position(&self, producer: &str) -> Position {
        self.positions.get(producer).copied().unwrap_or(Position::START)
    }

    /// Each producer with its position, by name.
    pub fn positions(&self) -> impl Iterator<Item = (&str, Position)> {
        self.positions.iter().map(|(producer, &position)| (&**producer, position))
    }

    /// Sets the position in `producer`.
    ///
    /// # Errors
    /// If that is not a producer's name.
    pub fn set(&mut self, producer: &str, position: Position) -> Result<(), InvalidName> {
        self.positions.insert(Name::new(producer)?, position);
        Ok(())
    }

    /// Moves to where `group` ends.
    pub fn apply<T>(&mut self, group: &Group<'_, T>) {
        self.positions
            .extend(group.advances().iter().map(|advance| (advance.producer.clone(), advance.to)));
    }

    /// Encodes it, with a version and a checksum.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = vec![Self::VERSION];
        seal(self, &mut bytes);
        bytes
    }

    /// Decodes what [`to_bytes`](Self::to_bytes) wrote.
    ///
    /// # Errors
    /// If the bytes are anything else.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, BadCheckpoint> {
        let mut rest = bytes.strip_prefix(&[Self::VERSION]).ok_or(BadCheckpoint)?;
        unseal(&mut rest).ok().filter(|_| rest.is_empty()).ok_or(BadCheckpoint)
    }
}

impl Field for Checkpoint {
    fn put(&self, out: &mut Vec<u8>) {
        Vec::from_iter(self.positions.clone()).put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        Ok(Self { positions: Vec::take(input)?.into_iter().collect() })
    }
}
