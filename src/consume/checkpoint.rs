//! What a sink stores beside its effects.

use std::collections::BTreeSet;

use super::group::Group;
use crate::wire::{
    Clock, Filter, InvalidName, Name, Position, fields, seal, unknown_version, unseal,
};

/// A consumer's position in each producer, with what else it must remember.
///
/// That is its filter, the producers that it has retired, and what its ops depend on in producers
/// that it does not follow. A sink keeps one up to date with [`apply`](Self::apply).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Checkpoint {
    pub(super) positions: Clock,
    /// Only what lies beyond the positions.
    pub(super) inherited: Clock,
    pub(super) retired: BTreeSet<Name>,
    pub(super) filter: Filter,
}
fields!(Checkpoint { positions, inherited, retired, filter });

/// Bytes that [`Checkpoint::to_bytes`] did not write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CheckpointError {
    /// They fail their checksum, or are cut short.
    #[error("the stored checkpoint is damaged: restore the sink")]
    Damaged,
    /// They are of this version of the format, which this release does not know.
    #[error("the stored checkpoint {}", unknown_version(*.0, Checkpoint::VERSION))]
    Version(u8),
}

impl Checkpoint {
    const VERSION: u8 = 1;

    /// The position in `producer`, which is [`Position::START`] if it has none.
    pub fn position(&self, producer: &str) -> Position {
        self.positions.get(producer)
    }

    /// Each producer with its position, by name.
    pub fn positions(&self) -> impl Iterator<Item = (&str, Position)> {
        self.positions.iter().map(|(producer, position)| (&**producer, position))
    }

    /// Puts together what a sink has stored in parts, from each group's [advances](Group::advances),
    /// [inherited](Group::inherited) entries, [retired](Group::retired) producers and [filter](Group::filter).
    ///
    /// # Errors
    /// If a name is not valid.
    #[doc(hidden)]
    pub fn from_parts<S: AsRef<str>>(
        positions: impl IntoIterator<Item = (S, Position)>,
        inherited: impl IntoIterator<Item = (S, Position)>,
        retired: impl IntoIterator<Item = S>,
        filter: &Filter,
    ) -> Result<Self, InvalidName> {
        let name = |text: S| Name::new(text.as_ref());
        let mut checkpoint = Self::default();
        let mut clock = Clock::default();
        for (producer, position) in positions {
            checkpoint.positions.set(&name(producer)?, position);
        }
        for (producer, position) in inherited {
            clock.raise(&name(producer)?, position);
        }
        checkpoint.note(&clock, &retired.into_iter().map(name).collect::<Result<_, _>>()?, filter);
        Ok(checkpoint)
    }

    /// Moves to where `group` ends.
    pub fn apply<T>(&mut self, group: &Group<'_, T>) {
        let changes = group.changes();
        for advance in &changes.advances {
            self.positions.set(&advance.producer, advance.to);
        }
        for producer in changes.reinstated.iter().chain(&changes.forgotten) {
            self.retired.remove(producer);
        }
        if !changes.forgotten.is_empty() {
            self.positions.retain(|producer, _| !changes.forgotten.contains(producer));
        }
        self.note(&changes.inherited, &changes.retired, &changes.filter);
    }

    /// Moves to a position within a group, unless it is there already.
    pub(crate) fn advance(&mut self, producer: &Name, position: Position) {
        self.positions.raise(producer, position);
    }

    /// Takes a group's filter ahead of its ops. Returns whether it had another.
    pub(crate) fn adopt_filter(&mut self, filter: &Filter) -> bool {
        let is_new = self.filter != *filter;
        if is_new {
            self.filter = filter.clone();
        }
        is_new
    }

    /// The order of their retirement is not stored, so they are ordered by their last epochs.
    pub(super) fn retired_oldest_first(&self) -> Vec<&Name> {
        let mut retired = Vec::from_iter(&self.retired);
        retired.sort_by_cached_key(|producer| self.position(producer).epoch.ordinal);
        retired
    }

    /// Applies what [`Self::apply`] has made of an empty checkpoint.
    pub(super) fn merge(&mut self, changes: &Self) {
        changes
            .positions
            .iter()
            .for_each(|(producer, position)| self.positions.set(producer, position));
        self.note(&changes.inherited, &changes.retired, &changes.filter);
    }

    fn note(&mut self, inherited: &Clock, retired: &BTreeSet<Name>, filter: &Filter) {
        self.inherited.merge(inherited);
        self.retired.extend(retired.iter().cloned());
        self.inherited.retain(|producer, position| {
            position > self.positions.get(producer) && !self.retired.contains(producer)
        });
        if self.filter != *filter {
            self.filter = filter.clone();
        }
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
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, CheckpointError> {
        match bytes {
            [Self::VERSION, sealed @ ..] => {
                let mut rest = sealed;
                unseal(&mut rest).ok().filter(|_| rest.is_empty()).ok_or(CheckpointError::Damaged)
            }
            [] | [0, ..] => Err(CheckpointError::Damaged),
            &[version, ..] => Err(CheckpointError::Version(version)),
        }
    }
}
