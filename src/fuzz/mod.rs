//! What the fuzz targets do with their bytes. None may panic, hang or run out of memory.
//!
//! Checksums would stop a fuzzer at the door, so much of the input is given correct ones.

mod files;
mod input;
mod link;

pub use files::{checkpoints, ring};
pub use link::{frames, handshake};

#[cfg(test)]
mod tests {
    use super::*;

    /// Small numbers are the likeliest to be tags and lengths that get somewhere.
    #[test]
    fn every_target_takes_seeded_bytes() {
        let mut rng = fastrand::Rng::with_seed(1);
        for target in [frames, handshake, ring, checkpoints] {
            for _ in 0..200 {
                target(&Vec::from_iter(
                    (0..rng.usize(..200))
                        .map(|_| if rng.bool() { rng.u8(..24) } else { rng.u8(..) }),
                ));
            }
        }
    }

    #[test]
    fn the_status_of_a_ring_at_the_highest_seq_can_be_taken() {
        ring(b"||||||||\xcf\xff,\x15s\xe8\0\0\xff\xff\xff\xff\xff\xff\xff\xff\xff\0");
    }
}
