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
