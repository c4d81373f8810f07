//! Clocks: a position for each of several producers.

use std::cmp::Ordering;

use smallvec::SmallVec;

use super::field::{Field, Malformed};
use super::{Name, Position};

/// The most bytes that a clock takes when encoded: 21 for each entry, and its name.
pub(crate) const MAX_CLOCK: usize = 512 << 10;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Clock {
    /// By name. Most records change one entry, which then takes no allocation on its way to a sink.
    entries: SmallVec<[(Name, Position); 1]>,
    encoded_len: usize,
}

impl Clock {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn encoded_len(&self) -> usize {
        self.encoded_len
    }

    /// It takes bytes, so that a record's entry is checked to be text only if it is new. Unlike the
    /// library's search, this one ends at a match, and most clocks are tiny.
    #[inline]
    fn find(entries: &[(Name, Position)], producer: &[u8]) -> Result<usize, usize> {
        let (mut low, mut high) = (0, entries.len());
        while low < high {
            let middle = low.midpoint(high);
            match entries[middle].0.as_bytes().cmp(producer) {
                Ordering::Less => low = middle + 1,
                Ordering::Equal => return Ok(middle),
                Ordering::Greater => high = middle,
            }
        }
        Err(low)
    }

    /// [`Position::START`] if there is no entry.
    pub fn get(&self, producer: &str) -> Position {
        Self::find(&self.entries, producer.as_bytes())
            .map_or(Position::START, |index| self.entries[index].1)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Name, Position)> {
        self.entries.iter().map(|(producer, position)| (producer, *position))
    }

    /// Moves an entry up to `position`, never down. Returns whether it moved.
    pub fn raise(&mut self, producer: &Name, position: Position) -> bool {
        match Self::find(&self.entries, producer.as_bytes()) {
            Ok(index) if self.entries[index].1 >= position => return false,
            Ok(index) => self.entries[index].1 = position,
            Err(_) if position == Position::START => return false,
            Err(index) => {
                self.entries.insert(index, (producer.clone(), position));
                self.encoded_len += entry_len(producer);
            }
        }
        true
    }

    /// Moves an entry to `position`, even down, as the resolution of a fork may.
    pub fn set(&mut self, producer: &Name, position: Position) {
        match Self::find(&self.entries, producer.as_bytes()) {
            Ok(index) => self.entries[index].1 = position,
            Err(_) => drop(self.raise(producer, position)),
        }
    }

    #[inline]
    pub fn merge(&mut self, other: &Self) {
        match &other.entries[..] {
            [] => {}
            [(producer, position)] => _ = self.raise(producer, *position),
            _ => self.raise_all(
                other.iter().map(|(producer, position)| (producer.as_bytes(), position)),
            ),
        }
    }

    /// Merges the entries that a record carries.
    #[inline]
    pub fn fold(&mut self, mut entries: &[u8]) {
        if !entries.is_empty() {
            self.raise_all(std::iter::from_fn(|| take_entry(&mut entries)));
        }
    }

    /// New entries are sorted in together, so that no order of a peer's takes quadratic time.
    fn raise_all<'a>(&mut self, entries: impl Iterator<Item = (&'a [u8], Position)>) {
        let (known, mut is_sorted) = (self.entries.len(), true);
        for (producer, position) in entries.filter(|&(_, position)| position > Position::START) {
            if let Ok(index) = Self::find(&self.entries[..known], producer) {
                self.entries[index].1 = position.max(self.entries[index].1);
            } else if let Some(producer) =
                str::from_utf8(producer).ok().and_then(|text| Name::new(text).ok())
            {
                is_sorted &= self.entries.last().is_none_or(|(last, _)| *last < producer);
                self.encoded_len += entry_len(&producer);
                self.entries.push((producer, position));
            }
        }
        if !is_sorted {
            self.sort();
        }
    }

    #[cold]
    fn sort(&mut self) {
        self.entries.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.cmp(&a.1)));
        self.entries.dedup_by(|lower, highest| lower.0 == highest.0);
        self.encoded_len = self.iter().map(|(producer, _)| entry_len(producer)).sum();
    }

    pub fn retain(&mut self, mut keep: impl FnMut(&Name, Position) -> bool) {
        self.entries.retain(|(producer, position)| {
            let is_kept = keep(producer, *position);
            self.encoded_len -= if is_kept { 0 } else { entry_len(producer) };
            is_kept
        });
    }

    pub fn clear(&mut self) {
        self.entries.clear();
        self.encoded_len = 0;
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
        let (producer, position) = take_entry(&mut self.0)?;
        Some((str::from_utf8(producer).ok()?, position))
    }
}

/// Leaves `entries` as they are, unless they begin with a whole entry.
#[inline]
fn take_entry<'a>(entries: &mut &'a [u8]) -> Option<(&'a [u8], Position)> {
    let (&len, mut rest) = entries.split_first()?;
    let entry = (rest.split_off(..len.into())?, Position::take(&mut rest).ok()?);
    *entries = rest;
    Some(entry)
}

#[inline(never)]
pub(super) fn is_whole(mut entries: &[u8]) -> bool {
    let is_name = |bytes| str::from_utf8(bytes).is_ok_and(Name::is_valid);
    std::iter::from_fn(|| take_entry(&mut entries)).all(|(producer, _)| is_name(producer))
        && entries.is_empty()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Seq;

    #[test]
    fn entries_in_any_order_and_repeated_fold_as_if_raised_one_by_one() {
        let (mut rng, mut folded, mut raised) =
            (fastrand::Rng::with_seed(1), Clock::default(), Clock::default());
        for _ in 0..50 {
            let mut bytes = Vec::new();
            for _ in 0..rng.usize(..8) {
                let producer = Name::new(&"p".repeat(rng.usize(1..40))).unwrap();
                let position = Position { seq: Seq(rng.u64(..9)), ..Position::START };
                raised.raise(&producer, position);
                (producer, position).put(&mut bytes);
            }
            folded.fold(&bytes);
            assert_eq!(folded, raised);
        }
    }
}
