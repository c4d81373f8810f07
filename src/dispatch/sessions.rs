//! Tracks the peers on a channel: one session for each, with its send buffer and its own state.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use super::limits::check_short_name;
use crate::channel::{Channel, ChannelError, ChannelSender};
use crate::{Error, Node};

/// On a busy link, messages of this priority are sent ahead of batches of ops.
const CHANNEL_PRIORITY: i8 = 1;

/// Opens the channel `ROLE:NAME`, which pairs with every `PEER_ROLE:NAME`. For example, a caller
/// opens `caller:prices` to reach each `service:prices`.
pub(super) fn open_channel(
    node: &Node,
    name: &str,
    role: &str,
    peer_role: &str,
) -> Result<Channel, Error> {
    check_short_name(name)?;
    node.channel_with(&format!("{role}:{name}"), &format!("{peer_role}:{name}"), CHANNEL_PRIORITY)
}

/// The id of a session's [`ChannelSender`]. A peer that reconnects gets a new one.
pub(super) type SessionId = u64;

/// All sessions on one channel, each with a state of type `T`. Dropping it closes the channel.
pub(super) struct SessionTable<T> {
    channel: Channel,
    /// [`Channel::changes`] at the last refresh, so that the table is rebuilt only when a peer has
    /// connected or disconnected. `None` forces a rebuild.
    seen_changes: Option<u64>,
    pub sessions: BTreeMap<SessionId, Session<T>>,
}

/// One peer's connection to the channel. It ends when the link does.
pub(super) struct Session<T> {
    sender: ChannelSender,
    /// Messages that wait for room in the channel.
    unsent: VecDeque<Vec<u8>>,
    unsent_bytes: usize,
    pub state: T,
}

impl<T: Default> SessionTable<T> {
    pub fn new(channel: Channel) -> Self {
        Self { channel, seen_changes: None, sessions: BTreeMap::new() }
    }

    /// Returns the next message and its sender, without blocking.
    ///
    /// The sender is in the table afterwards even if it has already disconnected, so that its last
    /// messages can be handled. The next [`refresh`](Self::refresh) removes it.
    pub fn receive(&mut self) -> Option<(SessionId, Vec<u8>)> {
        let received = self.channel.recv(Duration::ZERO).ok()?;
        let id = received.sender.id();
        self.sessions.entry(id).or_insert_with(|| {
            self.seen_changes = None;
            Session::new(received.sender)
        });
        Some((id, received.payload))
    }

    /// Adds newly connected peers and flushes every send buffer. Removes and returns the sessions
    /// whose peers have disconnected.
    pub fn refresh(&mut self) -> Vec<(SessionId, Session<T>)> {
        let changes = self.channel.changes();
        let mut ended = BTreeMap::new();
        if self.seen_changes.replace(changes) != Some(changes) {
            ended = std::mem::take(&mut self.sessions);
            for sender in self.channel.senders() {
                let id = sender.id();
                let session = ended.remove(&id).unwrap_or_else(|| Session::new(sender));
                self.sessions.insert(id, session);
            }
        }
        self.sessions.values_mut().for_each(Session::flush);
        ended.into_iter().collect()
    }

    /// Closes the channel. To each peer this looks the same as losing the link.
    pub fn close(&self) {
        self.channel.close();
    }
}

impl<T> Drop for SessionTable<T> {
    fn drop(&mut self) {
        self.channel.close();
    }
}

impl<T: Default> Session<T> {
    fn new(sender: ChannelSender) -> Self {
        Self { sender, unsent: VecDeque::new(), unsent_bytes: 0, state: T::default() }
    }

    /// The name of the peer's node.
    pub fn peer_name(&self) -> &str {
        self.sender.peer()
    }

    /// The size of the send buffer. [`send`](Self::send) enforces no limit, so its callers must
    /// check this and stop sending.
    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    /// Sends a message without blocking, and buffers it if the channel is full.
    pub fn send(&mut self, message: Vec<u8>) {
        self.unsent_bytes += message.len();
        self.unsent.push_back(message);
        self.flush();
    }

    fn flush(&mut self) {
        // Only a full channel is worth a retry. After any other error the message is dropped.
        let try_send = |message: &mut Vec<u8>| {
            self.sender.send(message, Duration::ZERO) != Err(ChannelError::TimedOut)
        };
        while let Some(message) = self.unsent.pop_front_if(try_send) {
            self.unsent_bytes -= message.len();
        }
    }
}
