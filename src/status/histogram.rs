//! Times, counted in fixed buckets.

use std::time::Duration;

/// The upper bound of each bucket but the last, in microseconds.
const BOUNDS_US: [u64; 16] = [
    100,
    250,
    1000,
    2500,
    5000,
    10_000,
    25_000,
    50_000,
    100_000,
    250_000,
    500_000,
    1_000_000,
    2_500_000,
    10_000_000,
    60_000_000,
    600_000_000,
];

/// Times from 100 µs to 10 minutes, as Prometheus counts them.
#[derive(Clone, Debug, Default, PartialEq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Histogram {
    counts: [u64; BOUNDS_US.len() + 1],
    sum_s: f64,
}

impl Histogram {
    pub(crate) fn observe(&mut self, time: Duration, count: u64) {
        let bucket = BOUNDS_US.partition_point(|&bound| u128::from(bound) < time.as_micros());
        self.counts[bucket] = self.counts[bucket].saturating_add(count);
        self.sum_s += time.as_secs_f64() * count as f64;
    }

    /// Each upper bound in seconds, with how many times were at most that. The last bound is infinite.
    pub fn buckets(&self) -> impl Iterator<Item = (f64, u64)> {
        let bounds = BOUNDS_US.iter().map(|&us| us as f64 / 1e6).chain([f64::INFINITY]);
        bounds.zip(self.counts.iter().scan(0_u64, |total, &count| {
            *total = total.saturating_add(count);
            Some(*total)
        }))
    }

    /// The sum of all the times, in seconds.
    pub fn sum_s(&self) -> f64 {
        self.sum_s
    }
}
