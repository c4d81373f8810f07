//! Checks that one producer's ops arrive once each, in order and unchanged.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Beyond this many runs of missing ops, the oldest run is given up as lost.
const MAX_HOLES: usize = 1 << 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Faults {
    pub lost: u64,
    pub duplicated: u64,
    pub reordered: u64,
    pub corrupt: u64,
}

impl Faults {
    pub fn add(&mut self, other: Self) {
        self.lost = self.lost.saturating_add(other.lost);
        self.duplicated = self.duplicated.saturating_add(other.duplicated);
        self.reordered = self.reordered.saturating_add(other.reordered);
        self.corrupt = self.corrupt.saturating_add(other.corrupt);
    }
}

#[derive(Default)]
pub struct Verifier {
    /// One more than the highest index seen.
    next: u64,
    /// The runs of indexes below that which have not been seen, from start to end.
    holes: BTreeMap<u64, u64>,
    faults: Faults,
}

impl Verifier {
    /// Takes the index of the next op, or `None` if its payload is not intact.
    #[inline]
    pub fn see(&mut self, index: Option<u64>) {
        if index == Some(self.next) { self.next += 1 } else { self.see_fault(index) }
    }

    #[cold]
    fn see_fault(&mut self, index: Option<u64>) {
        let Some(index) = index.filter(|&index| index < u64::MAX / 2) else {
            // It is taken for the op that was due, which is then not lost as well.
            (self.faults.corrupt, self.next) = (self.faults.corrupt + 1, self.next + 1);
            return;
        };
        if index > self.next {
            self.add_hole(self.next, index);
            self.next = index + 1;
        } else if let Some((&start, &end)) =
            self.holes.range(..=index).next_back().filter(|(_, end)| index < **end)
        {
            self.holes.remove(&start);
            self.add_hole(start, index);
            self.add_hole(index + 1, end);
            self.faults.reordered += 1;
        } else {
            self.faults.duplicated += 1;
        }
    }

    fn add_hole(&mut self, start: u64, end: u64) {
        if start < end {
            self.holes.insert(start, end);
        }
        if self.holes.len() > MAX_HOLES {
            self.faults.lost += self.holes.pop_first().map_or(0, |(start, end)| end - start);
        }
    }

    /// The faults, given how many ops were sent.
    pub fn finish(&self, sent: u64) -> Faults {
        let missing: u64 = self.holes.iter().map(|(start, end)| end - start).sum();
        let lost = (self.faults.lost + missing).saturating_add(sent.saturating_sub(self.next));
        // Ops that nobody sent can only be changed ones.
        Faults {
            lost,
            corrupt: self.faults.corrupt + self.next.saturating_sub(sent),
            ..self.faults
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::payload::Payloads;

    /// Verifies ten ops of `size` bytes that `spoil` has been at.
    fn faults(size: u64, spoil: impl FnOnce(&mut Vec<(u64, Vec<u8>)>)) -> Faults {
        let payloads = Payloads::new(size);
        let mut ops: Vec<_> = (0..10).map(|index| (index, vec![0; size as usize])).collect();
        ops.iter_mut().for_each(|(index, payload)| payloads.fill(*index, payload));
        spoil(&mut ops);
        let mut verifier = Verifier::default();
        ops.iter().for_each(|(index, payload)| verifier.see(payloads.identify(payload, *index)));
        verifier.finish(10)
    }

    #[test]
    fn each_kind_of_fault_is_caught_and_told_from_the_others() {
        let none = Faults::default();
        for size in [0, 3, 8, 64, 5000] {
            assert_eq!(faults(size, |_| {}), none);
            assert_eq!(faults(size, |ops| drop(ops.remove(4))), Faults { lost: 1, ..none });
            assert_eq!(faults(size, |ops| ops.truncate(7)), Faults { lost: 3, ..none });
            assert_eq!(
                faults(size, |ops| ops.insert(6, ops[2].clone())),
                Faults { duplicated: 1, ..none }
            );
            assert_eq!(faults(size, |ops| ops.swap(3, 4)), Faults { reordered: 1, ..none });
            assert_eq!(faults(size, |ops| ops[5].1.push(0)), Faults { corrupt: 1, ..none });
        }
    }

    #[test]
    fn a_flip_of_any_bit_is_caught() {
        for bit in 0..64 * 8 {
            let faults = faults(64, |ops| ops[5].1[bit / 8] ^= 1 << (bit % 8));
            assert_eq!(faults, Faults { corrupt: 1, ..Faults::default() }, "bit {bit}");
        }
    }

    #[test]
    fn losing_every_other_op_takes_bounded_memory() {
        let mut verifier = Verifier::default();
        (0..200_000).for_each(|index| verifier.see(Some(2 * index)));
        assert!(verifier.holes.len() <= MAX_HOLES);
        assert_eq!(verifier.finish(400_000).lost, 200_000);
    }
}
