//! Pauses between attempts.

use std::time::Duration;

/// Doubles from 10 ms to a second. Each pause is drawn from the upper half of its range, so that
/// peers that failed together do not return together.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Backoff {
    failures: u32,
}

impl Backoff {
    const FIRST_US: u64 = 10_000;
    const LONGEST_US: u64 = 1_000_000;

    /// Counts a failure, and returns the pause that follows it.
    pub fn fail(&mut self, rng: &mut fastrand::Rng) -> Duration {
        let ceiling = (Self::FIRST_US << self.failures.min(16)).min(Self::LONGEST_US);
        self.failures = self.failures.saturating_add(1);
        Duration::from_micros(rng.u64(ceiling / 2..=ceiling))
    }

    /// The failures in a row so far.
    pub fn failures(self) -> u32 {
        self.failures
    }
}

#[cfg(test)]
mod tests {
    use super::Backoff;

    #[test]
    fn pauses_grow_to_a_second_and_differ_between_peers() {
        let pauses = |seed| {
            let (mut backoff, mut rng) = (Backoff::default(), fastrand::Rng::with_seed(seed));
            Vec::from_iter((0..40).map(|_| backoff.fail(&mut rng).as_millis()))
        };
        assert!(
            pauses(1)[0] <= 10 && pauses(1)[7..].iter().all(|pause| (500..=1000).contains(pause))
        );
        let tenths =
            std::collections::BTreeSet::from_iter((0..500).map(|peer| pauses(peer)[9] / 50));
        assert!(tenths.len() >= 10, "500 peers spread over the whole range");
    }
}
