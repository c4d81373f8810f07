//! The application's ends of a channel.

use std::fmt;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use super::error::ChannelError;
use super::queues::ChannelQueues;
use super::table::ChannelTable;
use crate::base::deadline::{Deadline, is_done, unless_timed_out};
use crate::error::Error;
use crate::proto::{ChannelPort, ChannelProfile, MAX_MESSAGE, PipeId};
use crate::wire::Name;

/// Messages to and from each peer that has a channel of the same name.
///
/// While a link lives, its messages arrive once and in order, and a receiver that lags holds its
/// senders back. Nothing is stored: what is on its way when the link ends is gone with it.
///
/// Clones share one queue of incoming messages.
#[derive(Clone)]
pub struct Channel {
    queues: Arc<ChannelQueues>,
    table: Arc<ChannelTable>,
}

/// Sends a channel's messages over one link, and fails once that link has ended.
#[derive(Clone)]
pub struct ChannelSender {
    queues: Arc<ChannelQueues>,
    pipe: PipeId,
    peer: Name,
}

/// A message that has arrived.
#[derive(Debug)]
#[non_exhaustive]
pub struct Received {
    /// What was sent.
    pub payload: Vec<u8>,
    /// The way back to where it came from.
    pub sender: ChannelSender,
}

impl Channel {
    /// The most bytes in one message.
    pub const MAX_MESSAGE: usize = MAX_MESSAGE;

    pub(crate) fn open(table: &Arc<ChannelTable>, profile: ChannelProfile) -> Result<Self, Error> {
        Ok(Self { queues: table.open(profile)?, table: table.clone() })
    }

    /// A sender to the node called `peer`, once it is linked and has opened this channel.
    ///
    /// # Errors
    /// If that takes longer than `timeout`.
    pub fn to(&self, peer: &str, timeout: Duration) -> Result<ChannelSender, ChannelError> {
        self.queues.find(peer, Deadline::after(timeout)).map(|pipe| self.sender(pipe))
    }

    /// A sender to the node called `peer`, if there is one now.
    ///
    /// # Errors
    /// As for `to`.
    pub fn try_to(&self, peer: &str) -> Result<Option<ChannelSender>, ChannelError> {
        unless_timed_out(self.to(peer, Duration::ZERO))
    }

    /// As [`to`](Self::to), as a future.
    ///
    /// # Errors
    /// As for `to`.
    pub async fn to_async(&self, peer: &str) -> Result<ChannelSender, ChannelError> {
        self.queues.changed().retry(|| self.to(peer, Duration::ZERO)).await
    }

    /// A sender for each link on which the channel is open now.
    pub fn senders(&self) -> Vec<ChannelSender> {
        self.queues.pipes().into_iter().map(|pipe| self.sender(pipe)).collect()
    }

    /// Rises whenever [`senders`](Self::senders) changes.
    pub fn changes(&self) -> u64 {
        self.queues.changes()
    }

    /// Has `waker` woken when a message comes, a full queue has room again, or the senders change.
    ///
    /// It replaces any earlier one. Waking it must not use the channel.
    pub fn set_waker(&self, waker: Waker) {
        self.queues.set_waker(waker);
    }

    /// Closes it for all its clones, and frees its name. What is queued is sent, unless the receiver lags.
    ///
    /// Peers find their senders ended, as if the link had.
    pub fn close(&self) {
        self.table.close(&self.queues);
    }

    /// Takes the next message from any peer.
    ///
    /// # Errors
    /// If none comes within `timeout`.
    pub fn recv(&self, timeout: Duration) -> Result<Received, ChannelError> {
        let message = self.queues.take(Deadline::after(timeout))?;
        Ok(Received { payload: message.payload, sender: self.sender((message.pipe, message.peer)) })
    }

    /// Takes the next message, if one has come.
    ///
    /// # Errors
    /// As for `recv`.
    pub fn try_recv(&self) -> Result<Option<Received>, ChannelError> {
        unless_timed_out(self.recv(Duration::ZERO))
    }

    /// As [`recv`](Self::recv), as a future.
    ///
    /// # Errors
    /// As for `recv`.
    pub async fn recv_async(&self) -> Result<Received, ChannelError> {
        self.queues.changed().retry(|| self.recv(Duration::ZERO)).await
    }

    fn sender(&self, (pipe, peer): (PipeId, Name)) -> ChannelSender {
        ChannelSender { queues: self.queues.clone(), pipe, peer }
    }
}

impl ChannelSender {
    /// The name of the node at the other end.
    pub fn peer(&self) -> &str {
        &self.peer
    }

    /// A number that its clones share, and that no other sender of the channel has ever had.
    pub fn id(&self) -> u64 {
        self.pipe
    }

    /// Queues a message, waiting up to `timeout` if the receiver lags.
    ///
    /// # Errors
    /// If the time runs out, the link has ended, or the message is too large. It is not sent then.
    pub fn send(&self, payload: impl AsRef<[u8]>, timeout: Duration) -> Result<(), ChannelError> {
        self.queues.queue(self.pipe, payload.as_ref(), Deadline::after(timeout))
    }

    /// Queues a message unless the receiver lags, and returns whether it has.
    ///
    /// # Errors
    /// As for `send`.
    pub fn try_send(&self, payload: impl AsRef<[u8]>) -> Result<bool, ChannelError> {
        is_done(self.send(payload, Duration::ZERO))
    }

    /// As [`send`](Self::send), as a future.
    ///
    /// # Errors
    /// As for `send`.
    pub async fn send_async(&self, payload: impl AsRef<[u8]>) -> Result<(), ChannelError> {
        let payload = payload.as_ref();
        self.queues.changed().retry(|| self.send(payload, Duration::ZERO)).await
    }
}

impl fmt::Debug for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Channel").field(&self.queues.profile().name).finish()
    }
}

impl fmt::Debug for ChannelSender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ChannelSender({:?} to {:?})", self.queues.profile().name, self.peer)
    }
}
