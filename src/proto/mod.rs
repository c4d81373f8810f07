//! The whole protocol, as state machines that are handed bytes and time.
//!
//! An [`Endpoint`] is one node's end of all its links. Its inputs are named `handle_*` and its outputs
//! `poll_*`. Nothing here names a socket, a file, a thread, a lock or a clock: `runtime` moves the bytes.
//!
//! | module | its messages |
//! | --- | --- |
//! | `connection` | `Hello`, `Goodbye`, `Heartbeat`, and the framing of all |
//! | `publisher` | `Subscribe`, `Unsubscribe`, `Report`, `Halted` |
//! | `subscriber` | `Offer`, `Withdraw`, batches, `End`, `Ask`, `Ahead`, `Synced`, `Roster`, `Recall`, `Recalled` |
//! | `handback` | the batches that come back, `Returned` |
//! | `channel` | `Open`, `Grant`, `Close`, and a channel's frames |
//! | `replica` | `Replica`, and the batches and rosters between a set's members |
//! | `access` | `Denied` |

mod access;
mod batch;
mod channel;
mod connection;
mod endpoint;
mod handback;
mod output;
mod peer;
mod publisher;
mod replica;
mod roster;
mod router;
mod subscriber;
#[cfg(test)]
mod tests;
mod turn;

pub use access::Action;
pub(crate) use access::{Authorise, principal};
pub(crate) use batch::CheckedBatch;
pub(crate) use channel::{
    CHANNEL_WINDOW, ChannelId, ChannelPort, ChannelProfile, MAX_CHANNEL_FRAME, MAX_CHANNELS,
    MAX_MESSAGE, PipeId, message_cost,
};
pub(crate) use connection::{Identity, goodbye_bytes};
pub(crate) use endpoint::Endpoint;
pub(crate) use output::Output;
pub(crate) use peer::{ConnectionId, Origin};
pub use peer::{Peer, Side};
pub(crate) use publisher::LogId;
pub(crate) use replica::{ArbiterCall, ArbiterReply, Handover, ReplicaPort, Requests};
pub use replica::{MemberStatus, ReplicaStatus};
pub(crate) use subscriber::{
    ConsumerId, ConsumerKind, ConsumerPort, ConsumerProfile, Follow, MAX_PRODUCERS, TrackInput,
    TrackView, Updates, Urgency,
};
