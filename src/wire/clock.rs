//! Clocks: a position for each of several producers.

use std::collections::BTreeMap;

use super::field::{Field, Malformed, take_str};
use super::{Name, Position};

/// The most bytes that a clock takes when encoded: 21 for each entry, and its name.
pub(crate) const MAX_CLOCK: usize = 512 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Clock {
    entries: BTreeMap<Name, Position>,
    encoded_len: usize,
}

impl Clock {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn encoded_len(&self) -> usize {
        self.encoded_len
    }

    /// [`Position::START`] if there is no entry.
    pub fn get(&self, producer: &str) -> Position {
        self.entries.get(producer).copied().unwrap_or_default()
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, Position)> {
        self.entries.iter().map(|(producer, &position)| (producer, position))
    }

    /// Moves an entry up to `position`, never down. Returns whether it moved.
    pub fn raise(&mut self, producer: &Name, position: Position) -> bool {
        match self.entries.get_mut(producer) {
            Some(old) if *old >= position => return false,
            Some(old) => *old = position,
            None if position == Position::START => return false,
            None => {
                self.entries.insert(producer.clone(), position);
                self.encoded_len += entry_len(producer);
            }
        }
        true
    }

    /// Moves an entry to `position`, even down, as the resolution of a fork may.
    pub fn set(&mut self, producer: &Name, position: Position) {
        match self.entries.get_mut(producer) {
            Some(old) => *old = position,
            None => drop(self.raise(producer, position)),
        }
    }

    pub fn merge(&mut self, other: &Self) {
        for (producer, position) in other.iter() {
            self.raise(producer, position);
        }
    }

    /// Merges the entries that a record carries.
    pub fn fold(&mut self, entries: &[u8]) {
        for (producer, position) in Dependencies(entries) {
            match self.entries.get_mut(producer) {
                Some(old) => *old = position.max(*old),
                None => drop(Name::new(producer).map(|producer| self.raise(&producer, position))),
            }
        }
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Name, Position) -> bool) {
        for (producer, _) in
            self.entries.extract_if(.., |producer, position| !keep(producer, *position))
        {
            self.encoded_len -= entry_len(&producer);
        }
    }

    pub fn clear(&mut self) {
        self.retain(|_, _| false);
    }
}

fn entry_len(producer: &str) -> usize {
    1 + producer.len() + 20
}

/// The length of its entries, then each name and position.
impl Field for Clock {
    fn put(&self, out: &mut Vec<u8>) {
        (self.encoded_len as u32).put(out);
        for (producer, position) in self.iter() {
            producer.put(out);
            position.put(out);
        }
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let len = u32::take(input)? as usize;
        let mut clock = Self::default();
        clock.fold(input.split_off(..len).filter(|entries| is_whole(entries)).ok_or(Malformed)?);
        Ok(clock)
    }
}

/// Producers, each with the position in it on which an op depends.
#[derive(Clone, Debug)]
pub struct Dependencies<'a>(pub(crate) &'a [u8]);

impl<'a> Iterator for Dependencies<'a> {
    type Item = (&'a str, Position);

    fn next(&mut self) -> Option<Self::Item> {
        let mut input = self.0;
        let len = u8::take(&mut input).ok()?;
        let entry = (take_str(&mut input, len.into()).ok()?, Position::take(&mut input).ok()?);
        self.0 = input;
        Some(entry)
    }
}

#[cold]
pub(super) fn is_whole(entries: &[u8]) -> bool {
    let mut rest = Dependencies(entries);
    rest.all(|(producer, _)| Name::is_valid(producer)) && rest.0.is_empty()
}
