//! Encoding helpers for the messages and stored rows of all three patterns.

use crate::wire::Field;

/// Encodes `fields`, followed by `payload` with no length prefix.
pub(super) fn encode(fields: &impl Field, payload: &[u8]) -> Vec<u8> {
    let mut message = Vec::with_capacity(64 + payload.len());
    fields.put(&mut message);
    message.extend_from_slice(payload);
    message
}

/// The inverse of [`encode`]: returns the fields and the payload, or `None` if they are malformed.
pub(super) fn decode<T: Field>(mut message: &[u8]) -> Option<(T, &[u8])> {
    T::take(&mut message).ok().map(|fields| (fields, message))
}

/// Converts a priority to a *rank*, a sort key that puts the highest priority first: priority 127
/// is rank 0, and priority -128 is rank 255.
pub(super) fn priority_to_rank(priority: i8) -> u8 {
    (i16::from(i8::MAX) - i16::from(priority)) as u8
}

/// The inverse of [`priority_to_rank`].
#[cfg(feature = "jobs")]
pub(super) fn rank_to_priority(rank: u8) -> i8 {
    (i16::from(i8::MAX) - i16::from(rank)) as i8
}
