//! The options of a queue, and their defaults.

use std::time::Duration;

/// Filled in by the queue's builder, whose methods document each option.
#[derive(Clone, Copy, Debug)]
pub(super) struct QueueSettings {
    pub lease: Duration,
    pub max_attempts: u32,
    pub initial_backoff: Duration,
    pub max_backoff: Duration,
    pub capacity_bytes: u64,
}

impl Default for QueueSettings {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(30),
            max_attempts: 5,
            initial_backoff: Duration::from_secs(1),
            max_backoff: Duration::from_secs(300),
            capacity_bytes: 1 << 30,
        }
    }
}

impl QueueSettings {
    /// The delay before a job is retried. It doubles with each earlier failure, up to the maximum.
    pub fn backoff(&self, earlier_failures: u32) -> Duration {
        self.initial_backoff.saturating_mul(1 << earlier_failures.min(31)).min(self.max_backoff)
    }
}
