//! Which of a producer's ops a consumer wants.

use xxhash_rust::xxh3::xxh3_64;

use super::{Field, Op, fields};

/// Conditions that an op must all meet, or be left out by whoever sends it.
///
/// A consumer's filter is stored with its positions and cannot be changed, as ops that the old one
/// passed over would be missing.
///
/// ```
/// use oncewire::Filter;
///
/// let urgent_in_europe = Filter::new().key_prefix("eu/").header("class", "urgent");
/// let third_of_four = Filter::new().partition(2, 4);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Filter {
    key_prefix: Option<Vec<u8>>,
    headers: Vec<(Vec<u8>, Vec<u8>)>,
    /// A bit for each slot.
    slots: Option<Vec<u8>>,
}
fields!(Filter { key_prefix, headers, slots });

impl Filter {
    /// The number of slots into which keys are hashed.
    pub const SLOTS: u16 = 1024;
    /// The most bytes that a filter takes when encoded.
    pub(crate) const MAX_LEN: usize = 16 << 10;

    /// The filter that passes every op.
    pub fn new() -> Self {
        Self::default()
    }

    /// The slot of a key, which is the same in every release. No key counts as an empty one.
    #[inline]
    pub fn slot_of(key: impl AsRef<[u8]>) -> u16 {
        (xxh3_64(key.as_ref()) % u64::from(Self::SLOTS)) as u16
    }

    /// Passes only ops that have a key which begins so.
    #[must_use]
    pub fn key_prefix(self, prefix: impl AsRef<[u8]>) -> Self {
        Self { key_prefix: Some(prefix.as_ref().into()), ..self }
    }

    /// Passes only ops that have this header with this value. It may be repeated.
    #[must_use]
    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        self.headers.push((name.into(), value.as_ref().into()));
        self.headers.sort();
        self.headers.dedup();
        self
    }

    /// Passes only ops whose keys fall in these slots. No key falls in a slot from [`Self::SLOTS`] up.
    #[must_use]
    pub fn slots(self, slots: impl IntoIterator<Item = u16>) -> Self {
        let mut bits = vec![0; usize::from(Self::SLOTS / 8)];
        for slot in slots.into_iter().filter(|&slot| slot < Self::SLOTS) {
            bits[usize::from(slot / 8)] |= 1 << (slot % 8);
        }
        bits.iter_mut().zip(self.slots.iter().flatten()).for_each(|(new, old)| *new &= old);
        Self { slots: Some(bits), ..self }
    }

    /// Passes share `index`, counted from 0, of `count` equal shares of the slots.
    #[must_use]
    pub fn partition(self, index: u16, count: u16) -> Self {
        self.slots((0..Self::SLOTS).filter(|slot| slot.checked_rem(count) == Some(index)))
    }

    /// Encodes it, for a sink that stores a checkpoint in parts.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.put(&mut bytes);
        bytes
    }

    /// Decodes what [`to_bytes`](Self::to_bytes) wrote, and nothing else.
    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        Self::take(&mut bytes).ok().filter(|_| bytes.is_empty())
    }

    pub(crate) fn prefix(&self) -> &[u8] {
        self.key_prefix.as_deref().unwrap_or_default()
    }

    /// The slots that it names, if it names any.
    pub(crate) fn named_slots(&self) -> Option<Vec<u16>> {
        let bits = self.slots.as_ref()?;
        Some((0..Self::SLOTS).filter(|&slot| has_bit(bits, slot)).collect())
    }

    pub(crate) fn passes_all(&self) -> bool {
        self.tests_only_slots() && self.slots.is_none()
    }

    pub(crate) fn tests_only_slots(&self) -> bool {
        self.key_prefix.is_none() && self.headers.is_empty()
    }

    /// Whether it is short enough to send, and has a slot if it names any.
    pub(crate) fn is_usable(&self) -> bool {
        self.to_bytes().len() <= Self::MAX_LEN
            && self.slots.iter().all(|bits| bits.iter().any(|&byte| byte != 0))
    }

    pub(crate) fn passes(&self, op: &Op<'_>) -> bool {
        let has_header = |(name, value): &(Vec<u8>, Vec<u8>)| {
            op.headers().any(|header| header.0.as_bytes() == name && header.1 == value)
        };
        let has_slot = |bits: &Vec<u8>| has_bit(bits, Self::slot_of(op.key().unwrap_or_default()));
        self.key_prefix.iter().all(|prefix| op.key().is_some_and(|key| key.starts_with(prefix)))
            && self.headers.iter().all(has_header)
            && self.slots.iter().all(has_slot)
    }
}

fn has_bit(bits: &[u8], slot: u16) -> bool {
    bits.get(usize::from(slot / 8)).is_some_and(|byte| byte >> (slot % 8) & 1 == 1)
}
