//! The ways in which a call can fail.

use super::message::MAX_PAYLOAD;

/// Why a call got no reply, and whether it may have been run.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CallError {
    /// The handler failed or panicked, with this message.
    #[error("the service failed: {0}")]
    Failed(String),
    /// The workers were full, or the caller has too many calls in flight. The call was not run.
    #[error("the service is overloaded: try again later, or add workers")]
    Overloaded,
    /// No worker was available before the deadline. The call was not run.
    #[error("no worker offers the service: check its name, and the links")]
    NoWorker,
    /// The deadline passed. The call may have been run.
    #[error("the call's deadline passed: it may have been run")]
    TimedOut,
    /// The worker disconnected. The call may have been run.
    #[error(
        "the worker went away, and may have run the call: if that does no harm, make it again, or mark such calls as idempotent"
    )]
    Lost,
    /// The request has this many bytes, which is more than [`MAX_PAYLOAD`].
    #[error("a request of {0} bytes is over the limit of {MAX_PAYLOAD} bytes: split it")]
    TooLarge(usize),
    /// This thread may not wait, because it runs a node's loop or a handler.
    #[error("a loop or a handler may not wait for a call: start it, and take the reply later")]
    WouldBlock,
    /// The node has shut down.
    #[error("the node has shut down")]
    Closed,
}
