//! What is counted and timed of a consumer's sinks, for its node's status.

use std::time::{Duration, Instant};

use super::queue::{QueuedBatch, Stage};
use crate::base::time::Now;
use crate::status::Histogram;

#[derive(Default)]
pub(super) struct SinkStats {
    /// As the sink last counted them, and those that have been parked since.
    pub parked: u64,
    pub delivery_times: Histogram,
    pub commit_times: Histogram,
}

impl SinkStats {
    /// Each batch's ops are counted with the age of its first.
    pub fn observe_commit(&mut self, batches: &[QueuedBatch], started: Instant, ended: Now) {
        self.commit_times.observe(ended.instant.saturating_duration_since(started), 1);
        for QueuedBatch { batch, stage, .. } in batches {
            let first = batch.records().find(|record| record.has_ops());
            // A source need not say when its ops were appended.
            if let Some(appended_us @ 1..) = first.map(|record| record.appended_us())
                && !matches!(stage, Stage::Deferred)
            {
                let age = Duration::from_micros(ended.wall_us.saturating_sub(appended_us));
                self.delivery_times
                    .observe(age, batch.to().seq.0.saturating_sub(batch.from().seq.0));
            }
        }
    }
}
