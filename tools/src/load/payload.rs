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
const SHIFTS: u64 = 1021;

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
            Some((word, rest)) => {
                *word = index.to_le_bytes();
                rest.copy_from_slice(self.noise(index));
            }
            None => out.copy_from_slice(&index.to_le_bytes()[..self.size]),
        }
    }

    /// The index of an intact payload. One too short to hold an index is checked against `guess`.
    #[inline]
    pub fn identify(&self, payload: &[u8], guess: u64) -> Option<u64> {
        match payload.split_first_chunk() {
            _ if payload.len() != self.size => None,
            Some((word, rest)) => {
                Some(u64::from_le_bytes(*word)).filter(|&index| rest == self.noise(index))
            }
            None => (*payload == guess.to_le_bytes()[..self.size]).then_some(guess),
        }
    }
}

pub fn wall_ns() -> u64 {
    SystemTime::now().duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_nanos() as u64
}

/// The number in a header.
pub fn number(header: &[u8]) -> Option<u64> {
    header.try_into().ok().map(u64::from_le_bytes)
}
