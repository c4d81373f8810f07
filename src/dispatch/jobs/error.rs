//! The errors of queues and workers.

use super::entry::MAX_PAYLOAD;
use crate::base::deadline::GaveUp;

/// Why a call on a queue, a worker or a receipt failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum JobError {
    /// The time ran out.
    #[error("the wait timed out")]
    TimedOut,
    /// This thread may not wait, because it runs a node's loop or a handler.
    #[error("a loop or a handler may not wait: ask again later")]
    WouldBlock,
    /// The queue refused the outcome, because the lease had expired.
    #[error(
        "the lease had run out, so the job is given out again or is dead: renew it in time, or lengthen the lease"
    )]
    LeaseEnded,
    /// The outcome had to be sent again, and by then the lease had ended. Either the first copy was
    /// accepted, which ended the lease, or the lease expired.
    #[error("the queue's answer was lost: it has taken the outcome, unless the lease had run out")]
    InDoubt,
    /// The job is a dead letter, for this reason.
    #[error("the job is dead: {0}")]
    Dead(String),
    /// A result has this many bytes, which is more than [`MAX_PAYLOAD`]. The job has been made a dead letter.
    #[error(
        "a result of {0} bytes is over the limit of {MAX_PAYLOAD} bytes: store it elsewhere, and return its place"
    )]
    TooLarge(usize),
    /// The queue's store cannot be read or written.
    #[error("{0}")]
    Store(String),
    /// The worker has been drained, the queue closed, or the node has shut down.
    #[error("the worker or the queue has been closed")]
    Closed,
}

impl From<GaveUp> for JobError {
    fn from(reason: GaveUp) -> Self {
        if reason == GaveUp::TimedOut { Self::TimedOut } else { Self::WouldBlock }
    }
}
