//! Finds the record that is to blame for a failed commit, and decides what becomes of it.
//!
//! After a group fails, its batches are committed one at a time. A batch that fails on its own is
//! halved, until one record is left. Only that record's failures count towards the policy.

use super::agenda::Rules;
use super::batch::Batch;
use super::policy::OnFailure;
use crate::base::fault::Failure;
use crate::wire::{Obstacle, Position, Stall, StallCause};

/// A report has room for only so much of a failure's text, and the way out must fit after it.
const MAX_REASON_LEN: usize = 400;

/// The search in one track.
#[derive(Default)]
pub(super) struct Blame {
    /// Up to here batches are committed one at a time.
    suspect_until: Position,
    /// Where the record that last failed on its own begins and ends.
    record: Option<(Position, Position)>,
    /// Where an operator has said to skip to.
    skip_to: Option<Position>,
}

/// What becomes of a record that has failed on its own.
pub(super) enum Verdict {
    Retry,
    Park,
    Halt,
    Skip,
}

impl Blame {
    pub fn suspect(&mut self, until: Position) {
        self.suspect_until = self.suspect_until.max(until);
    }

    /// Whether the batch after `committed` has to be committed alone.
    pub fn is_searching(&self, committed: Position) -> bool {
        committed < self.suspect_until
    }

    /// The end of the record after `committed`, if that record has failed on its own.
    pub fn failing_record_end(&self, committed: Position) -> Option<Position> {
        self.record.filter(|&(from, _)| from == committed).map(|(_, to)| to)
    }

    pub fn allow_skip(&mut self, to: Position) {
        self.skip_to = Some(to);
    }

    /// Whether a sink that has moved to `stored` has carried out the skip.
    pub fn finish_skip(&mut self, stored: Position) -> bool {
        self.skip_to.take() == Some(stored)
    }

    /// Judges a batch of one record, which has failed so many times in a row.
    pub fn judge(&mut self, record: &Batch, failures: u32, rules: &Rules) -> Verdict {
        // A record without ops cannot be at fault.
        let has_ops = record.ops().next().is_some();
        self.record = has_ops.then(|| (record.from(), record.to()));
        let extra_failures = failures.checked_sub(rules.attempts).filter(|_| has_ops);
        match (rules.on_failure, extra_failures) {
            _ if self.skip_to == Some(record.to()) => Verdict::Skip,
            (OnFailure::Halt, Some(_)) => Verdict::Halt,
            // Should parking fail too, it takes turns with the handler.
            (OnFailure::Park, Some(extra)) if extra.is_multiple_of(2) => Verdict::Park,
            _ => Verdict::Retry,
        }
    }
}

/// The line for the log, and the stall to show, for a record that has failed on its own.
pub(super) fn describe(record: &Batch, failure: &Failure) -> (String, Stall) {
    let (producer, first, last) = (record.producer(), record.from().seq.plus(1), record.to().seq);
    if record.ops().next().is_none() {
        let reason = format!("the position in {producer:?} cannot be moved: {failure}");
        return (reason.clone(), Stall::new(StallCause::FailingSink, reason));
    }
    let ops = if first == last { format!("op {first}") } else { format!("ops {first} to {last}") };
    let reason = format!("{ops} of {producer:?} failed: {failure}");
    let short = &reason[..reason.floor_char_boundary(MAX_REASON_LEN)];
    let detail = format!("{short}. Mend the handler, or skip through op {last} (Consumer::skip)");
    (reason, Stall::new(StallCause::FailingOp, detail).with(Obstacle::FailingRecord(last)))
}
