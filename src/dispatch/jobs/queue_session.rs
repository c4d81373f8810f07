//! A worker's side of its session with one queue: credit, and reports that await confirmation.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::outcomes::{Confirmation, PendingOutcome};

/// How often an idle worker reports its clock. The queue derives lease expiries from the last
/// reading, and the two clocks drift apart as that reading ages.
const CLOCK_REPORT_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct QueueSession {
    /// `None` until the queue's `Hello` arrives.
    pub store_id: Option<u64>,
    pub jobs_received: u64,
    /// The credit limit in the last report.
    credit_limit: u64,
    /// The highest limit in any report. Jobs that were sent under it may still arrive after the
    /// limit has been lowered.
    highest_credit_limit: u64,
    /// The outcomes of each report that has not been confirmed, oldest first.
    unconfirmed: VecDeque<Vec<PendingOutcome>>,
    last_report_at: Option<Instant>,
}

impl QueueSession {
    /// Whether the queue has sent no more jobs than it was ever allowed to.
    pub fn is_within_credit(&self) -> bool {
        self.jobs_received <= self.highest_credit_limit
    }

    fn has_unused_credit(&self) -> bool {
        self.credit_limit > self.jobs_received
    }

    /// Whether every report has been confirmed, and no more jobs can arrive.
    pub fn is_idle(&self) -> bool {
        self.unconfirmed.is_empty() && !self.has_unused_credit()
    }

    /// When the queue needs a fresh clock reading. It needs none while it has no credit to send
    /// jobs, or has yet to confirm an earlier report.
    pub fn clock_report_due_at(&self) -> Option<Instant> {
        let needs_clock = self.has_unused_credit() && self.unconfirmed.is_empty();
        self.last_report_at.filter(|_| needs_clock).map(|at| at + CLOCK_REPORT_INTERVAL)
    }

    /// Whether a report is needed even if there are no outcomes to send.
    pub fn needs_report(&self, credit_limit: u64, now: Instant) -> bool {
        credit_limit != self.credit_limit || self.clock_report_due_at().is_some_and(|at| now >= at)
    }

    pub fn record_report(
        &mut self,
        credit_limit: u64,
        outcomes: Vec<PendingOutcome>,
        now: Instant,
    ) {
        self.credit_limit = credit_limit;
        self.highest_credit_limit = self.highest_credit_limit.max(credit_limit);
        self.last_report_at = Some(now);
        self.unconfirmed.push_back(outcomes);
    }

    /// Applies the queue's `Confirm` to each outcome in the oldest unconfirmed report.
    pub fn confirm_report(
        &mut self,
        refused: Vec<(u32, u32)>,
        expires_at: Instant,
        is_retry: bool,
    ) {
        let outcomes = self.unconfirmed.pop_front().unwrap_or_default();
        // The list is sorted by the position of the outcome in the report.
        let mut refused = refused.into_iter().peekable();
        for (position, pending) in (0..).zip(outcomes) {
            let mut indexes = Vec::new();
            while let Some((_, index)) = refused.next_if(|&(other, _)| other == position) {
                indexes.push(index);
            }
            let is_retry = is_retry || pending.is_retry;
            let _ =
                pending.confirmation.set(Confirmation { refused: indexes, is_retry, expires_at });
        }
    }

    /// The outcomes that were sent but not confirmed, oldest first.
    pub fn into_unconfirmed(self) -> impl DoubleEndedIterator<Item = PendingOutcome> {
        self.unconfirmed.into_iter().flatten()
    }
}
