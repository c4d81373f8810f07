//! The outcomes that a worker has yet to send to a queue, and the queue's confirmations of them.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use super::message::{MAX_JOBS_PER_REPORT, Outcome, Span};
use crate::channel::Channel;

/// An upper bound on an encoded outcome, without its result or reason.
const OUTCOME_OVERHEAD_BYTES: usize = 32;
/// The wire encoding truncates text to this length.
const MAX_REASON_BYTES: usize = 1024;

/// The queue's reply to one outcome.
pub(super) struct Confirmation {
    /// The indexes of the jobs whose leases had already ended.
    pub refused: Vec<u32>,
    /// Whether the queue may have processed the outcome twice. A refusal then proves nothing, as the
    /// first time may be what ended the lease.
    pub is_retry: bool,
    /// The new expiry, if the outcome was a renewal.
    pub expires_at: Instant,
}

/// Filled when the confirmation arrives, and read by the receipts of the outcome's jobs.
pub(super) type ConfirmationSlot = Arc<OnceLock<Confirmation>>;

/// An outcome that the queue has not confirmed yet.
pub(super) struct PendingOutcome {
    pub span: Span,
    pub outcome: Outcome,
    /// Whether it was sent before, in a session that ended with no confirmation.
    pub is_retry: bool,
    pub confirmation: ConfirmationSlot,
}

impl PendingOutcome {
    fn max_encoded_len(&self) -> usize {
        let variable_len = match &self.outcome {
            Outcome::Complete { result: Some(result) } => result.0.len(),
            Outcome::Abandon { reason, .. } | Outcome::Reject { reason } => {
                reason.len().min(MAX_REASON_BYTES)
            }
            Outcome::Complete { result: None } | Outcome::Release | Outcome::Renew => 0,
        };
        OUTCOME_OVERHEAD_BYTES + variable_len
    }
}

/// The outcomes that wait to be sent to one queue, oldest first.
#[derive(Default)]
pub(super) struct UnsentOutcomes(VecDeque<PendingOutcome>);

impl UnsentOutcomes {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Adds an outcome, and returns the slot for its confirmation.
    ///
    /// Consecutive jobs that complete without a result are merged into one outcome, which keeps
    /// reports small in the common case.
    #[inline]
    pub fn push(&mut self, span: Span, outcome: Outcome) -> ConfirmationSlot {
        if let Some(last) = self.0.back_mut()
            && outcome == (Outcome::Complete { result: None })
            && last.outcome == outcome
            && !last.is_retry
            && last.span.chunk == span.chunk
            && last.span.indexes().end == span.first
        {
            last.span.count += span.count;
            return last.confirmation.clone();
        }
        let slot = ConfirmationSlot::default();
        self.0.push_back(PendingOutcome {
            span,
            outcome,
            is_retry: false,
            confirmation: slot.clone(),
        });
        slot
    }

    /// Puts an outcome that was sent but never confirmed back at the front.
    pub fn push_retry(&mut self, outcome: PendingOutcome) {
        self.0.push_front(PendingOutcome { is_retry: true, ..outcome });
    }

    /// Takes as many outcomes as fit in one report. The first is always taken, however large.
    pub fn take_for_report(&mut self) -> Vec<PendingOutcome> {
        let mut jobs = 0;
        let mut bytes = 0;
        let mut fits = |pending: &mut PendingOutcome| {
            let is_first = jobs == 0;
            jobs = pending.span.count.saturating_add(jobs);
            bytes += pending.max_encoded_len();
            is_first || (jobs <= MAX_JOBS_PER_REPORT && bytes <= Channel::MAX_MESSAGE / 2)
        };
        std::iter::from_fn(|| self.0.pop_front_if(&mut fits)).collect()
    }
}
