//! The messages between a queue and a worker.
//!
//! The queue sends `Hello` when the worker connects, and `Jobs` while the worker has credit. The
//! worker sends only `Report`s, and the queue replies to each with one `Confirm`, in order.

use std::ops::Range;

use super::entry::ChunkHeader;
use crate::wire::{Field, Malformed, fields, tagged};

/// The two roles, which prefix the names of their channels.
pub(super) const QUEUE: &str = "queue";
pub(super) const WORKER: &str = "worker";

/// Caps a report so that its `Confirm` fits in one message, even if every job in it is refused.
pub(super) const MAX_JOBS_PER_REPORT: u32 = 16_384;

/// A run of consecutive jobs in one chunk. Each index of a chunk is leased only once, so a span also
/// identifies the leases of its jobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Span {
    pub chunk: u64,
    /// The index of the first job in the chunk.
    pub first: u32,
    pub count: u32,
}

fields!(Span { chunk, first, count });

impl Span {
    pub fn new(chunk: u64, indexes: Range<u32>) -> Self {
        Self { chunk, first: indexes.start, count: indexes.end - indexes.start }
    }

    pub fn indexes(self) -> Range<u32> {
        self.first..self.first.saturating_add(self.count)
    }
}

/// The one message that a worker sends. It grants credit, and reports the outcomes of jobs.
pub(super) struct Report {
    /// A reading of the worker's clock. The queue uses it to state lease expiries on that clock.
    pub clock_us: u64,
    /// Flow control: the total number of jobs that the queue may send to the worker since their
    /// channel was paired, including those already sent.
    pub credit_limit: u64,
    /// Whether jobs count as completed as soon as they are sent to this worker.
    pub receive_and_delete: bool,
    pub outcomes: Vec<(Span, Outcome)>,
}

fields!(Report { clock_us, credit_limit, receive_and_delete, outcomes });

/// What a worker asks the queue to do with a leased job. All but `Renew` end the lease.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// The job is done.
    Complete { result: Option<Blob> },
    /// This attempt failed. If `backoff_us` is `None`, the queue's own backoff applies.
    Abandon { reason: String, backoff_us: Option<u64> },
    /// Make the job a dead letter.
    Reject { reason: String },
    /// Requeue the job without counting an attempt, because it was never started.
    Release,
    /// Extend the lease.
    Renew,
}

tagged!(Outcome { 1 => Complete { result }, 2 => Abandon { reason, backoff_us }, 3 => Reject { reason }, 4 => Release {}, 5 => Renew {} });

/// A byte string. It has the same encoding as a `Vec<u8>`, but is copied in one piece.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Blob(pub Vec<u8>);

impl Field for Blob {
    fn put(&self, out: &mut Vec<u8>) {
        (self.0.len() as u32).put(out);
        out.extend_from_slice(&self.0);
    }

    fn take(input: &mut &[u8]) -> Result<Self, Malformed> {
        let len = u32::take(input)? as usize;
        Ok(Self(input.split_off(..len).ok_or(Malformed)?.into()))
    }
}

/// Each `expires_us` is on the worker's clock, and is never later than the moment at which the queue
/// itself will expire the lease.
pub(super) enum ToWorker {
    /// Identifies the queue's store. After a reconnect, the worker uses the id to send each outcome
    /// to the queue that leased the job.
    Hello { store_id: u64 },
    /// Delivers jobs. Their entries follow these fields.
    Jobs { span: Span, header: ChunkHeader, expires_us: u64, lease_us: u64 },
    /// The reply to one report, sent once its outcomes are on disk.
    Confirm {
        /// Each job whose lease had already ended: the position of its outcome in the report, and
        /// its index in its chunk.
        refused: Vec<(u32, u32)>,
        /// When the leases that the report renewed expire.
        expires_us: u64,
        /// Whether the queue retried the report after a failed commit. That commit may have been
        /// stored after all, in which case a refused outcome had in fact been accepted.
        is_retry: bool,
    },
}

tagged!(ToWorker { 1 => Hello { store_id }, 2 => Jobs { span, header, expires_us, lease_us }, 3 => Confirm { refused, expires_us, is_retry } });

#[cfg(test)]
#[test]
fn the_messages_of_a_queue_are_frozen() {
    use crate::wire::Name;
    use crate::wire::golden::assert_frozen;

    let span = Span { chunk: 9, first: 2, count: 3 };
    let outcomes = [
        Outcome::Complete { result: Some(Blob(b"sent".into())) },
        Outcome::Abandon { reason: "busy".into(), backoff_us: Some(4) },
        Outcome::Reject { reason: "no tea".into() },
        Outcome::Release,
        Outcome::Renew,
    ];
    let outcomes = outcomes.map(|outcome| (span, outcome)).into();
    assert_frozen(
        "from-worker",
        [Report { clock_us: 5, credit_limit: 6, receive_and_delete: true, outcomes }],
    );
    let epoch = crate::Epoch { term: 1, ordinal: 7 };
    let header = ChunkHeader { producer: Name::new("mail").unwrap(), rank: 127, due_us: 4, epoch };
    let messages = [
        ToWorker::Hello { store_id: 8 },
        ToWorker::Jobs { span, header, expires_us: 5, lease_us: 6 },
        ToWorker::Confirm { refused: vec![(1, 2)], expires_us: 5, is_retry: true },
    ];
    assert_frozen("from-queue", messages);
}
