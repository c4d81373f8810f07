//! What a test's ops hold.
//!
//! A payload is its index, then noise that depends on the index, both cut to the size. It owes
//! nothing to oncewire's own numbering. Some ops also have a header.

use std::time::SystemTime;

/// The header of an op that is timed: when it was due, in nanoseconds since 1970.
pub const DUE: &str = "due";
/// The header of the op that follows a producer's last payload: how many there were.
pub const END: &str = "end";

/// The noise of an op starts at one of this many places.
const SHIFTS: u64 = 64;

pub struct Payloads {
    pub size: usize,
    noise: Vec<u8>,
}

impl Payloads {
    pub fn new(size: u64) -> Self {
        let mut noise = vec![0; (size + SHIFTS) as usize];
        let mut state = 1u32;
        noise.fill_with(|| {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (state >> 24) as u8
        });
        Self { size: size as usize, noise }
    }

    #[inline]
    fn noise(&self, index: u64) -> &[u8] {
        &self.noise[(index % SHIFTS) as usize..][..self.size - 8]
    }

    /// `out` must have the size.
    #[inline]
    pub fn fill(&self, index: u64, out: &mut [u8]) {
        match out.split_first_chunk_mut() {
            Some((first, rest)) => {
                *first = word(index);
                rest.copy_from_slice(self.noise(index));
            }
            None => out.copy_from_slice(&word(index)[..self.size]),
        }
    }

    /// As [`Self::fill`], for consecutive payloads in a buffer that held those from `before`.
    #[inline]
    pub fn refill(&self, before: Option<u64>, first: u64, out: &mut [u8]) {
        let has_noise = before.is_some_and(|before| before % SHIFTS == first % SHIFTS);
        for (index, payload) in (first..).zip(out.chunks_exact_mut(self.size.max(1))) {
            match payload.first_chunk_mut() {
                Some(first) if has_noise => *first = word(index),
                _ => self.fill(index, payload),
            }
        }
    }

    /// The index of an intact payload. One too short to hold an index is checked against `guess`.
    #[inline(always)]
    pub fn identify(&self, payload: &[u8], guess: u64) -> Option<u64> {
        match payload.split_first_chunk() {
            _ if payload.len() != self.size => None,
            Some((first, rest)) => {
                let index = u64::from_le_bytes(*first) << 16 >> 16;
                (*first == word(index) && is_same(rest, self.noise(index))).then_some(index)
            }
            None => (*payload == word(guess)[..self.size]).then_some(guess),
        }
    }
}

/// For a short payload a call of `memcmp` would cost more than the comparison.
#[inline(always)]
fn is_same(a: &[u8], b: &[u8]) -> bool {
    if a.len() == b.len() && (32..=64).contains(&a.len()) {
        a.first_chunk::<32>() == b.first_chunk() && a.last_chunk::<32>() == b.last_chunk()
    } else {
        a == b
    }
}

/// An index in 48 bits, and 16 that check it.
#[inline]
fn word(index: u64) -> [u8; 8] {
    (index | (index ^ index >> 16 ^ index >> 32) << 48).to_le_bytes()
}

pub fn wall_ns() -> u64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

/// The number in a header.
pub fn number(header: &[u8]) -> Option<u64> {
    header.try_into().ok().map(u64::from_le_bytes)
}
