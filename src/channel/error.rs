//! What can go wrong on a channel.

use crate::base::deadline::GaveUp;
use crate::proto::MAX_MESSAGE;

/// A message was not sent, or none was received.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ChannelError {
    /// The time ran out.
    #[error("the channel timed out")]
    TimedOut,
    /// This thread may not wait, because it runs a node's loop or a handler.
    #[error("a loop or a handler may not wait on a channel: try again later")]
    WouldBlock,
    /// The sender's link has ended, and earlier messages may have been lost with it.
    #[error("the link has ended: get a new sender from the channel")]
    LinkDown,
    /// The message has this many bytes, which is more than [`Channel::MAX_MESSAGE`](super::Channel::MAX_MESSAGE).
    #[error("a message of {0} bytes is over the limit of {max} bytes: split it", max = MAX_MESSAGE)]
    TooLarge(usize),
    /// The channel has been closed, or the node has shut down.
    #[error("the channel is closed")]
    Closed,
}

impl From<GaveUp> for ChannelError {
    fn from(reason: GaveUp) -> Self {
        if reason == GaveUp::TimedOut { Self::TimedOut } else { Self::WouldBlock }
    }
}
