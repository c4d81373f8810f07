//! How many jobs a kept command has at hand, unless `--prefetch` says.
//!
//! Each round trip to a queue waits for its disk, so short jobs need many at hand. But those are kept
//! from other workers, and each loses an attempt if this one is killed, so long jobs get none.

use std::time::Duration;

use parking_lot::Mutex;

/// How much work is kept at hand.
const AHEAD: Duration = Duration::from_millis(20);
const MAX_PREFETCH: u32 = 256;

pub struct Pace {
    slots: u16,
    /// A moving average of the time that a job takes.
    job_time: Mutex<Duration>,
}

impl Pace {
    pub fn new(slots: u16) -> Self {
        Self { slots, job_time: Mutex::new(AHEAD) }
    }

    /// Notes how long a job took, and returns the prefetch that suits.
    pub fn note(&self, time: Duration) -> u32 {
        let mut average = self.job_time.lock();
        *average = (*average * 7 + time.min(100 * AHEAD)) / 8;
        let per_slot = AHEAD.div_duration_f64(*average) as u32;
        per_slot.saturating_mul(self.slots.into()).min(MAX_PREFETCH)
    }
}
